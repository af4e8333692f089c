"""The metric by which a search compares the scores of inliers and outliers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_choice
from mlnood.errors import SettingError
from mlnood.metrics import auroc, evaluate

METRICS = ("auroc", "fpr95", "aupr", "aupr_in", "aupr_out")


class Metric:
    """A metric by name, or a function of (inlier scores, outlier scores) that should be high."""

    def __init__(self, given: str | Callable[[Tensor, Tensor], Any]) -> None:
        self.function: Callable[[Tensor, Tensor], Any] | None = None
        if callable(given):
            self.function = given
            self.name = getattr(given, "__name__", "metric")
        else:
            check_choice("metric", given, METRICS)
            self.name = given
        self.sign = -1 if given == "fpr95" else 1

    def __call__(self, inliers: np.ndarray, outliers: np.ndarray) -> np.ndarray:
        """One value for each row of scores, signed so that higher is better."""
        if self.function is None and self.name == "auroc":
            return auroc(inliers, outliers).numpy()
        pairs = zip(torch.from_numpy(inliers), torch.from_numpy(outliers), strict=True)
        return self.sign * np.array([self._one(*pair) for pair in pairs])

    def _one(self, inliers: Tensor, outliers: Tensor) -> float:
        if self.function is None:
            field = "aupr_out" if self.name == "aupr" else self.name
            return float(getattr(evaluate(inliers, outliers), field))
        value = float(self.function(inliers.clone(), outliers.clone()))
        if not math.isfinite(value):
            raise SettingError(f"the metric '{self.name}' returned {value}, not a finite number")
        return value
