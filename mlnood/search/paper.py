"""The search of Kirchheim and Ortmeier (2025): one pass, keeping what raises the metric.

Candidates are refitted in batches, over groups of worlds. Rules that this does not cover are
refitted one at a time, with the same result.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mlnood.memory import LARGE, blocks, rows_at_once
from mlnood.mln import CompiledRules
from mlnood.search.job import Job, Selection
from mlnood.search.refits import GroupedRefits, Scores, Validation
from mlnood.search.result import Step, Trace

MAX_WORLDS = 1 << 18  # of the concepts that the kept rules read
RESAMPLES = 25
_BATCH = 32  # candidates; those after an accepted one were refitted in vain


class _Accepted(NamedTuple):
    """The state of the pass after it has accepted a candidate."""

    candidate: int
    scores: Scores
    metric: float


def select(job: Job) -> Selection:
    networks = [Validation.of(job, sets) for sets in job.networks.values()]
    first_scores = _scores_by_full_fit(job, networks, [])
    first_metric = _metric(job, networks, first_scores)[0]
    accepted = _greedy_pass(job, networks, first_metric)

    chosen = [each.candidate for each in accepted]
    metrics = [first_metric, *(each.metric for each in accepted)]
    changes = ["", *(f"+ {job.candidates.rule(index).text}" for index in chosen)]
    steps = [
        Step(at, float(job.metric.sign * metric), None, None, change)
        for at, (metric, change) in enumerate(zip(metrics, changes, strict=True))
    ]
    return Selection(
        chosen=chosen,
        gains=np.diff(metrics),
        stability=_stability(job, networks, [first_scores, *(each.scores for each in accepted)]),
        trace=Trace(job.metric.name, steps, len(chosen)),
        tried=len(job.candidates.allowed()),
    )


def _metric(job: Job, networks: list[Validation], scores: Scores) -> np.ndarray:
    """For each candidate, the mean over networks and outlier sets."""
    values = []
    for network, own_scores in zip(networks, scores, strict=True):
        inliers, *outlier_sets = np.split(own_scores, network.ends[:-1], 1)
        values += [job.metric(inliers, outliers) for outliers in outlier_sets]
    return np.mean(values, 0)


def _greedy_pass(job: Job, networks: list[Validation], metric: float) -> list[_Accepted]:
    """`metric` is that of the kept rules alone."""
    accepted: list[_Accepted] = []
    waiting = job.candidates.allowed()
    with job.clock.running("searching", " candidates", len(waiting)):
        while len(waiting) and len(accepted) < job.max_rules:
            chosen = [each.candidate for each in accepted]
            for batch, scores in _trials(job, networks, chosen, waiting):
                metrics = _metric(job, networks, scores)
                better = np.flatnonzero(metrics > metric + job.min_gain)
                if not len(better):
                    waiting = waiting[len(batch) :]
                    job.clock.tick(len(batch))
                    continue
                first = better[0]
                metric = metrics[first]
                own_scores = [each[[first]] for each in scores]
                accepted.append(_Accepted(int(batch[first]), own_scores, metric))
                waiting = waiting[first + 1 :]
                job.clock.tick(first + 1)
                break  # the rest must be refitted beside the new rule
    return accepted


def _stability(job: Job, networks: list[Validation], history: list[Scores]) -> np.ndarray | None:
    """The share of resamples in which each step still gains enough; None if time runs out."""
    stability = None
    with job.clock.running("resampling", " resamples", RESAMPLES):
        by_step = [np.concatenate(each) for each in zip(*history, strict=True)]
        random = np.random.default_rng(job.seed)
        still_gains = []
        for _ in range(RESAMPLES if len(history) > 1 else 1):
            job.clock.tick(1)
            resampled = [
                scores[:, network.resampled(random)]
                for scores, network in zip(by_step, networks, strict=True)
            ]
            still_gains.append(np.diff(_metric(job, networks, resampled)) > job.min_gain)
        stability = np.mean(still_gains, 0)
    return stability


def _scores_by_full_fit(job: Job, networks: list[Validation], ids: list[int]) -> Scores:
    """Under the kept rules and `ids`, with the weights that `MLN.fit` finds."""
    if not ids and not job.candidates.kept:
        return [network.base_scores[None] for network in networks]
    compiled = CompiledRules(job.with_rules(ids))
    scores = []
    for network in networks:
        weights = np.array(compiled.fit(compiled.count_table(network.train)).weights)
        of_rules = compiled.score(network.sample, weights, "hard").numpy()
        scores.append((of_rules + network.base_scores)[None])
    return scores


def _trials(
    job: Job, networks: list[Validation], chosen: list[int], waiting: np.ndarray
) -> Iterator[tuple[np.ndarray, Scores]]:
    """Each waiting candidate's scores when it joins the chosen ones, some candidates at a time."""
    present = np.array([*range(job.candidates.kept), *chosen], int)
    names = {name for index in present for name in job.candidates.reads(index)}
    worlds = math.prod(len(each.values) for each in job.rules.concepts if each.name in names)
    grouped = None
    if job.is_groupable[present].all() and worlds <= MAX_WORLDS:
        grouped = GroupedRefits(job, networks, present, names)
    numbers_per_candidate = max(worlds, *(network.sample.rows for network in networks))
    for block in blocks(len(waiting), min(_BATCH, rows_at_once(numbers_per_candidate, LARGE))):
        batch = waiting[block]
        if grouped is not None and job.is_groupable[batch].all():
            yield batch, grouped.scores(batch)
        else:
            for index in batch.tolist():
                yield np.array([index]), _scores_by_full_fit(job, networks, [*chosen, index])
