"""A normal posterior's precision matrix, factored as UᵀU: the map to round coordinates and back."""

import numpy as np
from scipy.linalg.blas import dtrmv, dtrsv
from scipy.linalg.lapack import dpotrf, dtrtri

_RIDGE = 1e-12  # of the diagonal; redundant rules leave the curvature singular


class Precision:
    """Of weights with no groups: the likelihood's curvature plus the priors' precision."""

    def __init__(self, curvature: np.ndarray, prior_variance: np.ndarray) -> None:
        self._upper = _cholesky(curvature, 1 / prior_variance)

    def whiten(self, offset: np.ndarray) -> np.ndarray:
        """U x, which is standard normal if x is a draw less the mean."""
        return dtrmv(self._upper, offset)

    def colour(self, z: np.ndarray) -> np.ndarray:
        """U⁻¹ z, the inverse of `whiten`."""
        return dtrsv(self._upper, z)

    def pull_back(self, gradient: np.ndarray) -> np.ndarray:
        """U⁻ᵀ g: the gradient by z, given that by `colour(z)`."""
        return dtrsv(self._upper, gradient, trans=1)

    def variances(self) -> np.ndarray:
        """The diagonal of the covariance, for the population's weights."""
        inverse, _ = dtrtri(self._upper)
        return (inverse**2).sum(1)


class GroupedPrecision(Precision):
    """Of the population's weights w, and then each group's departures d.

    Given w the groups are independent, so each has a small factor of its own, and the cost grows
    in proportion to the groups. A group's part of U x is `upper @ d + coupling @ w`.
    """

    def __init__(self, curvatures: np.ndarray, prior_variance: np.ndarray) -> None:
        self._size = size = curvatures.shape[1]
        precisions = 1 / prior_variance[size:].reshape(-1, size)
        self._uppers = np.array(list(map(_cholesky, curvatures, precisions)))
        self._inverses = np.array([dtrtri(upper)[0] for upper in self._uppers])
        self._coupling = (self._inverses.swapaxes(1, 2) @ curvatures).reshape(-1, size)
        # What the groups say of the population, once their departures are integrated out.
        total = curvatures.sum(0)
        marginal = total - self._coupling.T @ self._coupling
        super().__init__(marginal + np.diag(_RIDGE * total.diagonal()), prior_variance[:size])

    def whiten(self, offset: np.ndarray) -> np.ndarray:
        weights, departures = offset[: self._size], offset[self._size :]
        of_groups = self._by_group(self._uppers, departures) + self._coupling @ weights
        return np.concatenate([super().whiten(weights), of_groups])

    def colour(self, z: np.ndarray) -> np.ndarray:
        weights = super().colour(z[: self._size])
        departures = self._by_group(self._inverses, z[self._size :] - self._coupling @ weights)
        return np.concatenate([weights, departures])

    def pull_back(self, gradient: np.ndarray) -> np.ndarray:
        of_groups = self._by_group(self._inverses.swapaxes(1, 2), gradient[self._size :])
        of_population = super().pull_back(gradient[: self._size] - of_groups @ self._coupling)
        return np.concatenate([of_population, of_groups])

    def _by_group(self, matrices: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return (matrices @ vector.reshape(-1, self._size, 1)).ravel()


def factor(curvatures: np.ndarray, prior_variance: np.ndarray) -> Precision:
    """`curvatures` has a matrix for each group, or just one if there are no groups."""
    if len(prior_variance) == curvatures.shape[1]:
        return Precision(curvatures[0], prior_variance)
    return GroupedPrecision(curvatures, prior_variance)


def _cholesky(curvature: np.ndarray, prior_precision: np.ndarray) -> np.ndarray:
    matrix = curvature.copy()
    diagonal = matrix.reshape(-1)[:: len(matrix) + 1]
    diagonal += prior_precision + _RIDGE * diagonal
    # The transpose is the same matrix, laid out as LAPACK wants it.
    upper, failed = dpotrf(matrix.T, overwrite_a=True)
    if failed:
        raise np.linalg.LinAlgError("the posterior's precision is not positive definite")
    return upper
