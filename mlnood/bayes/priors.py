"""The priors, as Pyro programs. They are stated here alone: every method reads them from a trace.

The regularised horseshoe (Piironen and Vehtari, 2017) draws half-Cauchy scales λᵢ and τ, and then
wᵢ ~ Normal(0, vᵢ) with 1/vᵢ = 1/(τλᵢ)² + 1/c². The slab's width c is fixed: rules that are never
broken would only push a learned one towards infinity.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any, TypeVar

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from mlnood.checks import check_choice, check_number
from mlnood.errors import SettingError
from mlnood.logic import Rule

PRIORS = ("horseshoe", "normal", "laplace")

# Most rules are expected to weigh the same in most groups, and few to differ by more than a few
# nats. These are the width of the departures' global scale, and that of their slab.
_DEPARTURE_SCALE, _DEPARTURE_SLAB = 0.1, 2.0

Array = TypeVar("Array", np.ndarray, Tensor)
# A user's own prior: the law of each weight, or a Pyro function from the rules to their weights.
OwnPrior = torch.distributions.Distribution | Callable[[Sequence[Rule]], Tensor]


def horseshoe_variance(local: Array, shared: Array, slab: float) -> Array:
    return 1 / (1 / (shared * local) ** 2 + 1 / slab**2)


class WeightPrior:
    """A Pyro model of the *coefficients*: the free weights, then each group's departures from them.

    A call returns them as one vector. A site of coefficients lists their `places` in that vector
    among its `infer` notes, and under the horseshoe also names the sites of its `scales`.
    """

    def __init__(
        self, rules: Sequence[Rule], default: str | OwnPrior, scale: float, groups: int = 0
    ) -> None:
        """`default` and `scale` give the prior of the free rules that state none of their own."""
        _check_prior(default)
        check_number("the prior's scale", scale, at_least=1e-6, at_most=100)
        self.rules = [rule for rule in rules if rule.weight is None]
        self.name = default if isinstance(default, str) else "own"
        self.groups = groups
        self._default, self._scale = default, float(scale)
        self._places_by_kind: dict[str, list[int]] = defaultdict(list)
        for place, rule in enumerate(self.rules):
            self._places_by_kind[rule.prior.kind if rule.prior else self.name].append(place)

    @property
    def is_built_in(self) -> bool:
        return "own" not in self._places_by_kind

    def __call__(self) -> Tensor:
        weights = torch.zeros(len(self.rules), dtype=torch.float64)
        for kind, places in self._places_by_kind.items():
            weights = weights.index_copy(0, torch.tensor(places), self._sample(kind, places))
        if not self.groups:
            return weights
        places = list(range(len(weights), (1 + self.groups) * len(weights)))
        scales = "departure_local_scale", "departure_global_scale"
        departures = _horseshoe("departures", scales, places, _DEPARTURE_SCALE, _DEPARTURE_SLAB)
        return torch.cat([weights, departures])

    def _sample(self, kind: str, places: list[int]) -> Tensor:
        """The free weights that have one kind of prior."""
        site, rules = f"{kind}_weights", [self.rules[place] for place in places]
        if kind == "horseshoe":
            return _horseshoe(site, ("local_scale", "global_scale"), places, 1.0, self._scale)
        if kind == "own":
            return _sample_own(site, self._default, rules)
        settings = [rule.prior[1:] if rule.prior else (0, self._scale) for rule in rules]
        loc, scale = torch.tensor(settings, dtype=torch.float64).T
        family = dist.Laplace if kind == "laplace" else dist.Normal
        notes: Any = {"places": places}
        drawn = pyro.sample(site, family(loc, scale).to_event(1), infer=notes)
        return drawn.reshape(-1)


def _check_prior(prior: Any) -> None:
    if isinstance(prior, dist.Distribution):
        return
    if isinstance(prior, torch.distributions.Distribution):
        raise SettingError("take the prior from pyro.distributions, not from torch.distributions")
    if not callable(prior):
        check_choice("prior", prior, PRIORS)
    elif isinstance(prior, type) or not takes_arguments(prior, 1):
        raise SettingError(
            "your own prior is a distribution, such as Normal(0.0, 1.0), or a function whose one "
            "argument is the list of free rules"
        )


def takes_arguments(function: Any, count: int) -> bool:
    try:
        signature(function).bind(*[None] * count)
    except TypeError:
        return False
    return True


def _horseshoe(
    site: str, scales: tuple[str, str], places: list[int], global_width: float, slab: float
) -> Tensor:
    ones = torch.ones(len(places), dtype=torch.float64)
    local = pyro.sample(scales[0], dist.HalfCauchy(ones).to_event(1))
    shared = pyro.sample(scales[1], dist.HalfCauchy(global_width * ones[0]))
    law = dist.Normal(0 * ones, horseshoe_variance(local, shared, slab).sqrt()).to_event(1)
    notes: Any = {"places": places, "scales": scales, "slab": slab}
    return pyro.sample(site, law, infer=notes).reshape(-1)


def _sample_own(site: str, prior: Any, rules: list[Rule]) -> Tensor:
    count = len(rules)
    if isinstance(prior, dist.Distribution):
        law: Any = prior
        if not law.event_shape and law.batch_shape in ((), (1,), (count,)):
            law = law.expand([count]).to_event(1)
        weights = pyro.sample(site, law)
    else:
        weights = prior(rules)
    if not isinstance(weights, Tensor) or weights.numel() != count:
        found = f"shape {tuple(weights.shape)}" if isinstance(weights, Tensor) else repr(weights)
        raise SettingError(
            f"the prior must give a tensor of {count} weights, one for each free rule that has no "
            f"prior of its own, but it gave {found}"
        )
    return weights.reshape(-1).double()
