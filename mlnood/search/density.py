"""Search without outliers: penalised pseudo-likelihood, as in Kok and Domingos (2005).

How common a value is, is no constraint: a rare class is not an outlier. So the model also knows
the log-frequencies of each concept that has three values or more, and they are not reported.
Their weight stays below 1, or "nearly all signs are red" could stand in for the facts.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse

from mlnood.data import Evidence, Output, Table
from mlnood.data.numbers import Measurement
from mlnood.errors import DataError, SettingError
from mlnood.logic import Rule, Rules
from mlnood.logic.formula import literal
from mlnood.logic.reads import names_read
from mlnood.mln import CompiledRules
from mlnood.mln.newton import Curvature, Objective
from mlnood.mln.pseudo import Options, option_blocks
from mlnood.search.clock import Clock
from mlnood.search.job import RESAMPLES, Job, Selection
from mlnood.search.literals import value_probabilities
from mlnood.search.sets import draw
from mlnood.search.stepwise import PRECISION, Fit, Model, costs, gains, losses, search

MAX_ROWS = 100_000
MAX_CANDIDATES = 50_000
MAX_CELLS = 40_000_000  # candidates × distinct worlds; past this, fewer rows are read
_FACT = 0.1  # a fact has at most this share of the exceptions that independent concepts would give

Feature = dict[int, float]  # a weighted sum of rules, by their places


class FeatureOptions:
    """The options of pseudo-likelihood, for features that `mix` (rules, features) makes of rules.

    The first `kept` rules decide which rows count, since only they can be hard.
    """

    def __init__(self, rules: Rules, kept: int, mix: sparse.csc_array, rows: Evidence) -> None:
        compiled = CompiledRules(rules)
        worlds = _distinct_worlds(rules, kept, rows)
        if not worlds:
            raise DataError("nothing to search on: every row breaks a hard rule")
        blocks = option_blocks(compiled.network(rows.masked), worlds, compiled.hard)
        self._all = _joined([replace(block, changes=block.changes @ mix) for block in blocks])
        self.changes, self.times = self._all.changes, self._all.times

    def of(self, features: np.ndarray) -> Options:
        return replace(self._all, changes=self.changes[:, features].tocsr())


def _distinct_worlds(rules: Rules, kept: int, rows: Evidence) -> Counter[bytes]:
    """The kept rules alone are quicker to count, but every threshold decides what a world is."""
    numbers = {number.name for number in rules.numbers}
    deciding = rules[:kept]
    if numbers:
        deciding = rules.select(
            at for at, rule in enumerate(rules) if at < kept or names_read(rule) & numbers
        )
    return CompiledRules(deciding).count(rows, "pseudo").worlds or Counter()


def _joined(blocks: list[Options]) -> Options:
    """One block of all the worlds, whose changes are quick to cut by feature."""
    times = np.concatenate([block.times for block in blocks])
    first_value = blocks[0].first_value
    numbers = np.arange(first_value[-1] * len(times)).reshape(-1, len(times))
    ends = np.cumsum([len(block.times) for block in blocks])
    renumbered = [own.ravel() for own in np.split(numbers, ends[:-1], axis=1)]
    barred = [own[block.barred] for own, block in zip(renumbered, blocks, strict=True)]
    stacked = sparse.vstack([block.changes for block in blocks], "csr")
    changes = stacked[np.concatenate(renumbered).argsort()].tocsc()
    taken = np.hstack([block.taken for block in blocks])
    return Options(changes, np.concatenate(barred), taken, times, first_value)


def _by_world(options: Options, weights: np.ndarray) -> np.ndarray:
    """Each world's log pseudo-likelihood."""
    _, conditionals = options.conditionals(weights)
    return np.log(np.take_along_axis(conditionals, options.taken, 0).clip(1e-300)).sum(0)


