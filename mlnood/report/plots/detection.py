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
from mlnood.report.measures import DataSet
from mlnood.report.plots import style
from mlnood.report.plots.style import INK, INLIER, OUTLIER, PANEL, QUIET, plain_label, styled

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
    rates = np.geomspace(max(least, 1e-5), 1, _POINTS)
    entries = []
    for index, (name, (inliers, sets)) in enumerate(curves.items()):
        inliers = _sorted(inliers, "inlier")
        sets = [_sorted(each, "outlier") for each in sets]
        caught = np.mean([_caught(inliers, outliers, rates) for outliers in sets], 0)
        look = {"color": INK, "linewidth": 2.2} if name == FUSION else style.line_style(index)
        (line,) = axes.plot(rates, caught, **look)
        area = fmean(float(auroc(inliers, outliers)) for outliers in sets)
        entries.append((line, f"{plain_label(name, 18)} ({100 * area:.2f})"))
    axes.plot(rates, rates, color=style.FAINT, linewidth=0.8)
    axes.text(0.4, 0.36, "chance", color=QUIET, fontsize=8, va="top")
    style.log_percent(axes, axes.xaxis, rates[0])
    axes.yaxis.set_major_formatter(style.PERCENT)
    axes.set(title=title, xlabel="inliers flagged", ylabel="outliers caught", ylim=(0, 1.02))
    style.corner_note(axes, "AUROC in brackets")
    style.legend(figure, entries)
    return figure


