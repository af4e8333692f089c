"""The rows that a search works on, and the metric by which it compares their scores."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_choice
from mlnood.data import Table, as_table
from mlnood.data.sets import by_name, named_sets
from mlnood.errors import DataError, SettingError
from mlnood.logic import Rules
from mlnood.metrics import auroc, evaluate
from mlnood.schema import Concept

METRICS = ("auroc", "fpr95", "aupr", "aupr_in", "aupr_out")


class Metric:
    """A metric by name, or a function of (inlier scores, outlier scores) that should be high."""

    def __init__(self, given: str | Callable[[Tensor, Tensor], Any]) -> None:
        self.function = given if callable(given) else None
        self.name = getattr(given, "__name__", "metric") if callable(given) else given
        if self.function is None:
            check_choice("metric", given, METRICS)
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
class Outputs:
    """One network's outputs."""

    train: Table
    inliers: Table | None
    outliers: list[Table]


def by_network(train: Any, inliers: Any, outliers: Any) -> dict[str, Outputs]:
    """Pair the data sets. Several `train` or `inliers` sets are several networks' outputs."""
    trains, insides = by_name(train, "0"), by_name(inliers, "0")
    if not trains:
        raise DataError("discover needs in-distribution training rows")
    names = list(insides if len(insides) > 1 else trains if len(trains) > 1 else insides or trains)

    def spread(sets: dict[str, Any], what: str) -> list[Any]:
        if len(sets) <= 1:
            return [next(iter(sets.values()), None)] * len(names)
        if sets.keys() != set(names):
            raise DataError(
                f"the {what} sets ({', '.join(sets)}) do not match the networks "
                f"({', '.join(names)}); give one for each network, named or ordered alike"
            )
        return [sets[name] for name in names]

    outsides = spread(by_name(outliers, "0"), "outlier") if len(names) > 1 else [outliers]
    parts = zip(names, spread(trains, "training"), spread(insides, "inlier"), outsides, strict=True)
    return {
        name: Outputs(
            as_table(rows),
            None if inside is None else as_table(inside),
            list(named_sets(outside).values()),
        )
        for name, rows, inside, outside in parts
    }


class Sample:
    """Concept outputs in memory, on the CPU."""

    def __init__(self, rules: Rules, columns: Mapping[str, Tensor], reading: str = "expected"):
        self.rules, self.columns, self.reading = rules, columns, reading
        self.table = Table(columns)
        self.rows = self.table.rows

    @classmethod
    def of(cls, rules: Rules, table: Table, reading: str = "expected") -> "Sample":
        masked, columns = table.masked(rules.domains), {}
        for concept in rules.concepts:
            logits = table.output(concept).logits().detach().cpu()
            if concept.boolean:
                logits = (logits[..., 1] - logits[..., 0]).clamp(max=1e30)
            columns[f"{concept.name}_logits"] = logits
        for domain in rules.domains:
            if domain.name in masked:
                columns[domain.mask.name] = table.output(domain.mask).values().bool().cpu()
        return cls(rules, columns, reading)

    @classmethod
    def draw(
        cls, rules: Rules, table: Table, limit: float, seed: int, reading: str = "expected"
    ) -> tuple["Sample", np.ndarray]:
        """At most `limit` rows of a stream, whatever its chunks, and their positions in it."""
        random, parts, keys, rows, seen = np.random.default_rng(seed), [], [], [], 0
        for columns in table.map(lambda chunk: cls.of(rules, chunk).columns, label="reading"):
            parts.append(cls(rules, columns, reading))
            keys.append(random.random(parts[-1].rows))
            rows.append(seen + np.arange(parts[-1].rows))
            seen += parts[-1].rows
            if seen > limit:
                kept = np.sort(np.concatenate(keys).argsort()[: int(limit)])
                parts = [cls.join(parts).take(kept)]
                keys, rows = [np.concatenate(keys)[kept]], [np.concatenate(rows)[kept]]
        return cls.join(parts), np.concatenate(rows)

    @classmethod
    def join(cls, parts: Sequence["Sample"]) -> "Sample":
        first = parts[0]
        for part in parts:
            for name in sorted(part.columns.keys() ^ first.columns.keys()):
                raise DataError(f"some of the data has the column '{name}' and some has not")
        columns = {
            name: torch.cat([part.columns[name] for part in parts]) for name in first.columns
        }
        return cls(first.rules, columns, first.reading)

    def take(self, rows: np.ndarray) -> "Sample":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Sample(self.rules, columns, self.reading)

    def read(self, reading: str) -> "Sample":
        return Sample(self.rules, self.columns, reading)

    def marginals(self) -> "Sample":
        """One row, in which each concept has its frequencies here and every object is present."""
        columns = {}
        for concept in self.rules.concepts:
            values = self.table.output(concept).values().unsqueeze(-1)
            shares = (values == torch.arange(len(concept.values))).mean(
                0, True, dtype=torch.float64
            )
            columns[f"{concept.name}_probs"] = shares
        return Sample(self.rules, columns)

    def probs(self, concept: Concept, dtype: Any) -> np.ndarray:
        """(values, rows) of a concept with no arguments; one-hot if the reading is hard."""
        output = self.table.output(concept)
        if self.reading == "hard":
            return (np.arange(len(concept.values))[:, None] == output.values().numpy()).astype(
                dtype
            )
        return output.probs().numpy().T.astype(dtype, order="C")
