"""Checking a batch of features and scores, and walking through it in blocks."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from mlnood.data import as_tensor
from mlnood.errors import DataError

T = TypeVar("T")

LARGEST = 1e100  # sums of squares of such values still fit in float64
CACHED = 2**17  # float64 values that stay in a core's cache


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
    if len(values) and not all(abs(end.item()) < LARGEST for end in values.aminmax()):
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


def lengths(rows: Tensor) -> Tensor:
    """What to divide rows by to give them unit length. A row of zeros stays as it is."""
    norms = torch.linalg.vector_norm(rows, dim=1)
    return norms.masked_fill_(norms == 0, 1)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. NumPy's BLAS is the faster on a CPU, and takes XᵀX by syrk at half price."""
    return torch.from_numpy(left.numpy() @ right.numpy()) if left.is_cpu else left @ right
