"""Bayesian rule weights and mean shifts, in Pyro.

priors, model           the Pyro model: the one statement of the prior, and the likelihood
grouping, observed      rows in groups, and a likelihood for each group
sandwich                the adjustment that makes a pseudo-likelihood honest
scales                  the prior as arrays, read from a trace; Gibbs steps on the horseshoe
geometry, precision     the posterior's shape, from the exact Hessian
potential, nuts, chains exact draws, by Markov chains in coordinates that suit that shape
approximate             quick draws, by Laplace's approximation or SVI
whitening, own          users' own priors and models, through Pyro's NUTS and SVI
diagnostics             whether the chains can be trusted
support, sensitivity    the verdict on each rule, and whether it turns on the prior
settings, inference     `posterior` and `model_posterior`, which run one of these methods
collecting, draws       what a run found, and its statistics; the files below are built on it
summary, contrast       a table of the rules; and of those that differ between groups
intervals               credible intervals on scores and explanations
predictive              whether rules are broken as often as predicted
rows, comparison, loo   each row's likelihood, and by that which rule set predicts better
fitted, export          the fitted rows, read again; all of it for ArviZ
result                  `Posterior`, which offers those to the user
shift/                  RTL++'s shifts as a Bayesian regression, which has no rules in it
isolation               keeping Pyro's global state from the caller
"""

from mlnood.bayes.inference import model_posterior, posterior
from mlnood.bayes.model import RuleModel
from mlnood.bayes.result import Posterior
from mlnood.bayes.shift import ShiftPosterior, shift_model, shift_posterior

__all__ = [
    "Posterior",
    "RuleModel",
    "ShiftPosterior",
    "model_posterior",
    "posterior",
    "shift_model",
    "shift_posterior",
]
