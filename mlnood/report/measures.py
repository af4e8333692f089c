"""What a report says of each data set. Rows are scored once, and only their scores are kept."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from mlnood.data import Table
from mlnood.data.evidence import sample_rows
from mlnood.detector import Detector, ScoredRows
from mlnood.detector.comparison import FUSION, contenders
from mlnood.detector.door import Door
from mlnood.detector.scene_door import SceneDoor, door_for
from mlnood.detector.tails import Scaled
from mlnood.errors import Error, SettingError
from mlnood.logic import Rules
from mlnood.memory import LARGE, rows_at_once
from mlnood.metrics import Evaluation, bootstrap, evaluate
from mlnood.mln import MLN

MAX_COUNTED_ROWS = 50_000  # rows of each set, at most, in which broken rules are counted
MAX_TOP = 200  # rows or rules that a page or a plot can be asked to show


def door_of(detector: Detector) -> type[Door]:
    if not isinstance(detector, Detector):
        raise SettingError(f"expected a fitted Detector, not {type(detector).__name__}")
    return door_for(detector.rules)


@dataclass(frozen=True)
class DataSet:
    """One data set on the page: its rows, and what the detector says of them."""

    detector: Detector
    table: Table
    scored: ScoredRows

    @classmethod
    def of(cls, detector: Detector, data: Any) -> Self:
        table = door_of(detector).open(data)
        return cls(detector, table, detector.scored(table))

    @property
    def is_of_scenes(self) -> bool:
        return door_of(self.detector) is SceneDoor

    @cached_property
    def contenders(self) -> dict[str, Tensor]:
        """The scores of each part alone and of the whole. A lone part is the whole."""
        found = contenders(self.scored, calibrated=self.detector.missing != "error")
        return found if len(self.scored.names) > 1 else {FUSION: found[FUSION]}

    def fitted_tails(self) -> dict[str, tuple[Tensor, Tensor]]:
        """The raw scores and surprisals of each part that has a fitted tail."""
        scored, tails = self.scored, self.detector.scorer.fusion.tails
        found = {}
        for at, name in enumerate(scored.names):
            known = ~scored.raw.parts[at].isnan()
            if known.any() and not isinstance(tails[at], Scaled):
                found[name] = scored.raw.parts[at, known], scored.surprisals[at, known]
        return found


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


class MeanMetrics(NamedTuple):
    """Averaged over the outlier sets."""

    auroc: Estimate
    fpr95: Estimate
    aupr_in: float
    aupr_out: float
    sets: list[Evaluation]  # of each set alone

    @property
    def worst(self) -> int:
        """The place of the set with the lowest AUROC."""
        return int(np.argmin([each.auroc for each in self.sets]))


def mean_metrics(inliers: Tensor, outlier_sets: list[Tensor]) -> MeanMetrics:
    results = [evaluate(inliers, outliers) for outliers in outlier_sets]
    intervals = bootstrap(inliers, *outlier_sets)
    return MeanMetrics(
        auroc=Estimate(fmean(result.auroc for result in results), *intervals["auroc"]),
        fpr95=Estimate(fmean(result.fpr95 for result in results), *intervals["fpr95"]),
        aupr_in=fmean(result.aupr_in for result in results),
        aupr_out=fmean(result.aupr_out for result in results),
        sets=results,
    )


class Accuracy(NamedTuple):
    shares: dict[str, float]  # by concept, the lowest first
    sampled_rows: int | None = None
    problem: str | None = None  # with the labels; the rest of the page does not need them


def concept_accuracy(rules: Rules | None, inliers: Table) -> Accuracy | None:
    """None if the inliers have no labels."""
    if rules is None or rules.detections or not any("_labels" in name for name in inliers):
        return None
    from mlnood.nn import accuracy

    sampled_rows = MAX_COUNTED_ROWS if inliers.rows > MAX_COUNTED_ROWS else None
    if sampled_rows:
        inliers = inliers.take(sample_rows(inliers.rows, sampled_rows))
    try:
        shares = accuracy(rules, inliers)
    except Error as error:
        return Accuracy({}, problem=str(error))
    lowest_first = dict(sorted(shares.items(), key=lambda item: item[1]))
    return Accuracy(lowest_first, sampled_rows) if shares else None


@dataclass(frozen=True)
class BrokenShares:
    """The share of rows whose most probable world breaks each rule, (rules,)."""

    inliers: np.ndarray
    sets: dict[str, np.ndarray]
    weights: np.ndarray
    sampled_rows: int | None  # if some set was too large to count in full

    @classmethod
    def of(cls, mln: MLN, missing: str, inliers: Table, outliers: Mapping[str, Table]) -> Self:
        def count(chunk: Table) -> Tensor:
            # With a concept missing, a rule is broken with some probability.
            return (mln.violations(chunk, "hard", missing) > 0.5).sum(0).cpu()

        def shares(table: Table) -> np.ndarray:
            if table.rows > MAX_COUNTED_ROWS:
                table = table.take(sample_rows(table.rows, MAX_COUNTED_ROWS))
            counts = table.map(count, rows_at_once(len(mln.rules), LARGE), "counting")
            return torch.stack(list(counts)).sum(0).numpy() / table.rows

        sets = {name: shares(table) for name, table in outliers.items()}
        is_sampled = any(table.rows > MAX_COUNTED_ROWS for table in (inliers, *outliers.values()))
        sampled_rows = MAX_COUNTED_ROWS if is_sampled else None
        return cls(shares(inliers), sets, mln.weights.numpy(), sampled_rows)

    @cached_property
    def outliers(self) -> np.ndarray | None:
        """Each set counts alike."""
        return np.mean(list(self.sets.values()), 0) if self.sets else None

    @property
    def gap(self) -> np.ndarray:
        """How well each rule tells outliers from inliers; with no outliers, how often it breaks."""
        if self.outliers is None:
            return self.inliers
        return np.sign(self.weights) * (self.outliers - self.inliers)
