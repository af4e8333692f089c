"""Whether a batch has left the calibration rows."""

from dataclasses import dataclass
from typing import Any, Self

from mlnood.detector.fitted import Fitted
from mlnood.detector.scored import ScoredRows
from mlnood.display import Records, Tabular

DRIFT_LEVEL = 0.01  # how often a batch like the calibration rows is said to have drifted


@dataclass(frozen=True, repr=False)
class Drift(Tabular):
    """Whether a batch has left the calibration; true if it has. Outliers in it count as drift."""

    p_value: float
    flagged: float  # the share of the batch that is flagged at `alpha`
    alpha: float
    parts: list[dict[str, str | float]]

    @classmethod
    def of(cls, fitted: Fitted, scored: ScoredRows, alpha: float) -> Self:
        """Kolmogorov–Smirnov tests see a shift of the bulk; Fisher's exact test, more alarms."""
        from scipy.stats import hypergeom, ks_2samp

        calibration, names = fitted.calibration, scored.names
        raw, scores = scored.raw.parts, scored.scores
        old_flags = fitted.scorer.ranks(calibration.scores) <= alpha
        old_flags |= calibration.scores >= fitted.scorer.fusion.always_flag
        flags = old_flags, scored.flagged(alpha)
        side = "greater" if calibration.cross_fitted else "two-sided"
        parts: list[dict[str, str | float]] = []
        p_values = []
        for name, old, new in zip(
            [*names, "score"],
            [*calibration.raw.parts, calibration.scores],
            [*raw, scores],
            strict=True,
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
