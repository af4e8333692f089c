"""The recommended refinement: average each row's score with those of the rows that resemble it.

Outliers from one source resemble each other, while an inlier with a high score sits among inliers
with low ones. Averaging over a neighbour graph therefore lifts the first and lowers the second.
"""

import math
from typing import Any

import torch
from torch import Tensor

from mlnood.testtime.batch import checked, pooled
from mlnood.testtime.graph import Graph

WALK_STEPS = 3
_PROTECTED_ROWS, _PROTECTED_SHARE = 40, 0.04  # of the highest scorers, whichever is fewer
FEWEST_ROWS = 16  # below this, a graph says nothing


def refine(features: Any, scores: Any, reference: tuple[Any, Any] | None = None) -> Tensor:
    """Refined scores, which keep the order of `scores` where the features do not bear them out.

    `reference` is (features, scores) of rows known to be in distribution. Only the order of the
    scores is used, and the results, which are positive, compare only within one call.
    """
    features, scores = checked(features, scores)
    batch_rows = len(scores)
    if reference is not None:
        features, scores = pooled(features, scores, reference, "reference")
    all_rows = len(scores)
    ranks = _mid_ranks(scores)
    own = _sharpened_surprisals(ranks)
    if all_rows < FEWEST_ROWS:
        return own[:batch_rows]

    graph = Graph(features)
    smoothed = _walk_average(graph, own)
    if all_rows > batch_rows:
        smoothed = smoothed * _reference_discount(graph, own, smoothed, batch_rows)
    smoothed_weight = _neighbour_agreement(graph, ranks)
    # A row's own score always counts a little, and more where its neighbours are few and far.
    own_weight = 1 - smoothed_weight + 128 / all_rows
    refined = smoothed_weight * smoothed + own_weight * own
    return _keeping_the_highest(refined, ranks)[:batch_rows]


def _mid_ranks(scores: Tensor) -> Tensor:
    """Strictly between 0 and 1. Equal scores share the middle of their ranks."""
    _, group, counts = scores.unique(return_inverse=True, return_counts=True)
    middles = counts.cumsum(0) - counts.double() / 2
    return middles[group] / len(scores)


def _sharpened_surprisals(ranks: Tensor) -> Tensor:
    """Surprisal within the batch, raised to a power so that the tail leads an average."""
    surprisals = -torch.log1p(-ranks)
    return surprisals**1.5


def _keeping_the_highest(refined: Tensor, ranks: Tensor) -> Tensor:
    """Lifts each of the highest scorers back to about the place that it had.

    Such a row may be an outlier that only the score can see, as a recoloured sign is among ordinary
    ones. Further down, a row may fall ever more freely.
    """
    rows = len(refined)
    places = rows * (1 - ranks) - 0.5  # from 0 at the top
    protected = min(_PROTECTED_ROWS, _PROTECTED_SHARE * rows)
    lowest_places = places * (1 + (places / protected) ** 4)
    falling = refined.sort(descending=True).values
    return refined.maximum(falling[lowest_places.round().clamp(max=rows - 1).long()])


def _walk_average(graph: Graph, values: Tensor) -> Tensor:
    """The mean of `values` at the end of a short random walk. An unlinked row keeps its own."""
    self_link = 0.03 * graph.degree.mean().clamp_min(1)
    for _ in range(WALK_STEPS):
        values = (graph.neighbour_sums(values) + self_link * values) / (graph.degree + self_link)
    return values


def _reference_discount(graph: Graph, own: Tensor, smoothed: Tensor, batch_rows: int) -> Tensor:
    """A factor that marks a row down as far as known inliers supply its smoothed value.

    Where all rows are inliers, the reference supplies its fair share and the factor is 1/e; where
    none are, it is 1. The reference's rows follow the batch's.
    """
    own_of_reference = own.clone()
    own_of_reference[:batch_rows] = 0
    supplied_share = _walk_average(graph, own_of_reference) / smoothed
    fair_share = max(1 - batch_rows / len(own), 0.1)  # so that one known row cannot clear a region
    return torch.exp(-supplied_share / fair_share)


def _neighbour_agreement(graph: Graph, ranks: Tensor) -> float:
    """From 0 to 1: whether the neighbours of the √n highest scorers score high too.

    Their mean rank is 0.5 if the features are blind to what the score has seen, as they may be to
    a broken rule, and above 0.7 on every real batch tried. Smoothing would then only dilute it.
    """
    threshold = ranks.kthvalue(len(ranks) - math.isqrt(len(ranks))).values
    highest = (ranks >= threshold) & (ranks > ranks.min()) & (graph.degree > 0)
    if not highest.any():
        return 0.0
    neighbour_ranks = graph.neighbour_sums(ranks)[highest] / graph.degree[highest]
    agreement = (neighbour_ranks.mean().item() - 0.55) / 0.1  # 0 at 0.55, and 1 at 0.65
    return min(max(agreement, 0.0), 1.0)
