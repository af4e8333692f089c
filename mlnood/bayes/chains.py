"""Markov chains: a NUTS step in the weights, then a Gibbs sweep over the horseshoe's scales.

Given the scales there is no funnel: the posterior is log-concave, and the Hessian whitens it.
So warm-up has only the step size to learn.
"""

import time
from typing import NamedTuple, Self

import numpy as np
from joblib import Parallel, cpu_count, delayed, parallel_config
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from mlnood.bayes.diagnostics import Diagnostics
from mlnood.bayes.geometry import Geometry, Potential
from mlnood.bayes.nuts import Nuts

DRAWS, MOST_DRAWS = 1000, 4000  # of each chain, when the caller names no number
_ROUND = 250  # draws between reports of progress
_WORTH_WORKERS = 8  # seconds; a new process takes a few of them to import torch


class Draws(NamedTuple):
    weights: np.ndarray  # (chains, draws, free rules)
    variance: np.ndarray  # of their priors
    diverged: np.ndarray  # (chains, draws)


class Chain:
    """All of one chain's state, so that any process can continue it with the same result."""

    def __init__(
        self, geometry: Geometry, rng: np.random.Generator, warmup: int, target: float
    ) -> None:
        size = len(geometry.mode)
        self.geometry, self.warmup = geometry, warmup
        self.nuts = Nuts(rng, size**-0.25, target)
        self.scales = geometry.model.priors.initial_scales()
        self._move_to(geometry.mode)
        self.position = rng.uniform(-2, 2, size)  # spread out, so that R-hat can tell

    def _move_to(self, weights: np.ndarray) -> None:
        self.variance = self.geometry.model.priors.variance(self.scales)
        self.potential = Potential(self.geometry, self.variance, weights)
        self.position = np.zeros(len(weights))

    def _step(self) -> tuple[np.ndarray, np.ndarray, bool]:
        self.position = self.nuts.step(self.potential, self.position)
        weights = self.potential.weights(self.position)
        if self.scales is not None:
            self.scales = self.geometry.model.priors.redraw(self.scales, weights, self.nuts.rng)
            self._move_to(weights)
        return weights, self.variance, self.nuts.diverged

    @np.errstate(all="ignore")  # a trajectory that overflows is counted as divergent
    def run(self, draws: int) -> tuple[Self, list[np.ndarray]]:
        while self.warmup:
            self._step()
            self.warmup -= 1
            self.nuts.tune(final=not self.warmup)
        steps = [self._step() for _ in range(draws)]
        return self, [np.array(column) for column in zip(*steps, strict=True)]


def sample(
    geometry: Geometry,
    seed: int,
    count: int,
    draws: int | None,
    warmup: int,
    target: float,
    workers: int | None,
) -> Draws:
    """Without a number of draws, go on in rounds of `DRAWS` until the chains have mixed."""
    generators = np.random.default_rng(seed).spawn(count)
    chains = [Chain(geometry, rng, warmup, target) for rng in generators]
    goal, done, rounds = draws or DRAWS, 0, []
    bar = tqdm(total=count * goal, desc="sampling", unit=" draws", leave=False, disable=None)
    # One thread a chain: more only slow matrices this small, and would change their rounding.
    with bar, threadpool_limits(1), parallel_config("loky", inner_max_num_threads=1):
        start = time.process_time()
        chains[0].run(0)
        if workers is None:
            seconds = (time.process_time() - start) * count * (1 + goal / warmup)
            workers = cpu_count() if seconds > _WORTH_WORKERS else 1
        # loky starts fresh interpreters, which neither fork our threads nor import __main__.
        parallel = Parallel(min(workers, count), return_as="generator", max_nbytes=None)
        while done < goal:
            size, parts = min(_ROUND, goal - done), []
            jobs = [delayed(Chain.run)(chain, size) for chain in chains]
            for index, (chain, part) in enumerate(parallel(jobs)):
                chains[index] = chain
                parts.append(part)
                bar.update(size)
            rounds.append([np.stack(column) for column in zip(*parts, strict=True)])
            if (done := done + size) < goal:
                continue
            found = Draws(*(np.concatenate(column, 1) for column in zip(*rounds, strict=True)))
            if draws is None and goal < MOST_DRAWS and not Diagnostics.of(found.weights).mixed:
                goal += DRAWS
                bar.total = count * goal
    return found
