"""Rules and base detectors, fused and calibrated.

tails, fusion             raw scores to surprisals, and their sum
calibration, fitting      p-values and drift; fitting that keeps them honest
explanation, comparison   results to read
"""

from mlnood.detector.calibration import Drift
from mlnood.detector.comparison import Comparison
from mlnood.detector.detector import METHODS, Detector, RefinedVerdict, Verdict
from mlnood.detector.explanation import Explanation, Explanations, Part

__all__ = [
    "METHODS",
    "Comparison",
    "Detector",
    "Drift",
    "Explanation",
    "Explanations",
    "Part",
    "RefinedVerdict",
    "Verdict",
]
