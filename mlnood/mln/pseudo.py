"""Pseudo-likelihood (Besag, 1975): Σ log P(an atom's value | all other atoms), which needs no Z.

Each term is a softmax over the atom's values, of how the count of false groundings would change.
Those changes do not depend on the weights, so they are found once and kept as sparse matrices.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mlnood.logic.program import Diagram
from mlnood.mln.arrays import batches
from mlnood.mln.counts import Counts, distinct
from mlnood.mln.likelihood import Likelihood
from mlnood.mln.network import Network


class Block(NamedTuple):
    """Some distinct worlds. An *option* is one value of one atom in one of them."""

    changes: sparse.csr_array  # (options, rules)
    barred: np.ndarray  # the options that would break a hard rule
    times: np.ndarray  # how often each world occurs


class PseudoLikelihood(Likelihood):
    exact = False

    def __init__(
        self, network: Network, counts: Counts, hard: np.ndarray, worlds: Counter[bytes]
    ) -> None:
        super().__init__(counts, hard)
        self._sizes = np.array(network.sizes[: network.modelled])
        self._first = network.first[: network.modelled + 1]
        self._atom_of = np.arange(network.modelled).repeat(self._sizes)
        self._gather = _groups(tuple(self._first.tolist()), 1)
        shapes = defaultdict(list)
        for grounding in network.program.groundings:
            if grounding.atoms:
                shapes[grounding.diagram].append((grounding.rule, *grounding.atoms))
        uses = {diagram: np.array(rows) for diagram, rows in shapes.items()}
        cost = sum(len(rows) * sum(a.size for a in each.layers) for each, rows in uses.items())
        values, times = distinct(network, worlds)
        self._blocks = []
        for part in batches(len(times), cost + self._first[-1]):
            changes = self._changes(uses, values[:, part], network.program.rules)
            barred = np.flatnonzero(changes @ hard.astype(float))
            self._blocks.append(Block(changes, barred, times[part]))
            self.hessian_cost += int(np.square(np.diff(changes.indptr), dtype=float).sum()) // 20

    def _changes(
        self, uses: dict[Diagram, np.ndarray], world: np.ndarray, rules: int
    ) -> sparse.csr_array:
        """Options are numbered value by value, with the worlds innermost."""
        rows = world.shape[1]
        entries = [(np.empty(0), np.empty(0, np.int32), np.empty(0, np.int32))]
        for diagram, table in uses.items():
            rule, atoms = table[:, 0], table[:, 1:].T
            for layer, change in _flips(diagram, world[atoms]):
                change[atoms[layer] >= len(self._sizes)] = 0  # masks are given, not modelled
                use, row, value = at = np.nonzero(change)
                option = (self._first[atoms[layer, use]] + value) * rows + row
                entries.append((change[at], option.astype(np.int32), rule[use].astype(np.int32)))
        data, option, rule = (np.concatenate(column) for column in zip(*entries, strict=True))
        return sparse.csr_array((data, (option, rule)), shape=(self._first[-1] * rows, rules))

    def _softmax(self, block: Block, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """The block's log-likelihood, and each option's probability, (values, worlds)."""
        potential = block.changes @ np.where(self.hard, 0, -weights)
        potential[block.barred] = -np.inf
        potential = potential.reshape(-1, len(block.times))
        top = np.maximum.reduceat(potential, self._first[:-1])
        mass = np.exp(potential - top[self._atom_of])
        total = self._gather @ mass
        return -(top + np.log(total)).sum(0) @ block.times, mass / total[self._atom_of]

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = 0.0, np.zeros(len(weights))
        for block in self._blocks:
            part, probs = self._softmax(block, weights)
            value += part
            gradient += (probs * block.times).ravel() @ block.changes
        return value, gradient

    def curvature(self, weights: np.ndarray) -> np.ndarray:
        total = np.zeros((len(weights), len(weights)))
        for block in self._blocks:
            _, probs = self._softmax(block, weights)
            changes, mass = block.changes, probs * block.times
            weighted = changes.copy()
            weighted.data *= mass.ravel().repeat(np.diff(changes.indptr))
            groups = _groups(tuple(self._first.tolist()), len(block.times)).copy()
            groups.data = (probs * np.sqrt(block.times)).ravel()[groups.indices]
            mean = groups @ changes
            total += (changes.T @ weighted).toarray() - (mean.T @ mean).toarray()
        return total


@lru_cache(maxsize=4)
def _groups(first: tuple[int, ...], worlds: int) -> sparse.csr_array:
    """The matrix that sums the options of each atom in each world."""
    values = sparse.csr_array((np.ones(first[-1]), np.arange(first[-1]), first))
    return sparse.kron(values, sparse.eye_array(worlds), format="csr")


def _flips(diagram: Diagram, values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """For each layer, how falsity changes if its atom alone takes each value.

    `values` is (layers, groundings, rows); each change is (groundings, rows, values).
    """
    states = [np.zeros(values.shape[1:], np.int64)]
    for layer, value in zip(diagram.layers, values, strict=True):
        states.append(layer[states[-1], value])
    # The truth that follows from each state of a layer, when the later atoms keep their values.
    outcome = np.broadcast_to(np.array([0, 1], np.int8), (*values.shape[1:], 2))
    truth = states[-1][..., None].astype(np.int8)
    for index, layer in reversed(list(enumerate(diagram.layers))):
        yield index, truth - np.take_along_axis(outcome, layer[states[index]], -1)
        outcome = np.take_along_axis(outcome, layer.T[values[index]], -1)
