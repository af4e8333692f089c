"""Round thresholds for numbers: bounds, a grid between those, and where other columns change."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import xlogy

from mlnood.data import Evidence
from mlnood.logic.quantities import Cut
from mlnood.memory import rows_at_once
from mlnood.schema import Number
from mlnood.search.clock import Clock
from mlnood.search.density.columns import most_common

# The grid's intervals hold fewer rows towards both ends, so that a rare interval is a far one.
_TAILS = np.array([0.002, 0.008, 0.02, 0.05, 0.1, 0.2, 0.35])
_SHARES_BELOW = np.concatenate([_TAILS, 1 - _TAILS[::-1]])
_FEW_VALUES = 24  # up to which each distinct value gets an interval of its own
_FINE_STEPS = 128  # of the grid on which cut points are sought
_MOST_CUT_POINTS = 4  # for one number
_MOST_ROWS, _MOST_CELLS = 20_000, 1 << 24  # in which cut points are sought; rows × tests
_AS_GOOD = 3.0  # nats, within which the rounder of two cut points is taken
_SHARP = 0.25  # the share of its entropy that a cut point must take from a test of another column


class Round(NamedTuple):
    value: float
    step: float  # the largest of 1, 5, 10, 50 and so on that it is a multiple of


def roundest(low: float, high: float, near: float | None = None) -> Round:
    """Of the numbers from `low` to `high`; of equally round ones, the nearest to the middle."""
    near = low / 2 + high / 2 if near is None else near
    if low <= 0 <= high:
        return Round(0.0, math.inf)
    largest = math.ceil(math.log10(max(abs(low), abs(high))))
    for exponent in range(min(largest, 307), max(largest - 15, -307), -1):
        for step in 5 * 10.0**exponent, 10.0**exponent:
            steps = sorted({math.floor(near / step), math.ceil(near / step)})
            multiples = [float(f"{each * step:.15g}") for each in steps]
            if within := [value for value in multiples if low <= value <= high]:
                return Round(min(within, key=lambda value: abs(value - near)), step)
    return Round(low, 0.0)


def cut_between(low: float, high: float) -> Cut:
    """The roundest that has `low` below it and `high` above it."""
    threshold = roundest(low, high).value
    return Cut(threshold, strict=threshold < high)


def is_above(values: np.ndarray, cut: Cut) -> np.ndarray:
    return values > cut.threshold if cut.strict else values >= cut.threshold


def values_of(number: Number, rows: Evidence) -> np.ndarray:
    """With NaN for a cell that is empty or infinite."""
    measured = rows.numbers[number.name]
    values = measured.value.double().numpy()
    is_usable = np.isfinite(values)
    if measured.missing is not None:
        is_usable &= ~measured.missing.numpy()
    return np.where(is_usable, values, np.nan)


def bounds(ordered: np.ndarray) -> list[Cut]:
    """Round limits below and above all of these sorted values, and close to them."""
    low, high = float(ordered[0]), float(ordered[-1])
    slack = (high - low or abs(high) or 1.0) / 20
    return [
        Cut(roundest(low - slack, low, near=low).value, strict=False),
        Cut(roundest(high, high + slack, near=high).value, strict=True),
    ]


def cuts_for(numbers: list[Number], rows: Evidence, clock: Clock) -> dict[Number, list[Cut]]:
    """For each number that has any values: the bounds first and last, and the rest between."""
    values = {number: values_of(number, rows) for number in numbers}
    ordered = {number: np.sort(each[~np.isnan(each)]) for number, each in values.items()}
    grids = {number: _grid(each) for number, each in ordered.items() if len(each)}
    if not grids:
        return {}
    owners, tests = _tests(rows, values, grids)
    points: dict[Number, list[Cut]] = {number: [] for number in grids}
    with clock.running("cutting", " numbers", len(grids)):
        for number in grids:
            clock.tick(1)
            points[number] = _cut_points(values[number][: len(tests)], tests, owners != number.name)
    cuts = {}
    for number, grid in grids.items():
        lowest, highest = bounds(ordered[number])
        cuts[number] = [lowest, *_merged(points[number], grid, ordered[number]), highest]
    return cuts


def _grid(ordered: np.ndarray) -> list[Cut]:
    distinct = np.unique(ordered)
    if len(distinct) <= min(_FEW_VALUES, len(ordered) / 4):
        return [cut_between(low, high) for low, high in pairwise(distinct.tolist())]
    # Each may move by a fifth of the way to the nearer end, in order to be round.
    room = np.minimum(_SHARES_BELOW, 1 - _SHARES_BELOW) / 5
    has_rows = 5 * room * len(ordered) >= 2
    ranges = np.column_stack([_SHARES_BELOW - room, _SHARES_BELOW + room])
    cuts = []
    for low, high in np.quantile(ordered, ranges, method="nearest")[has_rows].tolist():
        if low < high:
            cuts.append(cut_between(low, high))
            continue
        # Many rows have this very value, so it gets an interval of its own.
        at = distinct.searchsorted(low)
        around = distinct[max(at - 1, 0) : at + 2].tolist()
        cuts += [cut_between(*pair) for pair in pairwise(around)]
    return cuts


def _tests(
    rows: Evidence, values: Mapping[Number, np.ndarray], grids: Mapping[Number, list[Cut]]
) -> tuple[np.ndarray, np.ndarray]:
    """Tests of all columns: the name of the column of each, and their truth, (some rows, tests)."""
    owners, tests = [], []
    for name, output in rows.outputs.items():
        if not output.concept.domains:
            own = output.values().numpy()[:_MOST_ROWS]
            common = most_common(np.bincount(own), _FEW_VALUES)
            tests += [own == value for value in common]
            owners += [name] * len(common)
    for number, grid in grids.items():
        tests += [is_above(values[number][:_MOST_ROWS], cut) for cut in grid]
        owners += [number.name] * len(grid)
    count = min(rows.rows, _MOST_ROWS, rows_at_once(len(tests), _MOST_CELLS))
    truth = np.array([test[:count] for test in tests]).reshape(len(tests), count)
    return np.array(owners, object), truth.T.astype(np.float32, order="C")


def _cut_points(values: np.ndarray, tests: np.ndarray, is_of_others: np.ndarray) -> list[Cut]:
    """The thresholds at which some test's chance of holding changes most, the plainest first."""
    known = np.flatnonzero(~np.isnan(values))
    if not len(known) or not is_of_others.any():
        return []
    shares = np.linspace(0, 1, _FINE_STEPS + 1)
    edges = np.unique(np.quantile(values[known], shares, method="nearest")).tolist()
    fine = [cut_between(low, high) for low, high in pairwise(edges)]
    if not fine:
        return []
    interval = sum(is_above(values[known], cut).astype(np.int32) for cut in fine)
    shape = len(fine) + 1, len(values)
    rows_in = sparse.csr_array((np.ones(len(known), np.float32), (interval, known)), shape)
    true_below = (rows_in @ tests)[:, is_of_others].cumsum(0, dtype=np.int32)
    below = rows_in.sum(1).cumsum(dtype=np.int32)[:, None]

    whole = _entropy(true_below[-1], below[-1])
    lower = _entropy(true_below, below)
    upper = _entropy(true_below[-1] - true_below, below[-1] - below)
    gains = (whole - lower - upper)[:-1]
    best = gains.max(0)
    is_telling = best > 2 * math.log(gains.size) + _AS_GOOD
    roundness = np.array([roundest(cut.threshold, cut.threshold).step for cut in fine])
    points = []
    for test in np.argsort(-best, kind="stable")[: np.count_nonzero(is_telling)]:
        near_best = np.flatnonzero(gains[:, test] > best[test] - _AS_GOOD).tolist()
        at = max(near_best, key=lambda index: (roundness[index], gains[index, test]))
        is_pure = _has_pure_side(true_below[:, test], below[:, 0], at)
        if is_pure or best[test] > _SHARP * whole[test]:
            points.append(fine[at])
    return list(dict.fromkeys(points))


