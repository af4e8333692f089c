"""Best first, with removals and swaps, to maximise log-likelihood less a cost for each rule.

Refitting with every candidate would be slow. But one parabola at the present fit prices every
addition (the score test), removal (Wald's) and swap at once, so only the best few are refitted.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from mlnood.mln.fit import PRIOR_SCALE
from mlnood.mln.newton import Curvature, Objective, newton

PRECISION = PRIOR_SCALE**-2  # of the prior on each weight
POOL = 256  # the candidates that are priced at every step, between scans of them all
_TRIES = 3  # refits for each kind of move
_WORTHWHILE = 0.01  # nats
_TOLERANCE = 1e-3  # nats, to which a fit is solved
_MAX_MERGES = 1 << 22

Move = tuple[tuple[int, ...], int | None]  # the rules that go out, and the one that comes in


class _OutOfTime(Exception):
    pass


class Clock:
    """Shows progress, and ends a search at its time limit or on Ctrl-C, keeping what it has."""

    def __init__(self, limit: float | None) -> None:
        self.start, self.limit = time.monotonic(), limit
        self.stopped: str | None = None
        self._bars: list[tqdm] = []

    @contextmanager
    def running(self, label: str, unit: str, total: int | None = None) -> Iterator[None]:
        bar = tqdm(desc=label, unit=unit, total=total, disable=None, delay=1, leave=False)
        self._bars.append(bar)
        try:
            yield
        except KeyboardInterrupt:
            self.stopped = "interrupted"
        except _OutOfTime:
            self.stopped = self.stopped or "time limit"
        finally:
            self._bars.pop().close()

    def tick(self, done: int = 0) -> None:
        self._bars[-1].update(done)
        if self.stopped or (self.limit is not None and self.elapsed > self.limit):
            raise _OutOfTime

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start


@dataclass(frozen=True)
class Fit:
    chosen: tuple[int, ...]
    weights: np.ndarray  # of what the model always holds, then of the chosen rules
    value: float  # log-likelihood and log-prior
    merit: float  # the value, less the rules' costs
    covariance: np.ndarray

    @property
    def own(self) -> slice:
        """Where the chosen rules' weights are."""
        return slice(len(self.weights) - len(self.chosen), None)


