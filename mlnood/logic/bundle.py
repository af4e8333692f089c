"""Groundings as arrays, for when there are too many to give each an object of its own."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mlnood.logic.program import Diagram, Grounding


class Bundle(NamedTuple):
    """Groundings that share one diagram."""

    diagram: Diagram
    atoms: np.ndarray  # (groundings, layers)
    rules: np.ndarray  # (groundings,)
    times: np.ndarray  # (groundings,): how many of its rule's groundings each stands for

    def take(self, which: np.ndarray | slice) -> "Bundle":
        return Bundle(self.diagram, self.atoms[which], self.rules[which], self.times[which])

    def groundings(self) -> list[Grounding]:
        pairs = zip(self.rules.tolist(), self.atoms.tolist(), strict=True)
        return [Grounding(rule, (), tuple(atoms), self.diagram) for rule, atoms in pairs]

    def is_false(self, world: np.ndarray) -> np.ndarray:
        """(groundings, columns), for worlds (atoms, columns)."""
        state = np.full((len(self.atoms), world.shape[1]), self.diagram.start)
        for atoms, layer in zip(self.atoms.T, self.diagram.layers, strict=True):
            state = layer[state, world[atoms]]
        return state == 0


def bundled(groundings: Iterable[Grounding]) -> list[Bundle]:
    by_diagram = defaultdict(list)
    for grounding in groundings:
        by_diagram[grounding.diagram].append((grounding.rule, *grounding.atoms))
    tables = {diagram: np.array(rows, np.int64) for diagram, rows in by_diagram.items()}
    return [
        Bundle(diagram, table[:, 1:], table[:, 0], np.ones(len(table), np.int64))
        for diagram, table in tables.items()
    ]


def distinct_rows(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct row first occurs, and the number of each row among those.

    `np.unique(axis=0)` gives the same, but compares field by field and takes many times as long.
    """
    if not table.shape[1]:
        return np.zeros(min(len(table), 1), np.int64), np.zeros(len(table), np.int64)
    keys = _packed(table)
    _, first, number = np.unique(keys, return_index=True, return_inverse=True)
    return first, number


def equal_rows(table: np.ndarray) -> list[np.ndarray]:
    """The indices of the rows, in groups of equal ones."""
    _, group_of = distinct_rows(table)
    return np.split(group_of.argsort(kind="stable"), np.bincount(group_of).cumsum()[:-1])


def first_places(table: np.ndarray) -> np.ndarray:
    """For each entry, the first column of its row that holds the same."""
    order = table.argsort(1, kind="stable")
    is_new = np.diff(np.take_along_axis(table, order, 1), prepend=-1) != 0
    run_starts = np.maximum.accumulate(is_new * np.arange(table.shape[1]), 1)
    places = np.empty_like(table)
    np.put_along_axis(places, order, np.take_along_axis(order, run_starts, 1), 1)
    return places


def _packed(table: np.ndarray) -> np.ndarray:
    """Each row as one key: a whole number where that can hold it, and else its bytes."""
    if table.dtype.kind in "biu" and len(table):
        least = int(table.min())
        base = int(table.max()) - least + 1
        if table.shape[1] * np.log2(base) < 62:
            return (table.astype(np.int64) - least) @ base ** np.arange(table.shape[1])
    return np.ascontiguousarray(table).view(f"V{table.shape[1] * table.itemsize}")[:, 0]
