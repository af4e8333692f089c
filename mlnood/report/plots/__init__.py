"""Each plot is a new matplotlib `Figure`: call `.savefig(path)`, or end a notebook cell with it.

None of them uses pyplot or leaves a change in matplotlib's settings.
"""

from mlnood.report.plots.detection import calibration, roc, scores
from mlnood.report.plots.differences import contrast, groups
from mlnood.report.plots.refinement import canonical, rtl
from mlnood.report.plots.rules import broken, forest, search, shrinkage, trace, weights

__all__ = [
    "broken",
    "calibration",
    "canonical",
    "contrast",
    "forest",
    "groups",
    "roc",
    "rtl",
    "scores",
    "search",
    "shrinkage",
    "trace",
    "weights",
]
