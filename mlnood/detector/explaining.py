"""Explaining many rows at once. Tensors are worked out by chunks, and words only on demand."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from mlnood.data import Table
from mlnood.detector.explanation import NOTABLE, Explanation, ImageExplanation, Part
from mlnood.detector.firmness import FirmParts
from mlnood.detector.fitted import Fitted
from mlnood.detector.scene_door import SceneDoor
from mlnood.detector.scored import RULES, ScoredRows
from mlnood.display import Records, Tabular

_PRINTED = 5  # rows, when many are explained at once
_CLEAR_CONFLICT = 2.0  # nats, as from a heavy rule that is broken with probability 0.86


class _Chunk(NamedTuple):
    scored: ScoredRows
    conflict: Tensor  # to set against the bases, also where the fusion has no use for it
    rules: list[tuple[Any, Any]]  # their explanation as read, and as seen


def _explain_chunk(fitted: Fitted, chunk: Table) -> _Chunk:
    evidence, parts = fitted.door.read(chunk), fitted.scorer.parts
    scored = fitted.score_chunk(chunk, evidence).cpu()
    conflict = scored.raw.conflict
    if parts.compiled is None or parts.weights is None:
        return _Chunk(scored, conflict, [(None, None)] * chunk.rows)
    weights, spreads = parts.weights.numpy(), parts.layout.spreads
    if parts.bases and not fitted.scorer.fusion.reads_conflict:
        with torch.no_grad():
            conflict = parts.compiled.score_with_conflict(evidence, weights, "expected", spreads)[1]
    as_read = parts.compiled.explain(evidence, weights, parts.reading)
    as_seen = as_read
    if isinstance(parts, FirmParts):
        as_seen = parts.firm_rules.explain(evidence, parts.firmness, "hard")
    elif parts.reading != "hard":
        as_seen = parts.compiled.explain(evidence, weights, "hard")
    return _Chunk(scored, conflict.cpu(), list(zip(as_read, as_seen, strict=True)))


def _unfamiliar(fitted: Fitted, scored: ScoredRows, conflict: Tensor) -> Tensor:
    """Rows that stand out to the bases for another reason than that they break the rules."""
    parts, notable = fitted.scorer.parts, -math.log(NOTABLE)
    in_use = (fitted.scorer.fusion.weights != 0).any(0)
    bases = torch.tensor([name != RULES for name in parts.names]) & in_use
    stands_out = scored.surprisals[bases].mean(0) >= notable
    judged = scored.surprisals[torch.tensor(parts.judges_familiarity) & in_use]
    if not len(judged):  # the other bases find any odd combination odd
        return stands_out & (conflict < notable)

    # Where concepts share a backbone, its features find an odd combination odd too. So against a
    # clear conflict all of the judges must agree, and the more there are, the less each has to see.
    all_agree = judged.amin(0) >= notable / math.sqrt(len(judged))
    is_unexplained = (judged.mean(0) >= notable) & (conflict < _CLEAR_CONFLICT)
    return (stands_out & all_agree) | is_unexplained


class Explanations(Tabular, Sequence[Explanation]):
    """An `Explanation` for each row that was asked for. Words are composed on demand."""

    def __init__(self, fitted: Fitted, data: Table, rows: Sequence[int]) -> None:
        size = fitted.door.layout.chunk_rows
        chunks = list(data.map(lambda chunk: _explain_chunk(fitted, chunk), size, "explaining"))
        self._of_row = ImageExplanation if isinstance(fitted.door, SceneDoor) else Explanation
        self._rows, self._fusion = rows, fitted.scorer.fusion
        self._scored = ScoredRows.concat([chunk.scored for chunk in chunks])
        self._rules = [pair for chunk in chunks for pair in chunk.rules]
        conflict = torch.cat([chunk.conflict for chunk in chunks])
        self._unfamiliar = _unfamiliar(fitted, self._scored, conflict)
        self.scores, self.p_values = self._scored.scores, self._scored.p_values

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, at: int) -> Explanation: ...
    @overload
    def __getitem__(self, at: slice) -> list[Explanation]: ...
    def __getitem__(self, at: int | slice) -> Explanation | list[Explanation]:
        if isinstance(at, slice):
            return [self[index] for index in range(len(self))[at]]
        row, fusion = self._rows[at], self._fusion
        raw, surprisals = self._scored.raw.take(torch.tensor([at])), self._scored.surprisals[:, at]
        best = int(fusion.by_hypothesis(surprisals[:, None], raw.conflict).argmax())
        hypothesis = fusion.hypotheses[best]
        contributions = fusion.weights[best] * surprisals + 0.0  # or else -0 might be printed
        # The conflict and the veto come from the rules, which are the last part.
        contributions[-1] += hypothesis.conflict * raw.conflict[0] + fusion.veto * raw.forbidden[0]
        columns = raw.parts[:, 0].tolist(), surprisals.tolist(), contributions.tolist()
        score = float(self.scores[at])
        has_rest = len(fusion.hypotheses) > 1
        as_read, as_seen = self._rules[at]
        return self._of_row(
            row=row,
            score=score,
            p_value=float(self.p_values[at]),
            parts=list(map(Part, self._scored.names, *columns)),
            hypothesis=hypothesis.name,
            rest=score - float(contributions.sum()) if has_rest else 0.0,
            unfamiliar=bool(self._unfamiliar[at]),
            rules=as_read,
            seen=as_seen,
        )

    def records(self) -> Records:
        return [{"row": each.row, **line} for each in self for line in each.records()]

    def to_dict(self) -> dict[str, Any]:
        return {"rows": [each.to_dict() for each in self]}

    def _shown(self) -> tuple[list[Explanation], str]:
        """All of a few rows; of many, the highest scores and a line that says so."""
        if len(self) <= 10 * _PRINTED:
            return list(self), ""
        rest = f"These are the {_PRINTED} highest scores of {len(self):,}; index for any other."
        return [self[at] for at in self.scores.topk(_PRINTED).indices.tolist()], rest

    def __repr__(self) -> str:
        shown, rest = self._shown()
        return "\n\n".join([*map(repr, shown), rest]).strip()

    def _repr_html_(self) -> str:
        shown, rest = self._shown()
        return "".join(each._repr_html_() for each in shown) + rest
