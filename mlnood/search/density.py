"""Search without outliers: penalised pseudo-likelihood, as in Kok and Domingos (2005).

How common a value is, is no constraint: a rare class is not an outlier. So the model also knows
the log-frequencies of each concept that has three values or more, and they are not reported.
Their weight stays below 1, or "nearly all signs are red" could stand in for the facts.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from scipy import sparse

from mlnood.data import Table
from mlnood.errors import DataError, SettingError
from mlnood.logic import Rules
from mlnood.mln import MLN
from mlnood.mln.counts import distinct
from mlnood.mln.fit import Objective
from mlnood.mln.network import Network
from mlnood.mln.pseudo import Block, PseudoLikelihood
from mlnood.search.candidates import statement
from mlnood.search.job import RESAMPLES, Job, Selection
from mlnood.search.sets import Sample
from mlnood.search.stepwise import PRECISION, Clock, Fit, Model, costs, gains, losses, search

MAX_ROWS = 100_000
MAX_CANDIDATES = 50_000
MAX_CELLS = 40_000_000  # candidates × distinct worlds; past this, fewer rows are read
_FACT = 0.1  # a fact has at most this share of the exceptions that independent concepts would give


class Conditionals(PseudoLikelihood):
    """The pseudo-likelihood of features that are sums of rules, by `mix`: (rules, features).

    Any few features can be taken out on their own.
    """

    _last: tuple[Any, Any]

    def __init__(self, rules: Rules, kept: int, mix: sparse.csc_array, sample: Sample) -> None:
        counts = MLN(rules[:kept]).count(sample.table, "pseudo")
        if not counts.worlds:
            raise DataError("nothing to search on: every row breaks a hard rule")
        network = Network(rules.ground(counts.masked))
        super().__init__(network, counts, np.array([r.hard for r in rules], bool), counts.worlds)
        values, self.times = distinct(network, counts.worlds)
        self._observed = self._first[:-1, None] + values[: network.modelled]
        blocks, self._blocks = self._blocks, []
        options = np.arange(self._first[-1] * len(self.times)).reshape(-1, len(self.times))
        ends = np.cumsum([len(block.times) for block in blocks])
        places = [part.ravel() for part in np.split(options, ends[:-1], axis=1)]
        self._barred = np.concatenate([p[b.barred] for p, b in zip(places, blocks, strict=True)])
        stacked = sparse.vstack([blocks.pop(0).changes @ mix for _ in places], "csr")
        self.changes = stacked[np.concatenate(places).argsort()].tocsc()

    def of(self, features: np.ndarray) -> Self:
        part = copy.copy(self)
        part._blocks = [Block(self.changes[:, features].tocsr(), self._barred, self.times)]
        part.hard, part._last = np.zeros(len(features), bool), (None, None)
        return part

    def _softmax(self, block: Block, weights: np.ndarray) -> tuple[float, np.ndarray]:
        if not np.array_equal(weights, self._last[0]):  # the Hessian follows the gradient
            self._last = weights, super()._softmax(block, weights)
        return self._last[1]

    def probs(self, weights: np.ndarray) -> np.ndarray:
        """Of each value of each atom, given the other atoms: (values, worlds)."""
        return self._softmax(self._blocks[0], weights)[1]

    def by_world(self, weights: np.ndarray) -> np.ndarray:
        return np.log(np.take_along_axis(self.probs(weights), self._observed, 0).clip(1e-300)).sum(
            0
        )


class Density(Model):
    """Features: the fixed rules together, with weight 1; each concept's frequencies; the kept
    rules that are open; the candidates."""

    thorough = False

    def __init__(self, job: Job, sample: Sample) -> None:
        self.ids, self.signs, exceptions = job.oriented(sample)
        rows, groundings = sample.rows, job.candidates.groundings()
        # A parity would only restate an implication, given the frequencies.
        restated = job.candidates.on_frequencies() & (
            (exceptions > 0) | (job.candidates.lengths() > 1)
        )
        self.ids = self.ids[~restated[self.ids]]
        if len(self.ids) > MAX_CANDIDATES:
            raise SettingError(
                f"{len(self.ids):,} candidates are past the limit of {MAX_CANDIDATES:,} for a "
                "search without outliers; lower size, exclude concepts, or list the candidates"
            )
        self.kept, self.rules = job.candidates.kept, job.with_rules(self.ids.tolist())
        features = [{i: r.weight for i, r in enumerate(job.rules) if r.weight and not r.hard}]
        asked = job.candidates.listed_reads()[self.kept :]
        for concept in job.rules.concepts:
            if len(concept.values) > 2 and not concept.domains and {concept.name} not in asked:
                counts = sample.probs(concept, np.float32).sum(1)
                seen = np.flatnonzero(counts)  # that a value never occurs is a rule
                logs = np.log(counts[seen] / counts[seen].mean())
                features.append(dict(enumerate(logs, len(self.rules))))
                self.rules = self.rules.extend("\n".join(statement(concept, int(v)) for v in seen))
        self.start = np.r_[np.full(len(features) - 1, 0.5), np.zeros(len(job.open))]
        self.frequencies = slice(0, len(features) - 1)
        features += [{index: 1} for index in job.open]
        features += [{at: sign} for at, sign in enumerate(self.signs[self.ids], self.kept)]
        cells = np.array([(w, r, at) for at, f in enumerate(features) for r, w in f.items()])
        values, *places = cells.reshape(-1, 3).T
        shape = len(self.rules), len(features)
        self.mix = sparse.csc_array((values, tuple(np.array(places, np.int32))), shape)

        random, counter = np.random.default_rng(job.seed), MLN(job.rules)
        while len(counter.count(sample.table, "pseudo").worlds or ()) * shape[0] > MAX_CELLS:
            sample = sample.take(random.permutation(sample.rows)[: sample.rows * 3 // 4])
        self.all = Conditionals(self.rules, self.kept, self.mix, sample)
        self.rows = self.all.times.sum()
        # A rule's evidence is counted once for each of its atoms. Of rules that explain the rows
        # equally well, the one with fewer exceptions reads as true.
        lengths = job.candidates.lengths()
        self.costs = lengths * costs(lengths, self.ids, self.rows) + np.log1p(exceptions)
        self.families = job.candidates.families()
        # Facts go first. Otherwise half-truths that cover many rows at once crowd them out.
        chance = job.candidates.totals(self.ids, sample.marginals())
        chance = np.where(self.signs[self.ids] < 0, groundings[self.ids] - chance, chance)
        self.stages = [exceptions[self.ids] <= _FACT * chance * rows, slice(None)]

    def features(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        always = 1 + len(self.start)
        return np.r_[:always, always + self.ids.searchsorted(ids)]

    def problem(
        self, chosen: tuple[int, ...]
    ) -> tuple[Objective, Callable[[np.ndarray], np.ndarray]]:
        part, shares = self.all.of(self.features(chosen)), self.frequencies

        def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
            x = weights[shares]  # under a Beta(2, 2) prior
            if (x * (1 - x) <= 0).any():
                return np.inf, weights
            value, slope = part.evaluate(np.r_[1, weights])
            gradient = PRECISION * weights - slope[1:]
            gradient[shares] += 1 / (1 - x) - 1 / x
            return PRECISION * weights @ weights / 2 - np.log(x * (1 - x)).sum() - value, gradient

        def curvature(weights: np.ndarray) -> np.ndarray:
            x, stiffness = weights[shares], np.full(len(weights), PRECISION)
            stiffness[shares] += (1 - x) ** -2 + x**-2
            return part.curvature(np.r_[1, weights])[1:, 1:] + np.diag(stiffness)

        return objective, curvature

    def slopes(self, fit: Fit, pool: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        part = self.all.of(self.features([*fit.chosen, *pool]))
        weights, new = np.r_[1, fit.weights, 0 * pool], 1 + len(fit.weights)
        curvature = part.curvature(weights)
        return part.evaluate(weights)[1][new:], np.diag(curvature)[new:], curvature[1:new, new:]

    def scan(self, fit: Fit, clock: Clock) -> np.ndarray:
        clock.tick()
        probs = self.all.of(self.features(fit.chosen)).probs(np.r_[1, fit.weights])
        mass, changes = (probs * self.all.times).ravel(), self.all.changes
        spread = (mass * (1 - probs.ravel())) @ changes.power(2)
        return gains(mass @ changes, spread)[1 + len(self.start) :]

    def by_world(self, fit: Fit) -> np.ndarray:
        return self.all.of(self.features(fit.chosen)).by_world(np.r_[1, fit.weights])

    def held_out(self, path: list[Fit], sample: Sample) -> list[tuple[float, float]]:
        """Each fit's mean log pseudo-likelihood on other rows, and its standard error."""
        used = np.unique(np.concatenate([self.features(fit.chosen) for fit in path]))
        rules = np.unique(np.r_[: self.kept, self.mix[:, used].indices]).astype(int)
        mix = self.mix[:, used][rules]
        other, found = Conditionals(self.rules.select(rules.tolist()), self.kept, mix, sample), []
        for fit in path:
            part = other.of(used.searchsorted(self.features(fit.chosen)))
            values, rows = part.by_world(np.r_[1, fit.weights]), other.times.sum()
            mean = other.times @ values / rows
            found.append((float(mean), float(np.sqrt(other.times @ (values - mean) ** 2) / rows)))
        return found


