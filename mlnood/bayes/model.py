"""The Pyro model of rule weights."""

from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from mlnood.bayes.priors import Priors, horseshoe_variance
from mlnood.data import as_table
from mlnood.logic import Rules
from mlnood.mln import CompiledRules, Counts
from mlnood.mln.arrays import constant
from mlnood.mln.fit import PRIOR_SCALE
from mlnood.mln.model import accepts_gaps


class RuleModel:
    """A Pyro model: a call samples the free weights, observes the data and returns all weights.

    The data, or its `MLN.count`, is read once, here. Latent sites, where some rule needs them:
    `normal_weights`, `laplace_weights`, and `horseshoe_weights` with its `local_scale` and
    `global_scale`. `weights` is deterministic, and `data` is the likelihood.
    """

    def __init__(
        self,
        rules: Rules,
        data: Any,
        prior: str = "horseshoe",
        *,
        scale: float = PRIOR_SCALE,
        likelihood: str = "auto",
        missing: str = "error",
    ) -> None:
        compiled, counts = CompiledRules(rules), data
        self.rules, self.priors = rules, Priors.of(rules, prior, scale)
        if not isinstance(counts, Counts):
            counts = compiled.count_table(as_table(data), likelihood, accepts_gaps(missing))
        self.likelihood = compiled.likelihood(counts, likelihood)
        self._fixed = np.array([rule.weight or 0.0 for rule in rules], np.float64)

    def __call__(self) -> Tensor:
        priors, weights = self.priors, constant(self._fixed)
        for kind in dict.fromkeys(priors.kind.tolist()):
            chosen = priors.kind == kind
            loc, scale = constant(priors.loc[chosen]), constant(priors.scale[chosen])
            if kind == "horseshoe":
                one = torch.ones_like(scale)
                local = pyro.sample("local_scale", dist.HalfCauchy(one).to_event(1))
                shared = pyro.sample("global_scale", dist.HalfCauchy(one[0]))
                scale = horseshoe_variance(local, shared, priors.slab).sqrt()
            law = dist.Laplace if kind == "laplace" else dist.Normal
            values = pyro.sample(f"{kind}_weights", law(loc, scale).to_event(1))
            weights = weights.index_copy(0, constant(priors.free[chosen]), values.reshape(-1))
        pyro.factor("data", self.likelihood(weights))
        return pyro.deterministic("weights", weights)

    def complete(self, free: np.ndarray) -> np.ndarray:
        """All the weights, (..., rules), from the free ones."""
        weights = np.empty((*free.shape[:-1], len(self._fixed)))
        weights[...] = self._fixed
        weights[..., self.priors.free] = free
        return weights
