"""Huber's regression of the scores on unit-length features, in passes over the rows.

Minimising RTL++'s objective over the shifts leaves Huber's loss in the line, which needs no n × n
matrix. In whitened coordinates that loss's Hessian is near the identity, so L-BFGS needs few passes
and, unlike reweighted least squares, no further Gram matrix.
"""

import math
from functools import partial, reduce
from operator import add

import numpy as np
import torch
from torch import Tensor

from mlnood.linalg import cached_blocks, doubles, lengths, native
from mlnood.testtime.batch import FeatureSource
from mlnood.testtime.gram import Gram, Linear


def huber_line(
    source: FeatureSource, gram: Gram, whitener: Tensor, start: Linear, lam: float
) -> tuple[Linear, bool]:
    """The best line, and whether the search for it converged. The loss is linear beyond ±`lam`.

    A point of the search is a move from `start`, in units of `lam`: along each whitened axis, and
    lastly in the line's height at the features' mean.
    """
    from scipy.optimize import minimize

    rows = gram.weight
    centre = gram.feature_mean
    axes = whitener * math.sqrt(rows)

    def line_at(point: np.ndarray) -> Linear:
        move = lam * torch.tensor(point, device=centre.device)
        coefficients = axes @ move[:-1]
        intercept = (move[-1] - centre @ coefficients).item()
        return Linear(start.coefficients + coefficients, start.intercept + intercept)

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        means = reduce(add, source(partial(_sums, line_at(point), lam))) / rows
        by_feature, by_intercept, loss = means.split([gram.width, 1, 1])
        by_axis = (by_feature - by_intercept * centre) @ axes
        descent = torch.cat([by_axis, by_intercept])
        return loss.item(), -descent.cpu().numpy()

    options = {"gtol": 1e-8, "ftol": 0, "maxcor": 30, "maxfun": 2000}
    origin = np.zeros(axes.shape[1] + 1)
    found = minimize(loss_and_gradient, origin, jac=True, method="L-BFGS-B", options=options)
    converged = bool(np.abs(found.jac).max() < 1e-5)
    return line_at(found.x), converged


def _sums(line: Linear, lam: float, features: Tensor, scores: Tensor) -> Tensor:
    """[Zᵀψ, Σψ, loss] for the residuals in units of λ, with ψ their values clipped to ±1.

    They come as one vector, so that those of several chunks add.
    """
    result = scores.new_zeros(features.shape[1] + 2)
    sums = native(result)
    coefficients = native(line.coefficients)
    targets = native(scores)
    for rows in cached_blocks(features):
        block = doubles(features[rows])
        norms = lengths(block)
        residuals = (targets[rows] - line.intercept - block @ coefficients / norms) / lam
        clipped = residuals.clip(-1, 1)
        sums[:-2] += (clipped / norms) @ block
        sums[-2] += clipped.sum()
        sums[-1] += clipped @ (residuals - clipped / 2)
    return result
