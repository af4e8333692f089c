"""Rules and base detectors, fused and calibrated.

door, scorer, scored       checked rows go in, and parts, scores and p-values come out
tails, fusion              raw scores to surprisals, and those to one score
choice, weighing, supervised   which bases to use, and which fusion
copies, folds, held_out    scoring calibration rows as new ones would be
fitting, recalibration     the steps of `fit` and of `calibrate`
fitted, calibration        what a fit leaves, and saves
decisions                  p-values to alarms
levels, runs, drift, monitor   whether a batch or a stream has left the calibration
refinement                 a batch's scores, improved from the batch itself
columns, graph, module     the scorer recorded as a graph, for export
explanation, comparison    results to read
rows                       which rows to explain
scenes                     a detector over images with boxes
detector                   the user's door to all of these
"""

from mlnood.detector.comparison import Comparison
from mlnood.detector.detector import METHODS, Detector, RefinedVerdict, Verdict
from mlnood.detector.drift import Drift
from mlnood.detector.explanation import Explanation, Explanations, Part
from mlnood.detector.module import ScoreModule
from mlnood.detector.monitor import Monitor
from mlnood.detector.scenes import SceneDetector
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
    "SceneDetector",
    "ScoreModule",
    "ScoredRows",
    "Verdict",
]
