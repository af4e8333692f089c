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
from mlnood.mln.likelihood import Likelihood
from mlnood.mln.model import accepts_gaps


class RuleModel:
    """A Pyro model: a call samples the free weights, observes the data and returns all weights.

    The data, or its `MLN.count`, is read once, when the model is made. The latent sites are
    `normal_weights`, `laplace_weights`, and `horseshoe_weights` with its `local_scale` and
    `global_scale`; each is present if some rule has that prior. The site `weights` is
    deterministic, and `data` is the likelihood.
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
        compiled = CompiledRules(rules)
        self.rules = rules
        self.priors = Priors.of(rules, prior, scale)
        self.likelihood = likelihood_of(compiled, data, likelihood, missing)
        self._fixed_weights = np.array([rule.weight or 0.0 for rule in rules], np.float64)

    def __call__(self) -> Tensor:
        weights = constant(self._fixed_weights)
        for kind, has_kind in self.priors.by_kind.items():
            drawn = self._sample_weights(kind, has_kind)
            rule_indices = constant(self.priors.free[has_kind])
            weights = weights.index_copy(0, rule_indices, drawn.reshape(-1))
        pyro.factor("data", self.likelihood(weights))
        return pyro.deterministic("weights", weights)

    def _sample_weights(self, kind: str, has_kind: np.ndarray) -> Tensor:
        """The free weights that have one kind of prior."""
        loc = constant(self.priors.loc[has_kind])
        scale = constant(self.priors.scale[has_kind])
        if kind == "horseshoe":
            ones = torch.ones_like(scale)
            local = pyro.sample("local_scale", dist.HalfCauchy(ones).to_event(1))
            shared = pyro.sample("global_scale", dist.HalfCauchy(ones[0]))
            scale = horseshoe_variance(local, shared, self.priors.slab).sqrt()
        family = dist.Laplace if kind == "laplace" else dist.Normal
        return pyro.sample(f"{kind}_weights", family(loc, scale).to_event(1))

    def all_weights(self, free_weights: np.ndarray) -> np.ndarray:
        """Every rule's weight, (..., rules), given the free ones."""
        weights = np.empty((*free_weights.shape[:-1], len(self._fixed_weights)))
        weights[...] = self._fixed_weights
        weights[..., self.priors.free] = free_weights
        return weights


def likelihood_of(compiled: CompiledRules, data: Any, method: str, missing: str) -> Likelihood:
    """The log-likelihood of the weights, given rows or their counts."""
    if isinstance(data, Counts):
        return compiled.likelihood(data, method)
    counts = compiled.count_table(as_table(data), method, accepts_gaps(missing))
    return compiled.likelihood(counts, method)
