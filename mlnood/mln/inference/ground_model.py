"""The ground model that an engine works on: some atoms, and the groundings that read them."""

import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from mlnood.logic.bundle import Bundle
from mlnood.logic.diagrams import Forest
from mlnood.logic.program import Diagram, Grounding
from mlnood.memory import blocks, rows_at_once
from mlnood.mln.arrays import starts

if TYPE_CHECKING:
    from scipy import sparse


class GroundModel:
    """Arrays here have columns last. A world is (atoms, columns), and each column is a problem."""

    def __init__(self, sizes: np.ndarray, bundles: Sequence[Bundle]) -> None:
        self.sizes = sizes  # how many values each atom has
        self.first_value = starts(sizes)
        self.bundles = [bundle for bundle in bundles if len(bundle.atoms)]
        self.grounding_count = sum(len(bundle.atoms) for bundle in self.bundles)

    @cached_property
    def rule_of(self) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int64), *(each.rules for each in self.bundles)])

    @cached_property
    def times(self) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int64), *(each.times for each in self.bundles)])

    @cached_property
    def groundings(self) -> list[Grounding]:
        """One object for each, in the order of `rule_of`."""
        return [grounding for bundle in self.bundles for grounding in bundle.groundings()]

    def values_of(self, atoms: np.ndarray) -> np.ndarray:
        """Where the values of these atoms stand among those of all atoms."""
        sizes = self.sizes[atoms]
        shift = self.first_value[atoms] - starts(sizes)[:-1]
        return np.arange(sizes.sum()) + shift.repeat(sizes)

    def energy(self, weights: np.ndarray, world: np.ndarray) -> np.ndarray:
        """Σ w v in each column, under finite weights."""
        total = np.zeros(world.shape[1])
        for bundle in self._slices(world.shape[1]):
            costs = weights[bundle.rules] * bundle.times
            if costs.any():
                total += costs @ bundle.is_false(world)
        return total

    def false_counts(self, world: np.ndarray, rules: int) -> np.ndarray:
        """Each rule's false groundings, over all columns."""
        counts = np.zeros(rules)
        for bundle in self._slices(world.shape[1]):
            counts += np.bincount(bundle.rules, bundle.times * bundle.is_false(world).sum(1), rules)
        return counts

    def settled_cost(self, weights: np.ndarray) -> float:
        """Σ w v of the groundings that read no atom. Only false ones are kept in a model."""
        settled = (bundle for bundle in self.bundles if not bundle.diagram.layers)
        return sum(float(weights[bundle.rules] @ bundle.times) for bundle in settled)

    def breaks(self, rules: np.ndarray, world: np.ndarray) -> np.ndarray:
        """Whether each column breaks any of the rules that a Boolean array marks."""
        return self.energy(rules.astype(float), world) > 0

    def _slices(self, columns: int) -> Iterator[Bundle]:
        for bundle in self.bundles:
            yield from map(bundle.take, blocks(len(bundle.atoms), rows_at_once(columns)))

    @cached_property
    def neighbours(self) -> "sparse.csr_array":
        """A link between any two atoms that share a grounding."""
        return self._graph(complete=True)

    @cached_property
    def links(self) -> "sparse.csr_array":
        """Only enough of those to connect each grounding's atoms, which is linear in its length."""
        return self._graph(complete=False)

    def _graph(self, complete: bool) -> "sparse.csr_array":
        from scipy import sparse

        pairs = [np.empty((2, 0), np.int32)]
        for bundle in self.bundles:
            layers = np.arange(bundle.atoms.shape[1])
            left, right = np.triu_indices(len(layers), 1) if complete else (layers[:-1], layers[1:])
            ends = [bundle.atoms[:, left].ravel(), bundle.atoms[:, right].ravel()]
            pairs.append(np.stack(ends).astype(np.int32))
        first, second = np.concatenate(pairs, 1)
        shape = len(self.sizes), len(self.sizes)
        links = sparse.csr_array((np.ones(len(first), bool), (first, second)), shape)
        return links + links.T

    def components(self) -> np.ndarray:
        """The number of each atom's connected component."""
        from scipy.sparse.csgraph import connected_components

        return connected_components(self.links, directed=False)[1]

    def take(self, kept: np.ndarray) -> "GroundModel":
        """With the groundings that a Boolean array marks, in the order of `rule_of`."""
        by_bundle = np.split(kept, starts([len(bundle.atoms) for bundle in self.bundles])[1:])
        return GroundModel(self.sizes, list(map(Bundle.take, self.bundles, by_bundle)))

    def within(self, atoms: np.ndarray) -> "GroundModel":
        """The model of some whole components, with their atoms numbered afresh."""
        number = np.full(len(self.sizes), -1, np.int32)
        number[atoms] = np.arange(len(atoms))
        bundles = []
        for bundle in self.bundles:
            if bundle.diagram.layers:
                inside = bundle.take(number[bundle.atoms[:, 0]] >= 0)
                bundles.append(inside._replace(atoms=number[inside.atoms]))
        return GroundModel(self.sizes[atoms], bundles)


def planted(forest: Forest, diagram: Diagram, levels: tuple[int, ...]) -> int:
    """The diagram as a node of the forest, with its layers at any levels, even equal ones."""
    below = [0, 1]
    for level, layer in zip(levels[::-1], diagram.layers[::-1], strict=True):
        nodes = []
        for row in layer:
            branches = []
            for target in np.unique(row):
                test = forest.node(level, tuple((row == target).astype(int).tolist()))
                branches.append(forest.apply(operator.and_, test, below[target]))
            nodes.append(forest.fold(operator.or_, branches))
        below = nodes
    return below[diagram.start]
