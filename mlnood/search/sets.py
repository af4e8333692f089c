"""The rows that a search works on, and the metric by which it compares their scores."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_choice
from mlnood.data import Evidence, Table, as_table
from mlnood.data.numbers import read_number
from mlnood.data.sets import by_name, named_sets
from mlnood.errors import DataError, SettingError
from mlnood.logic import Rules
from mlnood.metrics import auroc, evaluate

METRICS = ("auroc", "fpr95", "aupr", "aupr_in", "aupr_out")

_MOST_ROWS = 100_000  # that a search without outliers reads
FEWEST_ROWS = 10  # of which some can be held out
_HELD_OUT, _MOST_HELD_OUT = 0.2, 10_000


class Metric:
    """A metric by name, or a function of (inlier scores, outlier scores) that should be high."""

    def __init__(self, given: str | Callable[[Tensor, Tensor], Any]) -> None:
        self.function: Callable[[Tensor, Tensor], Any] | None = None
        if callable(given):
            self.function = given
            self.name = getattr(given, "__name__", "metric")
        else:
            check_choice("metric", given, METRICS)
            self.name = given
        self.sign = -1 if given == "fpr95" else 1

    def __call__(self, inliers: np.ndarray, outliers: np.ndarray) -> np.ndarray:
        """One value for each row of scores, signed so that higher is better."""
        if self.function is None and self.name == "auroc":
            return auroc(inliers, outliers).numpy()
        pairs = zip(torch.from_numpy(inliers), torch.from_numpy(outliers), strict=True)
        return self.sign * np.array([self._one(*pair) for pair in pairs])

    def _one(self, inliers: Tensor, outliers: Tensor) -> float:
        if self.function is None:
            field = "aupr_out" if self.name == "aupr" else self.name
            return float(getattr(evaluate(inliers, outliers), field))
        value = float(self.function(inliers.clone(), outliers.clone()))
        if not math.isfinite(value):
            raise SettingError(f"the metric '{self.name}' returned {value}, not a finite number")
        return value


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
    _refuse_empty_columns(rules, sets.train, rows)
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


def _refuse_empty_columns(rules: Rules, table: Table, rows: Evidence) -> None:
    """An absent column reads as empty cells. Reading it strictly gives the message for it."""
    first_rows = next(table.chunks(64))
    for concept in rules.concepts:
        if not table.has(concept):
            first_rows.output(concept)
    for number in rules.numbers:
        missing = rows.numbers[number.name].missing
        if missing is not None and missing.all():
            read_number(first_rows, number)


def empty_cells(rows: Evidence) -> dict[str, Tensor]:
    """For each concept or number that has any."""
    marks = {name: output.missing for name, output in rows.outputs.items()}
    marks |= {name: measured.missing for name, measured in rows.numbers.items()}
    return {name: each for name, each in marks.items() if each is not None and each.any()}
