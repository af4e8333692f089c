"""Best first, with removals and swaps, to maximise log-likelihood less a cost for each rule.

Refitting with every candidate would be slow. But one parabola at the present fit prices every
addition (the score test), removal (Wald's) and swap at once, so only the best few are refitted.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlnood.mln.fit import PRIOR_SCALE
from mlnood.mln.newton import Curvature, Objective, newton
from mlnood.search.clock import Clock

PRECISION = PRIOR_SCALE**-2  # of the prior on each weight
POOL = 256  # the candidates that are priced at every step, between scans of them all
_TRIES = 3  # refits for each kind of move
_MIN_IMPROVEMENT = 0.01  # nats
_TOLERANCE = 1e-3  # nats, to which a fit is solved
_MAX_MERGES = 1 << 22

Move = tuple[tuple[int, ...], int | None]  # the rules that go out, and the one that comes in


class _Moves(NamedTuple):
    """The moves of one kind, with the change in merit that the parabola promises for each."""

    promise: np.ndarray  # (removals, additions)
    removals: list[tuple[int, ...]]
    additions: list[int | None]

    def best_first(self) -> Iterator[Move]:
        """Those that promise enough."""
        hopeful = np.flatnonzero(self.promise > _MIN_IMPROVEMENT)
        for cell in hopeful[np.argsort(-self.promise.flat[hopeful], kind="stable")]:
            row, column = divmod(cell, len(self.additions))
            yield self.removals[row], self.additions[column]


@dataclass(frozen=True)
class Fit:
    chosen: tuple[int, ...]
    weights: np.ndarray  # of what the model always holds, then of the chosen rules
    value: float  # log-likelihood and log-prior
    merit: float  # the value, less the rules' costs
    covariance: np.ndarray

    @property
    def of_chosen(self) -> slice:
        """Where the chosen rules' weights are."""
        return slice(len(self.weights) - len(self.chosen), None)


