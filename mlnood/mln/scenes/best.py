"""The most probable world of each scene: the one with the least Σ w v(z) − log q(z).

Small clusters have their worlds listed. In the others, a state is ruled out if another of its box
is better whatever the rest are. The rules are then grounded again, which leaves smaller clusters.
What is left when that no longer helps goes to integer programming.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from mlnood.data.ranges import first_largest
from mlnood.errors import TooWideError
from mlnood.mln.scenes.clusters import Clusters, States, deciding, largest
from mlnood.mln.scenes.diagrams import Groundings
from mlnood.mln.scenes.facts import Facts
from mlnood.mln.scenes.programming import HARD, best_states

_WORTH_ANOTHER_ROUND = 0.1  # the share of the doubts that a round has to remove


class Best(NamedTuple):
    """By variant `is_real`; by box its part of −log q, and whether no world is better for sure."""

    is_real: np.ndarray
    cost: np.ndarray
    exact: np.ndarray


def best_world(
    facts: Facts,
    ground: Callable[[np.ndarray], Iterable[Groundings]],
    weights: np.ndarray,
    temperature: float = 1,
) -> Best:
    """`ground` takes the probability of each variant. Hard rules have infinite weights."""
    states, boxes = States.of(facts, temperature), len(facts.order)
    # A box that is absent keeps its likeliest values, so that without rules nothing changes.
    states.log_weight[states.variants :] += np.log(facts.share[facts.likeliest()])
    costs, weights = -states.log_weight, np.where(np.isinf(weights), HARD, weights)
    exact, doubts_before = np.ones(boxes, bool), np.inf
    while True:
        is_possible = states.log_weight > -np.inf
        doubts = is_possible.sum() - boxes
        is_last = doubts > (1 - _WORTH_ANOTHER_ROUND) * doubts_before
        chance = is_possible / np.bincount(states.box, is_possible, boxes)[states.box]
        is_done = True
        for groundings in ground(chance[: states.variants]):
            is_done &= _narrow(facts, groundings, weights, states, exact, is_last)
        if is_done:
            break
        doubts_before = doubts
    # Of equals take the absence, as the hard reading does at a score of 0.5.
    order = np.roll(np.arange(len(costs)), boxes)
    chosen = order[first_largest(states.log_weight[order], states.box[order])]
    is_chosen = np.bincount(chosen, minlength=len(costs)) > 0
    return Best(is_chosen[: states.variants], costs[chosen], exact)


def _narrow(
    facts: Facts,
    groundings: Groundings,
    weights: np.ndarray,
    states: States,
    exact: np.ndarray,
    is_last: bool,
) -> bool:
    """Make some states impossible, and say whether that has solved all of these clusters."""
    diagrams, weights = deciding(groundings.diagrams, weights[groundings.rule])
    merged, stand_in = states.merged(diagrams.link_box, largest)
    clusters = Clusters.of(diagrams, weights, merged)
    is_out = np.zeros(len(stand_in), bool)
    for listed, is_in, log_weight in clusters.listings():
        is_out[listed.state] = ~is_in[np.arange(len(is_in)), log_weight.argmax(1)[listed.of_state]]
    large, _ = clusters.only(~clusters.is_small)
    if is_last:
        for number in range(len(large)):
            one, _ = large.only(np.arange(len(large)) == number)
            boxes = states.box[one.state]
            try:
                is_chosen, exact[boxes] = best_states(one)
            except TooWideError as error:
                image = facts.scenes.place(facts.image_of_box[boxes[0]])
                raise TooWideError(f"{image}: {error}") from None
            is_out[one.state] = ~is_chosen
    else:
        is_out[large.state] = _are_dominated(large)
    states.log_weight[is_out[stand_in]] = -np.inf
    return is_last or not len(large)


def _are_dominated(clusters: Clusters) -> np.ndarray:
    """For each state, whether another of its box is better whatever the other boxes are."""
    diagrams, states = clusters.diagrams, len(clusters.state)
    high, links = diagrams.high, len(clusters.link_state)
    absent = diagrams.low if diagrams.absent is None else diagrams.absent
    can_break = (high != 0) & (absent != 1) & (high != absent)
    can_mend = (high != 1) & (absent != 0) & (high != absent)
    # By how much each link's state, in place of an absence, can change the false groundings.
    most = 1.0 * (np.bincount(diagrams.link, can_break, links) > 0)
    least = -1.0 * (np.bincount(diagrams.link, can_mend, links) > 0)
    is_single = (np.bincount(diagrams.link_grounding) == 1)[diagrams.link_grounding]
    most[is_single] = least[is_single] = (most + least)[is_single]

    costs = clusters.weights[diagrams.link_grounding] * np.stack([least, most])
    at_best = clusters.log_weight - np.bincount(clusters.link_state, costs.min(0), states)
    at_worst = clusters.log_weight - np.bincount(clusters.link_state, costs.max(0), states)
    return at_best < largest(at_worst, clusters.box, clusters.boxes)[clusters.box]
