"""Why a row scores as it does: the parts' shares and, within the rules' part, their terms."""

import html
from dataclasses import asdict, dataclass
from typing import Any

from mlnood.detector.scored import RULES
from mlnood.display import Records, Tabular, counted, printable, prose, table
from mlnood.mln import Repair, RuleExplanation, Term

NOTABLE = 0.05  # the share of inliers past which a row, or a base's view of it, stands out

_SURE = 1 - NOTABLE  # the probability from which a broken rule is named for a new thing too
_PRINTED_TERMS = 10  # something new, or a crowded image, has dozens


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
    seen: RuleExplanation | None  # the same under the hard reading, and by firmness if it is set

    @property
    def kind(self) -> str | None:
        """Is it a "combination" of familiar things that breaks a rule, or something "new"?"""
        if self.broken and not self.unfamiliar:
            return "combination"
        return "new" if self.unfamiliar or self.p_value <= NOTABLE else None

    @property
    def repair(self) -> Repair | None:
        """None for a row that is simply something else: no change of values would mend it."""
        return None if self.seen is None or self.unfamiliar else self.seen.repair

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
        if most == RULES and self._surely_breaks_a_lesser_rule():
            return "It breaks no firm rule, but its values are rare together."
        if most == RULES:
            return "The networks are unusually unsure that it keeps the rules."
        return " ".join([_unfamiliar_to(most), *self._sure_breaches()[:1]])

    def _surely_breaks_a_lesser_rule(self) -> bool:
        """Such as a base rate, which has a weight but no firmness."""
        return self.rules is not None and bool((self.rules.violations >= 1).any())

    def _sure_breaches(self) -> list[str]:
        if self.rules is None:
            return []
        sure = [term for term in self.broken if self.rules.violations[term.rule] >= _SURE]
        return [f"It also breaks {term.label}, as {term.reason}." for term in sure]

    def records(self) -> Records:
        """A line for each part, and under the rules' line, one for each term."""
        lines = self._part_records()
        for term in self._term_records():
            rule, because = term["rule"], term.get("because")
            lines.append(
                {"part": RULES, "rule": rule, "term": term["contribution"], "because": because}
            )
        return lines

    def _term_records(self, most: int | None = None) -> Records:
        return [] if self.rules is None else self.rules.records(most)

    def _part_records(self) -> list[dict[str, Any]]:
        lines: list[dict[str, Any]] = [
            {"part": p.name, "contribution": p.contribution, "surprisal": p.surprisal, "raw": p.raw}
            for p in self.parts
        ]
        if abs(self.rest) > 1e-9:  # more than rounding
            lines.append({"part": "(rest)", "contribution": self.rest})
        return lines

    def notes(self) -> list[str]:
        if self.kind == "new":
            return [f"This is something new. {self.reason}"]
        if self.rules is None or self.seen is None:
            return []
        notes = ["This is an impossible combination of familiar things."] if self.kind else []
        # Under `map` a rule that the repair mends has no term, though it is the cause.
        mended = [term for term in self.broken if not self.rules.violations[term.rule]]
        notes += [f"Breaks {term.label}, as {term.reason}." for term in mended]
        return notes + self.seen.notes()

    def to_dict(self) -> dict[str, Any]:
        return {
            "row": self.row,
            "score": self.score,
            "p_value": self.p_value,
            "kind": self.kind,
            "hypothesis": self.hypothesis,
            "parts": [asdict(part) for part in self.parts],
            "rest": self.rest,
        } | self._rules_as_dict()

    def _rules_as_dict(self) -> dict[str, Any]:
        rules = None if self.rules is None else self.rules.to_dict()
        if rules is not None:
            rules["repair"] = None if self.repair is None else asdict(self.repair)
        return {"broken": [asdict(term) for term in self.broken], "rules": rules}

    @property
    def title(self) -> str:
        return f"Row {self.row}: score {self.score:.4g}, p-value {self.p_value:.2g}"

    def __repr__(self) -> str:
        lines = [self.title, table(self._part_records())]
        if terms := self._term_records(_PRINTED_TERMS):
            lines += ["", table(terms)]
        return "\n".join([*lines, prose(self.notes())]).rstrip()

    def _repr_html_(self) -> str:
        parts = table(self._part_records(), as_html=True)
        terms = table(self._term_records(_PRINTED_TERMS), as_html=True)
        notes = prose(self.notes(), as_html=True)
        return f"<h4>{html.escape(self.title)}</h4>{parts}{terms}{notes}"


@dataclass(frozen=True, repr=False)
class ImageExplanation(Explanation):
    """One image. `rules` and `seen` are `SceneExplanation`s, whose terms name boxes."""

    rules: Any
    seen: Any

    @property
    def image(self) -> Any:
        return self.rules.image

    @property
    def repairs(self) -> list[str]:
        """The boxes to drop or to keep, and those that are missing."""
        return self.rules.repairs

    @property
    def repair(self) -> Any:
        """The repairs in one text, or None if there is none."""
        return " ".join(self.repairs) or None

    @property
    def broken(self) -> list[Any]:
        """The groundings that the boxes with a score above 0.5 break, heaviest first."""
        return [term for term in self.seen.terms if term.contribution > 0]

    @property
    def causes(self) -> list[Any]:
        """The reading's terms. Under `map`, where the repair may mend all, those that it mends."""
        return self.rules.terms or self.broken

    @property
    def reason(self) -> str:
        most = max(self.parts, key=lambda part: part.surprisal).name
        if most != RULES:
            return _unfamiliar_to(most)
        if self.repairs:
            return self.repairs[0]
        if self.causes:
            return f"Its largest term is that of {self.causes[0].rule}."
        return "No rule is broken."

    def _term_records(self, most: int | None = None) -> Records:
        shown = self.rules.terms[:most]
        lines = [
            {"rule": term.rule, "contribution": term.contribution, "because": term.about}
            for term in shown
        ]
        if smaller := self.rules.terms[len(shown) :]:
            total = sum(term.contribution for term in smaller)
            lines.append({"rule": "(other terms)", "contribution": total})
        if cost := self.rules.repair_cost:
            lines.append({"rule": "(-log q of the repair)", "contribution": cost})
        return lines

    def records(self) -> Records:
        return [{"image": self.image} | dict(line) for line in super().records()]

    def notes(self) -> list[str]:
        notes = [self.reason] if self.unfamiliar or not (self.causes or self.repairs) else []
        if not self.rules.terms:
            notes += [f"Breaks {term.rule}: {term.about}." for term in self.broken[:_PRINTED_TERMS]]
        notes += self.repairs[:_PRINTED_TERMS]
        if others := self.repairs[_PRINTED_TERMS:]:
            notes.append(f"And {counted(len(others), 'more repair')}.")
        return notes

    def _rules_as_dict(self) -> dict[str, Any]:
        rules = self.rules.to_dict()
        del rules["row"]  # which counts within a chunk
        broken = [term._asdict() for term in self.broken]
        return {"image": rules.pop("image"), "broken": broken, "rules": rules}

    @property
    def title(self) -> str:
        image = printable(str(self.image))
        return super().title.replace(":", f", image {image}:", 1)


def _unfamiliar_to(base: str) -> str:
    return f"It looks unfamiliar, most of all to the base detector '{base}'."
