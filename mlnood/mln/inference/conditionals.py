"""The energy of each value of an atom while all other atoms keep theirs.

That is a step of Gibbs sampling, and the surprise of a cell. Worlds come in one-hot form, so that
nearly all of the work is products with sparse matrices.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mlnood.logic.bundle import Bundle
from mlnood.logic.program import Diagram
from mlnood.mln.factors import can_reach
from mlnood.mln.flips import flips
from mlnood.mln.inference.ground_model import GroundModel

_MOST_PATHS = 32  # to false; a diagram with more is run layer by layer
_MANY_VALUES = 32

# A path is the values that it allows, for each layer that it constrains.
Path = list[tuple[int, np.ndarray]]


class Energies(NamedTuple):
    """The work for some atoms. A *condition* is a path to false, less its test of one atom."""

    base: np.ndarray  # (values, 1), from groundings that read one atom
    pairs: sparse.csr_array  # (values, all values), from those that read two
    tests: sparse.csr_array  # (conditions, all values)
    needed: np.ndarray  # (conditions, 1): how many tests each has
    effects: sparse.csr_array  # (values, conditions)
    walks: list[tuple[Bundle, np.ndarray, np.ndarray]]  # with weights, and each atom's first value

    def __call__(self, one_hot: np.ndarray, world: np.ndarray) -> np.ndarray:
        """(values, columns), up to a constant for each atom."""
        energies = self.pairs @ one_hot
        energies += self.base
        if len(self.needed):
            energies += self.effects @ (self.tests @ one_hot == self.needed).astype(one_hot.dtype)
        for bundle, weights, first in self.walks:
            for layer, change in flips(bundle.diagram, world[bundle.atoms.T]):
                own = np.flatnonzero(first[:, layer] >= 0)
                if len(own):
                    places = first[own, layer, None] + np.arange(change.shape[2])
                    costs = change[own].transpose(0, 2, 1) * weights[own, None, None]
                    np.add.at(energies, places, costs)
        return energies

    @property
    def memory(self) -> int:
        """Numbers for one column."""
        walked = sum(
            len(b.atoms) * layer.size for b, *_ in self.walks for layer in b.diagram.layers
        )
        return len(self.base) + 2 * len(self.needed) + walked

    @property
    def work(self) -> int:
        """For one column, in multiplications."""
        walked = sum(bundle.atoms.size for bundle, *_ in self.walks)
        return self.pairs.nnz + self.tests.nnz + 20 * len(self.needed) + 200 * walked


class Conditionals:
    def __init__(self, model: GroundModel, weights: np.ndarray, dtype: type[np.floating]) -> None:
        """The weights are finite."""
        self._model, self._weights, self._dtype = model, weights, dtype
        values = int(model.first_value[-1])
        self._base = np.zeros((values, 1), dtype)
        self._walked: list[Bundle] = []
        pairs, tests = _Entries(dtype), _Entries(dtype)
        path_of, atom_of, costs_of = [np.empty(0, int)], [np.empty(0, int)], [np.empty(0)]
        test_count = path_count = 0
        for bundle in model.bundles:
            costs = weights[bundle.rules] * bundle.times
            if not bundle.diagram.layers or not costs.any():
                continue
            paths = _paths_to_false(bundle.diagram)
            if paths is None:
                self._walked.append(bundle)
                continue
            for path in paths:
                places = [model.first_value[bundle.atoms[:, [i]]] + own for i, own in path]
                if len(path) == 1:
                    np.add.at(self._base[:, 0], places[0], costs[:, None])
                elif len(path) == 2:
                    self._add_pair(pairs, bundle, path, costs[:, None])
                else:
                    numbers = np.arange(len(costs))
                    for (layer, _), own in zip(path, places, strict=True):
                        tests.add(test_count + numbers[:, None], own, 1)
                        path_of.append(path_count + numbers)
                        atom_of.append(bundle.atoms[:, layer])
                        costs_of.append(costs)
                        test_count += len(costs)
                    path_count += len(costs)
        one_way = pairs.matrix(values, values)
        self._pairs = one_way + one_way.T
        self._tests = tests.matrix(test_count, values)
        self._path_of, self._atom_of = np.concatenate(path_of), np.concatenate(atom_of)
        self._costs = np.concatenate(costs_of).astype(dtype)
        grouping = _Entries(dtype)
        grouping.add(self._path_of, np.arange(test_count), 1)
        self._paths = grouping.matrix(path_count, test_count) @ self._tests
        self._lengths = np.bincount(self._path_of).astype(dtype)

    def _add_pair(self, pairs: "_Entries", bundle: Bundle, path: Path, costs: np.ndarray) -> None:
        """A test that passes most of many values is 1 less its opposite, which has few entries."""
        places, signs = [], []
        for layer, passing in path:
            size = bundle.diagram.layers[layer].shape[1]
            is_broad = size > _MANY_VALUES and 2 * len(passing) > size
            values = np.setdiff1d(np.arange(size), passing) if is_broad else passing
            places.append(self._model.first_value[bundle.atoms[:, [layer]]] + values)
            signs.append(-1 if is_broad else 1)
        for own, other in (0, 1), (1, 0):
            if signs[other] < 0:
                np.add.at(self._base[:, 0], places[own], signs[own] * costs)
        pairs.add(places[0][:, :, None], places[1][:, None], signs[0] * signs[1] * costs[:, None])

    def of(self, atoms: np.ndarray) -> Energies:
        model = self._model
        values = model.values_of(atoms)
        first = np.full(len(model.sizes), -1)
        first[atoms] = np.cumsum(model.sizes[atoms]) - model.sizes[atoms]
        own = np.flatnonzero(first[self._atom_of] >= 0)
        own_tests, paths = self._tests[own], self._path_of[own]
        effects = sparse.diags_array(self._costs[own]) @ own_tests[:, values]
        walks = []
        for bundle in self._walked:
            touched = bundle.take((first[bundle.atoms] >= 0).any(1))
            if len(touched.atoms):
                weights = self._weights[touched.rules] * touched.times
                walks.append((touched, weights.astype(self._dtype), first[touched.atoms]))
        return Energies(
            self._base[values],
            self._pairs[values],
            self._paths[paths] - own_tests,
            self._lengths[paths, None] - 1,
            effects.T.tocsr(),
            walks,
        )

    def one_hot(self, world: np.ndarray) -> np.ndarray:
        one_hot = np.zeros((len(self._base), world.shape[1]), self._dtype)
        np.put_along_axis(one_hot, world + self._model.first_value[:-1, None], 1, 0)
        return one_hot


class _Entries:
    """Collects the entries of a sparse matrix. Those in one place add up."""

    def __init__(self, dtype: type[np.floating]) -> None:
        self._types: list[type] = [np.int32, np.int32, dtype]
        self._parts: list[list[np.ndarray]] = [[], [], []]
        self.add(np.empty(0), np.empty(0), 0)

    def add(self, rows: np.ndarray, columns: np.ndarray, amounts: np.ndarray | int) -> None:
        arrays = np.broadcast_arrays(rows, columns, amounts)
        for parts, array, dtype in zip(self._parts, arrays, self._types, strict=True):
            parts.append(array.astype(dtype).ravel())

    def matrix(self, height: int, width: int) -> sparse.csr_array:
        rows, columns, amounts = map(np.concatenate, self._parts)
        return sparse.csr_array((amounts, (rows, columns)), (height, width))


def _paths_to_false(diagram: Diagram) -> list[Path] | None:
    """They exclude each other. None if there are too many."""
    paths: list[tuple[int, Path]] = [(0, [])]
    can_fail = can_reach(diagram, False)
    for depth, layer in enumerate(diagram.layers):
        longer = []
        for state, path in paths:
            targets = np.unique(layer[state])
            for target in targets[can_fail[depth + 1][targets]]:
                test = [(depth, np.flatnonzero(layer[state] == target))]
                longer.append((target, path + test if len(targets) > 1 else path))
        if len(longer) > _MOST_PATHS and len(diagram.layers) > 2:
            return None
        paths = longer
    return [path for _, path in paths]
