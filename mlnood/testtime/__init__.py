"""Test-time refinement: improving a batch's scores from the batch's own features.

smoothing, graph    `refine`: averaging over a graph of the rows that resemble each other
linear              RTL and RTL++; `huber` and `shortcuts` hold their numerical methods
online              RTL on a stream of batches
gram                least squares from sums over rows, which the methods share
batch, chunks       checked features and scores, in memory or in files
methods             any method by its name, with calibration rows for p-values
"""

from mlnood.testtime.chunks import Chunks
from mlnood.testtime.gram import Gram, Linear
from mlnood.testtime.linear import ShiftFit, rtl, rtl_over, rtl_plus, rtl_plus_fit, rtl_plus_over
from mlnood.testtime.methods import METHODS, Refined, apply
from mlnood.testtime.online import OnlineRTL
from mlnood.testtime.smoothing import refine

__all__ = [
    "METHODS",
    "Chunks",
    "Gram",
    "Linear",
    "OnlineRTL",
    "Refined",
    "ShiftFit",
    "apply",
    "refine",
    "rtl",
    "rtl_over",
    "rtl_plus",
    "rtl_plus_fit",
    "rtl_plus_over",
]
