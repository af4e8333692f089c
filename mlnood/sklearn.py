"""A detector with scikit-learn's conventions, for its pipelines and searches."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from mlnood.data import as_table
from mlnood.data.layout import is_layout_name
from mlnood.detector import Detector
from mlnood.detector.decisions import score_threshold
from mlnood.errors import DataError, SettingError
from mlnood.logic import Rules
from mlnood.mln import MLN


class OutlierDetector(OutlierMixin, BaseEstimator):
    """`mlnood.Detector` as an estimator. **Its signs are scikit-learn's**: outliers score low.

    X may be a data frame or a mapping with mlnood's columns. After a fit on a frame, a plain array
    has that frame's columns. Otherwise it has one for each concept and then each number of the
    rules, in the order of their declarations; with no rules it holds features. `alpha` is the
    false-alarm rate, and the other settings are `Detector`'s.

    After `fit`, `detector_` is the fitted detector, which also gives p-values and explanations.
    """

    def __init__(
        self,
        rules: Rules | MLN | None = None,
        base: Any = "auto",
        *,
        alpha: float = 0.05,
        reading: str | None = None,
        target: str | None = None,
        method: str = "default",
        missing: str = "error",
    ) -> None:
        self.rules = rules
        self.base = base
        self.alpha = alpha
        self.reading = reading
        self.target = target
        self.method = method
        self.missing = missing

    def fit(self, X: Any, y: Any = None) -> Self:
        """X holds in-distribution rows. `y` is ignored."""
        base = self.base
        if isinstance(base, str) and base == "auto" and self._holds_features(X):
            base = "mahalanobis"  # unlike a network's features, their length may be what is odd
        names = ("reading", "target", "method", "missing")
        settings = {name: getattr(self, name) for name in names}
        detector = Detector(self.rules, base, **settings)
        if detector.rules is not None and detector.rules.detections:
            raise SettingError(
                "an estimator scores each line of X, and rules about scenes score whole images: "
                "use mlnood.Detector"
            )
        self.detector_ = detector.fit(self._rows(X, fitting=True))
        self.offset_ = -score_threshold(self.detector_.scorer, self.alpha)
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """Minus the detector's score."""
        check_is_fitted(self)
        return -self.detector_.score(self._rows(X, fitting=False)).numpy(force=True)

    def decision_function(self, X: Any) -> np.ndarray:
        """Negative for outliers."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """−1 for outliers, and 1 for inliers."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    def _holds_features(self, X: Any) -> bool:
        return self.rules is None and not any(map(is_layout_name, _column_names(X)))

    def _rows(self, X: Any, fitting: bool) -> Any:
        if self._holds_features(X):
            features = validate_data(self, X, reset=fitting, dtype=[np.float64, np.float32])
            return {"features": features}
        if _column_names(X):
            if hasattr(X, "columns") and fitting:
                validate_data(self, X, skip_check_array=True)  # which notes their names
            return as_table(X)
        array = validate_data(self, X, reset=fitting, dtype=None, ensure_all_finite=False)
        if hasattr(self, "feature_names_in_"):  # so the array has the columns of the fit's frame
            return dict(zip(self.feature_names_in_, array.T, strict=True))
        rules = self.rules.rules if isinstance(self.rules, MLN) else self.rules
        assert rules is not None
        names = [each.name for each in rules.concepts] + [each.name for each in rules.numbers]
        if array.shape[1] != len(names):
            raise DataError(
                f"X has {array.shape[1]} columns without names, but the rules declare "
                f"{len(names)}: pass a data frame, as a pipeline does after set_output"
            )
        return dict(zip(names, array.T, strict=True))


def _column_names(X: Any) -> list[str]:
    """Of a data frame or a mapping; none for an array."""
    names = X.columns if hasattr(X, "columns") else getattr(X, "keys", list)()
    return [name.casefold() for name in names if isinstance(name, str)]
