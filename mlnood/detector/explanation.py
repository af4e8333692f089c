"""Why rows score as they do: the parts' surprisals and, within the rules' part, their terms."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, overload

from mlnood.data import Table
from mlnood.detector.calibration import Ranks
from mlnood.detector.fusion import RULES, Fusion
from mlnood.display import Records, Tabular, prose, table
from mlnood.mln import Repair, RuleExplanation, Term

_PRINTED = 5  # rows, when many are explained at once


@dataclass(frozen=True)
class Part:
    name: str
    raw: float  # the part's own score; for the rules, their reading
    surprisal: float


@dataclass(frozen=True, repr=False)
class Explanation(Tabular):
    """One row. Its parts' surprisals sum to `score`, and the terms in `rules` to their reading."""

    row: int
    score: float
    p_value: float
    parts: list[Part]
    rules: RuleExplanation | None
    seen: RuleExplanation | None  # the same under the hard reading

    @property
    def repair(self) -> Repair | None:
        return None if self.rules is None else self.rules.repair

    @property
    def broken(self) -> list[Term]:
        """The rules that the networks' most probable values break, heaviest first."""
        return [] if self.seen is None else [term for term in self.seen.terms if term.weight > 0]

    @property
    def reason(self) -> str:
        """One sentence on an outlier: its repair, or else the part that it surprised most."""
        if self.repair:
            return str(self.repair)
        most = max(self.parts, key=lambda part: part.surprisal).name
        if most == RULES:
            return "The networks are unusually unsure that it keeps the rules."
        return f"It looks unfamiliar, most of all to the base detector '{most}'."

    def records(self) -> Records:
        """A line for each part, and under the rules' line, one for each term."""
        lines: list[dict[str, Any]] = [
            {"part": part.name, "surprisal": part.surprisal, "raw": part.raw} for part in self.parts
        ]
        for term in () if self.rules is None else self.rules.records():
            rule, because = term["rule"], term.get("because")
            lines.append(
                {"part": RULES, "rule": rule, "term": term["contribution"], "because": because}
            )
        return lines

    def notes(self) -> list[str]:
        if self.rules is None:
            return []
        # Under `map` a rule that the repair mends has no term, though it is the cause.
        mended = [term for term in self.broken if not self.rules.violations[term.rule]]
        return [f"Breaks {term.label}, as {term.reason}." for term in mended] + self.rules.notes()

    def to_dict(self) -> dict[str, Any]:
        return {
            "row": self.row,
            "score": self.score,
            "p_value": self.p_value,
            "parts": [asdict(part) for part in self.parts],
            "broken": [asdict(term) for term in self.broken],
            "rules": None if self.rules is None else self.rules.to_dict(),
        }

    @property
    def title(self) -> str:
        return f"Row {self.row}: score {self.score:.4g}, p-value {self.p_value:.2g}"

    def __repr__(self) -> str:
        lines = [self.title, table(self.records()[: len(self.parts)])]
        if self.rules is not None and (terms := self.rules.records()):
            lines += ["", table(terms)]
        return "\n".join([*lines, prose(self.notes())]).rstrip()

    def _repr_html_(self) -> str:
        parts = table(self.records()[: len(self.parts)], as_html=True)
        terms = "" if self.rules is None else table(self.rules.records(), as_html=True)
        notes = prose(self.notes(), as_html=True)
        return f"<h4>{self.title}</h4>{parts}{terms}{notes}"


class Explanations(Tabular, Sequence[Explanation]):
    """An `Explanation` for each row that was asked for. Words are composed on demand."""

    def __init__(self, fusion: Fusion, data: Table, rows: Sequence[int], ranks: Ranks) -> None:
        self._names, self._rows = fusion.names, rows
        self._raw = fusion.raw_on_cpu(data, "explaining")
        self._reasons: list[tuple[RuleExplanation | None, ...]] = [(None, None)] * len(rows)
        if (mln := fusion.mln) is not None:
            found = {r: mln.explain(data, r, fusion.missing) for r in {fusion.reading, "hard"}}
            self._reasons = list(zip(found[fusion.reading], found["hard"], strict=True))
        self._surprisals = fusion.surprisals(self._raw)
        self.scores = self._surprisals.sum(0)
        self.p_values = ranks(self.scores)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, at: int) -> Explanation: ...
    @overload
    def __getitem__(self, at: slice) -> list[Explanation]: ...
    def __getitem__(self, at: int | slice) -> Explanation | list[Explanation]:
        if isinstance(at, slice):
            return [self[index] for index in range(len(self))[at]]
        row = self._rows[at]
        parts = map(Part, self._names, self._raw[:, at].tolist(), self._surprisals[:, at].tolist())
        score, p_value = float(self.scores[at]), float(self.p_values[at])
        return Explanation(row, score, p_value, list(parts), *self._reasons[at])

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
