"""`posterior` and `model_posterior`: from rules and data to draws of the weights."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np

from mlnood.bayes.approximate import laplace, svi
from mlnood.bayes.chains import sample
from mlnood.bayes.collecting import as_posterior
from mlnood.bayes.geometry import Geometry
from mlnood.bayes.isolation import isolated
from mlnood.bayes.model import RuleModel
from mlnood.bayes.own import sample_model
from mlnood.bayes.priors import OwnPrior, takes_arguments
from mlnood.bayes.result import Posterior
from mlnood.bayes.scales import ConditionalPrior
from mlnood.bayes.sensitivity import rival_prior
from mlnood.bayes.settings import DRAWS, Settings
from mlnood.data import Table
from mlnood.devices import cpu_by_default
from mlnood.errors import SettingError
from mlnood.logic import Rules
from mlnood.mln.fit import PRIOR_SCALE


@runtime_checkable
class Discovered(Protocol):
    """What is needed of a search's result."""

    @property
    def rules(self) -> Rules: ...

    @property
    def held_out(self) -> Table | None: ...


@cpu_by_default
def posterior(
    rules: Rules | Discovered,
    data: Any = None,
    prior: str | OwnPrior = "horseshoe",
    seed: int = 0,
    *,
    scale: float = PRIOR_SCALE,
    group: str | None = None,
    objective: str = "likelihood",
    method: str = "nuts",
    chains: int = 4,
    draws: int | None = None,
    warmup: int = 150,
    target_accept: float = 0.8,
    workers: int | None = None,
    steps: int = 500,
    threshold: float = 0.1,
    likelihood: str = "auto",
    missing: str = "error",
) -> Posterior:
    """The posterior of the free weights, given in-distribution rows or their `MLN.count`.

    rules: or what `discover` returned, whose weights are all inferred afresh from the rows that
        the search held out.
    prior: "horseshoe", "normal" or "laplace", for the rules that state none of their own. Or a
        Pyro distribution, or a Pyro function that takes those rules and returns their weights.
    scale: the normal's deviation, the Laplace's b, or the width of the horseshoe's slab.
    group: the column whose values are groups, each with weights of its own. The members of a
        dictionary of data sets are groups too.
    method: "nuts", or the approximations "svi" (of `steps` steps) and "laplace".
    draws: how many each chain takes. By default 1,000, and up to 4,000 if they are slow to mix.
    workers: processes for the chains. By default every core, if the run is long enough to gain.
    threshold: the size from which a weight, or a difference between two, matters.
    objective, likelihood, missing: as `objective`, `method` and `missing` in `MLN.fit`.
    """
    settings = Settings(
        seed, method, chains, draws, warmup, target_accept, workers, steps, threshold
    )
    if isinstance(rules, Discovered):
        rules, data = _reopened(rules, data)
    if data is None:
        raise SettingError("a posterior needs data: in-distribution rows, or their counts")
    with isolated(seed):
        model = RuleModel(
            rules,
            data,
            prior,
            scale=scale,
            group=group,
            objective=objective,
            likelihood=likelihood,
            missing=missing,
        )
        settings.check_size(len(rules) * (1 + len(model.observed.groups)))
        if model.prior.is_built_in:
            return _built_in(model, settings)
        (found,) = _own(model, settings, "own").values()
        return found


@cpu_by_default
def model_posterior(
    model: Callable[[], Any],
    seed: int = 0,
    *,
    method: str = "nuts",
    chains: int = 4,
    draws: int | None = None,
    warmup: int = 150,
    target_accept: float = 0.8,
    steps: int = 500,
    threshold: float = 0.1,
) -> dict[str, Posterior]:
    """Run your own Pyro model, and get a posterior for each `RuleModel` that it calls.

    Each is under the RuleModel's name, or under "weights" if it has none, and its `sites` hold the
    draws of the whole model. The settings are those of `posterior`.
    """
    if not takes_arguments(model, 0):
        raise SettingError("the model must be a Pyro function that takes no arguments")
    settings = Settings(seed, method, chains, draws, warmup, target_accept, 1, steps, threshold)
    with isolated(seed):
        return _own(model, settings, "your model's")


def _reopened(found: Discovered, data: Any) -> tuple[Rules, Any]:
    """A search's rules with no weight fixed, and rows that had no part in choosing them.

    The weights were fitted together, so any that stayed fixed would hold the others in place.
    """
    if data is None and found.held_out is None:
        raise SettingError(
            "this search held no rows out, and on those that chose them all rules look supported: "
            "pass fresh in-distribution rows too"
        )
    rules = found.rules.with_weights([rule.weight if rule.hard else None for rule in found.rules])
    return rules, found.held_out if data is None else data


def _built_in(model: RuleModel, settings: Settings) -> Posterior:
    geometry = Geometry(model.observed, ConditionalPrior.read(model.prior))
    if settings.method == "nuts":
        return as_posterior(model, geometry, sample(geometry, settings), settings, [])
    rng = np.random.default_rng(settings.seed)
    if settings.method == "svi":
        approximation = svi(model, geometry, rng, settings.steps)
    else:
        approximation = laplace(geometry, rng)
    drawn = approximation.sample(settings.chains, settings.draws or DRAWS)
    return as_posterior(model, geometry, drawn, settings, approximation.problems())


def _own(model: Callable[[], Any], settings: Settings, prior: str) -> dict[str, Posterior]:
    models, sites, problems = sample_model(model, settings)
    posteriors = {}
    for name, (each, drawn) in models.items():
        geometry = Geometry(each.observed, rival_prior(each.observed, "normal"))
        posteriors[name] = as_posterior(each, geometry, drawn, settings, problems, prior, sites)
    return posteriors
