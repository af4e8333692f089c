"""Given facts are conditioned on, and never modelled."""

import re
from contextlib import ExitStack
from unittest.mock import patch

import networkx
import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from reference import Reference, rule_texts
from scipy.special import expit, logit, logsumexp

from mlnood import MLN, Detector, Error, Rules
from mlnood.data import as_table

# Each way to the exact likelihood, by the limits that lead to it.
ENGINES = {
    "enumerated": {},
    "a plan for each pattern": {"likelihood._ENUMERATED": 0, "conditions._FEW_PATTERNS": 99},
    "the same by autograd": {"likelihood._ENUMERATED": 0, "likelihood._UNROLLED": -1},
    "one plan": {"likelihood._ENUMERATED": 0, "conditions._FEW_PATTERNS": 0},
}


class Conditional:
    """The likelihood of a few worlds, by a visit to every world."""

    def __init__(self, text, masked):
        self.reference = reference = Reference(text, masked)
        self.worlds = np.array(reference.worlds())
        names = [name for name, _ in reference.atoms]
        self.is_mask = np.array([name.endswith("_mask") for name in names])
        self.is_given = np.array([name in reference.given for name in names])
        self.is_modelled = ~self.is_mask & ~self.is_given
        truths = [reference.truths(world) for world in self.worlds]
        self.truths = [np.array(rule) for rule in zip(*truths, strict=True)]  # (worlds, groundings)
        self.false = np.stack([(~rule).sum(1) for rule in self.truths], 1)
        self.given_rules = np.array(
            [
                self.reads(t, self.is_given) and not self.reads(t, self.is_modelled)
                for t in self.truths
            ]
        )

    def reads(self, truths, atoms):
        table = truths.reshape(*self.reference.sizes, -1)
        return any(np.diff(table, axis=axis).any() for axis in np.flatnonzero(atoms))

    def data(self, rows):
        data, first = {}, 0
        for name, (domains, values) in self.reference.concepts.items():
            shape = [len(self.reference.domains[domain]) for domain in domains]
            cells = self.worlds[rows, first : first + int(np.prod(shape))]
            data[name], first = np.array(values)[cells].reshape(-1, *shape), first + cells.shape[1]
        return data

    def log_likelihood(self, row, weights, pseudo):
        energy = self.false @ np.where(self.given_rules, 0, weights)
        free_sets = [self.is_modelled]
        if pseudo:
            free_sets = np.eye(len(self.is_modelled), dtype=bool)[self.is_modelled]
        total = 0
        for free in free_sets:
            rivals = (self.worlds == self.worlds[row])[:, ~free].all(1)
            total += -energy[row] - logsumexp(-energy[rivals])
        for rule in np.flatnonzero(self.given_rules):
            for truths in self.truths[rule].T:
                absent = np.flatnonzero(self.is_mask & (self.worlds[row] == 0))
                is_void = any(truths[self.worlds[:, mask] == 0].all() for mask in absent)
                if not truths.all() and not is_void:
                    total += np.log(expit(weights[rule] if truths[row] else -weights[rule]))
        return total


@settings(max_examples=30, phases=[Phase.generate])  # shrinking would take minutes
@given(rule_texts(("learned",), most=2), st.integers(0, 999))
def test_the_likelihood_is_conditional(text, seed):
    rng = np.random.default_rng(seed)
    text = re.sub("^concept", lambda _: rng.choice(["concept", "given"]), text, flags=re.MULTILINE)
    model = Conditional(text, ["person"] if seed % 3 == 0 and "knows" in text else [])
    mln, rows = MLN(Rules.parse(text)), rng.integers(len(model.worlds), size=6)
    data, weights = model.data(rows), rng.normal(0, 1, len(mln.rules))
    step = 1e-5 * rng.normal(size=len(weights))
    for engine, limits in [*ENGINES.items(), ("pseudo", {})]:
        method = "pseudo" if engine == "pseudo" else "exact"
        with ExitStack() as stack:
            for name, limit in limits.items():
                stack.enter_context(patch(f"mlnood.mln.{name}", limit))
            likelihood = mln.likelihood(mln.count(data, method), method)
            evidence = mln.compiled.read(as_table(data))
            log_z = mln.compiled.log_normalisers(evidence, weights[None])[:, 0].numpy()
        by_row = [model.log_likelihood(row, weights, method == "pseudo") for row in rows]
        value, gradient = likelihood.evaluate(weights)
        assert value == pytest.approx(sum(by_row), abs=1e-9)
        above, below = likelihood.evaluate(weights + step), likelihood.evaluate(weights - step)
        assert (above[0] - below[0]) / 2 == pytest.approx(gradient @ step, abs=1e-10)
        change = likelihood.curvature(weights) @ step
        np.testing.assert_allclose((below[1] - above[1]) / 2, change, atol=1e-10)
        if method == "exact":
            np.testing.assert_allclose(-model.false[rows] @ weights - log_z, by_row, atol=1e-9)


