"""Formulas on many bindings at once, in worlds where it is known which boxes are real."""

import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from sympy import Symbol

from mlnood.data.ranges import runs, spread
from mlnood.errors import TooWideError
from mlnood.logic import formula as f
from mlnood.logic.formula import Term, Variable
from mlnood.logic.geometry import is_box
from mlnood.memory import CACHED
from mlnood.mln.scenes import analysis, geometry
from mlnood.mln.scenes.analysis import Condition, free_variables
from mlnood.mln.scenes.facts import Facts

MOST_TESTED = 10**9  # bindings of one quantifier that are put to its conditions
MOST_OPEN = 10**7  # and that meet them
_BLOCK = CACHED // 4  # bindings, each of which takes several numbers
_KEYS_FOR_EACH_BOX = 16  # up to which a table of all keys is quicker than a search

_COMBINED: dict[type, Any] = {
    f.And: np.logical_and,
    f.Or: np.logical_or,
    f.Xor: np.logical_xor,
    f.Implies: operator.le,
    f.Equivalent: operator.eq,
    f.Eq: operator.eq,
    f.Ne: operator.ne,
    f.Lt: operator.lt,
    f.Le: operator.le,
    f.Gt: operator.gt,
    f.Ge: operator.ge,
    f.Add: operator.add,
    f.Mod: operator.mod,
    f.Min: np.minimum,
    f.Max: np.maximum,
}
_UNARY: dict[type, Any] = {
    f.Not: np.logical_not,
    f.Abs: np.abs,
    f.Indicator: np.float64,
    f.Pow: np.reciprocal,
}


class TooManyError(TooWideError):
    """A rule is past a limit on one image. Whoever knows both by name says so."""

    def __init__(self, image: int, complaint: str) -> None:
        super().__init__(complaint)
        self.image = int(image)


class Bindings(NamedTuple):
    """For each binding, its world and the box or value of each variable."""

    world: np.ndarray
    of: dict[Variable, np.ndarray]

    @property
    def size(self) -> int:
        return len(self.world)

    def take(self, rows: np.ndarray) -> "Bindings":
        return Bindings(
            self.world.take(rows), {name: each.take(rows) for name, each in self.of.items()}
        )


