"""Groundings as tables of log-potentials over a few variables each.

Groundings that read the same few atoms share a table. One that reads many, such as a sum,
becomes a chain of tables instead, linked by new variables that hold its diagram's state.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from math import prod

import numpy as np
import torch
from torch import Tensor

from mlnood.logic.program import Diagram, Grounding
from mlnood.mln.arrays import constant, starts, strides

# Stands for infinite energy. Being finite, it gives zero gradients where infinity gives NaN.
IMPOSSIBLE = 1e30

Scope = tuple[int, ...]


class Factors:
    """The scopes are known at once; the tables are built when they are first used.

    A table's axes are its variables in increasing order, those outside `free` first.
    """

    def __init__(
        self, groundings: Sequence[Grounding], sizes: Sequence[int], free: Collection[int]
    ) -> None:
        self.sizes = list(sizes)  # of the atoms, then of the chains' states
        self._atoms, self._free = len(sizes), free
        self._tables: dict[Scope, int] = {}
        # By diagram and whether it is chained: (variables read, table, grounding).
        self._penalties: dict[tuple[Diagram, bool], list[tuple[Scope, int, int]]] = {}
        self._links: list[tuple[Scope, int, np.ndarray]] = []  # (variables read, table, layer)
        sharing = Counter(frozenset(grounding.atoms) for grounding in groundings)
        for index, grounding in enumerate(groundings):
            diagram, read = grounding.diagram, grounding.atoms
            chained = _needs_chain([sizes[atom] for atom in read], sharing[frozenset(read)])
            if chained:
                read = self._chain(grounding)
            if read or not diagram.start:
                use = read, self._table(read), index
                self._penalties.setdefault((diagram, chained), []).append(use)
        self.scopes = list(self._tables)
        self.shapes = [tuple(self.sizes[v] for v in scope) for scope in self.scopes]
        self.cells = [prod(shape) for shape in self.shapes]
        self._placed: dict[torch.device, list[Tensor]] = {}

    @property
    def chained(self) -> bool:
        return bool(self._links)

    @property
    def cost(self) -> int:
        """Working memory for one column of weights."""
        return sum(self.cells) + len(self.entries[1])

    def is_free(self, variable: int) -> bool:
        return variable >= self._atoms or variable in self._free

    def potentials(self, weights: Tensor) -> Tensor:
        """All tables end to end, (cells, columns), from weights (groundings, columns)."""
        if weights.device not in self._placed:
            self._placed[weights.device] = [constant(a, weights.device) for a in self.entries]
        base, cells, groundings = self._placed[weights.device]
        if weights.shape[1] == 1:  # many times as fast without the second axis
            costs = weights[:, 0].index_select(0, groundings)
            return base.index_add(0, cells, costs, alpha=-1)[:, None]
        base = base[:, None].expand(-1, weights.shape[1])
        return base.index_add(0, cells, weights.index_select(0, groundings), alpha=-1)

    def _table(self, variables: Scope) -> int:
        scope = tuple(sorted(variables, key=lambda v: (self.is_free(v), v)))
        return self._tables.setdefault(scope, len(self._tables))

    def _chain(self, grounding: Grounding) -> Scope:
        """Link the layers but the last, and return the state and the atom that the last reads."""
        layers = grounding.diagram.layers
        state: Scope = ()
        for atom, layer, after in zip(grounding.atoms, layers, layers[1:], strict=False):
            self.sizes.append(len(after))
            read = (*state, atom, len(self.sizes) - 1)
            self._links.append((read, self._table(read), layer))
            state = read[-1:]
        return (*state, grounding.atoms[-1])

    @cached_property
    def entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The potentials at zero weight, and the pairs (cell, grounding that is false there)."""
        first = starts(self.cells)
        steps = [
            dict(zip(scope, strides(shape), strict=True))
            for scope, shape in zip(self.scopes, self.shapes, strict=True)
        ]

        def locate(read: Scope, table: int, coordinates: np.ndarray) -> np.ndarray:
            return first[table] + np.array([steps[table][v] for v in read], int) @ coordinates

        base = np.zeros(first[-1])
        for read, table, layer in self._links:
            moves = np.stack([*np.indices(layer.shape), layer]).reshape(3, -1)
            base[first[table] : first[table + 1]] = -IMPOSSIBLE
            base[locate(read, table, moves[-len(read) :])] = 0
        cells, groundings = [np.empty(0, int)], [np.empty(0, int)]
        for (diagram, chained), uses in self._penalties.items():
            false = np.argwhere(diagram.layers[-1] == 0).T if chained else _false_cells(diagram)
            cells += [locate(read, table, false) for read, table, _ in uses]
            groundings.append(np.repeat([index for *_, index in uses], false.shape[1]))
        return base, np.concatenate(cells), np.concatenate(groundings)


def _needs_chain(shape: list[int], groundings: int) -> bool:
    """For one of so many groundings that read the same atoms, which have these sizes."""
    if len(shape) > 3:
        return prod(shape) > 1 << 12
    # A chain saves little on so few atoms, and each grounding would need its own.
    return len(shape) > 1 and prod(shape) > max(1 << 20, 2 * groundings * sum(shape))


def _false_cells(diagram: Diagram) -> np.ndarray:
    """Every assignment that makes the diagram false, (layers, assignments)."""
    state, cells = np.array([diagram.start]), np.empty((0, 1), int)
    for layer, live in zip(diagram.layers, can_reach(diagram, False)[1:], strict=True):
        path, value = np.nonzero(live[layer[state]])
        state, cells = layer[state[path], value], np.vstack([cells[:, path], value])
    return cells


def can_reach(diagram: Diagram, truth: bool) -> list[np.ndarray]:
    """Before each layer and after the last: the states from which `truth` can still come."""
    live = [np.array([not truth, truth])]
    for layer in reversed(diagram.layers):
        live.append(live[-1][layer].any(1))
    return live[::-1]
