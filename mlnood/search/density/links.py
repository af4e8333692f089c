"""Rules between two numbers: one is at most the other, or follows it along a straight line."""

import math
from collections.abc import Iterator
from itertools import combinations, permutations
from typing import NamedTuple

import networkx
import numpy as np

from mlnood.data import Evidence
from mlnood.logic import formula as f
from mlnood.schema import Number
from mlnood.search.clock import Clock
from mlnood.search.density.screening import share_gain
from mlnood.search.density.thresholds import roundest, values_of

_MOST_ROWS = 5000
_MOST_BROKEN = 0.05  # the share of rows
_FEWER = 5  # times fewer exceptions than unrelated numbers would give
_LEAST_CORRELATION = 0.99  # for a line, in the rows that are nearest to it
_FEWEST_VALUES = 10  # with fewer, a line says no more than a few thresholds do


class Link(NamedTuple):
    formula: f.Formula
    names: set[str]  # of the two numbers
    weight: float
    gain: float  # nats a row


def links(numbers: list[Number], rows: Evidence, clock: Clock) -> list[Link]:
    rows = rows.take(slice(_MOST_ROWS))
    values = {number: values_of(number, rows) for number in numbers}
    least_gain = (2 * math.log(len(numbers) or 1) + 6) / rows.rows

    def known_pairs(pairs: Iterator[tuple[Number, Number]]) -> Iterator[tuple]:
        for one, other in pairs:
            clock.tick()
            is_known = ~np.isnan(values[one] + values[other])
            if is_known.sum() > _FEWEST_VALUES and not (one.given and other.given):
                yield one, other, values[one][is_known], values[other][is_known]

    lines, joined = [], networkx.utils.UnionFind()
    for one, other, x, y in known_pairs(combinations(numbers, 2)):
        line = None if joined[one] == joined[other] else _line(one, other, x, y)
        if line and line.gain > least_gain:
            lines.append(line)
            joined.union(one, other)

    orders = {}
    for one, other, x, y in known_pairs(permutations(numbers, 2)):
        if joined[one] == joined[other] and not _is_short_delay(x, y):
            continue
        order = _order(one, other, x, y)
        if order and order.gain > least_gain:
            orders[one, other] = order
    graph = networkx.DiGraph(list(orders))
    if networkx.is_directed_acyclic_graph(graph):  # a <= c goes without saying, after a <= b <= c
        graph = networkx.transitive_reduction(graph)
    return lines + [order for pair, order in orders.items() if graph.has_edge(*pair)]


def _is_short_delay(start: np.ndarray, end: np.ndarray) -> bool:
    """Whether the gaps are small and reach down to zero. A line then does not imply the order."""
    least, most = np.quantile(end - start, [_MOST_BROKEN, 1 - _MOST_BROKEN])
    return bool(2 * least < most and 0 < most < start.std())


def _link(
    formula: f.Formula, numbers: tuple[Number, Number], is_broken: np.ndarray, by_chance: float
) -> Link | None:
    broken = (is_broken.sum() + 0.5) / (len(is_broken) + 1)
    if broken > _MOST_BROKEN or _FEWER * broken > by_chance:
        return None
    by_chance = min(by_chance, 1 - 1 / len(is_broken))
    names = {number.name for number in numbers}
    return Link(formula, names, math.log((1 - broken) / broken), share_gain(broken, by_chance))


def _order(low: Number, high: Number, x: np.ndarray, y: np.ndarray) -> Link | None:
    is_broken = x > y
    if is_broken.mean() > _MOST_BROKEN:
        return None
    by_chance = np.sort(y).searchsorted(x).mean() / len(y)
    return _link(f.Le(f.atom(low), f.atom(high)), (low, high), is_broken, by_chance)


def _line(first: Number, second: Number, x: np.ndarray, y: np.ndarray) -> Link | None:
    """`abs(second - slope * first - offset) <= tolerance`, fitted without its worst rows."""
    near = np.ones(len(x), bool)
    for least_correlation in 0.5, 0.9, _LEAST_CORRELATION:
        covariance = np.cov(x[near], y[near])
        if covariance[0, 1] ** 2 <= least_correlation**2 * covariance[0, 0] * covariance[1, 1]:
            return None
        slope = covariance[0, 1] / covariance[0, 0]
        misses = np.abs(y - slope * x - np.median(y - slope * x))
        near = misses <= np.quantile(misses, 1 - _MOST_BROKEN)
    if min(len(np.unique(x[near])), len(np.unique(y[near]))) < _FEWEST_VALUES:
        return None

    usual_miss = max(misses[near].max(), 1e-5 * np.ptp(y[near]))
    room = usual_miss / 4
    tilt = room / x[near].std()
    slope = roundest(slope - tilt, slope + tilt).value
    middle = float(np.median(y - slope * x))
    offset = roundest(middle - room, middle + room).value
    tolerance = roundest(2 * usual_miss, 3 * usual_miss).value
    line = slope * x + offset
    ordered = np.sort(y)
    too_low = ordered.searchsorted(line - tolerance)
    within = ordered.searchsorted(line + tolerance, "right") - too_low

    terms = [f.atom(second), _subtracted(slope, f.atom(first))]
    if offset:
        terms.append(_subtracted(offset, None))
    formula = f.Le(f.Abs(f.Add(*terms)), f.decimal(tolerance))
    return _link(formula, (first, second), np.abs(y - line) > tolerance, 1 - within.mean() / len(y))


def _subtracted(amount: float, number: f.Term | None) -> f.Term:
    """Minus so many times a number, or minus the amount itself, as one would write it."""
    term = f.decimal(abs(amount))
    if number is not None:
        term = number if abs(amount) == 1 else f.Mul(term, number)
    return f.Mul(f.constant(-1), term) if amount > 0 else term
