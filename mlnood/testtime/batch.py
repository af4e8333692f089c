"""Checking a batch of features and scores, and walking through it in blocks."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from mlnood.data import as_tensor
from mlnood.errors import DataError

T = TypeVar("T")

LARGEST = 1e100  # sums of squares of such values still fit in float64
CACHED = 2**18  # float64 values that stay in a core's cache


class Source(Protocol):
    """Rows held anywhere: applies a job to each chunk's (features, scores), in order."""

    def __call__(self, job: Callable[[Tensor, Tensor], T], /) -> Iterable[T]: ...


def in_memory(features: Any, scores: Any) -> Source:
    batch = checked(features, scores)
    return lambda job: [job(*batch)]


def checked(features: Any, scores: Any, whose: str = "") -> tuple[Tensor, Tensor]:
    """Features (n, d) in their own precision, and scores (n,) in float64 on the same device."""
    z = checked_features(features, f"{whose}features")
    s = as_tensor(scores, f"{whose}scores").detach().to(z.device, torch.float64)
    if s.shape not in ((len(z),), (len(z), 1)):
        raise DataError(
            f"{whose}scores have shape {tuple(s.shape)}, but there are {len(z)} rows of features: "
            "pass one score for each row"
        )
    return z, _finite(s.reshape(len(z)), f"{whose}scores")


def checked_features(features: Any, name: str = "features") -> Tensor:
    z = as_tensor(features, name).detach()
    if z.ndim != 2 or not z.shape[1]:
        hint = "; pool over the middle axes, as in features.mean(1)" if z.ndim > 2 else ""
        raise DataError(f"{name} have shape {tuple(z.shape)}, not (rows, width){hint}")
    return _finite(z if z.is_floating_point() else z.double(), name)


def _finite(values: Tensor, name: str) -> Tensor:
    # The extremes show any NaN without a temporary as large as the input.
    array = native(values) if values.element_size() > 2 else values  # NumPy is slow in half
    if len(values) and not all(abs(end.item()) < LARGEST for end in (array.min(), array.max())):
        where = tuple((~(values.double().abs() < LARGEST)).nonzero()[0].tolist())
        raise DataError(
            f"{name} hold {values[where].item()} in row {where[0]}; "
            f"every value must be finite and below {LARGEST:g} in size"
        )
    return values


def check_width(width: int, expected: int, whose: str) -> None:
    if width != expected:
        raise DataError(f"these features are {width} wide, but {whose} are {expected} wide")


def blocks(features: Tensor, least: int = 1) -> list[slice]:
    """Runs of rows that are cheap to copy into float64."""
    step = max(least, (CACHED if features.is_cpu else 2**24) // features.shape[1])
    return [slice(start, start + step) for start in range(0, len(features), step)]


def native(values: Tensor) -> Any:
    """On a CPU, a NumPy view: its BLAS is the faster, and takes XᵀX by syrk at half price.

    Torch and NumPy have a thread pool each, and one spins while the other waits for its cores.
    A pass over the rows therefore stays in one library, using the operators that they share.
    """
    if not values.is_cpu:
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def library(array: Any) -> Any:
    return torch if isinstance(array, Tensor) else np


def doubles(values: Tensor) -> Any:
    """`native`, in float64."""
    array = native(values)
    return library(array).asarray(array, dtype=library(array).float64)


def lengths(rows: Any) -> Any:
    """What to divide rows by to give them unit length. A row of zeros stays as it is."""
    norms = library(rows).einsum("ij,ij->i", rows, rows) ** 0.5
    return norms + (norms == 0)


def add_product(total: Tensor, left: Any, right: Any) -> None:
    """Add `left @ right`, both native, to `total`."""
    if left.shape[1] < 32 and total.numel() > CACHED:  # writing the product out would cost most
        total.addmm_(torch.as_tensor(left), torch.as_tensor(right))
    else:
        view = native(total)
        view += left @ right


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` amid torch code: by NumPy where that repays the change of thread pools."""
    large = left.numel() * right.shape[-1] > 2**29
    if left.is_cpu and (large or torch.get_num_threads() == 1):
        return torch.from_numpy(left.numpy() @ right.numpy())
    return left @ right
