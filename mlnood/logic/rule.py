"""One rule: what it means, how it was written, and its groundings."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from mlnood.errors import RuleError
from mlnood.logic import limits
from mlnood.logic import syntax as s
from mlnood.logic.formula import Formula, concepts_read, count_bindings, head_and_body, negated
from mlnood.logic.ground import Draft, Grounder
from mlnood.logic.printing import show_formula
from mlnood.logic.program import Grounding
from mlnood.logic.source import Mistake, Source


class Written(NamedTuple):
    """A rule as its author wrote it, with a template's values filled in."""

    source: Source
    tree: s.Node


@dataclass(frozen=True, eq=False, repr=False)
class Rule:
    """A sympy formula and its weight. `str(rule)` is its line in a rule file."""

    formula: Formula
    name: str | None = None
    weight: float | None = None  # None is to be learned; infinity is hard
    prior: s.Prior | None = None
    written: Written | None = None  # None for a rule that was derived or discovered
    _drafts: dict[object, Draft] = field(default_factory=dict)

    @cached_property
    def text(self) -> str:
        """The formula, tidy and parseable, without name or weight."""
        return s.show(self.written.tree) if self.written else show_formula(self.formula)

    @property
    def label(self) -> str:
        return self.name or self.text

    @property
    def hard(self) -> bool:
        return self.weight == math.inf

    @property
    def where(self) -> str:
        return self.written.source.where(self.written.tree.at) if self.written else "<derived>"

    @cached_property
    def reads(self) -> frozenset[str]:
        """The names of the concepts and numbers that it reads."""
        return frozenset(concepts_read(self.formula))

    @property
    def grounding_count(self) -> int:
        return count_bindings(head_and_body(self.formula)[0])

    def negated(self) -> str:
        """The opposite formula, inside any leading forall: with weight -w, the same model."""
        return show_formula(negated(self.formula))

    def ungrounded(self) -> "Rule":
        """A copy that shares no groundings, for declarations that number the atoms differently."""
        return replace(self, _drafts={})

    def ground(self, grounder: Grounder, index: int) -> Draft:
        """This rule's groundings as rule number `index`. Its copies share the work."""
        masks = tuple((name, grounder.first_atom[m.name]) for name, m in grounder.masks.items())
        if masks not in self._drafts:
            try:
                self._drafts[masks] = grounder.ground(self.formula, index)
            except limits.TooLarge as error:
                raise self.error(str(error)) from None
        draft = self._drafts[masks]
        if draft.groundings[0].rule == index:
            return draft
        renumbered = [Grounding(index, *grounding[1:]) for grounding in draft.groundings]
        return Draft(tuple(renumbered), draft.scales)

    def error(self, complaint: str) -> RuleError:
        return self.error_here(f"the rule '{self.label[:80]}' {complaint}")

    def error_here(self, message: str) -> RuleError:
        """An error that points at this rule, if it has a place in a text."""
        if self.written is None:
            return RuleError(message)
        return Mistake(self.written.source, self.written.tree.at, message)

    def __str__(self) -> str:
        line = f"{s.quote(self.name)}: {self.text}" if self.name else self.text
        weight = s.show_weight(self.weight, self.prior)
        return f"{line} @ {weight}" if weight else line

    def __repr__(self) -> str:
        return f"<Rule {self}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))
