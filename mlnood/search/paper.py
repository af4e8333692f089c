"""The search of Kirchheim and Ortmeier (2025): one pass, keeping what raises the metric.

Worlds that break the same kept rules are alike to the model, so a refit needs only to know how
many worlds of each such group a candidate breaks. That makes refits small enough to do in
batches. Rules that this does not cover are refitted one at a time, with the same result.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch

from mlnood.data import Evidence, Output, Table
from mlnood.memory import LARGE, rows_at_once
from mlnood.mln import CompiledRules
from mlnood.mln.newton import newton
from mlnood.search.job import RESAMPLES, Job, Selection
from mlnood.search.result import Step, Trace
from mlnood.search.sets import Outputs, draw, read
from mlnood.search.stepwise import PRECISION

MAX_WORLDS = 1 << 18  # of the concepts that the kept rules read
_BATCH = 32  # candidates; those after an accepted one were refitted in vain

Scores = list[np.ndarray]  # for each network, (candidates, its inliers and then its outliers)


@dataclass(frozen=True)
class Validation:
    """One network's rows."""

    train: Table
    rows: int
    false: np.ndarray  # training rows in which each candidate is false
    sample: Evidence  # the inliers, then each set of outliers
    ends: np.ndarray
    base: np.ndarray

    @classmethod
    def of(cls, job: Job, outputs: Outputs) -> "Validation":
        rules, candidates = job.candidates.explicit, job.candidates

        def count(chunk: Table) -> np.ndarray:
            totals = candidates.totals(
                np.arange(len(candidates)), read(rules, chunk).most_probable()
            )
            return np.append(totals, chunk.rows)

        *false, rows = reduce(operator.add, outputs.train.map(count, label="counting"))
        base, samples, scores = job.base_scores(outputs), [], []
        for table in [outputs.inliers or outputs.train, *outputs.outliers]:
            sample, places = draw(rules, table, math.inf, job.seed)
            samples.append(sample.most_probable())
            scores.append(base(table, places))
        ends = np.cumsum([sample.rows for sample in samples])
        joined = Evidence.concat(samples)
        return cls(outputs.train, rows, np.array(false), joined, ends, np.concatenate(scores))


def select(job: Job) -> Selection:
    networks = [Validation.of(job, outputs) for outputs in job.networks.values()]

    def measure(scores: Scores) -> np.ndarray:
        sets = [np.split(s, n.ends[:-1], 1) for s, n in zip(scores, networks, strict=True)]
        values = [job.metric(inliers, each) for inliers, *outliers in sets for each in outliers]
        return np.mean(values, 0)

    chosen: list[int] = []
    history = [_plain(job, networks, [])]
    values, waiting = [measure(history[0])[0]], job.candidates.allowed()
    tried = len(waiting)
    with job.clock.running("searching", " candidates", tried):
        while len(waiting) and len(chosen) < job.most:
            for batch, scores in _trials(job, networks, chosen, waiting):
                trial = measure(scores)
                better = np.flatnonzero(trial > values[-1] + job.min_gain)
                done = better[0] + 1 if len(better) else len(batch)
                waiting = waiting[done:]
                if len(better):
                    history.append([each[done - 1 : done].copy() for each in scores])
                    values.append(trial[done - 1])
                    chosen.append(int(batch[done - 1]))
                job.clock.tick(done)
                if len(better):
                    break
    values = values[: len(chosen) + 1]  # Ctrl-C may come between two appends

    stability = None
    with job.clock.running("resampling", " resamples", RESAMPLES):
        stacked = [np.concatenate(each) for each in zip(*history, strict=True)]
        random, steady = np.random.default_rng(job.seed), []
        for _ in range(RESAMPLES if chosen else 1):
            job.clock.tick(1)
            again = [
                s[:, _resample(n.ends, random)] for s, n in zip(stacked, networks, strict=True)
            ]
            steady.append(np.diff(measure(again)) > job.min_gain)
        stability = np.mean(steady, 0)
    changes = ["", *(f"+ {job.candidates.rule(index).text}" for index in chosen)]
    steps = [
        Step(at, float(job.metric.sign * value), None, None, change)
        for at, (value, change) in enumerate(zip(values, changes, strict=True))
    ]
    trace = Trace(job.metric.name, steps, len(chosen))
    return Selection(chosen, np.diff(values), stability, trace, tried)


def _resample(ends: np.ndarray, random: np.random.Generator) -> np.ndarray:
    spans = zip([0, *ends], ends, strict=False)
    return np.concatenate([random.integers(start, end, end - start) for start, end in spans])


def _plain(job: Job, networks: list[Validation], ids: list[int]) -> Scores:
    """Scores under the kept rules and `ids`, by the public fit."""
    if not ids and not job.candidates.kept:
        return [network.base[None] for network in networks]
    compiled, scores = CompiledRules(job.with_rules(ids)), []
    for network in networks:
        weights = np.array(compiled.fit(compiled.count_table(network.train)).weights)
        scores.append(
            (compiled.score(network.sample, weights, "hard").numpy() + network.base)[None]
        )
    return scores


def _trials(
    job: Job, networks: list[Validation], chosen: list[int], waiting: np.ndarray
) -> Iterator[tuple[np.ndarray, Scores]]:
    """Each waiting candidate's scores when it joins the chosen ones, some candidates at a time."""
    candidates = job.candidates
    present = np.array([*range(candidates.kept), *chosen], int)
    names = set[str]().union(*map(candidates.reads, present))
    worlds = math.prod(len(job.rules.concept(name).values) for name in names)
    simple = job.simple[present].all() and worlds <= MAX_WORLDS
    grouped = _grouped(job, networks, present, names) if simple else None
    step = min(_BATCH, rows_at_once(max(worlds, *(n.sample.rows for n in networks)), LARGE))
    for start in range(0, len(waiting), step):
        batch = waiting[start : start + step]
        if grouped is not None and job.simple[batch].all():
            yield batch, grouped(batch)
        else:
            for index in batch.tolist():
                yield np.array([index]), _plain(job, networks, [*chosen, index])


