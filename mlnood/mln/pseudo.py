"""Pseudo-likelihood (Besag, 1975): Σ log P(an atom's value | all other atoms), which needs no Z.

Each term is a softmax over the atom's values, of how the count of false groundings would change.
Those changes do not depend on the weights, so they are found once and kept as sparse matrices.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mlnood.logic.bundle import Bundle, bundled
from mlnood.memory import working_blocks
from mlnood.mln.counts import Counts, distinct
from mlnood.mln.flips import rule_changes
from mlnood.mln.likelihood import Likelihood
from mlnood.mln.network import GroundNetwork

ROWS_PER_RULE = 10  # from which the rows alone show how the rules' gradients vary together


class Terms(NamedTuple):
    """The atom and the row of each term of some `Options`. A *term* is one atom in one world."""

    atom: np.ndarray
    row: np.ndarray
    neighbours: sparse.csr_array  # (atoms, atoms): not zero where two atoms share a grounding


@dataclass(frozen=True)
class Options:
    """Some distinct worlds. An *option* is one value of one atom in one of them.

    Options are numbered value by value, with the worlds innermost.
    """

    changes: sparse.csr_array  # (options, rules)
    barred: np.ndarray  # the options that would break a hard rule
    taken: np.ndarray  # (atoms, worlds): the place of each atom's own value among all values
    times: np.ndarray  # how often each world occurs
    first_value: np.ndarray  # of each atom, and then the end

    def conditionals(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """The log pseudo-likelihood, and each option's probability, (values, worlds)."""
        potential = self.changes @ -weights
        potential[self.barred] = -np.inf
        potential = potential.reshape(-1, len(self.times))
        sizes = np.diff(self.first_value)
        if len(sizes) == 1:  # as in a condensed likelihood, which a sampler calls very often
            top = potential.max(0)
            potential -= top
            mass = np.exp(potential, out=potential)
            total = mass.sum(0)
            mass /= total
            return -(top + np.log(total)) @ self.times, mass
        top = np.maximum.reduceat(potential, self.first_value[:-1])
        mass = np.exp(potential - top.repeat(sizes, 0))
        total = self._sum_by_atom(worlds=1) @ mass
        return -(top + np.log(total)).sum(0) @ self.times, mass / total.repeat(sizes, 0)

    def gradient(self, conditionals: np.ndarray) -> np.ndarray:
        return (conditionals * self.times).ravel() @ self.changes

    def curvature(self, conditionals: np.ndarray) -> np.ndarray:
        """The covariance of the changes, summed over the atoms and the worlds."""
        changes = self.changes.tocsr()
        weighted = changes.copy()
        weighted.data *= (conditionals * self.times).ravel().repeat(np.diff(changes.indptr))
        mean = self.scores(conditionals)
        return (changes.T @ weighted).toarray() - (mean.T @ mean).toarray()

    def scores(self, conditionals: np.ndarray) -> sparse.csr_array:
        """Each term's gradient, times the root of how often its world occurs, (terms, rules)."""
        averaging = self._sum_by_atom(len(self.times)).copy()
        averaging.data = (conditionals * np.sqrt(self.times)).ravel()[averaging.indices]
        return averaging @ self.changes

    def _sum_by_atom(self, worlds: int) -> sparse.csr_array:
        return _sum_by_atom(self.first_value.tobytes(), worlds)


class PseudoLikelihood(Likelihood):
    exact = False

    def __init__(self, network: GroundNetwork, counts: Counts, hard: np.ndarray) -> None:
        super().__init__(counts, hard)
        self._network = network
        self._blocks = list(option_blocks(network, counts.worlds or Counter(), hard))
        for block in self._blocks:
            rules_per_option = np.diff(block.changes.indptr)
            self.hessian_cost += int(np.square(rules_per_option, dtype=float).sum()) // 20

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = 0.0, np.zeros(len(weights))
        for block in self._blocks:
            own_value, conditionals = block.conditionals(self.soft(weights))
            value += own_value
            gradient += block.gradient(conditionals)
        return value, gradient

    def curvature(self, weights: np.ndarray) -> np.ndarray:
        total = np.zeros((len(weights), len(weights)))
        for block in self._blocks:
            total += block.curvature(block.conditionals(self.soft(weights))[1])
        return total

    def score_variance(self, weights: np.ndarray) -> np.ndarray:
        """The terms of a row share their evidence, so their gradients vary together.

        Many rows show that directly, whether or not the rules are right. With few, the products
        of terms that share no grounding are left out: the rules say that those average to zero.
        """
        has_many_rows = self.counts.rows >= ROWS_PER_RULE * len(weights)
        total = np.zeros((len(weights), len(weights)))
        for block, terms in zip(self._blocks, self._terms(), strict=True):
            scores = block.scores(block.conditionals(self.soft(weights))[1])
            if has_many_rows:
                by_row = (_indicator(terms.row) @ scores).toarray()
                total += by_row.T @ by_row
            else:
                total += (scores.T @ (_neighbouring(terms) @ scores)).toarray()
        return total

    def _terms(self) -> Iterator[Terms]:
        """For each block."""
        program, atoms = self._network.program, self._network.modelled
        reads = [
            (index, atom)
            for index, grounding in enumerate(program.groundings)
            for atom in grounding.atoms
            if atom < atoms
        ]
        places = np.array(reads, np.int64).reshape(-1, 2).T
        incidence = sparse.csr_array(
            (np.ones(len(reads)), places), (len(program.groundings), atoms)
        )
        neighbours = incidence.T @ incidence
        for block in self._blocks:
            atom, row = np.indices((atoms, len(block.times))).reshape(2, -1)
            yield Terms(atom, row, neighbours)

    def condensed(self) -> Likelihood:
        return _Condensed(self, self._blocks)


