"""The page's table of rules: their weights, their posterior, and how often rows break them."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mlnood.errors import SettingError
from mlnood.logic import Rule
from mlnood.mln import MLN
from mlnood.report.measures import BrokenShares, DataSet

if TYPE_CHECKING:
    from mlnood.bayes import Posterior

MAX_RULES = 1000


class WeightPosterior(NamedTuple):
    mean: float
    low: float
    high: float
    supported: bool


class RuleRow(NamedTuple):
    rule: Rule
    weight: float
    posterior: WeightPosterior | None
    inliers: float  # the share of them that break it
    outliers: float | None  # the mean of the sets' shares
    worst: tuple[float, str] | None  # the highest of those shares, and its set


class RuleTable(NamedTuple):
    rows: list[RuleRow]  # the most telling first
    total: int  # rules, listed or not
    has_negative: bool
    weight_axis: tuple[float, float]
    highest_share: float
    sampled_rows: int | None  # if a set was too large to count in full


def rule_table(
    mln: MLN,
    inliers: DataSet,
    outliers: Mapping[str, DataSet],
    posteriors: dict[int, WeightPosterior],
) -> RuleTable:
    tables = {name: data.table for name, data in outliers.items()}
    broken = BrokenShares.of(mln, inliers.detector.missing, inliers.table, tables)
    by_gap_then_weight = np.lexsort((-np.abs(broken.weights), -broken.gap))
    rows = [
        RuleRow(
            rule=mln.rules[index],
            weight=float(broken.weights[index]),
            posterior=posteriors.get(index),
            inliers=broken.inliers[index],
            outliers=None if broken.outliers is None else broken.outliers[index],
            worst=max(((each[index], name) for name, each in broken.sets.items()), default=None),
        )
        for index in by_gap_then_weight[:MAX_RULES].tolist()
    ]
    on_axis = [0.0, *(row.weight for row in rows if math.isfinite(row.weight))]
    for posterior in posteriors.values():
        on_axis += [posterior.low, posterior.high]
    low, high = min(on_axis), max(on_axis)
    return RuleTable(
        rows=rows,
        total=len(mln.rules),
        has_negative=bool((broken.weights < 0).any()),
        weight_axis=(low, high if high > low else 1),
        highest_share=max(max(row.inliers, row.outliers or 0) for row in rows) or 1,
        sampled_rows=broken.sampled_rows,
    )


def weight_posteriors(mln: MLN | None, posterior: "Posterior") -> dict[int, WeightPosterior]:
    """By the rule's place in `mln`. Rules are matched by their text, since either may be pruned."""
    from mlnood.bayes import Posterior

    if not isinstance(posterior, Posterior):
        raise SettingError("posterior must come from mlnood.posterior() or Posterior.load(path)")
    places_by_text = defaultdict(list)
    for place, rule in enumerate(posterior.rules):
        places_by_text[rule.text].append(place)
    matches = {}
    for index, rule in enumerate(mln.rules if mln else ()):
        if places_by_text[rule.text]:
            matches[index] = places_by_text[rule.text].pop(0)
    if not matches:
        raise SettingError("the posterior is about other rules: the detector has none of them")

    columns = posterior.mean, *posterior.interval(0.9), posterior.supported
    by_place = list(map(WeightPosterior, *(column.tolist() for column in columns)))
    return {index: by_place[place] for index, place in matches.items() if posterior.free[place]}