def _grouped(
    job: Job, networks: list[Validation], present: np.ndarray, names: set[str]
) -> Callable[[np.ndarray], Scores]:
    candidates = job.candidates
    worlds = _worlds(job, names)
    false, group = _groups(candidates.broken(present, worlds))
    order = group.argsort(kind="stable")
    worlds, sizes = worlds.take(order), np.bincount(group)
    given = np.array([rule.weight or 0 for rule in job.rules] + [0] * len(present))[: len(present)]
    free = np.r_[job.open, candidates.kept : len(present)].astype(int)
    energy = given @ false
    mass = np.exp(energy.min() - energy)  # of one world in each group, under the fixed weights
    rows = [_groups(candidates.broken(present, network.sample)) for network in networks]
    starts = [np.zeros(len(free)) for _ in networks]

    def scores(batch: np.ndarray) -> Scores:
        breaks = np.add.reduceat(candidates.broken(batch, worlds), sizes.cumsum() - sizes, 1, float)
        masses = np.stack([(sizes - breaks).clip(0), breaks]) * mass
        found = []
        for network, (patterns, pattern_of), start in zip(networks, rows, starts, strict=True):
            counts = np.c_[
                np.tile(network.false[present[free]], (len(batch), 1)), network.false[batch]
            ]
            weights = _refit(false[free], masses, counts, network.rows, start)
            start[:] = np.median(weights[:, :-1], 0)  # most candidates hardly move the others
            # One sum for each pattern of broken rules, so that equal rows tie exactly.
            score = (weights[:, :-1] @ patterns[free] + given @ patterns).take(pattern_of, 1)
            score += weights[:, -1:] * candidates.broken(batch, network.sample)
            found.append(np.add(score, network.base, out=score))
        return found

    return scores


def _worlds(job: Job, names: set[str]) -> Evidence:
    """A row for each world of the concepts in `names`. Every other concept is uniform, so a
    candidate's expected violation is the share of that row's full worlds in which it is false."""
    concepts = job.rules.concepts
    sizes = [len(concept.values) for concept in concepts if concept.name in names]
    count, values = math.prod(sizes), iter(np.indices(sizes, np.int32))
    outputs = []
    for concept in concepts:
        if concept.name in names:
            outputs.append(Output(concept, "values", torch.from_numpy(next(values).ravel())))
        else:
            width = () if concept.boolean else (len(concept.values),)
            uniform = torch.zeros(()).expand(count, *concept.shape, *width)
            outputs.append(Output(concept, "logits", uniform))
    return Evidence.of(outputs)


def _groups(false: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct columns of a matrix of zeros and ones, and which of them each column is."""
    code = np.zeros(false.shape[1], np.int64)
    for start in range(0, len(false), 24):
        bits = false[start : start + 24]
        number = 2 ** np.arange(len(bits), dtype=np.float32) @ bits
        code = np.unique(code << 24 | number.astype(np.int64), return_inverse=True)[1]
    member = np.empty(code.max() + 1, int)
    member[code] = np.arange(len(code))
    return false[:, member].astype(float), code


def _refit(
    false: np.ndarray, masses: np.ndarray, counts: np.ndarray, rows: int, start: np.ndarray
) -> np.ndarray:
    """What `MLN.fit` finds, by damped Newton steps, for each candidate at once.

    false: (rules, groups). masses: (2, candidates, groups), of the worlds where the candidate is
    true and false. counts and the result: (candidates, rules + 1), with the candidate last.
    """
    size = len(false)
    upper = np.triu_indices(size)
    products = false[upper[0]] * false[upper[1]]
    probs = mean = np.empty(0)  # of the groups, and of the counts, at the last weights given

    def objective(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        nonlocal probs, mean
        energy = weights[:, :-1] @ false
        least = energy.min(1)
        probs = masses * np.exp(least[:, None] - energy)
        probs[1] *= np.exp(-weights[:, -1:])
        total = probs.sum((0, 2))
        probs /= total[:, None]
        mean = np.c_[probs.sum(0) @ false.T, probs[1].sum(1)]
        penalty = ((counts + PRECISION * weights / 2) * weights).sum(1)
        value = rows * (np.log(total) - least) + penalty
        return value, counts - rows * mean + PRECISION * weights

    def curvature(weights: np.ndarray) -> np.ndarray:
        second = np.empty((len(counts), size + 1, size + 1))
        pairs = probs.sum(0) @ products.T
        second[:, upper[0], upper[1]] = second[:, upper[1], upper[0]] = pairs
        second[:, -1] = second[:, :, -1] = np.c_[probs[1] @ false.T, mean[:, -1]]
        return rows * (second - mean[:, :, None] * mean[:, None]) + PRECISION * np.eye(size + 1)

    # Start each candidate where it alone would explain its count.
    weights = np.c_[np.tile(start, (len(counts), 1)), np.zeros(len(counts))]
    objective(weights)
    true, broken = rows * probs.sum(2) + 0.5
    weights[:, -1] = np.log(broken / true * (rows - counts[:, -1] + 0.5) / (counts[:, -1] + 0.5))
    return newton(objective, curvature, weights).point
