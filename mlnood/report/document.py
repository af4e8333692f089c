"""The page: metrics, plots, rules and explained rows, set in `page.html`."""

import base64
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import torch
from markupsafe import Markup
from matplotlib.figure import Figure

from mlnood.checks import check_count
from mlnood.detector import Detector
from mlnood.detector.comparison import FUSION
from mlnood.devices import cpu_by_default
from mlnood.display import counted, printable
from mlnood.errors import SettingError
from mlnood.files import PathLike, atomic, check_outputs
from mlnood.report.cards import Cards, highest, lowest_unflagged
from mlnood.report.measures import MAX_TOP, DataSet, concept_accuracy, door_of, mean_metrics
from mlnood.report.plots import detection
from mlnood.report.plots.style import svg
from mlnood.report.rule_table import rule_table, weight_posteriors

if TYPE_CHECKING:
    from mlnood.bayes import Posterior

_MAX_CHARACTERS = 600  # of any one text
_AUROC_AXIS_STARTS = (*range(0, 100, 10), 95, 99)  # in per cent


def write(
    path: PathLike, detector: Detector, inliers: Any, outliers: Any = None, **options: Any
) -> Path:
    """Write the `page` to an .html file, whole or not at all. It takes the same options."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise SettingError(f"a report is an HTML page: its name must end in .html, unlike {path}")
    door = door_of(detector)
    inliers, outliers = door.open(inliers), door.open_sets(outliers)
    check_outputs([path], (file for data in (inliers, *outliers.values()) for file in data.paths))
    with atomic(path) as scratch:  # first, so that a missing folder is reported at once
        scratch.write_text(page(detector, inliers, outliers, **options), encoding="utf-8")
    return Path(path)


@cpu_by_default
def page(
    detector: Detector,
    inliers: Any,
    outliers: Any = None,
    *,
    posterior: "Posterior | None" = None,
    images: str | None = None,
    image_root: PathLike = ".",
    top: int | None = None,
    alpha: float = 0.05,
    title: str | None = None,
) -> str:
    """A report on a fitted detector, as HTML that needs no other file, script or network.

    inliers: in-distribution rows that it was not fitted on.
    outliers: a data set, a dictionary of them by name, or None.
    posterior: adds credible intervals to the weights.
    images: the column that holds each row's pixels, or its file's path from `image_root`.
        Scenes need none: an image's name is its path from there.
    top: how many rows of each data set to explain; by default 3 to 12, fewer for more sets.
    """
    door = door_of(detector)
    inlier_table, outlier_tables = door.open(inliers), door.open_sets(outliers)
    top = _rows_to_explain(top, len(outlier_tables))
    cards = Cards(alpha, images, image_root)
    cards.check([inlier_table, *outlier_tables.values()])

    inliers = DataSet.of(detector, inlier_table)
    drift = detector.drift(inlier_table, alpha, scored=inliers.scored)
    posteriors = {} if posterior is None else weight_posteriors(detector.mln, posterior)
    sets = {name: DataSet.of(detector, table) for name, table in outlier_tables.items()}
    caught = {
        name: data.scored.flagged(alpha).double().mean().item() for name, data in sets.items()
    }
    explained = [*sets.items(), (None, inliers)] if top else []
    missed = [
        (name, int((~data.scored.flagged(alpha)).sum()), cards.of(data, rows))
        for name, data in sets.items()
        if len(rows := lowest_unflagged(data, top, alpha))
    ]
    return _render(
        title=title or "Out-of-distribution report",
        detector=detector,
        alpha=alpha,
        inliers=inliers,
        drift=drift,
        sets=sets,
        caught=caught,
        **_metrics(inliers, sets),
        plots=_plots(inliers, sets, alpha),
        rules=None if detector.mln is None else rule_table(detector.mln, inliers, sets, posteriors),
        posterior=posterior,
        accuracy=concept_accuracy(detector.rules, inlier_table),
        groups=[(name, cards.of(data, highest(data, top))) for name, data in explained],
        missed=missed,
    )


def _rows_to_explain(top: int | None, outlier_sets: int) -> int:
    if top is not None:
        check_count("top", top, at_least=0, at_most=MAX_TOP)
        return top
    if outlier_sets == 0:
        return 12
    return 6 if outlier_sets == 1 else 3


def _metrics(inliers: DataSet, sets: Mapping[str, DataSet]) -> dict[str, Any]:
    by_detector = {}
    if sets:
        for name, scores in inliers.contenders.items():
            of_outliers = [data.contenders[name] for data in sets.values()]
            by_detector[name] = mean_metrics(scores, of_outliers)
    by_set = {
        name: mean_metrics(inliers.scored.scores, [data.scored.scores])
        for name, data in sets.items()
    }
    # AUROC's axis starts at the round number just under the lowest interval.
    lowest = min((each.auroc.low for each in [*by_detector.values(), *by_set.values()]), default=0)
    axis_start = max(start for start in _AUROC_AXIS_STARTS if start <= 100 * lowest) / 100
    return {"by_detector": by_detector, "by_set": by_set, "axis_start": axis_start}


def _plots(inliers: DataSet, sets: Mapping[str, DataSet], alpha: float) -> dict[str, Any]:
    outlier_scores = {name: data.scored.scores for name, data in sets.items()}
    flagged = torch.cat(
        [data.scored.scores[data.scored.flagged(alpha)] for data in (inliers, *sets.values())]
    )
    threshold = float(flagged.min()) if len(flagged) else None

    curves = []
    if sets and len(inliers.contenders) > 1:
        by_detector = {
            name: (scores, [data.contenders[name] for data in sets.values()])
            for name, scores in inliers.contenders.items()
        }
        curves.append(detection.mean_roc(by_detector, "ROC by detector"))
    if len(sets) > 1 or (sets and not curves):  # a single set's curve is otherwise there already
        curves.append(detection.roc(inliers.scored.scores, outlier_scores))
    return {
        "scores": detection.scores(inliers.scored.scores, outlier_scores, threshold),
        "curves": curves,
        "calibration": detection.calibration_apart(inliers),
    }


def _data_url(image: bytes, kind: str) -> Markup:
    return Markup(f"data:image/{kind};base64,{base64.b64encode(image).decode()}")


def _svg_url(figure: Figure, inches: float | None = None) -> Markup:
    figure.set_figwidth(inches or figure.get_figwidth())
    return _data_url(svg(figure), "svg+xml")


def _displayable(value: Any) -> Any:
    """Every value passes here on its way to being escaped."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    text = value if len(value) <= _MAX_CHARACTERS else f"{value[:_MAX_CHARACTERS]}…"
    return printable(text).encode(errors="backslashreplace").decode()


def _share(value: float) -> str:
    """A share in per cent, which reads as none or all only if it is."""
    if value in (0, 1):
        return f"{value:.0%}"
    if not 1e-4 <= value <= 0.999:
        return "<0.01%" if value < 0.5 else ">99.9%"
    return f"{value:.2%}" if value < 0.01 else f"{value:.1%}"


def _number(value: float, digits: int = 3) -> str:
    without_minus_zero = value + 0.0
    return f"{without_minus_zero:.{digits}g}".replace("-", "−")


def _along(value: float, start: float, end: float) -> str:
    """How far along an axis a value lies, as a CSS length."""
    share = (value - start) / (end - start)
    return f"{min(max(0, share), 1):.1%}"


def _render(**context: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mlnood.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_displayable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "plot": _svg_url,
        "data_url": _data_url,
        "share": _share,
        "exp": math.exp,
        "counted": counted,
        "points": lambda value, digits=2: f"{100 * value:.{digits}f}",
        "number": _number,
        "along": _along,
    }
    return templates.get_template("page.html").render(FUSION=FUSION, **context)
