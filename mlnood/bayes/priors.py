"""The free weights' priors. Given its scale, each one is a normal or a Laplace distribution.

The regularised horseshoe (Piironen and Vehtari, 2017) draws λᵢ, τ ~ HalfCauchy(1), and then
wᵢ ~ Normal(0, vᵢ) with 1/vᵢ = 1/(τλᵢ)² + 1/c². The slab's width c is fixed: rules that are never
broken would only push a learned one towards infinity.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self, TypeVar

import numpy as np
from torch import Tensor

from mlnood.checks import check_choice, check_number
from mlnood.errors import SettingError
from mlnood.logic import Rules

PRIORS = ("horseshoe", "normal", "laplace")
_SLICE_WIDTH = 8  # of the interval in which a scale's logarithm is redrawn

Array = TypeVar("Array", np.ndarray, Tensor)


class Scales(NamedTuple):
    """The horseshoe's latent variables."""

    local: np.ndarray  # λ, one for each rule under the horseshoe
    shared: np.ndarray  # τ, the global scale


def horseshoe_variance(local: Array, shared: Array, slab: float) -> Array:
    return 1 / ((shared * local) ** -2 + slab**-2)


@dataclass(frozen=True)
class Priors:
    """The prior of every free weight. Each array has one entry for each of them."""

    slab: float  # the width of the horseshoe's slab
    free: np.ndarray  # the indices of the rules
    kind: np.ndarray  # one of PRIORS
    loc: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, rules: Rules, default: str, scale: float) -> Self:
        """`default` and `scale` give the prior of the rules that state none of their own."""
        check_choice("prior", default, PRIORS)
        check_number("the prior's scale", scale, at_least=1e-6, at_most=100)
        free = [index for index, rule in enumerate(rules) if rule.weight is None]
        if not free:
            raise SettingError(
                "no weight is free, so there is nothing to infer: "
                "leave '@ weight' off the rules whose weights the data should decide"
            )
        priors = [rules[index].prior or (default, 0, scale) for index in free]
        kinds, locs, scales = zip(*priors, strict=True)
        return cls(
            slab=float(scale),
            free=np.array(free),
            kind=np.array(kinds),
            loc=np.array(locs, float),
            scale=np.array(scales, float),
        )

    @cached_property
    def is_laplace(self) -> np.ndarray:
        return self.kind == "laplace"

    @cached_property
    def is_horseshoe(self) -> np.ndarray:
        return self.kind == "horseshoe"

    @cached_property
    def by_kind(self) -> dict[str, np.ndarray]:
        """Each kind of prior that occurs, and which weights have it."""
        return {kind: self.kind == kind for kind in dict.fromkeys(self.kind.tolist())}

    def variance(self, scales: Scales | None = None) -> np.ndarray:
        """Each prior's variance. Without `scales`, the horseshoe's is that of its slab."""
        variance = np.where(self.is_laplace, 2, 1) * self.scale**2
        if scales is not None:
            variance[self.is_horseshoe] = horseshoe_variance(*scales, self.slab)
        return variance

    def initial_scales(self) -> Scales | None:
        """Where a chain starts, or None if no rule has the horseshoe prior."""
        count = self.is_horseshoe.sum()
        return Scales(np.full(count, self.slab), np.array(1.0)) if count else None

    def redraw(self, scales: Scales, weights: np.ndarray, rng: np.random.Generator) -> Scales:
        """One Gibbs sweep over the scales, given the weights. It never reads the likelihood.

        The weights pin τ down when λ is held still, and the small λ do when τλ is. So τ is redrawn
        both ways, which mixes better than either (Yu and Meng, 2011).
        """
        squared_weights = weights[self.is_horseshoe] ** 2
        slab_precision = self.slab**-2

        def log_p_weights(log_product: np.ndarray) -> np.ndarray:
            """log p(w | τλ), from log τλ."""
            precision = np.exp(-2 * log_product) + slab_precision
            return (np.log(precision) - precision * squared_weights) / 2

        def local_given_shared(trial: np.ndarray) -> np.ndarray:
            return _log_p_scale(trial) + log_p_weights(trial + log_shared)

        def shared_given_local(trial: np.ndarray) -> np.ndarray:
            return _log_p_scale(trial) + log_p_weights(log_local + trial).sum()

        def shared_given_product(trial: np.ndarray) -> np.ndarray:
            return _log_p_scale(trial) + _log_p_scale(log_product - trial).sum()

        log_shared = np.log(scales.shared)
        log_local = _slice_sample(local_given_shared, np.log(scales.local), rng)
        log_shared = _slice_sample(shared_given_local, log_shared, rng)
        log_product = log_local + log_shared
        log_shared = _slice_sample(shared_given_product, log_shared, rng)
        return Scales(np.exp(log_product - log_shared), np.exp(log_shared))


def _log_p_scale(log_scale: np.ndarray) -> np.ndarray:
    """The log density of the logarithm of a half-Cauchy variable, less a constant."""
    return -np.logaddexp(log_scale, -log_scale)


def _slice_sample(
    log_density: Callable[[np.ndarray], np.ndarray], start: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """One step of slice sampling by shrinkage (Neal, 2003), for independent variables at once."""
    height = log_density(start) - rng.exponential(size=start.shape)
    low = start - _SLICE_WIDTH * rng.random(start.shape)
    high = low + _SLICE_WIDTH
    trial = start
    rejected = np.ones(start.shape, bool)
    while rejected.any():
        trial = np.where(rejected, low + (high - low) * rng.random(start.shape), trial)
        rejected = log_density(trial) < height
        # The interval shrinks towards the start, which is always in the slice.
        is_below = trial < start
        low = np.where(is_below, trial, low)
        high = np.where(is_below, high, trial)
    return trial
