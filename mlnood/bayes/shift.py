"""RTL++ as a Bayesian model: s = Zβ + b + γ + ε, with a sparse prior on the shifts γ.

Each prior is a mixture of zero-mean normals, so γ sums out row by row. What is left has a few
more unknowns than Z has columns, and Laplace's approximation to it costs time linear in the rows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from scipy.optimize import minimize
from torch import Tensor
from torch.distributions import biject_to

from mlnood.bayes.isolation import isolated
from mlnood.checks import check_choice, check_number, check_rate
from mlnood.display import Records, Tabular
from mlnood.linalg import lengths, product
from mlnood.testtime.batch import checked
from mlnood.testtime.gram import Gram
from mlnood.testtime.linear import robust_deviation

PRIORS = ("laplace", "horseshoe", "spike_slab")
SPREAD = 10.0  # of the prior on each coefficient, for standardised scores and features
DRAWS = 32


def shift_model(
    features: Tensor,
    scores: Tensor | None = None,
    prior: str = "laplace",
    noise: float | None = None,
    scale: float | None = None,
    marginalise: bool = True,
) -> Tensor:
    """The Pyro model, for standardised features and scores. Returns the fit Zβ + b.

    Its sites are "coefficients" (b last), "noise" and "ratio" (the shifts' scale over the noise)
    unless those scales are given, "share" (of shifted rows; spike and slab only) and "scores".
    With `marginalise=False` each row also has a "shift", and a "local" scale if the prior has one.
    """
    check_choice("prior", prior, PRIORS)
    zero = features.new_zeros(())
    wide = dist.Normal(zero, SPREAD).expand([features.shape[1] + 1]).to_event(1)
    coefficients = pyro.sample("coefficients", wide)
    fit = features @ coefficients[:-1] + coefficients[-1]
    laws = _hyperpriors(prior, noise, scale, zero)
    drawn = {name: pyro.sample(name, law) for name, law in laws.items()}
    mixture = _Mixture.of(prior, noise, scale, drawn, zero)
    with pyro.plate("rows", len(features), device=str(features.device)):
        if marginalise:
            pyro.sample("scores", mixture.around(fit), obs=scores)
            return fit
        if prior == "laplace":
            shift = pyro.sample("shift", dist.Laplace(zero, mixture.scale))
        else:
            sparse = prior == "spike_slab"
            law = dist.Bernoulli(drawn["share"]) if sparse else dist.HalfCauchy(zero + 1)
            size = pyro.sample("local", law) * pyro.sample("raw", dist.Normal(zero, 1))
            shift = pyro.deterministic("shift", mixture.scale * size, event_dim=0)
        pyro.sample("scores", dist.Normal(fit + shift, mixture.noise), obs=scores)
    return fit


def _hyperpriors(
    prior: str, noise: float | None, scale: float | None, zero: Tensor
) -> dict[str, Any]:
    laws: dict[str, Any] = {}
    if noise is None:
        laws["noise"] = dist.HalfNormal(zero + 1)
    if scale is None:
        # A slab no wider than the noise could not be told from the spike.
        sparse = prior == "spike_slab"
        laws["ratio"] = dist.Pareto(zero + 3, 0.5) if sparse else dist.HalfCauchy(zero + 1)
    if prior == "spike_slab":
        laws["share"] = dist.Beta(zero + 1, 4)
    return laws


@dataclass
class _Mixture:
    """The law of one row's γ + ε: γ is normal with one of `variances`, chosen by `logits`."""

    noise: Tensor
    scale: Tensor
    logits: Tensor
    variances: Tensor

    @classmethod
    def of(
        cls,
        prior: str,
        noise: float | None,
        scale: float | None,
        drawn: dict[str, Tensor],
        zero: Tensor,
    ) -> "_Mixture":
        sigma = drawn["noise"] if noise is None else zero + noise
        size = drawn["ratio"] * sigma if scale is None else zero + scale
        # The continuous mixtures are integrated by the trapezoid rule in the log variance.
        if prior == "laplace":  # the variance is exponential with mean 2b²
            grid = torch.arange(-8, 4.1, 0.5).to(zero)
            logits, variances = grid - grid.exp(), 2 * grid.exp()
        elif prior == "horseshoe":  # the deviation is half-Cauchy
            grid = torch.arange(-12, 24.1, 1.0).to(zero)
            logits, variances = -(grid / 2).cosh().log(), grid.exp()
        else:
            logits = torch.stack([(-drawn["share"]).log1p(), drawn["share"].log()])
            variances = zero.new_tensor([0, 1])
        return cls(sigma, size, logits, variances * size**2)

    def around(self, fit: Tensor) -> Any:
        parts = dist.Normal(fit[..., None], (self.variances + self.noise**2).sqrt())
        return dist.MixtureSameFamily(dist.Categorical(logits=self.logits), parts)

    def responsibilities(self, residuals: Tensor) -> Tensor:
        total = self.variances + self.noise**2
        return (self.logits - (total.log() + residuals[:, None] ** 2 / total) / 2).softmax(1)

    def information(self) -> Tensor:
        """Fisher's information about the fit in one row, by quadrature on a stretched grid."""
        steps = torch.arange(0.05, 20, 0.1).to(self.noise)
        points, widths = self.noise * steps.sinh(), 0.2 * self.noise * steps.cosh()
        slope = points * (self.responsibilities(points) @ (1 / (self.variances + self.noise**2)))
        return (self.around(0 * points).log_prob(points).exp() * slope**2) @ widths

    def shifts(self, residuals: Tensor) -> tuple[Tensor, Tensor]:
        """Given each residual: the mean of γ, and the probability of the widest part."""
        weights = self.responsibilities(residuals)
        passed = self.variances / (self.variances + self.noise**2)
        return residuals * (weights @ passed), weights[:, -1]


@dataclass(frozen=True, repr=False)
class ShiftPosterior(Tabular):
    """One number for each row, and the scales that were inferred, all in the scores' units."""

    scores: Tensor  # refined: the posterior mean of the regression of s − γ on the features
    deviation: Tensor  # its posterior standard deviation
    shift: Tensor  # the posterior mean of γ
    shift_probability: Tensor  # that γ is not zero
    mode: Tensor | None  # Laplace prior only: the most probable γ, the Lasso's at λ = noise²/scale
    prior: str
    noise: float
    scale: float
    unit_length: bool  # whether Z was the features scaled to unit length
    converged: bool

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of each refined score's central credible interval."""
        check_rate("an interval's level", level)
        reach = NormalDist().inv_cdf((1 + level) / 2) * self.deviation
        return self.scores - reach, self.scores + reach

    def records(self) -> Records:
        rows, shifted = len(self.scores), int((self.shift_probability > 0.5).sum())
        scales = {"noise": self.noise, "scale": self.scale}
        return [{"prior": self.prior, "rows": rows, "probably shifted": shifted, **scales}]

    def notes(self) -> list[str]:
        return [] if self.converged else ["The fit did not converge; do not trust these figures."]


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
    for name, value in (("noise", noise), ("scale", scale)):
        if value is not None:
            check_number(name, value, above=0)
    z, s = checked(features, scores)
    if not len(s) or s.min() == s.max():
        zeros, mode = torch.zeros_like(s), torch.zeros_like(s) if prior == "laplace" else None
        return ShiftPosterior(s.clone(), zeros, zeros, zeros, mode, prior, 0.0, 0.0, False, True)

    with isolated(seed):
        unit = s.std().item()
        y, original = (s - s.mean()) / unit, _whitened(z, s)
        design = original
        if unit_length is not False:
            scaled = _whitened(z / lengths(z.double())[:, None], s)
            before, after = (robust_deviation(y - _project(x, y)) for x in (original, scaled))
            unit_length = bool(unit_length) or after < 2 * before
            design = scaled if unit_length else original

        problem = _Problem(design, y, prior, noise and noise / unit, scale and scale / unit)
        point, converged = problem.solve()
        mixture, (shift, probability) = problem.mixture(point), problem.shifts(point)
        if prior != "spike_slab":
            # A continuous prior gives γ = 0 no mass, so ask a spike and slab about its residuals.
            judge = _Problem(design[:, :0], y - problem.fit(point), "spike_slab", None, None)
            probability = judge.shifts(judge.solve()[0])[1]
        leverage = 1 + torch.linalg.vector_norm(original, dim=1).square()
        return ShiftPosterior(
            scores=s.mean() + unit * _project(original, y - shift),
            deviation=unit * (leverage / problem.precision(mixture)).sqrt(),
            shift=unit * shift,
            shift_probability=probability,
            mode=unit * problem.mode(point) if prior == "laplace" else None,
            prior=prior,
            noise=unit * mixture.noise.item(),
            scale=unit * mixture.scale.item(),
            unit_length=unit_length,
            converged=converged,
        )


def _whitened(features: Tensor, scores: Tensor) -> Tensor:
    """Uncorrelated standardised columns, on which the posterior of the coefficients is round."""
    gram = Gram.of(features, scores)
    return product(features - gram.mean[:-1], gram.whitener() * math.sqrt(len(scores)))


def _project(whitened: Tensor, values: Tensor) -> Tensor:
    return values.mean() + whitened @ (values @ whitened) / len(values)


class _Problem:
    """The posterior as a function of one unconstrained vector: coefficients, then scales."""

    def __init__(
        self, design: Tensor, scores: Tensor, prior: str, noise: float | None, scale: float | None
    ) -> None:
        self.design, self.scores, self.settings = design, scores, (prior, noise, scale)
        self.zero, self.size = scores.new_zeros(()), design.shape[1] + 1
        laws = _hyperpriors(*self.settings, self.zero)
        self.transforms = {name: biject_to(law.support) for name, law in laws.items()}
        # Coefficients are measured from least squares, in units of its residuals.
        self.origin = torch.cat([scores @ design / len(scores), self.zero[None]])
        exact = self.size >= len(scores)
        self.step = 1.0 if exact else max((scores - _project(design, scores)).std().item(), 1e-8)

    def solve(self) -> tuple[Tensor, bool]:
        guess = {"noise": math.log(self.step / 2), "ratio": 0.0, "share": -2.0}
        start = [0.0] * self.size + [guess[name] for name in self.transforms]
        return _minimise(self.loss, self.zero.new_tensor(start))

    def coefficients(self, point: Tensor) -> Tensor:
        return self.origin + self.step * point[: self.size]

    def fit(self, point: Tensor) -> Tensor:
        coefficients = self.coefficients(point)
        return self.design @ coefficients[:-1] + coefficients[-1]

    def scales(self, point: Tensor) -> dict[str, Tensor]:
        pairs = zip(self.transforms.items(), point[self.size :], strict=True)
        return {name: transform(value) for (name, transform), value in pairs}

    def mixture(self, point: Tensor) -> _Mixture:
        return _Mixture.of(*self.settings, self.scales(point), self.zero)

    def precision(self, mixture: _Mixture) -> Tensor:
        return len(self.scores) * mixture.information() + SPREAD**-2

    def loss(self, point: Tensor) -> Tensor:
        """For each row, minus the log posterior with the coefficients integrated out."""
        scales = self.scales(point)
        model = poutine.condition(shift_model, {"coefficients": self.coefficients(point), **scales})
        trace = poutine.trace(model).get_trace(self.design, self.scores, *self.settings)
        # Without the volume of the coefficients' posterior, few rows would seem to have no noise.
        total = trace.log_prob_sum() - self.size / 2 * self.precision(self.mixture(point)).log()
        for (name, transform), value in zip(
            self.transforms.items(), point[self.size :], strict=True
        ):
            total = total + transform.log_abs_det_jacobian(value, scales[name])
        return -total / len(self.scores)

    def shifts(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """`_Mixture.shifts`, averaged over draws of the coefficients in opposite pairs."""
        mixture, total = self.mixture(point), self.scores.new_zeros(2, len(self.scores))
        moves = torch.randn(DRAWS // 2, self.size, dtype=torch.float64).to(point)
        for move in torch.cat([moves, -moves]) * self.precision(mixture).rsqrt() / self.step:
            total += torch.stack(mixture.shifts(self.scores - self.fit(point[: self.size] + move)))
        return total[0] / DRAWS, total[1] / DRAWS

    def mode(self, point: Tensor) -> Tensor:
        """Under a Laplace prior, maximising over γ instead of summing it out gives Huber's loss."""
        mixture = self.mixture(point)
        lam = (mixture.noise**2 / mixture.scale).item()

        def loss(point: Tensor) -> Tensor:
            misfit = torch.nn.functional.huber_loss(self.fit(point), self.scores, delta=lam)
            penalty = (self.coefficients(point) * mixture.noise / SPREAD).square().sum() / 2
            return (misfit + penalty / len(self.scores)) / (self.step * min(lam, self.step))

        left = self.scores - self.fit(_minimise(loss, point[: self.size])[0])
        return left - left.clamp(-lam, lam)


def _minimise(loss: Callable[[Tensor], Tensor], start: Tensor) -> tuple[Tensor, bool]:
    def evaluate(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = start.new_tensor(values).requires_grad_()
        value = loss(point)
        return value.item(), torch.autograd.grad(value, point)[0].cpu().numpy()

    # The bounds keep the noise above zero when most scores are tied.
    origin, options = (
        start.cpu().numpy(),
        {"gtol": 1e-7, "ftol": 1e-13, "maxcor": 30, "maxfun": 1000},
    )
    bounds = np.c_[origin - 12, origin + 12]
    found = minimize(evaluate, origin, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return start.new_tensor(found.x), found.status != 1
