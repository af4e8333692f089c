"""The rows that a search works on: each network's sets, samples of them, and their gaps."""

import math
from collections.abc import Set
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from mlnood.data import Evidence, Output, Table, as_table
from mlnood.data.numbers import read_number
from mlnood.data.sets import by_name, named_sets
from mlnood.errors import DataError
from mlnood.logic import Rules
from mlnood.schema import Concept

_MOST_ROWS = 100_000  # that a search without outliers reads
FEWEST_ROWS = 10  # of which some can be held out
_HELD_OUT, _MOST_HELD_OUT = 0.2, 10_000


@dataclass(frozen=True)
class NetworkSets:
    """The data sets of one network's outputs."""

    train: Table
    inliers: Table | None
    outliers: list[Table]


def by_network(train: Any, inliers: Any, outliers: Any) -> dict[str, NetworkSets]:
    """Pair the data sets. Several `train` or `inliers` sets are several networks' outputs."""
    train_sets = by_name(train, "0")
    inlier_sets = by_name(inliers, "0")
    if not train_sets:
        raise DataError("discover needs in-distribution training rows")
    names = list(inlier_sets or train_sets)
    if len(names) == 1 and len(train_sets) > 1:
        names = list(train_sets)
    if len(names) > 1:
        outliers_of = _one_for_each(names, by_name(outliers, "0"), "outlier")
    else:  # all of the sets are this network's
        outliers_of = {names[0]: outliers}
    train_of = _one_for_each(names, train_sets, "training")
    inliers_of = _one_for_each(names, inlier_sets, "inlier")
    return {
        name: NetworkSets(
            as_table(train_of[name]),
            None if inliers_of[name] is None else as_table(inliers_of[name]),
            list(named_sets(outliers_of[name]).values()),
        )
        for name in names
    }


def _one_for_each(networks: list[str], sets: dict[str, Any], what: str) -> dict[str, Any]:
    """A single set, or none, serves every network."""
    if len(sets) <= 1:
        return dict.fromkeys(networks, next(iter(sets.values()), None))
    if sets.keys() != set(networks):
        raise DataError(
            f"the {what} sets ({', '.join(sets)}) do not match the networks "
            f"({', '.join(networks)}); give one for each network, named or ordered alike"
        )
    return sets


def read(rules: Rules, table: Table, gaps: bool = False) -> Evidence:
    return Evidence.read(table, rules.concepts, rules.domains, gaps, rules.numbers).cpu()


def draw(
    rules: Rules, table: Table, limit: float, seed: int, gaps: bool = False
) -> tuple[Evidence, np.ndarray]:
    """At most `limit` rows of a stream, whatever its chunks, and their positions in it.

    Each row gets a random key, and those with the least keys are kept.
    """
    if gaps:
        _refuse_absent_columns(rules, table)
    random = np.random.default_rng(seed)
    parts, keys, positions, seen = [], [], [], 0
    for part in table.map(lambda chunk: read(rules, chunk, gaps), label="reading"):
        parts.append(part)
        keys.append(random.random(part.rows))
        positions.append(seen + np.arange(part.rows))
        seen += part.rows
        if seen > limit:
            kept = np.sort(np.concatenate(keys).argsort()[: int(limit)])
            parts = [Evidence.concat(parts).take(kept)]
            keys = [np.concatenate(keys)[kept]]
            positions = [np.concatenate(positions)[kept]]
    return Evidence.concat(parts), np.concatenate(positions)


class Split(NamedTuple):
    """One network's in-distribution rows, for a search without outliers."""

    searched: Evidence
    held_out: Evidence
    train: Table  # the rows of `searched`, or more
    calibration: Table  # the rows of `held_out`, or more

    @property
    def is_too_small(self) -> bool:
        """Then the searched rows stand in for held-out ones."""
        return self.held_out is self.searched


def split(rules: Rules, sets: NetworkSets, seed: int) -> Split:
    """The inliers are held out or, if there are none, some of the training rows are."""
    rows, positions = draw(rules, sets.train, _MOST_ROWS, seed, gaps=True)
    if sets.inliers is not None:
        held_out, _ = draw(rules, sets.inliers, _MOST_HELD_OUT, seed, gaps=True)
        return Split(rows, held_out, sets.train, sets.inliers)
    if rows.rows < FEWEST_ROWS:
        return Split(rows, rows, sets.train, sets.train)
    order = np.random.default_rng(seed).permutation(rows.rows)
    aside = held_out_count(rows.rows)
    unseen, seen = np.sort(order[:aside]), np.sort(order[aside:])
    train, calibration = sets.train.take(positions[seen]), sets.train.take(positions[unseen])
    return Split(rows.take(seen), rows.take(unseen), train, calibration)


def held_out_count(rows: int) -> int:
    return min(math.ceil(_HELD_OUT * rows), _MOST_HELD_OUT)


def _refuse_absent_columns(rules: Rules, table: Table) -> None:
    """An absent column would read as empty cells. Reading it strictly gives the message for it."""
    first_rows = next(table.chunks(64))
    for concept in rules.concepts:
        if not first_rows.has(concept):
            first_rows.output(concept)
    for number in rules.numbers:
        if not first_rows.has(Concept(number.name, domains=number.domains)):
            read_number(first_rows, number)


def empty_cells(rows: Evidence) -> dict[str, Tensor]:
    """For each concept or number that has any."""
    marks = {name: output.missing for name, output in rows.outputs.items()}
    marks |= {name: measured.missing for name, measured in rows.numbers.items()}
    return {name: each for name, each in marks.items() if each is not None and each.any()}


def has_gap(rows: Evidence, names: Set[str]) -> np.ndarray:
    """Whether each row has an empty cell in one of these concepts and numbers."""
    found = np.zeros(rows.rows, bool)
    for name, empty in empty_cells(rows).items():
        if name in names:
            found |= empty.reshape(rows.rows, -1).any(1).numpy()
    return found


def with_gaps_ignored(rows: Evidence) -> Evidence:
    """An empty cell then counts as whatever value stands in for it."""
    outputs = {name: Output(o.concept, o.kind, o.tensor) for name, o in rows.outputs.items()}
    numbers = {name: replace(each, missing=None) for name, each in rows.numbers.items()}
    return replace(rows, outputs=outputs, numbers=numbers)
