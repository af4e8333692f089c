"""What a few known outliers say about the parts: which to drop, and how to weigh the rest."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mlnood.detector.fusion import Hypothesis
from mlnood.metrics import auroc

_CLIP = 12.0  # nats; larger surprisals are extrapolated, and would sway the fit
_PRIOR_SCALE = 2.0  # of each weight
_BASES_APART = 1.0  # the scale of a base's weight about the mean of the bases' weights
_MOST_ROWS = 4000  # of each side


class Examples(NamedTuple):
    surprisals: np.ndarray  # (parts, rows)
    conflict: np.ndarray

    @property
    def features(self) -> np.ndarray:
        """(parts + 1, rows), from rows that are evenly spread if there are many."""
        step = math.ceil(len(self.conflict) / _MOST_ROWS)
        return np.vstack([self.surprisals, self.conflict])[:, ::step]


def below_chance(inliers: Examples, kinds: Iterable[Examples]) -> set[int]:
    """The parts that find every kind of outlier more usual than the inliers; never all of them."""
    best = np.max([auroc(inliers.surprisals, kind.surprisals).numpy() for kind in kinds], 0)
    return set(np.flatnonzero((best < 0.5) & (best < best.max())).tolist())


def learn_hypothesis(
    name: str, inliers: Examples, outliers: Examples, has_rules: bool, dropped: set[int]
) -> Hypothesis:
    """The log-odds of being such an outlier, by logistic regression with no negative weight.

    A regression does not aim at the ranking, so the rules alone and the bases alone are fitted too,
    and the one that ranks these outliers best is taken.
    """
    usual, odd = inliers.features, outliers.features
    bases = len(inliers.surprisals) - has_rules
    kept = [part for part in range(len(inliers.surprisals)) if part not in dropped]
    choices = [kept]
    if has_rules and bases in kept:
        conflict = bases + 1
        choices = [[bases], kept[:-1], [*kept, conflict]]
    fits = [_logistic(usual, odd, free, bases) for free in choices if free]
    weights, offset = max(fits, key=lambda fit: float(auroc(fit[0] @ usual, fit[0] @ odd)))
    return Hypothesis(name, weights[:-1].tolist(), float(weights[-1]), offset)


def _logistic(
    inliers: np.ndarray, outliers: np.ndarray, free: list[int], bases: int
) -> tuple[np.ndarray, float]:
    """Weights for the `free` features, and the offset. Both sides count equally."""
    from scipy.optimize import minimize
    from scipy.special import expit

    usual, odd = inliers[free].clip(max=_CLIP), outliers[free].clip(max=_CLIP)
    inlier_weight = odd.shape[1] / usual.shape[1]
    is_base = np.array(free) < bases
    about_mean = np.diag(is_base * 1.0) - np.outer(is_base, is_base) / max(is_base.sum(), 1)
    precision = np.eye(len(free)) / _PRIOR_SCALE**2 + about_mean / _BASES_APART**2

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights, offset = point[:-1], point[-1]
        low, high = weights @ usual + offset, weights @ odd + offset
        misfit = inlier_weight * np.logaddexp(0, low).sum() + np.logaddexp(0, -high).sum()
        push, pull = inlier_weight * expit(low), expit(-high)
        gradient = np.r_[usual @ push - odd @ pull + precision @ weights, push.sum() - pull.sum()]
        return misfit + weights @ precision @ weights / 2, gradient

    start = np.r_[np.full(len(free), 0.2), -1]
    # The least weight is not quite zero, so that the parts' order is never lost altogether.
    bounds = [(1e-3, None)] * len(free) + [(None, None)]
    found = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x
    weights = np.zeros(len(inliers))
    weights[free] = found[:-1]
    return weights, float(found[-1])
