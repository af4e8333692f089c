"""Refitting the weights beside each of many candidates at once, for the paper's search.

Worlds that break the same rules are alike to the model, so a refit needs only to know how many
worlds of each such group a candidate breaks. That makes refits small enough to do in batches.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from mlnood.data import Evidence, Output, Table
from mlnood.logic.bundle import distinct_rows
from mlnood.mln.newton import newton
from mlnood.search.job import Job
from mlnood.search.sets import NetworkSets, draw, read
from mlnood.search.stepwise import PRECISION

Scores = list[np.ndarray]  # for each network, (candidates, its inliers and then its outliers)


@dataclass(frozen=True)
class Validation:
    """One network's rows."""

    train: Table
    train_rows: int
    train_violations: np.ndarray  # by id: in how many training rows the candidate is false
    sample: Evidence  # the inliers, then each set of outliers
    ends: np.ndarray  # of those sets, in `sample`
    base_scores: np.ndarray

    @classmethod
    def of(cls, job: Job, sets: NetworkSets) -> "Validation":
        candidates = job.candidates
        every_id = np.arange(len(candidates))

        def count(chunk: Table) -> tuple[int, np.ndarray]:
            observed = read(candidates.explicit, chunk).most_probable()
            return chunk.rows, candidates.totals(every_id, observed)

        train_rows, train_violations = 0, np.zeros(len(candidates))
        for rows, violations in sets.train.map(count, label="counting"):
            train_rows += rows
            train_violations += violations

        base_scores = job.base_scores(sets)
        samples, scores = [], []
        for table in [sets.inliers or sets.train, *sets.outliers]:
            sample, positions = draw(candidates.explicit, table, math.inf, job.seed)
            samples.append(sample.most_probable())
            scores.append(base_scores(table, positions))
        ends = np.cumsum([sample.rows for sample in samples])
        joined = Evidence.concat(samples)
        return cls(sets.train, train_rows, train_violations, joined, ends, np.concatenate(scores))

    def resampled(self, random: np.random.Generator) -> np.ndarray:
        """As many rows of each set as it has, drawn with replacement."""
        spans = pairwise([0, *self.ends])
        return np.concatenate([random.integers(start, end, end - start) for start, end in spans])


class _Groups(NamedTuple):
    """Rows or worlds, grouped by the rules that they break."""

    false: np.ndarray  # (rules, groups), of zeros and ones
    group_of: np.ndarray  # (rows,)


class GroupedRefits:
    """`present` holds the ids of the kept and chosen rules, which read the concepts in `names`."""

    def __init__(
        self, job: Job, networks: list[Validation], present: np.ndarray, names: set[str]
    ) -> None:
        self._candidates = candidates = job.candidates
        self._networks = networks
        self._present = present
        self._fixed_weights = np.zeros(len(present))
        self._fixed_weights[: candidates.kept] = [rule.weight or 0 for rule in job.rules]
        chosen = np.arange(candidates.kept, len(present))
        self._free = np.concatenate([job.unweighted, chosen]).astype(int)

        worlds = _worlds(job, names)
        self._false, group_of = _groups(candidates.violations(present, worlds))
        self._worlds = worlds.take(group_of.argsort(kind="stable"))  # group by group
        self._group_sizes = np.bincount(group_of)
        energy = self._fixed_weights @ self._false
        self._world_mass = np.exp(energy.min() - energy)  # in each group, under the fixed weights

        self._row_groups = [_groups(candidates.violations(present, n.sample)) for n in networks]
        self._starts = [np.zeros(len(self._free)) for _ in networks]

    def scores(self, batch: np.ndarray) -> Scores:
        """Of the validation rows, when each of these candidates alone joins the present rules."""
        violations = self._candidates.violations(batch, self._worlds)
        group_starts = self._group_sizes.cumsum() - self._group_sizes
        false_worlds = np.add.reduceat(violations, group_starts, axis=1, dtype=float)
        true_worlds = (self._group_sizes - false_worlds).clip(0)
        masses = np.stack([true_worlds, false_worlds]) * self._world_mass
        return [self._scores_of(number, batch, masses) for number in range(len(self._networks))]

    def _scores_of(self, number: int, batch: np.ndarray, masses: np.ndarray) -> np.ndarray:
        network, free = self._networks[number], self._free
        of_present = np.tile(network.train_violations[self._present[free]], (len(batch), 1))
        counts = np.column_stack([of_present, network.train_violations[batch]])
        start = self._starts[number]
        weights = _refit(self._false[free], masses, counts, network.train_rows, start)
        self._starts[number] = np.median(weights[:, :-1], 0)  # most candidates hardly move these

        # One sum for each group of rows, so that equal rows tie exactly.
        false, group_of = self._row_groups[number]
        by_group = weights[:, :-1] @ false[free] + self._fixed_weights @ false
        scores = by_group.take(group_of, 1)
        scores += weights[:, -1:] * self._candidates.violations(batch, network.sample)
        scores += network.base_scores
        return scores


