"""Why rows score as they do: the parts' shares and, within the rules' part, their terms."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from mlnood.data import Table
from mlnood.detector.fitted import Fitted
from mlnood.detector.scored import RULES, ScoredRows
from mlnood.display import Records, Tabular, prose, table
from mlnood.mln import Repair, RuleExplanation, Term

NOTABLE = 0.05  # the share of inliers past which a row, or a base's view of it, stands out

_PRINTED = 5  # rows, when many are explained at once


@dataclass(frozen=True)
class Part:
    name: str
    raw: float  # the part's own score; for the rules, their reading
    surprisal: float
    contribution: float  # to the score, under the hypothesis that fits the row best


@dataclass(frozen=True, repr=False)
class Explanation(Tabular):
    """One row. Its parts' contributions and `rest` sum to `score`.

    The terms in `rules` sum to the rules' reading, which is the raw score of their part.
    """

    row: int
    score: float
    p_value: float
    parts: list[Part]
    hypothesis: str  # the fusion's hypothesis that gives this row the most
    rest: float  # that hypothesis's offset, and what the others add
    unfamiliar: bool  # whether the networks are lost, so that their values mean little
    rules: RuleExplanation | None
    seen: RuleExplanation | None  # the same under the hard reading

    @property
    def kind(self) -> str | None:
        """Is it a "combination" of familiar things that breaks a rule, or something "new"?"""
        if self.broken and not self.unfamiliar:
            return "combination"
        return "new" if self.unfamiliar or self.p_value <= NOTABLE else None

    @property
    def repair(self) -> Repair | None:
        """None for a row that is simply something else: no change of values would mend it."""
        return None if self.rules is None or self.unfamiliar else self.rules.repair

    @property
    def broken(self) -> list[Term]:
        """The rules that the networks' most probable values break, heaviest first."""
        return [] if self.seen is None else [term for term in self.seen.terms if term.weight > 0]

    @property
    def reason(self) -> str:
        """One sentence on an outlier: its repair, or else the part that it surprised most."""
        if self.repair:
            return str(self.repair)
        suspects = [part for part in self.parts if not (self.unfamiliar and part.name == RULES)]
        most = max(suspects, key=lambda part: part.surprisal).name
        if most == RULES and self.broken:  # by given facts, which no repair changes
            return f"It breaks {self.broken[0].label}, as {self.broken[0].reason}."
        if most == RULES:
            return "The networks are unusually unsure that it keeps the rules."
        return f"It looks unfamiliar, most of all to the base detector '{most}'."

    def records(self) -> Records:
        """A line for each part, and under the rules' line, one for each term."""
        lines = self._part_records()
        for term in () if self.rules is None else self.rules.records():
            rule, because = term["rule"], term.get("because")
            lines.append(
                {"part": RULES, "rule": rule, "term": term["contribution"], "because": because}
            )
        return lines

    def _part_records(self) -> list[dict[str, Any]]:
        lines: list[dict[str, Any]] = [
            {"part": p.name, "contribution": p.contribution, "surprisal": p.surprisal, "raw": p.raw}
            for p in self.parts
        ]
        if self.rest:
            lines.append({"part": "(rest)", "contribution": self.rest})
        return lines

    def notes(self) -> list[str]:
        if self.kind == "new":
            return [f"This is something new. {self.reason}"]
        if self.rules is None:
            return []
        notes = ["This is an impossible combination of familiar things."] if self.kind else []
        # Under `map` a rule that the repair mends has no term, though it is the cause.
        mended = [term for term in self.broken if not self.rules.violations[term.rule]]
        notes += [f"Breaks {term.label}, as {term.reason}." for term in mended]
        return notes + self.rules.notes()

    def to_dict(self) -> dict[str, Any]:
        rules = None if self.rules is None else self.rules.to_dict()
        if rules is not None and self.unfamiliar:
            rules["repair"] = None
        return {
            "row": self.row,
            "score": self.score,
            "p_value": self.p_value,
            "kind": self.kind,
            "hypothesis": self.hypothesis,
            "parts": [asdict(part) for part in self.parts],
            "rest": self.rest,
            "broken": [asdict(term) for term in self.broken],
            "rules": rules,
        }

    @property
    def title(self) -> str:
        return f"Row {self.row}: score {self.score:.4g}, p-value {self.p_value:.2g}"

    def __repr__(self) -> str:
        lines = [self.title, table(self._part_records())]
        if self.rules is not None and (terms := self.rules.records()):
            lines += ["", table(terms)]
        return "\n".join([*lines, prose(self.notes())]).rstrip()

    def _repr_html_(self) -> str:
        parts = table(self._part_records(), as_html=True)
        terms = "" if self.rules is None else table(self.rules.records(), as_html=True)
        notes = prose(self.notes(), as_html=True)
        return f"<h4>{self.title}</h4>{parts}{terms}{notes}"


