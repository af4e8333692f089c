"""Credible intervals on scores and on the terms of explanations."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlnood.bayes.draws import WeightDraws, central_quantiles, check_level
from mlnood.bayes.rows import refuse_scenes
from mlnood.checks import check_choice
from mlnood.data import Table, as_table
from mlnood.display import Records, Tabular
from mlnood.memory import CHUNK, rows_at_once
from mlnood.mln import CompiledRules, RuleExplanation
from mlnood.mln.model import accepts_gaps
from mlnood.mln.readings import finite_weights

_WEIGHTED_READINGS = ("expected", "hard", "map")  # the strict reading uses no weights

# How many draws an interval rests on: many where one matrix product scores them all, and fewer
# where the rows must be scored afresh under each.
_LINEAR_DRAWS = 1000
_RESCORED_DRAWS = 200


class Interval(NamedTuple):
    mean: Tensor
    low: Tensor
    high: Tensor


def score(posterior: WeightDraws, data: Any, reading: str, level: float, missing: str) -> Interval:
    """Score each row under many draws of the weights, and keep the mean and two quantiles."""
    refuse_scenes(posterior)
    check_choice("reading", reading, _WEIGHTED_READINGS)
    quantiles = central_quantiles(level)
    compiled = CompiledRules(posterior.rules)
    gaps = accepts_gaps(missing)
    # A repair, or a guess at a missing concept, moves with the weights; all else is linear in them.
    is_linear = reading != "map" and not gaps
    draws = _finite_draws(posterior) if is_linear else posterior.thinned(_RESCORED_DRAWS)

    @torch.no_grad()
    def score_chunk(chunk: Table) -> Tensor:
        evidence = compiled.read(chunk, gaps)
        if is_linear:
            weights = torch.from_numpy(draws).to(chunk.device)
            scores = compiled.violations(evidence, reading) @ weights.T
        else:
            scores = torch.stack([compiled.score(evidence, draw, reading) for draw in draws], 1)
        low, high = (_nearest_quantile(scores, share) for share in quantiles)
        return torch.stack([scores.mean(1), low, high])

    chunk_rows = rows_at_once(len(draws) + len(posterior.rules), CHUNK)
    return Interval(*as_table(data).join(score_chunk, chunk_rows, "scoring", dim=1))


def _finite_draws(posterior: WeightDraws) -> np.ndarray:
    """Draws of the weights, with hard rules at the finite weight that scoring gives them."""
    groundings = posterior.rules.ground().groundings_per_rule
    return finite_weights(posterior.thinned(_LINEAR_DRAWS), groundings)


def _nearest_quantile(scores: Tensor, share: float) -> Tensor:
    """For each row of (rows, draws), the draw that is nearest to the quantile.

    Selecting it from the nearer end is several times quicker than sorting.
    """
    rank = round(min(share, 1 - share) * (scores.shape[1] - 1)) + 1
    if share > 0.5:
        return scores.topk(rank, largest=True, sorted=False).values.amin(1)
    return scores.topk(rank, largest=False, sorted=False).values.amax(1)


@dataclass(frozen=True, eq=False, repr=False)
class IntervalExplanation(Tabular):
    """One row's explanation, with intervals.

    Under the `map` reading, every draw keeps the repair that the mean weights choose.
    """

    explanation: RuleExplanation
    draws: np.ndarray  # (draws, rules)
    level: float

    @property
    def interval(self) -> tuple[float, float]:
        """The credible interval of the row's score."""
        scores = self.draws @ self.explanation.violations + self.explanation.repair_cost
        return self._interval_of(scores)

    def _interval_of(self, values: np.ndarray) -> tuple[float, float]:
        low, high = np.quantile(values, central_quantiles(self.level)).tolist()
        return low, high

    def records(self) -> Records:
        """The terms that reach a thousandth of the largest."""
        terms = self.explanation.terms
        largest = max((abs(term.contribution) for term in terms), default=0)
        records = []
        for term in terms:
            if abs(term.contribution) < largest / 1000:
                continue
            low, high = self._interval_of(term.violations * self.draws[:, term.rule])
            records.append(
                {
                    "rule": term.label,
                    "contribution": term.contribution,
                    "low": low,
                    "high": high,
                    "because": term.reason,
                }
            )
        return records

    def notes(self) -> list[str]:
        low, high = self.interval
        interval = f"{100 * self.level:g}% interval {low:.4g} to {high:.4g}"
        return [f"Score {self.explanation.score:.4g}; {interval}.", *self.explanation.notes()]

    def to_dict(self) -> dict[str, Any]:
        low, high = self.interval
        overall = {"score": self.explanation.score, "low": low, "high": high, "level": self.level}
        return overall | super().to_dict()


def explain(
    posterior: WeightDraws, data: Any, reading: str, level: float, missing: str
) -> list[IntervalExplanation]:
    refuse_scenes(posterior)
    check_choice("reading", reading, _WEIGHTED_READINGS)
    check_level(level)
    draws = _finite_draws(posterior)
    explanations = posterior.mln().explain(data, reading, missing)
    return [IntervalExplanation(explanation, draws, level) for explanation in explanations]
