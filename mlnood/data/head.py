"""A classifier's last layer."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlnood.data.arrays import as_tensor
from mlnood.data.formats import find_files, open_file
from mlnood.data.formats.archives import Archive
from mlnood.data.layout import case_fold
from mlnood.display import listing
from mlnood.errors import DataError
from mlnood.files import PathLike


class Head(NamedTuple):
    """logits = features @ weight.T + bias"""

    weight: Tensor  # (values, d)
    bias: Tensor  # (values,)

    @staticmethod
    def of(source: Any) -> "Head":
        """From a mapping or file with `weight` and `bias`, or a `torch.nn.Linear`; a copy."""
        if isinstance(source, str | os.PathLike):
            source = _read_file(source)
        entries = _entries(source)
        if "weight" not in entries:
            found = listing(entries) or type(source).__name__
            raise DataError(f"a head needs the classifier's 'weight' and 'bias', but found {found}")
        weight = as_tensor(entries["weight"], "the head's weight").detach()
        if weight.ndim != 2:
            raise DataError(f"the head's weight has shape {tuple(weight.shape)}, not (values, d)")
        if entries.get("bias") is None:
            bias = weight.new_zeros(len(weight))
        else:
            bias = as_tensor(entries["bias"], "the head's bias").detach()
        if bias.shape != weight.shape[:1]:
            raise DataError(
                f"the head's bias has shape {tuple(bias.shape)}, which does not fit a weight of "
                f"shape {tuple(weight.shape)}: expected (values,) and (values, d)"
            )
        if not (weight.isfinite().all() and bias.isfinite().all()):
            raise DataError("the head's weight or bias holds NaN or infinity")
        dtype = torch.promote_types(weight.dtype, torch.float32)
        return Head(weight.to(dtype, copy=True), bias.to(weight.device, dtype, copy=True))


def _entries(source: Any) -> dict[str, Any]:
    if isinstance(source, Mapping):
        return {case_fold(key): value for key, value in source.items()}
    return {key: getattr(source, key) for key in Head._fields if hasattr(source, key)}


def _read_file(path: PathLike) -> dict[str, Any]:
    """The weight and the bias. Of other entries only the keys are kept, for a message."""
    found, *others = find_files(path)
    file = open_file(found, str(found))
    if others or not isinstance(file, Archive):
        raise DataError(f"a head is one .npz, .safetensors or .pt file, not {path}")
    with file.reading():
        return {
            key: file.read_entry(key, ...) if case_fold(key) in Head._fields else None
            for key in file.lengths
        }
