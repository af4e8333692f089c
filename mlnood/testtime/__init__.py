"""Test-time refinement: improving a batch's scores from the batch's own features."""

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
