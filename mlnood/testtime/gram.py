"""Least squares from sums over rows: one accumulator for a batch, a stream and a cluster."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from mlnood.linalg import add_product, cached_blocks, doubles, lengths, library, native
from mlnood.testtime.batch import check_width

# A direction with less than this share of the largest variance is rounding error.
NEGLIGIBLE = 1e-13
# Each block ends in a pass over the d × d matrix. At any width, so many rows pay for that.
AMPLE_ROWS = 8192


class Linear(NamedTuple):
    """A fitted line: call it on features to get their refined scores."""

    coefficients: Tensor
    intercept: float

    def __call__(self, features: Tensor) -> Tensor:
        fitted = features.new_empty(len(features), dtype=torch.float64)
        coefficients = native(self.coefficients.to(features.device))
        for rows in cached_blocks(features):
            native(fitted)[rows] = doubles(features[rows]) @ coefficients + self.intercept
        return fitted


@dataclass(eq=False)
class Gram:
    """Weighted moments of the rows [features, score], in float64. Add two of them with `+`.

    Products are taken about the running mean (Chan, Golub and LeVeque), which supplies the
    intercept and loses no digits to a large offset.
    """

    weight: float  # of all rows together; their number, if they are not weighted
    mean: Tensor  # (d + 1,)
    scatter: Tensor  # (d + 1, d + 1): sums of products about the mean

    @classmethod
    def empty(cls, width: int, device: torch.device) -> Self:
        mean = torch.zeros(width + 1, dtype=torch.float64, device=device)
        return cls(0.0, mean, mean.new_zeros(width + 1, width + 1))

    @classmethod
    def of(
        cls, features: Tensor, scores: Tensor, weights: Tensor | None = None, unit: bool = False
    ) -> Self:
        """The moments of a checked batch; with `unit`, of its features scaled to unit length."""
        gram = cls.empty(features.shape[1], features.device)
        for rows in cached_blocks(features, at_least=min(4 * gram.width, AMPLE_ROWS)):
            block_weights = None if weights is None else weights[rows]
            gram.add(features[rows], scores[rows], block_weights, unit)
        return gram

    @property
    def width(self) -> int:
        return len(self.mean) - 1

    @property
    def feature_mean(self) -> Tensor:
        return self.mean[:-1]

    @property
    def feature_scatter(self) -> Tensor:
        return self.scatter[:-1, :-1]

    @property
    def cross_scatter(self) -> Tensor:
        """Of each feature with the score."""
        return self.scatter[:-1, -1]

    def add(
        self, features: Tensor, scores: Tensor, weights: Tensor | None = None, unit: bool = False
    ) -> Tensor:
        """Take in a block of rows. Returns U such that the scatter grew by UᵀU."""
        z, s = native(features), native(scores)
        row_weights = library(s).ones_like(s) if weights is None else doubles(weights)
        if not row_weights.all():
            counted = row_weights > 0
            z, s, row_weights = z[counted], s[counted], row_weights[counted]
        update = self.mean.new_empty(len(s), self.width + 1)
        if not len(update):
            return update
        rows = native(update)
        rows[:, :-1] = z
        rows[:, -1] = s
        if unit:
            rows[:, :-1] /= lengths(rows[:, :-1])[:, None]

        block_weight = row_weights.sum().item()
        block_mean = (row_weights @ rows) / block_weight
        total_weight = self.weight + block_weight
        mean = native(self.mean)
        # About this point the block's products include the term for the move of the mean.
        rows -= block_mean + (mean - block_mean) * (self.weight / total_weight) ** 0.5
        if weights is not None and weights.is_floating_point():
            rows *= row_weights[:, None] ** 0.5
        add_product(self.scatter, rows.T, rows)
        mean += (block_mean - mean) * (block_weight / total_weight)
        self.weight = total_weight
        return update

    def fade(self, factor: float) -> None:
        """Multiply the weight of every row so far."""
        self.weight *= factor
        self.scatter *= factor

    def __add__(self, other: "Gram") -> "Gram":
        check_width(other.width, self.width, "the earlier ones")
        total_weight = self.weight + other.weight
        other_share = other.weight / total_weight if total_weight else 0.0
        other_mean = other.mean.to(self.mean)
        gap = other_mean - self.mean
        scatter = self.scatter + other.scatter.to(self.scatter)
        scatter.addr_(gap, gap, alpha=self.weight * other_share)
        return Gram(total_weight, self.mean.lerp(other_mean, other_share), scatter)

    def correlation(self) -> tuple[Tensor, Tensor]:
        """The features' correlation matrix, and the scales that made it from their scatter.

        A feature that is constant but for rounding has scale 0 and is correlated with nothing.
        """
        scatter = self.feature_scatter
        spread = scatter.diagonal().sqrt()
        rounding = NEGLIGIBLE * self.weight**0.5 * self.feature_mean.abs() + 1e-140
        scales = torch.where(spread > rounding, 1 / spread, 0)
        correlation = (scatter * scales).mul_(scales[:, None])
        return correlation.fill_diagonal_(1), scales

    def whitener(self, dims: int | None = None) -> Tensor:
        """W of shape (d, rank) with Wᵀ scatter W = I; with `dims`, on leading principal axes."""
        if dims is not None and dims < self.width:
            return _eigen_whitener(self.feature_scatter, dims)
        correlation, scales = self.correlation()
        if _is_well_conditioned(correlation):
            return cholesky_whitener(correlation, scales)[:, scales > 0]
        return scales[:, None] * _eigen_whitener(correlation, self.width)

    def solve(self) -> Linear:
        """The least-squares line; of equally good ones, the shortest in standardised features."""
        correlation, scales = self.correlation()
        cross = scales * self.cross_scatter
        if _is_well_conditioned(correlation):
            matrix = native(correlation)
            standardised = torch.as_tensor(library(matrix).linalg.solve(matrix, native(cross)))
        else:
            whitener = _eigen_whitener(correlation, self.width)
            standardised = whitener @ (cross @ whitener)
        return self.line(scales * standardised)

    def line(self, coefficients: Tensor) -> Linear:
        """The line with these coefficients that passes through the mean."""
        mean = native(self.mean)
        intercept = mean[-1] - mean[:-1] @ native(coefficients)
        return Linear(coefficients, intercept.item())

    def state(self) -> dict[str, Any]:
        return {"weight": self.weight, "mean": self.mean.clone(), "scatter": self.scatter.clone()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        size = len(state["mean"])
        mean = state["mean"].double().reshape(size).clone()
        scatter = state["scatter"].double().reshape(size, size).clone()
        return cls(float(state["weight"]), mean, scatter)


def cholesky_whitener(correlation: Tensor, scales: Tensor) -> Tensor:
    """W with W Wᵀ the inverse of the matrix that `scales` turned into `correlation`."""
    lower = torch.linalg.cholesky(correlation)
    return torch.linalg.solve_triangular(lower, scales.diag(), upper=False).T


def _eigen_whitener(matrix: Tensor, dims: int) -> Tensor:
    """W with Wᵀ matrix W = I, on those of its `dims` leading axes that are not rounding error."""
    variances, axes = torch.linalg.eigh(matrix)
    variances, axes = variances[-dims:], axes[:, -dims:]
    kept = variances > NEGLIGIBLE * variances[-1].abs()
    return axes[:, kept] / variances[kept].sqrt()


def _is_well_conditioned(correlation: Tensor) -> bool:
    """Whether no feature is nearly a combination of the others."""
    matrix = native(correlation)
    linalg = library(matrix).linalg
    try:
        return bool(linalg.cholesky(matrix).diagonal().min() > 1e-3)
    except linalg.LinAlgError:
        return False
