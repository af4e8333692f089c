"""Plots of a detector's scores: ROC curves, distributions and the calibration."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from mlnood.data import as_tensor
from mlnood.detector import Detector
from mlnood.detector.comparison import FUSION
from mlnood.errors import DataError
from mlnood.metrics import auroc
from mlnood.report.plots import style
from mlnood.report.plots.style import INK, INLIER, OUTLIER, PANEL, QUIET, literal, styled
from mlnood.report.survey import DataSet

_POINTS = 200  # on a curve, however many rows there are


def roc(id_scores: Any, ood_scores: Any) -> Figure:
    """The ROC curve of one set of outliers' scores, or of each in a dictionary."""
    sets = _named(ood_scores)
    if not sets:
        raise DataError("a ROC curve needs the scores of some outliers")
    inliers = _sorted(id_scores, "inlier")
    return mean_roc({name: (inliers, [each]) for name, each in sets.items()}, "ROC by outlier set")


@styled()
def mean_roc(curves: Mapping[str, tuple[Any, Sequence[Any]]], title: str) -> Figure:
    """For each name, the mean ROC curve of its inliers' scores against its outlier sets'."""
    figure, (axes,) = style.panels()
    least = min(max(1 / len(inliers) for inliers, _ in curves.values()), 0.01)
    rates, entries = np.geomspace(max(least, 1e-5), 1, _POINTS), []
    for index, (name, (inliers, sets)) in enumerate(curves.items()):
        inliers, sets = _sorted(inliers, "inlier"), [_sorted(each, "outlier") for each in sets]
        caught = np.mean([_caught(inliers, outliers, rates) for outliers in sets], 0)
        look = {"color": INK, "linewidth": 2.2} if name == FUSION else style.line_style(index)
        (line,) = axes.plot(rates, caught, **look)
        area = fmean(float(auroc(inliers, outliers)) for outliers in sets)
        entries.append((line, f"{literal(name, 18)} ({100 * area:.2f})"))
    axes.plot(rates, rates, color=style.FAINT, linewidth=0.8)
    axes.text(0.4, 0.36, "chance", color=QUIET, fontsize=8, va="top")
    style.log_percent(axes, axes.xaxis, rates[0])
    axes.yaxis.set_major_formatter(style.PERCENT)
    axes.set(title=title, xlabel="inliers flagged", ylabel="outliers caught", ylim=(0, 1.02))
    axes.set_title("AUROC in brackets", loc="right", color=QUIET, fontsize=8, fontweight="normal")
    style.legend(figure, entries)
    return figure


