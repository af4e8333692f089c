"""`discover`: check the settings, run one of the searches, and write up what it chose."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from torch import Tensor

from mlnood.checks import check_choice, check_count, check_number, check_seed
from mlnood.data import Table
from mlnood.detector import Detector
from mlnood.errors import DataError, SettingError
from mlnood.logic import Rules, quote
from mlnood.mln import MLN
from mlnood.search import contrast, paper
from mlnood.search.candidates import FORMS, Candidates, extended, profiles
from mlnood.search.job import Job, Selection
from mlnood.search.result import Discovery, Finding
from mlnood.search.sets import Metric, Sample, by_network
from mlnood.search.stepwise import Clock


def discover(
    rules: Rules,
    train: Any,
    inliers: Any = None,
    outliers: Any = None,
    *,
    method: str = "default",
    max_rules: int | None = None,
    min_gain: float | None = None,
    metric: str | Callable[[Tensor, Tensor], Any] = "auroc",
    candidates: Any = None,
    size: int | None = None,
    forms: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    min_support: float = 0.5,
    base: Any = None,
    target: str | None = None,
    head: Any = None,
    time_limit: float | None = None,
    seed: int = 0,
) -> Discovery:
    """Search for rules that tell `inliers` from `outliers` or, with no outliers, describe `train`.

    rules: the declarations, and any rules to keep.
    train, inliers: in-distribution rows. A list or dictionary holds several networks' outputs.
    outliers: a data set, or a list or dictionary of them; with several networks, that for each.
    method: "default", or "paper" for the published greedy pass.
    max_rules: the most rules to find, besides those kept.
    min_gain: what a rule must add to the metric; by default 0.01 for "paper", and otherwise 0.
    metric: "auroc", "fpr95", "aupr", or a function of (inlier, outlier) scores to make high.
    candidates: your own, as Rules, a .rules file, text, or a list of texts; templates expand.
    size, forms: or else generate them, from up to `size` (2) literals joined by "implies", "or",
        "and" and "xor". The paper's method has only "implies" unless told otherwise.
    exclude: concepts that no candidate may read.
    min_support: the share of inliers in which a rule must hold (not for "paper").
    base, target, head: as for `Detector`, to find rules that complement base detectors.
    time_limit: seconds after which, as on Ctrl-C, the best result so far is returned.
    """
    clock = Clock(time_limit)
    check_choice("method", method, ("default", "paper"))
    MLN(rules)  # which refuses anything but rules with a concept
    if max_rules is not None:
        check_count("max_rules", max_rules, at_least=0)
    if size is not None:
        check_count("size", size)
    if min_gain is not None:
        check_number("min_gain", min_gain, at_least=0)
    if time_limit not in (None, math.inf):
        check_number("time_limit", time_limit, at_least=0)
    check_number("min_support", min_support, at_least=0.5, at_most=1)
    check_seed(seed)
    if candidates is not None and (size is not None or forms is not None):
        raise SettingError("size and forms are for generated candidates; give those or your own")
    published = method == "paper"
    forms = _names(forms) if forms is not None else FORMS[:1] if published else FORMS
    for form in forms:
        check_choice("form", form, FORMS)
    Detector(rules.extend("true"), base, target=target)  # so that a bad base is refused at once
    networks = by_network(train, inliers, outliers)
    contrasted = all(outputs.outliers for outputs in networks.values())
    if not contrasted and (published or outliers is not None):
        raise DataError(
            "the paper's method needs validation outliers" if published else "there are no outliers"
        )

    first = Sample.draw(
        rules, next(iter(networks.values())).train, contrast.MAX_ROWS, seed, "hard"
    )[0]
    if candidates is None and size is None and "implies" in forms and not published:
        listed = extended(rules, profiles(first, _names(exclude)))
    else:
        listed = extended(rules, [] if candidates is None else candidates)
    space = Candidates(listed, len(rules), _names(exclude))
    if candidates is None:
        (space.generate_published if published else space.generate)(forms, size or 2)
    job = Job(
        space,
        networks,
        Metric(metric),
        math.inf if max_rules is None else max_rules,
        0.01 * published if min_gain is None else min_gain,
        min_support,
        seed,
        clock,
        "paper" if published else "contrast" if contrasted else "density",
        base,
        target,
        head,
    )
    if contrasted:
        selection = (paper if published else contrast).select(job)
    else:
        from mlnood.search import density  # which needs scipy.sparse

        selection = density.select(job)
    return _write_up(job, selection, _remarks(first, generated=candidates is None))


def _names(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _remarks(train: Sample, generated: bool) -> list[str]:
    concepts = train.rules.concepts
    values = {concept.name: train.table.output(concept).values() for concept in concepts}
    constant = [name for name, column in values.items() if column.min() == column.max()]
    relations = [concept.name for concept in concepts if concept.domains and generated]
    lists = {
        "These concepts never vary in the training rows": constant,
        "These concepts have arguments, so only your own candidates can read them": relations,
    }
    return [f"{what}: {', '.join(map(quote, names))}." for what, names in lists.items() if names]


def _write_up(job: Job, selection: Selection, remarks: list[str]) -> Discovery:
    """Fix the weights, negate the rules whose weights are negative, and fit the detectors."""
    tried, kept = job.with_rules(selection.chosen), job.candidates.kept
    trains = [outputs.train for outputs in job.networks.values()]
    mln = MLN(tried)
    if selection.weights is not None:
        learned = iter(selection.weights.tolist())
        weights = [next(learned) if rule.weight is None else rule.weight for rule in tried]
    else:
        weights = mln.fit(reduce(operator.add, map(mln.count, trains))).weights.tolist()
    negated = [at >= kept and weight < 0 for at, weight in enumerate(weights)]
    lines = [rule.negated() for rule, flip in zip(tried, negated, strict=True) if flip]
    extra = iter(range(len(tried), len(tried) + len(lines)))
    order = [next(extra) if flip else at for at, flip in enumerate(negated)]
    rules = tried.extend("\n".join(lines)).select(order)
    rules = rules.with_weights(
        rule.weight if rule.weight is not None else float(f"{-weight if flip else weight:.6g}")
        for rule, weight, flip in zip(rules, weights, negated, strict=True)
    )

    support = _support(rules[kept:], trains)
    findings = [
        Finding(
            rule.text,
            rule.weight or 0.0,
            float(selection.gains[at]),
            float(support[at]),
            None if selection.stability is None else float(selection.stability[at]),
            tried[kept + at].text,
            int(selection.chosen[at]) - kept,
        )
        for at, rule in enumerate(rules[kept:])
    ]
    # With no rule and no base there is still a detector: one that scores every row alike.
    scored = rules if len(rules) or job.base is not None else rules.extend("true @ 0")
    detectors = {}
    for at, (name, outputs) in enumerate(job.networks.items()):
        inliers = outputs.inliers if selection.calibration is None else selection.calibration[at]
        detectors[name] = job.detector(scored, outputs, inliers)
        if job.kind == "paper" and inliers is not None:
            detectors[name].calibrate(inliers)
    return Discovery(
        rules,
        findings,
        detectors,
        selection.trace,
        job.kind,
        selection.tried,
        job.clock.stopped,
        remarks,
    )


def _support(rules: Rules, tables: list[Table]) -> np.ndarray:
    """The share of rows in which each rule holds; for a first-order one, of its groundings."""
    if not len(rules):
        return np.empty(0)
    counts = reduce(operator.add, map(MLN(rules).count, tables))
    return 1 - counts.false / rules.ground().groundings_per_rule / counts.rows
