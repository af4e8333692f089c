"""The default search: logistic regression of "is an outlier" on the rules' expected violations.

The rules' score is then the log-odds of being an outlier, up to a constant. Cross-validation
repeats the whole search, and settles how many of the rules to keep.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlnood.data import Evidence, Table
from mlnood.errors import DataError
from mlnood.mln.newton import Curvature, Objective
from mlnood.search.job import Job, Selection
from mlnood.search.sets import draw
from mlnood.search.stepwise import PRECISION, Clock, Fit, Model, costs, gains, search

FOLDS = 5
MAX_ROWS = 20_000  # of each data set
_SCAN_CELLS, _SCAN_ROWS = 1 << 23, 2048  # a scan reads this many truth values, or rows if more
_HARD = 20.0  # nats for breaking a hard rule: certainty, as far as the regression can tell
_BARRIER = 0.01  # keeps a kept rule's weight above zero
_ALIKE = 0.9  # the correlation past which two rules count as one finding

TRAIN, INLIER = -2, -1  # the roles of rows; outliers have the number of their set


@dataclass(frozen=True)
class Rows:
    """Every network's rows, end to end."""

    sample: Evidence
    network: np.ndarray
    role: np.ndarray
    fold: np.ndarray
    weight: np.ndarray
    offset: np.ndarray  # the part of the score that is not fitted

    def metric(self, job: Job, scores: np.ndarray, among: np.ndarray) -> np.ndarray:
        """The mean over networks and outlier sets, for each row of `scores`."""
        values = []
        for number, outputs in enumerate(job.networks.values()):
            role = np.where(among & (self.network == number), self.role, TRAIN)
            for outliers in range(len(outputs.outliers)):
                values.append(job.metric(scores[:, role == INLIER], scores[:, role == outliers]))
        return np.mean(values, 0)


