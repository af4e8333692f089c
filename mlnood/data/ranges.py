"""Consecutive ranges of different lengths, such as the boxes of each image."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np


def spread(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the ranges with these starts and counts, end to end: whose each element is, and it."""
    owner = np.repeat(np.arange(len(counts)), counts)
    elements = (starts - np.cumsum(counts) + counts).take(owner)
    elements += np.arange(len(owner))
    return owner, elements


def runs(costs: np.ndarray, budget: int) -> Iterable[tuple[int, int]]:
    """Consecutive runs, each of which passes the budget by at most its last item."""
    spent_before = np.cumsum(costs) - costs
    starts = np.flatnonzero(np.diff(spent_before // budget, prepend=-1))
    return pairwise([*starts.tolist(), len(costs)])


def first_largest(values: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """Where the largest value of each owner first stands. Owners count from 0, without gaps."""
    largest = np.full(owner.max(initial=-1) + 1, -np.inf)
    np.maximum.at(largest, owner, values)
    places = np.flatnonzero(values == largest[owner])
    return places[np.unique(owner[places], return_index=True)[1]]
