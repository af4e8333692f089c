"""`posterior`: from rules and data to draws of the weights."""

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
from mlnood.checks import check_choice, check_count, check_number, check_rate
from mlnood.errors import SettingError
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
    check_count("chains", chains)
    if draws is not None:
        check_count("draws", draws, at_least=10)
    check_count("warm-up draws", warmup, at_least=10)
    if workers is not None:
        check_count("workers", workers)
    check_count("steps", steps)
    check_rate("the target acceptance", target_accept)
    check_number("the threshold", threshold, at_least=0)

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
