"""Two quicker ways to RTL's fitted scores, for a batch in memory whose features are wide."""

import numpy as np
import torch
from torch import Tensor

from mlnood.linalg import cached_blocks, doubles, lengths, native
from mlnood.testtime.gram import AMPLE_ROWS, NEGLIGIBLE, Gram

_MOST_ROUNDS = 8


def fit_few_rows(features: Tensor, scores: Tensor) -> Tensor:
    """With few rows, the same projection is cheaper from the n × n matrix of their products."""
    centred = features.double() - features[0].double()  # exactly zero for a constant feature
    centred -= centred.mean(0)
    centred /= lengths(centred.T)
    products = centred @ centred.T
    projection = products @ torch.linalg.pinv(products, rtol=NEGLIGIBLE, hermitian=True)
    return projection @ (scores - scores.mean()) + scores.mean()


def fit_mixed_precision(features: Tensor, scores: Tensor) -> Tensor | None:
    """The float64 fit on a CPU, in rounds of correction from a float32 Gram matrix: half the cost.

    None if the features are too ill-conditioned, or out of float32's range.
    """
    gram = _float32_gram(features)
    correlation, scales = gram.correlation()
    lower, failed = torch.linalg.cholesky_ex(correlation)
    if failed or not lower.diagonal().min() > 1e-2:
        return None
    seemingly_constant = native(features)[:, native(scales) == 0]
    if (seemingly_constant != seemingly_constant[0]).any():
        return None

    targets = native(scores - scores.mean())
    mean = native(gram.feature_mean)
    coefficients = np.zeros(gram.width)
    for _ in range(_MOST_ROUNDS):
        fitted, unexplained = _float64_pass(features, targets, mean, coefficients)
        standardised = scales * torch.from_numpy(unexplained)
        correction = native(scales * torch.cholesky_solve(standardised[:, None], lower)[:, 0])
        squares_left_to_explain = correction @ unexplained
        if squares_left_to_explain <= 1e-18 * (targets @ targets):
            return torch.from_numpy(fitted) + scores.mean()
        coefficients += correction
    return None


def _float32_gram(features: Tensor) -> Gram:
    """The moments of the features alone, with their products taken in float32."""
    array = native(features)
    mean = array.mean(0, dtype="float64")
    centre = mean.astype(np.promote_types(array.dtype, "float32"))
    gram = Gram.empty(len(mean), features.device)
    gram.weight = len(features)
    gram.feature_mean.copy_(torch.from_numpy(mean))
    scatter = native(gram.feature_scatter)
    buffer = np.empty((AMPLE_ROWS, gram.width), "float32")
    with np.errstate(all="ignore"):  # an overflow shows later, as a factorisation that fails
        for rows in cached_blocks(features, at_least=AMPLE_ROWS):
            block = array[rows]
            centred = np.subtract(block, centre, out=buffer[: len(block)])
            scatter += centred.T @ centred
    return gram


def _float64_pass(
    features: Tensor, targets: np.ndarray, mean: np.ndarray, coefficients: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The fitted values, and the product of the residuals with each centred feature."""
    fitted = np.empty_like(targets)
    unexplained = np.zeros_like(coefficients)
    intercept = -mean @ coefficients
    for rows in cached_blocks(features):
        block = doubles(features[rows])
        fitted[rows] = block @ coefficients + intercept
        unexplained += (targets[rows] - fitted[rows]) @ block
    unexplained -= mean * (targets - fitted).sum()
    return fitted, unexplained
