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
    truth = None if line.weight == UNKNOWN else atom is line.formula
    if truth is None and predicate.name in model.closed:
        raise Mistake(source, atom.at, f"'{predicate.name}' is closed by its *, so none is unknown")
    return [Fact(predicate, constants, truth, source, atom.at)]


def data_set(model: Model, worlds: list[list[Fact]]) -> dict[str, np.ndarray]:
    """Unlisted atoms are false, unless their concept is open. Those are missing, as are unknown
    atoms and values that are never given."""
    inputs, placed = _rows(model, worlds)
    place = {kind: {c: i for i, c in enumerate(known)} for kind, known in model.types.items()}
    data: dict[str, np.ndarray] = {}
    masks: dict[str, np.ndarray] = {}
    cells = 0
    listed = [fact.predicate for facts in worlds for fact in facts]
    for predicate in dict.fromkeys([*model.predicates.values(), *listed]):
        kinds = [predicate.types[i] for i in model.axes(predicate)]
        shape = len(inputs), *(len(place[kind]) for kind in kinds)
        if (cells := cells + math.prod(shape)) > limits.EVIDENCE:
            raise DataError(f"the evidence has more cells than the limit of {limits.EVIDENCE:,}")
        if predicate.value is not None:
            data[predicate.name] = np.full(shape, "", object)
        else:
            unlisted = math.nan if predicate.name in model.open else 0
            data[predicate.name] = np.full(shape, unlisted, "f4")
        for kind in set(kinds) - set(masks):
            # A constant of the .mln file is in every world; any other, where the evidence has it.
            masks[kind] = np.tile([c in model.declared[kind] for c in place[kind]], (shape[0], 1))
    said: dict[object, object] = {}
    for (predicate, constants, truth, source, at), rows in placed:
        name, types, value = predicate
        cell = tuple(place[types[i]][constants[i]] for i in model.axes(predicate))
        for kind, constant in zip(types, constants, strict=True):
            if kind in masks:  # also where the constant is a value
                masks[kind][rows, place[kind][constant]] = True
        claims: list[tuple[object, object]] = [((name, rows[0], constants), truth)]
        index: Any = rows, *cell
        if value is None:
            data[name][index] = math.nan if truth is None else truth
        elif truth:
            data[name][index] = str(constants[value])
            claims.append(((name, rows[0], cell), constants[value]))
        if any(said.setdefault(atom, claim) != claim for atom, claim in claims):
            raise Mistake(source, at, "this contradicts an earlier line")
    for kind in model.types:  # a list of objects is only one source of its mask
        data.pop(f"{kind}_mask", None)
    data |= {f"{kind}_mask": masks[kind] for kind in sorted(masks) if not masks[kind].all()}
    if model.input and model.input not in data and any(inputs):
        data[model.input] = np.array(inputs)
    return data


def _rows(model: Model, worlds: list[list[Fact]]) -> tuple[list[str], list[tuple[Fact, list[int]]]]:
    """The name of each row's input, and each fact with the rows that it is about."""
    inputs: list[str] = []
    placed = []
    for facts in worlds:
        about = [dict(zip(f.predicate.types, f.constants, strict=True)) for f in facts]
        owners = [str(found.get(model.input or "", "")) for found in about]
        names = list(dict.fromkeys(filter(None, owners))) or [""]
        rows = {name: [row] for row, name in enumerate(names, len(inputs))}
        rows[""] = list(range(len(inputs), len(inputs) + len(names)))  # about the whole file
        placed += [(f, rows[owner]) for f, owner in zip(facts, owners, strict=True)]
        inputs += names
    return inputs, placed
