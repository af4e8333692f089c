"""Least squares from sums over rows: one accumulator for a batch, a stream and a cluster."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from mlnood.linalg import add_product, cached_blocks, doubles, lengths, library, native
from mlnood.testtime.batch import check_width

# A direction with less than this share of the largest variance is rounding error.
NEGLIGIBLE = 1e-13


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

    weight: float
    mean: Tensor  # (d + 1,)
    scatter: Tensor  # (d + 1, d + 1)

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
        # Each block ends in a pass over the d × d matrix, so it needs rows enough to pay for it.
        for rows in cached_blocks(features, at_least=min(4 * gram.width, 8192)):
            gram.add(features[rows], scores[rows], None if weights is None else weights[rows], unit)
        return gram

    @property
    def width(self) -> int:
        return len(self.mean) - 1

    def add(
        self, features: Tensor, scores: Tensor, weights: Tensor | None = None, unit: bool = False
    ) -> Tensor:
        """Take in a block of rows. Returns U such that the scatter grew by UᵀU."""
        z, s = native(features), native(scores)
        shares = library(s).ones_like(s) if weights is None else doubles(weights)
        if not shares.all():
            z, s, shares = z[shares > 0], s[shares > 0], shares[shares > 0]
        block = self.mean.new_empty(len(s), self.width + 1)
        if not len(block):
            return block
        rows, before = native(block), native(self.mean)
        rows[:, :-1], rows[:, -1] = z, s
        if unit:
            rows[:, :-1] /= lengths(rows[:, :-1])[:, None]
        added = shares.sum().item()
        mean, total = (shares @ rows) / added, self.weight + added
        # About this point the block's products include the term for the move of the mean.
        rows -= mean + (before - mean) * (self.weight / total) ** 0.5
        if weights is not None and weights.is_floating_point():
            rows *= shares[:, None] ** 0.5
        add_product(self.scatter, rows.T, rows)
        before += (mean - before) * (added / total)
        self.weight = total
        return block

    def fade(self, factor: float) -> None:
        """Multiply the weight of every row so far."""
        self.weight *= factor
        self.scatter *= factor

    def __add__(self, other: "Gram") -> "Gram":
        check_width(other.width, self.width, "the earlier ones")
        total = self.weight + other.weight
        share = other.weight / total if total else 0.0
        mean, scatter = other.mean.to(self.mean), other.scatter.to(self.mean)
        gap = mean - self.mean
        scatter = (self.scatter + scatter).addr_(gap, gap, alpha=self.weight * share)
        return Gram(total, self.mean.lerp(mean, share), scatter)

    def correlation(self) -> tuple[Tensor, Tensor]:
        """The features' correlation matrix, and the factors that made it from their scatter.

        A feature that is constant but for rounding has factor 0 and is correlated with nothing.
        """
        spread = self.scatter.diagonal()[:-1].sqrt()
        rounding = NEGLIGIBLE * self.weight**0.5 * self.mean[:-1].abs() + 1e-140
        factors = torch.where(spread > rounding, 1 / spread, 0)
        matrix = (self.scatter[:-1, :-1] * factors).mul_(factors[:, None])
        return matrix.fill_diagonal_(1), factors

    def whitener(self, dims: int | None = None) -> Tensor:
        """W of shape (d, rank) with Wᵀ scatter W = I; with `dims`, on leading principal axes."""
        if dims is not None and dims < self.width:
            return _inverse_root(self.scatter[:-1, :-1], dims)
        matrix, factors = self.correlation()
        if not _regular(matrix):
            return factors[:, None] * _inverse_root(matrix, self.width)
        return cholesky_root(matrix, factors)[:, factors > 0]

    def solve(self) -> Linear:
        """The least-squares line; of equally good ones, the shortest in standardised features."""
        matrix, factors = self.correlation()
        moment = factors * self.scatter[:-1, -1]
        if not _regular(matrix):
            root = _inverse_root(matrix, self.width)
            return self.line(factors * (root @ (moment @ root)))
        solved = library(native(matrix)).linalg.solve(native(matrix), native(moment))
        return self.line(factors * torch.as_tensor(solved))

    def line(self, coefficients: Tensor) -> Linear:
        """The line with these coefficients that passes through the mean."""
        mean = native(self.mean)
        return Linear(coefficients, (mean[-1] - mean[:-1] @ native(coefficients)).item())

    def state(self) -> dict[str, Any]:
        return {"weight": self.weight, "mean": self.mean.clone(), "scatter": self.scatter.clone()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        size = len(state["mean"])
        scatter = state["scatter"].double().reshape(size, size).clone()
        return cls(float(state["weight"]), state["mean"].double().reshape(size).clone(), scatter)


def cholesky_root(correlation: Tensor, factors: Tensor) -> Tensor:
    """W with W Wᵀ the inverse of the matrix that `factors` scaled to `correlation`."""
    lower = torch.linalg.cholesky(correlation)
    return torch.linalg.solve_triangular(lower, factors.diag(), upper=False).T


def _regular(correlation: Tensor) -> bool:
    """Whether no feature is nearly a combination of the others."""
    matrix = native(correlation)
    linalg = library(matrix).linalg
    try:
        return bool(linalg.cholesky(matrix).diagonal().min() > 1e-3)
    except linalg.LinAlgError:
        return False


def _inverse_root(matrix: Tensor, dims: int) -> Tensor:
    variances, axes = torch.linalg.eigh(matrix)
    variances, axes = variances[-dims:], axes[:, -dims:]
    real = variances > NEGLIGIBLE * variances[-1].abs()
    return axes[:, real] / variances[real].sqrt()
