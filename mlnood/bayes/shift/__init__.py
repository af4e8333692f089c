"""RTL++ as a Bayesian model: s = Zβ + b + γ + ε, with a sparse prior on the shifts γ.

The scores s are linear in the features Z, apart from noise ε and a shift γ in a few rows. Each
prior is a mixture of zero-mean normals, so γ sums out row by row. What is left has a few more
unknowns than Z has columns, and Laplace's approximation to it costs time linear in the rows.

priors      the three priors, and the distribution that each gives a row's residual
model       the Pyro model
fit         its most probable coefficients and scales, and the shifts that they imply
inference   `shift_posterior`: from features and scores to the result
result      `ShiftPosterior`
"""

from mlnood.bayes.shift.inference import shift_posterior
from mlnood.bayes.shift.model import shift_model
from mlnood.bayes.shift.priors import PRIORS
from mlnood.bayes.shift.result import ShiftPosterior

__all__ = ["PRIORS", "ShiftPosterior", "shift_model", "shift_posterior"]
