"""The page: numbers from the survey, plots and pictures, set in `page.html`."""

import base64
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
import torch
from markupsafe import Markup
from matplotlib.figure import Figure

from mlnood.data import Table, as_table, named_sets
from mlnood.detector import Detector
from mlnood.detector.comparison import FUSION
from mlnood.display import counted, listing, printable
from mlnood.errors import DataError, SettingError, did_you_mean
from mlnood.files import PathLike, atomic, check_outputs
from mlnood.mln import MLN
from mlnood.report.plots import detection
from mlnood.report.plots.style import svg
from mlnood.report.survey import COUNTED, Breakage, DataSet, check_top, measure

if TYPE_CHECKING:
    from mlnood.bayes import Posterior

_LISTED = 1000  # rules
_LONGEST = 600  # characters of any one text


def write(
    path: PathLike, detector: Detector, inliers: Any, outliers: Any = None, **options: Any
) -> Path:
    """Write the `page` to an .html file, whole or not at all. It takes the same options."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise SettingError(f"a report is an HTML page: its name must end in .html, unlike {path}")
    inliers, outliers = as_table(inliers), named_sets(outliers)
    check_outputs([path], (file for data in (inliers, *outliers.values()) for file in data.paths))
    with atomic(path) as scratch:  # first, so that a missing folder is reported at once
        scratch.write_text(page(detector, inliers, outliers, **options), encoding="utf-8")
    return Path(path)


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
    top: how many rows of each data set to explain; by default 3 to 12, fewer for more sets.
    """
    inliers, tables = as_table(inliers), named_sets(outliers)
    top = {0: 12, 1: 6}.get(len(tables), 3) if top is None else top
    check_top(top, least=0)
    _check_images(images, [inliers, *tables.values()])
    own = DataSet.of(detector, inliers)
    drift = detector.drift(own.scored, alpha)
    beliefs = None if posterior is None else _beliefs(detector.mln, posterior)
    sets = {name: DataSet.of(detector, table) for name, table in tables.items()}

    def cards(data: DataSet) -> list[dict[str, Any]]:
        return _cards(data, top, alpha, images if images in data.table else None, image_root)

    return _render(
        title=title or "Out-of-distribution report",
        detector=detector,
        alpha=alpha,
        inliers=own,
        drift=drift,
        sets=sets,
        caught={
            name: float(data.scored.flagged(alpha).double().mean()) for name, data in sets.items()
        },
        **_metrics(own, sets),
        plots=_plots(own, sets, alpha),
        rules=detector.mln and _rules(detector.mln, own, sets, beliefs),
        posterior=posterior,
        groups=[(name, cards(data)) for name, data in [*sets.items(), (None, own)] if top],
    )


def _check_images(column: str | None, tables: list[Table]) -> None:
    if column is not None and not isinstance(column, str):
        raise SettingError("images is the name of a column: put the pixels or paths in the data")
    if column is not None and not any(column in table for table in tables):
        found = f"the inliers have {listing(tables[0])}{did_you_mean(column, tables[0])}"
        raise DataError(f"no data set has a column '{column}' of images; {found}")


def _metrics(own: DataSet, sets: Mapping[str, DataSet]) -> dict[str, Any]:
    means = {
        name: measure(scores, [data.contenders[name] for data in sets.values()])
        for name, scores in (own.contenders.items() if sets else ())
    }
    each = {name: measure(own.scored.scores, [data.scored.scores]) for name, data in sets.items()}
    # AUROC's axis starts at the round number just under the lowest interval.
    lowest = min((found["auroc"].low for found in [*means.values(), *each.values()]), default=0)
    floor = max(start / 100 for start in (*range(0, 100, 10), 95, 99) if start <= 100 * lowest)
    return {"means": means, "each": each, "floor": floor}


def _plots(own: DataSet, sets: Mapping[str, DataSet], alpha: float) -> dict[str, Any]:
    outliers = {name: data.scored.scores for name, data in sets.items()}
    flagged = torch.cat(
        [data.scored.scores[data.scored.flagged(alpha)] for data in (own, *sets.values())]
    )
    threshold = float(flagged.min()) if len(flagged) else None
    curves = [detection.roc(own.scored.scores, outliers)] if sets else []
    if sets and len(own.contenders) > 1:
        parts = {
            name: (scores, [data.contenders[name] for data in sets.values()])
            for name, scores in own.contenders.items()
        }
        curves = [detection.mean_roc(parts, "ROC by detector"), *curves * (len(sets) > 1)]
    return {
        "scores": detection.scores(own.scored.scores, outliers, threshold),
        "curves": curves,
        "calibration": detection.calibration_apart(own),
    }


