"""Dealing calibration rows into folds, so that each can be scored by a fit that never saw it."""

import heapq
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

FOLDS = 10


class Fold(NamedTuple):
    held_out: Tensor  # the numbers of its rows
    others: Tensor  # rows to learn from instead: equally many for every fold


def deal(groups: np.ndarray, prints: Tensor, folds: int) -> list[Fold]:
    """Folds of about equal size that split no group.

    Rows are listed in the order of their fingerprints, so that no fit depends on the data's order.
    """
    sizes = np.bincount(groups)
    fold_of_group = _balanced(sizes, min(folds, len(sizes)))
    order = prints.argsort(stable=True)
    fold_of_row = torch.from_numpy(fold_of_group[groups])[order]
    learned_rows = len(order) - int(fold_of_row.bincount().max())
    return [
        Fold(order[fold_of_row == fold], order[fold_of_row != fold][:learned_rows])
        for fold in range(int(fold_of_group.max()) + 1)
    ]


def most_typical(folds: list[Fold], unseen: Tensor) -> int:
    """The fold whose held-out scores are in the middle of all folds'. `unseen` is (parts, rows).

    New rows are ranked among the scores of all folds. So the fit that scores them should be neither
    one that lacks a whole class, nor one that happens to score every row low.
    """
    scores = unseen.nan_to_num(-math.inf)
    rows_as_high = scores.shape[1] - torch.searchsorted(scores.sort().values, scores)
    surprisals = -rows_as_high.double().log().mean(0)
    medians = torch.stack([surprisals[fold.held_out].median() for fold in folds])
    return int(medians.median(0).indices)


def _balanced(sizes: np.ndarray, folds: int) -> np.ndarray:
    """Each group goes to the fold that is smallest so far, the largest groups first."""
    smallest = [(0, fold) for fold in range(folds)]
    fold_of_group = np.empty(len(sizes), np.int64)
    for group in np.argsort(-sizes, kind="stable").tolist():
        rows, fold = smallest[0]
        fold_of_group[group] = fold
        heapq.heapreplace(smallest, (rows + int(sizes[group]), fold))
    return fold_of_group
