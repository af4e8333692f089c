"""The posterior's shape, from the exact Hessian, and coordinates in which it is nearly round."""

from dataclasses import replace

import numpy as np
from scipy.linalg import cholesky
from scipy.linalg.lapack import dtrtri
from scipy.special import wrightomega

from mlnood.bayes.model import RuleModel
from mlnood.logic import Prior
from mlnood.mln.fit import maximise


class Geometry:
    """The log-likelihood of the free weights to second order about the mode, and its cliffs.

    The horseshoe has a pole at zero, so for the mode it stands at its slab.
    """

    def __init__(self, model: RuleModel) -> None:
        priors, likelihood, rules = model.priors, model.likelihood, list(model.rules)
        for at, index in enumerate(priors.free):
            prior = Prior(
                "laplace" if priors.laplace[at] else "normal", priors.loc[at], priors.scale[at]
            )
            rules[index] = replace(rules[index], prior=prior)
        weights = np.array(maximise(rules, likelihood).weights)
        self.model, self.mode = model, weights[priors.free]
        self.slope = likelihood.evaluate(weights)[1][priors.free]
        self.curvature = likelihood.curvature(weights)[np.ix_(priors.free, priors.free)]

        # If the data never breaks a rule, its likelihood is about exp(−e^(edge − w)): a cliff on
        # one side, and flat on the other. There the curvature is the number of violations expected.
        false = likelihood.counts.false[priors.free]
        most = likelihood.counts.rows * model.rules.ground().groundings_per_rule[priors.free]
        expected = np.diag(self.curvature)
        # Where other rules can stand in for this one, the cliff is askew, and bending one weight
        # would only curve it. That shows as an inflated variance.
        variance = priors.variance()
        inflation = (_root(self.curvature, variance) ** 2).sum(1) * (expected + 1 / variance)
        one_sided = (false == 0) | (false == most)
        self.cliffs = np.flatnonzero(one_sided & (expected > 1e-6) & (inflation < 1.3))
        self.side = np.where(false == 0, 1.0, -1.0)[self.cliffs]
        self.edge = self.mode[self.cliffs] + self.side * np.log(expected[self.cliffs])

    def normal(self, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The Laplace approximation under priors of this variance: its mean, and R with RRᵀ = Σ."""
        priors = self.model.priors
        root = _root(self.curvature, variance)
        # A Laplace prior's variance sets the width, but its true slope has set the mode.
        pull = np.where(priors.laplace, 0, self.slope + (priors.loc - self.mode) / variance)
        return self.mode + root @ (pull @ root), root


def _root(curvature: np.ndarray, variance: np.ndarray) -> np.ndarray:
    rounding = 1e-12 * curvature.diagonal()  # redundant rules leave the curvature singular
    return dtrtri(cholesky(curvature + np.diag(1 / variance + rounding), check_finite=False))[0]


class Potential:
    """−log p(z, data | the priors' variance), less a constant, where z is nearly standard normal.

    The weights are u = origin + R z, except on a cliff, where w = edge + t + k eᵗ with t = asinh u.
    That is logarithmic in u on the cliff and steep in the prior's tail, so one step suits both.
    At z = 0 the weights are `origin`.
    """

    def __init__(self, geometry: Geometry, variance: np.ndarray, origin: np.ndarray) -> None:
        self._geometry, priors, at = geometry, geometry.model.priors, geometry.cliffs
        self._precision = np.where(priors.laplace, 0, 1 / variance)
        self._rate = np.where(priors.laplace, 1 / priors.scale, 0)
        curvature, self._origin = geometry.curvature, origin.copy()
        if not len(at):
            self._root = _root(curvature, variance)
            return
        # At the mode, the violations expected balance the prior's slope.
        height = geometry.side * (geometry.edge - priors.loc[at])
        normal = wrightomega(height + np.log(variance[at])) / variance[at]
        laplace = np.minimum(self._rate[at], np.exp(height.clip(max=30)))
        expected = np.where(priors.laplace[at], laplace, normal).clip(min=1e-12)
        self._k = 1 / (expected + variance[at] ** -0.5)  # about the tail's length
        self._origin[at] = self._straighten(geometry.side * (origin[at] - geometry.edge))
        ratio = np.ones(len(origin))  # the curvature moves with the mode, so with the variance
        ratio[at] = np.sqrt(expected / curvature[at, at])
        self._root = _root(curvature * np.outer(ratio, ratio), variance)
        median = self._straighten(self._k / 2 - np.log(expected))  # roughly
        self._root[at] *= (geometry.side / self._bend(median)[1])[:, None]

    def _bend(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distance f(u) past the edge, f′ and (log f′)′."""
        t, root = np.arcsinh(u), np.sqrt(1 + u * u)
        tail = self._k * np.exp(t)
        steep = 1 + tail
        return t + tail, steep / root, (tail / steep - u / root) / root

    def _straighten(self, past: np.ndarray) -> np.ndarray:
        return np.sinh(past - wrightomega(past + np.log(self._k)))

    def weights(self, z: np.ndarray) -> np.ndarray:
        geometry, weights = self._geometry, self._origin + self._root @ z
        if len(at := geometry.cliffs):
            weights[at] = geometry.edge + geometry.side * self._bend(weights[at])[0]
        return weights

    def __call__(self, z: np.ndarray) -> tuple[float, np.ndarray]:
        geometry, weights = self._geometry, self._origin + self._root.dot(z)
        if not len(at := geometry.cliffs):
            value, gradient = self.of_weights(weights)
            return value, gradient.dot(self._root)
        past, stretch, bend = self._bend(weights[at])
        weights[at] = geometry.edge + geometry.side * past
        value, gradient = self.of_weights(weights)
        gradient[at] = gradient[at] * geometry.side * stretch - bend
        return value - np.log(stretch).sum(), gradient.dot(self._root)

    def of_weights(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """The same potential and its gradient, in the weights themselves."""
        model = self._geometry.model
        fit, slope = model.likelihood.evaluate(model.complete(weights))
        offset = weights - model.priors.loc
        normal = self._precision * offset
        pull = normal + self._rate * np.sign(offset)
        return pull.dot(offset) - normal.dot(offset) / 2 - fit, pull - slope[model.priors.free]
