"""Credible intervals on scores and on the terms of explanations."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_choice, check_rate
from mlnood.data import Table, as_table
from mlnood.display import Records, Tabular
from mlnood.mln import CompiledRules, RuleExplanation
from mlnood.mln.model import accepts_gaps
from mlnood.mln.readings import finite_weights

if TYPE_CHECKING:
    from mlnood.bayes.result import Posterior

_WEIGHTED = ("expected", "hard", "map")  # the strict reading has no weights to doubt


class Interval(NamedTuple):
    mean: Tensor
    low: Tensor
    high: Tensor


def tails(level: float) -> list[float]:
    """The quantiles at the ends of a central interval."""
    check_rate("an interval's level", level)
    return [(1 - level) / 2, (1 + level) / 2]


def _as_scored(post: "Posterior") -> np.ndarray:
    """Draws of the weights, with hard rules at the finite weight that scoring gives them."""
    return finite_weights(post.thinned(1000), post.rules.ground().groundings_per_rule)


def score(post: "Posterior", data: Any, reading: str, level: float, missing: str) -> Interval:
    check_choice("reading", reading, _WEIGHTED)
    ends, compiled, gaps = tails(level), CompiledRules(post.rules), accepts_gaps(missing)
    # A repair, or a guess at a missing concept, moves with the weights; all else is linear in them.
    linear = reading != "map" and missing == "error"
    draws = torch.from_numpy(_as_scored(post) if linear else post.thinned(200))

    @torch.no_grad()
    def chunk(table: Table) -> Tensor:
        rows = compiled.read(table, gaps)
        if linear:
            scores = compiled.violations(rows, reading) @ draws.T.to(table.device)
        else:
            scores = torch.stack(
                [compiled.score(rows, weights, reading) for weights in draws.numpy()], 1
            )
        low, high = (_quantile(scores, share) for share in ends)
        return torch.stack([scores.mean(1), low, high])

    return Interval(*torch.cat(list(as_table(data).map(chunk, rows=8192, label="scoring")), 1))


def _quantile(scores: Tensor, share: float) -> Tensor:
    """The nearest draw. Selecting from the nearer end is several times quicker than sorting."""
    rank = round(min(share, 1 - share) * (scores.shape[1] - 1)) + 1
    extremes = scores.topk(rank, largest=share > 0.5, sorted=False).values
    return extremes.amin(1) if share > 0.5 else extremes.amax(1)


def explain(
    post: "Posterior", data: Any, reading: str, level: float, missing: str
) -> list["IntervalExplanation"]:
    check_choice("reading", reading, _WEIGHTED)
    tails(level)
    draws = _as_scored(post)
    return [
        IntervalExplanation(row, draws, level) for row in post.mln().explain(data, reading, missing)
    ]


@dataclass(frozen=True, eq=False, repr=False)
class IntervalExplanation(Tabular):
    """One row's explanation. A `map` repair is held at the one that the mean weights choose."""

    explanation: RuleExplanation
    draws: np.ndarray
    level: float

    @property
    def interval(self) -> tuple[float, float]:
        """Of the score."""
        scores = self.draws @ self.explanation.violations + self.explanation.repair_cost
        low, high = np.quantile(scores, tails(self.level)).tolist()
        return low, high

    def records(self) -> Records:
        """The terms that reach a thousandth of the largest."""
        terms, records = self.explanation.terms, []
        least = max((abs(term.contribution) for term in terms), default=0) / 1000
        for term in terms:
            if abs(term.contribution) >= least:
                ends = np.quantile(term.violations * self.draws[:, term.rule], tails(self.level))
                low, high = ends.tolist()
                record = {"rule": term.label, "contribution": term.contribution}
                records.append(record | {"low": low, "high": high, "because": term.reason})
        return records

    def notes(self) -> list[str]:
        low, high = self.interval
        interval = f"{100 * self.level:g}% interval {low:.4g} to {high:.4g}"
        return [f"Score {self.explanation.score:.4g}; {interval}.", *self.explanation.notes()]

    def to_dict(self) -> dict[str, Any]:
        low, high = self.interval
        head = {"score": self.explanation.score, "low": low, "high": high, "level": self.level}
        return head | super().to_dict()
