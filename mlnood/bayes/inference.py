"""`posterior`: from rules and data to draws of the weights."""

from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from mlnood.bayes import approximate
from mlnood.bayes.chains import DRAWS, sample
from mlnood.bayes.diagnostics import Diagnostics
from mlnood.bayes.geometry import Geometry
from mlnood.bayes.isolation import isolated
from mlnood.bayes.model import RuleModel
from mlnood.bayes.result import Posterior
from mlnood.errors import SettingError, check_choice
from mlnood.logic import Rules
from mlnood.mln.fit import PRIOR_SCALE

METHODS = ("nuts", "svi", "laplace")
MAX_NUMBERS = 1 << 27  # chains × draws × rules: a gibibyte for each array


def posterior(
    rules: Rules,
    data: Any,
    prior: str = "horseshoe",
    seed: int = 0,
    *,
    scale: float = PRIOR_SCALE,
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

    prior: "horseshoe", "normal" or "laplace", for the rules that state none of their own.
    scale: the normal's deviation, the Laplace's b, or the width of the horseshoe's slab.
    method: "nuts", or the approximations "svi" (of `steps` steps) and "laplace".
    draws: of each chain. By default 1,000, and up to 4,000 if the chains need them to mix.
    workers: processes for the chains. By default every core, if the run is long enough to gain.
    threshold: the size from which a weight matters.
    likelihood, missing: as `method` and `missing` in `MLN.fit`.
    """
    check_choice("method", method, METHODS)
    _at_least("chains", chains, 1)
    _at_least("draws", DRAWS if draws is None else draws, 10)
    _at_least("warm-up draws", warmup, 10)
    _at_least("workers", 1 if workers is None else workers, 1)
    _at_least("steps", steps, 1)
    if not isinstance(target_accept, Real) or not 0 < float(target_accept) < 1:
        raise SettingError(f"the target acceptance must be between 0 and 1, not {target_accept!r}")
    if not isinstance(threshold, Real) or not 0 <= float(threshold) < np.inf:
        raise SettingError(f"the threshold must be a number from 0 up, not {threshold!r}")

    with isolated(seed):
        model = RuleModel(rules, data, prior, scale=scale, likelihood=likelihood, missing=missing)
        shape, rng = (chains, draws or DRAWS), np.random.default_rng(seed)
        if shape[0] * shape[1] * len(rules) > MAX_NUMBERS:
            raise SettingError(f"chains × draws × rules may be at most {MAX_NUMBERS:,}")
        geometry, free = Geometry(model), model.priors.free
        diagnostics = Diagnostics(*torch.full((2, len(free)), np.nan, dtype=torch.float64))
        if method == "laplace":
            found, problems = approximate.laplace(geometry, rng, shape)
        elif method == "svi":
            found, problems = approximate.svi(geometry, rng, shape, steps)
        else:
            found = sample(geometry, seed, chains, draws, warmup, target_accept, workers)
            diagnostics = Diagnostics.of(found.weights)
            problems = diagnostics.problems([rules[i].label for i in free], found.diverged)

    def by_rule(values: Any) -> torch.Tensor:
        full = np.full((*values.shape[:-1], len(rules)), np.nan)
        full[..., free] = np.asarray(values)
        return torch.from_numpy(full)

    return Posterior(
        rules=rules,
        samples=torch.from_numpy(model.complete(found.weights)),
        prior_scales=by_rule(np.sqrt(found.variance)),
        information=by_rule(np.diag(geometry.curvature).clip(min=0)),
        diverged=torch.from_numpy(found.diverged),
        r_hat=by_rule(diagnostics.r_hat),
        ess=by_rule(diagnostics.ess),
        prior=prior,
        method=method,
        exact=model.likelihood.exact,
        rows=model.likelihood.counts.rows,
        excluded=model.likelihood.counts.excluded,
        threshold=float(threshold),
        problems=problems,
    )


def _at_least(what: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise SettingError(f"{what} must be a whole number, at least {least}, not {value!r}")
