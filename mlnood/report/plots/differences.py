"""Forest plots of how weights differ between groups, or between two posteriors."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from mlnood.report.plots import style
from mlnood.report.plots.by_rule import caution, largest, rule_axes
from mlnood.report.plots.style import FAINT, GRID, INLIER, OUTLIER, QUIET, plain_label, styled

if TYPE_CHECKING:
    from mlnood.bayes import Posterior
    from mlnood.bayes.contrast import Contrast

_COLORS = (INLIER, *style.COLORS)  # one for each group that is shown
_INCHES_PER_GROUP = 0.075


@styled()
def groups(posterior: "Posterior", top: int = 12, level: float = 0.9) -> Figure:
    """Each group's weight, over the population's, for the rules in which the groups differ most.

    Of more than eight groups, it shows those that differ most.
    """
    contrasts = posterior.differences(level).contrasts
    differs = np.array([each.differs.numpy() for each in contrasts.values()])
    priority = np.array([_priority(each) for each in contrasts.values()])
    shown_groups = np.sort(largest(priority.max(1), len(_COLORS)))
    shown = largest(priority.max(0), top)
    free = np.flatnonzero(posterior.free)
    title = "Weights by group"
    if len(shown_groups) < len(contrasts):
        title = f"Weights in {len(shown_groups)} of {len(contrasts)} groups"
    figure, axes = rule_axes(posterior.labels, free[shown], title, "most varied", len(free))
    figure.set_figheight(
        figure.get_figheight() + _INCHES_PER_GROUP * len(shown) * len(shown_groups)
    )

    rows = np.arange(len(shown))
    low, high = (end.numpy()[free[shown]] for end in posterior.interval(level))
    entries: list[tuple[object, str]] = [
        (axes.barh(rows, high - low, 0.86, low, color=GRID), "population")
    ]
    offsets = np.linspace(-0.43, 0.43, len(shown_groups) + 2)[1:-1]
    for index, offset, color in zip(shown_groups, offsets, _COLORS, strict=False):
        name, own = list(posterior.groups.items())[index]
        mean, low, high = (each.numpy()[free[shown]] for each in (own.mean, *own.interval(level)))
        lines = axes.hlines(rows + offset, low, high, color=color, linewidth=1.2)
        fills = np.where(differs[index, shown], color, "white").tolist()
        axes.scatter(mean, rows + offset, 16, fills, edgecolors=color, linewidths=0.9, zorder=3)
        entries.append((lines, plain_label(name, 20)))
    axes.use_sticky_edges = False
    axes.autoscale(axis="x")
    axes.grid(False, axis="y")
    axes.set_xlabel(f"weight: mean and {100 * level:g}% interval; filled where it differs")
    style.legend(figure, entries, columns=5)
    caution(figure, posterior.problems)
    return figure


@styled()
def contrast(found: "Contrast", top: int = 30) -> Figure:
    """The differences between two sets of weights, the clearest first."""
    shown = largest(_priority(found), top)
    first, second = (plain_label(name, 24) for name in found.names)
    figure, axes = rule_axes(found.labels, shown, f"{first} less {second}", "largest")
    rows, mean, differs = (
        np.arange(len(shown)),
        found.mean.numpy()[shown],
        found.differs.numpy()[shown],
    )
    colors = np.where(differs, OUTLIER, FAINT).tolist()
    for share, width in [(found.level, 1.1), (0.5, 3.2)]:
        low, high = (end.numpy()[shown] for end in found.interval(share))
        axes.hlines(rows, low, high, colors=colors, linewidth=width)
    (filled,) = axes.plot(mean[differs], rows[differs], "o", markersize=5.5, color=OUTLIER)
    (hollow,) = axes.plot(
        mean[~differs], rows[~differs], "o", markersize=5.5, color=QUIET, mfc="white"
    )
    axes.axvline(0, color=QUIET, linewidth=0.8)
    axes.set_xlabel(f"difference in weight: mean, 50% and {100 * found.level:g}% intervals")
    style.legend(figure, [(filled, "differs"), (hollow, "not shown to differ")])
    caution(figure, found.problems)
    return figure


def _priority(found: "Contrast") -> np.ndarray:
    """Rules that surely differ come first, and then those with the largest mean difference."""
    size = found.mean.abs().numpy()
    return found.differs.numpy() + size / (1 + size)
