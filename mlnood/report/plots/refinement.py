"""Plots of the linear trend between features and scores on which RTL rests (Fan et al., 2024)."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mlnood import testtime
from mlnood.data import as_tensor
from mlnood.data.evidence import sample_rows
from mlnood.errors import DataError
from mlnood.metrics import auroc
from mlnood.report.plots import style
from mlnood.report.plots.style import INK, INLIER, OUTLIER, styled
from mlnood.testtime.batch import checked

_DOTS = 4000  # rows that are drawn; every row is fitted


@styled()
def rtl(features: Any, scores: Any, outlier: Any = None) -> Figure:
    """Scores against RTL's fit to them. `outlier`, true for known outliers, only colours rows."""
    _, given, fitted, is_outlier = _fit(features, scores, outlier)
    figure, (axes,) = style.panels(size=(5.4, 4))
    rows = _drawn(len(given))
    entries = _dots(
        axes, fitted[rows], given[rows], None if is_outlier is None else is_outlier[rows]
    )
    ends = [fitted[rows].min(), fitted[rows].max()]
    entries.append((axes.plot(ends, ends, color=INK, linewidth=1)[0], "fit"))
    title = f"RTL fit: R² = {fitted.var() / given.var():.2f}"
    if is_outlier is not None and 0 < is_outlier.sum() < len(is_outlier):
        before, after = (100 * float(auroc(s[~is_outlier], s[is_outlier])) for s in (given, fitted))
        title += f", AUROC {before:.1f} → {after:.1f}"
    axes.set(title=title, xlabel="refined score: linear in the features", ylabel="score")
    style.legend(figure, entries, columns=3)
    return figure


@styled()
def canonical(features: Any, scores: Any, outlier: Any = None) -> Figure:
    """The features in a plane, coloured by score and, if `outlier` is given, by that too.

    A single score has one canonical direction, that of its regression on the features. The other
    axis is the first principal component of what that direction leaves unexplained.
    """
    z, given, fitted, is_outlier = _fit(features, scores, outlier)
    rows = _drawn(len(given))
    x = (fitted[rows] - fitted.mean()) / (fitted.std() or 1)
    y = _leading_component(z[rows].double().numpy(force=True), x)
    figure, axes = style.panels(1 if is_outlier is None else 2, (4.9, 4))
    low, high = np.quantile(given, [0.01, 0.99])
    dots = axes[0].scatter(x, y, 7, given[rows], vmin=low, vmax=high, cmap="viridis", linewidths=0)
    bar = figure.colorbar(dots, label="score", aspect=30, extend="both")
    bar.ax.tick_params(length=0, labelsize=8.5, labelcolor=style.QUIET)
    bar.ax.spines[:].set_visible(False)
    axes[0].set_title(f"Canonical correlation {fitted.std() / given.std():.2f}")
    if is_outlier is not None:
        style.legend(figure, _dots(axes[1], x, y, is_outlier[rows]))
        axes[1].set_title("The same rows, by what they are")
    for each in axes:
        each.set(xlabel="canonical variate of the features", ylabel="main remaining direction")
    return figure


def _fit(
    features: Any, scores: Any, outlier: Any
) -> tuple[torch.Tensor, np.ndarray, np.ndarray, np.ndarray | None]:
    z, s = checked(features, scores)
    if len(s) < 3 or s.min() == s.max():
        raise DataError("this plot needs at least three rows, and scores that differ")
    is_outlier = (
        None if outlier is None else as_tensor(outlier, "outlier").double().numpy(force=True)
    )
    if is_outlier is not None:
        if is_outlier.shape != s.shape or not np.isin(is_outlier, (0, 1)).all():
            raise DataError(f"outlier must be true or false for each of the {len(s)} rows")
        is_outlier = is_outlier == 1
    return z, s.numpy(force=True), testtime.rtl(z, s).numpy(force=True), is_outlier


def _drawn(rows: int) -> np.ndarray:
    """A sample in random order, so that no kind of row hides another."""
    return np.random.default_rng(0).permutation(sample_rows(rows, _DOTS).numpy())


def _leading_component(features: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The first principal component, standardised, of the features' residuals on `x`."""
    basis = np.linalg.qr(np.stack([np.ones_like(x), x], 1))[0]
    residuals = features - basis @ (basis.T @ features)
    y = residuals @ np.random.default_rng(0).normal(size=residuals.shape[1])
    for _ in range(50):  # power iteration: a full decomposition of wide features takes seconds
        y /= np.abs(y).max() or 1
        y = residuals @ (y @ residuals)
    return y / (y.std() or 1)


def _dots(
    axes: Axes, x: np.ndarray, y: np.ndarray, is_outlier: np.ndarray | None
) -> list[tuple[Any, str]]:
    kinds = [("rows", np.ones(len(x), bool), INLIER, "o")]
    if is_outlier is not None:
        kinds = [("inliers", ~is_outlier, INLIER, "o"), ("outliers", is_outlier, OUTLIER, "^")]
    entries = []
    for label, rows, color, marker in kinds:
        axes.scatter(x[rows], y[rows], 9, color=color, marker=marker, alpha=0.45, linewidths=0)
        entries.append((axes.scatter([], [], 24, color=color, marker=marker), label))
    return entries
