"""How well scores separate outliers from inliers. Only the order of the scores matters."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_count, check_rate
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
    inliers, outliers = _ordered(id_scores, "inlier"), _ordered(ood_scores, "outlier")
    return Evaluation(
        auroc=float(_auroc(torch.from_numpy(inliers), torch.from_numpy(outliers))),
        fpr95=_fpr95(inliers, outliers),
        aupr_in=_average_precision(inliers, outliers),
        aupr_out=_average_precision(-outliers[::-1], -inliers[::-1]),
        false_alarms95=_fpr95(-outliers[::-1], -inliers[::-1]),
    )


def auroc(id_scores: Any, ood_scores: Any) -> Tensor:
    """The chance that an outlier outscores an inlier. Rows are the last axis; others broadcast."""
    inliers, outliers = _checked(id_scores, "inlier"), _checked(ood_scores, "outlier")
    inliers, outliers = _sort(inliers), _sort(outliers.to(inliers.device))
    try:
        batch = np.broadcast_shapes(inliers.shape[:-1], outliers.shape[:-1])
    except ValueError:
        shapes = f"{tuple(inliers.shape)} and {tuple(outliers.shape)}"
        raise DataError(f"scores of shapes {shapes} differ before their last axis") from None
    return _auroc(*(scores.expand(*batch, -1).contiguous() for scores in (inliers, outliers)))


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
    inliers = _ordered(id_scores, "inlier")
    sets = [_ordered(scores, "outlier") for scores in ood_sets]
    n, random = len(inliers), np.random.default_rng(seed)

    # For AUROC, rows are counted between edges that are closest among the highest inliers.
    ranks = np.append(np.geomspace(1, n, 64), np.linspace(1, n, 64)).round().astype(int)
    edges = np.unique(inliers[n - ranks])

    def shares(scores: np.ndarray) -> np.ndarray:
        """Of the rows between and on the edges: as observed, then in each resample."""
        ends = np.stack([scores.searchsorted(edges), scores.searchsorted(edges, "right")], 1)
        observed = np.diff(ends.ravel(), prepend=0, append=len(scores)) / len(scores)
        return np.vstack([observed, random.multinomial(len(scores), observed, draws) / len(scores)])

    own = shares(inliers)
    beaten = own.cumsum(1) - own / 2
    # A resample's k-th score lies at a quantile that is Beta(k, n - k + 1).
    quantile = random.beta(_accepted(n), n - _accepted(n) + 1, draws)
    thresholds = inliers[np.ceil(n * quantile).astype(int) - 1]
    means = np.zeros((2, draws))
    for outliers in sets:
        areas, m = (shares(outliers) * beaten).sum(1), len(outliers)
        exact = float(_auroc(torch.from_numpy(inliers), torch.from_numpy(outliers)))
        means[0] += (exact + areas[1:] - areas[0]).clip(0, 1)
        means[1] += random.binomial(m, outliers.searchsorted(thresholds, "right") / m) / m
    low, high = np.quantile(means / len(sets), [(1 - level) / 2, (1 + level) / 2], axis=1).tolist()
    return {"auroc": (low[0], high[0]), "fpr95": (low[1], high[1])}


def _checked(scores: Any, kind: str) -> Tensor:
    tensor = as_tensor(scores, f"{kind} scores").detach().double()
    if tensor.ndim == 0 or tensor.shape[-1] == 0:
        raise DataError(f"there are no {kind} scores: pass one for each row")
    if tensor.isnan().any():
        raise DataError(f"{kind} scores hold NaN, first in row {tensor.isnan().nonzero()[0, -1]}")
    return tensor


def _ordered(scores: Any, kind: str) -> np.ndarray:
    tensor = _checked(scores, kind)
    if tensor.numel() != len(tensor):
        raise DataError(f"{kind} scores have shape {tuple(tensor.shape)}; pass one for each row")
    return _sort(tensor.flatten()).cpu().numpy()


def _sort(scores: Tensor) -> Tensor:
    """NumPy sorts with vector instructions, several times faster than torch on a CPU."""
    return torch.from_numpy(np.sort(scores.numpy())) if scores.is_cpu else scores.sort().values


def _auroc(inliers: Tensor, outliers: Tensor) -> Tensor:
    """Both are sorted, which NumPy's search exploits."""
    pairs = 2 * inliers.shape[-1] * outliers.shape[-1]
    if not inliers.is_cpu:
        below, up_to = (torch.searchsorted(inliers, outliers, right=r) for r in (False, True))
        return (below + up_to).sum(-1).double() / pairs
    twice = np.empty(inliers.shape[:-1])
    lows, highs = inliers.numpy(), outliers.numpy()
    for at in np.ndindex(twice.shape):
        low, high = lows[at], highs[at]
        beaten = low.searchsorted(high)
        tied = low.take(beaten, mode="clip") == high
        twice[at] = 2 * beaten.sum() + (low.searchsorted(high[tied], "right") - beaten[tied]).sum()
    return torch.from_numpy(twice) / pairs


def _accepted(rows: int) -> int:
    return math.ceil(rows * 19 / 20)


def _fpr95(low: np.ndarray, high: np.ndarray) -> float:
    """The share of `high` at or under the threshold that takes in 95% of `low`. Both are sorted."""
    return float(high.searchsorted(low[_accepted(len(low)) - 1], "right") / len(high))


def _average_precision(low: np.ndarray, high: np.ndarray) -> float:
    """Mean precision in retrieving `low`, lowest first, at each of its own scores."""
    found = low.searchsorted(low, "right")
    return float(np.mean(found / (found + high.searchsorted(low, "right"))))
