"""The demo's picture: a few signs with their explanations, and how each kind of image scores."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from mlnood.detector.comparison import Comparison
from mlnood.detector.explanation import Explanation
from mlnood.files import atomic

if TYPE_CHECKING:
    from matplotlib.figure import SubFigure

ALPHA = 0.05
_INLIER, _OUTLIER, _QUIET = "#2166ac", "#c2410c", "#555555"


class Case(NamedTuple):
    name: str
    image: Tensor
    outlier: bool
    verdict: str
    reason: str

    @classmethod
    def of(cls, name: str, image: Tensor, why: Explanation) -> Self:
        outlier = why.p_value <= ALPHA
        word = "OUTLIER" if outlier else "ordinary"
        verdict = f"{word} (score {why.score:.1f}, p = {why.p_value:.2g})"
        return cls(name, image, outlier, verdict, why.reason if outlier else "Nothing stands out.")


def draw(
    path: Path,
    cases: Sequence[Case],
    images: Mapping[str, Tensor],
    scores: Mapping[str, Tensor],
    comparison: Comparison,
) -> None:
    """The first entry of `images` and of `scores` is the ordinary signs."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 8.2), layout="constrained")
    figure.suptitle("mlnood on synthetic traffic signs", fontsize=17, weight="bold")
    top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=[1, 1.25])[:, 0]
    _draw_cases(top, cases)
    _draw_kinds(bottom, images, scores, comparison)
    with atomic(path) as scratch:
        figure.savefig(scratch, dpi=110)


def _draw_cases(figure: "SubFigure", cases: Sequence[Case]) -> None:
    axes = figure.subplots(2, len(cases), height_ratios=[2, 1])
    for case, (above, below) in zip(cases, axes.T, strict=True):
        above.imshow(case.image.permute(1, 2, 0), interpolation="lanczos")
        above.set_title(case.name, fontsize=12)
        colour = _OUTLIER if case.outlier else _INLIER
        below.text(
            0.5, 0.97, case.verdict, ha="center", va="top", color=colour, weight="bold", size=9
        )
        below.text(0.5, 0.76, _wrapped(case.reason), ha="center", va="top", size=9.5)
        above.axis("off")
        below.axis("off")


def _wrapped(text: str) -> str:
    """With no break inside `color = red`."""
    return textwrap.fill(text.replace(" = ", "\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}"), 33)


def _draw_kinds(
    figure: "SubFigure",
    images: Mapping[str, Tensor],
    scores: Mapping[str, Tensor],
    comparison: Comparison,
) -> None:
    axes = figure.subplots(len(scores), 2, width_ratios=[1, 1.15], sharex="col")
    edges = np.geomspace(0.1, max(float(each.max()) for each in scores.values()), 70)
    for (name, values), (left, right) in zip(scores.items(), axes, strict=True):
        kind = name.removeprefix("ood-")
        result = comparison.results["fusion"].get(kind)
        # The kinds of sign come in cycles, whose lengths share no factor with 7.
        strip = torch.cat(list(images[name][::7][:9]), 2).permute(1, 2, 0)
        left.imshow(strip, interpolation="lanczos")
        left.set(xticks=[], yticks=[], frame_on=False)
        label = kind.replace("_", " ") if result else "ordinary"
        left.set_ylabel(label, rotation=0, ha="right", va="center", size=11)
        right.hist(values.clamp_min(edges[0]), edges, color=_OUTLIER if result else _INLIER)
        right.set(xscale="log", yticks=[])
        right.spines[["left", "top", "right"]].set_visible(False)
        if result:
            figures = f"AUROC {result.auroc:.1%}, FPR95 {result.fpr95:.1%}"
            right.text(0.01, 0.4, figures, transform=right.transAxes, color=_QUIET)
    axes[-1, 1].xaxis.set_major_formatter("{x:g}")
    axes[-1, 1].set_xlabel("score (higher is more out of distribution)")
