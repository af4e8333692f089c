"""`posterior`: from rules and data to draws of the weights."""

from typing import Any

import numpy as np
import torch

from mlnood.bayes.approximate import laplace, svi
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
_MAX_NUMBERS = 1 << 27  # chains × draws × rules: a gibibyte for each array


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
    draws: how many each chain takes. By default 1,000, and up to 4,000 if they are slow to mix.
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
        if chains * (draws or DRAWS) * len(rules) > _MAX_NUMBERS:
            raise SettingError(f"chains × draws × rules may be at most {_MAX_NUMBERS:,}")
        geometry = Geometry(model)
        if method == "nuts":
            drawn = sample(
                geometry,
                seed,
                chains=chains,
                draws=draws,
                warmup=warmup,
                target_accept=target_accept,
                workers=workers,
            )
            diagnostics = Diagnostics.of(drawn.weights)
            labels = [rules[index].label for index in model.priors.free]
            problems = diagnostics.problems(labels, drawn.diverged)
        else:
            rng = np.random.default_rng(seed)
            approximation = svi(geometry, rng, steps) if method == "svi" else laplace(geometry, rng)
            drawn = approximation.sample(chains, draws or DRAWS)
            diagnostics = Diagnostics.not_applicable(len(geometry.mode))
            problems = approximation.problems()

    return Posterior(
        rules=rules,
        samples=torch.from_numpy(model.all_weights(drawn.weights)),
        prior_scales=_for_all_rules(model, np.sqrt(drawn.prior_variance)),
        information=_for_all_rules(model, np.diag(geometry.curvature).clip(min=0)),
        diverged=torch.from_numpy(drawn.diverged),
        r_hat=_for_all_rules(model, diagnostics.r_hat.numpy()),
        ess=_for_all_rules(model, diagnostics.ess.numpy()),
        prior=prior,
        method=method,
        exact=model.likelihood.exact,
        rows=model.likelihood.counts.rows,
        excluded=model.likelihood.counts.excluded,
        threshold=float(threshold),
        problems=problems,
    )


def _for_all_rules(model: RuleModel, of_free_rules: np.ndarray) -> torch.Tensor:
    """Widen the last axis from the free rules to all of them, with NaN for the others."""
    widened = np.full((*of_free_rules.shape[:-1], len(model.rules)), np.nan)
    widened[..., model.priors.free] = of_free_rules
    return torch.from_numpy(widened)
