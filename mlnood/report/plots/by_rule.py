"""What the plots with a row for each rule share."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mlnood.checks import check_count
from mlnood.report.measures import MAX_TOP
from mlnood.report.plots import style
from mlnood.report.plots.style import INK, OUTLIER, plain_label

_WIDTH = 76  # characters in a line of a rule's label


def largest(keys: np.ndarray, top: int, among: np.ndarray | None = None) -> np.ndarray:
    """The indices of the `top` largest keys, of those that the mask `among` allows."""
    check_count("top", top, at_most=MAX_TOP)
    order = np.argsort(-keys, kind="stable")
    if among is not None:
        order = order[among[order]]
    return order[:top]


def rule_axes(
    labels: Sequence[str], shown: np.ndarray, title: str, which: str, total: int | None = None
) -> tuple[Figure, Axes]:
    """Axes with a row for each rule that is shown, sized to fit the labels."""
    names = [plain_label(labels[rule], _WIDTH, 2) for rule in shown]
    widest = max(len(line) for name in names for line in name.split("\n"))
    pitch = 0.33 if any("\n" in name for name in names) else 0.22
    figure, (axes,) = style.panels(size=(4.4 + 0.064 * widest, 1.1 + pitch * len(shown)))
    axes.set_yticks(range(len(shown)), names)
    axes.tick_params("y", labelcolor=INK, labelsize=8)
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.spines["left"].set_visible(False)
    total = total or len(labels)
    if len(shown) < total:
        title += f": the {len(shown)} {which} of {total:,}"
    figure.suptitle(title, x=0.01, ha="left", fontsize=10, fontweight="bold")
    return figure, axes


def caution(figure: Figure, problems: list[str]) -> None:
    """A plot travels without its summary, so it carries the warning itself."""
    if problems:
        warning = "This run cannot be trusted: see its summary."
        text = "\n".join(filter(None, [figure.get_suptitle(), warning]))
        figure.suptitle(text, x=0.01, ha="left", fontsize=10, fontweight="bold", color=OUTLIER)
