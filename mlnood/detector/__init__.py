"""Rules and base detectors, fused and calibrated.

door, scorer, scored       checked rows go in, and parts, scores and p-values come out
scene_door, scene_rules    the door and the rules' part, where a row is an image with boxes
firmness                   the conflict of rules that describe whole rows
tails, fusion              raw scores to surprisals, and those to one score
choice, weighing, supervised   which bases to use, and which fusion
copies, folds, held_out    scoring calibration rows as new ones would be
fitting, recalibration     the steps of `fit` and of `calibrate`
silent_rules               weights for rules that the likelihood would leave without effect
fitted, calibration        what a fit leaves, and saves
decisions                  p-values to alarms
levels, runs, drift, monitor   whether a batch or a stream has left the calibration
refinement                 a batch's scores, improved from the batch itself
columns, graph, module     the scorer recorded as a graph, for export
rows, explaining           which rows to explain, and the work on them
explanation, comparison    results to read
detector                   the user's door to all of these
"""

from mlnood.detector.comparison import Comparison
from mlnood.detector.decisions import RefinedVerdict, Verdict
from mlnood.detector.detector import METHODS, Detector
from mlnood.detector.drift import Drift
from mlnood.detector.explaining import Explanations
from mlnood.detector.explanation import Explanation, ImageExplanation, Part
from mlnood.detector.module import ScoreModule
from mlnood.detector.monitor import Monitor
from mlnood.detector.scored import ScoredRows

__all__ = [
    "METHODS",
    "Comparison",
    "Detector",
    "Drift",
    "Explanation",
    "Explanations",
    "ImageExplanation",
    "Monitor",
    "Part",
    "RefinedVerdict",
    "ScoreModule",
    "ScoredRows",
    "Verdict",
]