class Contrast(Model):
    """Weights: an intercept for each network, the kept rules that are open, the chosen rules."""

    def __init__(self, job: Job, rows: Rows, ids: np.ndarray, signs: np.ndarray, used: np.ndarray):
        self.candidates, self.rows, self.ids, self.signs = job.candidates, rows, ids, signs
        self.weight, self.outlier = rows.weight * used, (rows.role >= 0).astype(float)
        self.costs = costs(job.candidates.lengths(), ids, self.weight.sum())
        self.families = job.candidates.families()
        self.random = np.random.default_rng(job.seed)
        self.networks = len(job.networks)
        intercepts = rows.network == np.arange(self.networks)[:, None]
        self.fixed = np.r_[intercepts, job.candidates.broken(job.open, rows.sample)].astype(float)
        self.start = np.r_[np.zeros(self.networks), np.ones(len(job.open))]
        self._columns: dict[int, np.ndarray] = {}
        self._pool = np.empty(0, int)

    def columns(self, ids: np.ndarray, sample: Evidence) -> np.ndarray:
        """Up to a constant, negating a rule negates its violations."""
        return self.candidates.broken(ids, sample) * self.signs[ids, None]

    def design(self, chosen: tuple[int, ...]) -> np.ndarray:
        return np.vstack([self.fixed, *(self._columns[index] for index in chosen)])

    def scores(self, fit: Fit) -> np.ndarray:
        """Summed rule by rule, so that equal rows tie."""
        terms = fit.weights[:, None] * self.design(fit.chosen)
        return self.rows.offset + terms[self.networks :].sum(0)

    def _odds(self, design: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each row's loss, the gradient of its log-likelihood, and its curvature."""
        odds = weights @ design + self.rows.offset
        small = np.exp(-np.abs(odds))
        likelier = 1 / (1 + small)
        loss = odds.clip(0) + np.log1p(small) - self.outlier * odds
        residual = self.outlier - likelier * np.where(odds > 0, 1, small)
        return loss, self.weight * residual, self.weight * small * likelier**2

    def problem(self, chosen: tuple[int, ...]) -> tuple[Objective, Curvature]:
        design, kept = self.design(chosen), slice(self.networks, len(self.fixed))
        precision = np.where(np.arange(len(design)) < self.networks, 1e-6, PRECISION)

        def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
            if (weights[kept] <= 0).any():
                return np.inf, weights
            loss, residual, _ = self._odds(design, weights)
            gradient = precision * weights - design @ residual
            gradient[kept] -= _BARRIER / weights[kept]
            prior = precision @ weights**2 / 2 - _BARRIER * np.log(weights[kept]).sum()
            return self.weight @ loss + prior, gradient

        def curvature(weights: np.ndarray) -> np.ndarray:
            scaled, stiffness = design * np.sqrt(self._odds(design, weights)[2]), precision.copy()
            stiffness[kept] += _BARRIER / weights[kept] ** 2
            return scaled @ scaled.T + np.diag(stiffness)

        return objective, curvature

    def slopes(self, fit: Fit, pool: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if pool is not self._pool:
            self._pool, self._block = pool, self.columns(pool, self.rows.sample).astype(float)
            self._squares = self._block**2
        design = self.design(fit.chosen)
        _, residual, spread = self._odds(design, fit.weights)
        products = np.vstack([residual, design * spread]) @ self._block.T
        return products[0], self._squares @ spread, products[1:]

    def moved(self, fit: Fit, out: Sequence[int], into: int | None = None) -> Fit:
        if into is not None and into not in self._columns:
            self._columns[into] = self._block[self._pool.searchsorted(into)].copy()
        return super().moved(fit, out, into)

    def scan(self, fit: Fit, clock: Clock) -> np.ndarray:
        """On rows drawn by the size of their residuals, since the others say little that is new.

        This is priority sampling (Duffield, Lund and Thorup, 2007), which keeps sums unbiased.
        """
        design = self.design(fit.chosen)
        _, residual, spread = self._odds(design, fit.weights)
        size = np.abs(residual) + 1e-12 * self.weight
        priority = size / (1 - self.random.random(len(size)))
        budget = max(_SCAN_ROWS, _SCAN_CELLS // max(len(self.ids), 1))
        threshold = np.sort(priority)[-budget - 1] if budget < len(size) else 0
        rows = np.flatnonzero(priority > threshold)
        boost = np.maximum(1, threshold / size[rows])
        design, spread = design[:, rows], spread[rows] * boost
        # Orthonormal on these rows, so that what the present rules explain is taken out exactly.
        gram = (design * spread) @ design.T + PRECISION * np.eye(len(design))
        basis = np.linalg.solve(np.linalg.cholesky(gram), design)
        residual = residual[rows] * boost
        residual -= spread * ((basis @ residual) @ basis)
        against = np.vstack([residual, basis * spread]).T.astype(np.float32)
        sample, spread, parts = self.rows.sample.take(rows), spread.astype(np.float32), []
        for part in self.candidates.batches(self.ids, len(rows)):
            clock.tick()
            block = self.candidates.broken(part, sample)
            products = block @ against
            curvature = np.square(block, out=block) @ spread - np.square(products[:, 1:]).sum(1)
            parts.append(gains(products[:, 0] * self.signs[part], curvature))
        return np.concatenate([np.empty(0), *parts])


def select(job: Job) -> Selection:
    rows, train, calibration = _gather(job)
    ids, signs, _ = job.oriented(train)
    everything = np.ones(len(rows.role), bool)
    model = Contrast(job, rows, ids, signs, everything)
    path = search(model, job.most, job.clock)
    scores = rows.metric(job, np.array([model.scores(fit) for fit in path]), everything)

    folds, repeats = [], []
    with job.clock.running("cross-validating", " folds", FOLDS):
        for fold in range(FOLDS):
            job.clock.tick(min(fold, 1))
            other = Contrast(job, rows, ids, signs, rows.fold != fold)
            steps = search(other, len(path) - 1, job.clock)
            steps += steps[-1:] * (len(path) - len(steps))
            folds.append(rows.metric(job, np.array([*map(other.scores, steps)]), rows.fold == fold))
            repeats.append(steps[-1])
    checked = not job.clock.stopped
    held_out = np.array(folds)
    size = _enough(held_out, job.min_gain) if checked else len(path) - 1
    fit = path[size]

    sign = job.metric.sign
    checks = np.c_[sign * held_out.mean(0), _error(held_out)].tolist() if checked else None
    trace = job.trace(job.metric.name, path, signs, sign * scores, checks, size)
    lost = np.array([fit.value - model.moved(fit, [index]).value for index in fit.chosen])
    return Selection(
        fit.chosen,
        lost / model.weight.sum(),
        _stability(model, fit, repeats) if checked else None,
        trace,
        len(ids),
        fit.weights[model.networks :] * np.r_[np.ones(len(job.open)), signs[list(fit.chosen)]],
        calibration,
    )


def _stability(model: Contrast, fit: Fit, repeats: list[Fit]) -> np.ndarray:
    """The share of the repeated searches that found each rule, or one that the same rows break."""

    def standardised(chosen: tuple[int, ...]) -> np.ndarray:
        columns = model.columns(np.array(chosen, int), model.rows.sample)
        columns -= columns.mean(1, keepdims=True)
        return columns / np.linalg.norm(columns, axis=1, keepdims=True).clip(1e-30)

    ours = standardised(fit.chosen)
    return np.mean([(ours @ standardised(r.chosen).T > _ALIKE).any(1) for r in repeats], 0)


def _error(values: np.ndarray) -> np.ndarray:
    return values.std(0, ddof=1) / np.sqrt(len(values))


def _enough(held_out: np.ndarray, min_gain: float) -> int:
    """The fewest rules that are within one standard error of the best, fold against fold."""
    worth = held_out - min_gain * np.arange(held_out.shape[1])
    behind = worth[:, [worth.mean(0).argmax()]] - worth
    return int(np.argmax(behind.mean(0) <= _error(behind)))


def _gather(job: Job) -> tuple[Rows, Evidence, list[Table]]:
    """The rows to search on; the training rows among them; and inliers set aside to calibrate."""
    samples, columns, calibration = [], [], []
    for number, outputs in enumerate(job.networks.values()):
        base = job.base_scores(outputs)
        tables = {INLIER: outputs.inliers or outputs.train, **dict(enumerate(outputs.outliers))}
        if outputs.inliers is not None:
            tables[TRAIN] = outputs.train
        drawn = {
            role: draw(job.candidates.explicit, t, MAX_ROWS, job.seed) for role, t in tables.items()
        }
        mean = np.mean([len(drawn[role][1]) for role in range(len(outputs.outliers))])
        for role, (sample, places) in drawn.items():
            # The same seed for each network, so that an image is in one fold for all of them.
            order = np.random.default_rng([job.seed, role - TRAIN]).permutation(sample.rows)
            least = 2 * FOLDS if role == INLIER else FOLDS if role >= 0 else 1
            if sample.rows < least:
                kind = "inliers" if role == INLIER else "outliers in each set"
                raise DataError(f"cross-validation needs {least} {kind} or more, not {sample.rows}")
            if role == INLIER:  # p-values are valid only from rows that the search never saw
                aside, order = np.array_split(order, 2)
                calibration.append(tables[role].take(places[np.sort(aside)]))
            samples.append(sample.take(order))
            weight = (mean / sample.rows if role >= 0 else 1) / len(job.networks)
            fold, offset = np.arange(len(order)) % FOLDS, base(tables[role], places[order])
            columns.append(np.broadcast_arrays(number, role, fold, weight, offset))
    sample = Evidence.concat(samples)
    network, roles, fold, weights, offset = map(np.concatenate, zip(*columns, strict=True))
    fixed = np.setdiff1d(np.arange(job.candidates.kept), job.open)
    given = np.array([_HARD if job.rules[i].hard else job.rules[i].weight for i in fixed], float)
    offset = offset + given @ job.candidates.broken(fixed, sample)
    inside = sample.take(np.flatnonzero(roles == roles.min())).most_probable()
    return Rows(sample, network, roles, fold, weights, offset), inside, calibration
