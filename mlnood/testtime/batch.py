"""Checking a batch: the features and scores of the rows that are refined together."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from mlnood.data import as_tensor
from mlnood.errors import DataError
from mlnood.linalg import native
from mlnood.memory import CHUNK

T = TypeVar("T")

MAGNITUDE_LIMIT = 1e100  # sums of squares of such values still fit in float64


class FeatureSource(Protocol):
    """A batch held anywhere: applies a job to each chunk's (features, scores), in order."""

    def __call__(self, job: Callable[[Tensor, Tensor], T], /) -> Iterable[T]: ...


def in_memory(features: Any, scores: Any) -> FeatureSource:
    features, scores = checked(features, scores)
    return lambda job: [job(features, scores)]


def checked(features: Any, scores: Any, whose: str = "") -> tuple[Tensor, Tensor]:
    """Features (n, d) in floating point, and scores (n,) in float64 on the same device.

    In a message, `whose` stands before the words "features" and "scores".
    """
    features = checked_features(features, f"{whose}features")
    rows = len(features)
    scores = as_tensor(scores, f"{whose}scores").detach().to(features.device, torch.float64)
    if scores.shape not in ((rows,), (rows, 1)):
        raise DataError(
            f"{whose}scores have shape {tuple(scores.shape)}, but there are {rows} rows of "
            "features: pass one score for each row"
        )
    scores = scores.reshape(rows)
    _check_magnitude(scores, f"{whose}scores")
    return features, scores


def checked_features(features: Any, name: str = "features") -> Tensor:
    features = as_tensor(features, name).detach()
    if features.ndim != 2 or not features.shape[1]:
        hint = "; pool over the middle axes, as in features.mean(1)" if features.ndim > 2 else ""
        raise DataError(f"{name} have shape {tuple(features.shape)}, not (rows, width){hint}")
    if not features.is_floating_point():
        features = features.double()
    elif features.dtype == torch.float16 and features.numel() <= 2 * CHUNK:
        features = features.float()  # once, since NumPy would widen it slowly in every pass
    _check_magnitude(features, name)
    return features


def _check_magnitude(values: Tensor, name: str) -> None:
    if not len(values):
        return
    array = native(values) if values.element_size() > 2 else values  # NumPy is slow in half
    # The extremes show any NaN without a temporary as large as the input.
    if abs(array.min().item()) < MAGNITUDE_LIMIT and abs(array.max().item()) < MAGNITUDE_LIMIT:
        return
    in_range = values.double().abs() < MAGNITUDE_LIMIT
    index = tuple((~in_range).nonzero()[0].tolist())
    raise DataError(
        f"{name} hold {values[index].item()} in row {index[0]}; "
        f"every value must be finite and below {MAGNITUDE_LIMIT:g} in size"
    )


def check_width(width: int, expected: int, whose: str) -> None:
    if width != expected:
        raise DataError(f"these features are {width} wide, but {whose} are {expected} wide")


def pooled(features: Tensor, scores: Tensor, more: Any, name: str) -> tuple[Tensor, Tensor]:
    """A checked batch, with the rows of the unchecked pair `more` appended."""
    if not isinstance(more, tuple | list) or len(more) != 2:
        raise DataError(f"{name} must be a pair: (features, scores) of in-distribution rows")
    more_features, more_scores = checked(more[0], more[1], f"{name} ")
    check_width(features.shape[1], more_features.shape[1], f"the {name} features")
    features = torch.cat([features, more_features.to(features.device)])
    scores = torch.cat([scores, more_scores.to(scores.device)])
    return features, scores
