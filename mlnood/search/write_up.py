"""From what a search with outliers chose to a `Discovery`: weights, figures and detectors."""

import operator
from dataclasses import replace
from functools import reduce

import numpy as np

from mlnood.data import Evidence, Table
from mlnood.detector import Detector
from mlnood.logic import Rule, Rules, quote
from mlnood.logic.formula import negated
from mlnood.mln import CompiledRules, Counts
from mlnood.search.figures import tallies
from mlnood.search.job import Job, Selection, at_least_one
from mlnood.search.result import Discovery, Finding
from mlnood.search.sets import read


def write_up(job: Job, selection: Selection, observed: Evidence) -> Discovery:
    """Fix the weights, negate the rules whose weights are negative, and fit the detectors."""
    kept = job.candidates.kept
    as_tried = job.with_rules(selection.chosen)
    trains = [sets.train for sets in job.networks.values()]
    weights = _weights(as_tried, selection, trains)
    rules = as_tried.with_rules(
        _with_weight(rule, weight, may_negate=at >= kept)
        for at, (rule, weight) in enumerate(zip(as_tried, weights, strict=True))
    )

    support = _support(rules[kept:].without(rules.names - job.searched_names), trains)
    held_out = None if selection.calibration is None else selection.calibration[0]
    measured_on = observed if held_out is None else read(rules, held_out, gaps=True)
    counted = tallies(rules[kept:], measured_on)
    findings = [
        Finding(
            rule=rule.text,
            weight=rule.weight or 0.0,
            gain=float(selection.gains[at]),
            support=float(support[at]),
            stability=None if selection.stability is None else float(selection.stability[at]),
            candidate=as_tried[kept + at].text,
            index=int(selection.chosen[at]) - kept,
            places=range(kept + at, kept + at + 1),
            **counted[at].figures()._asdict(),
        )
        for at, rule in enumerate(rules[kept:])
    ]
    remarks = job.remarks(observed)
    if gaps := [quote(name) for name in selection.gaps if name in job.searched_names]:
        remarks.append(f"The search left out rows with an empty cell in: {', '.join(gaps)}.")
    return Discovery(
        rules=rules,
        kept=kept,
        findings=findings,
        detectors=_detectors(job, rules, selection),
        trace=selection.trace,
        kind=job.kind,
        candidates=selection.tried,
        stopped=job.clock.stopped,
        remarks=remarks,
        held_out=held_out,
    )


def _detectors(job: Job, rules: Rules, selection: Selection) -> dict[str, Detector]:
    if job.base is None:
        rules = at_least_one(rules)
    if not rules.ground().atoms:  # with only numbers, some rule must compare one
        rules = job.candidates.explicit[:1].with_weights([0.0])
    detectors = {}
    for at, (name, sets) in enumerate(job.networks.items()):
        inliers = sets.inliers if selection.calibration is None else selection.calibration[at]
        detectors[name] = job.detector(rules, sets, inliers, bool(selection.gaps))
        if job.kind == "paper" and inliers is not None:
            detectors[name].calibrate(inliers)
    return detectors


def _weights(rules: Rules, selection: Selection, trains: list[Table]) -> list[float]:
    if not len(rules):
        return []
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
    return reduce(operator.add, (compiled.count_table(table, missing=True) for table in tables))


def _support(rules: Rules, tables: list[Table]) -> np.ndarray:
    """The share of rows in which each rule holds; for a first-order one, of its groundings."""
    if not len(rules):
        return np.empty(0)
    counts = _count(CompiledRules(rules), tables)
    return 1 - counts.false / rules.ground().groundings_per_rule / counts.rows
