"""The energy Σ w v of single worlds, by one lookup in each table of potentials.

This is the quickest way to score rows that leave no doubt, where tables can hold the rules.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from mlnood.data import Evidence
from mlnood.mln import atoms
from mlnood.mln.arrays import constant, starts, strides
from mlnood.mln.elimination import MAX_CELLS
from mlnood.mln.factors import Factors, Scope
from mlnood.recording import is_recording

_MANY_ROWS = 1 << 14  # from which merged tables repay their making
_MERGED_CELLS = 1 << 15  # of one merged table, which should stay in cache
_MOST_ATOMS, _MOST_TABLES = 256, 512  # for merging, which needs long blocks and a quadratic search


class _Merged(NamedTuple):
    scope: Scope
    energies: np.ndarray  # with an axis for each atom of the scope


class EnergyTables:
    def __init__(self, factors: Factors, weights: Tensor) -> None:
        self._factors, device = factors, weights.device
        read = [atom for scope in factors.scopes for atom in scope]
        steps = [step for shape in factors.shapes for step in strides(shape)]
        self._atoms = constant(np.array(read, np.int64), device)  # of each table, end to end
        self._strides = constant(np.array(steps, np.float32), device)  # one for each of those
        self._first_atom = constant(starts([len(scope) for scope in factors.scopes])[:-1], device)
        self._first_cell = constant(starts(factors.cells)[:-1, None].astype(np.int32), device)
        self._energies = 0 - factors.potentials(weights[:, None])[:, 0]  # negating would give -0.0
        is_small = len(factors.sizes) <= _MOST_ATOMS and len(factors.scopes) <= _MOST_TABLES
        self._can_merge = is_small and len(factors.scopes) > 1 and weights.is_cpu

    @staticmethod
    def can_hold(factors: Factors) -> bool:
        return not factors.chained and any(factors.scopes) and sum(factors.cells) <= MAX_CELLS

    def cost(self, evidence: Evidence) -> int:
        """Working memory for one row."""
        if self._merges(evidence):
            return len(self._factors.sizes) // 4 + 8
        return 4 * (len(self._factors.sizes) + len(self._factors.scopes))

    def of_evidence(self, evidence: Evidence) -> Tensor:
        """In the most probable world of lined-up evidence, (rows,)."""
        if not self._merges(evidence):
            return self(atoms.most_probable_world(evidence, torch.float32))
        values = [row for block in atoms.most_probable_values(evidence) for row in block.numpy()]
        total = np.zeros(evidence.rows)
        for scope, energies in self._merged:
            cell = np.zeros(evidence.rows, np.min_scalar_type(energies.size))
            for atom, size in zip(scope, energies.shape, strict=True):
                cell *= size
                np.add(cell, values[atom], out=cell, casting="unsafe")
            total += energies.take(cell, mode="clip")  # which spares a check of the bounds
        return torch.from_numpy(total)

    def __call__(self, world: Tensor) -> Tensor:
        """From (atoms, rows) to (rows,)."""
        within_table = embedding_bag(
            self._atoms,
            world.float(),
            self._first_atom,
            mode="sum",
            per_sample_weights=self._strides,
        )
        cells = within_table.int().add_(self._first_cell)
        found = self._energies.index_select(0, cells.view(-1))
        return found if len(cells) == 1 else found.view(cells.shape).sum(0)

    def _merges(self, evidence: Evidence) -> bool:
        return self._can_merge and not is_recording() and evidence.rows >= _MANY_ROWS

    @cached_property
    def _merged(self) -> list[_Merged]:
        """Fewer and larger tables with the same sum. A lookup costs far more than its index."""
        factors = self._factors
        tables = self._energies.split(factors.cells)
        merged = []
        for members in _groups(factors.scopes, factors.sizes):
            scope = tuple(sorted({atom for member in members for atom in factors.scopes[member]}))
            energies = np.zeros([factors.sizes[atom] for atom in scope])
            for member in members:
                own = factors.scopes[member]
                shape = [factors.sizes[atom] if atom in own else 1 for atom in scope]
                energies += tables[member].numpy().reshape(shape)
            merged.append(_Merged(scope, energies))
        return merged


def _groups(scopes: Sequence[Scope], sizes: Sequence[int]) -> list[list[int]]:
    """Tables that fit into one. A group grows by the atoms that bring in most further tables."""
    waiting = {index: frozenset(scope) for index, scope in enumerate(scopes)}
    groups = []
    while waiting:
        covered = max(waiting.values(), key=len)
        members: list[int] = []
        while True:
            needs: dict[frozenset[int], list[int]] = defaultdict(list)
            for index, scope in waiting.items():
                needs[scope - covered].append(index)
            for index in needs.pop(frozenset(), []):
                members.append(index)
                del waiting[index]
            room = _MERGED_CELLS / prod(sizes[atom] for atom in covered)
            fitting = [more for more in needs if prod(sizes[atom] for atom in more) <= room]
            if not fitting:
                break
            covered |= max(fitting, key=lambda more: len(needs[more]) / len(more))
        groups.append(members)
    return groups
