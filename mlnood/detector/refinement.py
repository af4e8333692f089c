"""Refining a detector's scores on a batch, with p-values that still hold."""

from typing import Any

from torch import Tensor

from mlnood import testtime
from mlnood.detector.fitted import Fitted
from mlnood.detector.scored import ScoredRows
from mlnood.detector.scorer import Ranks


def refine(
    fitted: Fitted, method: str, features: Tensor, scored: ScoredRows, **options: Any
) -> tuple[Tensor, Ranks | None]:
    """A batch's refined scores, and the ranks of kept rows that went through the same fit."""
    calibration = fitted.calibration
    # They all join the batch unlabelled. If some were its reference instead, their near copies
    # among the rest, such as frames of one video, would score too low and multiply alarms.
    kept = calibration.features, calibration.scores
    found = testtime.apply(method, features, scored.scores, calibration=kept, **options)
    return found.scores, None if found.calibration is None else Ranks.of(found.calibration)