class Model(ABC):
    """A concave log-likelihood in which candidates may have positive weights."""

    ids: np.ndarray  # of the candidates
    costs: np.ndarray  # in nats, by id
    families: np.ndarray  # by id: equal for candidates that differ only in signs and connectives
    start: np.ndarray  # for the weights that it always holds
    thorough = True  # whether refits are cheap enough to compare several, and to walk back
    stages: Sequence[np.ndarray | slice] = (slice(None),)  # which of `ids` to try, in turn

    @abstractmethod
    def problem(self, chosen: tuple[int, ...]) -> tuple[Objective, Curvature]:
        """Minus the log-posterior with its gradient, and its Hessian."""

    @abstractmethod
    def slopes(self, fit: Fit, pool: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """At weight zero: each candidate's gradient, its curvature, and that with each weight."""

    @abstractmethod
    def scan(self, fit: Fit, clock: Clock) -> np.ndarray:
        """A rough estimate of the gain from adding each of `ids`."""

    def pool(self, fit: Fit, eligible: np.ndarray | slice, clock: Clock) -> np.ndarray:
        """The most promising additions, and the variants that might replace a chosen rule."""
        ids = self.ids[eligible]
        promise = self.scan(fit, clock)[eligible] / self.costs[ids]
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

    def positive(self, fit: Fit) -> Fit:
        """Without the rules whose weights are not positive."""
        while fit.chosen and fit.weights[fit.own].min() <= 0:
            fit = self.moved(fit, [fit.chosen[fit.weights[fit.own].argmin()]])
        return fit


def _with_last_doubled(objective: Objective, start: np.ndarray) -> np.ndarray:
    """For a rule that is seldom broken, Newton's steps have length 1. Doubling is quicker."""
    least = objective(start)[0]
    while True:
        trial = np.r_[start[:-1], 2 * start[-1] or 1]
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
    return fit.weights[fit.own] ** 2 / (2 * np.diag(fit.covariance)[fit.own])


def search(model: Model, most: float, clock: Clock) -> list[Fit]:
    """The best fit found with no rule, one, two, and so on up to the best of all."""
    best = {0: model.fit((), model.start)}

    def record(fit: Fit) -> Fit:
        if len(fit.chosen) not in best or fit.merit > best[len(fit.chosen)].merit:
            best[len(fit.chosen)] = fit
        return fit

    with clock.running("searching", " moves"):
        fit = best[0]
        for eligible in model.stages if most else ():
            scanned = None
            while fit is not scanned:
                scanned, failed = fit, set[Move]()
                pool = model.pool(fit, eligible, clock)
                # A pool suits the fit that it was chosen for, so it is renewed as the rules double.
                while len(fit.chosen) <= 2 * len(scanned.chosen):
                    if (better := _improve(model, fit, pool, most, failed, clock)) is None:
                        break
                    fit = record(better)
                if fit is scanned:
                    fit = record(_prune(model, fit, clock))
        while fit.chosen and model.thorough:  # what was learned late may improve the shorter lists
            clock.tick()
            fit = record(model.positive(model.moved(fit, [fit.chosen[losses(fit).argmin()]])))
    path = [best[0]]
    for size in range(1, len(max(best.values(), key=lambda fit: fit.merit).chosen) + 1):
        path.append(best.get(size, path[-1]))
    return path


def _improve(
    model: Model, fit: Fit, pool: np.ndarray, most: float, failed: set[Move], clock: Clock
) -> Fit | None:
    """The best refit of the first kind of move that helps."""
    for promise, outs, intos in _moves(model, fit, pool, most):
        trials = []
        hopeful = np.flatnonzero(promise > _WORTHWHILE)
        for at in hopeful[np.argsort(-promise.flat[hopeful], kind="stable")]:
            move = outs[at // len(intos)], intos[at % len(intos)]
            if move in failed:
                continue
            clock.tick()
            trials.append(model.positive(model.moved(fit, *move)))
            if trials[-1].merit <= fit.merit + _WORTHWHILE:
                failed.add(move)
            if len(trials) == _TRIES or not (model.thorough or move in failed):
                break
        top = max(trials, key=lambda trial: trial.merit, default=fit)
        if top.merit > fit.merit + _WORTHWHILE:
            clock.tick(1)
            return top
    return None


def _moves(
    model: Model, fit: Fit, pool: np.ndarray, most: float
) -> Iterator[tuple[np.ndarray, list[tuple[int, ...]], list[Any]]]:
    """Each kind of move, as a table of the merit that the parabola promises: (outs, intos)."""
    gradient, curvature, cross = model.slopes(fit, pool)
    shift = fit.covariance @ cross  # how the present weights give way to each candidate
    curvature, shift = curvature - (shift * cross).sum(0), shift[fit.own]
    cost = np.where(np.isin(pool, fit.chosen), np.inf, model.costs[pool])
    weights, covariance = fit.weights[fit.own], fit.covariance[fit.own, fit.own]
    chosen, room = np.array(fit.chosen, int), len(fit.chosen) < most

    def exchanges(outs: np.ndarray) -> tuple[np.ndarray, list[tuple[int, ...]]]:
        """Removing the rules at each row of places, and then adding nothing or a candidate."""
        precision = np.linalg.inv(covariance[outs[:, :, None], outs[:, None]])
        pull = np.einsum("mij,mj->mi", precision, weights[outs])
        saved = (model.costs[chosen[outs]] - pull * weights[outs] / 2).sum(1, keepdims=True)
        steeper = gradient + np.einsum("mi,mic->mc", pull, shift[outs])
        added = gains(steeper, curvature + (shift[outs] * (precision @ shift[outs])).sum(1))
        return np.c_[saved, saved + added - cost], list(map(tuple, chosen[outs].tolist()))

    promise, outs = exchanges(np.arange(len(chosen))[:, None])
    if room:  # a swap must then do better than adding alone
        promise[:, 1:] -= (gains(gradient, curvature) - cost).max(initial=0)
    yield promise, outs, [None, *pool.tolist()]
    if room:  # the parabola halves the gain of a rule that is never broken: try near misses too
        yield 3 * gains(gradient, curvature) - cost, [()], pool.tolist()
    pairs = np.transpose(np.triu_indices(len(chosen), 1))  # one rule may say what two say
    if 0 < len(pairs) * len(pool) <= _MAX_MERGES:
        yield *exchanges(pairs), [None, *pool.tolist()]


def _prune(model: Model, fit: Fit, clock: Clock) -> Fit:
    """Try each removal in earnest, since the parabola is poor for a weight that is large."""
    for index, loss in zip(fit.chosen, losses(fit), strict=True):
        clock.tick()
        if index in fit.chosen and loss < 2 * model.costs[index]:
            trial = model.positive(model.moved(fit, [index]))
            fit = trial if trial.merit > fit.merit + _WORTHWHILE else fit
    return fit
