"""The free weights' priors. Given its scale, each one is a normal or a Laplace law.

The regularised horseshoe (Piironen and Vehtari, 2017) draws λᵢ, τ ~ HalfCauchy(1), and then
wᵢ ~ Normal(0, vᵢ) with 1/vᵢ = 1/(τλᵢ)² + 1/c². The slab's width c is fixed: rules that are never
broken would only push a learned one towards infinity.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from mlnood.checks import check_choice, check_number
from mlnood.errors import SettingError
from mlnood.logic import Rules

PRIORS = ("horseshoe", "normal", "laplace")

Array = TypeVar("Array", np.ndarray, Tensor)


class Scales(NamedTuple):
    local: np.ndarray  # λ, one for each rule under the horseshoe
    shared: np.ndarray  # τ


def horseshoe_variance(local: Array, shared: Array, slab: float) -> Array:
    return 1 / ((shared * local) ** -2 + slab**-2)


@dataclass(frozen=True)
class Priors:
    """The arrays have one entry for each free weight."""

    name: str  # the prior of the rules that state none
    slab: float  # and its scale
    free: np.ndarray  # the rules' indices
    kind: np.ndarray
    loc: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, rules: Rules, name: str, scale: float) -> "Priors":
        check_choice("prior", name, PRIORS)
        check_number("the prior's scale", scale, at_least=1e-6, at_most=100)
        free = [index for index, rule in enumerate(rules) if rule.weight is None]
        if not free:
            raise SettingError(
                "no weight is free, so there is nothing to infer: "
                "leave '@ weight' off the rules whose weights the data should decide"
            )
        kind, loc, scales = zip(*(rules[i].prior or (name, 0, scale) for i in free), strict=True)
        arrays = np.array(free), np.array(kind), np.array(loc, float), np.array(scales, float)
        return cls(name, float(scale), *arrays)

    @cached_property
    def laplace(self) -> np.ndarray:
        return self.kind == "laplace"

    @cached_property
    def sparse(self) -> np.ndarray:
        return self.kind == "horseshoe"

    def variance(self, scales: Scales | None = None) -> np.ndarray:
        """Each prior's variance. Without scales, the horseshoe stands at its slab."""
        variance = np.where(self.laplace, 2, 1) * self.scale**2
        if scales is not None:
            variance[self.sparse] = horseshoe_variance(*scales, self.slab)
        return variance

    def initial_scales(self) -> Scales | None:
        count = self.sparse.sum()
        return Scales(np.full(count, self.slab), np.array(1.0)) if count else None

    def redraw(self, scales: Scales, weights: np.ndarray, rng: np.random.Generator) -> Scales:
        """One Gibbs sweep over the scales, given the weights. It never reads the likelihood."""
        squares, floor = weights[self.sparse] ** 2, self.slab**-2

        def fit(product: np.ndarray) -> np.ndarray:
            """log p(w | τλ), from log τλ."""
            precision = np.exp(-2 * product) + floor
            return (np.log(precision) - precision * squares) / 2

        local, shared = np.log(scales.local), np.log(scales.shared)
        local = _slice(lambda x: _cauchy(x) + fit(x + shared), local, rng)
        # The weights pin τ when λ is held, and the small λ do when τλ is held. Moving it both ways
        # mixes better than either (Yu and Meng, 2011).
        shared = _slice(lambda x: _cauchy(x) + fit(local + x).sum(), shared, rng)
        product = local + shared
        shared = _slice(lambda x: _cauchy(x) + _cauchy(product - x).sum(), shared, rng)
        return Scales(np.exp(product - shared), np.exp(shared))


def _cauchy(x: np.ndarray) -> np.ndarray:
    """The log density of the logarithm of a half-Cauchy variable, less a constant."""
    return -np.logaddexp(x, -x)


def _slice(
    log_density: Callable[[np.ndarray], np.ndarray], x: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Slice sampling by shrinkage (Neal, 2003), of independent variables side by side."""
    level = log_density(x) - rng.exponential(size=x.shape)
    low = x - 8 * rng.random(x.shape)
    high, new, waiting = low + 8, x, np.ones(x.shape, bool)
    while waiting.any():
        new = np.where(waiting, low + (high - low) * rng.random(x.shape), new)
        waiting = log_density(new) < level
        left = new < x
        low, high = np.where(left, new, low), np.where(left, high, new)
    return new
