"""The look that all plots share, and users' text made safe for matplotlib."""

import io
import math
import textwrap
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator, SymmetricalLogLocator

INK, QUIET, FAINT, GRID = "#1d2530", "#5b6675", "#a9b1bc", "#e6e9ee"
# Okabe and Ito's colours, which the colour-blind can tell apart. Blue is always the inliers.
INLIER, OUTLIER = "#0072b2", "#d55e00"
COLORS = (OUTLIER, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#8a8a8a")
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)))

PANEL = 4.6  # inches: as wide as a phone can show with legible text
PERCENT = FuncFormatter(lambda x, _: f"{np.format_float_positional(100 * x, 6, trim='-')}%")

_STYLE = {
    "font.size": 9,
    "text.color": INK,
    "figure.dpi": 144,
    "figure.constrained_layout.w_pad": 0.07,
    "figure.constrained_layout.h_pad": 0.07,
    "axes.edgecolor": FAINT,
    "axes.labelcolor": QUIET,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "lines.linewidth": 1.5,
    "svg.fonttype": "none",  # smaller, and the browser has fonts for every script
    "svg.hashsalt": "mlnood",  # the same input gives the same file
}
_LOCK = threading.RLock()


@contextmanager
def styled() -> Iterator[None]:
    """Our settings in place of the user's. They are global, so threads take turns."""
    with _LOCK, matplotlib.style.context(["default", _STYLE]):
        yield


class Plot(Figure):
    """A figure that notebooks show even though pyplot has never heard of it."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=110)
        return file.getvalue()


def panels(
    count: int = 1, size: tuple[float, float] = (PANEL, 3.4), columns: int = 3
) -> tuple[Figure, list[Axes]]:
    """A figure with `count` axes, each of `size` inches."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Plot(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    grid = figure.add_gridspec(rows, columns)
    axes = [figure.add_subplot(grid[index]) for index in range(count)]
    for each in axes:
        # Ticks are made at drawing time, when our settings no longer apply.
        each.tick_params(length=0, pad=4, labelsize=8.5, labelcolor=QUIET)
        each.grid(color=GRID, linewidth=0.8)
    return figure, axes


def plain_label(text: object, width: int = 30, lines: int = 1) -> str:
    """Text that is drawn as it is written, in at most `lines` lines of `width` characters."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text)[:1000])
    wrapped = textwrap.wrap(shown, width, break_on_hyphens=False)
    if len(wrapped) > lines:  # rules that start alike differ at the end, so cut the middle
        last = " ".join(wrapped[lines - 1 :])
        wrapped[lines - 1 :] = [f"{last[: width // 2]}…{last[-((width - 1) // 2) :]}"]
    return "\n".join(wrapped).replace("$", r"\$")


def corner_note(axes: Axes, text: str) -> None:
    axes.set_title(text, loc="right", color=QUIET, fontsize=8, fontweight="normal")


def line_style(index: int) -> dict[str, Any]:
    """Lines differ in dash as well as colour, for grey print."""
    return {"color": COLORS[index % len(COLORS)], "linestyle": _DASHES[index % len(_DASHES)]}


def legend(figure: Figure, entries: Sequence[tuple[Any, str]], columns: int = 2) -> None:
    """A legend under the axes, for which the figure grows. Labels must come from `plain_label`."""
    figure.set_figheight(figure.get_figheight() + 0.1 + 0.19 * math.ceil(len(entries) / columns))
    labels = [f" {label}" for _, label in entries]  # a leading underscore would hide the entry
    handles = [handle for handle, _ in entries]
    options: Mapping[str, Any] = {"handletextpad": 0.3, "columnspacing": 1.2, "ncols": columns}
    figure.legend(handles, labels, loc="outside lower center", **options)


def compress_tail(axes: Axes, values: np.ndarray) -> None:
    """Make the x axis logarithmic beyond the bulk of the values, if a heavy tail would crush it."""
    low, high = np.quantile(values, [0.05, 0.6])
    if high == low or np.ptp(values) < 40 * (high - low):
        return
    bulk = 10.0 ** math.ceil(math.log10(max(abs(low), abs(high))))
    if np.abs(values).max() > 5 * bulk:
        axes.set_xscale("symlog", linthresh=bulk)
        axis = axes.xaxis
        ticks = SymmetricalLogLocator(base=10, linthresh=bulk)
        ticks.set_params(numticks=7)
        axis.set_major_locator(ticks)
        axis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}".replace("-", "−")))
        axis.set_minor_locator(NullLocator())


def log_percent(axes: Axes, axis: Axis, least: float) -> None:
    """An axis of shares from `least` to 100%, with a tick at each power of ten."""
    if axis is axes.xaxis:
        axes.set(xscale="log", xlim=(least, 1))
    else:
        axes.set(yscale="log", ylim=(least, 1.15))
    axis.set_ticks(10.0 ** np.arange(math.ceil(math.log10(least)), 1))
    axis.set_major_formatter(PERCENT)
    axis.set_minor_locator(NullLocator())


def svg(figure: Figure) -> bytes:
    with styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        file = io.BytesIO()
        figure.savefig(file, format="svg", metadata=metadata)
    return file.getvalue()
