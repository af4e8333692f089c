"""All the groundings as one weighted decision diagram, a *trellis*, with a layer for each atom.

A state stands for what the atoms so far leave of the rules. States that leave the same are merged,
and those that break a hard rule are dropped, so a trellis can be small where tables are huge.
"""

import operator
from functools import cache
from typing import NamedTuple

import numpy as np

from mlnood.logic.bundle import distinct_rows
from mlnood.logic.diagrams import Forest
from mlnood.logic.limits import TooLarge
from mlnood.logic.program import Diagram
from mlnood.mln.factors import can_reach
from mlnood.mln.inference.ground_model import GroundModel, planted

MAX_ATOMS, MAX_GROUNDINGS = 2_000, 20_000  # past these, no trellis is tried
MAX_WORK = 1 << 24  # entries of all tables of states, before merging


class Layer(NamedTuple):
    atom: int
    following: np.ndarray  # (states, values): the state of the next layer
    costs: np.ndarray  # (states, values): Σ w v of what the move settles; infinite if it is barred


class Trellis(NamedTuple):
    layers: list[Layer]
    least_cost: float  # of any world; the layers' costs come on top of it

    @property
    def work(self) -> int:
        """Numbers that a pass computes for each column."""
        widths = [len(layer.costs) for layer in self.layers[1:]] + [1]
        pairs = zip(self.layers, widths, strict=True)
        return sum(layer.costs.size // 8 + layer.costs.shape[1] * width for layer, width in pairs)


class _Reader(NamedTuple):
    """One diagram's step at one atom. Its state 0 means that its truth is settled."""

    number: int  # of the diagram
    following: np.ndarray  # (states, values)
    costs: np.ndarray


def build(model: GroundModel, weights: np.ndarray) -> Trellis | None:
    """The best trellis over a few orders of the atoms; None if all are too large."""
    if len(model.sizes) > MAX_ATOMS or model.grounding_count > MAX_GROUNDINGS:
        return None
    found = []
    for order in _orders(model):
        try:
            found.append(_merged(*_unfolded(model, weights, order)))
        except TooLarge:
            continue
    return min(found, key=lambda trellis: trellis.work, default=None)


def _orders(model: GroundModel) -> set[tuple[int, ...]]:
    """As declared; with the fewest values first; and with neighbours close together."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    banded = reverse_cuthill_mckee(model.links, symmetric_mode=True)
    orders = np.arange(len(model.sizes)), model.sizes.argsort(kind="stable"), banded
    return {tuple(order.tolist()) for order in orders}


def _unfolded(
    model: GroundModel, weights: np.ndarray, order: tuple[int, ...]
) -> tuple[list[Layer], float]:
    """Layers in which a state is the state of each diagram that is partly read; and a constant."""
    readers: list[list[_Reader]] = [[] for _ in order]
    constant_cost = 0.0
    for number, (levels, diagram, weight) in enumerate(_in_order(model, weights, order)):
        if not levels and not diagram.start:
            constant_cost += weight
        for level, (following, fails) in zip(levels, _steps(diagram), strict=True):
            readers[level].append(_Reader(number, following, np.where(fails, weight, 0.0)))

    layers, work = [], 0
    states: dict[int, np.ndarray] = {}  # for each partly read diagram, its state in each of ours
    count = 1
    for atom, reading in zip(order, readers, strict=True):
        size = int(model.sizes[atom])
        going_on = sum(bool(reader.following.any()) for reader in reading)
        going_on += len(states.keys() - {reader.number for reader in reading})
        work += count * size * (1 + going_on + len(reading) // 16)
        if work > MAX_WORK:
            raise TooLarge("has too many states")
        costs, moved = np.zeros((count, size)), {}
        for number, following, own_costs in reading:
            state = states.pop(number, np.ones(count, np.int32))
            costs += own_costs[state]
            if following.any():
                moved[number] = following[state].ravel()
        moved |= {number: state.repeat(size) for number, state in states.items()}
        table = np.array(list(moved.values()), np.int32).reshape(len(moved), count * size).T
        allowed = np.isfinite(costs).ravel()
        table[~allowed] = table[allowed.argmax()]  # a barred move needs no state of its own
        first, number_of = distinct_rows(table)
        layers.append(Layer(atom, number_of.reshape(count, size), costs))
        states, count = dict(zip(moved, table[first].T, strict=True)), len(first)
    return layers, constant_cost


def _in_order(
    model: GroundModel, weights: np.ndarray, order: tuple[int, ...]
) -> list[tuple[tuple[int, ...], Diagram, float]]:
    """The levels that each diagram reads, the diagram, and its weight. The hard rules are one."""
    level_of = np.argsort(order)
    forest, hard, soft = Forest(), [], []

    @cache
    def sorted_diagram(diagram: Diagram, ranks: tuple[int, ...]) -> Diagram:
        own = Forest()
        return own.layered(planted(own, diagram, ranks))[1]

    for bundle in model.bundles:
        costs = (weights[bundle.rules] * bundle.times).tolist()
        for levels, cost in zip(level_of[bundle.atoms].tolist(), costs, strict=True):
            if cost == np.inf:
                hard.append(planted(forest, bundle.diagram, tuple(levels)))
            elif cost:
                ranks = tuple(np.argsort(np.argsort(levels)).tolist())
                soft.append((tuple(sorted(levels)), sorted_diagram(bundle.diagram, ranks), cost))
    return [(*forest.layered(forest.fold(operator.and_, hard)), np.inf), *soft]


def _steps(diagram: Diagram) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each layer with 0 as a further, settled state; and the moves that settle it as false."""
    can_hold, can_fail = can_reach(diagram, True), can_reach(diagram, False)
    steps = []
    for depth, layer in enumerate(diagram.layers, 1):
        is_open = can_hold[depth] & can_fail[depth]
        following = np.where(is_open[layer], layer + 1, 0).astype(np.int32)
        fails = ~can_hold[depth][layer]
        settled = np.zeros((1, layer.shape[1]), bool)
        steps.append((np.concatenate([settled, following]), np.concatenate([settled, fails])))
    return steps


def _merged(layers: list[Layer], constant_cost: float) -> Trellis:
    """From the last layer up: pass each state's least cost back, then merge equal states."""
    number_of, least = np.zeros(1, np.int64), np.zeros(1)
    merged = []
    for atom, following, costs in reversed(layers):
        costs = costs + least[following]
        least = costs.min(1)
        costs -= np.where(np.isfinite(least), least, 0)[:, None]
        following = np.where(np.isfinite(costs), number_of[following], 0)
        first, number_of = distinct_rows(np.hstack([following, costs]))
        merged.append(Layer(atom, following[first], costs[first]))
    return Trellis(merged[::-1], float(constant_cost + least[0]))
