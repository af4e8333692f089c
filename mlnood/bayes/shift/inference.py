"""`shift_posterior`: standardise a batch, fit the shift model, and return to the scores' units."""

import math
from typing import Any

import torch
from torch import Tensor

from mlnood.bayes.isolation import isolated
from mlnood.bayes.shift.fit import LaplaceFit, least_squares
from mlnood.bayes.shift.priors import PRIORS, ShiftPrior
from mlnood.bayes.shift.result import ShiftPosterior
from mlnood.checks import check_choice, check_number
from mlnood.devices import cpu_by_default
from mlnood.linalg import lengths, product
from mlnood.testtime.batch import checked
from mlnood.testtime.gram import Gram
from mlnood.testtime.linear import robust_deviation


@cpu_by_default
def shift_posterior(
    features: Any,
    scores: Any,
    prior: str = "laplace",
    seed: int = 0,
    *,
    noise: float | None = None,
    scale: float | None = None,
    unit_length: bool | None = None,
) -> ShiftPosterior:
    """Refine scores under `shift_model`, inferring the noise and the shifts' scale unless given.

    As in RTL++, shifts are found on features of unit length, and the final regression is on the
    original ones. By default the scaling is left out if it would double the typical residual.
    """
    check_choice("prior", prior, PRIORS)
    if noise is not None:
        check_number("noise", noise, above=0)
    if scale is not None:
        check_number("scale", scale, above=0)
    features, scores = checked(features, scores)
    if not len(scores) or scores.min() == scores.max():
        return _unshifted(scores, prior)
    with isolated(seed):
        return _infer(features, scores, ShiftPrior(prior, noise, scale), unit_length)


def _unshifted(scores: Tensor, prior: str) -> ShiftPosterior:
    """The result for scores that are all the same, and so lie on a line already."""
    zeros = torch.zeros_like(scores)
    return ShiftPosterior(
        scores=scores.clone(),
        deviation=zeros,
        shift=zeros,
        shift_probability=zeros,
        mode=zeros if prior == "laplace" else None,
        prior=prior,
        noise=0.0,
        scale=0.0,
        unit_length=False,
        converged=True,
    )


def _infer(
    features: Tensor, scores: Tensor, prior: ShiftPrior, unit_length: bool | None
) -> ShiftPosterior:
    unit = scores.std().item()
    standardised = (scores - scores.mean()) / unit
    original = _whitened(features, scores)
    design = original
    if unit_length is not False:
        scaled = _whitened(features / lengths(features.double())[:, None], scores)
        unit_length = bool(unit_length) or _fits_nearly_as_well(scaled, original, standardised)
        design = scaled if unit_length else original

    fit = LaplaceFit(design, standardised, prior.in_units_of(unit))
    shift, probability = fit.shifts()
    converged = fit.converged
    if prior.kind != "spike_slab":
        # A continuous prior gives γ = 0 no mass, so a spike and slab is fitted to its residuals.
        no_features = design[:, :0]
        spike_fit = LaplaceFit(no_features, fit.residuals(), ShiftPrior("spike_slab"))
        _, probability = spike_fit.shifts()
        converged &= spike_fit.converged
    mode = None
    if prior.kind == "laplace":
        lasso_shift, lasso_converged = fit.lasso_shifts()
        mode = unit * lasso_shift
        converged &= lasso_converged

    leverage = 1 + torch.linalg.vector_norm(original, dim=1).square()
    return ShiftPosterior(
        scores=scores.mean() + unit * least_squares(original, standardised - shift),
        deviation=unit * (leverage / fit.precision).sqrt(),
        shift=unit * shift,
        shift_probability=probability,
        mode=mode,
        prior=prior.kind,
        noise=unit * fit.mixture.noise.item(),
        scale=unit * fit.mixture.scale.item(),
        unit_length=unit_length,
        converged=converged,
    )


def _whitened(features: Tensor, scores: Tensor) -> Tensor:
    """Uncorrelated standardised columns, on which the posterior of the coefficients is round."""
    gram = Gram.of(features, scores)
    return product(features - gram.feature_mean, gram.whitener() * math.sqrt(len(scores)))


def _fits_nearly_as_well(scaled: Tensor, original: Tensor, scores: Tensor) -> bool:
    """Whether scaling the features less than doubles the typical residual."""
    before = robust_deviation(scores - least_squares(original, scores))
    after = robust_deviation(scores - least_squares(scaled, scores))
    return after < 2 * before
