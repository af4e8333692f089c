"""Damped Newton's method for convex functions: one problem, or a batch of them side by side."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# From a point to the function's value and gradient, and to its Hessian. In a batch, the first axis
# of every array is the problem.
Objective = Callable[[np.ndarray], tuple[Any, np.ndarray]]
Curvature = Callable[[np.ndarray], np.ndarray]

MAX_STEPS = 500
_LONGEST = 10  # no parabola holds over a longer move of one weight
_SHORTEST = 1e-12  # of a full step; rounding hides whatever a shorter one would gain


class Minimum(NamedTuple):
    point: np.ndarray
    steps: int
    converged: bool  # in a batch, whether every problem did
    hessian: np.ndarray  # the last one that was computed


def newton(
    objective: Objective, curvature: Curvature, start: np.ndarray, tolerance: float = 1e-10
) -> Minimum:
    """Step until the squared distance to the minimum, in standard errors, is under `tolerance`.

    `curvature` is only ever asked about the point that `objective` was last given.
    """
    point = start
    value, gradient = objective(point)
    stuck = np.zeros(np.shape(value), bool)
    for steps in range(1, MAX_STEPS + 1):
        hessian = curvature(point)
        step = _full_step(hessian, gradient)
        distance = -(gradient * step).sum(-1)
        finished = stuck | (distance < tolerance)
        if finished.all():
            converged = bool((distance < max(tolerance, 1e-4)).all())
            return Minimum(point + step * ~stuck[..., None], steps, converged, hessian)

        # Halve each step until it gains at least half of what the parabola promises.
        length = ~finished * _LONGEST / np.abs(step).max(-1, initial=_LONGEST)
        noise = 1e-13 * (1 + np.abs(value))
        while True:
            trial = point + length[..., None] * step
            new_value, gradient = objective(trial)
            too_far = (length > 0) & ~(new_value <= value - length * distance / 4 + noise)
            if not too_far.any():
                break
            stuck = stuck | (too_far & (length < 2 * _SHORTEST))
            length = np.where(too_far, length / 2, length) * ~stuck
        point, value = trial, new_value
    return Minimum(point, MAX_STEPS, False, hessian)


def _full_step(hessian: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    # Rules that overlap, under a very wide prior, would leave the Hessian singular to rounding.
    steadied = hessian * (1 + 1e-13 * np.eye(gradient.shape[-1]))
    return -np.linalg.solve(steadied, gradient[..., None])[..., 0]