class _Chunk(NamedTuple):
    scored: ScoredRows
    conflict: Tensor  # also where the fusion has no use for it
    rules: list[tuple[RuleExplanation | None, RuleExplanation | None]]  # as read, and as seen


def _explain_chunk(fitted: Fitted, chunk: Table) -> _Chunk:
    scored, parts = fitted.score_chunk(chunk).cpu(), fitted.scorer.parts
    if parts.compiled is None or parts.weights is None:
        return _Chunk(scored, scored.raw.conflict, [(None, None)] * chunk.rows)
    evidence, weights = fitted.door.read(chunk), parts.weights.numpy()
    with torch.no_grad():
        spreads = parts.layout.spreads
        _, conflict, _ = parts.compiled.score_with_conflict(evidence, weights, "expected", spreads)
    as_read = parts.compiled.explain(evidence, weights, parts.reading)
    as_seen = as_read
    if parts.reading != "hard":
        as_seen = parts.compiled.explain(evidence, weights, "hard")
    return _Chunk(scored, conflict.cpu(), list(zip(as_read, as_seen, strict=True)))


def _unfamiliar(fitted: Fitted, scored: ScoredRows, conflict: Tensor) -> Tensor:
    """Rows that stand out to the bases, and by more than the networks contradict the rules."""
    parts, notable = fitted.scorer.parts, -math.log(NOTABLE)
    in_use = (fitted.scorer.fusion.weights != 0).any(0)
    judges = torch.tensor(parts.judges_familiarity) & in_use
    if judges.any():
        unfamiliarity = scored.surprisals[judges].mean(0)
    else:
        # The other bases find any odd combination odd, so a clear conflict overrules them.
        bases = torch.tensor([name != RULES for name in parts.names]) & in_use
        unfamiliarity = scored.surprisals[bases].mean(0).nan_to_num(0).clamp(max=notable)
    return (unfamiliarity >= notable) & (unfamiliarity > conflict)


class Explanations(Tabular, Sequence[Explanation]):
    """An `Explanation` for each row that was asked for. Words are composed on demand."""

    def __init__(self, fitted: Fitted, data: Table, rows: Sequence[int]) -> None:
        size = fitted.door.layout.chunk_rows
        chunks = list(data.map(lambda chunk: _explain_chunk(fitted, chunk), size, "explaining"))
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
        row, scored, fusion = self._rows[at], self._scored, self._fusion
        raw, surprisals = scored.raw.take(torch.tensor([at])), scored.surprisals[:, [at]]
        best = int(fusion.by_hypothesis(surprisals, raw.conflict).argmax())
        hypothesis = fusion.hypotheses[best]
        contributions = fusion.weights[best] * surprisals[:, 0] + 0.0  # or else -0 might be printed
        # The conflict and the veto come from the rules, which are the last part.
        contributions[-1] += hypothesis.conflict * raw.conflict[0] + fusion.veto * raw.forbidden[0]
        columns = raw.parts[:, 0].tolist(), surprisals[:, 0].tolist(), contributions.tolist()
        score = float(self.scores[at])
        has_rest = len(fusion.hypotheses) > 1
        return Explanation(
            row,
            score,
            float(self.p_values[at]),
            list(map(Part, scored.names, *columns)),
            hypothesis.name,
            score - float(contributions.sum()) if has_rest else 0.0,
            bool(self._unfamiliar[at]),
            *self._rules[at],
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
