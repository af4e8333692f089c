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
from mlnood.bayes.geometry import Geometry
from mlnood.bayes.nuts import Nuts
from mlnood.bayes.observed import Fit, Observed
from mlnood.bayes.potential import Potential
from mlnood.bayes.scales import Scales
from mlnood.bayes.settings import DRAWS, Settings

MOST_DRAWS = 4000  # when the caller names no number

_DRAWS_PER_ROUND = 250  # progress is reported after each round
_STRETCH = 0.8  # the deviation of a proposed change in the log of the departures' global scale
_WORTH_WORKERS = 8  # seconds; a new process takes a few of them to import torch


class FreeDraws(NamedTuple):
    """What an inference method returns."""

    coefficients: np.ndarray  # (chains, draws, coefficients)
    prior_variance: np.ndarray  # of the same shape
    diverged: np.ndarray  # (chains, draws)
    energy: np.ndarray  # (chains, draws): the Hamiltonian; NaN unless the method is NUTS

    @classmethod
    def concat(cls, parts: Sequence[Self], axis: int) -> Self:
        """Along axis 0 for more chains, or along axis 1 for longer ones."""
        return cls(*(np.concatenate(arrays, axis) for arrays in zip(*parts, strict=True)))


class Chain:
    """All of one chain's state, so that any process can continue it with the same result."""

    def __init__(
        self, geometry: Geometry, rng: np.random.Generator, warmup: int, target_accept: float
    ) -> None:
        self._geometry = geometry
        self._rng = rng
        self._warmup_left = warmup
        # Where the scales set the pace, a longer trajectory would gain little.
        one_step_from = 1.42 if geometry.prior.horseshoes else 1.54  # a quarter turn is 1.57
        self._nuts = Nuts(rng, 0.5, target_accept, geometry.is_normal, one_step_from)
        self._scales = geometry.prior.initial_scales()
        self._take_up_scales()
        # Chains start far apart, so that R-hat can tell whether they have met.
        self._state = self._potential(rng.uniform(-2, 2, len(geometry.mode)))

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
        drawn = []
        for _ in range(draws):
            energy = self._step()
            coefficients = self._state.fit.coefficients
            drawn.append((coefficients, self._prior_variance, self._nuts.diverged, energy))
        return self, FreeDraws(*(np.array([column]) for column in zip(*drawn, strict=True)))

    def _step(self) -> float:
        """Redraw the coefficients and then the scales. Returns the energy of the NUTS step."""
        state = self._state = self._nuts.step(self._potential, self._state)
        kinetic_energy = self._nuts.momentum.dot(self._nuts.momentum) / 2
        if not self._scales:
            return state.value + kinetic_energy

        prior, groups, fit = self._geometry.prior, len(self._geometry.observed.groups), state.fit
        if groups:
            self._scales, shifted = prior.shift(self._scales, fit.coefficients, groups, self._rng)
            fit = self._stretch_departures(fit._replace(coefficients=shifted))
        self._scales = prior.redraw(self._scales, fit.coefficients, self._rng)
        self._take_up_scales()
        self._state = self._potential.at(fit)
        # The potential's constant moves with the scales. This is its height above the lowest point,
        # exactly so for a normal.
        return state.position.dot(state.gradient) / 2 + kinetic_energy

    def _stretch_departures(self, fit: Fit) -> Fit:
        """A Metropolis step on the departures' global scale, which takes the departures along.

        Most of them only fill out their prior, and held still they would hold the scale still too.
        Each is stretched as its posterior's width is, so those that the data fixes hardly move.
        """
        geometry, prior = self._geometry, self._geometry.prior
        *others, (local, shared) = self._scales
        scales = [*others, Scales(local, shared * self._rng.lognormal(0, _STRETCH))]
        information = np.append(geometry.information, geometry.curvatures.diagonal(0, 1, 2))
        before, after = (information + 1 / prior.variance(each) for each in (self._scales, scales))
        stretch = np.sqrt(before / after)
        trial = geometry.observed.evaluate(fit.coefficients * stretch)

        gain = trial.value + prior.log_density(scales, trial.coefficients) + np.log(stretch).sum()
        gain -= fit.value + prior.log_density(self._scales, fit.coefficients)
        if not gain > -self._rng.exponential():
            return fit
        self._scales = scales
        return trial

    def _take_up_scales(self) -> None:
        self._prior_variance = self._geometry.prior.variance(self._scales)
        self._potential = Potential(self._geometry, self._prior_variance)


def sample(geometry: Geometry, settings: Settings) -> FreeDraws:
    """Run the chains. Without a number of draws, they go on until they have mixed."""
    chains, warmup, workers = settings.chains, settings.warmup, settings.workers
    generators = np.random.default_rng(settings.seed).spawn(chains)
    states = [Chain(geometry, rng, warmup, settings.target_accept) for rng in generators]
    length = settings.draws or DRAWS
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
        while settings.draws is None and _needs_more(geometry.observed, drawn):
            length += DRAWS
            progress.total = chains * length
            more = _advance(states, DRAWS, parallel, progress)
            drawn = FreeDraws.concat([drawn, more], axis=1)
    return drawn


def _timed_warm_up(chain: Chain) -> float:
    start = time.process_time()
    chain.warm_up()
    return time.process_time() - start


def _needs_more(observed: Observed, drawn: FreeDraws) -> bool:
    if drawn.diverged.shape[1] >= MOST_DRAWS:
        return False
    return not Diagnostics.of(observed.reported(drawn.coefficients)).mixed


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
