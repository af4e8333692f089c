"""Markov logic on tensors: scores, exact inference and weight learning.

circuit, factors                  two tensor forms of the rules' decision diagrams
ordering, elimination, unrolled   exact sums, maxima and samples over worlds
network, evidence                 a compiled program, and data lined up with its atoms
readings, missing, explain        scores, and the reasons for them
counts, likelihood, pseudo, fit   learning the weights
queries, model                    probabilities, and the MLN that ties it all together
"""

from mlnood.mln.counts import Counts
from mlnood.mln.explain import Repair, RuleExplanation, Term
from mlnood.mln.fit import FitResult
from mlnood.mln.likelihood import Likelihood
from mlnood.mln.model import MLN
from mlnood.mln.readings import READINGS

__all__ = [
    "MLN",
    "READINGS",
    "Counts",
    "FitResult",
    "Likelihood",
    "Repair",
    "RuleExplanation",
    "Term",
]