class Model(ABC):
    """A concave log-likelihood in which candidates may have positive weights."""

    ids: np.ndarray  # of the candidates
    costs: np.ndarray  # in nats, by id
    families: np.ndarray  # by id: equal for candidates that differ only in signs and connectives
    start: np.ndarray  # for the weights that it always holds

    @abstractmethod
    def problem(self, chosen: tuple[int, ...]) -> tuple[Objective, Curvature]:
        """Minus the log-posterior with its gradient, and its Hessian."""

    @abstractmethod
    def slopes(self, fit: Fit, pool: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """At weight zero: each candidate's gradient, its curvature, and that with each weight."""

    @abstractmethod
    def scan(self, fit: Fit, clock: Clock) -> np.ndarray:
        """A rough estimate of the gain from adding each of `ids`."""

    def pool(self, fit: Fit, clock: Clock) -> np.ndarray:
        """The most promising additions, and the variants that might replace a chosen rule."""
        ids = self.ids
        promise = self.scan(fit, clock) / self.costs[ids]
        variants = np.isin(self.families[ids], self.families[list(fit.chosen)])
        return np.union1d(ids[np.argsort(-promise, kind="stable")[:POOL]], ids[variants])

    def fit(self, chosen: tuple[int, ...], start: np.ndarray) -> Fit:
        objective, curvature = self.problem(chosen)
        if chosen and not start[-1]:
            start = _with_last_doubled(objective, start)
        weights, hessian = start, np.eye(0)
        if len(start):
            weights, _, _, hessian = newton(objective, curvature, start, _TOLERANCE)
        value = -float(objective(weights)[0])
        merit = value - self.costs[list(chosen)].sum()
        return Fit(chosen, weights, value, merit, np.linalg.inv(hessian))

    def moved(self, fit: Fit, out: Sequence[int], into: int | None = None) -> Fit:
        """The refit without some rules, and perhaps with another."""
        always = len(self.start)
        start = np.delete(fit.weights, [always + fit.chosen.index(index) for index in out])
        chosen = tuple(index for index in fit.chosen if index not in out)
        if into is not None:
            chosen, start = (*chosen, into), np.append(start, 0)
        return self.fit(chosen, start)

    def without_negatives(self, fit: Fit) -> Fit:
        """The refit from which rules have gone, one by one, until every weight is positive."""
        while fit.chosen and fit.weights[fit.of_chosen].min() <= 0:
            fit = self.moved(fit, [fit.chosen[fit.weights[fit.of_chosen].argmin()]])
        return fit


def _with_last_doubled(objective: Objective, start: np.ndarray) -> np.ndarray:
    """For a rule that is seldom broken, Newton's steps have length 1. Doubling is quicker."""
    least = objective(start)[0]
    while True:
        trial = start.copy()
        trial[-1] = 2 * start[-1] if start[-1] else 1
        value = objective(trial)[0]
        if not value < least:
            return start
        start, least = trial, value


def costs(lengths: np.ndarray, ids: np.ndarray, rows: float) -> np.ndarray:
    """The extended BIC (Chen and Chen, 2008): ½ log n for a weight, and the log of the number of
    candidates that are no longer, since the best of that many gains as much by chance."""
    rivals = np.bincount(lengths[ids], minlength=lengths.max(initial=0) + 1).cumsum()
    return np.log(max(rows, 8)) / 2 + np.log(rivals[lengths].clip(1))


def gains(gradient: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """The height of a parabola over positive weights."""
    return gradient.clip(0) ** 2 / (2 * (curvature.clip(0) + PRECISION))


def losses(fit: Fit) -> np.ndarray:
    """By the parabola, what removing each rule would lose."""
    return fit.weights[fit.of_chosen] ** 2 / (2 * np.diag(fit.covariance)[fit.of_chosen])


def search(model: Model, max_rules: float, clock: Clock) -> list[Fit]:
    """The best fit found with no rule, one, two, and so on up to the best of all."""
    best = {0: model.fit((), model.start)}  # by the number of rules
    with clock.running("searching", " moves"):
        for fit in _walk(model, best[0], max_rules, clock):
            size = len(fit.chosen)
            if size not in best or fit.merit > best[size].merit:
                best[size] = fit
    best_of_all = max(best.values(), key=lambda fit: fit.merit)
    path = [best[0]]
    for size in range(1, len(best_of_all.chosen) + 1):
        path.append(best.get(size, path[-1]))
    return path


def _walk(model: Model, fit: Fit, max_rules: float, clock: Clock) -> Iterator[Fit]:
    """Each fit on the way up, until no move helps, and then on the way back to no rules."""
    if not max_rules:
        return
    scanned = None
    while fit is not scanned:
        scanned = fit
        pool = model.pool(fit, clock)
        failed: set[Move] = set()
        # A pool suits the fit that it was chosen for, so it is renewed as the rules double.
        while len(fit.chosen) <= 2 * len(scanned.chosen):
            better = _improve(model, fit, pool, max_rules, failed, clock)
            if better is None:
                break
            fit = better
            yield fit
        if fit is scanned:
            fit = _prune(model, fit, clock)
            yield fit
    while fit.chosen:  # what was learned late may improve the shorter lists
        clock.tick()
        weakest = fit.chosen[losses(fit).argmin()]
        fit = model.without_negatives(model.moved(fit, [weakest]))
        yield fit


def _improve(
    model: Model, fit: Fit, pool: np.ndarray, max_rules: float, failed: set[Move], clock: Clock
) -> Fit | None:
    """The best refit of the first kind of move that helps."""
    for moves in _kinds_of_move(model, fit, pool, max_rules):
        trials = []
        for move in moves.best_first():
            if move in failed:
                continue
            clock.tick()
            trials.append(model.without_negatives(model.moved(fit, *move)))
            if trials[-1].merit <= fit.merit + _MIN_IMPROVEMENT:
                failed.add(move)
            if len(trials) == _TRIES:
                break
        best = max(trials, key=lambda trial: trial.merit, default=fit)
        if best.merit > fit.merit + _MIN_IMPROVEMENT:
            clock.tick(1)
            return best
    return None


def _kinds_of_move(model: Model, fit: Fit, pool: np.ndarray, max_rules: float) -> Iterator[_Moves]:
    """Removals and swaps, then additions, then merges of two rules into one."""
    parabola = _Parabola(model, fit, pool)
    has_room = len(fit.chosen) < max_rules

    swaps = parabola.exchanges(np.arange(len(fit.chosen))[:, None])
    if has_room:  # a swap must then do better than adding alone
        swaps.promise[:, 1:] -= (parabola.gains - parabola.costs).max(initial=0)
    yield swaps

    if has_room:  # the parabola halves the gain of a rule that is never broken: try near misses too
        yield _Moves(3 * parabola.gains - parabola.costs, [()], pool.tolist())

    pairs = np.transpose(np.triu_indices(len(fit.chosen), 1))
    if 0 < len(pairs) * len(pool) <= _MAX_MERGES:
        yield parabola.exchanges(pairs)


class _Parabola:
    """The log-posterior to second order about a fit, in its weights and those of a pool."""

    def __init__(self, model: Model, fit: Fit, pool: np.ndarray) -> None:
        self._gradient, curvature, cross = model.slopes(fit, pool)
        give_way = fit.covariance @ cross  # how the present weights move for each candidate
        self._curvature = curvature - (give_way * cross).sum(0)
        self._give_way = give_way[fit.of_chosen]
        self._chosen = np.array(fit.chosen, int)
        self._chosen_costs = model.costs[self._chosen]
        self._weights = fit.weights[fit.of_chosen]
        self._covariance = fit.covariance[fit.of_chosen, fit.of_chosen]
        self._pool = pool
        self.gains = gains(self._gradient, self._curvature)  # of adding each candidate
        self.costs = np.where(np.isin(pool, fit.chosen), np.inf, model.costs[pool])

    def exchanges(self, places: np.ndarray) -> _Moves:
        """Removing the chosen rules at each row of `places`, then adding nothing or a candidate."""
        weights = self._weights[places]  # (removals, rules removed)
        give_way = self._give_way[places]  # (removals, rules removed, candidates)
        precision = np.linalg.inv(self._covariance[places[:, :, None], places[:, None]])
        pull = np.einsum("mij,mj->mi", precision, weights)
        of_removing = (self._chosen_costs[places] - pull * weights / 2).sum(1, keepdims=True)

        gradient = self._gradient + np.einsum("mi,mic->mc", pull, give_way)
        curvature = self._curvature + (give_way * (precision @ give_way)).sum(1)
        of_exchanging = of_removing + gains(gradient, curvature) - self.costs

        removals = [tuple(ids) for ids in self._chosen[places].tolist()]
        promise = np.hstack([of_removing, of_exchanging])
        return _Moves(promise, removals, [None, *self._pool.tolist()])


def _prune(model: Model, fit: Fit, clock: Clock) -> Fit:
    """Try each removal in earnest, since the parabola is poor for a weight that is large."""
    for index, loss in zip(fit.chosen, losses(fit), strict=True):
        clock.tick()
        if index in fit.chosen and loss < 2 * model.costs[index]:
            trial = model.without_negatives(model.moved(fit, [index]))
            fit = trial if trial.merit > fit.merit + _MIN_IMPROVEMENT else fit
    return fit
