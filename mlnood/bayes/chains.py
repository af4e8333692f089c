"""Markov chains: a NUTS step in the weights, then a Gibbs sweep over the horseshoe's scales.

Given the scales there is no funnel: the posterior is log-concave, and the Hessian whitens it.
So warm-up has only the step size to learn.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from joblib import Parallel, cpu_count, delayed, parallel_config
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from mlnood.bayes.diagnostics import Diagnostics
from mlnood.bayes.geometry import Geometry, Potential
from mlnood.bayes.nuts import Nuts

# When the caller names no number, each chain takes DRAWS at a time, up to MOST_DRAWS.
DRAWS = 1000
MOST_DRAWS = 4000

_DRAWS_PER_ROUND = 250  # progress is reported after each round
_WORTH_WORKERS = 8  # seconds; a new process takes a few of them to import torch


class FreeDraws(NamedTuple):
    """What an inference method returns: draws of the free weights alone."""

    weights: np.ndarray  # (chains, draws, free rules)
    prior_variance: np.ndarray  # of the same shape
    diverged: np.ndarray  # (chains, draws)

    @classmethod
    def concat(cls, parts: Sequence[Self], axis: int) -> Self:
        """Along axis 0 for more chains, or along axis 1 for longer ones."""
        return cls(*(np.concatenate(arrays, axis) for arrays in zip(*parts, strict=True)))


class Chain:
    """All of one chain's state, so that any process can continue it with the same result."""

    def __init__(
        self, geometry: Geometry, rng: np.random.Generator, warmup: int, target_accept: float
    ) -> None:
        size = len(geometry.mode)
        self._geometry = geometry
        self._priors = geometry.model.priors
        self._rng = rng
        self._warmup_left = warmup
        self._nuts = Nuts(rng, step_size=size**-0.25, target_accept=target_accept)
        self._scales = self._priors.initial_scales()
        self._centre_on(geometry.mode)
        # Chains start far apart, so that R-hat can tell whether they have met.
        self._position = rng.uniform(-2, 2, size)

    @np.errstate(all="ignore")  # a trajectory that overflows is counted as divergent
    def warm_up(self) -> None:
        """Tune the step size, unless that has been done."""
        while self._warmup_left:
            self._step()
            self._warmup_left -= 1
            self._nuts.tune(final=self._warmup_left == 0)

    @np.errstate(all="ignore")
    def run(self, draws: int) -> tuple[Self, FreeDraws]:
        """Take more draws. The chain is returned too, since a worker advances only its copy."""
        self.warm_up()
        weights, variances, diverged = [], [], []
        for _ in range(draws):
            weights.append(self._step())
            variances.append(self._prior_variance)
            diverged.append(self._nuts.diverged)
        return self, FreeDraws(np.array([weights]), np.array([variances]), np.array([diverged]))

    def _step(self) -> np.ndarray:
        """Redraw the weights and then the scales. Returns the weights."""
        self._position = self._nuts.step(self._potential, self._position)
        weights = self._potential.weights(self._position)
        if self._scales is not None:
            self._scales = self._priors.redraw(self._scales, weights, self._rng)
            self._centre_on(weights)
        return weights

    def _centre_on(self, weights: np.ndarray) -> None:
        """Take up coordinates that suit the present scales, and have `weights` at their origin."""
        self._prior_variance = self._priors.variance(self._scales)
        self._potential = Potential(self._geometry, self._prior_variance, weights)
        self._position = np.zeros(len(weights))


def sample(
    geometry: Geometry,
    seed: int,
    *,
    chains: int,
    draws: int | None,
    warmup: int,
    target_accept: float,
    workers: int | None,
) -> FreeDraws:
    """Run the chains. Without a number of `draws`, they go on until they have mixed."""
    generators = np.random.default_rng(seed).spawn(chains)
    states = [Chain(geometry, rng, warmup, target_accept) for rng in generators]
    length = draws or DRAWS
    progress = tqdm(
        total=chains * length, desc="sampling", unit=" draws", leave=False, disable=None
    )
    # One thread a chain: more only slow matrices this small, and would change their rounding.
    # loky starts fresh interpreters, which neither fork our threads nor import __main__.
    with progress, threadpool_limits(1), parallel_config("loky", inner_max_num_threads=1):
        warmup_seconds = _timed_warm_up(states[0])
        if workers is None:
            total_seconds = warmup_seconds * chains * (1 + length / warmup)
            workers = cpu_count() if total_seconds > _WORTH_WORKERS else 1
        parallel = Parallel(min(workers, chains), return_as="generator", max_nbytes=None)

        drawn = _advance(states, length, parallel, progress)
        while draws is None and _needs_more(drawn):
            length += DRAWS
            progress.total = chains * length
            more = _advance(states, DRAWS, parallel, progress)
            drawn = FreeDraws.concat([drawn, more], axis=1)
    return drawn


def _timed_warm_up(chain: Chain) -> float:
    start = time.process_time()
    chain.warm_up()
    return time.process_time() - start


def _needs_more(drawn: FreeDraws) -> bool:
    return drawn.weights.shape[1] < MOST_DRAWS and not Diagnostics.of(drawn.weights).mixed


def _advance(chains: list[Chain], draws: int, parallel: Parallel, progress: tqdm) -> FreeDraws:
    """Take so many more draws from every chain. Each is replaced in the list by its new state."""
    rounds = []
    for done in range(0, draws, _DRAWS_PER_ROUND):
        size = min(_DRAWS_PER_ROUND, draws - done)
        jobs = [delayed(Chain.run)(chain, size) for chain in chains]
        by_chain = []
        for index, (chain, drawn) in enumerate(parallel(jobs)):
            chains[index] = chain
            by_chain.append(drawn)
            progress.update(size)
        rounds.append(FreeDraws.concat(by_chain, axis=0))
    return FreeDraws.concat(rounds, axis=1)
