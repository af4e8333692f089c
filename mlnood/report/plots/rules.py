"""Plots of rules: their weights, how often they break, their posterior, and the search for them.

A plot has room for `top` rules. It picks those that stand out, and its title says so.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mlnood.detector import Detector
from mlnood.detector.scene_door import door_for
from mlnood.errors import SettingError
from mlnood.mln import MLN
from mlnood.report.measures import BrokenShares
from mlnood.report.plots import style
from mlnood.report.plots.by_rule import caution, largest, rule_axes
from mlnood.report.plots.style import INK, INLIER, OUTLIER, QUIET, plain_label, styled

if TYPE_CHECKING:
    from mlnood.bayes import Posterior
    from mlnood.search import Discovery, Trace


@styled()
def weights(model: Detector | MLN, top: int = 50) -> Figure:
    """The heaviest rules' weights. Hard rules are hatched, and run to the edge."""
    mln = _mln(model)
    values = mln.weights.numpy()
    shown = largest(np.abs(values), top)
    figure, axes = rule_axes([rule.label for rule in mln.rules], shown, "Rule weights", "heaviest")
    values, rows = values[shown], np.arange(len(shown))
    hard = np.isinf(values)
    edge = 1.15 * np.abs(values[~hard]).max(initial=0) or 1
    colors = [INLIER if value >= 0 else OUTLIER for value in values[~hard]]
    bars = axes.barh(rows[~hard], values[~hard], 0.6, color=colors)
    axes.bar_label(bars, fmt="%.3g", padding=3, fontsize=8, color=QUIET)
    bars = axes.barh(rows[hard], edge, 0.6, color="white", edgecolor=INK, hatch="////", lw=0.8)
    axes.bar_label(bars, ["hard"] * len(bars), padding=3, fontsize=8)
    axes.axvline(0, color=QUIET, linewidth=0.8)
    axes.set(xlabel="weight", xmargin=0.14)
    axes.grid(False, axis="y")
    return figure


@styled()
def broken(model: Detector | MLN, inliers: Any, outliers: Any = None, top: int = 30) -> Figure:
    """The share of rows that break each rule, where inliers and outliers differ most."""
    mln = _mln(model)
    missing = model.missing if isinstance(model, Detector) else "error"
    door = door_for(mln.rules)
    found = BrokenShares.of(mln, missing, door.open(inliers), door.open_sets(outliers))
    shown = largest(found.gap, top)
    labels = [rule.label for rule in mln.rules]
    figure, axes = rule_axes(labels, shown, "How often rules are broken", "most telling")
    rows = np.arange(len(shown))
    by_inliers = found.inliers[shown]
    entries = []
    if found.outliers is not None:
        axes.hlines(rows, by_inliers, found.outliers[shown], color=style.FAINT, linewidth=1.2)
        (marks,) = axes.plot(found.outliers[shown], rows, "D", color=OUTLIER, markersize=4.5)
        label = "outliers (mean of the sets)" if len(found.sets) > 1 else "outliers"
        entries.append((marks, label))
    (marks,) = axes.plot(by_inliers, rows, "o", color=INLIER, markersize=5)
    axes.xaxis.set_major_formatter(style.PERCENT)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    right = max(axes.get_xlim()[1], 0.01)
    axes.set(xlabel="rows that break the rule", xlim=(-0.03 * right, right))
    style.legend(figure, [(marks, "inliers"), *entries])
    return figure


@styled()
def forest(posterior: "Posterior", top: int = 50, level: float = 0.9) -> Figure:
    """Each learned weight's posterior mean, with its 50% and `level` intervals."""
    mean, supported = posterior.mean.numpy(), posterior.supported.numpy()
    shown = largest(np.abs(mean), top, posterior.free.numpy())
    shown = shown[np.argsort(-mean[shown], kind="stable")]
    total = int(posterior.free.sum())
    figure, axes = rule_axes(posterior.labels, shown, "Posterior weights", "heaviest", total)
    rows = np.arange(len(shown))
    mean, supported = mean[shown], supported[shown]
    colors = np.where(supported, INLIER, style.FAINT).tolist()
    for share, width in [(level, 1.1), (0.5, 3.2)]:
        low, high = (end.numpy()[shown] for end in posterior.interval(share))
        axes.hlines(rows, low, high, colors=colors, linewidth=width)
    (filled,) = axes.plot(mean[supported], rows[supported], "o", markersize=5.5, color=INLIER)
    (hollow,) = axes.plot(
        mean[~supported], rows[~supported], "o", markersize=5.5, color=QUIET, mfc="white"
    )
    entries = [(filled, "supported"), (hollow, "not supported")]
    axes.axvline(0, color=QUIET, linewidth=0.8)
    axes.set_xlabel(f"weight: mean, 50% and {100 * level:g}% intervals")
    style.legend(figure, entries)
    caution(figure, posterior.problems)
    return figure


