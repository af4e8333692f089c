"""The best world of one cluster, by integer programming."""

from typing import Any

import numpy as np

from mlnood.data.ranges import first_largest
from mlnood.errors import TooWideError
from mlnood.mln.scenes.clusters import Clusters
from mlnood.mln.scenes.diagrams import ENDS

HARD = 1e9  # the weight of a hard rule, which no cluster's other costs add up to
SECONDS = 10.0  # for each attempt
MOST_NODES = 250_000  # in one programme; the solver takes about 4 kB for each
_FEW_NODES = 20_000  # which are solved for all at once
_ROUNDS = 20
_LAST_SECONDS = 60.0  # for finding any world that keeps the hard rules, if an attempt found none
_INFEASIBLE = 2  # scipy's status


def best_states(cluster: Clusters) -> tuple[np.ndarray, bool]:
    """Which states make up the best world that is found, and whether it is the best.

    A large cluster starts without its groundings, and gains those that cost something in the best
    world so far. Once there are no more of those, that world is also the best under all of them.
    """
    diagrams, weights = cluster.diagrams, cluster.weights
    nodes = np.bincount(diagrams.link_grounding[diagrams.link])
    is_active = np.full(len(weights), nodes.sum() <= _FEW_NODES)
    tried = []
    while True:
        is_chosen, is_solved = _solved(cluster.only(np.ones(1, bool), is_active)[0])
        is_false = diagrams.false_in(is_chosen[cluster.link_state, None])[:, 0]
        tried.append((weights @ is_false - cluster.log_weight @ is_chosen, is_chosen))
        is_new = (is_false == (weights > 0)) & ~is_active
        is_exact = is_solved and not is_new.any()
        if not is_solved or len(tried) >= _ROUNDS:  # from here on, only see to the hard rules
            is_new &= weights == HARD
        is_wanted = _heaviest(is_active | is_new, weights, nodes)
        if not (is_wanted & is_new).any():
            return min(tried, key=lambda each: each[0])[1], is_exact
        is_active = is_wanted


def _heaviest(is_wanted: np.ndarray, weights: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """As many of the wanted groundings as fit into one programme."""
    order = np.argsort(-np.abs(weights), kind="stable")
    fits = np.empty(len(order), bool)
    fits[order] = np.cumsum((nodes * is_wanted)[order]) <= MOST_NODES
    if (is_wanted & ~fits & (weights == HARD)).any():
        raise TooWideError(
            f"the hard rules need more than {MOST_NODES:,} steps to find the most probable "
            "world; drop low scores, or use another reading"
        )
    return is_wanted & fits


def _solved(cluster: Clusters) -> tuple[np.ndarray, bool]:
    """The same, with all of the cluster's groundings at once.

    Beside a variable for each state, there is one for each way out of each node. A unit flows from
    each root to an end, along the ways that the states allow. On a tree this needs no branching.
    """
    from scipy.optimize import Bounds, milp

    diagrams, states = cluster.diagrams, len(cluster.state)
    if not len(cluster.weights):
        return _of_most_merit(cluster, cluster.log_weight), True
    weights = np.tile(cluster.weights[diagrams.link_grounding[diagrams.link]], 2)
    ends_false = np.concatenate([diagrams.high, diagrams.low]) == 1
    costs = np.append(-cluster.log_weight, weights * ends_false)
    is_hard = np.append(np.zeros(states, bool), ends_false & (weights == HARD))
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
    return _of_most_merit(cluster, merit), is_exact


def _of_most_merit(cluster: Clusters, merit: np.ndarray) -> np.ndarray:
    """For each state, whether it is that of its box."""
    return np.bincount(first_largest(merit, cluster.box), minlength=len(merit)) > 0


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
