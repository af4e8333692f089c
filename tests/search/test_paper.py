"""The batched pass must choose what a plain loop over the public fit and score chooses."""

import itertools

import numpy as np
import pytest
from planted import outputs, splits

from mlnood import MLN, Detector, Rules, discover, evaluate
from mlnood.search import paper

SMALL = Rules.parse("concept a\nconcept b\nconcept color: {red, blue, green}")
TRUTH = SMALL.extend("a -> color = red @ 2\nb @ -1\ncolor = blue -> b @ 1.5")
LITERALS = ["a", "b", *(f"color = {value}" for value in ("red", "blue", "green"))]
LITERALS += [f"not {literal}" for literal in LITERALS]
PUBLISHED = LITERALS + [f"{x} -> {y}" for x, y in itertools.product(LITERALS, LITERALS)]


def auroc(inliers, outliers):
    return evaluate(inliers, outliers).auroc


def plain_loop(rules, texts, networks, base, min_gain, metric=auroc):
    def scorer(trial, train):
        if base is not None:
            return Detector(trial, base=base, method="paper").fit(train).score
        mln = MLN(trial).fit(train)
        return lambda data: mln.score(data, "hard")

    def measure(trial):
        values = []
        for train, inliers, sets in networks:
            score = scorer(trial if len(trial) or base else trial.extend("true"), train)
            values += [metric(score(inliers), score(each)) for each in sets]
        return np.mean(values)

    chosen, values = [], [measure(rules)]
    for index, text in enumerate(texts):
        if (value := measure(rules.extend(text))) > values[-1] + min_gain:
            rules, chosen, values = rules.extend(text), [*chosen, index], [*values, value]
    return chosen, values


def check(found, chosen, values):
    assert chosen, "the case should accept something"
    assert [finding.index for finding in found.findings] == chosen
    assert [abs(step.score) for step in found.trace] == pytest.approx(np.abs(values), abs=1e-9)
    assert all(finding.weight > 0 for finding in found.findings)


@pytest.mark.parametrize(
    ("kept", "min_gain"), [("", 0.002), ("a or b\ncolor = green @ -0.5", 0.005)]
)
def test_same_selection_as_a_plain_loop(kept, min_gain):
    rules, (train, inliers, outliers) = SMALL.extend(kept), splits(TRUTH, 300)
    found = discover(rules, train, inliers, outliers, method="paper", min_gain=min_gain)
    check(found, *plain_loop(rules, PUBLISHED, [(train, inliers, [outliers])], None, min_gain))
    assert found.candidates == len(PUBLISHED)


def test_with_a_base_the_detector_scores_what_the_trace_says():
    train, inliers, outliers = splits(TRUTH, 300)
    texts = PUBLISHED[::9]
    settings = {"base": "ensemble", "method": "paper", "min_gain": 0.01}
    found = discover(SMALL, train, inliers, outliers, candidates=texts, **settings)
    chosen, values = plain_loop(SMALL, texts, [(train, inliers, [outliers])], "ensemble", 0.01)
    check(found, chosen, values)
    scores = map(found.detector.score, (inliers, outliers))
    assert auroc(*scores) == pytest.approx(values[-1], abs=1e-4)


@pytest.mark.parametrize(
    ("given", "metric"),
    [
        ("fpr95", lambda i, o: -evaluate(i, o).fpr95),
        ("aupr", lambda i, o: evaluate(i, o).aupr_out),
        (auroc, auroc),
    ],
)
def test_other_metrics_over_networks_and_outlier_sets(given, metric):
    (t1, i1, o1), (t2, i2, o2) = splits(TRUTH, 200), splits(TRUTH, 200, seed=1)
    more, texts = outputs(SMALL, 100, 5), PUBLISHED[1::12]
    sets = {"one": {"x": o1, "y": more}, "two": o2}
    settings = {"method": "paper", "metric": given, "candidates": texts, "min_gain": 0.001}
    found = discover(SMALL, {"one": t1, "two": t2}, {"two": i2, "one": i1}, sets, **settings)
    networks = [(t1, i1, [o1, more]), (t2, i2, [o2])]
    check(found, *plain_loop(SMALL, texts, networks, None, 0.001, metric))
    assert set(found.detectors) == {"one", "two"}


def test_first_order_and_hard_rules_take_the_slow_road_to_the_same_answer():
    declared = Rules.parse("domain person: {x, y}\nconcept s(person)\nconcept c(person)\nconcept q")
    train, inliers, outliers = splits(declared.extend("s(p) -> c(p) @ 3\nq @ 1"), 200)
    texts = ["q", "s(p) -> c(p)", "exists p: s(p)", "c(p) -> q", "not q"]
    for rules in declared, declared.extend("q or s(x) or s(y) @ hard"):
        found = discover(rules, train, inliers, outliers, method="paper", candidates=texts)
        check(found, *plain_loop(rules, texts, [(train, inliers, [outliers])], None, 0.01))


def test_too_many_worlds_change_nothing(monkeypatch):
    data, settings = splits(TRUTH, 200), {"method": "paper", "candidates": PUBLISHED[::5]}
    batched = discover(SMALL, *data, **settings)
    monkeypatch.setattr(paper, "MAX_WORLDS", 2)
    assert discover(SMALL, *data, **settings).rules == batched.rules
