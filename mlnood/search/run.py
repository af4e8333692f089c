"""`discover`: check the settings, run one of the searches, and write up what it chose."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from torch import Tensor

from mlnood.checks import check_choice, check_count, check_number, check_seed
from mlnood.data import Evidence, Table
from mlnood.detector import Detector
from mlnood.errors import DataError, SettingError
from mlnood.logic import Rule, Rules, quote
from mlnood.logic.formula import constant, negated
from mlnood.mln import CompiledRules, Counts
from mlnood.search import contrast, paper
from mlnood.search.candidates import Candidates, with_candidates
from mlnood.search.generate import profiles
from mlnood.search.job import Job, Selection
from mlnood.search.literals import FORMS
from mlnood.search.result import Discovery, Finding
from mlnood.search.sets import Metric, by_network, draw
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
    CompiledRules(rules)  # which refuses anything but rules with a concept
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
    Detector(_at_least_one(rules), base, target=target)  # so that a bad base is refused at once
    networks = by_network(train, inliers, outliers)
    contrasted = all(outputs.outliers for outputs in networks.values())
    if not contrasted and (published or outliers is not None):
        raise DataError(
            "the paper's method needs validation outliers" if published else "there are no outliers"
        )

    first_train = next(iter(networks.values())).train
    observed = draw(rules, first_train, contrast.MAX_ROWS, seed)[0].most_probable()
    if candidates is None:
        space = _generated(rules, observed, _names(exclude), forms, size, published)
    else:
        space = Candidates(with_candidates(rules, candidates), len(rules), _names(exclude))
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
    return _write_up(job, selection, _remarks(observed, generated=candidates is None))


def _generated(
    rules: Rules,
    observed: Evidence,
    exclude: list[str],
    forms: Sequence[str],
    size: int | None,
    published: bool,
) -> Candidates:
    space = Candidates(rules, len(rules), exclude)
    if published:
        space.generate_published(forms, size or 2)
        return space
    if size is None and "implies" in forms:
        added = map(Rule, profiles(observed, space.literals.concepts))
        space = Candidates(rules.with_rules([*rules, *added]), len(rules), exclude)
    space.generate(forms, size or 2)
    return space


def _at_least_one(rules: Rules) -> Rules:
    """With no rule and no base there is still a detector: one that scores every row alike."""
    return rules if len(rules) else rules.with_rules([Rule(constant(True), weight=0.0)])


def _names(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _remarks(train: Evidence, generated: bool) -> list[str]:
    concepts = [output.concept for output in train.outputs.values()]
    values = {name: output.values() for name, output in train.outputs.items()}
    unvarying = [name for name, column in values.items() if column.min() == column.max()]
    relations = [concept.name for concept in concepts if concept.domains and generated]
    lists = {
        "These concepts never vary in the training rows": unvarying,
        "These concepts have arguments, so only your own candidates can read them": relations,
    }
    return [f"{what}: {', '.join(map(quote, names))}." for what, names in lists.items() if names]


def _write_up(job: Job, selection: Selection, remarks: list[str]) -> Discovery:
    """Fix the weights, negate the rules whose weights are negative, and fit the detectors."""
    tried, kept = job.with_rules(selection.chosen), job.candidates.kept
    trains = [outputs.train for outputs in job.networks.values()]
    weights = _weights(tried, selection, trains)
    rules = tried.with_rules(
        _with_weight(rule, weight, may_negate=at >= kept)
        for at, (rule, weight) in enumerate(zip(tried, weights, strict=True))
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
    scored = rules if job.base is not None else _at_least_one(rules)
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


def _weights(rules: Rules, selection: Selection, trains: list[Table]) -> list[float]:
    if selection.weights is None:
        compiled = CompiledRules(rules)
        return compiled.fit(_count(compiled, trains)).weights
    learned = iter(selection.weights.tolist())
    return [next(learned) if rule.weight is None else rule.weight for rule in rules]


def _with_weight(rule: Rule, weight: float, may_negate: bool) -> Rule:
    if rule.weight is not None:
        return rule
    rounded = float(f"{weight:.6g}")
    if may_negate and weight < 0:
        return Rule(negated(rule.formula), weight=-rounded)
    return replace(rule, weight=rounded, prior=None)


def _count(compiled: CompiledRules, tables: list[Table]) -> Counts:
    return reduce(operator.add, map(compiled.count_table, tables))


def _support(rules: Rules, tables: list[Table]) -> np.ndarray:
    """The share of rows in which each rule holds; for a first-order one, of its groundings."""
    if not len(rules):
        return np.empty(0)
    counts = _count(CompiledRules(rules), tables)
    return 1 - counts.false / rules.ground().groundings_per_rule / counts.rows
