"""What a scorer says of some rows, before and after fusion. Tensors have their rows last."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

RULES = "rules"  # the name of the rules' part


class RawScores(NamedTuple):
    """Before calibration. The last two are zero where the fusion has no use for them."""

    parts: Tensor  # (parts, rows); NaN where all that a part reads is missing
    conflict: Tensor  # how firmly the networks contradict the rules, in nats
    forbidden: Tensor  # whether the row surely breaks a hard rule

    def take(self, rows: Tensor | slice) -> "RawScores":
        return RawScores(self.parts[:, rows], self.conflict[rows], self.forbidden[rows])

    def cpu(self) -> "RawScores":
        return RawScores(*(tensor.cpu() for tensor in self))

    @staticmethod
    def concat(pieces: Sequence["RawScores"]) -> "RawScores":
        return RawScores(*(torch.cat(tensors, -1) for tensors in zip(*pieces, strict=True)))


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """All that a detector says of a data set, from one pass over it."""

    names: list[str]  # of the parts
    raw: RawScores
    surprisals: Tensor  # (parts, rows)
    scores: Tensor
    p_values: Tensor
    always_flagged: Tensor  # under the strict reading, the rows that break a rule

    @property
    def rows(self) -> int:
        return len(self.scores)

    def flagged(self, alpha: float) -> Tensor:
        return (self.p_values <= alpha) | self.always_flagged

    def by_part(self, calibrated: bool = False) -> dict[str, Tensor]:
        """Each part's own scores or, if `calibrated`, its surprisals."""
        return dict(zip(self.names, self.surprisals if calibrated else self.raw.parts, strict=True))

    def cpu(self) -> Self:
        return type(self)(self.names, self.raw.cpu(), *(each.cpu() for each in self._fused))

    @classmethod
    def concat(cls, pieces: Sequence[Self]) -> Self:
        raw = RawScores.concat([piece.raw for piece in pieces])
        columns = zip(*(piece._fused for piece in pieces), strict=True)
        return cls(pieces[0].names, raw, *(torch.cat(column, -1) for column in columns))

    @property
    def _fused(self) -> tuple[Tensor, ...]:
        return self.surprisals, self.scores, self.p_values, self.always_flagged
