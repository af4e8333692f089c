"""Which verdicts turn on the prior: short runs under the sparse one and under the wide one."""

import copy
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from mlnood.bayes.approximate import laplace
from mlnood.bayes.chains import Chain
from mlnood.bayes.geometry import Geometry
from mlnood.bayes.observed import Observed
from mlnood.bayes.priors import WeightPrior
from mlnood.bayes.scales import ConditionalPrior
from mlnood.bayes.settings import Settings
from mlnood.bayes.support import surely_matter
from mlnood.mln.fit import PRIOR_SCALE

_RIVALS = ("horseshoe", "normal")
_DRAWS, _WARMUP = 400, 50
# So short a run is rough, and only a verdict that clearly changes counts.
_CLEARLY_UNSURE, _CLEARLY_SURE = 0.9, 0.98


def rival_prior(observed: Observed, kind: str) -> ConditionalPrior:
    """A default prior on every free rule, whatever prior the rule states."""
    rules = [replace(rule, prior=None) for rule in observed.rules[: observed.written]]
    rules += observed.rules[observed.written :]
    return ConditionalPrior.read(WeightPrior(rules, kind, PRIOR_SCALE, len(observed.groups)))


def turns_on_prior(
    geometry: Geometry, supported: np.ndarray, settings: Settings, is_own: bool
) -> np.ndarray:
    """For each free rule, whether a rival prior gives the other verdict.

    `is_own` says that the verdicts came from a user's model, and not from the geometry's prior.
    """
    rng = np.random.default_rng([settings.seed, 1])
    turns = np.zeros(len(supported), bool)
    for kind in _RIVALS:
        rival = rival_prior(geometry.observed, kind)
        if is_own or not _is_same(rival, geometry.prior):
            weights = _short_run(_under(geometry, rival), settings, rng)[..., : len(supported)]
            may_matter = surely_matter(weights, settings.threshold, _CLEARLY_UNSURE)
            matters = surely_matter(weights, settings.threshold, _CLEARLY_SURE)
            turns |= np.where(supported, ~may_matter, matters)
    return turns


def _is_same(one: ConditionalPrior, other: ConditionalPrior) -> bool:
    has_same_laws = one.sites.keys() == other.sites.keys()
    return has_same_laws and (one.loc == other.loc).all() and (one.scale == other.scale).all()


def _under(geometry: Geometry, prior: ConditionalPrior) -> Geometry:
    """The Hessian can be costly, and serves again unless a narrow prior has moved the mode."""
    if geometry.prior.variance().min() < 1:
        return Geometry(geometry.observed, prior)
    same_shape = copy.copy(geometry)
    same_shape.prior = prior
    return same_shape


def _short_run(geometry: Geometry, settings: Settings, rng: np.random.Generator) -> np.ndarray:
    draws = min(_DRAWS, settings.chains * (settings.draws or _DRAWS))
    with threadpool_limits(1):
        if settings.method == "laplace":
            return laplace(geometry, rng).sample(1, draws).coefficients
        chain = Chain(geometry, rng, min(_WARMUP, settings.warmup), settings.target_accept)
        return chain.run(draws)[1].coefficients
