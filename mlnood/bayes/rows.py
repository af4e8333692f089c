"""Rows one by one, under draws of the weights. All of this needs an exact log Z."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.bayes.draws import WeightDraws
from mlnood.bayes.grouping import WHOLE, Part, data_sets, map_groups
from mlnood.data import Evidence, Table, as_table
from mlnood.errors import DataError, SettingError
from mlnood.mln import CompiledRules, Counts, atoms
from mlnood.mln.model import accepts_gaps


def map_parts(
    posterior: WeightDraws,
    data: Any,
    job: Callable[[str, Table], Any],
    chunk_rows: Callable[[Table], int],
    label: str,
) -> Iterator[Part]:
    """`job(group, rows)`, where `posterior.of(group)` has the weights for those rows."""
    return map_groups(data, group_column(posterior, data), job, chunk_rows, label)


def group_column(posterior: WeightDraws, data: Any) -> str | None:
    """The column of the groups, if the posterior has one and the data does too."""
    if posterior.group is None or isinstance(data, Counts) or WHOLE not in data_sets(data):
        return None
    return posterior.group if posterior.group in as_table(data) else None


@torch.no_grad()
def log_likelihoods(compiled: CompiledRules, evidence: Evidence, draws: np.ndarray) -> Tensor:
    """log P(row | w), (rows, draws); -inf for a row that breaks a hard rule."""
    violations = compiled.violations(evidence, "hard").cpu()
    soft_weights = torch.from_numpy(np.nan_to_num(draws, posinf=0))
    by_draw = -violations @ soft_weights.T - compiled.log_normalisers(evidence, draws)
    is_impossible = violations[:, torch.from_numpy(compiled.hard)].any(1, keepdim=True)
    return by_draw.masked_fill_(is_impossible, -math.inf)


def worlds_of(compiled: CompiledRules, evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """Each row's most probable world, (rows, atoms), and whether the row has every atom."""
    network = compiled.network(evidence.masked)
    worlds, complete = [], []
    for block in network.blocks(evidence, len(network.sizes), with_std=False):
        missing = atoms.missing_atoms(block)
        worlds.append(atoms.most_probable_world(block).T.cpu().numpy())
        complete.append(np.ones(block.rows, bool) if missing is None else ~missing.any(0).numpy())
    return np.concatenate(worlds), np.concatenate(complete)


@torch.no_grad()
def read_fitted(compiled: CompiledRules, rows: Table, missing: str) -> tuple[Evidence, np.ndarray]:
    """Those of the rows that a fit would count, and their places."""
    evidence = compiled.read(rows, accepts_gaps(missing)).cpu().most_probable()
    places = np.flatnonzero(worlds_of(compiled, evidence)[1])
    if len(places) and compiled.hard.any():
        violations = compiled.violations(evidence.take(places), "hard").numpy()
        places = places[~violations[:, compiled.hard].any(1)]
    return evidence.take(places), places


def check_models_rows(posterior: WeightDraws) -> None:
    if posterior.objective == "labels":
        raise SettingError(
            "this needs a model of the rows, and a posterior with objective='labels' has only one "
            "of their labels; try `post.mln().infer` on labelled rows that it has not seen"
        )


def check_has_row_likelihoods(posterior: WeightDraws) -> None:
    check_models_rows(posterior)
    if not posterior.exact:
        raise SettingError(
            "leaving rows out needs the exact likelihood, and this posterior is by "
            "pseudo-likelihood; run it again with likelihood='exact' if the rules allow"
        )


def check_same_rows(posterior: WeightDraws, rows: int, broken: np.ndarray) -> None:
    """Importance sampling can only leave out a row that the posterior has seen."""
    has_same_counts = posterior.broken is None or np.array_equal(posterior.broken, broken)
    if rows != posterior.rows or not has_same_counts:
        raise DataError(
            f"these are not the {posterior.rows:,} rows that the posterior was fitted to; "
            "for other rows, use `check` or `compare`"
        )


def check_in_groups(posterior: WeightDraws, group: str) -> None:
    if posterior.groups and group == WHOLE:
        how = f"the column '{posterior.group}', or " if posterior.group else ""
        raise DataError(f"each row needs its group: pass {how}a dictionary of the groups' rows")
