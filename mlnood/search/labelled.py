"""The rows of a search with outliers: every network's sets end to end, in folds."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlnood.data import Evidence, Table
from mlnood.display import listing
from mlnood.errors import DataError
from mlnood.logic import quote
from mlnood.search.job import HARD_WEIGHT, Job
from mlnood.search.sets import NetworkSets, draw, empty_cells, has_gap, with_gaps_ignored

FOLDS = 5
MAX_ROWS = 20_000  # of each data set

_TRAIN, _INLIER = -2, -1  # the roles of rows; an outlier's is the number of its set


@dataclass(frozen=True)
class LabelledRows:
    """Each array has one entry for each row of `sample`."""

    sample: Evidence
    network: np.ndarray
    role: np.ndarray
    fold: np.ndarray
    weight: np.ndarray
    offset: np.ndarray  # the part of the score that is not fitted
    calibration: list[Table]  # for each network, the inliers that were set aside
    gaps: list[str]  # the concepts and numbers that have empty cells

    @property
    def is_outlier(self) -> np.ndarray:
        return self.role >= 0

    def training_rows(self) -> Evidence:
        """With their most probable values. Without validation inliers, the inliers are these."""
        return self.sample.take(np.flatnonzero(self.role == self.role.min())).most_probable()

    def metric(self, job: Job, scores: np.ndarray, among: np.ndarray) -> np.ndarray:
        """The mean over networks and outlier sets, for each row of `scores`."""
        values = []
        for network, sets in enumerate(job.networks.values()):
            counted = among & (self.network == network)
            inliers = scores[:, counted & (self.role == _INLIER)]
            for role in range(len(sets.outliers)):
                values.append(job.metric(inliers, scores[:, counted & (self.role == role)]))
        return np.mean(values, 0)


class _Columns(NamedTuple):
    """Those of `LabelledRows`, for one data set."""

    network: np.ndarray
    role: np.ndarray
    fold: np.ndarray
    weight: np.ndarray
    base_score: np.ndarray


def labelled_rows(job: Job) -> LabelledRows:
    """Rows with an empty cell are left out, though some of them may be set aside to calibrate."""
    samples, columns, calibration, gaps = [], [], [], set[str]()
    for network, sets in enumerate(job.networks.values()):
        tables = _by_role(sets)
        drawn = {role: _draw(job, table) for role, table in tables.items()}
        gaps.update(*(empty_cells(sample) for sample, _ in drawn.values()))
        base_scores = job.base_scores(sets, bool(gaps))

        orders = {}
        for role, (sample, positions) in drawn.items():
            order = _shuffled(job, role, sample.rows)
            if role == _INLIER:  # p-values are valid only from rows that the search never saw
                aside, order = np.array_split(order, 2)
                calibration.append(tables[role].take(positions[np.sort(aside)]))
            orders[role] = _complete(job, role, sample, order)

        mean_outliers = np.mean([len(order) for role, order in orders.items() if role >= 0])
        for role, order in orders.items():
            sample, positions = drawn[role]
            weight = mean_outliers / len(order) if role >= 0 else 1  # outlier sets count alike
            samples.append(with_gaps_ignored(sample.take(order)))
            columns.append(
                _Columns(
                    network=np.full(len(order), network),
                    role=np.full(len(order), role),
                    fold=np.arange(len(order)) % FOLDS,
                    weight=np.full(len(order), weight / len(job.networks)),
                    base_score=base_scores(tables[role], positions[order]),
                )
            )
    sample = Evidence.concat(samples)
    whole = _Columns(*map(np.concatenate, zip(*columns, strict=True)))
    offset = whole.base_score + _score_of_weighted_rules(job, sample)
    return LabelledRows(
        sample,
        whole.network,
        whole.role,
        whole.fold,
        whole.weight,
        offset,
        calibration,
        sorted(gaps),
    )


def training_sample(job: Job) -> Evidence:
    """Of the first network, with their most probable values, and with no empty cell."""
    sample, _ = _draw(job, next(iter(job.networks.values())).train)
    complete = _complete(job, _TRAIN, sample, np.arange(sample.rows))
    return with_gaps_ignored(sample.take(complete)).most_probable()


def seen_inliers(job: Job) -> Evidence:
    """In-distribution rows of the first network, none of which will be set aside."""
    sets = next(iter(job.networks.values()))
    sample, _ = _draw(job, sets.train)
    order = _shuffled(job, _INLIER, sample.rows)
    return sample.take(order if sets.inliers is not None else np.array_split(order, 2)[1])


def _draw(job: Job, table: Table) -> tuple[Evidence, np.ndarray]:
    return draw(job.candidates.explicit, table, MAX_ROWS, job.seed, gaps=job.kind != "paper")


def _shuffled(job: Job, role: int, rows: int) -> np.ndarray:
    """The same order for each network, so that an image is in one fold for all of them."""
    return np.random.default_rng([job.seed, role - _TRAIN]).permutation(rows)


def _by_role(sets: NetworkSets) -> dict[int, Table]:
    outliers = dict(enumerate(sets.outliers))
    if sets.inliers is None:
        return {_INLIER: sets.train, **outliers}
    return {_INLIER: sets.inliers, **outliers, _TRAIN: sets.train}


def _complete(job: Job, role: int, sample: Evidence, rows: np.ndarray) -> np.ndarray:
    """Those of `rows` that have no empty cell, if they are enough to cross-validate."""
    if role == _INLIER and sample.rows < 2 * FOLDS:
        raise DataError(f"cross-validation needs {2 * FOLDS} inliers or more, not {sample.rows}")
    if role >= 0 and sample.rows < FOLDS:
        raise DataError(
            f"cross-validation needs {FOLDS} outliers in each set or more, not {sample.rows}"
        )
    complete = rows[~has_gap(sample, job.searched_names)[rows]]
    if len(complete) < min(FOLDS, len(rows)):
        gaps = {name: int(empty.sum()) for name, empty in empty_cells(sample).items()}
        names = sorted(gaps.keys() & job.searched_names, key=lambda name: (-gaps[name], name))
        raise DataError(
            "a search with outliers leaves out rows that have an empty cell, and too few remain; "
            f"exclude the columns with the most gaps: {listing(map(quote, names))}"
        )
    return complete


def _score_of_weighted_rules(job: Job, sample: Evidence) -> np.ndarray:
    """What the kept rules add whose weights are given."""
    ids = np.setdiff1d(np.arange(job.candidates.kept), job.unweighted)
    weights = [HARD_WEIGHT if job.rules[index].hard else job.rules[index].weight for index in ids]
    return np.array(weights, float) @ job.candidates.violations(ids, sample)
