"""Rules and base detectors, fused and calibrated.

door, scorer, scored       checked rows go in, and parts, scores and p-values come out
tails, fusion              raw scores to surprisals, and those to one score
choice, weighing, supervised   which bases to use, and which fusion
copies, folds, fitting     fitting so that p-values hold
fitted, calibration        what a fit leaves, and saves
drift, refinement          a batch beside the calibration rows
explanation, comparison    results to read
detector                   the user's door to all of these
"""

from mlnood.detector.comparison import Comparison
from mlnood.detector.detector import METHODS, Detector, RefinedVerdict, Verdict
from mlnood.detector.drift import Drift
from mlnood.detector.explanation import Explanation, Explanations, Part
from mlnood.detector.scored import ScoredRows

__all__ = [
    "METHODS",
    "Comparison",
    "Detector",
    "Drift",
    "Explanation",
    "Explanations",
    "Part",
    "RefinedVerdict",
    "ScoredRows",
    "Verdict",
]
