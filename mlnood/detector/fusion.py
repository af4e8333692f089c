"""How the parts' scores become one.

A row may be an outlier in more than one way. Each way is a *hypothesis*: a weighted sum of the
parts' surprisals and of the rules' conflict. The score is log Σ exp of the hypotheses, so any one
of them is enough. A single hypothesis with equal weights is the plain sum that the paper takes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from mlnood.detector.scored import RawScores
from mlnood.detector.tails import TAILS, Empirical, Stacked, Tail


class Hypothesis(NamedTuple):
    name: str
    parts: list[float]  # a weight for each part's surprisal
    conflict: float = 0.0  # and one for the rules' conflict
    offset: float = 0.0


class Fusion(nn.Module):
    """A detector's fusion rule. It is saved with the model, whose scores so never change.

    veto: what is added for surely breaking a hard rule; more than anything else can add up to.
    always_flag: the score from which a row is flagged whatever its p-value is.
    """

    weights: Tensor
    conflict_weights: Tensor
    offsets: Tensor

    def __init__(
        self,
        tails: Sequence[Tail],
        hypotheses: Sequence[Hypothesis],
        veto: float = 0.0,
        always_flag: float = math.inf,
    ) -> None:
        super().__init__()
        self.tails = nn.ModuleList(tails)
        empirical = [tail for tail in tails if isinstance(tail, Empirical)]
        self.stacked = Stacked(empirical) if len(empirical) == len(tails) else None
        self.hypotheses, self.veto, self.always_flag = list(hypotheses), veto, always_flag
        _, weights, conflict_weights, offsets = zip(*hypotheses, strict=True)
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float64))
        for name, column in {"conflict_weights": conflict_weights, "offsets": offsets}.items():
            self.register_buffer(name, torch.tensor(column, dtype=torch.float64)[:, None])

    @property
    def reads_conflict(self) -> bool:
        return bool(self.veto) or any(hypothesis.conflict for hypothesis in self.hypotheses)

    def surprisals(self, parts: Tensor) -> Tensor:
        """A part with nothing to read gives 1, the mean surprisal of an in-distribution row."""
        if self.stacked is not None:
            return self.stacked.forward(parts).nan_to_num_(nan=1.0)
        found = torch.stack([tail(part) for tail, part in zip(self.tails, parts, strict=True)])
        return found.nan_to_num_(nan=1.0)

    def by_hypothesis(self, surprisals: Tensor, conflict: Tensor) -> Tensor:
        """(hypotheses, rows)."""
        total = torch.addcmul(self.offsets, self.conflict_weights, conflict)
        return total.addmm_(self.weights, surprisals)

    def forward(self, raw: RawScores) -> tuple[Tensor, Tensor]:
        """The surprisals, (parts, rows), and the scores."""
        surprisals = self.surprisals(raw.parts)
        scores, *others = self.by_hypothesis(surprisals, raw.conflict).unbind()
        for other in others:
            scores = torch.logaddexp(scores, other)
        if self.veto:
            scores = scores.add(raw.forbidden, alpha=self.veto)
        return surprisals, scores

    def state(self) -> dict[str, Any]:
        tails: Any = self.tails
        return {
            "tails": [[type(tail).__name__, tail.state()] for tail in tails],
            "hypotheses": [hypothesis._asdict() for hypothesis in self.hypotheses],
            "veto": self.veto,
            "always_flag": self.always_flag,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        tails = [TAILS[kind](**fields) for kind, fields in state["tails"]]
        hypotheses = [Hypothesis(**fields) for fields in state["hypotheses"]]
        return cls(tails, hypotheses, float(state["veto"]), float(state["always_flag"]))
