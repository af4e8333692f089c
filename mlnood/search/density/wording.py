"""From the model's features to rules that are true as they are written.

A combination that is too rare becomes an implication only if the conclusion nearly always follows.
Otherwise it is an *association*, written `not (a and b)`: those are together less than expected.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlnood.logic import Rule, quote
from mlnood.logic import formula as f
from mlnood.schema import Concept
from mlnood.search.density.base_rates import weighted
from mlnood.search.density.columns import UNKNOWN, Column, RowCounter, Test, all_of, among
from mlnood.search.density.determined import Determination, child_energies, parent_energies
from mlnood.search.figures import Figures, Tally

Shift = tuple[Column, np.ndarray]  # what to add to the base energy of each of a column's values


class Worded(NamedTuple):
    """One finding. Only a determination takes several rules."""

    rules: list[Rule]
    figures: Figures  # on the rows that did not choose it
    is_true: bool  # and not only an association
    title: str | None = None
    shifts: Sequence[Shift] = ()  # with which these rules say the same as the model

    @property
    def text(self) -> str:
        return self.title or self.rules[0].text


class Wording:
    def __init__(self, searched: np.ndarray, held_out: np.ndarray) -> None:
        self._searched, self._held_out = RowCounter(searched), RowCounter(held_out)

    def bound(self, test: Test, rule: Rule) -> Worded:
        return Worded([rule], self._held_out.tally([], [test]).figures(), is_true=True)

    def conjunction(self, tests: list[Test], weight: float, as_association: bool) -> Worded:
        if len(tests) == 2:
            return self._pair(tests[0], tests[1], weight, as_association)
        return self._forbidding(tests, weight, as_association)

    def _pair(self, one: Test, other: Test, weight: float, as_association: bool) -> Worded:
        """Given the base rates, a weight on both tests holding is one on any cell of their table.

        Two of the cells are then too rare, and the rule speaks of the rarer, or of both.
        """
        if weight < 0:
            cells = [(one, other.opposite()), (one.opposite(), other)]
        else:
            cells = [(one, other), (one.opposite(), other.opposite())]
        cells.sort(key=self._searched.count)
        size = abs(weight)
        first, second = cells[0]
        readings = [reading for cell in cells for reading in (cell, cell[::-1])]
        if not as_association and all(self._is_true([a], [b.opposite()]) for a, b in readings):
            shifts = [shift for cell in cells for shift in _shifts(*cell, size / 2)]
            return self._equivalence(first, second.opposite(), size / 2)._replace(shifts=shifts)
        worded = self._forbidding([first, second], size, as_association)
        return worded._replace(shifts=_shifts(first, second, size))

    def _equivalence(self, one: Test, other: Test, weight: float) -> Worded:
        if one.denied:
            one, other = one.opposite(), other.opposite()
        if other.denied and other.column.size == 2:
            formula = f.Xor(one.formula(), other.opposite().formula())
        else:
            formula = f.Equivalent(one.formula(), other.formula())
        broken = [(one, other.opposite()), (one.opposite(), other)]
        return Worded([weighted(formula, weight)], self._whole(broken), is_true=True)

    def _whole(self, broken: Sequence[Sequence[Test]]) -> Figures:
        """Of a rule with no premise, which these combinations break."""
        held_out = self._held_out
        cases = held_out.tally(broken[0][:1], broken[0][1:]).cases
        by_chance = sum(
            math.prod(held_out.tally([], [test]).by_chance for test in tests) for tests in broken
        )
        holds = cases - sum(map(held_out.count, broken))
        return Tally(cases, cases, holds, 1 - by_chance).figures()

    def _is_true(self, premise: Sequence[Test], conclusion: Sequence[Test]) -> bool:
        searched = self._searched.tally(premise, conclusion)
        return searched.is_telling and self._held_out.tally(premise, conclusion).is_borne_out

    def _forbidding(self, tests: list[Test], weight: float, as_association: bool) -> Worded:
        """The plainest true rule against a combination, or else the association."""
        readings = [
            (tests[:at] + tests[at + 1 :], [test.opposite()]) for at, test in enumerate(tests)
        ]
        readings.sort(key=lambda reading: self._awkwardness(*reading))
        for premise, conclusion in readings:
            is_vague = any(test.is_vague for test in premise)
            if as_association or is_vague or not self._is_true(premise, conclusion):
                continue
            if all(test.denied and test.column.size == 2 for test in tests):
                formula = f.Or(*(test.opposite().formula() for test in tests))
                figures = self._whole([tests])
            else:
                formula = f.Implies(all_of(premise), all_of(conclusion))
                figures = self._held_out.tally(premise, conclusion).figures()
            return Worded([weighted(formula, weight)], figures, is_true=True)
        premise, conclusion = readings[0]
        formula = f.Not(all_of([*premise, conclusion[0].opposite()]))
        figures = self._held_out.tally(premise, conclusion).figures()
        return Worded([weighted(formula, weight)], figures, is_true=False)

    def _awkwardness(self, premise: list[Test], conclusion: list[Test]) -> tuple[int, int, int]:
        vague = sum(test.is_vague for test in premise)
        denials = sum(test.denied and _reads_as_denial(test) for test in premise)
        return vague, denials, self._searched.count(premise)

    # Determined columns

    def determination(self, found: Determination, as_association: bool) -> Worded:
        """A rule for each of the child's values. They share one weight, and one finding."""
        rules = []
        for value in np.unique(found.usual[found.usual != UNKNOWN]).tolist():
            premises = np.flatnonzero(found.usual == value)
            premise, conclusion = among(found.parent, premises), found.child.has(value)
            is_usual = found.usual == value
            tallies = [
                _tally_of(found, np.where(is_usual, value, UNKNOWN), counter.cells)
                for counter in (self._searched, self._held_out)
            ]
            if all(tally.is_borne_out for tally in tallies):
                formula = f.Implies(premise, conclusion.formula())
            else:
                formula = f.Not(f.joined(f.And, [premise, conclusion.opposite().formula()]))
            rules.append(weighted(formula, found.weight))
        tally = _tally_of(found, found.usual, self._held_out.cells)
        is_true = tally.is_borne_out and not as_association
        verb = "determines" if is_true else "often determines"
        title = f"{quote(found.parent.name)} {verb} {quote(found.child.name)}"
        rows = self._searched.cells.shape[1]
        shifts = [
            (found.child, child_energies(found, rows)),
            (found.parent, parent_energies(found, rows)),
        ]
        return Worded(rules, tally.figures(), is_true, title, shifts)

    def profiles(self, found: list[Determination]) -> Iterator[tuple[Worded, float]]:
        """For each value of one parent, a rule with all that it determines, and its share of rows.

        Such as `class = stop -> color = red and shape = octagon`.
        """
        parent = found[0].parent
        found = sorted(found, key=lambda each: each.child.atom)
        for value in range(parent.size):
            premise = [parent.has(value)]
            usual = [(each.child, int(each.usual[value])) for each in found]
            conclusion = [child.has(then) for child, then in usual if then != UNKNOWN]
            if not conclusion:
                continue
            searched = self._searched.tally(premise, conclusion)
            held_out = self._held_out.tally(premise, conclusion)
            others = math.prod(test.column.size for test in conclusion) - 1
            odds = (searched.holds + 0.5) / (searched.applies - searched.holds + 0.5)
            is_true = searched.is_borne_out and held_out.is_borne_out
            formula = f.Implies(all_of(premise), all_of(conclusion))
            if not is_true:
                formula = f.Not(f.And(all_of(premise), f.Not(all_of(conclusion))))
            if odds * others > 1:
                rule = weighted(formula, math.log(odds * others))
                yield Worded([rule], held_out.figures(), is_true), searched.applies / searched.cases


def _shifts(one: Test, other: Test, weight: float) -> list[Shift]:
    """Takes out of the base rates what a weight on this cell adds to one on both tests."""
    return [
        (test.column, -weight * test.by_value())
        for test, partner in [(one, other), (other, one)]
        if partner.denied
    ]


def _reads_as_denial(test: Test) -> bool:
    """A number's threshold does not, nor does the other of two named values."""
    concept = test.column.declared
    return isinstance(concept, Concept) and (concept.boolean or len(concept.values) > 2)


def _tally_of(found: Determination, usual: np.ndarray, cells: np.ndarray) -> Tally:
    parents, children = cells[found.parent.atom], cells[found.child.atom]
    known = (parents != UNKNOWN) & (children != UNKNOWN)
    expected, children = usual[parents[known]], children[known]
    applies = expected != UNKNOWN
    shares = np.bincount(children, minlength=found.child.size) / max(len(children), 1)
    by_chance = float(shares[expected[applies]].mean()) if applies.any() else 0.0
    return Tally(len(children), int(applies.sum()), int((expected == children).sum()), by_chance)
