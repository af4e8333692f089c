"""The posterior's shape, from the exact Hessian, and coordinates in which it is nearly round.

Most weights are close to jointly normal. The exception is a rule that the data never breaks. Its
likelihood is about exp(−e^(edge − w)): flat above the edge, and falling steeply below it. That is
called a cliff here. A rule that the data always breaks has a cliff that faces the other way.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky
from scipy.linalg.lapack import dtrtri
from scipy.special import wrightomega

from mlnood.bayes.model import RuleModel
from mlnood.logic import Prior
from mlnood.mln.fit import maximise

_MAX_INFLATION = 1.3  # of a weight's variance by the other rules, for its cliff to be bent


class Cliffs(NamedTuple):
    """Each array has one entry for each cliff."""

    indices: np.ndarray  # among the free weights
    side: np.ndarray  # 1 if the likelihood is flat above the edge, and -1 if below it
    edge: np.ndarray


class Geometry:
    """The log-likelihood of the free weights, to second order about their mode, and its cliffs."""

    def __init__(self, model: RuleModel) -> None:
        free = model.priors.free
        weights = _most_probable_weights(model)
        _, gradient = model.likelihood.evaluate(weights)
        self.model = model
        self.mode = weights[free]
        self.gradient = gradient[free]
        self.curvature = model.likelihood.curvature(weights)[np.ix_(free, free)]
        self.cliffs = self._find_cliffs()

    def _find_cliffs(self) -> Cliffs:
        counts, free = self.model.likelihood.counts, self.model.priors.free
        groundings = counts.rows * self.model.rules.ground().groundings_per_rule[free]
        never_broken = counts.false[free] == 0
        always_broken = counts.false[free] == groundings
        # On a cliff, the curvature is the number of exceptions that the model expects in the data.
        exceptions = np.diag(self.curvature)

        # Where other rules can stand in for this one, the cliff runs across several weights, and
        # bending one of them would only curve it. That shows as an inflated variance.
        prior_variance = self.model.priors.variance()
        variance = (_covariance_root(self.curvature, prior_variance) ** 2).sum(1)
        inflation = variance * (exceptions + 1 / prior_variance)

        is_one_sided = (never_broken | always_broken) & (exceptions > 1e-6)
        indices = np.flatnonzero(is_one_sided & (inflation < _MAX_INFLATION))
        side = np.where(never_broken[indices], 1.0, -1.0)
        edge = self.mode[indices] + side * np.log(exceptions[indices])
        return Cliffs(indices, side, edge)

    def normal(self, prior_variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The Laplace approximation under priors of this variance: its mean, and R with RRᵀ = Σ."""
        priors = self.model.priors
        root = _covariance_root(self.curvature, prior_variance)
        # The mean is one Newton step from the mode. A Laplace prior takes no part in that step:
        # its variance sets the width, but its true slope has already set the mode.
        gradient = self.gradient + (priors.loc - self.mode) / prior_variance
        gradient = np.where(priors.is_laplace, 0, gradient)
        return self.mode + root @ (gradient @ root), root


def _most_probable_weights(model: RuleModel) -> np.ndarray:
    """The mode, for all the rules. The horseshoe has a pole at zero, so its slab stands in."""
    priors = model.priors
    rules = list(model.rules)
    for place, index in enumerate(priors.free):
        loc, scale = priors.loc[place], priors.scale[place]
        prior = Prior("laplace" if priors.is_laplace[place] else "normal", loc, scale)
        rules[index] = replace(rules[index], prior=prior)
    return np.array(maximise(rules, model.likelihood).weights)


def _covariance_root(curvature: np.ndarray, prior_variance: np.ndarray) -> np.ndarray:
    """R such that RRᵀ is the inverse of the posterior's precision."""
    ridge = 1e-12 * curvature.diagonal()  # redundant rules leave the curvature singular
    precision = curvature + np.diag(1 / prior_variance + ridge)
    inverse, _ = dtrtri(cholesky(precision, check_finite=False))
    return inverse


