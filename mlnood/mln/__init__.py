"""Markov logic on tensors: scores, exact inference and weight learning.

circuit, factors                  two tensor forms of the rules' decision diagrams
ordering, elimination, unrolled   exact sums, maxima and samples over worlds
network, atoms                    a ground program, and evidence lined up with its atoms
arithmetic, intervals, overshoot  numbers: a quantity's value, its interval, and how far past a cut
repairs, missing                  what the readings need of inference: best worlds, and gaps
energy                            the score of observed worlds, by lookups in tables
readings, explain, wording        scores, and the reasons for them
counts, likelihood, pseudo        the likelihood of the weights
flips                             what a change of one atom does to each grounding
conditions                        the given facts and masks that it is conditioned on
newton, fit                       its maximum
compiled                          all of these behind one interface, for the other parts
inference/                        marginals, best worlds and queries, with the evidence first
model                             the MLN, which is the user's door to that
"""

from mlnood.mln.compiled import CompiledRules
from mlnood.mln.counts import Counts
from mlnood.mln.explain import Repair, RuleExplanation, RuleExplanations, Term
from mlnood.mln.fit import FitResult
from mlnood.mln.inference.result import Inferred
from mlnood.mln.likelihood import Likelihood
from mlnood.mln.model import MLN
from mlnood.mln.readings import READINGS

__all__ = [
    "MLN",
    "READINGS",
    "CompiledRules",
    "Counts",
    "FitResult",
    "Inferred",
    "Likelihood",
    "Repair",
    "RuleExplanation",
    "RuleExplanations",
    "Term",
]