def _caught(inliers: np.ndarray, outliers: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """The ROC curve at these false-alarm rates. A tie is crossed in a straight line."""
    n = len(inliers)
    cuts = inliers[n - (rates * n + 1 + 1e-9).astype(int).clip(max=n)]
    (fewest, most), (low, high) = (
        [1 - each.searchsorted(cuts, side) / len(each) for side in ("right", "left")]
        for each in (inliers, outliers)
    )
    return low + (high - low) * (rates - fewest) / (most - fewest)


@styled()
def scores(id_scores: Any, ood_scores: Any = None, threshold: float | None = None) -> Figure:
    """A histogram for the inliers and for each set of outliers, on one axis."""
    sets = [("inliers", _sorted(id_scores, "inlier")), *_named(ood_scores).items()]
    figure, (axes,) = style.panels(
        size=(PANEL, max(2.6, 2 + 0.25 * len(sets)) + 0.6 * (len(sets) > 1))
    )
    # Each set counts alike, and its most extreme rows do not set the range.
    typical = np.concatenate([np.quantile(s, np.linspace(0.001, 0.999, 100)) for _, s in sets])
    typical = typical[np.isfinite(typical)]
    style.tame(axes, axes.xaxis, typical)
    scale = axes.xaxis.get_transform()
    ends = np.append(typical, [] if threshold is None else threshold)
    low, high = scale.transform(np.array([ends.min(), ends.max()]))
    bins = int(np.clip(2 * np.sqrt(np.median([len(each) for _, each in sets])), 12, 70))
    edges = scale.inverted().transform(np.linspace(low, high if high > low else low + 1, bins + 1))
    for row, (_, each) in enumerate(sets):
        counts = np.diff(each.searchsorted(edges[1:-1]), prepend=0, append=len(each))
        color, heights = OUTLIER if row else INLIER, 0.85 * counts / counts.max() - row
        axes.stairs(heights, edges, baseline=-row, fill=True, color=color, alpha=0.75, linewidth=0)
        axes.axhline(-row, color=style.FAINT, linewidth=0.6, zorder=0.9)
    if threshold is not None:
        axes.axvline(threshold, color=INK, linewidth=1, linestyle=(0, (4, 2)))
        axes.annotate("flagged →", (threshold, 0.8), (4, -3), textcoords="offset points", size=8)
    axes.set_yticks(0.3 - np.arange(len(sets)), [literal(name, 20) for name, _ in sets])
    axes.set(title="Scores", xlabel="score", ylim=(1 - len(sets), 1))
    axes.grid(False, axis="y")
    axes.spines["left"].set_visible(False)
    return figure


@styled()
def calibration(detector: Detector, inliers: Any) -> Figure:
    """Whether p-values keep their promise on these inliers, and each part's fitted tail."""
    drawings = _calibration(DataSet.of(detector, inliers))
    figure, axes = style.panels(len(drawings), (3.3, 2.8))
    for draw, each in zip(drawings, axes, strict=True):
        draw(each)
    return figure


@styled()
def calibration_apart(inliers: DataSet) -> list[Figure]:
    """The panels of `calibration` as figures of their own, which a page can reflow."""
    figures = []
    for draw in _calibration(inliers):
        figure, (axes,) = style.panels(size=(3.3, 2.6))
        draw(axes)
        figures.append(figure)
    return figures


def _calibration(inliers: DataSet) -> list[Callable[[Axes], None]]:
    tails = [partial(_tail, name, *part) for name, part in inliers.calibrated().items()]
    return [partial(_promise, inliers.scored.p_values, inliers.detector.scorer.ranks.rows), *tails]


def _promise(p_values: Tensor, calibration_rows: int, axes: Axes) -> None:
    from scipy.special import betaincinv

    found = np.sort(p_values.numpy())
    # Both the calibration rows and these rows are samples, and their variances add.
    rows = 1 / (1 / len(found) + 1 / calibration_rows)
    alphas = np.geomspace(least := min(max(1 / rows, 1e-5), 0.01), 1, _POINTS)
    band = [betaincinv(alphas * rows, (1 - alphas) * rows + 1e-9, q) for q in (0.025, 0.975)]
    axes.fill_between(alphas, *band, color=style.GRID, linewidth=0, label="within chance")
    axes.plot(alphas, alphas, color=INK, linewidth=1, linestyle=(0, (4, 2)), label="promised")
    flagged = found.searchsorted(alphas, "right") / len(found)
    axes.plot(alphas, np.where(flagged > 0, flagged, np.nan), color=INLIER, label="observed")
    style.log_percent(axes, axes.xaxis, least)
    style.log_percent(axes, axes.yaxis, least)
    axes.set(title="False alarms", xlabel="alpha", ylabel="inliers flagged")
    axes.legend(loc="upper left")


def _tail(name: str, raw: Tensor, surprisals: Tensor, axes: Axes) -> None:
    values, fitted = raw.numpy(), np.exp(-surprisals.numpy())
    n, order = len(values), values.argsort()
    ranks = np.append(np.geomspace(1, n, _POINTS // 2), np.linspace(1, n, _POINTS // 2))
    rows = order[n - np.unique(ranks.round().astype(int))]
    # The lowest scores are cut, since only the upper tail matters and they may lie far out.
    rows = rows[values[rows] >= values[order[n // 200]]]
    observed = 1 - values[order].searchsorted(values[rows]) / n
    dot = "o" if len(np.unique(values[rows])) < 20 else ""  # a few tied values make no curve
    axes.locator_params("x", nbins=5)
    style.tame(axes, axes.xaxis, np.append(values[order[n // 200 :: n // 200 + 1]], values.max()))
    axes.plot(values[rows], observed, color=INLIER, marker=dot, markersize=4, label="observed")
    look: dict[str, Any] = {"linewidth": 1, "linestyle": (0, (4, 2)), "marker": dot and "x"}
    axes.plot(values[rows], fitted[rows].clip(1e-30), color=INK, label="fitted", **look)
    style.log_percent(axes, axes.yaxis, min(0.5 / n, 0.05))
    axes.set(title=literal(name, 24), xlabel="raw score", ylabel="inliers scoring as high")
    axes.legend(loc="upper right")


def _named(ood_scores: Any) -> dict[str, np.ndarray]:
    if not isinstance(ood_scores, Mapping):
        ood_scores = {} if ood_scores is None else {"outliers": ood_scores}
    return {str(name): _sorted(each, f"'{name}'") for name, each in ood_scores.items()}


def _sorted(values: Any, whose: str) -> np.ndarray:
    array = as_tensor(values, f"{whose} scores").double().numpy(force=True)
    if not array.ndim or not 0 < array.size == len(array):
        raise DataError(f"{whose} scores have shape {array.shape}; pass one for each row")
    if not np.isfinite(array).all():
        raise DataError(f"{whose} scores are not finite in row {np.isfinite(array).argmin()}")
    return np.sort(array.ravel())
