"""What in-distribution rows scored: the source of p-values, and the yardstick for drift."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mlnood import testtime
from mlnood.baselines.batch import Batch, sample
from mlnood.detector.tails import ROUNDING
from mlnood.display import Records, Tabular
from mlnood.errors import DataError

DRIFT_LEVEL = 0.01  # how often a batch like the calibration rows is said to have drifted


@dataclass(frozen=True)
class Ranks:
    """Scores in rising order, and the conformal p-value of a score just above each of them."""

    scores: Tensor
    p_values: Tensor  # one more than `scores`: the first is for a score above none
    rows: int

    @classmethod
    def of(cls, scores: Tensor) -> Self:
        """Of many scores, those at ranks 0.1% apart are kept, which only ever raises a p-value."""
        rows = len(scores)
        above = np.arange(rows)
        if rows > 2**15:
            above = (
                np.unique(np.geomspace(1, rows, int(1000 * np.log(rows))).round().astype(int)) - 1
            )
        above = above[::-1]
        kept = np.sort(scores.numpy(force=True))[rows - 1 - above]
        # A tie stays a tie when another batch size or device sums in another order.
        kept += ROUNDING * np.abs(kept)
        return cls(
            torch.from_numpy(kept),
            torch.from_numpy((1 + np.append(rows, above)) / (1 + rows)),
            rows,
        )

    def __call__(self, scores: Tensor) -> Tensor:
        """(1 + the number of calibration scores at least as high) / (1 + the number of them)."""
        at = torch.searchsorted(self.scores.to(scores.device), scores)
        return self.p_values.to(scores.device).take(at)


@dataclass(frozen=True)
class Calibration:
    """The ranks of all the rows, and a sample of the rows themselves for drift and refinement."""

    ranks: Ranks
    raw: Tensor  # (parts, kept)
    scores: Tensor  # (kept,)
    features: Tensor | None  # (kept, width)
    cross_fitted: bool  # if so, these scores run a little high

    @classmethod
    def of(cls, batch: Batch, raw: Tensor, scores: Tensor, cross_fitted: bool) -> Self:
        width = batch.layout.width if "features" in batch.table else None
        kept = sample(len(scores), min(5000, max(2**22 // (width or 1), 1000)))
        features = batch.take(kept).features.cpu() if width else None
        return cls(Ranks.of(scores), raw[:, kept], scores[kept], features, cross_fitted)

    def refine(
        self, method: str, features: Tensor, scores: Tensor, **options: Any
    ) -> tuple[Tensor, Ranks | None]:
        """A batch's refined scores, and the ranks of kept rows that went through the same fit."""
        if self.features is None:
            raise DataError("refinement needs a detector that was calibrated on rows with features")
        # They all join the batch unlabelled. If some were its reference instead, their near copies
        # among the rest, such as frames of one video, would score too low and multiply alarms.
        kept = self.features, self.scores
        found = testtime.apply(method, features, scores, calibration=kept, **options)
        return found.scores, None if found.calibration is None else Ranks.of(found.calibration)


@dataclass(frozen=True, repr=False)
class Drift(Tabular):
    """Whether a batch has left the calibration; true if it has. Outliers in it count as drift."""

    p_value: float
    flagged: float  # the share of the batch that is flagged at `alpha`
    alpha: float
    parts: list[dict[str, str | float]]

    @classmethod
    def of(
        cls,
        calibration: Calibration,
        names: list[str],
        raw: Tensor,
        scores: Tensor,
        flags: tuple[Tensor, Tensor],
        alpha: float,
    ) -> Self:
        """Kolmogorov–Smirnov tests see a shift of the bulk; Fisher's exact test, more alarms."""
        from scipy.stats import hypergeom, ks_2samp

        side = "greater" if calibration.cross_fitted else "two-sided"
        parts: list[dict[str, str | float]] = []
        p_values = []
        for name, old, new in zip(
            [*names, "score"], [*calibration.raw, calibration.scores], [*raw, scores], strict=True
        ):
            old, new = (x[~x.isnan()].float().numpy() for x in (old, new))
            if min(len(old), len(new)) > 1:
                test = ks_2samp(old, new, alternative=side, method="asymp")
                p_values.append(float(test.pvalue))
                shift = float(test.statistic * test.statistic_sign)
                parts.append({"part": name, "shift": shift, "p_value": p_values[-1]})
        before, now = (int(flagged.sum()) for flagged in flags)
        rows = len(scores)
        p_values.append(
            float(hypergeom.sf(now - 1, len(calibration.scores) + rows, before + now, rows))
        )
        return cls(min(1.0, min(p_values) * len(p_values)), now / rows, alpha, parts)

    @property
    def drifted(self) -> bool:
        return self.p_value < DRIFT_LEVEL

    def __bool__(self) -> bool:
        return self.drifted

    def records(self) -> Records:
        """`shift` is the largest gap between the two distributions; positive if scores rose."""
        return self.parts

    def notes(self) -> list[str]:
        flagged = f"{self.flagged:.1%} of these rows are flagged at alpha = {self.alpha:g}"
        if not self.drifted:
            return [f"{flagged}; there is no sign of drift from the calibration rows."]
        return [
            f"{flagged}; they have drifted from the calibration rows (p = {self.p_value:.1g}). "
            "If they are in distribution, calibrate on rows like them."
        ]

    def to_dict(self) -> dict[str, Any]:
        names = ("drifted", "p_value", "flagged", "alpha")
        return {name: getattr(self, name) for name in names} | super().to_dict()