def _beliefs(mln: MLN | None, posterior: "Posterior") -> dict[int, dict[str, Any]]:
    """The posterior of each of the detector's rules that it has, since either may be pruned."""
    from mlnood.bayes import Posterior

    if not isinstance(posterior, Posterior):
        raise SettingError("posterior must come from mlnood.posterior() or Posterior.load(path)")
    columns = posterior.mean, *posterior.interval(0.9), posterior.supported, posterior.free
    known: dict[str, list[dict[str, Any]]] = {}
    for rule, *values in zip(posterior.rules, *(each.tolist() for each in columns), strict=True):
        belief = dict(zip(("mean", "low", "high", "supported", "free"), values, strict=True))
        known.setdefault(rule.text, []).append(belief)
    rules = enumerate(mln.rules if mln else ())
    found = {index: known[rule.text].pop(0) for index, rule in rules if known.get(rule.text)}
    if not found:
        raise SettingError("the posterior is about other rules: the detector has none of them")
    return {index: belief for index, belief in found.items() if belief["free"]}


def _rules(
    mln: MLN, own: DataSet, sets: Mapping[str, DataSet], beliefs: dict[int, dict[str, Any]] | None
) -> dict[str, Any]:
    tables = {name: data.table for name, data in sets.items()}
    broken = Breakage.of(mln, own.detector.missing, own.table, tables)
    weights = broken.weights
    rows = [
        {
            "rule": mln.rules[index],
            "weight": float(weights[index]),
            "belief": (beliefs or {}).get(index),
            "inliers": broken.inliers[index],
            "outliers": None if broken.outliers is None else broken.outliers[index],
            "worst": max(((each[index], name) for name, each in broken.sets.items()), default=None),
        }
        for index in np.lexsort((-np.abs(weights), -broken.gap))[:_LISTED].tolist()
    ]
    ends = [0.0, *(row["weight"] for row in rows if math.isfinite(row["weight"]))]
    ends += [belief[end] for belief in (beliefs or {}).values() for end in ("low", "high")]
    return {
        "rows": rows,
        "total": len(weights),
        "negative": (weights < 0).any(),
        "span": (min(ends), max(ends) if max(ends) > min(ends) else 1),
        "widest": max(max(row["inliers"], row["outliers"] or 0) for row in rows) or 1,
        "sampled": COUNTED * any(data.scored.rows > COUNTED for data in (own, *sets.values())),
    }


def _cards(
    data: DataSet, top: int, alpha: float, images: str | None, root: PathLike
) -> list[dict[str, Any]]:
    rows = data.scored.scores.topk(min(top, data.scored.rows)).indices
    picked, flagged = data.table.take(rows), data.scored.flagged(alpha)[rows].tolist()
    pictures = [(b"", "", "")] * len(rows)
    if images is not None:
        from mlnood.report.pictures import thumbnails

        pictures = thumbnails(picked, images, root)
    found = zip(rows.tolist(), data.detector.explain(picked), flagged, pictures, strict=True)
    return [
        {"row": row, "why": why, "flagged": flag, "file": file}
        | {"picture": image and _address(image, kind)}
        for row, why, flag, (image, kind, file) in found
    ]


def _address(image: bytes, kind: str) -> Markup:
    return Markup(f"data:image/{kind};base64,{base64.b64encode(image).decode()}")


def _plot(figure: Figure, inches: float | None = None) -> Markup:
    figure.set_figwidth(inches or figure.get_figwidth())
    return _address(svg(figure), "svg+xml")


def _plain(value: Any) -> Any:
    """Every value passes here on its way to being escaped."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    text = value if len(value) <= _LONGEST else f"{value[:_LONGEST]}…"
    return printable(text).encode(errors="backslashreplace").decode()


def _share(value: float) -> str:
    """A share in per cent, which reads as none or all only if it is."""
    if value in (0, 1):
        return f"{value:.0%}"
    if not 1e-4 <= value <= 0.999:
        return "<0.01%" if value < 0.5 else ">99.9%"
    return f"{value:.2%}" if value < 0.01 else f"{value:.1%}"


def _render(**context: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mlnood.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_plain,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "plot": _plot,
        "share": _share,
        "exp": math.exp,
        "counted": counted,
        "points": lambda value, digits=2: f"{100 * value:.{digits}f}",
        "number": lambda value, digits=3: f"{value + 0.0:.{digits}g}".replace("-", "−"),
        "along": lambda value, low, high: f"{min(max((value - low) / (high - low), 0), 1):.1%}",
    }
    return templates.get_template("page.html").render(FUSION=FUSION, **context)
