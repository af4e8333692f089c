"""How often a rule applies, how often it then holds, and how much of that is more than chance."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from mlnood.data import Evidence, Output
from mlnood.logic import Rule, Rules
from mlnood.logic import formula as f
from mlnood.mln import CompiledRules
from mlnood.search.sets import has_gap, with_gaps_ignored

TRUE_AS_WRITTEN = 0.9  # the least confidence of an implication that the search writes


class Figures(NamedTuple):
    """Shares of the rows, or for a first-order rule of the groundings. None if there are none."""

    applies: float | None  # in which its premise holds; a rule with no premise applies in all
    confidence: float | None  # of those, in which it holds
    lift: float | None  # the confidence, over what unrelated columns would give


class Tally(NamedTuple):
    cases: int
    applies: int
    holds: int  # of the cases in which it applies
    by_chance: float  # the confidence that unrelated columns would give

    def figures(self) -> Figures:
        if not self.applies:
            return Figures(0.0 if self.cases else None, None, None)
        confidence = self.holds / self.applies
        lift = confidence / self.by_chance if self.by_chance else None
        return Figures(self.applies / self.cases, confidence, lift)

    @property
    def is_borne_out(self) -> bool:
        return self.holds >= TRUE_AS_WRITTEN * self.applies

    @property
    def is_surely_true(self) -> bool:
        """With two standard errors to spare, since these rows chose the rule."""
        confidence = self.holds / (self.applies + 1)
        error = math.sqrt(confidence * (1 - confidence) / (self.applies + 1))
        return confidence - 2 * error >= TRUE_AS_WRITTEN

    @property
    def is_telling(self) -> bool:
        """Whether it is true, and with at most half of the exceptions that chance would give."""
        exceptions = self.applies - self.holds
        return self.is_surely_true and 2 * exceptions <= self.applies * (1 - self.by_chance)


def tallies(rules: Rules, rows: Evidence) -> list[Tally]:
    """Of any rules, in the rows' most probable worlds. A row with a gap in a rule is left out."""
    if not len(rules):
        return []
    formulas = [each for rule in rules for each in _formulas_to_count(rule.formula)]
    compiled = CompiledRules(rules.with_rules(map(Rule, formulas)))
    complete = with_gaps_ignored(rows.most_probable())
    false = compiled.violations(complete, "hard").numpy().reshape(rows.rows, -1, 4)
    no_premise = [type(f.head_and_body(rule.formula)[1]) is not f.Implies for rule in rules]
    if any(no_premise):  # their chance of holding is how often they do in shuffled rows
        shuffled = compiled.violations(_shuffled(complete), "hard").numpy().reshape(false.shape)
        false[:, no_premise, 3] = shuffled[:, no_premise, 3]

    found = []
    for at, rule in enumerate(rules):
        own = false[:, at][~has_gap(rows, rule.reads)]
        cases, applies, broken, by_chance = own.sum(0).round().astype(int).tolist()
        found.append(Tally(cases, applies, applies - broken, 1 - by_chance / max(cases, 1)))
    return found


def _formulas_to_count(formula: f.Formula) -> list[f.Formula]:
    """False in every case; where it applies; where it is broken; and where its conclusion fails."""
    body = f.head_and_body(formula)[1]
    never = f.with_body(formula, f.And(f.constant(False), body))
    conclusion = formula
    if type(body) is f.Implies:  # the premise's words stay, and with them its objects
        conclusion = f.with_body(formula, f.And(f.Or(f.constant(True), body), body.args[1]))
    return [never, f.does_not_apply(formula), formula, conclusion]


def _shuffled(rows: Evidence) -> Evidence:
    """Each concept's and each number's cells are dealt out anew, among the objects present."""
    generator = torch.Generator().manual_seed(0)

    def dealt(cells: torch.Tensor, present: torch.Tensor | None) -> torch.Tensor:
        present = torch.ones_like(cells, dtype=torch.bool) if present is None else present
        own = cells[present]
        return cells.masked_scatter(present, own[torch.randperm(len(own), generator=generator)])

    outputs = {
        name: Output(each.concept, each.kind, dealt(each.tensor, rows.present(each.concept)))
        for name, each in rows.outputs.items()
    }
    numbers = {
        name: replace(each, value=dealt(each.value, None)) for name, each in rows.numbers.items()
    }
    return replace(rows, outputs=outputs, numbers=numbers)
