"""From the model's features to rules that are true as they are written.

A combination that is too rare becomes an implication only if the conclusion nearly always follows.
Otherwise it is an *association*, written `not (a and b)`: those are together less than expected.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import and_
from typing import NamedTuple

import numpy as np

from mlnood.logic import Rule, quote
from mlnood.logic import formula as f
from mlnood.logic import syntax as s
from mlnood.schema import Concept
from mlnood.search.density.columns import UNKNOWN, Column, Test, all_of, looked_up
from mlnood.search.density.determined import Determination
from mlnood.search.figures import Figures, Tally


class Worded(NamedTuple):
    """One finding. Only a determination takes several rules."""

    rules: list[Rule]
    figures: Figures  # on the rows that did not choose it
    is_true: bool  # and not only an association
    title: str | None = None


def weighted(formula: f.Formula, weight: float) -> Rule:
    return Rule(formula, weight=float(f"{weight:.4g}"))


class Counter:
    """Counts the rows that pass tests. A set of rows is a whole number, with a bit for each."""

    def __init__(self, cells: np.ndarray) -> None:
        self.cells = cells
        self._passing: dict[Test, int] = {}

    def passing(self, test: Test) -> int:
        if test not in self._passing:
            truth = looked_up(test.by_value(), self.cells[test.column.atom], False)
            self._passing[test] = int.from_bytes(np.packbits(truth).tobytes(), "big")
        return self._passing[test]

    def count(self, tests: Sequence[Test]) -> int:
        return reduce(and_, map(self.passing, tests)).bit_count()

    def tally(self, premise: Sequence[Test], conclusion: Sequence[Test]) -> Tally:
        """Among the rows in which none of the cells is empty."""
        tests = [*premise, *conclusion]
        known = reduce(and_, (self.passing(each) | self.passing(each.opposite()) for each in tests))
        applies = reduce(and_, map(self.passing, premise), known)
        concluded = reduce(and_, map(self.passing, conclusion), known)
        cases, by_chance = known.bit_count(), concluded.bit_count() / max(known.bit_count(), 1)
        return Tally(cases, applies.bit_count(), (applies & concluded).bit_count(), by_chance)


class Wording:
    """Rewording a pair moves weight to the base rates, so this keeps their `energies` too."""

    def __init__(self, searched: np.ndarray, held_out: np.ndarray) -> None:
        self._searched, self._held_out = Counter(searched), Counter(held_out)
        self.energies: dict[Column, np.ndarray] = {}

    def add_energies(self, column: Column, energies: np.ndarray) -> None:
        self.energies[column] = self.energies.get(column, 0) + energies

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
        both_ways = (self._is_true([a], [b.opposite()]) for c in cells for a, b in (c, c[::-1]))
        if not as_association and all(both_ways):
            for cell in cells:
                self._shift_rates(*cell, size / 2)
            return self._equivalence(first, second.opposite(), size / 2)
        self._shift_rates(first, second, size)
        return self._forbidding([first, second], size, as_association)

    def _shift_rates(self, one: Test, other: Test, weight: float) -> None:
        """Take out of the base rates what a weight on this cell adds to one on both tests."""
        for test, partner in (one, other), (other, one):
            if partner.denied:
                self.add_energies(test.column, -weight * test.by_value())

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
        for premise, conclusion in [] if as_association else readings:
            if not any(test.is_vague for test in premise) and self._is_true(premise, conclusion):
                if all(test.denied and test.column.size == 2 for test in tests):
                    formula = f.Or(*(test.opposite().formula() for test in tests))
                    return Worded([weighted(formula, weight)], self._whole([tests]), True)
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

    def determination(self, found: Determination) -> Worded:
        """A rule for each of the child's values. They share one weight, and one finding."""
        rules = []
        for value in np.unique(found.usual[found.usual != UNKNOWN]).tolist():
            premises = np.flatnonzero(found.usual == value)
            premise, conclusion = _among(found.parent, premises), Test(found.child, value, value)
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
        title = f"{quote(found.parent.name)} determines {quote(found.child.name)}"
        if not tally.is_borne_out:
            title = title.replace(" determines ", " often determines ", 1)
        return Worded(rules, tally.figures(), tally.is_borne_out, title)

    def profiles(self, found: list[Determination]) -> Iterator[tuple[Worded, float]]:
        """For each value of one parent, a rule with all that it determines, and its share of rows.

        Such as `class = stop -> color = red and shape = octagon`.
        """
        parent = found[0].parent
        found = sorted(found, key=lambda each: each.child.atom)
        for value in range(parent.size):
            premise = [Test(parent, value, value)]
            usual = [(each.child, int(each.usual[value])) for each in found]
            conclusion = [_is(child, then) for child, then in usual if then != UNKNOWN]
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

    # Base rates

    def base_rates(self, column: Column) -> tuple[list[Worded], list[Rule]]:
        """A number's bounds, and a rule against each other value but the most common one."""
        energies = self.energies[column] - self.energies[column].min()
        bounds, by_weight = [], defaultdict(list)
        for value in np.delete(np.arange(column.size), energies.argmin()).tolist():
            test = Test(column, value, value)
            is_outermost = bool(column.cuts) and value in (0, column.size - 1)
            if is_outermost and not self._searched.count([test]):
                rule = weighted(test.opposite().formula(), energies[value])
                figures = self._held_out.tally([], [test.opposite()]).figures()
                bounds.append(Worded([rule], figures, is_true=True))
            else:
                by_weight[round(energies[value], 3), value if column.cuts else None].append(value)
        rates = []
        for (weight, _), values in by_weight.items():
            if len(values) > 1:
                rates.append(weighted(f.Not(_among(column, np.array(values))), weight))
            else:
                rates.append(weighted(_is(column, values[0]).opposite().formula(), weight))
        return bounds, [rule for rule in rates if rule.weight or column.cuts]


def _reads_as_denial(test: Test) -> bool:
    """A number's threshold does not, nor does the other of two named values."""
    concept = test.column.declared
    return isinstance(concept, Concept) and (concept.boolean or len(concept.values) > 2)


def _is(column: Column, value: int) -> Test:
    return Test(column, value, value)


def _among(column: Column, values: np.ndarray) -> f.Formula:
    concept = column.declared
    if len(values) == 1 or not isinstance(concept, Concept):
        # Neighbouring intervals make one.
        runs = np.split(values, 1 + np.flatnonzero(np.diff(values) > 1))
        return f.joined(f.Or, [Test(column, int(r[0]), int(r[-1])).formula() for r in runs])
    names = [concept.values[value] for value in values]
    test = f.In(f.atom(concept), *map(f.constant, names))
    items = [s.Name(name, 0) if isinstance(name, str) else s.Number(name, 0) for name in names]
    test.choices = s.Listing(tuple(items), 0)
    return test


def _tally_of(found: Determination, usual: np.ndarray, cells: np.ndarray) -> Tally:
    parents, children = cells[found.parent.atom], cells[found.child.atom]
    known = (parents != UNKNOWN) & (children != UNKNOWN)
    expected, children = usual[parents[known]], children[known]
    applies = expected != UNKNOWN
    shares = np.bincount(children, minlength=found.child.size) / max(len(children), 1)
    by_chance = float(shares[expected[applies]].mean()) if applies.any() else 0.0
    return Tally(len(children), int(applies.sum()), int((expected == children).sum()), by_chance)
