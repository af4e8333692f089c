"""The default search: logistic regression of "is an outlier" on the rules' expected violations.

The rules' score is then the log-odds of being an outlier, up to a constant. Cross-validation
repeats the whole search, and settles how many of the rules to keep.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlnood.memory import CHUNK, rows_at_once
from mlnood.mln.newton import Curvature, Objective
from mlnood.search.clock import Clock
from mlnood.search.job import Job, Oriented, Selection
from mlnood.search.labelled import FOLDS, LabelledRows, labelled_rows
from mlnood.search.stepwise import PRECISION, Fit, Model, costs, gains, search

_MIN_SCAN_ROWS = 2048
_INTERCEPT_PRECISION = 1e-6  # of its prior, which is all but flat
_BARRIER = 0.01  # keeps a kept rule's weight above zero
_ALIKE = 0.9  # the correlation past which two rules count as one finding


class _Logistic(NamedTuple):
    """For each row, as a function of its log-odds. The last two carry the row's weight."""

    loss: np.ndarray
    residual: np.ndarray  # the slope of its log-likelihood
    variance: np.ndarray  # the curvature of its loss


class Contrast(Model):
    """Weights: an intercept for each network, the unweighted kept rules, the chosen rules.

    Only the rows that are marked in `used` count.
    """

    def __init__(self, job: Job, rows: LabelledRows, oriented: Oriented, used: np.ndarray):
        self.candidates = job.candidates
        self.rows = rows
        self.ids = oriented.ids
        self.signs = oriented.signs
        self.row_weights = rows.weight * used
        self.costs = costs(job.candidates.lengths(), self.ids, self.row_weights.sum())
        self.families = job.candidates.families()
        self.intercepts = len(job.networks)
        self.start = np.concatenate([np.zeros(self.intercepts), np.ones(len(job.unweighted))])

        self._targets = rows.is_outlier.astype(float)
        self._random = np.random.default_rng(job.seed)
        of_network = rows.network == np.arange(self.intercepts)[:, None]
        of_kept = job.candidates.violations(job.unweighted, rows.sample)
        self._permanent = np.concatenate([of_network, of_kept]).astype(float)
        self._violations: dict[int, np.ndarray] = {}  # of each candidate that has been fitted
        self._pool = np.empty(0, int)

    def signed_violations(self, ids: np.ndarray) -> np.ndarray:
        """Up to a constant, negating a rule negates its violations."""
        return self.candidates.violations(ids, self.rows.sample) * self.signs[ids, None]

    def design(self, chosen: tuple[int, ...]) -> np.ndarray:
        """(weights, rows)."""
        return np.vstack([self._permanent, *(self._violations[index] for index in chosen)])

    def scores(self, fit: Fit) -> np.ndarray:
        """Summed rule by rule, so that equal rows tie."""
        terms = fit.weights[:, None] * self.design(fit.chosen)
        return self.rows.offset + terms[self.intercepts :].sum(0)

    def _logistic(self, design: np.ndarray, weights: np.ndarray) -> _Logistic:
        log_odds = weights @ design + self.rows.offset
        # The odds of the less likely outcome are at most 1, so nothing overflows.
        odds = np.exp(-np.abs(log_odds))
        of_likelier = 1 / (1 + odds)
        of_outlier = of_likelier * np.where(log_odds > 0, 1, odds)
        return _Logistic(
            loss=log_odds.clip(0) + np.log1p(odds) - self._targets * log_odds,
            residual=self.row_weights * (self._targets - of_outlier),
            variance=self.row_weights * odds * of_likelier**2,
        )

    def problem(self, chosen: tuple[int, ...]) -> tuple[Objective, Curvature]:
        design = self.design(chosen)
        kept = slice(self.intercepts, len(self._permanent))
        precision = np.full(len(design), PRECISION)
        precision[: self.intercepts] = _INTERCEPT_PRECISION

        def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
            if (weights[kept] <= 0).any():
                return np.inf, weights
            logistic = self._logistic(design, weights)
            gradient = precision * weights - design @ logistic.residual
            gradient[kept] -= _BARRIER / weights[kept]
            prior = precision @ weights**2 / 2 - _BARRIER * np.log(weights[kept]).sum()
            return self.row_weights @ logistic.loss + prior, gradient

        def curvature(weights: np.ndarray) -> np.ndarray:
            scaled = design * np.sqrt(self._logistic(design, weights).variance)
            of_prior = precision.copy()
            of_prior[kept] += _BARRIER / weights[kept] ** 2
            return scaled @ scaled.T + np.diag(of_prior)

        return objective, curvature

    def slopes(self, fit: Fit, pool: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if pool is not self._pool:
            self._pool = pool
            self._pool_violations = self.signed_violations(pool).astype(float)
            self._pool_squares = self._pool_violations**2
        design = self.design(fit.chosen)
        _, residual, variance = self._logistic(design, fit.weights)
        # The gradient and the cross terms in one product, which reads the pool once.
        products = np.vstack([residual, design * variance]) @ self._pool_violations.T
        return products[0], self._pool_squares @ variance, products[1:]

    def moved(self, fit: Fit, out: Sequence[int], into: int | None = None) -> Fit:
        if into is not None and into not in self._violations:
            self._violations[into] = self._pool_violations[self._pool.searchsorted(into)].copy()
        return super().moved(fit, out, into)

    def scan(self, fit: Fit, clock: Clock) -> np.ndarray:
        design = self.design(fit.chosen)
        logistic = self._logistic(design, fit.weights)
        rows, multiplicity = self._telling_rows(logistic.residual)
        design = design[:, rows]
        variance = logistic.variance[rows] * multiplicity
        residual = logistic.residual[rows] * multiplicity

        # Orthonormal on these rows, so that what the present rules explain is taken out exactly.
        gram = (design * variance) @ design.T + PRECISION * np.eye(len(design))
        basis = np.linalg.solve(np.linalg.cholesky(gram), design)
        residual -= variance * ((basis @ residual) @ basis)
        residual_and_basis = np.vstack([residual, basis * variance]).T.astype(np.float32)
        variance = variance.astype(np.float32)

        sample = self.rows.sample.take(rows)
        found = [np.empty(0)]
        for ids in self.candidates.batches(self.ids, len(rows)):
            clock.tick()
            violations = self.candidates.violations(ids, sample)
            products = violations @ residual_and_basis
            gradient = products[:, 0] * self.signs[ids]
            explained = np.square(products[:, 1:]).sum(1)
            curvature = np.square(violations, out=violations) @ variance - explained
            found.append(gains(gradient, curvature))
        return np.concatenate(found)

    def _telling_rows(self, residual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows drawn by the size of their residuals, and how many rows each stands for.

        The others say little that is new. This is priority sampling (Duffield, Lund and Thorup,
        2007), which keeps sums unbiased.
        """
        size = np.abs(residual) + 1e-12 * self.row_weights
        priority = size / (1 - self._random.random(len(size)))
        count = rows_at_once(len(self.ids), CHUNK, at_least=_MIN_SCAN_ROWS)
        threshold = np.sort(priority)[-count - 1] if count < len(size) else 0
        rows = np.flatnonzero(priority > threshold)
        return rows, np.maximum(1, threshold / size[rows])


def select(job: Job) -> Selection:
    rows = labelled_rows(job)
    oriented = job.oriented(rows.training_rows())
    every_row = np.ones(rows.sample.rows, bool)
    model = Contrast(job, rows, oriented, every_row)
    path = search(model, job.max_rules, job.clock)
    scores = rows.metric(job, np.array([model.scores(fit) for fit in path]), every_row)

    held_out, fold_fits = _cross_validate(job, rows, oriented, len(path))
    size, checks, stability = len(path) - 1, None, None
    if not job.clock.stopped:
        size = _fewest_rules(held_out, job.min_gain)
        means = job.metric.sign * held_out.mean(0)
        checks = np.column_stack([means, _standard_error(held_out)]).tolist()
        stability = _stability(model, path[size], fold_fits)

    fit = path[size]
    lost = np.array([fit.value - model.moved(fit, [index]).value for index in fit.chosen])
    weights = fit.weights.copy()
    weights[fit.of_chosen] *= model.signs[list(fit.chosen)]
    return Selection(
        chosen=fit.chosen,
        gains=lost / model.row_weights.sum(),
        stability=stability,
        trace=job.trace(job.metric.name, path, model.signs, job.metric.sign * scores, checks, size),
        tried=len(model.ids),
        weights=weights[model.intercepts :],
        calibration=rows.calibration,
        gaps=rows.gaps,
    )


def _cross_validate(
    job: Job, rows: LabelledRows, oriented: Oriented, steps: int
) -> tuple[np.ndarray, list[Fit]]:
    """Search again without each fold. Gives the metric on it, (folds, steps), and the last fits."""
    held_out, last_fits = [], []
    with job.clock.running("cross-validating", " folds", FOLDS):
        for fold in range(FOLDS):
            job.clock.tick(1 if fold else 0)  # counts the fold before
            model = Contrast(job, rows, oriented, used=rows.fold != fold)
            path = search(model, steps - 1, job.clock)
            path += [path[-1]] * (steps - len(path))  # it may have found fewer rules
            scores = np.array([model.scores(fit) for fit in path])
            held_out.append(rows.metric(job, scores, among=rows.fold == fold))
            last_fits.append(path[-1])
    return np.array(held_out), last_fits


def _stability(model: Contrast, fit: Fit, fold_fits: list[Fit]) -> np.ndarray:
    """The share of the repeated searches that found each rule, or one that the same rows break."""

    def standardised(chosen: tuple[int, ...]) -> np.ndarray:
        violations = model.signed_violations(np.array(chosen, int))
        violations -= violations.mean(1, keepdims=True)
        return violations / np.linalg.norm(violations, axis=1, keepdims=True).clip(1e-30)

    ours = standardised(fit.chosen)
    correlations = (ours @ standardised(other.chosen).T for other in fold_fits)
    return np.mean([(each > _ALIKE).any(1) for each in correlations], 0)


def _standard_error(by_fold: np.ndarray) -> np.ndarray:
    return by_fold.std(0, ddof=1) / np.sqrt(len(by_fold))


def _fewest_rules(held_out: np.ndarray, min_gain: float) -> int:
    """The fewest that are within one standard error of the best, fold against fold."""
    worth = held_out - min_gain * np.arange(held_out.shape[1])
    best = worth.mean(0).argmax()
    behind = worth[:, [best]] - worth
    is_close = behind.mean(0) <= _standard_error(behind)
    return int(np.flatnonzero(is_close)[0])
