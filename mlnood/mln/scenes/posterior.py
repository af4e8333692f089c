"""P(a box is real | its scene), under P(z) ∝ q(z) exp(−Σ w v(z)).

Doubtful boxes that groundings link form a cluster. A small cluster has its worlds listed. A larger
one gets belief propagation, which is exact if its links form no loop, and approximate otherwise.
"""

import numpy as np

from mlnood.data.ranges import runs
from mlnood.memory import CACHED
from mlnood.mln.scenes.diagrams import Diagrams

MOST_LISTED = 10  # boxes of a cluster
_FIRMEST = 30  # nats; past that, rounding would drown what a message says
_ROUNDS, _SETTLED = 150, 1e-9


def posterior(
    diagrams: Diagrams, weights: np.ndarray, log_odds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The linked boxes, the probability of each, and whether that is exact.

    `weights` are those of the groundings, and `log_odds` those of all boxes before the rules.
    """
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components
    from scipy.special import softmax

    boxes, link_box = np.unique(diagrams.link_box, return_inverse=True)
    if not len(boxes):
        return boxes, np.zeros(0), np.zeros(0, bool)
    prior, nodes = log_odds[boxes], len(boxes) + len(weights)
    ends = link_box, len(boxes) + diagrams.link_grounding
    graph = sparse.coo_array((np.ones(len(link_box), bool), ends), shape=(nodes, nodes))
    clusters, cluster_of = connected_components(graph, directed=False)
    of_box, of_grounding = cluster_of[: len(boxes)], cluster_of[len(boxes) :]
    sizes = np.bincount(of_box, minlength=clusters)
    is_tree = np.bincount(of_box[link_box], minlength=clusters) < np.bincount(cluster_of)

    real, exact = np.zeros(len(boxes)), sizes[of_box] <= MOST_LISTED
    if not exact.all():
        real, change = _propagated(diagrams, weights, prior, link_box, ~exact)
        is_moving = np.bincount(of_box, change > _SETTLED, clusters) > 0
        exact |= (is_tree & ~is_moving)[of_box]

    by_cluster = np.argsort(of_box, kind="stable")
    first = np.cumsum(sizes) - sizes
    place = np.empty(len(boxes), np.int64)
    place[by_cluster] = np.arange(len(boxes)) - first[of_box[by_cluster]]
    bit_of_link = 1 << place[link_box].clip(max=MOST_LISTED)
    for size in range(1, MOST_LISTED + 1):
        alike = np.flatnonzero(sizes == size)
        members = by_cluster[first[alike, None] + np.arange(size)]
        worlds = (np.arange(2**size)[:, None] >> np.arange(size)) & 1
        log_weight = prior[members] @ worlds.T
        groundings = np.flatnonzero(sizes[of_grounding] == size)
        for start, stop in runs(np.full(len(groundings), len(worlds)), CACHED):
            some = groundings[start:stop]
            costs = weights[some, None] * diagrams.false_in(some, bit_of_link, len(worlds))
            np.subtract.at(log_weight, np.searchsorted(alike, of_grounding[some]), costs)
        if len(alike):
            real[members] = softmax(log_weight, axis=1) @ worlds
    return boxes, real.clip(0, 1), exact


def _propagated(
    diagrams: Diagrams,
    weights: np.ndarray,
    prior: np.ndarray,
    link_box: np.ndarray,
    is_wanted: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each box's probability, and how far its messages last moved.

    All messages change at once, so that the order of the boxes plays no part.
    """
    from scipy.special import expit

    if_false = np.exp(-weights.clip(-_FIRMEST, _FIRMEST))[diagrams.link_grounding]

    def log_factor(false: np.ndarray) -> np.ndarray:
        false = false.clip(0, 1)
        return np.log(1 - false + false * if_false)

    messages, belief = np.zeros(len(link_box)), prior
    for _ in range(_ROUNDS):
        real = expit(belief[link_box] - messages)
        false, slopes = diagrams.with_slopes(real)
        if_absent = false[diagrams.link_grounding] - real * slopes
        step = log_factor(if_absent + slopes) - log_factor(if_absent) - messages
        messages += step / 2  # whole steps would swing between rival boxes
        belief = prior + np.bincount(link_box, messages)
        change = np.bincount(link_box, np.abs(step))
        if change[is_wanted].max() <= _SETTLED:
            break
    return expit(belief), change
