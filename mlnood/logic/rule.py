"""One rule: what was written, what it means, and its groundings."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from mlnood.logic import limits
from mlnood.logic import syntax as s
from mlnood.logic.diagrams import TooLarge
from mlnood.logic.ground import Grounder
from mlnood.logic.program import Grounding
from mlnood.logic.source import Mistake, Source
from mlnood.logic.terms import Formula


@dataclass(frozen=True, eq=False, repr=False)
class Rule:
    """A formula and its weight. `str(rule)` is its line in a rule file."""

    name: str | None
    weight: float | None  # None is to be learned; infinity is hard
    prior: s.Prior | None
    source: Source
    tree: s.Node  # as parsed, with a template's values filled in
    formula: Formula
    _groundings: dict[object, tuple[Grounding, ...]] = field(default_factory=dict)

    @cached_property
    def text(self) -> str:
        """The formula, tidy and parseable, without name or weight."""
        return s.show(self.tree)

    @property
    def label(self) -> str:
        return self.name or self.text

    @property
    def hard(self) -> bool:
        return self.weight == math.inf

    @property
    def where(self) -> str:
        return self.source.where(self.tree.at)

    def negated(self) -> str:
        """The opposite formula, inside any leading forall: with weight -w, the same model."""
        return s.show(s.negate_body(self.tree))

    def ground(self, grounder: Grounder, index: int) -> tuple[Grounding, ...]:
        """This rule's groundings as rule number `index`. Its copies share the work."""
        layout = tuple((name, grounder.offsets[m.name]) for name, m in grounder.masks.items())
        if layout not in self._groundings:
            try:
                self._groundings[layout] = grounder.ground(self.formula, index)
            except TooLarge:
                message = (
                    f"needs a decision diagram past the limit of {limits.DIAGRAM_STEPS:,} steps"
                )
                advice = "split it, or write the atoms that belong together side by side"
                raise self.error(f"{message}; {advice}") from None
        found = self._groundings[layout]
        return found if found[0].rule == index else tuple([Grounding(index, *g[1:]) for g in found])

    def error(self, complaint: str) -> Mistake:
        return Mistake(self.source, self.tree.at, f"the rule '{self.label[:80]}' {complaint}")

    def __str__(self) -> str:
        name = f"{s.quote(self.name)}: " if self.name else ""
        weight = s.show_weight(self.weight, self.prior)
        return f"{name}{self.text}{weight and ' @ '}{weight}"

    def __repr__(self) -> str:
        return f"<Rule {self}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))
