"""The parts alone and together, on known inliers and outliers."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

import torch
from torch import Tensor

from mlnood.data import Table
from mlnood.detector.drift import Drift
from mlnood.detector.fitted import Fitted
from mlnood.detector.refinement import features_of, refine
from mlnood.detector.scored import RULES, ScoredRows
from mlnood.display import Records, Tabular, prose, table
from mlnood.metrics import Evaluation, evaluate

FUSION, REFINED = "fusion", "refined"


def contenders(scored: ScoredRows, calibrated: bool) -> dict[str, Tensor]:
    """Each part's scores, the bases' without the rules, and the fused ones.

    Raw scores rank the rows without the ties of a tail. Where they may be missing, ask for the
    `calibrated` ones.
    """
    scores = scored.by_part(calibrated)
    if RULES in scores and len(scores) > 2:
        rules = scores.pop(RULES)
        scores |= {"all bases": scored.surprisals[:-1].mean(0), RULES: rules}
    return scores | {FUSION: scored.scores}


@dataclass(frozen=True, repr=False)
class Comparison(Tabular):
    """`results[detector][outlier set]` holds fractions; the printed table, per cent."""

    results: dict[str, dict[str, Evaluation]]
    drift: Drift  # of the inliers; `.flagged` is the false-alarm rate reached

    @classmethod
    def of(
        cls,
        fitted: Fitted,
        inliers: Table,
        outliers: Mapping[str, Table],
        alpha: float,
        method: str | None,
    ) -> Self:
        """With a `method`, also after refining each set together with the inliers."""
        usual = fitted.scored(inliers)
        low = contenders(usual, calibrated=fitted.gaps)
        results: dict[str, dict[str, Evaluation]] = defaultdict(dict)
        for kind, odd_table in outliers.items():
            odd = fitted.scored(odd_table)
            for name, high in contenders(odd, calibrated=fitted.gaps).items():
                results[name][kind] = evaluate(low[name], high)
            if method is not None:
                features = [features_of(fitted, each).cpu() for each in (inliers, odd_table)]
                batch = ScoredRows.concat([usual, odd])
                scores, _ = refine(fitted, method, torch.cat(features), batch)
                results[REFINED][kind] = evaluate(*scores.split([usual.rows, odd.rows]))
        return cls(dict(results), Drift.of(fitted, inliers, usual, alpha))

    def mean(self, detector: str = FUSION, metric: str = "auroc") -> float:
        return fmean(getattr(result, metric) for result in self.results[detector].values())

    def records(self) -> Records:
        return [
            {"detector": name, "outliers": where, **result.records()[0]}
            for name, results in self.results.items()
            for where, result in results.items()
        ]

    def notes(self) -> list[str]:
        return [f"False alarms on the inliers: {self.drift.notes()[0]}"] + [
            f"'{name}' is below chance: it finds these outliers more usual than the inliers."
            for name in self.results
            if self.mean(name) < 0.45
        ]

    def to_dict(self) -> dict[str, Any]:
        means = {n: {m: self.mean(n, m) for m in ("auroc", "fpr95")} for n in self.results}
        rates = {"false_alarm_rate": self.drift.flagged, "drift": self.drift.to_dict()}
        return super().to_dict() | {"mean": means} | rates

    def _side_by_side(self, as_html: bool) -> list[str]:
        """A table for each of the two main metrics, with a column for each detector."""
        tables = []
        for metric in ("auroc", "fpr95"):
            lines = {
                where: {name: getattr(found[where], metric) for name, found in self.results.items()}
                for where in self.results[FUSION]
            }
            if len(lines) > 1:
                lines["(mean)"] = {name: self.mean(name, metric) for name in self.results}
            records = [
                {f"{metric.upper()} %": where} | {name: 100 * x for name, x in cells.items()}
                for where, cells in lines.items()
            ]
            tables.append(table(records, floats=".2f", as_html=as_html))
        return tables

    def __repr__(self) -> str:
        return "\n\n".join([*self._side_by_side(False), prose(self.notes())])

    def _repr_html_(self) -> str:
        return "".join(self._side_by_side(True)) + prose(self.notes(), as_html=True)
