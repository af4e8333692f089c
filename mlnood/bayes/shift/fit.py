"""Laplace's approximation to the shift model, on whitened features and standardised scores."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from pyro import poutine
from scipy.optimize import minimize
from torch import Tensor
from torch.distributions import biject_to
from torch.nn.functional import huber_loss

from mlnood.bayes.shift.model import COEFFICIENT_SCALE, line_of, shift_model
from mlnood.bayes.shift.priors import Mixture, ShiftPrior

_DRAWS = 32  # of the coefficients, over which the shifts are averaged
_OPTIONS = {"gtol": 1e-7, "ftol": 1e-13, "maxcor": 30, "maxfun": 1000}  # of L-BFGS
_MAX_MOVE = 12  # of any coordinate; it keeps the noise above zero when most scores are tied


class _Minimum(NamedTuple):
    point: Tensor
    converged: bool


def least_squares(whitened: Tensor, values: Tensor) -> Tensor:
    """The fitted values of a regression on whitened features, which needs no linear solve."""
    return values.mean() + whitened @ (values @ whitened) / len(values)


class LaplaceFit:
    """The most probable coefficients and hyperparameters, which are found when it is made.

    The optimiser moves a point: one unconstrained vector of the coefficients and then the
    hyperparameters. Coefficients are measured from least squares, in units of its residuals.
    """

    def __init__(self, features: Tensor, scores: Tensor, prior: ShiftPrior) -> None:
        self._features = features
        self._scores = scores
        self._prior = prior
        self._width = features.shape[1] + 1  # how many coefficients there are
        self._origin = torch.cat([scores @ features / len(scores), scores.new_zeros(1)])
        self._unit = self._residual_deviation()
        hyperpriors = prior.hyperpriors(like=scores)
        self._transforms = {name: biject_to(each.support) for name, each in hyperpriors.items()}

        best = _minimise(self._loss, self._starting_point())
        self.converged = best.converged
        self.mixture = self._mixture(best.point)
        self.precision = self._precision(self.mixture)  # of each coefficient's posterior
        self._best = best.point[: self._width]

    def residuals(self) -> Tensor:
        return self._scores - self._line(self._best)

    def shifts(self) -> tuple[Tensor, Tensor]:
        """`Mixture.shifts`, averaged over draws of the coefficients in opposite pairs."""
        noise = torch.randn(_DRAWS // 2, self._width, dtype=torch.float64).to(self._best)
        moves = torch.cat([noise, -noise]) * self.precision.rsqrt() / self._unit
        total_shift = torch.zeros_like(self._scores)
        total_probability = torch.zeros_like(self._scores)
        for move in moves:
            shift, probability = self.mixture.shifts(self._scores - self._line(self._best + move))
            total_shift += shift
            total_probability += probability
        return total_shift / _DRAWS, total_probability / _DRAWS

    def lasso_shifts(self) -> tuple[Tensor, bool]:
        """The most probable γ under a Laplace prior, and whether the search for it converged.

        Maximising over γ, instead of summing it out, leaves Huber's loss in the coefficients.
        """
        noise = self.mixture.noise
        threshold = (noise**2 / self.mixture.scale).item()  # the Lasso's λ
        typical_loss = self._unit * min(threshold, self._unit)

        def loss(point: Tensor) -> Tensor:
            misfit = huber_loss(self._line(point), self._scores, delta=threshold)
            penalty = (self._coefficients(point) * noise / COEFFICIENT_SCALE).square().sum() / 2
            return (misfit + penalty / len(self._scores)) / typical_loss

        best = _minimise(loss, self._best)
        residuals = self._scores - self._line(best.point)
        return residuals - residuals.clamp(-threshold, threshold), best.converged

    def _residual_deviation(self) -> float:
        if self._width >= len(self._scores):  # the line can pass through every row
            return 1.0
        residuals = self._scores - least_squares(self._features, self._scores)
        return max(residuals.std().item(), 1e-8)

    def _starting_point(self) -> Tensor:
        guesses = {"noise": math.log(self._unit / 2), "ratio": 0.0, "share": -2.0}
        hyperparameters = [guesses[name] for name in self._transforms]
        return self._scores.new_tensor([0.0] * self._width + hyperparameters)

    def _loss(self, point: Tensor) -> Tensor:
        """Minus the log posterior with the coefficients integrated out, divided by the rows."""
        hyperparameters = self._hyperparameters(point)
        sites = {"coefficients": self._coefficients(point), **hyperparameters}
        model = poutine.condition(shift_model, sites)
        trace = poutine.trace(model).get_trace(self._features, self._scores, *self._prior)
        log_density = trace.log_prob_sum()
        # Without the volume of the coefficients' posterior, few rows would seem to have no noise.
        precision = self._precision(self._mixture(point))
        log_density = log_density - self._width / 2 * precision.log()
        for name, value in self._unconstrained(point).items():
            log_jacobian = self._transforms[name].log_abs_det_jacobian(value, hyperparameters[name])
            log_density = log_density + log_jacobian
        return -log_density / len(self._scores)

    def _precision(self, mixture: Mixture) -> Tensor:
        return len(self._scores) * mixture.information() + COEFFICIENT_SCALE**-2

    # What a point stands for

    def _coefficients(self, point: Tensor) -> Tensor:
        return self._origin + self._unit * point[: self._width]

    def _line(self, point: Tensor) -> Tensor:
        return line_of(self._features, self._coefficients(point))

    def _unconstrained(self, point: Tensor) -> dict[str, Tensor]:
        return dict(zip(self._transforms, point[self._width :], strict=True))

    def _hyperparameters(self, point: Tensor) -> dict[str, Tensor]:
        values = self._unconstrained(point)
        return {name: transform(values[name]) for name, transform in self._transforms.items()}

    def _mixture(self, point: Tensor) -> Mixture:
        return self._prior.mixture(self._hyperparameters(point), like=self._scores)


def _minimise(loss: Callable[[Tensor], Tensor], start: Tensor) -> _Minimum:
    """By L-BFGS. It has not converged if it runs out of steps, or if its line search fails."""

    def evaluate(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = start.new_tensor(values).requires_grad_()
        value = loss(point)
        (gradient,) = torch.autograd.grad(value, point)
        return value.item(), gradient.cpu().numpy()

    origin = start.cpu().numpy()
    bounds = np.stack([origin - _MAX_MOVE, origin + _MAX_MOVE], 1)
    found = minimize(evaluate, origin, jac=True, method="L-BFGS-B", bounds=bounds, options=_OPTIONS)
    return _Minimum(start.new_tensor(found.x), bool(found.success))
