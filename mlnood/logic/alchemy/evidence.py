"""Alchemy's evidence as a data set: a row for each file, or for each input in it."""

import math
from typing import Any, NamedTuple

import numpy as np

from mlnood.errors import DataError
from mlnood.logic import limits
from mlnood.logic import syntax as s
from mlnood.logic.alchemy.model import Model, Predicate, bare
from mlnood.logic.alchemy.parser import UNKNOWN, Statement
from mlnood.logic.source import Mistake, Source
from mlnood.schema import Value


class Fact(NamedTuple):
    predicate: Predicate
    constants: tuple[Value, ...]
    truth: bool | None  # None is unknown
    source: Source
    at: int

    def as_label(self) -> "Fact":
        """The same, said of the column that holds its predicate's true values."""
        labels = self.predicate._replace(name=f"{self.predicate.name}_labels")
        return self._replace(predicate=labels)


def facts_in(model: Model, source: Source, statement: Statement) -> list[Fact]:
    line = statement.line
    if isinstance(line, s.DomainLine):  # as in pracmln, it says which objects this world has
        kind, members = model.add_constants(source, line)
        mask = Predicate(f"{kind}_mask", (kind,), None)
        return [Fact(mask, (member,), True, source, line.name.at) for member in members]
    if line.weight not in (None, UNKNOWN, math.inf):
        raise Mistake(source, line.at, "the importer does not support soft evidence")
    atom = bare(line.formula)
    if not isinstance(atom, s.Call | s.Name) or statement.closed or statement.fixed:
        raise Mistake(source, line.at, "a line of evidence is one atom, such as !Smokes(Anna)")
    predicate = model.predicate(source, atom)
    pairs = zip(predicate.types, s.children(atom), strict=True)
    constants = tuple(model.constant(source, kind, node) for kind, node in pairs)
    is_negated = atom is not line.formula
    truth = None if line.weight == UNKNOWN else not is_negated
    if truth is None and predicate.name in model.closed:
        raise Mistake(source, atom.at, f"'{predicate.name}' is closed by its *, so none is unknown")
    return [Fact(predicate, constants, truth, source, atom.at)]


def data_set(model: Model, worlds: list[list[Fact]]) -> dict[str, np.ndarray]:
    """Unlisted atoms are false, unless their concept is open. Those are missing, as are unknown
    atoms and values that are never given."""
    inputs, placed = _rows(model, worlds)
    arrays = _Arrays(model, len(inputs))
    listed = [fact.predicate for fact, _ in placed]
    for predicate in dict.fromkeys([*model.predicates.values(), *listed]):
        arrays.add(predicate)
    for fact, rows in placed:
        arrays.record(fact, rows)
    data = arrays.columns()
    if model.input and model.input not in data and any(inputs):
        data[model.input] = np.array(inputs)
    return data


class _Arrays:
    """An array for each predicate, and a mask for each type that is an axis of one."""

    def __init__(self, model: Model, rows: int) -> None:
        self._model, self._rows = model, rows
        self._positions = {
            kind: {constant: position for position, constant in enumerate(constants)}
            for kind, constants in model.types.items()
        }
        self._arrays: dict[str, np.ndarray] = {}
        self._masks: dict[str, np.ndarray] = {}
        self._cells = 0
        self._claims: dict[object, object] = {}  # what the facts so far say of each atom

    def add(self, predicate: Predicate) -> None:
        kinds = [predicate.types[axis] for axis in self._model.axes(predicate)]
        shape = self._rows, *(len(self._positions[kind]) for kind in kinds)
        self._cells += math.prod(shape)
        if self._cells > limits.EVIDENCE:
            raise DataError(f"the evidence has more cells than the limit of {limits.EVIDENCE:,}")
        if predicate.value is not None:
            self._arrays[predicate.name] = np.full(shape, "", object)
        else:
            unlisted = math.nan if predicate.name in self._model.open else 0
            self._arrays[predicate.name] = np.full(shape, unlisted, np.float32)
        for kind in set(kinds) - set(self._masks):
            # A constant of the .mln file is in every world; any other, where the evidence has it.
            everywhere = [each in self._model.declared[kind] for each in self._positions[kind]]
            self._masks[kind] = np.tile(everywhere, (self._rows, 1))

    def record(self, fact: Fact, rows: list[int]) -> None:
        name, types, value_argument = fact.predicate
        arguments = zip(types, fact.constants, strict=True)
        positions = [self._positions[kind][constant] for kind, constant in arguments]
        for kind, position in zip(types, positions, strict=True):
            if kind in self._masks:  # also where the constant is a value
                self._masks[kind][rows, position] = True
        cell = tuple(positions[axis] for axis in self._model.axes(fact.predicate))
        index: Any = rows, *cell
        self._claim(fact, (name, rows[0], fact.constants), fact.truth)
        if value_argument is None:
            self._arrays[name][index] = math.nan if fact.truth is None else fact.truth
        elif fact.truth:
            value = fact.constants[value_argument]
            self._claim(fact, (name, rows[0], cell), value)
            self._arrays[name][index] = str(value)

    def _claim(self, fact: Fact, atom: object, claim: object) -> None:
        if self._claims.setdefault(atom, claim) != claim:
            raise Mistake(fact.source, fact.at, "this contradicts an earlier line")

    def columns(self) -> dict[str, np.ndarray]:
        """With the masks of the types that some row lacks an object of."""
        columns = dict(self._arrays)
        for kind in self._model.types:  # a list of objects is only one source of its mask
            columns.pop(f"{kind}_mask", None)
        for kind, mask in sorted(self._masks.items()):
            if not mask.all():
                columns[f"{kind}_mask"] = mask
        return columns


def _rows(model: Model, worlds: list[list[Fact]]) -> tuple[list[str], list[tuple[Fact, list[int]]]]:
    """The name of each row's input, and each fact with the rows that it is about."""
    inputs: list[str] = []
    placed = []
    for facts in worlds:
        owners = [_input_named(fact, model.input) for fact in facts]
        names = list(dict.fromkeys(filter(None, owners))) or [""]
        rows = {name: [row] for row, name in enumerate(names, len(inputs))}
        rows[""] = list(range(len(inputs), len(inputs) + len(names)))  # about the whole file
        placed += [(fact, rows[owner]) for fact, owner in zip(facts, owners, strict=True)]
        inputs += names
    return inputs, placed


def _input_named(fact: Fact, input_type: str | None) -> str:
    """The input that a fact is about, or "" if it names none."""
    types = fact.predicate.types
    return str(fact.constants[types.index(input_type)]) if input_type in types else ""
