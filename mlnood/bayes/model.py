"""The Pyro model of rule weights."""

from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.contrib.autoname import scope
from torch import Tensor

from mlnood.bayes.observed import Observed
from mlnood.bayes.priors import OwnPrior, WeightPrior
from mlnood.errors import SettingError
from mlnood.logic import Rules
from mlnood.mln.arrays import constant
from mlnood.mln.fit import PRIOR_SCALE


class RuleModel:
    """A Pyro model: a call samples the free weights, observes the data and returns all weights.

    The data, or its `MLN.count`, is read once, when the model is made. The latent sites are
    `normal_weights`, `laplace_weights`, and `horseshoe_weights` with its `local_scale` and
    `global_scale`; each is present if some rule has that prior. Groups add `departures`, with
    `departure_local_scale` and `departure_global_scale`. The site `weights` is deterministic, and
    `data` is the likelihood. With a `name`, each site's name starts with that and a slash.
    """

    def __init__(
        self,
        rules: Rules,
        data: Any,
        prior: str | OwnPrior = "horseshoe",
        *,
        scale: float = PRIOR_SCALE,
        group: str | None = None,
        objective: str = "likelihood",
        likelihood: str = "auto",
        missing: str = "error",
        name: str | None = None,
    ) -> None:
        self.rules, self.group, self.objective, self.name = rules, group, objective, name
        self.observed = Observed.read(rules, data, group, objective, likelihood, missing)
        self.prior = WeightPrior(self.observed.rules, prior, scale, len(self.observed.groups))

    def __call__(self, weights: Tensor | None = None) -> Tensor:
        """`weights` takes the place of the prior: one for each free rule and then, for labels,
        each output's inverse temperature.
        """
        if self.name is None:
            return self._run(weights)
        with scope(prefix=self.name):
            return self._run(weights)

    def log_likelihood(self, coefficients: Tensor) -> Tensor:
        """Of the free weights, followed by any departures. Autograd can differentiate it twice."""
        observed = self.observed
        table = coefficients.reshape(-1, len(observed.free))
        by_group = table[0] + table[1:] if observed.groups else table
        pairs = zip(observed.likelihoods, by_group, strict=True)
        return torch.stack([likelihood(self._all_weights(own)) for likelihood, own in pairs]).sum()

    def _run(self, weights: Tensor | None) -> Tensor:
        coefficients = self.prior() if weights is None else self._checked(weights)
        pyro.factor("data", self.log_likelihood(coefficients))
        free_weights = coefficients[: len(self.observed.free)]
        all_weights = self._all_weights(free_weights)[: len(self.rules)]
        # This is `pyro.deterministic`, with notes by which `model_posterior` finds the site.
        point = dist.Delta(all_weights, event_dim=1).mask(False)
        notes = {"_deterministic": True, "model": self, "coefficients": coefficients}
        return pyro.sample("weights", point, obs=all_weights, infer=notes)  # type: ignore[arg-type]

    def _checked(self, weights: Tensor) -> Tensor:
        if self.observed.groups:
            raise SettingError("a model with groups draws its own weights; give it a prior instead")
        free = len(self.observed.free)
        if not isinstance(weights, Tensor) or weights.numel() != free:
            raise SettingError(f"the model takes a tensor of {free} free weights")
        return weights.reshape(-1).double()

    def _all_weights(self, free_weights: Tensor) -> Tensor:
        observed = self.observed
        return constant(observed.fixed_weights).index_copy(0, constant(observed.free), free_weights)
