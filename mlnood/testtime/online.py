"""Online RTL: refine each batch by the regression on every row seen so far."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from mlnood import storage
from mlnood.checks import check_count, check_number
from mlnood.errors import SettingError
from mlnood.files import PathLike
from mlnood.linalg import add_product, library, native
from mlnood.testtime.batch import check_width, checked, checked_features
from mlnood.testtime.gram import Gram, Linear, cholesky_whitener

RIDGE = 1e-12  # on the correlation matrix, so that a direction with no rows yet can gain some


class OnlineRTL:
    """RTL on a stream. With `half_life`, a row's weight halves each time that many rows follow.

    The sums are the only lasting state. A small batch moves the line by square-root recursive
    least squares, in O(d²) a row. The square root, which whitens the features, is rebuilt from the
    sums at intervals that keep this cost, so its rounding errors never add up.
    """

    def __init__(self, half_life: float | None = None) -> None:
        if half_life is not None:
            check_number("half_life, in rows,", half_life, at_least=1)
        self.half_life = None if half_life is None else float(half_life)
        self.rows = 0
        self._gram: Gram | None = None
        self._whitener: Tensor | None = None  # W, with W Wᵀ the inverse of the features' scatter
        self._coefficients = torch.empty(0)  # kept up to date along with the whitener
        self._rebuild_at = 0.0  # a number of rows

    def update(self, features: Any, scores: Any) -> Tensor:
        """Take in a batch of any size and return its refined scores."""
        features, scores = checked(features, scores)
        given_device = features.device
        gram = self._gram or Gram.empty(features.shape[1], given_device)
        check_width(features.shape[1], gram.width, "the earlier ones")
        if not len(scores):
            return scores.clone()
        features = features.to(gram.mean.device)
        line = self._learn(gram, features, scores.to(gram.mean.device))
        return line(features).to(given_device)

    def update_in_batches(self, features: Any, scores: Any, size: int) -> Tensor:
        """The refined scores that these rows get if they arrive `size` at a time."""
        check_count("the batch size", size)
        features, scores = checked(features, scores)
        return torch.cat(list(map(self.update, features.split(size), scores.split(size))))

    def _learn(self, gram: Gram, features: Tensor, scores: Tensor) -> Linear:
        """Add a checked batch to the sums so far, and return the line through all rows."""
        rows = len(scores)
        weights = None
        fading = 1.0  # the factor on the weights of the earlier rows
        if self.half_life is not None:
            ages = torch.arange(rows - 1, -1, -1, dtype=torch.float64, device=scores.device)
            weights = 0.5 ** (ages / self.half_life)
            fading = 0.5 ** (rows / self.half_life)
            gram.fade(fading)
        self.rows += rows

        if rows > max(gram.width / 8, 1):  # a fresh solve now costs less than the update
            self._gram = gram + Gram.of(features, scores, weights)
            self._whitener = None
            return self._gram.solve()
        self._gram = gram
        centred_rows = gram.add(features, scores, weights)
        if not self._try_recursive_step(centred_rows, fading):
            self._rebuild(gram)
        return gram.line(self._coefficients)

    def _try_recursive_step(self, centred_rows: Tensor, fading: float) -> bool:
        """Update the whitener and the coefficients in place, unless a rebuild is due or safer."""
        if self._whitener is None or self.rows >= self._rebuild_at:
            return False
        rows = native(centred_rows)
        features, scores = rows[:, :-1], rows[:, -1]
        whitener = native(self._whitener)
        coefficients = native(self._coefficients)
        if fading < 1:
            whitener /= math.sqrt(fading)
        whitened = features @ whitener
        if abs(whitened).max() > 1e9:  # the update would cancel too many digits
            return False

        # The whitened scatter was the identity. It now grows along each of the batch's own axes.
        svd = library(whitener).linalg.svd
        axes, singular_values, row_loadings = svd(whitened.T, full_matrices=False)
        growth = 1 + singular_values**2
        feature_axes = whitener @ axes
        residuals_by_axis = row_loadings @ (scores - features @ coefficients)
        coefficients += feature_axes @ (residuals_by_axis * singular_values / growth)
        add_product(self._whitener, feature_axes * (growth**-0.5 - 1), axes.T)
        return True

    def _rebuild(self, gram: Gram) -> None:
        """Compute the whitener and the coefficients afresh from the sums."""
        correlation, scales = gram.correlation()
        self._whitener = None
        self._coefficients = torch.zeros_like(scales)
        varying = scales > 0
        if not varying.any():  # every row so far is the same
            return
        # A feature that has been constant gets only the ridge, on the scale of a typical feature.
        ridge = RIDGE * max(1, gram.width / 64)
        correlation.diagonal().mul_(varying).add_(ridge)
        scales = torch.where(varying, scales, scales[varying].median())
        whitener = cholesky_whitener(correlation, scales)
        for _ in range(2):  # the second round takes out the ridge's bias
            unexplained = gram.cross_scatter - gram.feature_scatter @ self._coefficients
            self._coefficients = self._coefficients + whitener @ (unexplained @ whitener)
        self._whitener = whitener

        interval: float = max(gram.width, 256)
        if self.half_life is not None:
            interval = min(interval, 8 * self.half_life)
        self._rebuild_at = self.rows + interval

    @property
    def line(self) -> Linear:
        """The offline regression on all rows so far: `.coefficients` and `.intercept`."""
        if self._gram is None:
            raise SettingError("this OnlineRTL has seen no rows yet; call update first")
        return self._gram.solve()

    @property
    def coefficients(self) -> Tensor:
        return self.line.coefficients

    @property
    def intercept(self) -> float:
        return self.line.intercept

    def predict(self, features: Any) -> Tensor:
        """Refined scores of rows that are not to be learned from."""
        features = checked_features(features)
        line = self.line
        check_width(features.shape[1], len(line.coefficients), "the earlier ones")
        return line(features)

    def merge(self, other: "OnlineRTL") -> "OnlineRTL":
        """A new state that has seen the rows of both, which stay as they are. Also `a + b`."""
        if not isinstance(other, OnlineRTL):
            raise SettingError(f"only another OnlineRTL can be merged, not {type(other).__name__}")
        if other.half_life != self.half_life:
            raise SettingError(
                f"cannot merge states with half-lives {self.half_life} and {other.half_life}"
            )
        merged = OnlineRTL(self.half_life)
        merged.rows = self.rows + other.rows
        grams = [gram for gram in (self._gram, other._gram) if gram is not None]
        if grams:  # a sum makes new tensors, even of one Gram, so that no state is shared
            merged._gram = sum(grams, Gram.empty(grams[0].width, grams[0].mean.device))
        return merged

    __add__ = merge

    def state(self) -> dict[str, Any]:
        gram = self._gram.state() if self._gram else None
        return {"half_life": self.half_life, "rows": self.rows, "gram": gram}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        online = cls(state["half_life"])
        online.rows = int(state["rows"])
        online._gram = Gram.from_state(state["gram"]) if state["gram"] else None
        return online

    def save(self, path: PathLike) -> None:
        storage.save(path, "online RTL state", self.state())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        with storage.opened(path, "online RTL state") as state:
            return cls.from_state(state)

    def __repr__(self) -> str:
        return f"<OnlineRTL: {self.rows:,} rows seen, half_life={self.half_life}>"
