"""The recommended refinement: share each row's evidence with the rows that resemble it.

Outliers from one source resemble each other, while an inlier with a high score sits among inliers
with low ones. Averaging over a neighbour graph therefore lifts the first and lowers the second.
"""

import math
from typing import Any

import torch
from torch import Tensor

from mlnood.errors import DataError
from mlnood.testtime.batch import check_width, checked
from mlnood.testtime.graph import Graph

HOPS = 3
FEWEST = 16  # rows below which a graph says nothing


def refine(features: Any, scores: Any, reference: tuple[Any, Any] | None = None) -> Tensor:
    """Refined scores, which keep the order of `scores` where the features do not bear them out.

    `reference` is (features, scores) of rows known to be in distribution. Only the order of the
    scores is used, and the results, which are positive, compare only within one call.
    """
    z, s = checked(features, scores)
    rows = len(z)
    if reference is not None:
        z, s = pooled(z, s, reference, "reference")
    own = evidence(s)
    if len(z) < FEWEST:
        return own[:rows]

    graph = Graph(z)
    shared = diffuse(graph, own)
    if len(z) > rows:
        # Discount evidence that known inliers account for. Where all rows are inliers, the
        # reference supplies its fair share and the factor is 1/e; where none are, it is 1.
        known = diffuse(graph, own * (torch.arange(len(z), device=z.device) >= rows))
        fair_share = max(1 - rows / len(z), 0.1)  # so that one known row cannot clear a region
        shared = shared * torch.exp(-known / shared / fair_share)
    weight = trust(graph, s)
    # A row's own score always counts a little, and more where its neighbours are few and far.
    return (weight * shared + (1 - weight + max(0.02, 128 / len(z))) * own)[:rows]


def pooled(features: Tensor, scores: Tensor, more: Any, name: str) -> tuple[Tensor, Tensor]:
    """A checked batch with the pair `more` appended."""
    if not isinstance(more, tuple | list) or len(more) != 2:
        raise DataError(f"{name} must be a pair: (features, scores) of in-distribution rows")
    z, s = checked(more[0], more[1], f"{name} ")
    check_width(features.shape[1], z.shape[1], f"the {name} features")
    return torch.cat([features, z.to(features.device)]), torch.cat([scores, s.to(scores.device)])


def ranks(scores: Tensor) -> Tensor:
    """Mid-ranks, strictly between 0 and 1."""
    _, place, counts = scores.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - counts.double() / 2)[place] / len(scores)


def evidence(scores: Tensor) -> Tensor:
    """Surprisal within the batch, raised to a power so that the tail leads an average."""
    return (-torch.log1p(-ranks(scores))) ** 1.5


def diffuse(graph: Graph, values: Tensor) -> Tensor:
    """The mean of `values` at the end of a short random walk. An unlinked row keeps its own."""
    stay = 0.03 * graph.degree.mean().clamp_min(1)
    for _ in range(HOPS):
        values = (graph.sums(values) + stay * values) / (graph.degree + stay)
    return values


def trust(graph: Graph, scores: Tensor) -> float:
    """From 0 to 1: whether the neighbours of the highest scorers score high too.

    Their mean rank is 0.5 if the features are blind to what the score has seen, as they may be to
    a broken rule, and above 0.7 on every real batch tried. Smoothing would then only dilute it.
    """
    rank = ranks(scores)
    cut = rank.kthvalue(len(rank) - math.isqrt(len(rank))).values
    top = (rank >= cut) & (rank > rank.min()) & (graph.degree > 0)
    if not top.any():
        return 0.0
    support = (graph.sums(rank)[top] / graph.degree[top]).mean().item()
    return min(max((support - 0.55) / 0.1, 0.0), 1.0)