def _caught(inliers: np.ndarray, outliers: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """The ROC curve at these false-alarm rates. A tie is crossed in a straight line."""
    # The threshold for a rate is the score of the first inlier that it leaves unflagged.
    rank_from_top = (rates * len(inliers) + 1 + 1e-9).astype(int).clip(max=len(inliers))
    thresholds = inliers[len(inliers) - rank_from_top]
    least_rate, most_rate = _shares_above(inliers, thresholds)
    least_caught, most_caught = _shares_above(outliers, thresholds)
    across_tie = (rates - least_rate) / (most_rate - least_rate)
    return least_caught + (most_caught - least_caught) * across_tie


def _shares_above(ascending: np.ndarray, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the scores above each threshold: without those that equal it, and with them."""
    without_ties = 1 - ascending.searchsorted(thresholds, "right") / len(ascending)
    with_ties = 1 - ascending.searchsorted(thresholds, "left") / len(ascending)
    return without_ties, with_ties


@styled()
def scores(id_scores: Any, ood_scores: Any = None, threshold: float | None = None) -> Figure:
    """A histogram for the inliers and for each set of outliers, on one axis."""
    sets = [("inliers", _sorted(id_scores, "inlier")), *_named(ood_scores).items()]
    height = max(2.6, 2 + 0.25 * len(sets))
    if len(sets) > 1:
        height += 0.6  # to match the ROC curves beside it, which have a legend
    figure, (axes,) = style.panels(size=(PANEL, height))
    edges = _bin_edges(axes, [each for _, each in sets], threshold)
    for row, (_, each) in enumerate(sets):
        counts = np.diff(each.searchsorted(edges[1:-1]), prepend=0, append=len(each))
        heights = 0.85 * counts / counts.max() - row
        color = OUTLIER if row else INLIER
        axes.stairs(heights, edges, baseline=-row, fill=True, color=color, alpha=0.75, linewidth=0)
        axes.axhline(-row, color=style.FAINT, linewidth=0.6, zorder=0.9)
    if threshold is not None:
        axes.axvline(threshold, color=INK, linewidth=1, linestyle=(0, (4, 2)))
        axes.annotate("flagged →", (threshold, 0.8), (4, -3), textcoords="offset points", size=8)
    axes.set_yticks(0.3 - np.arange(len(sets)), [plain_label(name, 20) for name, _ in sets])
    axes.set(title="Scores", xlabel="score", ylim=(1 - len(sets), 1))
    axes.grid(False, axis="y")
    axes.spines["left"].set_visible(False)
    return figure


def _bin_edges(axes: Axes, sets: list[np.ndarray], threshold: float | None) -> np.ndarray:
    """Choose the x axis's scale, and give edges that look evenly spaced on it."""
    # Each set counts alike, and its most extreme rows do not set the range.
    typical = np.concatenate([np.quantile(each, np.linspace(0.001, 0.999, 100)) for each in sets])
    typical = typical[np.isfinite(typical)]
    style.compress_tail(axes, typical)
    shown = typical if threshold is None else np.append(typical, threshold)
    scale = axes.xaxis.get_transform()
    low, high = scale.transform(np.array([shown.min(), shown.max()]))
    if high <= low:
        high = low + 1
    bins = int(np.clip(2 * np.sqrt(np.median([len(each) for each in sets])), 12, 70))
    return scale.inverted().transform(np.linspace(low, high, bins + 1))


@styled()
def calibration(detector: Detector, inliers: Any) -> Figure:
    """Whether p-values keep their promise on these inliers, and each part's fitted tail."""
    drawings = _calibration_panels(DataSet.of(detector, inliers))
    figure, axes = style.panels(len(drawings), (3.3, 2.8))
    for draw, each in zip(drawings, axes, strict=True):
        draw(each)
    return figure


@styled()
def calibration_apart(inliers: DataSet) -> list[Figure]:
    """The panels of `calibration` as figures of their own, which a page can reflow."""
    figures = []
    for draw in _calibration_panels(inliers):
        figure, (axes,) = style.panels(size=(3.3, 2.6))
        draw(axes)
        figures.append(figure)
    return figures


def _calibration_panels(inliers: DataSet) -> list[Callable[[Axes], None]]:
    tails = [partial(_draw_tail, name, *part) for name, part in inliers.fitted_tails().items()]
    return [
        partial(_draw_false_alarms, inliers.scored.p_values, inliers.detector.scorer.ranks.rows),
        *tails,
    ]


def _draw_false_alarms(p_values: Tensor, calibration_rows: int, axes: Axes) -> None:
    from scipy.special import betaincinv

    found = np.sort(p_values.numpy())
    # Both the calibration rows and these rows are samples, and their variances add.
    rows = 1 / (1 / len(found) + 1 / calibration_rows)
    least = min(max(1 / rows, 1e-5), 0.01)
    alphas = np.geomspace(least, 1, _POINTS)
    band = [betaincinv(alphas * rows, (1 - alphas) * rows + 1e-9, q) for q in (0.025, 0.975)]
    axes.fill_between(alphas, *band, color=style.GRID, linewidth=0, label="within chance")
    axes.plot(alphas, alphas, color=INK, linewidth=1, linestyle=(0, (4, 2)), label="promised")
    flagged = found.searchsorted(alphas, "right") / len(found)
    axes.plot(alphas, np.where(flagged > 0, flagged, np.nan), color=INLIER, label="observed")
    style.log_percent(axes, axes.xaxis, least)
    style.log_percent(axes, axes.yaxis, least)
    axes.set(title="False alarms", xlabel="alpha", ylabel="inliers flagged")
    axes.legend(loc="upper left")


def _draw_tail(name: str, raw: Tensor, surprisals: Tensor, axes: Axes) -> None:
    order = raw.numpy().argsort()
    ascending = raw.numpy()[order]
    fitted = np.exp(-surprisals.numpy()[order]).clip(1e-30)
    rows = len(ascending)
    # The lowest scores are cut, since only the upper tail matters and they may lie far out.
    cut = rows // 200
    ranks = np.append(np.geomspace(1, rows, _POINTS // 2), np.linspace(1, rows, _POINTS // 2))
    drawn = rows - np.unique(ranks.round().astype(int))
    drawn = drawn[ascending[drawn] >= ascending[cut]]
    values = ascending[drawn]
    observed = 1 - ascending.searchsorted(values) / rows

    axes.locator_params("x", nbins=5)
    style.compress_tail(axes, np.append(ascending[cut :: cut + 1], ascending[-1]))
    has_few_values = len(np.unique(values)) < 20  # which make no curve
    dot, cross = ("o", "x") if has_few_values else ("", "")
    axes.plot(values, observed, color=INLIER, marker=dot, markersize=4, label="observed")
    dashed: dict[str, Any] = {"linewidth": 1, "linestyle": (0, (4, 2))}
    axes.plot(values, fitted[drawn], color=INK, marker=cross, label="fitted", **dashed)
    style.log_percent(axes, axes.yaxis, min(0.5 / rows, 0.05))
    axes.set(title=plain_label(name, 24), xlabel="raw score", ylabel="inliers scoring as high")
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
