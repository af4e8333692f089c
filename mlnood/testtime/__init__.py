"""Test-time refinement: improving a batch's scores from the batch's own features."""

from mlnood.testtime.gram import Gram, Linear
from mlnood.testtime.linear import ShiftFit, rtl, rtl_plus, rtl_plus_fit
from mlnood.testtime.online import OnlineRTL

__all__ = ["Gram", "Linear", "OnlineRTL", "ShiftFit", "rtl", "rtl_plus", "rtl_plus_fit"]