def _worlds(job: Job, names: set[str]) -> Evidence:
    """A row for each world of the concepts in `names`.

    Every other concept is uniform, so a candidate's expected violation is the share of that row's
    full worlds in which it is false.
    """
    concepts = job.rules.concepts
    sizes = [len(concept.values) for concept in concepts if concept.name in names]
    values = iter(np.indices(sizes, np.int32))
    outputs = []
    for concept in concepts:
        if concept.name in names:
            outputs.append(Output(concept, "values", torch.from_numpy(next(values).ravel())))
        else:
            width = () if concept.boolean else (len(concept.values),)
            uniform = torch.zeros(()).expand(math.prod(sizes), *concept.shape, *width)
            outputs.append(Output(concept, "logits", uniform))
    return Evidence.of(outputs)


def _groups(false: np.ndarray) -> _Groups:
    first, group_of = distinct_rows(false.T.astype(bool))
    return _Groups(false[:, first].astype(float), group_of)


def _refit(
    false: np.ndarray, masses: np.ndarray, counts: np.ndarray, rows: int, start: np.ndarray
) -> np.ndarray:
    """What `MLN.fit` finds, by damped Newton steps, for each candidate at once.

    false: (rules, groups). masses: (2, candidates, groups), of the worlds where the candidate is
    true and false. counts and the result: (candidates, rules + 1), with the candidate last.
    """
    size = len(false)
    first, second = np.triu_indices(size)  # each pair of rules
    both_false = false[first] * false[second]
    probs = mean = np.empty(0)  # of the groups, and of the counts, at the last weights given

    def objective(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        nonlocal probs, mean
        energy = weights[:, :-1] @ false
        least = energy.min(1)
        probs = masses * np.exp(least[:, None] - energy)
        probs[1] *= np.exp(-weights[:, -1:])
        total = probs.sum((0, 2))
        probs /= total[:, None]
        mean = np.column_stack([probs.sum(0) @ false.T, probs[1].sum(1)])
        penalty = ((counts + PRECISION * weights / 2) * weights).sum(1)
        value = rows * (np.log(total) - least) + penalty
        return value, counts - rows * mean + PRECISION * weights

    def curvature(weights: np.ndarray) -> np.ndarray:
        moments = np.empty((len(counts), size + 1, size + 1))
        moments[:, first, second] = moments[:, second, first] = probs.sum(0) @ both_false.T
        with_candidate = np.column_stack([probs[1] @ false.T, mean[:, -1]])
        moments[:, -1] = moments[:, :, -1] = with_candidate
        covariance = moments - mean[:, :, None] * mean[:, None]
        return rows * covariance + PRECISION * np.eye(size + 1)

    # Start each candidate where it alone would explain its count.
    weights = np.zeros((len(counts), size + 1))
    weights[:, :-1] = start
    objective(weights)
    expected_true, expected_false = rows * probs.sum(2) + 0.5
    seen_false = counts[:, -1] + 0.5
    seen_true = rows - counts[:, -1] + 0.5
    weights[:, -1] = np.log(expected_false / expected_true * seen_true / seen_false)
    return newton(objective, curvature, weights).point
