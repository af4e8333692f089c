"""Columns that another column nearly determines, as a postcode does a town.

Such a column depends on its parent alone, so its weights follow from counts, and the search for
other rules treats it as another way to speak of the parent.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from scipy.special import xlogy

from mlnood.search.clock import Clock
from mlnood.search.density.columns import UNKNOWN, Column, counts_of
from mlnood.search.density.slips import slip_energies
from mlnood.search.figures import TRUE_AS_WRITTEN

_COVERED = 0.8  # the least share of rows in which the parent's value must say something
_FEWEST_ROWS = 2  # that must agree, for a value of the parent to say something
_PLAIN = 50  # rows of one value of the parent, in which a share is no accident
_FEW = 20  # values
_GLANCE, _MOSTLY = 500, 0.6  # pairs of rows; a share of them that no determination leaves apart


@dataclass(frozen=True, eq=False)
class Determination:
    parent: Column
    child: Column
    usual: np.ndarray  # the child's value for each of the parent's, or UNKNOWN
    weight: float
    gain: float  # nats, over the child's base rates


def determinations(
    columns: list[Column], cells: np.ndarray, taken: Collection[str], clock: Clock
) -> list[Determination]:
    """A forest, with parents before their children. The `taken` columns get no parent."""
    counts = {column: counts_of(column, cells) for column in columns}
    varied = [column for column in columns if np.count_nonzero(counts[column]) > 1]
    # A parent tells at least as many rows apart as its child. Slips hardly sway this measure.
    varied.sort(key=lambda column: np.square(counts[column] / counts[column].sum()).sum())
    # With two values, a parent's rules are an equivalence, which reads better as that.
    parents = [column for column in varied if np.count_nonzero(counts[column]) > 2]
    is_slip = {parent: slip_energies(parent, counts[parent]) > 0 for parent in parents}
    is_hopeless = {parent: _plainly_undetermined(parent, cells) for parent in parents}
    found = []
    for at, child in enumerate(varied):
        clock.tick()
        if child.declared.given or child.name in taken or not parents:
            continue
        earlier = [parent for parent in varied[:at] if parent in is_slip]
        earlier = [parent for parent in earlier if not is_hopeless[parent][child.atom]]
        trials = (_tried(parent, child, cells, is_slip[parent]) for parent in earlier)
        best = max(filter(None, trials), key=_merit, default=None)
        if best is not None and _merit(best) > 0 and not _is_one_threshold(best):
            found.append(best)
    return found


def _plainly_undetermined(parent: Column, cells: np.ndarray) -> np.ndarray:
    """For each atom, whether it mostly differs between rows that have the same value of this."""
    values = cells[parent.atom]
    order = np.argsort(values, kind="stable")
    is_alike = (np.diff(values[order]) == 0) & (values[order[1:]] != UNKNOWN)
    places = np.flatnonzero(is_alike)
    places = places[:: len(places) // _GLANCE + 1]
    one, other = cells[:, order[places]], cells[:, order[places + 1]]
    differs = (one != other) & (one != UNKNOWN) & (other != UNKNOWN)
    return differs.sum(1) > _MOSTLY * len(places)


def _is_one_threshold(found: Determination) -> bool:
    """Such as `adult <-> age >= 18`, which reads better as that."""
    changes = np.count_nonzero(np.diff(found.usual[found.usual != UNKNOWN]))
    return bool(found.parent.cuts) and changes == 1


def _merit(found: Determination) -> float:
    """The gain, less what it takes to name the child's value for each of the parent's."""
    said = found.usual[found.usual != UNKNOWN]
    return found.gain - len(said) * math.log(len(np.unique(said))) - 10


def _tried(
    parent: Column, child: Column, cells: np.ndarray, is_slip: np.ndarray
) -> Determination | None:
    both_known = (cells[parent.atom] != UNKNOWN) & (cells[child.atom] != UNKNOWN)
    parents, children = cells[parent.atom][both_known], cells[child.atom][both_known]
    pairs, times = np.unique(parents.astype(np.int64) * child.size + children, return_counts=True)
    parent_of, child_of = np.divmod(pairs, child.size)
    rows = np.bincount(parents, minlength=parent.size)
    is_usual = (2 * times > rows[parent_of]) & (times >= _FEWEST_ROWS) & ~is_slip[parent_of]
    usual = np.full(parent.size, UNKNOWN)
    usual[parent_of[is_usual]] = child_of[is_usual]

    agreeing = int(times[is_usual].sum())
    could_agree = int(rows[(rows >= _FEWEST_ROWS) & ~is_slip].sum())
    if could_agree <= _COVERED * len(parents) or agreeing < TRUE_AS_WRITTEN * could_agree:
        return None
    # A number's intervals are a matter of choice, so only a nearly exact match means anything.
    if (parent.cuts or child.cuts) and agreeing < 0.99 * could_agree:
        return None
    agreeing_by_value = np.bincount(parent_of, times * is_usual, parent.size)
    if not parent.predicted and _has_open_cases(rows, agreeing_by_value):
        return None
    says = usual[parents] != UNKNOWN
    counts = np.bincount(children[says])
    if len(np.unique(usual[usual != UNKNOWN])) < 2:
        return None
    exceptions = int(says.sum()) - agreeing
    # If the child's most common value would do nearly as well, the parent determines little.
    if 1.5 * exceptions > counts.sum() - counts.max():
        return None

    confidence = (agreeing + 0.5) / (agreeing + exceptions + 1)
    others = max(int(np.count_nonzero(counts)) - 1, 1)
    with_parent = agreeing * math.log(confidence) + exceptions * math.log((1 - confidence) / others)
    alone = xlogy(counts, counts / counts.sum()).sum()
    weight = math.log(confidence / (1 - confidence) * others)
    return Determination(parent, child, usual, weight, float(with_parent - alone))


def _has_open_cases(rows: np.ndarray, agreeing: np.ndarray) -> bool:
    """Whether most exceptions come from values of the parent that plainly leave the child open.

    One weight for all would then hide how sure the others are. Pairs of tests tell them apart,
    as long as the parent has few values.
    """
    exceptions = rows - agreeing
    is_open = (rows >= _PLAIN) & (agreeing < _COVERED * rows)
    has_few_values = np.count_nonzero(rows) <= _FEW
    return bool(has_few_values and 2 * exceptions[is_open].sum() > exceptions.sum())


def child_energies(found: Determination, rows: int) -> np.ndarray:
    """What each of the child's values costs, apart from the rules.

    A value that only ever occurs as an exception is taken for a slip: as rare as one never seen.
    """
    is_usual = np.isin(np.arange(found.child.size), found.usual)
    return np.where(is_usual, 0.0, math.log(2 * rows / is_usual.sum()))


def parent_energies(found: Determination, rows: int) -> np.ndarray:
    """What to add to each of the parent's values, so that the child leaves its chance as it was."""
    mass = np.exp(-child_energies(found, rows)).sum()
    with_rule = 1 + (mass - 1) * math.exp(-found.weight)
    return np.log(np.where(found.usual == UNKNOWN, mass, with_rule))
