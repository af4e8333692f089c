"""Making a pseudo-likelihood as wide as the errors of its maximum really are.

Pseudo-likelihood uses a grounding once for each of its atoms, so its curvature H overstates what
the data says. Its maximum ŵ varies with covariance H⁻¹JH⁻¹, where J is the variance of its
gradient. The curvature adjustment (Chandler and Bate, 2007) evaluates it at ŵ + C(w − ŵ), with C
chosen so that the curvature becomes HJ⁻¹H. The maximum and the skew stay as they were.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import eigh

from mlnood.logic import Rule
from mlnood.mln import Likelihood
from mlnood.mln.fit import PRIOR_SCALE, maximise


class Adjusted(Likelihood):
    """A pseudo-likelihood with the curvature adjustment, in the free weights of `rules`."""

    exact = False

    def __init__(self, pseudo: Likelihood, rules: Sequence[Rule]) -> None:
        super().__init__(pseudo.counts, np.array([rule.hard for rule in rules]))
        self.hessian_cost = pseudo.hessian_cost
        self._pseudo = pseudo.condensed()
        # The adjustment belongs to the data, so the rules' own priors have no say in it.
        weak = [replace(rule, prior=None) for rule in rules]
        maximum = np.array(maximise(weak, self._pseudo).weights)
        self._maximum = self.soft(maximum)

        indices = np.flatnonzero([rule.weight is None for rule in rules])
        free = np.ix_(indices, indices)
        curvature = self._pseudo.curvature(maximum)[free] + np.eye(len(indices)) / PRIOR_SCALE**2
        # Along each of these axes, the true variance is `inflation` times the apparent one.
        inflation, axes = eigh(pseudo.score_variance(maximum)[free], curvature)
        # Where the data has no exceptions J is about 0, which is no reason to be surer.
        stretch = inflation.clip(min=1) ** -0.5
        self._map = np.eye(len(rules))
        self._map[free] = (axes * stretch) @ (axes.T @ curvature)

    def _moved(self, weights: np.ndarray) -> np.ndarray:
        return self._maximum + self._map @ (self.soft(weights) - self._maximum)

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self._pseudo.evaluate(self._moved(weights))
        return value, gradient @ self._map

    def curvature(self, weights: np.ndarray) -> np.ndarray:
        return self._map.T @ self._pseudo.curvature(self._moved(weights)) @ self._map
