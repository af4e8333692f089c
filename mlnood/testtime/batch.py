"""Checking a batch of features and scores, wherever its rows are held."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from mlnood.data import as_tensor
from mlnood.errors import DataError
from mlnood.linalg import native

T = TypeVar("T")

LARGEST = 1e100  # sums of squares of such values still fit in float64


class Source(Protocol):
    """Rows held anywhere: applies a job to each chunk's (features, scores), in order."""

    def __call__(self, job: Callable[[Tensor, Tensor], T], /) -> Iterable[T]: ...


def in_memory(features: Any, scores: Any) -> Source:
    batch = checked(features, scores)
    return lambda job: [job(*batch)]


def checked(features: Any, scores: Any, whose: str = "") -> tuple[Tensor, Tensor]:
    """Features (n, d) in floating point, and scores (n,) in float64 on the same device."""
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
    if z.dtype == torch.float16 and z.numel() <= 2**24:
        z = z.float()  # once, since NumPy would widen it slowly in every pass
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
