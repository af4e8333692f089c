"""Dealing calibration rows into folds, so that each can be scored by a fit that never saw it."""

import heapq
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

FOLDS = 10


class Fold(NamedTuple):
    held_out: Tensor  # the numbers of its rows
    others: Tensor  # rows to learn from instead: equally many for every fold


def deal(groups: np.ndarray, prints: Tensor, classes: Tensor) -> list[Fold]:
    """Folds of about equal size that split no group. The first is the one that can best be spared.

    Rows are listed in the order of their fingerprints, so that no fit depends on the data's order.
    """
    sizes = np.bincount(groups)
    fold_of_group = _balanced(sizes, min(FOLDS, len(sizes)))
    order = prints.argsort(stable=True)
    fold_of_row = torch.from_numpy(fold_of_group[groups])[order]
    learned_rows = len(order) - int(fold_of_row.bincount().max())
    folds = [
        Fold(order[fold_of_row == fold], order[fold_of_row != fold][:learned_rows])
        for fold in range(int(fold_of_group.max()) + 1)
    ]
    return sorted(folds, key=lambda fold: -len(classes[fold.others].unique()))


def _balanced(sizes: np.ndarray, folds: int) -> np.ndarray:
    """Each group goes to the fold that is smallest so far, the largest groups first."""
    smallest = [(0, fold) for fold in range(folds)]
    fold_of_group = np.empty(len(sizes), np.int64)
    for group in np.argsort(-sizes, kind="stable").tolist():
        rows, fold = smallest[0]
        fold_of_group[group] = fold
        heapq.heapreplace(smallest, (rows + int(sizes[group]), fold))
    return fold_of_group