def _has_pure_side(true_below: np.ndarray, below: np.ndarray, at: int) -> bool:
    """Whether the test nearly always holds, or nearly never, on one side and not on the other."""
    lower = true_below[at] / max(below[at], 1)
    upper = (true_below[-1] - true_below[at]) / max(below[-1] - below[at], 1)
    least, most = sorted((lower, upper))
    return bool(least < min(0.1, most / 4) or 1 - most < min(0.1, (1 - least) / 4))


def _entropy(true: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """In nats, of so many rows together."""
    counts = np.arange(rows.max() + 1)
    n_log_n = xlogy(counts, counts)  # there are far fewer counts than cells
    return n_log_n[rows] - n_log_n[true] - n_log_n[rows - true]


def _merged(points: list[Cut], grid: list[Cut], ordered: np.ndarray) -> list[Cut]:
    """Cut points displace the grid's cuts near them: a sliver of an interval would look rare."""

    def rows_below(cut: Cut) -> int:
        return int(ordered.searchsorted(cut.threshold, "right" if cut.strict else "left"))

    def is_near(one: int, other: int) -> bool:
        to_end = min(one, other, len(ordered) - one, len(ordered) - other)
        return abs(one - other) <= to_end / 4

    taken: dict[int, Cut] = {}
    for cut in points:
        below = rows_below(cut)
        if len(taken) < _MOST_CUT_POINTS and not any(is_near(below, other) for other in taken):
            taken[below] = cut
    of_points = list(taken)
    has_few_values = len(grid) + 1 == len(np.unique(ordered))
    for cut in grid:
        below = rows_below(cut)
        if has_few_values or not any(is_near(below, other) for other in of_points):
            taken.setdefault(below, cut)
    return sorted(taken.values())
