"""Bayesian rule weights and mean shifts, in Pyro.

priors, model             the Pyro model of the weights
geometry                  its shape, from the exact Hessian, and the sampler's potential
nuts, chains, diagnostics, approximate, inference      three ways to draw from it
result, summary, intervals, predictive     what the draws say
shift                     RTL++'s shifts as a Bayesian regression
isolation                 keeping Pyro's global state from the caller
"""

from mlnood.bayes.inference import posterior
from mlnood.bayes.model import RuleModel
from mlnood.bayes.result import Posterior
from mlnood.bayes.shift import ShiftPosterior, shift_model, shift_posterior

__all__ = [
    "Posterior",
    "RuleModel",
    "ShiftPosterior",
    "posterior",
    "shift_model",
    "shift_posterior",
]
