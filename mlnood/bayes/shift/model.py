"""The Pyro model of scores that are linear in the features, but for a few shifted rows."""

import pyro
import pyro.distributions as dist
from torch import Tensor

from mlnood.bayes.shift.priors import PRIORS, ShiftPrior
from mlnood.checks import check_choice

COEFFICIENT_SCALE = 10.0  # of the normal prior on each, for standardised scores and features


def shift_model(
    features: Tensor,
    scores: Tensor | None = None,
    prior: str = "laplace",
    noise: float | None = None,
    scale: float | None = None,
    marginalise: bool = True,
) -> Tensor:
    """The Pyro model, for standardised features and scores. Returns the line Zβ + b.

    Its sites are:

    coefficients: β, and then b.
    noise: the deviation of ε, unless `noise` is given.
    ratio: the scale of the shifts over the noise, unless `scale` is given.
    share: the share of rows that are shifted; under the spike and slab only.
    scores: the observations.

    With `marginalise=False` each row also has a "shift", and a "local" scale if the prior has one.
    """
    check_choice("prior", prior, PRIORS)
    wide = dist.Normal(features.new_zeros(()), COEFFICIENT_SCALE)
    coefficients = pyro.sample("coefficients", wide.expand([features.shape[1] + 1]).to_event(1))
    line = line_of(features, coefficients)

    shift_prior = ShiftPrior(prior, noise, scale)
    hyperpriors = shift_prior.hyperpriors(like=features)
    hyperparameters = {name: pyro.sample(name, each) for name, each in hyperpriors.items()}
    mixture = shift_prior.mixture(hyperparameters, like=features)

    with pyro.plate("rows", len(features), device=str(features.device)):
        if marginalise:
            pyro.sample("scores", mixture.around(line), obs=scores)
        else:
            shift = _sample_shift(prior, mixture.scale, hyperparameters)
            pyro.sample("scores", dist.Normal(line + shift, mixture.noise), obs=scores)
    return line


def line_of(features: Tensor, coefficients: Tensor) -> Tensor:
    """Zβ + b, where b is the last coefficient."""
    return features @ coefficients[:-1] + coefficients[-1]


def _sample_shift(prior: str, scale: Tensor, hyperparameters: dict[str, Tensor]) -> Tensor:
    zero = scale.new_zeros(())
    if prior == "laplace":
        return pyro.sample("shift", dist.Laplace(zero, scale))
    if prior == "spike_slab":
        local = pyro.sample("local", dist.Bernoulli(hyperparameters["share"]))
    else:
        local = pyro.sample("local", dist.HalfCauchy(scale.new_ones(())))
    standard = pyro.sample("raw", dist.Normal(zero, 1))
    return pyro.deterministic("shift", scale * (local * standard), event_dim=0)