WEATHER = "given weather: {dry, wet}\ngiven number wind\nconcept slow\n"


def weather(rows=20_000):
    rng = np.random.default_rng(0)
    wet = rng.random(rows) < 0.02
    slow = rng.random(rows) < np.where(wet, 0.9, 0.5)
    return {"weather": np.where(wet, "wet", "dry"), "slow": slow, "wind": rng.random(rows)}


@pytest.mark.parametrize("method", ["exact", "pseudo"])
def test_a_rare_premise_does_not_inflate_a_weight(method):
    data = weather()
    rules = Rules.parse(WEATHER + "weather = wet -> slow\nweather = dry\nwind < 0.8")
    wet = data["weather"] == "wet"
    shares = [data["slow"][wet].mean(), 1 - wet.mean(), (data["wind"] < 0.8).mean()]
    np.testing.assert_allclose(MLN(rules).fit(data, method).weights, logit(shares), atol=0.01)


def test_a_hard_rule_about_given_facts_only_leaves_rows_out():
    data = weather()
    result = MLN(Rules.parse(WEATHER + "weather = wet @ hard\nslow")).fit(data).fit_result
    wet = data["weather"] == "wet"
    assert result.rows == wet.sum()
    assert result.weights[1] == pytest.approx(logit(data["slow"][wet].mean()), abs=0.01)


def test_groundings_that_the_facts_settle_cost_nothing():
    text = "domain person: 0..33\ngiven friends(person, person)\nconcept smokes(person)\n"
    text += "friends(p, q) -> (smokes(p) <-> smokes(q))"
    friends = networkx.to_numpy_array(networkx.karate_club_graph(), weight=None)
    data = {"friends": friends[None], "smokes": np.arange(34)[None] < 12}
    assert MLN(Rules.parse(text)).fit(data).fit_result.method == "exact"
    modelled = Rules.parse(text.replace("given", "concept"))
    assert MLN(modelled).fit(data).fit_result.method == "pseudo"


def test_queries_need_the_facts_that_they_depend_on():
    mln = MLN(Rules.parse(WEATHER + "concept late\nweather = wet -> slow @ 2\nlate @ 1"))
    assert mln.probability("slow", given="weather = wet") == pytest.approx(expit(2))
    assert mln.marginals(given="weather != wet")["slow"].item() == pytest.approx(0.5)
    assert mln.probability("late") == pytest.approx(expit(1))
    assert mln.sample(3, given="weather = wet")["weather"].tolist() == [1, 1, 1]
    for question in mln.marginals, mln.log_partition, lambda: mln.probability("weather = wet"):
        with pytest.raises(Error, match="weather"):
            question()
    with pytest.raises(Error):
        mln.marginals(given=3)


def test_a_given_fact_is_never_missing_or_repaired(tmp_path):
    rules = Rules.parse(WEATHER + "weather = wet -> slow\nwind < 0.9")
    Detector(rules, missing="marginalise").fit(weather(2000)).save(tmp_path / "model")
    detector, row = Detector.load(tmp_path / "model"), {"wind": [0.5], "slow": [False]}
    [explanation] = detector.explain(row | {"weather": ["wet"]})
    assert [change.atom for change in explanation.repair.changes] == ["slow"]
    assert explanation.broken[0].reason == "weather = wet, not slow"
    assert torch.isfinite(detector.score({"weather": ["wet"], "wind": [0.5]})).all()
    for lacking in row, row | {"weather": [""]}, {"weather": ["dry"], "wind": [None]}:
        with pytest.raises(Error, match=r"weather|wind"):
            detector.score(lacking)
