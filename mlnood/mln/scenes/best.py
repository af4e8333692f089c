"""The most probable world of each scene: the one with the least Σ w v(z) − log q(z).

Small clusters have their worlds listed. In the others, a state is ruled out if another of its box
is better whatever the rest are. The rules are then grounded again, which leaves smaller clusters.
What is left when that no longer helps goes to integer programming.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from mlnood.data.ranges import first_largest
from mlnood.mln.scenes.clusters import Clusters, States, deciding, largest
from mlnood.mln.scenes.diagrams import ENDS, Groundings
from mlnood.mln.scenes.facts import Facts

SECONDS = 10.0  # for each attempt to solve a cluster by integer programming
_LAST_SECONDS = 60.0  # for finding any world that keeps the hard rules, if that attempt found none
_INFEASIBLE = 2  # scipy's status
_HARD = 1e9  # which no cluster's other costs add up to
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
    costs, weights = -states.log_weight, np.where(np.isinf(weights), _HARD, weights)
    exact, doubts_before = np.ones(boxes, bool), np.inf
    while True:
        is_possible = states.log_weight > -np.inf
        doubts = is_possible.sum() - boxes
        is_last = doubts > (1 - _WORTH_ANOTHER_ROUND) * doubts_before
        chance = is_possible / np.bincount(states.box, is_possible, boxes)[states.box]
        is_done = True
        for groundings in ground(chance[: states.variants]):
            is_done &= _narrow(groundings, weights, states, exact, is_last)
        if is_done:
            break
        doubts_before = doubts
    # Of equals take the absence, as the hard reading does at a score of 0.5.
    order = np.roll(np.arange(len(costs)), boxes)
    chosen = order[first_largest(states.log_weight[order], states.box[order])]
    is_chosen = np.bincount(chosen, minlength=len(costs)) > 0
    return Best(is_chosen[: states.variants], costs[chosen], exact)


def _narrow(
    groundings: Groundings, weights: np.ndarray, states: States, exact: np.ndarray, is_last: bool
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
            is_chosen, exact[states.box[one.state]] = _programmed(one)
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


def _programmed(cluster: Clusters) -> tuple[np.ndarray, bool]:
    """Which states make up the best world that is found, and whether it is the best.

    Beside a variable for each state, there is one for each way out of each node. A unit flows from
    each root to an end, along the ways that the states allow. On a tree this needs no branching.
    """
    from scipy.optimize import Bounds, milp

    diagrams, states = cluster.diagrams, len(cluster.state)
    weights = np.tile(cluster.weights[diagrams.link_grounding[diagrams.link]], 2)
    ends_false = np.concatenate([diagrams.high, diagrams.low]) == 1
    costs = np.append(-cluster.log_weight, weights * ends_false)
    is_hard = np.append(np.zeros(states, bool), ends_false & (weights == _HARD))
    soft_costs, constraints = np.where(is_hard, 0, costs), _constraints(cluster)

    def solve(costs: np.ndarray, is_allowed: np.ndarray | bool, seconds: float) -> Any:
        settings = {"constraints": constraints, "bounds": Bounds(0, 1.0 * is_allowed)}
        # Most optima are whole even where they need not be, and are then found much sooner.
        found = milp(costs, **settings, options={"time_limit": seconds, "presolve": False})
        if found.success and np.allclose(found.x, found.x.round()):
            return found
        options = {"time_limit": seconds, "mip_rel_gap": 0}
        return milp(costs, **settings, integrality=np.arange(len(costs)) < states, options=options)

    found = solve(soft_costs, ~is_hard, SECONDS)
    is_exact = found.success
    if found.x is None and found.status != _INFEASIBLE:  # out of time, so take any world
        found = solve(np.zeros(len(costs)), ~is_hard, _LAST_SECONDS)
    if found.status == _INFEASIBLE:  # none keeps the hard rules, so break as few as can be
        found = solve(np.where(is_hard, 1 + np.abs(soft_costs).sum(), costs), True, SECONDS)
        is_exact = found.success
    merit = cluster.log_weight if found.x is None else found.x[:states]
    return np.bincount(first_largest(merit, cluster.box), minlength=states) > 0, is_exact


def _constraints(cluster: Clusters) -> Any:
    """On the states, then the ways to `high`, and then the ways to `low`."""
    from scipy import sparse
    from scipy.optimize import LinearConstraint

    def ones_at(rows: np.ndarray, height: int) -> Any:
        """A matrix with a one in each column."""
        places = rows, np.arange(len(rows))
        return sparse.csr_array((np.ones(len(rows)), places), (height, len(rows)))

    diagrams = cluster.diagrams
    nodes, links = len(diagrams.low), len(cluster.link_state)
    state_of_link = ones_at(cluster.link_state, len(cluster.state)).T
    nodes_of_link, leaving = ones_at(diagrams.link, links), sparse.eye_array(nodes)
    by_high, by_low = (ones_at(to, ENDS + nodes)[ENDS:] for to in (diagrams.high, diagrams.low))
    starts = np.bincount(diagrams.root - ENDS, minlength=nodes)
    matrix = sparse.block_array(
        [
            [ones_at(cluster.box, cluster.boxes), None, None],  # a box is in one state
            [None, leaving - by_high, leaving - by_low],  # what reaches a node leaves it
            [-state_of_link, nodes_of_link, None],  # to `high` only if the link's state holds
            [state_of_link, None, nodes_of_link],  # and to `low` only if it does not
        ]
    )
    upper = np.concatenate([np.ones(cluster.boxes), starts, np.zeros(links), np.ones(links)])
    lower = np.append(upper[: cluster.boxes + nodes], np.full(2 * links, -np.inf))
    return LinearConstraint(sparse.csc_matrix(matrix), lower, upper)
