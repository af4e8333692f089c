"""Which of some weights, or of some differences between weights, surely matter."""

import numpy as np

SURE = 0.95  # the probability at which a rule counts as supported
_LEAST_CORRELATION = 0.2  # between two weights; a smaller one may well be noise


def surely_matter(draws: np.ndarray, threshold: float, sure: float = SURE) -> np.ndarray:
    """For each variable of (..., variables), whether it is beyond the threshold on a known side.

    Two rules that stand in for each other both look needless, although one of them is needed.
    So rules are dropped one at a time, weakest first, and the rest are judged as if those weighed
    0, by regressing their draws on the dropped rule's.
    """
    weights = draws.reshape(-1, draws.shape[-1]).T.copy()
    centred = weights - weights.mean(1, keepdims=True)
    products = centred @ centred.T
    support = _support(weights, threshold)
    kept = np.ones(len(weights), bool)
    while kept.any():
        weakest = int(np.where(kept, support, np.inf).argmin())
        if support[weakest] >= sure:
            break
        kept[weakest] = False
        squares = products.diagonal().clip(min=0)
        least_product = _LEAST_CORRELATION * np.sqrt(squares * squares[weakest])
        correlated = abs(products[weakest]) > least_product
        moved = np.flatnonzero(kept & correlated & (squares[weakest] > 0))
        slopes = products[moved, weakest, None] / squares[weakest]
        weights[moved] -= slopes * weights[weakest]
        products[moved] -= slopes * products[weakest]
        products[:, moved] -= products[:, [weakest]] * slopes.T
        support[moved] = _support(weights[moved], threshold)
    return kept


def _support(weights: np.ndarray, threshold: float) -> np.ndarray:
    """The share of each row's draws that lie beyond the threshold, on its likelier side."""
    return np.maximum((weights > threshold).mean(1), (weights < -threshold).mean(1))