def select(job: Job) -> Selection:
    def pooled(tables: list[Table]) -> Sample:
        limit = MAX_ROWS // len(tables)
        return Sample.join([Sample.draw(job.rules, t, limit, job.seed, "hard")[0] for t in tables])

    model = Density(job, pooled([outputs.train for outputs in job.networks.values()]))
    path = search(model, job.most, job.clock)
    inliers = [outputs.inliers for outputs in job.networks.values() if outputs.inliers is not None]
    held_out = model.held_out(path, pooled(inliers)) if inliers else None

    times = model.all.times
    scores = np.array([times @ model.by_world(fit) / model.rows for fit in path])
    size = int(np.argmax(scores - job.min_gain * np.arange(len(path))))
    fit, trace = (
        path[size],
        job.trace("log pseudo-likelihood", path, model.signs, scores, held_out, size),
    )
    without = []
    with job.clock.running("weighing", " rules", len(fit.chosen)):
        for index in fit.chosen:
            job.clock.tick(1)
            without.append(model.by_world(model.moved(fit, [index])))
    if job.clock.stopped or not fit.chosen:
        return Selection(fit.chosen, losses(fit) / model.rows, None, trace, len(model.ids))
    lost = model.by_world(fit) - np.array(without)
    draws = np.random.default_rng(job.seed).multinomial(model.rows, times / model.rows, RESAMPLES)
    stability = (draws @ lost.T > model.costs[list(fit.chosen)]).mean(0)
    return Selection(fit.chosen, lost @ times / model.rows, stability, trace, len(model.ids))
