"""The rows as a grid of cells, and the simple tests of one cell from which rules are made.

A *column* is a concept without arguments, or such a number cut into intervals.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import NamedTuple

import numpy as np

from mlnood.data import Evidence
from mlnood.logic import formula as f
from mlnood.logic import syntax as s
from mlnood.logic.quantities import Cut, Leaf
from mlnood.logic.rules import Rules
from mlnood.mln import atoms
from mlnood.mln.network import GroundNetwork
from mlnood.schema import Concept, Number
from mlnood.search.figures import Tally

UNKNOWN = -1  # stands in an empty cell
ABSENT = -2  # stands in the cell of an absent object


@dataclass(frozen=True, eq=False)
class Column:
    atom: int
    declared: Concept | Number
    size: int  # how many values or intervals
    cuts: tuple[Cut, ...] = ()
    predicted: bool = False  # whether it comes from a network, as logits or probabilities
    is_many_valued: bool = False  # whether it is a concept that takes over two values in the rows

    @property
    def name(self) -> str:
        return self.declared.name

    def has(self, value: int) -> "Test":
        return Test(self, value, value)


class Test(NamedTuple):
    """That a column's value is among those from `first` to `last`; if `denied`, that it is not."""

    column: Column
    first: int
    last: int
    denied: bool = False

    def opposite(self) -> "Test":
        return self._replace(denied=not self.denied)

    def by_value(self) -> np.ndarray:
        """Whether it holds, for each of the column's values."""
        values = np.arange(self.column.size)
        return ((self.first <= values) & (values <= self.last)) != self.denied

    @property
    def is_vague(self) -> bool:
        """Whether it only rules out one of several values, and so makes a poor premise."""
        return self.denied and self.column.is_many_valued

    def formula(self) -> f.Formula:
        column = self.column
        if isinstance(column.declared, Concept):
            if self.denied and column.size == 2:
                return f.literal(column.declared, 1 - self.first)
            stated = f.literal(column.declared, self.first)
            return f.opposite(stated) if self.denied else stated
        number, sides = f.atom(column.declared), []
        if self.first > 0:
            sides.append(above(number, column.cuts[self.first - 1]))
        if self.last < len(column.cuts):
            sides.append(f.opposite(above(number, column.cuts[self.last])))
        if self.denied:
            return f.joined(f.Or, [f.opposite(side) for side in sides])
        return f.joined(f.And, sides)


def above(quantity: f.Term, cut: Cut) -> f.Formula:
    return (f.Gt if cut.strict else f.Ge)(quantity, f.decimal(cut.threshold))


def all_of(tests: Sequence[Test]) -> f.Formula:
    return f.joined(f.And, [test.formula() for test in tests])


def among(column: Column, values: np.ndarray) -> f.Formula:
    """That a column has one of these values, which are in rising order."""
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


def columns_of(rules: Rules, network: GroundNetwork, rows: Evidence) -> list[Column]:
    program = network.program
    numbers = {number.name: number for number in rules.numbers if not number.domains}
    columns = []
    for index, (concept, objects) in enumerate(program.atoms[: program.unmasked]):
        size = network.sizes[index]
        if quantity := program.quantity_at.get(index):
            (factor, _), *more = quantity.expression.terms
            if not more and isinstance(factor, Leaf) and factor.name in numbers:
                columns.append(Column(index, numbers[factor.name], size, quantity.cuts))
        elif not objects:
            predicted = rows.outputs[concept.name].kind != "values"
            is_many_valued = len(rows.outputs[concept.name].values().unique()) > 2
            columns.append(Column(index, concept, size, (), predicted, is_many_valued))
    return columns


def cells_of(network: GroundNetwork, rows: Evidence) -> np.ndarray:
    """Each atom's most probable value, UNKNOWN or ABSENT: (atoms, rows)."""
    lined_up = network.line_up(rows.most_probable())
    cells = atoms.most_probable_world(lined_up).numpy().astype(np.int32)
    missing = atoms.missing_atoms(lined_up)
    if missing is not None:
        cells[missing.numpy()] = UNKNOWN
    first = 0
    for output in lined_up.outputs.values():
        count = int(np.prod(output.concept.shape))
        present = rows.present(output.concept)
        if present is not None:
            cells[first : first + count][~present.reshape(rows.rows, -1).T.numpy()] = ABSENT
        first += count
    return cells


def counts_of(column: Column, cells: np.ndarray) -> np.ndarray:
    """How many rows have each of its values."""
    own = cells[column.atom]
    return np.bincount(own[own != UNKNOWN], minlength=column.size)


def most_common(counts: np.ndarray, limit: int) -> np.ndarray:
    """The values with the largest counts, the most common first."""
    return np.argsort(-counts, kind="stable")[:limit]


def looked_up(table: np.ndarray, values: np.ndarray, if_unknown: float) -> np.ndarray:
    """The table's entry for each value."""
    # As indices, ABSENT and UNKNOWN are the last two.
    return np.append(table, np.full(2, if_unknown, table.dtype))[values]


class RowCounter:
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
