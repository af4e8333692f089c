"""The probability of each state of a box given its scene, under P(z) ∝ q(z) exp(−Σ w v(z)).

A small cluster has its worlds listed. A larger one gets belief propagation, which is exact if its
links form no loop, and approximate otherwise.
"""

from dataclasses import replace

import numpy as np

from mlnood.mln.scenes.clusters import Clusters, States, deciding, largest, log_sums
from mlnood.mln.scenes.diagrams import ENDS, Diagrams

_FIRMEST = 30  # nats; past that, rounding would drown what a message says
_ROUNDS, _SETTLED = 150, 1e-9


def posterior(
    diagrams: Diagrams, weights: np.ndarray, states: States
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The possible states of the linked boxes, the probability of each, and whether that is exact.

    `weights` are those of the groundings.
    """
    diagrams, weights = deciding(diagrams, weights)
    merged, stand_in = states.merged(diagrams.link_box, log_sums)
    clusters = Clusters.of(diagrams, weights, merged)
    chance, exact = np.zeros(len(stand_in)), np.ones(len(stand_in), bool)
    for listed, is_in, log_weight in clusters.listings():
        weight = np.exp(log_weight - log_weight.max(1, keepdims=True))
        of_worlds = weight / weight.sum(1, keepdims=True)
        chance[listed.state] = (of_worlds[listed.of_state] * is_in).sum(1)
    if not clusters.is_small.all():
        large = _without_single_links(clusters, ~clusters.is_small)
        is_tree = _are_trees(large)[large.of_state]
        _propagate(large, chance, exact)
        exact[large.state] &= is_tree

    is_solved = np.zeros(len(stand_in), bool)
    is_solved[clusters.state] = True
    own = np.flatnonzero(is_solved[stand_in])
    share = np.exp(states.log_weight[own] - merged.log_weight[stand_in[own]])
    return own, share * chance[stand_in[own]], exact[stand_in[own]]


def _without_single_links(clusters: Clusters, is_kept: np.ndarray) -> Clusters:
    """Some clusters, in which a grounding with one link has become part of its state's weight."""
    diagrams = clusters.diagrams
    is_single = np.bincount(diagrams.link_grounding) == 1
    node = diagrams.root[is_single] - ENDS
    costs = clusters.weights[is_single] * (diagrams.high[node] - diagrams.low[node])
    by_state = np.bincount(clusters.link_state[diagrams.link[node]], costs, len(clusters.state))
    return replace(clusters, log_weight=clusters.log_weight - by_state).only(is_kept, ~is_single)[0]


def _edges(clusters: Clusters) -> np.ndarray:
    """For each link, a number that it shares with its grounding's other links to the same box."""
    diagrams = clusters.diagrams
    if diagrams.absent is None:
        return np.arange(len(clusters.link_state))
    keys = diagrams.link_grounding * clusters.boxes + clusters.box[clusters.link_state]
    return np.unique(keys, return_inverse=True)[1]


def _are_trees(clusters: Clusters) -> np.ndarray:
    edge, count = _edges(clusters), len(clusters)
    of_edge = np.zeros(edge.max(initial=-1) + 1, np.int64)
    of_edge[edge] = clusters.of_state[clusters.link_state]
    vertices = np.bincount(clusters.of_box) + np.bincount(clusters.of_grounding, minlength=count)
    return np.bincount(of_edge, minlength=count) < vertices


def _propagate(clusters: Clusters, chance: np.ndarray, is_settled: np.ndarray) -> None:
    """Write the probability of each state, and whether its cluster's messages came to rest.

    All messages change at once, so that the order of the boxes plays no part.
    """
    graph, messages = _Graph(clusters), np.zeros(len(clusters.link_state))
    pace, last_change = np.ones(len(clusters)), np.full(len(clusters), np.inf)
    for rounds_left in reversed(range(_ROUNDS)):
        step = graph.next_messages(messages) - messages
        change = np.bincount(graph.of_link, np.abs(step), len(pace))
        # Whole steps are quickest, but swing between rival boxes.
        pace[change > 0.7 * last_change] = 0.5
        messages += step * pace.take(graph.of_link)
        last_change, is_moving = change, change > _SETTLED
        if rounds_left and graph.links[is_moving].sum() > 0.6 * len(messages):
            continue
        chance[clusters.state] = graph.beliefs(messages)
        is_settled[clusters.state] = ~is_moving[clusters.of_state]
        if not is_moving.any():
            return
        clusters, links = clusters.only(is_moving)
        graph, messages = _Graph(clusters), messages[links]
        pace, last_change = pace[is_moving], change[is_moving]


class _Graph:
    """A message is what a grounding adds to the log-weight of a linked state."""

    def __init__(self, clusters: Clusters) -> None:
        self._clusters, diagrams = clusters, clusters.diagrams
        self.of_link = clusters.of_state[clusters.link_state]
        self.links = np.bincount(self.of_link, minlength=len(clusters))
        self._link_box = clusters.box[clusters.link_state]
        weights = clusters.weights.clip(-_FIRMEST, _FIRMEST)
        self._if_false = np.exp(-weights)[diagrams.link_grounding]
        self._is_linked = np.bincount(clusters.link_state, minlength=len(clusters.state)) > 0
        self._edge = None
        if diagrams.absent is not None:
            self._edge = _edges(clusters)
            linked = np.bincount(clusters.box, self._is_linked)[self._link_box]
            self._leaves_some_out = self._by_edge(np.ones(len(linked))) < linked

    def _by_edge(self, of_links: np.ndarray) -> np.ndarray:
        """For each link, the sum over its grounding's links to the same box."""
        return of_links if self._edge is None else np.bincount(self._edge, of_links)[self._edge]

    def beliefs(self, messages: np.ndarray) -> np.ndarray:
        box, boxes = self._clusters.box, self._clusters.boxes
        received = np.bincount(self._clusters.link_state, messages, len(box))
        logs = self._clusters.log_weight + received
        weight = np.exp(logs - largest(logs, box, boxes).take(box))
        return weight / np.bincount(box, weight).take(box)

    def _without_own_messages(self, messages: np.ndarray) -> np.ndarray:
        """The probability at each link, as the other groundings have it."""
        box, beliefs = self._clusters.box, self.beliefs(messages)
        own = beliefs.take(self._clusters.link_state)
        others = np.bincount(box, beliefs * ~self._is_linked).take(self._link_box)
        if self._edge is not None:
            linked = np.bincount(box, beliefs * self._is_linked).take(self._link_box)
            others += self._leaves_some_out * (linked - self._by_edge(own)).clip(min=0)
        own /= np.exp(messages)
        others += self._by_edge(own)
        return np.divide(own, others, out=own)

    def next_messages(self, messages: np.ndarray) -> np.ndarray:
        diagrams, real = self._clusters.diagrams, self._without_own_messages(messages)
        false, slopes = diagrams.with_slopes(real)
        if_absent = false.take(diagrams.link_grounding) - self._by_edge(real * slopes)
        return np.log(self._factor(if_absent + slopes) / self._factor(if_absent))

    def _factor(self, false: np.ndarray) -> np.ndarray:
        """The mean of exp(−w v), where v is 1 with this probability."""
        false = false.clip(0, 1)
        return 1 - false + false * self._if_false