class Density(Model):
    """Its features, in order: the fixed rules together, with weight 1; each concept's frequencies;
    the kept rules without a weight; the candidates."""

    thorough = False

    def __init__(self, job: Job, rows: Evidence) -> None:
        self.kept = job.candidates.kept
        self.ids, self.signs, exceptions = job.oriented(rows)
        self.ids = self._without_restatements(job, exceptions)
        self._choose_features(job, rows)
        self.options = FeatureOptions(self.rules, self.kept, self.mix, self._affordable(job, rows))
        self.rows = self.options.times.sum()
        self.costs = self._costs(job, exceptions)
        self.families = job.candidates.families()
        # Facts go first. Otherwise half-truths that cover many rows at once crowd them out.
        self.stages = [self._facts(job, rows, exceptions), slice(None)]

    def _costs(self, job: Job, exceptions: np.ndarray) -> np.ndarray:
        """A rule's evidence is counted once for each of its atoms, and so is its cost.

        Of rules that explain the rows equally well, the one with fewer exceptions reads as true.
        """
        lengths = job.candidates.lengths()
        return lengths * costs(lengths, self.ids, self.rows) + np.log1p(exceptions)

    def _without_restatements(self, job: Job, exceptions: np.ndarray) -> np.ndarray:
        """Given the frequencies, a parity would only restate an implication."""
        says_a_value_never_occurs = (exceptions == 0) & (job.candidates.lengths() == 1)
        restates = job.candidates.restates_frequencies() & ~says_a_value_never_occurs
        ids = self.ids[~restates[self.ids]]
        if len(ids) > MAX_CANDIDATES:
            raise SettingError(
                f"{len(ids):,} candidates are past the limit of {MAX_CANDIDATES:,} for a "
                "search without outliers; lower size, exclude concepts, or list the candidates"
            )
        return ids

    def _choose_features(self, job: Job, rows: Evidence) -> None:
        rules = list(job.with_rules(self.ids.tolist()))
        fixed = {at: r.weight for at, r in enumerate(job.rules) if r.weight and not r.hard}
        frequencies: list[Feature] = []
        asked_about = job.candidates.explicit_reads()[self.kept :]
        for concept in job.rules.ground().concepts:  # those that are not given
            if (
                len(concept.values) > 2
                and not concept.domains
                and {concept.name} not in asked_about
            ):
                counts = value_probabilities(rows, concept, np.float32).sum(1)
                seen = np.flatnonzero(counts)  # that a value never occurs is a rule
                logs = np.log(counts[seen] / counts[seen].mean())
                frequencies.append(dict(enumerate(logs, len(rules))))
                rules += [Rule(literal(concept, value)) for value in seen.tolist()]
        unweighted: list[Feature] = [{index: 1} for index in job.unweighted]
        tried = [{at: sign} for at, sign in enumerate(self.signs[self.ids], self.kept)]
        self.rules = job.rules.with_rules(rules)
        self.mix = _as_matrix([fixed, *frequencies, *unweighted, *tried], len(rules))
        self.start = np.r_[np.full(len(frequencies), 0.5), np.zeros(len(unweighted))]
        self.frequencies = slice(0, len(frequencies))

    def _affordable(self, job: Job, rows: Evidence) -> Evidence:
        random = np.random.default_rng(job.seed)
        while len(_distinct_worlds(self.rules, self.kept, rows)) * len(self.rules) > MAX_CELLS:
            rows = rows.take(random.permutation(rows.rows)[: rows.rows * 3 // 4])
        return rows

    def _facts(self, job: Job, rows: Evidence, exceptions: np.ndarray) -> np.ndarray:
        ids = self.ids
        by_chance = job.candidates.totals(ids, _independent(rows))
        if_negated = job.candidates.groundings()[ids] - by_chance
        by_chance = np.where(self.signs[ids] < 0, if_negated, by_chance)
        return exceptions[ids] <= _FACT * by_chance * rows.rows

    def features(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        always = 1 + len(self.start)
        return np.r_[:always, always + self.ids.searchsorted(ids)]

    def problem(self, chosen: tuple[int, ...]) -> tuple[Objective, Curvature]:
        options, shares = self.options.of(self.features(chosen)), self.frequencies
        conditionals = np.empty(0)

        def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal conditionals
            x = weights[shares]  # under a Beta(2, 2) prior
            if (x * (1 - x) <= 0).any():
                return np.inf, weights
            value, conditionals = options.conditionals(np.r_[1, weights])
            gradient = PRECISION * weights - options.gradient(conditionals)[1:]
            gradient[shares] += 1 / (1 - x) - 1 / x
            return PRECISION * weights @ weights / 2 - np.log(x * (1 - x)).sum() - value, gradient

        def curvature(weights: np.ndarray) -> np.ndarray:
            x, stiffness = weights[shares], np.full(len(weights), PRECISION)
            stiffness[shares] += (1 - x) ** -2 + x**-2
            return options.curvature(conditionals)[1:, 1:] + np.diag(stiffness)

        return objective, curvature

    def slopes(self, fit: Fit, pool: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        options = self.options.of(self.features([*fit.chosen, *pool]))
        _, conditionals = options.conditionals(np.r_[1, fit.weights, np.zeros(len(pool))])
        gradient, curvature = options.gradient(conditionals), options.curvature(conditionals)
        new = 1 + len(fit.weights)
        return gradient[new:], np.diag(curvature)[new:], curvature[1:new, new:]

    def scan(self, fit: Fit, clock: Clock) -> np.ndarray:
        clock.tick()
        _, probs = self.options.of(self.features(fit.chosen)).conditionals(np.r_[1, fit.weights])
        mass, changes = (probs * self.options.times).ravel(), self.options.changes
        spread = (mass * (1 - probs.ravel())) @ changes.power(2)
        return gains(mass @ changes, spread)[1 + len(self.start) :]

    def by_world(self, fit: Fit) -> np.ndarray:
        return _by_world(self.options.of(self.features(fit.chosen)), np.r_[1, fit.weights])

    def held_out(self, path: list[Fit], rows: Evidence) -> list[tuple[float, float]]:
        """Each fit's mean log pseudo-likelihood on other rows, and its standard error."""
        used = np.unique(np.concatenate([self.features(fit.chosen) for fit in path]))
        rules = np.unique(np.r_[: self.kept, self.mix[:, used].indices]).astype(int)
        if self.rules.numbers:  # without some thresholds, the worlds would be other ones
            rules = np.arange(len(self.rules))
        mix = self.mix[:, used][rules]
        other = FeatureOptions(self.rules.select(rules.tolist()), self.kept, mix, rows)
        count, found = other.times.sum(), []
        for fit in path:
            options = other.of(used.searchsorted(self.features(fit.chosen)))
            values = _by_world(options, np.r_[1, fit.weights])
            mean = other.times @ values / count
            found.append((float(mean), float(np.sqrt(other.times @ (values - mean) ** 2) / count)))
        return found


def _as_matrix(features: list[Feature], rules: int) -> sparse.csc_array:
    weights = [weight for feature in features for weight in feature.values()]
    places = np.array([rule for feature in features for rule in feature], np.int32)
    columns = np.arange(len(features), dtype=np.int32).repeat([len(each) for each in features])
    return sparse.csc_array((np.array(weights, float), (places, columns)), (rules, len(features)))


def _independent(rows: Evidence) -> Evidence:
    """One row with every object, each concept's frequencies, and each number's mean and spread."""
    outputs = []
    for output in rows.outputs.values():
        shares = output.probs().mean(0, keepdim=True, dtype=torch.float64)
        outputs.append(
            Output(output.concept, "probs", shares[..., 1] if output.concept.boolean else shares)
        )
    numbers = {}
    for name, measured in rows.numbers.items():
        finite = measured.value.double().nan_to_num(posinf=0, neginf=0)
        std, mean = torch.std_mean(finite, 0, keepdim=True, correction=0)
        numbers[name] = Measurement(measured.number, mean, std)
    return Evidence(1, rows.device, {each.concept.name: each for each in outputs}, numbers=numbers)


def select(job: Job) -> Selection:
    def pooled(tables: list[Table]) -> Evidence:
        limit = MAX_ROWS // len(tables)
        drawn = [draw(job.candidates.explicit, table, limit, job.seed)[0] for table in tables]
        return Evidence.concat([rows.most_probable() for rows in drawn])

    model = Density(job, pooled([sets.train for sets in job.networks.values()]))
    path = search(model, job.max_rules, job.clock)
    inliers = [sets.inliers for sets in job.networks.values() if sets.inliers is not None]
    held_out = model.held_out(path, pooled(inliers)) if inliers else None

    times = model.options.times
    scores = np.array([times @ model.by_world(fit) / model.rows for fit in path])
    size = int(np.argmax(scores - job.min_gain * np.arange(len(path))))
    fit = path[size]
    trace = job.trace("log pseudo-likelihood", path, model.signs, scores, held_out, size)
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
