"""The order in which to eliminate variables, which decides the size of every table.

The heuristics are networkx's. They find width 10 in rule sets where a pairwise contraction
planner, which does not eliminate whole variables, needs 40.
"""

from collections.abc import Callable, Iterable, Sequence
from math import inf, prod

Graph = dict[int, set[int]]
Chooser = Callable[[Graph], int | None]  # of the variable to eliminate next

_SMALL = 1 << 12  # joint values, up to which any order will do
_MIN_FILL_LIMIT = 2000  # variables; that heuristic takes quadratic time


def interaction_graph(variables: Iterable[int], scopes: Iterable[Sequence[int]]) -> Graph:
    graph: Graph = {variable: set() for variable in variables}
    for scope in scopes:
        for variable in scope:
            graph[variable].update(scope)
    for variable, neighbours in graph.items():
        neighbours.discard(variable)
    return graph


def components(graph: Graph) -> Iterable[list[int]]:
    seen: set[int] = set()
    for root in graph:
        if root not in seen:
            seen.add(root)
            members = [root]
            for member in members:
                new = graph[member] - seen
                seen |= new
                members += new
            yield members


def elimination_order(graph: Graph, sizes: Sequence[int], limit: int) -> list[int] | None:
    """An order whose tables hold at most `limit` cells in all, or None if none was found."""
    order: list[int] = []
    total = 0.0
    for members in components(graph):
        heuristics: list[Callable[[Graph], Chooser]] = [lambda _: _no_preference]
        if prod(sizes[member] for member in members) > _SMALL:
            from networkx.algorithms.approximation import treewidth

            heuristics = [lambda part: treewidth.MinDegreeHeuristic(part).best_node]
            if len(members) <= _MIN_FILL_LIMIT:
                heuristics.append(lambda _: treewidth.min_fill_in_heuristic)
        plans = []
        for heuristic in heuristics:
            part = {member: set(graph[member]) for member in members}
            plans.append(_eliminate(part, heuristic(part), sizes, limit))
        cells, best = min(plans)
        order += best
        total += cells
        if total > limit:
            return None
    return order


def _no_preference(graph: Graph) -> None:
    """This is also what the heuristics answer when a clique is left."""


def _eliminate(
    graph: Graph, choose: Chooser, sizes: Sequence[int], limit: int
) -> tuple[float, list[int]]:
    order, cells, settled = [], 0, False
    while graph:
        variable = None if settled else choose(graph)
        if variable is None:
            variable, settled = max(graph, key=sizes.__getitem__), True
        neighbours = graph.pop(variable)
        cells += sizes[variable] * prod(sizes[other] for other in neighbours)
        if cells > limit:
            return inf, []
        for other in neighbours:
            graph[other] |= neighbours
            graph[other] -= {other, variable}
        order.append(variable)
    return cells, order