class _Condensed(PseudoLikelihood):
    """A term reads only its atom's neighbours, so most terms recur. Here each is kept once.

    All terms with as many values form one block, as if they were one atom in different worlds.
    """

    def __init__(self, whole: PseudoLikelihood, blocks: list[Options]) -> None:
        Likelihood.__init__(self, whole.counts, whole.hard)
        sizes = np.unique(np.concatenate([np.diff(block.first_value) for block in blocks]))
        self._blocks = [_distinct_terms(blocks, size, whole.hard) for size in sizes]

    def score_variance(self, weights: np.ndarray) -> np.ndarray:
        raise NotImplementedError("a condensed likelihood no longer knows its terms' rows")


def _distinct_terms(blocks: list[Options], size: int, hard: np.ndarray) -> Options:
    """The distinct terms of the atoms that have `size` values."""
    # Terms are told apart by a random linear function of their changes.
    rng = np.random.default_rng(0)
    by_rule, by_value = rng.standard_normal(len(hard)), rng.standard_normal(size)
    options, keys, times, taken = [], [], [], []
    for block in blocks:
        atoms = np.flatnonzero(np.diff(block.first_value) == size)
        first, worlds = block.first_value[atoms, None], len(block.times)
        of_first_value = (first * worlds + np.arange(worlds)).ravel()
        options.append(of_first_value + worlds * np.arange(size)[:, None])  # (size, terms)
        keys.append((by_value[:, None] * (block.changes @ by_rule)[options[-1]]).sum(0))
        times.append(np.tile(block.times, len(atoms)))
        taken.append((block.taken[atoms] - first).ravel())

    all_keys = np.concatenate(keys)
    _, kept, same_as = np.unique(all_keys, return_index=True, return_inverse=True)
    total_times = np.bincount(kept[same_as], np.concatenate(times), len(all_keys))
    is_kept = total_times > 0
    kept_by_block = np.split(is_kept, np.cumsum([len(each) for each in keys])[:-1])
    rows = [
        block.changes[own[value, is_own_kept]]
        for value in range(size)
        for block, own, is_own_kept in zip(blocks, options, kept_by_block, strict=True)
    ]
    changes = sparse.vstack(rows, "csr").tocsc()  # a few long columns multiply faster
    barred = np.flatnonzero(changes @ hard.astype(float))
    own_values = np.concatenate(taken)[None, is_kept]
    return Options(changes, barred, own_values, total_times[is_kept], np.array([0, size]))


def _indicator(labels: np.ndarray, count: int | None = None) -> sparse.csr_array:
    """The matrix that sums the rows that have each label."""
    shape = count or labels.max() + 1, len(labels)
    return sparse.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))), shape)


def _neighbouring(terms: Terms) -> sparse.csr_array:
    """1 for each two terms of one row whose atoms share a grounding, or are the same."""
    atoms, rows = terms.neighbours.shape[0], terms.row.max() + 1
    in_one_row = (terms.neighbours + sparse.eye_array(atoms)).astype(bool)
    in_all_rows = sparse.kron(sparse.eye_array(rows), in_one_row, format="csr")
    places = _indicator(terms.row * atoms + terms.atom, rows * atoms)
    return places.T @ in_all_rows @ places


def option_blocks(
    network: GroundNetwork, worlds: Counter[bytes], hard: np.ndarray
) -> Iterator[Options]:
    """The options of a tally of worlds, as many worlds at a time as are quick to work on."""
    bundles = bundled(network.program.groundings)
    first_value = network.first_value[: network.modelled + 1]
    # The diagrams are worked on one at a time, so the largest decides.
    costs = [len(each.atoms) * sum(x.size for x in each.diagram.layers) for each in bundles]
    cost = first_value[-1] + max(costs, default=0)
    values, times = distinct(network, worlds)
    for block in working_blocks(len(times), cost):
        changes = option_changes(network, bundles, values[:, block])
        barred = np.flatnonzero(changes @ hard.astype(float))
        taken = first_value[:-1, None] + values[: network.modelled, block]
        yield Options(changes, barred, taken, times[block], first_value)


def option_changes(
    network: GroundNetwork, bundles: list[Bundle], worlds: np.ndarray
) -> sparse.csr_array:
    """`Options.changes` of some of a network's groundings, for worlds that are (atoms, rows)."""
    rows = worlds.shape[1]
    first_option = network.first_value[:-1, None] * rows + np.arange(rows)
    first_option[network.modelled :] = -1
    shape = network.first_value[network.modelled] * rows, network.program.rules
    return rule_changes(bundles, worlds, first_option, rows, shape)


@lru_cache(maxsize=4)
def _sum_by_atom(first_value: bytes, worlds: int) -> sparse.csr_array:
    """The matrix that sums the options of each atom in each world."""
    first = np.frombuffer(first_value, np.int64).copy()
    entries = np.ones(first[-1]), np.arange(first[-1]), first
    in_one_world = sparse.csr_array(entries, shape=(len(first) - 1, first[-1]))
    return sparse.kron(in_one_world, sparse.eye_array(worlds), format="csr")
