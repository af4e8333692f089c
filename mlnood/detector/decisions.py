"""From p-values to alarms."""

import math
import sys
import warnings
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from mlnood.checks import check_rate
from mlnood.detector.scorer import Ranks, Scorer
from mlnood.errors import SettingError

DEFAULT_ALPHA = 0.05


class Verdict(NamedTuple):
    """One entry for each row. A row is an outlier if its p-value is at most `alpha`."""

    score: Tensor
    p_value: Tensor
    outlier: Tensor


class RefinedVerdict(NamedTuple):
    """The same after refinement. A method that can give no valid p-values gives None."""

    score: Tensor
    p_value: Tensor | None
    outlier: Tensor | None


@dataclass(frozen=True)
class Decision:
    """The rate of false alarms that a user accepts: among the inliers, or among the alarms."""

    rate: float
    is_fdr: bool

    @classmethod
    def of(cls, alpha: float | None, fdr: float | None, ranks: Ranks) -> Self:
        """Refuses what is no rate, and warns of one that these calibration rows cannot reach."""
        if alpha is not None and fdr is not None:
            raise SettingError("pass either alpha or fdr, not both")
        name, rate = "alpha", DEFAULT_ALPHA if alpha is None else alpha
        if fdr is not None:
            name, rate = "fdr", fdr
        check_rate(f"the false-alarm rate {name}", rate)
        if rate < ranks.least_p_value:
            warnings.warn(
                f"no p-value from {ranks.rows:,} calibration rows can reach {name} = {rate:g}; "
                f"calibrate on at least {math.ceil(1 / rate) - 1:,} different ones",
                stacklevel=4,
            )
        return cls(rate, is_fdr=fdr is not None)

    def flagged(self, p_values: Tensor) -> Tensor:
        return p_values <= (fdr_threshold(p_values, self.rate) if self.is_fdr else self.rate)


def fdr_threshold(p_values: Tensor, fdr: float) -> float:
    """The p-value up to which Benjamini and Hochberg's procedure flags a batch's rows.

    Conformal p-values share their calibration rows, but depend on each other in just the way that
    the procedure allows (Bates and others, "Testing for outliers with conformal p-values").
    """
    rising = p_values[p_values <= fdr].sort().values
    ranks = torch.arange(1, len(rising) + 1, device=rising.device, dtype=torch.float64)
    passing = rising[rising <= fdr * ranks / len(p_values)]
    return float(passing[-1]) if len(passing) else 0.0


def score_threshold(scorer: Scorer, alpha: float) -> float:
    """A row is flagged at `alpha` if its score is above this."""
    ranks = scorer.ranks
    Decision.of(alpha, None, ranks)
    too_common = int((ranks.p_values > alpha).sum())  # they fall as the scores rise
    threshold = sys.float_info.max  # if no p-value is small enough
    if too_common <= len(ranks.scores):
        threshold = float(ranks.scores[too_common - 1])
    return min(threshold, math.nextafter(scorer.fusion.always_flag, 0))
