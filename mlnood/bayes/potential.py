"""The posterior given the horseshoe's scales, in coordinates where it is nearly standard normal."""

from typing import NamedTuple

import numpy as np
from scipy.special import wrightomega

from mlnood.bayes.geometry import Geometry
from mlnood.bayes.observed import Fit
from mlnood.bayes.precision import factor


class State(NamedTuple):
    """The potential and its gradient at one position."""

    position: np.ndarray
    value: float
    gradient: np.ndarray
    fit: Fit  # which serves again when the scales, and with them the coordinates, have changed


class Potential:
    """−log p(z, data | the priors' variance), less a constant.

    First z is mapped to u = centre + U⁻¹ z. Most coefficients are simply u. A weight on a cliff is
    bent: it lies f(u) = t + k eᵗ past the edge, where t = asinh u and k is about the length of the
    prior's tail. So the weight moves slowly with u on the cliff and quickly in the tail, and one
    step size suits both.
    """

    def __init__(self, geometry: Geometry, prior_variance: np.ndarray) -> None:
        prior = geometry.prior
        self._geometry, self._cliffs = geometry, geometry.cliffs
        self._has_cliffs = len(geometry.cliffs.indices) > 0
        self._normal_precision = ~prior.is_laplace / prior_variance
        self._laplace_rate = prior.is_laplace / prior.scale
        if self._has_cliffs:
            self._fit_to_cliffs(prior_variance)
        else:
            self._centre, self._precision = geometry.normal(prior_variance)

    def _fit_to_cliffs(self, prior_variance: np.ndarray) -> None:
        """Choose each cliff's k, and express the centre and the units in terms of u."""
        geometry, (on_cliff, side, _) = self._geometry, self._cliffs
        exceptions = self._expected_exceptions(prior_variance[on_cliff])
        self._tail_length = 1 / (exceptions + prior_variance[on_cliff] ** -0.5)

        # Another prior variance gives another mode, and on a cliff the curvature moves with that.
        rescale = np.ones(len(geometry.information))
        rescale[on_cliff] = np.sqrt(exceptions / geometry.information[on_cliff])
        curvatures = geometry.curvatures * np.outer(rescale, rescale)
        self._precision = precision = factor(curvatures, prior_variance)
        slope = geometry.slope(prior_variance)
        slope[on_cliff] = 0
        self._centre = geometry.mode + precision.colour(precision.pull_back(slope))

        rough_median = self._straighten(self._tail_length / 2 - np.log(exceptions))
        self._centre[on_cliff] = rough_median
        self._cliff_units = side / self._bend(rough_median)[1]

    def _expected_exceptions(self, prior_variance: np.ndarray) -> np.ndarray:
        """For each cliff, at the mode: there the exceptions balance the slope of the prior."""
        on_cliff, side, edge = self._cliffs
        prior = self._geometry.prior
        edge_from_prior = side * (edge - prior.loc[on_cliff])
        under_normal = wrightomega(edge_from_prior + np.log(prior_variance)) / prior_variance
        at_prior_centre = np.exp(np.minimum(edge_from_prior, 30))
        under_laplace = np.minimum(self._laplace_rate[on_cliff], at_prior_centre)
        return np.maximum(np.where(prior.is_laplace[on_cliff], under_laplace, under_normal), 1e-12)

    def _bend(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distance f(u) past the edge, its slope f′, and the derivative of log f′."""
        t = np.arcsinh(u)
        du_dt = np.sqrt(1 + u * u)
        tail = self._tail_length * np.exp(t)
        df_dt = 1 + tail
        return t + tail, df_dt / du_dt, (tail / df_dt - u / du_dt) / du_dt

    def _straighten(self, past_edge: np.ndarray) -> np.ndarray:
        """The inverse of `_bend`: u, given f(u)."""
        return np.sinh(past_edge - wrightomega(past_edge + np.log(self._tail_length)))

    def __call__(self, z: np.ndarray) -> State:
        offset = self._precision.colour(z)
        coefficients = self._centre + offset
        if not self._has_cliffs:
            return self._state(z, self._geometry.observed.evaluate(coefficients), None)
        on_cliff, side, edge = self._cliffs
        bent = self._bend(self._centre[on_cliff] + self._cliff_units * offset[on_cliff])
        coefficients[on_cliff] = edge + side * bent[0]
        return self._state(z, self._geometry.observed.evaluate(coefficients), bent)

    def at(self, fit: Fit) -> State:
        """The state at coefficients whose likelihood is known already."""
        offset, bent = fit.coefficients - self._centre, None
        if self._has_cliffs:
            on_cliff, side, edge = self._cliffs
            u = self._straighten(side * (fit.coefficients[on_cliff] - edge))
            offset[on_cliff] = (u - self._centre[on_cliff]) / self._cliff_units
            bent = self._bend(u)
        return self._state(self._precision.whiten(offset), fit, bent)

    def _state(self, z: np.ndarray, fit: Fit, bent: tuple[np.ndarray, ...] | None) -> State:
        value, gradient = self.of_coefficients(fit)
        if bent is not None:
            # Bending is a change of variables, so the log of its Jacobian enters the density.
            (on_cliff, side, _), (_, slope, log_slope_gradient) = self._cliffs, bent
            value -= np.log(slope).sum()
            by_u = gradient[on_cliff] * side * slope - log_slope_gradient
            gradient[on_cliff] = by_u * self._cliff_units
        return State(z, value, self._precision.pull_back(gradient), fit)

    def of_coefficients(self, fit: Fit) -> tuple[float, np.ndarray]:
        """Minus the log posterior, and its gradient, as a function of the coefficients."""
        offset = fit.coefficients - self._geometry.prior.loc
        normal_slope = self._normal_precision * offset
        prior_slope = normal_slope + self._laplace_rate * np.sign(offset)
        # A Laplace prior's penalty is its slope times the offset, and a normal's is half of that.
        penalty = prior_slope.dot(offset) - normal_slope.dot(offset) / 2
        return penalty - fit.value, prior_slope - fit.gradient
