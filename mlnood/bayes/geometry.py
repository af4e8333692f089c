"""The posterior's shape, from the exact Hessian.

Most weights are close to jointly normal. The exception is a rule that the data never breaks. Its
likelihood is about exp(−e^(edge − w)): flat above the edge, and falling steeply below it. That is
called a cliff here. A rule that the data always breaks has a cliff that faces the other way.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlnood.bayes.observed import Observed
from mlnood.bayes.precision import Precision, factor
from mlnood.bayes.scales import ConditionalPrior
from mlnood.logic import Prior
from mlnood.mln import Likelihood
from mlnood.mln.fit import maximise

_MAX_INFLATION = 1.3  # of a weight's variance by the other rules, for its cliff to be bent
_NARROW = 0.4  # a weight's deviation, which about six exceptions to its rule give
_USUAL_DEPARTURE = 0.3  # a group's likelihood is expanded about its mode under this prior


class Cliffs(NamedTuple):
    """Each array has one entry for each cliff."""

    indices: np.ndarray  # among the population's free weights
    side: np.ndarray  # 1 if the likelihood is flat above the edge, and -1 if below it
    edge: np.ndarray


class Geometry:
    """The log-likelihood of the coefficients, to second order about their mode, and its cliffs."""

    def __init__(self, observed: Observed, prior: ConditionalPrior) -> None:
        self.observed, self.prior = observed, prior
        self.mode = _most_probable_coefficients(observed, prior)
        self.at_mode = observed.evaluate(self.mode)
        weights = observed.all_weights(observed.by_group(self.mode))
        free = np.ix_(observed.free, observed.free)
        pairs = zip(observed.likelihoods, weights, strict=True)
        self.curvatures = np.array([likelihood.curvature(own)[free] for likelihood, own in pairs])
        self.information = self.curvatures.sum(0).diagonal().clip(min=0)
        prior_variance = prior.variance()[: len(observed.free)]
        variance = Precision(self.curvatures.sum(0), prior_variance).variances()
        self.cliffs = self._find_cliffs(variance * (self.information + 1 / prior_variance))

        # Over a range of a nat or so the curvature changes, and one tail outlasts a normal's.
        self.is_normal = np.ones(len(self.mode), bool)
        self.is_normal[: len(variance)] = variance < _NARROW**2
        self.is_normal[self.cliffs.indices] = False

    def _find_cliffs(self, inflation: np.ndarray) -> Cliffs:
        """`inflation` is each weight's variance, over what it would be if the others were known."""
        free = self.observed.free
        pooled = _Pooled(self.observed.likelihoods).counts
        groundings = np.array([self.observed.rules[index].grounding_count for index in free], float)
        never_broken = pooled.false[free] == 0
        always_broken = pooled.false[free] == pooled.rows * groundings
        # On a cliff, the curvature is the number of exceptions that the model expects in the data.
        exceptions = self.information
        is_one_sided = (never_broken | always_broken) & (exceptions > 1e-6)
        is_one_sided &= free < self.observed.written
        # Where other rules can stand in for this one, the cliff runs across several weights, and
        # bending one of them would only curve it. That shows as an inflated variance.
        indices = np.flatnonzero(is_one_sided & (inflation < _MAX_INFLATION))
        side = np.where(never_broken[indices], 1.0, -1.0)
        edge = self.mode[indices] + side * np.log(exceptions[indices])
        return Cliffs(indices, side, edge)

    def normal(self, prior_variance: np.ndarray) -> tuple[np.ndarray, Precision]:
        """The Laplace approximation's mean and precision, under priors of this variance."""
        precision = factor(self.curvatures, prior_variance)
        step = precision.colour(precision.pull_back(self.slope(prior_variance)))
        return self.mode + step, precision

    def slope(self, prior_variance: np.ndarray) -> np.ndarray:
        """The log posterior's gradient at `mode`. One Newton step along it gives the mean.

        A Laplace prior takes no part in that step: its variance sets the width, but its true slope
        has already set the mode.
        """
        gradient = self.at_mode.gradient + (self.prior.loc - self.mode) / prior_variance
        return np.where(self.prior.is_laplace, 0, gradient)


class _Totals(NamedTuple):
    """As much of `Counts` as every kind of likelihood has."""

    rows: int
    excluded: int
    false: np.ndarray


class _Pooled(Likelihood):
    """The likelihood of all groups, if they had the same weights."""

    def __init__(self, parts: list[Likelihood]) -> None:
        totals = _Totals(
            rows=sum(part.counts.rows for part in parts),
            excluded=sum(part.counts.excluded for part in parts),
            false=np.sum([part.counts.false for part in parts], 0),
        )
        super().__init__(totals, parts[0].hard)  # type: ignore[arg-type]
        self.hessian_cost = sum(part.hessian_cost for part in parts)
        self._parts = parts

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        values, gradients = zip(*(part.evaluate(weights) for part in self._parts), strict=True)
        return sum(values), np.sum(gradients, 0)

    def curvature(self, weights: np.ndarray) -> np.ndarray:
        return np.sum([part.curvature(weights) for part in self._parts], 0)


def _most_probable_coefficients(observed: Observed, prior: ConditionalPrior) -> np.ndarray:
    """Near the mode. The horseshoe has a pole at zero, so its slab stands in."""

    def most_probable(likelihood: Likelihood, priors: list[Prior]) -> np.ndarray:
        rules = list(observed.rules)
        for index, own in zip(observed.free, priors, strict=False):
            rules[index] = replace(rules[index], prior=own)
        return np.array(maximise(rules, likelihood).weights)[observed.free]

    kinds = np.where(prior.is_laplace, "laplace", "normal").tolist()
    priors = list(map(Prior, kinds, prior.loc, prior.scale))
    population = most_probable(_Pooled(observed.likelihoods), priors)
    if not observed.groups:
        return population
    nearby = [Prior("normal", weight, _USUAL_DEPARTURE) for weight in population]
    departures = [most_probable(each, nearby) - population for each in observed.likelihoods]
    return np.concatenate([population, *departures])