class Worlds:
    """Each is an image with some of its boxes. `boxes` lists those, sorted by their `world_of`."""

    def __init__(
        self, facts: Facts, images: np.ndarray, boxes: np.ndarray, world_of: np.ndarray
    ) -> None:
        self.facts, self.images, self.boxes, self.world_of = facts, images, boxes, world_of
        self._pools: dict[Any, tuple[np.ndarray, np.ndarray]] = {}

    @classmethod
    def of(cls, facts: Facts, images: range, is_present: np.ndarray) -> "Worlds":
        """One for each of these images."""
        first, last = facts.first_box[[images.start, images.stop]]
        boxes = first + np.flatnonzero(is_present[first:last])
        return cls(facts, np.asarray(images), boxes, facts.image_of[boxes] - images.start)

    def each(self) -> Bindings:
        return Bindings(np.arange(len(self.images)), {})

    def values(
        self, term: Term, rows: Bindings, known: Mapping[Term, np.ndarray] | None = None
    ) -> np.ndarray:
        """For each binding. `known` gives the counts of some quantifiers."""
        with np.errstate(all="ignore"):  # x / 0 is infinite, and 0 / 0 neither more nor less
            return np.broadcast_to(self._value(term, rows, known or {}), rows.size)

    def _value(self, term: Term, rows: Bindings, known: Mapping[Term, np.ndarray]) -> Any:
        facts, term = self.facts, f.written_out(term)
        kind, operands = type(term), term.args
        if kind is Variable:
            return rows.of[term]
        if kind is Symbol:
            return facts.values[term.name][self.images[rows.world]]
        if kind is f.Call:
            return facts.values[operands[0].name].take(rows.of[operands[1]])
        if kind in (f.Measure, f.Relation):
            name, boxes = operands[0].name, [rows.of[box] for box in operands[1:]]
            if len(boxes) == 1:
                return facts.measures[name].take(boxes[0])
            return geometry.OF_PAIRS[name](facts.pixels, *boxes)
        if kind in analysis.QUANTIFIERS:
            total = known[term] if term in known else self._total(term, rows)
            if kind is f.Total:
                return total
            return total > 0 if kind is f.Exists else total == 0
        if not operands:
            return self._constant(term)
        if kind is f.Mul:
            return self._product(operands, rows, known)

        first = self._value(operands[0], rows, known)
        if kind in _UNARY:
            return _UNARY[kind](first)
        if kind is f.In:
            return np.isin(first, [self._constant(each) for each in operands[1:]])
        if kind is f.Lookup:
            keys, results = facts.codes(term.table), facts.codes(term.table.values())
            order = keys.argsort()
            return results[order[np.searchsorted(keys[order], first)]]
        others = (self._value(each, rows, known) for each in operands[1:])
        return reduce(_COMBINED[kind], others, first)

    def _constant(self, term: Term) -> Any:
        value = f.value_in(term)
        if isinstance(value, bool):
            return np.bool_(value)
        return np.float64(term if value is None else self.facts.code(value))

    def _product(
        self, factors: Sequence[Term], rows: Bindings, known: Mapping[Term, np.ndarray]
    ) -> Any:
        product: Any = np.float64(1)
        for factor in factors:
            if type(factor) is f.Pow:  # dividing rounds once, and a reciprocal twice
                product = product / self._value(factor.args[0], rows, known)
            else:
                product = product * self._value(factor, rows, known)
        return product

    def _total(self, quantifier: Term, rows: Bindings) -> np.ndarray:
        parent, _, amounts = self.counted(quantifier, rows)
        return np.bincount(parent, amounts, rows.size).astype(float)

    def counted(self, quantifier: Term, rows: Bindings) -> tuple[np.ndarray, Bindings, np.ndarray]:
        """Its witnesses, counterexamples or terms: the row of each, its binding and its amount."""
        parent, inner = self.candidates(quantifier, rows)
        if analysis.is_plain_count(quantifier):  # then its conditions are all that it says
            return parent, inner, np.ones(inner.size)
        amounts = self.values(quantifier.args[0], inner)
        if type(quantifier) is f.ForAll:
            amounts = ~amounts
        kept = np.flatnonzero(amounts)
        return parent[kept], inner.take(kept), amounts[kept]

    def candidates(self, quantifier: Term, rows: Bindings) -> tuple[np.ndarray, Bindings]:
        """The bindings that may count, whichever boxes are real."""
        return self.join(rows, quantifier.args[1:], analysis.conditions_to_count(quantifier))

    def join(
        self, rows: Bindings, variables: Sequence[Variable], conditions: Sequence[Condition]
    ) -> tuple[np.ndarray, Bindings]:
        """Extend the rows by each variable in turn, and test each condition as early as can be.

        Gives the row from which each new binding comes, in rising order, and those bindings.
        """
        waiting = list(conditions)

        def due(bound: set[Variable]) -> list[Condition]:
            ready = [each for each in waiting if free_variables(each.formula) <= bound]
            waiting[:] = [each for each in waiting if each not in ready]
            return ready

        parent, rows = self._meeting(due(set(rows.of)), np.arange(rows.size), rows)
        for variable in variables:
            alone, together = due({variable}), due({variable, *rows.of})
            parent, rows = self._extended(parent, rows, variable, alone, together)
        return parent, rows

    def _meeting(
        self, conditions: Sequence[Condition], parent: np.ndarray, rows: Bindings
    ) -> tuple[np.ndarray, Bindings]:
        for formula, truth in conditions:
            kept = np.flatnonzero(self.values(formula, rows) == truth)
            parent, rows = parent[kept], rows.take(kept)
        return parent, rows

    def _extended(
        self,
        parent: np.ndarray,
        rows: Bindings,
        variable: Variable,
        alone: list[Condition],
        together: list[Condition],
    ) -> tuple[np.ndarray, Bindings]:
        if is_box(variable):
            same = next(filter(self._is_same_value, together), None)
            pool, starts, counts = self._boxes_for(rows, variable, alone, same)
            together = [each for each in together if each is not same]
        else:
            pool, together = self.facts.codes(variable.values), alone + together
            starts, counts = np.zeros(rows.size, int), np.full(rows.size, len(pool))
        if counts.sum() > MOST_TESTED:
            complaint = f"has to test more than {MOST_TESTED:,} combinations of boxes"
            raise TooManyError(self.images[rows.world[counts.argmax()]], complaint)

        parents, choices, found = [np.zeros(0, int)], [pool[:0]], 0
        for start, stop in runs(counts, _BLOCK):
            row, place = spread(starts[start:stop], counts[start:stop])
            row += start
            row, choice = self._pairs_meeting(together, rows, row, variable, pool.take(place))
            parents.append(row)
            choices.append(choice)
            if (found := found + len(row)) > MOST_OPEN:
                complaint = f"leaves more than {MOST_OPEN:,} combinations of boxes open"
                raise TooManyError(self.images[rows.world[counts.argmax()]], complaint)
        row = np.concatenate(parents)
        rows = rows.take(row)
        rows.of[variable] = np.concatenate(choices)
        return parent.take(row), rows

    def _pairs_meeting(
        self,
        conditions: Sequence[Condition],
        rows: Bindings,
        row: np.ndarray,
        variable: Variable,
        choice: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of these rows, each with its choice for the variable, those that meet the conditions."""
        for stage in analysis.in_stages(tuple(conditions)):
            longer = rows.take(row)
            longer.of[variable] = choice
            met = (self.values(formula, longer) == truth for formula, truth in stage)
            kept = np.flatnonzero(reduce(operator.and_, met))
            row, choice = row.take(kept), choice.take(kept)
        return row, choice

    def _boxes_for(
        self, rows: Bindings, variable: Variable, alone: list[Condition], same: Condition | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A list of boxes, and for each row where its own start in that and how many they are."""
        concept, wanted = None, rows.world
        if same:  # then only boxes of one kind are paired
            (name, a), (_, b) = (side.args for side in same.formula.args)
            concept, other = name.name, a if b == variable else b
            wanted = self._keys(wanted, rows.of[other], concept)
        pool, offered = self._pool(variable, alone, concept)
        keys = wanted.max(initial=0) + 1
        if keys > _KEYS_FOR_EACH_BOX * len(pool):
            starts = np.searchsorted(offered, wanted)
            return pool, starts, np.searchsorted(offered, wanted, "right") - starts
        counts = np.bincount(offered, minlength=keys)
        return pool, (np.cumsum(counts) - counts)[wanted], counts[wanted]

    def _pool(
        self, variable: Variable, alone: list[Condition], concept: str | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The boxes that meet the conditions, in the order of their keys, and those keys."""
        request = concept, *alone
        if request not in self._pools:
            everyone = Bindings(self.world_of, {variable: self.boxes})
            pool, fitting = self._meeting(alone, self.boxes, everyone)
            keys = fitting.world
            if concept is not None:
                keys = self._keys(keys, pool, concept)
                order = np.argsort(keys, kind="stable")
                pool, keys = pool[order], keys[order]
            self._pools[request] = pool, keys
        return self._pools[request]

    def _keys(self, worlds: np.ndarray, boxes: np.ndarray, concept: str) -> np.ndarray:
        """Equal for the boxes of one world that agree in the concept."""
        kinds = len(self.facts.rules.concept(concept).values)
        return worlds * kinds + self.facts.indices[concept][boxes]

    def _is_same_value(self, condition: Condition) -> bool:
        """Whether it says that two boxes agree in a concept, as kind(a) = kind(b) does."""
        formula, truth = condition
        if type(formula) is not (f.Eq if truth else f.Ne):
            return False
        left, right = formula.args
        if type(left) is not f.Call or type(right) is not f.Call:
            return False
        return left.args[0] == right.args[0] and left.args[0].name in self.facts.indices
