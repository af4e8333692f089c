"""The parts alone and together, on known inliers and outliers."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from torch import Tensor

from mlnood.detector.calibration import Drift
from mlnood.detector.fusion import RULES, Fusion
from mlnood.display import Records, Tabular, table
from mlnood.metrics import Evaluation, evaluate

FUSION = "fusion"


def contenders(fusion: Fusion, raw: Tensor) -> dict[str, Tensor]:
    """Each part's scores, the bases' without the rules, and the fused ones."""
    surprisals = fusion.surprisals(raw)
    # A raw score has the order of its surprisal without the ties of a tail, but may be missing.
    alone = surprisals if raw.isnan().any() or fusion.missing != "error" else raw
    scores = dict(zip(fusion.names, alone, strict=True))
    if RULES in scores and len(fusion.bases) > 1:
        scores |= {"all bases": surprisals[:-1].sum(0), RULES: scores.pop(RULES)}
    return scores | {FUSION: surprisals.sum(0)}


@dataclass(frozen=True, repr=False)
class Comparison(Tabular):
    """`results[detector][outlier set]` holds fractions; the printed table, per cent."""

    results: dict[str, dict[str, Evaluation]]
    drift: Drift  # of the inliers; `.flagged` is the false-alarm rate reached

    @classmethod
    def of(
        cls, inliers: dict[str, Tensor], outliers: Mapping[str, dict[str, Tensor]], drift: Drift
    ) -> Self:
        results = {
            name: {where: evaluate(scores, found[name]) for where, found in outliers.items()}
            for name, scores in inliers.items()
        }
        return cls(results, drift)

    def mean(self, detector: str = FUSION, metric: str = "auroc") -> float:
        return fmean(getattr(result, metric) for result in self.results[detector].values())

    def records(self) -> Records:
        return [
            {"detector": name, "outliers": where, **result.records()[0]}
            for name, results in self.results.items()
            for where, result in results.items()
        ]

    def notes(self) -> list[str]:
        return [f"False alarms on the inliers: {self.drift.notes()[0]}"]

    def to_dict(self) -> dict[str, Any]:
        means = {n: {m: self.mean(n, m) for m in ("auroc", "fpr95")} for n in self.results}
        rates = {"false_alarm_rate": self.drift.flagged, "drift": self.drift.to_dict()}
        return super().to_dict() | {"mean": means} | rates

    def _side_by_side(self) -> Records:
        def line(label: str, cells: Mapping[str, tuple[float, float]]) -> dict[str, str]:
            return {"AUROC / FPR95": label} | {
                name: f"{100 * auroc:.2f} / {100 * fpr95:.1f}"
                for name, (auroc, fpr95) in cells.items()
            }

        lines = [
            line(where, {n: (r[where].auroc, r[where].fpr95) for n, r in self.results.items()})
            for where in self.results[FUSION]
        ]
        means = {name: (self.mean(name), self.mean(name, "fpr95")) for name in self.results}
        return lines + [line("(mean)", means)] * (len(lines) > 1)

    def __repr__(self) -> str:
        return "\n".join([table(self._side_by_side()), *self.notes()])

    def _repr_html_(self) -> str:
        return f"{table(self._side_by_side(), as_html=True)}<p>{self.notes()[0]}</p>"
