"""How well scores separate outliers from inliers. Only the order of the scores matters."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_count, check_rate, check_seed
from mlnood.data import as_tensor
from mlnood.display import Records, Tabular
from mlnood.errors import DataError, SettingError


@dataclass(frozen=True, repr=False)
class Evaluation(Tabular):
    """Fractions between 0 and 1."""

    auroc: float
    fpr95: float  # outliers accepted when 95% of inliers are
    aupr_in: float
    aupr_out: float
    false_alarms95: float  # inliers flagged when 95% of outliers are: pytorch-ood's FPR95TPR

    def records(self) -> Records:
        return [asdict(self)]


def evaluate(id_scores: Any, ood_scores: Any) -> Evaluation:
    """Compare the scores of known inliers and known outliers. Ties count as half."""
    inliers = _sorted_scores(id_scores, "inlier")
    outliers = _sorted_scores(ood_scores, "outlier")
    # Negated, the outliers are the low scorers, so the two sets change roles.
    negated_inliers, negated_outliers = -inliers[::-1], -outliers[::-1]
    return Evaluation(
        auroc=_auroc_of_sorted(inliers, outliers),
        fpr95=_fpr95(inliers, outliers),
        aupr_in=_average_precision(inliers, outliers),
        aupr_out=_average_precision(negated_outliers, negated_inliers),
        false_alarms95=_fpr95(negated_outliers, negated_inliers),
    )


def auroc(id_scores: Any, ood_scores: Any) -> Tensor:
    """The chance that an outlier outscores an inlier. Rows are the last axis; others broadcast."""
    inliers = _checked(id_scores, "inlier")
    outliers = _checked(ood_scores, "outlier").to(inliers.device)
    try:
        shape = np.broadcast_shapes(inliers.shape[:-1], outliers.shape[:-1])
    except ValueError:
        shapes = f"{tuple(inliers.shape)} and {tuple(outliers.shape)}"
        raise DataError(f"scores of shapes {shapes} differ before their last axis") from None
    inliers = _sort(inliers).expand(*shape, -1).contiguous()
    outliers = _sort(outliers).expand(*shape, -1).contiguous()
    if inliers.is_cpu:
        lows, highs = inliers.numpy(), outliers.numpy()
        areas = [_auroc_of_sorted(lows[index], highs[index]) for index in np.ndindex(shape)]
        return torch.tensor(areas, dtype=torch.float64).reshape(shape)
    below = torch.searchsorted(inliers, outliers)
    at_or_below = torch.searchsorted(inliers, outliers, right=True)
    pairs = inliers.shape[-1] * outliers.shape[-1]
    return (below + at_or_below).sum(-1).double() / (2 * pairs)


def bootstrap(
    id_scores: Any, *ood_sets: Any, level: float = 0.95, draws: int = 1000, seed: int = 0
) -> dict[str, tuple[float, float]]:
    """Percentile intervals of `auroc` and `fpr95`, each averaged over the outlier sets.

    Rows are resampled as if independent. The sets share each resample of the inliers. Only counts
    are drawn, so after the sort the cost does not grow with the rows.
    """
    if not ood_sets:
        raise SettingError("bootstrap needs the scores of at least one set of outliers")
    check_rate("level", level)
    check_count("draws", draws, at_least=2)
    check_seed(seed)
    inliers = _sorted_scores(id_scores, "inlier")
    outlier_sets = [_sorted_scores(scores, "outlier") for scores in ood_sets]

    resamples = _Resamples(inliers, draws, seed)
    sums = {"auroc": np.zeros(draws), "fpr95": np.zeros(draws)}
    for outliers in outlier_sets:
        sums["auroc"] += resamples.auroc(outliers)
        sums["fpr95"] += resamples.fpr95(outliers)
    intervals = {}
    for metric, total in sums.items():
        low, high = np.quantile(total / len(outlier_sets), [(1 - level) / 2, (1 + level) / 2])
        intervals[metric] = (float(low), float(high))
    return intervals


class _Resamples:
    """Resamples of the inliers. A method resamples some outliers too, and scores each draw.

    All scores come sorted.
    """

    def __init__(self, inliers: np.ndarray, draws: int, seed: int) -> None:
        self._inliers = inliers
        self._draws = draws
        self._random = np.random.default_rng(seed)
        rows = len(inliers)

        # For AUROC, rows are counted in bins, whose edges are closest among the highest inliers.
        ranks_from_top = np.append(np.geomspace(1, rows, 64), np.linspace(1, rows, 64))
        self._edges = np.unique(inliers[rows - ranks_from_top.round().astype(int)])
        shares = self._bin_shares(inliers)
        # The share of the inliers that a row in each bin outscores.
        self._outscored = shares.cumsum(1) - shares / 2

        # For FPR95: a resample's k-th score lies at a quantile that is Beta(k, rows - k + 1).
        k = _accepted_rows(rows)
        quantiles = self._random.beta(k, rows - k + 1, draws)
        self._thresholds = inliers[np.ceil(rows * quantiles).astype(int) - 1]

    def auroc(self, outliers: np.ndarray) -> np.ndarray:
        """The exact area, moved by as much as each resample moves the area of the bins."""
        binned_areas = (self._bin_shares(outliers) * self._outscored).sum(1)
        observed, resampled = binned_areas[0], binned_areas[1:]
        exact = _auroc_of_sorted(self._inliers, outliers)
        return (exact + resampled - observed).clip(0, 1)

    def fpr95(self, outliers: np.ndarray) -> np.ndarray:
        rows = len(outliers)
        accepted_shares = outliers.searchsorted(self._thresholds, "right") / rows
        return self._random.binomial(rows, accepted_shares) / rows

    def _bin_shares(self, scores: np.ndarray) -> np.ndarray:
        """The shares of rows between and on the edges: as observed, then in each resample."""
        rows = len(scores)
        below_edge = scores.searchsorted(self._edges)
        up_to_edge = scores.searchsorted(self._edges, "right")
        bin_ends = np.stack([below_edge, up_to_edge], 1).ravel()
        observed = np.diff(bin_ends, prepend=0, append=rows) / rows
        resampled = self._random.multinomial(rows, observed, self._draws) / rows
        return np.vstack([observed, resampled])


def _checked(scores: Any, whose: str) -> Tensor:
    tensor = as_tensor(scores, f"{whose} scores").detach().double()
    if tensor.ndim == 0 or tensor.shape[-1] == 0:
        raise DataError(f"there are no {whose} scores: pass one for each row")
    if tensor.isnan().any():
        row = tensor.isnan().nonzero()[0, -1]
        raise DataError(f"{whose} scores hold NaN, first in row {row}")
    return tensor


def _sorted_scores(scores: Any, whose: str) -> np.ndarray:
    tensor = _checked(scores, whose)
    if tensor.numel() != len(tensor):
        raise DataError(f"{whose} scores have shape {tuple(tensor.shape)}; pass one for each row")
    return _sort(tensor.flatten()).cpu().numpy()


def _sort(scores: Tensor) -> Tensor:
    """NumPy sorts with vector instructions, several times faster than torch on a CPU."""
    return torch.from_numpy(np.sort(scores.numpy())) if scores.is_cpu else scores.sort().values


def _auroc_of_sorted(inliers: np.ndarray, outliers: np.ndarray) -> float:
    """NumPy's search is faster for sorted queries. Only those that tie are searched for twice."""
    below = inliers.searchsorted(outliers)
    is_tied = inliers.take(below, mode="clip") == outliers
    ties = inliers.searchsorted(outliers[is_tied], "right") - below[is_tied]
    return float((below.sum() + ties.sum() / 2) / (len(inliers) * len(outliers)))


def _accepted_rows(rows: int) -> int:
    """The fewest that make up 95% of the rows."""
    return math.ceil(rows * 19 / 20)


def _fpr95(low: np.ndarray, high: np.ndarray) -> float:
    """The share of `high` at or under the threshold that takes in 95% of `low`. Both are sorted."""
    threshold = low[_accepted_rows(len(low)) - 1]
    return float(high.searchsorted(threshold, "right") / len(high))


def _average_precision(low: np.ndarray, high: np.ndarray) -> float:
    """Mean precision in retrieving `low`, lowest first, at each of its own scores."""
    true_positives = low.searchsorted(low, "right")
    false_positives = high.searchsorted(low, "right")
    return float(np.mean(true_positives / (true_positives + false_positives)))
