"""Rules and base detectors, fused and calibrated.

door, scorer, scored       checked rows go in, and parts, scores and p-values come out
tails, fusion              raw scores to surprisals, and those to one score
choice, weighing, supervised   which bases to use, and which fusion
copies, folds, fitting     fitting so that p-values hold
fitted, calibration        what a fit leaves, and saves
decisions                  p-values to alarms
levels, runs, drift, monitor   whether a batch or a stream has left the calibration
refinement                 a batch's scores, improved from the batch itself
explanation, comparison    results to read
detector                   the user's door to all of these
"""

from mlnood.detector.comparison import Comparison
from mlnood.detector.detector import METHODS, Detector, RefinedVerdict, Verdict
from mlnood.detector.drift import Drift
from mlnood.detector.explanation import Explanation, Explanations, Part
from mlnood.detector.monitor import Monitor
from mlnood.detector.scored import ScoredRows

__all__ = [
    "METHODS",
    "Comparison",
    "Detector",
    "Drift",
    "Explanation",
    "Explanations",
    "Monitor",
    "Part",
    "RefinedVerdict",
    "ScoredRows",
    "Verdict",
]