@styled()
def shrinkage(posterior: "Posterior", top: int = 50) -> Figure:
    """How far the prior pulls each learned weight to its centre, least first."""
    free = posterior.free.numpy()
    kappa = posterior.shrinkage.flatten(0, 1).numpy()
    shown = largest(-kappa.mean(0), top, free)
    figure, axes = rule_axes(posterior.labels, shown, "Shrinkage", "least shrunk", int(free.sum()))
    rows, kappa = np.arange(len(shown)), kappa[:, shown]
    for ends, width in [((0.05, 0.95), 1.1), ((0.25, 0.75), 3.2)]:
        axes.hlines(rows, *np.quantile(kappa, ends, axis=0), color=INLIER, linewidth=width)
    axes.plot(np.median(kappa, 0), rows, "o", color=INLIER, markersize=5.5)
    axes.set_xticks([0, 0.25, 0.5, 0.75, 1], ["0\ndata decides", "", "0.5", "", "1\nprior decides"])
    axes.set(xlabel="κ: median, 50% and 90% intervals", xlim=(-0.04, 1.04))
    caution(figure, posterior.problems)
    return figure


@styled()
def trace(posterior: "Posterior", top: int = 6) -> Figure:
    """Each chain's draws and their histogram, for the weights whose chains agree least."""
    samples, r_hat, ess = posterior.samples.numpy(), posterior.r_hat.numpy(), posterior.ess.numpy()
    priority = np.abs(posterior.mean.numpy()) if np.isnan(r_hat).all() else r_hat
    shown = largest(priority, top, posterior.free.numpy())
    figure, grid = style.panels(2 * len(shown), (4.2, 1.35), columns=2)
    figure.set_figheight(figure.get_figheight() + 0.3)
    grid[0].get_gridspec().set_width_ratios([6, 1])  # type: ignore[union-attr]
    draws = np.arange(0, samples.shape[1], samples.shape[1] // 1000 + 1)
    diverged = posterior.diverged.numpy().nonzero()[1]
    entries: dict[str, Any] = {}
    for rule, left, right in zip(shown, grid[::2], grid[1::2], strict=True):
        right.sharey(left)
        edges = np.histogram_bin_edges(samples[..., rule], 20)
        for chain, values in enumerate(samples[..., rule]):
            color = (INLIER, *style.COLORS)[chain % (1 + len(style.COLORS))]
            left.plot(draws, values[draws], color=color, linewidth=0.5, alpha=0.7)
            counts = np.histogram(values, edges)[0]
            outline = right.stairs(counts, edges, orientation="horizontal", color=color)
            entries[f"chain {chain + 1}"] = outline
        if len(diverged):
            floor = left.get_xaxis_transform()
            (entries["divergence"],) = left.plot(diverged, 0 * diverged, "|k", transform=floor)
        left.set_title(plain_label(posterior.labels[rule], 80), fontsize=9, fontweight="normal")
        left.set_xmargin(0)
        right.set_axis_off()
        if not np.isnan(r_hat[rule]):
            checks = f"R-hat {r_hat[rule]:.3f}\nESS {ess[rule]:,.0f}"
            right.text(1, 1, checks, transform=right.transAxes, ha="right", size=8, color=QUIET)
    grid[-2].set_xlabel("draw")
    style.legend(figure, [(handle, label) for label, handle in entries.items()], columns=5)
    caution(figure, posterior.problems)
    return figure


@styled()
def search(found: "Discovery | Trace") -> Figure:
    """The metric against the number of rules, on the rows that the search saw and on others."""
    path: Any = getattr(found, "trace", found)
    figure, (axes,) = style.panels(size=(6.4, 3.6))
    sizes, seen, held, error = np.array(
        [(step.rules, step.score, step.held_out, step.error) for step in path], dtype=float
    ).T
    (line,) = axes.plot(sizes, seen, "o-", color=INLIER, markersize=4)
    entries: list[tuple[Any, str]] = [(line, "rows searched")]
    if np.isfinite(held).any():
        band = axes.fill_between(sizes, held - error, held + error, color=OUTLIER, alpha=0.15, lw=0)
        (line,) = axes.plot(sizes, held, "D--", color=OUTLIER, markersize=3.5)
        label = "held out ± 1 s.e." if np.isfinite(error).any() else "held out"
        entries.append(((band, line), label))
    if len(path) > 2:
        later = np.array([seen, held, held - error, held + error])[:, 1:]
        low, high = np.nanmin(later), np.nanmax(later)
        span = high - low
        # The first rule's leap would flatten the part of the curve where the choice is made.
        if 0 < 2 * span < np.ptp(seen):
            axes.set_ylim(low - span / 3, high + span / 3)
            style.corner_note(axes, f"starts at {seen[0]:.3g}, off the scale")
    chosen = axes.axvline(sizes[path.chosen], color=INK, linewidth=1, linestyle=":")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(title="Search for rules", xlabel="rules found", ylabel=plain_label(path.metric, 44, 2))
    style.legend(figure, [*entries, (chosen, f"chosen: {path[path.chosen].rules}")], columns=3)
    return figure


def _mln(model: Detector | MLN) -> MLN:
    mln = model.mln if isinstance(model, Detector) else model
    if not isinstance(mln, MLN) or not len(mln.rules):
        raise SettingError("this plot needs an MLN, or a fitted detector that has rules")
    return mln
