"""The scorer: torch modules from checked evidence to parts, scores and p-values.

Nothing here checks its input or changes once it is built, so threads and workers share it. The
modules call each other's `forward` directly, since torch's search for hooks would show on one row.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from mlnood.baselines import Base, Layout, Needs, Own, Views
from mlnood.data import Evidence
from mlnood.detector.fusion import Fusion
from mlnood.detector.scene_rules import CompiledScenes
from mlnood.detector.scored import RULES, RawScores, ScoredRows
from mlnood.detector.tails import LARGEST_RAW
from mlnood.mln import MLN, CompiledRules
from mlnood.recording import is_recording

SURE = 0.9  # the probability from which the networks count as sure that a hard rule is broken
_SEVERAL = 8  # concepts; fewer may well each have a rule that is meant as a fact
_ALL_RANKS = 2**15  # scores, up to which each is kept


class Parts(nn.Module):
    """The bases and the weighted rules, each of which gives a row its own raw score."""

    def __init__(
        self,
        layout: Layout,
        bases: Mapping[str, Base],
        compiled: CompiledRules | CompiledScenes | None,
        weights: Tensor | None,
        reading: str,
    ) -> None:
        super().__init__()
        self.layout, self.compiled, self.reading = layout, compiled, reading
        self.bases = nn.ModuleList(bases.values())
        self.names = [*bases, RULES] if compiled else [*bases]
        self.runs_own_code = any(isinstance(base, Own) for base in bases.values())
        self.weights = None if weights is None else weights.detach().cpu().clone()
        self._weight_array = None if self.weights is None else self.weights.numpy()

    @classmethod
    def of(cls, layout: Layout, bases: Mapping[str, Base], mln: MLN | None, reading: str) -> Self:
        if mln is None:
            return cls(layout, bases, None, None, reading)
        compiled = CompiledScenes(mln) if mln.rules.detections else mln.compiled
        return cls(layout, bases, compiled, mln.weights, reading)

    @property
    def named_bases(self) -> dict[str, Base]:
        bases: Any = self.bases
        return dict(zip(self.names, bases, strict=False))

    @property
    def has_rules(self) -> bool:
        return self.compiled is not None

    @property
    def reads_numbers(self) -> bool:
        return self.has_rules and bool(self.layout.spreads)

    @property
    def has_hard_rules(self) -> bool:
        return self.weights is not None and bool(self.weights.isinf().any())

    @property
    def rates_every_output(self) -> bool:
        """Whether each of several predicted concepts has a rule about it alone: a base rate."""
        if self.compiled is None or len(self.layout.predicted) < _SEVERAL:
            return False
        reads = [rule.reads for rule in self.compiled.rules]
        rated = {name for names in reads if len(names) == 1 for name in names}
        return all(concept.name in rated for concept in self.layout.predicted)

    @property
    def judges_familiarity(self) -> list[bool]:
        """For each part, whether it is a base that is blind to how the concepts go together."""
        together = Needs.PLAIN | Needs.OBSERVED
        blind = {name for name, base in self.named_bases.items() if not base.needs & together}
        return [name in blind for name in self.names]

    def with_bases(self, bases: Mapping[str, Base]) -> "Parts":
        """With these in place of the bases of the same names."""
        replaced = self.named_bases | dict(bases)
        return Parts(self.layout, replaced, self.compiled, self.weights, self.reading)

    def forward(self, evidence: Evidence, with_conflict: bool = True) -> RawScores:
        views = Views(evidence, self.layout)
        conflict = forbidden = None
        with self._without_gradients(), _in_full_precision(evidence.device):
            parts = [base.forward(views).double() for base in self.bases]
            if self.compiled is not None and self._weight_array is not None:
                arguments = evidence, self._weight_array, self.reading
                if with_conflict:
                    found = self.compiled.score_with_conflict(*arguments, self.layout.spreads)
                    reading, conflict, hard_broken = found.unbind()
                    forbidden = hard_broken >= SURE
                else:
                    reading = self.compiled.score(*arguments)
                parts.append(reading)
        if conflict is None or forbidden is None:
            conflict = torch.zeros(evidence.rows, dtype=torch.float64, device=evidence.device)
            forbidden = conflict.bool()
        raw = torch.stack(parts).clamp_(-LARGEST_RAW, LARGEST_RAW)
        return RawScores(raw, conflict, forbidden)

    def _without_gradients(self) -> AbstractContextManager[Any]:
        """Inference mode is the quicker, but a user's own base may turn gradients on again."""
        if self.runs_own_code or is_recording():
            return torch.no_grad()
        return torch.inference_mode()


def _in_full_precision(device: torch.device) -> AbstractContextManager[Any]:
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


class Ranks(nn.Module):
    """Calibration scores in rising order, and the conformal p-value of a score above each."""

    scores: Tensor
    p_values: Tensor  # one more than `scores`: the first is for a score above none

    def __init__(self, scores: Tensor, p_values: Tensor, rows: int) -> None:
        super().__init__()
        self.register_buffer("scores", scores)
        self.register_buffer("p_values", p_values.view(len(scores) + 1))
        self.rows = int(rows)

    @classmethod
    def of(cls, scores: Tensor, rounding: float = 0.0, times_given: int = 1) -> Self:
        """A score that exceeds a calibration score by at most `rounding` counts as tied with it.

        If each calibration row was given several times, a new row counts as many times too.

        Of many scores, those at ranks 0.1% apart are kept, which only ever raises a p-value.
        """
        rows = len(scores)
        ranks = np.arange(1, rows + 1)  # from the top
        if rows > _ALL_RANKS:
            ranks = np.unique(np.geomspace(1, rows, int(1000 * np.log(rows))).round().astype(int))
        ranks = ranks[::-1]
        kept = np.sort(scores.numpy(force=True))[rows - ranks]
        kept += rounding + 1e-12 * np.abs(kept)  # another device may sum in another order
        p_values = (np.append(rows, ranks - 1) + times_given) / (rows + times_given)
        return cls(torch.from_numpy(kept), torch.from_numpy(p_values), rows)

    @property
    def least_p_value(self) -> float:
        return float(self.p_values[-1])

    def forward(self, scores: Tensor) -> Tensor:
        """(1 + the number of calibration scores at least as high) / (1 + the number of them)."""
        return self.p_values.take(torch.bucketize(scores, self.scores))

    def state(self) -> dict[str, Any]:
        return {"scores": self.scores, "p_values": self.p_values, "rows": self.rows}


class Scorer(nn.Module):
    def __init__(self, parts: Parts, fusion: Fusion, ranks: Ranks) -> None:
        super().__init__()
        self.parts, self.fusion, self.ranks = parts, fusion, ranks
        self.reads_conflict = fusion.reads_conflict

    def forward(self, evidence: Evidence) -> ScoredRows:
        return self.fuse(self.parts.forward(evidence, self.reads_conflict))

    def unranked(self, evidence: Evidence) -> tuple[RawScores, Tensor]:
        """The raw and the fused scores."""
        raw = self.parts.forward(evidence, self.reads_conflict)
        return raw, self.fusion.forward(raw)[1]

    def fuse(self, raw: RawScores) -> ScoredRows:
        surprisals, scores = self.fusion.forward(raw)
        always_flagged = scores >= self.fusion.always_flag
        p_values = self.ranks(scores)
        return ScoredRows(self.parts.names, raw, surprisals, scores, p_values, always_flagged)