class Potential:
    """−log p(z, data | the priors' variance), less a constant, where z is nearly standard normal.

    First z is mapped to u = origin + R z. Most weights are simply u. A weight on a cliff is bent:
    it lies f(u) = t + k eᵗ past the edge, where t = asinh u and k is about the length of the
    prior's tail. So the weight moves slowly with u on the cliff and quickly in the tail, and one
    step size suits both. At z = 0 the weights are `origin`.
    """

    def __init__(self, geometry: Geometry, prior_variance: np.ndarray, origin: np.ndarray) -> None:
        priors = geometry.model.priors
        self._model = geometry.model
        self._cliffs = geometry.cliffs
        self._normal_precision = np.where(priors.is_laplace, 0, 1 / prior_variance)
        self._laplace_rate = np.where(priors.is_laplace, 1 / priors.scale, 0)
        self._origin = origin.copy()
        if len(self._cliffs.indices):
            self._fit_to_cliffs(geometry.curvature, prior_variance)
        else:
            self._root = _covariance_root(geometry.curvature, prior_variance)

    def _fit_to_cliffs(self, curvature: np.ndarray, prior_variance: np.ndarray) -> None:
        """Choose each cliff's k, and express the origin and R in terms of u."""
        on_cliff, side, edge = self._cliffs
        exceptions = self._expected_exceptions(prior_variance[on_cliff])
        self._tail_length = 1 / (exceptions + prior_variance[on_cliff] ** -0.5)
        self._origin[on_cliff] = self._straighten(side * (self._origin[on_cliff] - edge))

        # Another prior variance gives another mode, and on a cliff the curvature moves with that.
        rescale = np.ones(len(self._origin))
        rescale[on_cliff] = np.sqrt(exceptions / curvature[on_cliff, on_cliff])
        self._root = _covariance_root(curvature * np.outer(rescale, rescale), prior_variance)

        rough_median = self._straighten(self._tail_length / 2 - np.log(exceptions))
        _, slope, _ = self._bend(rough_median)
        self._root[on_cliff] *= (side / slope)[:, None]

    def _expected_exceptions(self, prior_variance: np.ndarray) -> np.ndarray:
        """For each cliff, at the mode: there the exceptions balance the slope of the prior."""
        on_cliff, side, edge = self._cliffs
        priors = self._model.priors
        edge_from_prior = side * (edge - priors.loc[on_cliff])
        under_normal = wrightomega(edge_from_prior + np.log(prior_variance)) / prior_variance
        at_prior_centre = np.exp(edge_from_prior.clip(max=30))
        under_laplace = np.minimum(self._laplace_rate[on_cliff], at_prior_centre)
        return np.where(priors.is_laplace[on_cliff], under_laplace, under_normal).clip(min=1e-12)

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

    def weights(self, z: np.ndarray) -> np.ndarray:
        """The free weights at z."""
        weights = self._origin + self._root @ z
        on_cliff, side, edge = self._cliffs
        if len(on_cliff):
            past_edge, _, _ = self._bend(weights[on_cliff])
            weights[on_cliff] = edge + side * past_edge
        return weights

    def __call__(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        """The potential at z, and its gradient."""
        weights = self._origin + self._root.dot(z)
        on_cliff, side, edge = self._cliffs
        if not len(on_cliff):
            value, gradient = self.of_weights(weights)
            return value, gradient.dot(self._root)
        past_edge, slope, log_slope_gradient = self._bend(weights[on_cliff])
        weights[on_cliff] = edge + side * past_edge
        value, gradient = self.of_weights(weights)
        # Bending is a change of variables, so the log of its Jacobian enters the density.
        value -= np.log(slope).sum()
        gradient[on_cliff] = gradient[on_cliff] * side * slope - log_slope_gradient
        return value, gradient.dot(self._root)

    def of_weights(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Minus the log posterior, and its gradient, as a function of the weights themselves."""
        model = self._model
        log_likelihood, gradient = model.likelihood.evaluate(model.all_weights(weights))
        offset = weights - model.priors.loc
        normal_slope = self._normal_precision * offset
        prior_slope = normal_slope + self._laplace_rate * np.sign(offset)
        # A Laplace prior's penalty is its slope times the offset, and a normal's is half of that.
        penalty = prior_slope.dot(offset) - normal_slope.dot(offset) / 2
        return penalty - log_likelihood, prior_slope - gradient[model.priors.free]
