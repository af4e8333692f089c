"""The rows that a search works on, and the metric by which it compares their scores."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_choice
from mlnood.data import Evidence, Table, as_table
from mlnood.data.sets import by_name, named_sets
from mlnood.errors import DataError, SettingError
from mlnood.logic import Rules
from mlnood.metrics import auroc, evaluate

METRICS = ("auroc", "fpr95", "aupr", "aupr_in", "aupr_out")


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


def read(rules: Rules, table: Table) -> Evidence:
    return Evidence.read(table, rules.concepts, rules.domains, numbers=rules.numbers).cpu()


def draw(rules: Rules, table: Table, limit: float, seed: int) -> tuple[Evidence, np.ndarray]:
    """At most `limit` rows of a stream, whatever its chunks, and their positions in it.

    Each row gets a random key, and those with the least keys are kept.
    """
    random = np.random.default_rng(seed)
    parts, keys, positions, seen = [], [], [], 0
    for part in table.map(lambda chunk: read(rules, chunk), label="reading"):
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
