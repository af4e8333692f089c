"""Any refinement by name, with the rows that keep p-values valid afterwards."""

from collections.abc import Callable
from inspect import signature
from typing import Any, NamedTuple

from torch import Tensor

from mlnood.checks import check_choice
from mlnood.errors import SettingError
from mlnood.testtime.batch import checked, pooled
from mlnood.testtime.linear import rtl, rtl_plus
from mlnood.testtime.online import OnlineRTL
from mlnood.testtime.smoothing import refine


def _online(
    features: Tensor, scores: Tensor, batch_size: int = 256, half_life: float | None = None
) -> Tensor:
    return OnlineRTL(half_life).update_in_batches(features, scores, batch_size)


METHODS: dict[str, Callable[..., Tensor]] = {
    "refine": refine,
    "rtl": rtl,
    "rtl_plus": rtl_plus,
    "online": _online,
}


class Refined(NamedTuple):
    scores: Tensor
    calibration: Tensor | None  # the calibration rows' refined scores, if p-values can rest on them


def apply(
    method: str,
    features: Any,
    scores: Any,
    reference: tuple[Any, Any] | None = None,
    calibration: tuple[Any, Any] | None = None,
    **options: Any,
) -> Refined:
    """Refine a batch by the method of that name.

    `reference` and `calibration` are (features, scores) of separate in-distribution rows. Only
    "refine" uses a reference. Calibration rows join the batch unlabelled: the methods are blind to
    row order, so they stay exchangeable with the batch's inliers, and ranking a refined score among
    theirs gives a valid conformal p-value. "online" depends on order, and so returns none.
    Near-copies, such as frames of one video, must not be split between the two sets.
    """
    check_choice("refinement method", method, METHODS)
    features, scores = checked(features, scores)
    batch_rows = len(scores)
    calibrated = calibration is not None and method != "online"
    if calibrated:
        features, scores = pooled(features, scores, calibration, "calibration")
    if method == "refine":
        options["reference"] = reference
    try:
        signature(METHODS[method]).bind(features, scores, **options)
    except TypeError as error:
        raise SettingError(f"the method {method!r} {error}") from None
    refined = METHODS[method](features, scores, **options)
    return Refined(refined[:batch_rows], refined[batch_rows:] if calibrated else None)
