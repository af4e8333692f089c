"""The very rows that a posterior was fitted to, read again for `loo` and `to_arviz`."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from mlnood.bayes.draws import WeightDraws
from mlnood.bayes.grouping import WHOLE
from mlnood.bayes.rows import check_models_rows, map_parts, worlds_of
from mlnood.data import Evidence, Table
from mlnood.errors import DataError, SettingError
from mlnood.mln import CompiledRules
from mlnood.mln.model import accepts_gaps


class FittedRows(NamedTuple):
    evidence: Evidence
    places: np.ndarray  # of each in the data
    times: np.ndarray  # how many rows each stands for

    def worlds(self, compiled: CompiledRules) -> np.ndarray:
        """Each row's world, as one string of bytes."""
        worlds = np.ascontiguousarray(worlds_of(compiled, self.evidence)[0], np.int32)
        return worlds.view(f"V{worlds.strides[0]}")[:, 0]

    def distinct(self, compiled: CompiledRules) -> "FittedRows":
        """The first row with each world stands for the others."""
        _, first, same_as = np.unique(self.worlds(compiled), return_index=True, return_inverse=True)
        times = np.bincount(same_as, self.times)
        return FittedRows(self.evidence.take(first), self.places[first], times)

    @staticmethod
    def concat(parts: list["FittedRows"]) -> "FittedRows":
        evidence, places, times = zip(*parts, strict=True)
        return FittedRows(Evidence.concat(evidence), np.concatenate(places), np.concatenate(times))


def check_has_row_likelihoods(posterior: WeightDraws) -> None:
    check_models_rows(posterior)
    if not posterior.exact:
        raise SettingError(
            "leaving rows out needs the exact likelihood, and this posterior is by "
            "pseudo-likelihood; run it again with likelihood='exact' if the rules allow"
        )


def read_fitted(
    posterior: WeightDraws, compiled: CompiledRules, data: Any, missing: str, distinct: bool
) -> dict[str, FittedRows]:
    """Each group's rows, without those that the fit left out.

    Other data is refused, since importance sampling can only leave out a row that it has seen.
    """

    def read(_: str, table: Table) -> FittedRows:
        rows = _counted_rows(compiled, table, missing)
        return rows.distinct(compiled) if distinct and len(rows.places) else rows

    parts, total = defaultdict(list), 0
    for name, places, rows in map_parts(posterior, data, read, compiled.chunk_rows, "reading"):
        if posterior.groups and name == WHOLE:
            how = f"the column '{posterior.group}', or " if posterior.group else ""
            raise DataError(f"each row needs its group: pass {how}a dictionary of the groups' rows")
        total += rows.times.sum()
        if total > posterior.rows:  # at once, since it may be too large to hold
            raise _other_rows(posterior)
        if len(rows.places):
            parts[name].append(rows._replace(places=places[rows.places]))

    groups = {name: FittedRows.concat(own) for name, own in parts.items()}
    if total < posterior.rows or not _have_same_counts(posterior, compiled, groups):
        raise _other_rows(posterior)
    if distinct:
        return {name: rows.distinct(compiled) for name, rows in groups.items()}
    return groups


@torch.no_grad()
def _counted_rows(compiled: CompiledRules, table: Table, missing: str) -> FittedRows:
    """Those that have every atom and break no hard rule."""
    evidence = compiled.read(table, accepts_gaps(missing)).cpu().most_probable()
    places = np.flatnonzero(worlds_of(compiled, evidence)[1])
    if len(places) and compiled.hard.any():
        violations = compiled.violations(evidence.take(places), "hard").numpy()
        places = places[~violations[:, compiled.hard].any(1)]
    return FittedRows(evidence.take(places), places, np.ones(len(places)))


def _have_same_counts(
    posterior: WeightDraws, compiled: CompiledRules, groups: dict[str, FittedRows]
) -> bool:
    """Whether each rule is broken as often as in the fit; with groups, in each of them."""
    if posterior.broken is None:  # 0.1.0 did not save it
        return True
    broken = {
        name: rows.times @ compiled.violations(rows.evidence, "hard").numpy()
        for name, rows in groups.items()
    }
    if not posterior.groups:
        return np.array_equal(sum(broken.values()), posterior.broken)
    return groups.keys() == posterior.groups.keys() and all(
        groups[name].times.sum() == own.rows and np.array_equal(broken[name], own.broken)
        for name, own in posterior.groups.items()
    )


def _other_rows(posterior: WeightDraws) -> DataError:
    grouped = ", in the same groups" if posterior.groups else ""
    return DataError(
        f"these are not the {posterior.rows:,} rows that the posterior was fitted to{grouped}; "
        "for other rows, use `check` or `compare`"
    )
