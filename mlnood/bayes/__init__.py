"""Bayesian rule weights and mean shifts, in Pyro.

priors, model   the Pyro model of the weights
geometry        its shape, from the exact Hessian, and the sampler's potential
nuts, chains    exact draws, by Markov chains
diagnostics     whether the chains can be trusted
approximate     quick draws, by Laplace's approximation or SVI
inference       `posterior`, which runs one of these methods
draws           what a run found, and its statistics; the next four files are built on it
summary         a table of the rules
intervals       credible intervals on scores and explanations
predictive      whether rules are broken as often as predicted
comparison      which of two rule sets predicts better
result          `Posterior`, which offers all of those to the user
shift/          RTL++'s shifts as a Bayesian regression
isolation       keeping Pyro's global state from the caller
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
