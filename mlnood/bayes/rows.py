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
from mlnood.errors import SettingError
from mlnood.mln import CompiledRules, Counts, atoms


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


def refuse_scenes(posterior: WeightDraws) -> None:
    if posterior.rules.detections:
        raise SettingError(
            "a posterior of rules about detections has no checks, and no intervals on scores; "
            "`post.mln()` and `post.detector` score and explain with its mean weights"
        )


def check_models_rows(posterior: WeightDraws) -> None:
    refuse_scenes(posterior)
    if posterior.objective == "labels":
        raise SettingError(
            "this needs a model of the rows, and a posterior with objective='labels' has only one "
            "of their labels; try `post.mln().infer` on labelled rows that it has not seen"
        )
