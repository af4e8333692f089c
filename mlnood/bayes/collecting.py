"""From draws of the coefficients to the `Posterior` that a user gets."""

from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.bayes.chains import FreeDraws
from mlnood.bayes.diagnostics import Diagnostics
from mlnood.bayes.draws import Groups
from mlnood.bayes.geometry import Geometry
from mlnood.bayes.model import RuleModel
from mlnood.bayes.result import Posterior
from mlnood.bayes.sensitivity import turns_on_prior
from mlnood.bayes.settings import Settings
from mlnood.bayes.support import surely_matter
from mlnood.mln import Likelihood


def as_posterior(
    model: RuleModel,
    geometry: Geometry,
    drawn: FreeDraws,
    settings: Settings,
    problems: list[str],
    own_prior: str | None = None,
    sites: dict[str, Tensor] | None = None,
) -> Posterior:
    """`own_prior` names the prior of a user's model, where the geometry only has a stand-in."""
    observed = model.observed
    size, written = len(observed.free), observed.written
    reported = observed.reported(drawn.coefficients)
    diagnostics = Diagnostics.not_applicable(reported.shape[2])
    if settings.method == "nuts":
        diagnostics = Diagnostics.of(reported)
        problems = diagnostics.problems(_labels(model), drawn.diverged) or problems

    joint = [each.numpy() for each in sites.values()] if sites else [drawn.coefficients]
    run = sha256(b"".join(each[:, -1].tobytes() for each in joint)).hexdigest()[:16]

    def for_all_rules(of_free_rules: Any) -> Tensor:
        """Widen the last axis from the free rules to all of them, with NaN for the others."""
        widened = np.full((*of_free_rules.shape[:-1], len(observed.rules)), np.nan)
        widened[..., observed.free] = np.asarray(of_free_rules)
        return torch.from_numpy(widened[..., :written])

    def part(
        own: slice, variance: np.ndarray, information: np.ndarray, likelihoods: list[Likelihood]
    ) -> Posterior:
        """The population's posterior, or a group's."""
        weights = torch.from_numpy(observed.all_weights(reported[..., own].copy()))
        outputs = enumerate(observed.rules[written:], written)
        broken = np.sum([each.counts.false for each in likelihoods], 0)
        return Posterior(
            rules=model.rules,
            samples=weights[..., :written],
            prior_scales=for_all_rules(np.sqrt(variance)),
            information=for_all_rules(information),
            diverged=torch.from_numpy(drawn.diverged),
            r_hat=for_all_rules(diagnostics.r_hat[own]),
            ess=for_all_rules(diagnostics.ess[own]),
            prior=own_prior or model.prior.name,
            method=settings.method,
            exact=all(each.exact for each in observed.likelihoods),
            rows=sum(each.counts.rows for each in likelihoods),
            excluded=sum(each.counts.excluded for each in likelihoods),
            threshold=float(settings.threshold),
            problems=problems,
            broken=torch.from_numpy(broken[:written]),
            energy=torch.from_numpy(drawn.energy) if settings.method == "nuts" else None,
            run=run,
            objective=model.objective,
            inverse_temperatures={output.label: weights[..., at] for at, output in outputs},
        )

    variance = drawn.prior_variance[..., :size]
    groups = Groups()
    for index, name in enumerate(observed.groups):
        own = slice((index + 1) * size, (index + 2) * size)
        own_variance = variance + drawn.prior_variance[..., own]
        information = geometry.curvatures[index].diagonal().clip(min=0)
        groups[name] = part(own, own_variance, information, [observed.likelihoods[index]])

    supported = surely_matter(reported[..., :size], settings.threshold)
    turns = turns_on_prior(geometry, supported, settings, is_own=own_prior is not None)
    population = part(slice(0, size), variance, geometry.information, observed.likelihoods)
    return replace(
        population,
        group=model.group,
        groups=groups,
        turns_on_prior=for_all_rules(turns) == 1,
        sites=sites or {},
    )


def _labels(model: RuleModel) -> list[str]:
    """How messages name each weight: the population's, and then each group's."""
    labels = [f"'{rule.label}'" for rule in model.prior.rules]
    return labels + [f"{label} in '{name}'" for name in model.observed.groups for label in labels]
