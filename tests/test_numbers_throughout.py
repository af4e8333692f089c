"""Discovery, posteriors and the report, on rules with numbers, open concepts and given facts."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import mlnood
from mlnood import MLN, Detector, Rules, discover, posterior, report

DECLARED = Rules.parse("""
    number speed
    given weather: {dry, wet, snow}
    concept country: {de, fr, ...}
    concept wipers
    concept overtaking
""")
RULES = DECLARED.extend("""
    speed > 120 -> overtaking
    weather = wet -> wipers
    country != other
    weather != snow
""")


def cars(rows, seed, lawful=True):
    random = np.random.default_rng(seed)
    speed = random.normal(110, 20, rows)
    weather = random.choice(["dry", "wet", "snow"], rows, p=[0.55, 0.4, 0.05])
    keeps = random.random((2, rows)) < (0.95 if lawful else 0)
    return {
        "speed": speed,
        "weather": weather,
        "country": random.choice(["de", "fr", "peru"], rows, p=[0.5, 0.48, 0.02]),
        "wipers": (random.random(rows) < 0.5) | (keeps[0] & (weather == "wet")),
        "overtaking": (random.random(rows) < 0.5) | (keeps[1] & (speed > 120)),
    }


TRAIN, TEST, ODD = cars(1500, 0), cars(1500, 1), cars(1500, 2, lawful=False)
WAYS = {
    "contrast": ((TEST, ODD), {}),
    "density": ((TEST,), {}),
    "paper": ((TEST, ODD), {"method": "paper"}),
}


@pytest.mark.parametrize("way", ["contrast", "density"])
def test_generated_candidates_read_given_facts_beside_a_kept_threshold(way):
    sets, options = WAYS[way]
    found = discover(RULES[:1], TRAIN, *sets, exclude=["country"], **options)
    planted = MLN(RULES[1:2]).violations(ODD)
    assert (MLN(found.rules[1:]).violations(ODD) == planted).all(0).any()
    assert found.rules[0].weight > 1
    assert Rules.parse(found.text) == found.rules


def test_the_papers_search_scores_given_facts_as_a_plain_fit_does():
    candidates = ["weather = wet -> wipers"]
    found = discover(RULES[:1], TRAIN, TEST, ODD, method="paper", candidates=candidates)
    plain = MLN(RULES[:2]).fit(TRAIN)
    expected = mlnood.evaluate(plain.score(TEST, "hard"), plain.score(ODD, "hard")).auroc
    assert len(found.findings) == 1 and found.trace[1].score == pytest.approx(expected)
    assert discover(DECLARED, TRAIN, TEST, ODD, method="paper", exclude="country").findings


@pytest.mark.parametrize("way", WAYS)
def test_your_own_candidates_may_have_thresholds(way):
    sets, options = WAYS[way]
    candidates = [f"speed > {limit} -> overtaking" for limit in (120, 60, 160)] + ["overtaking"]
    found = discover(DECLARED, TRAIN, *sets, candidates=candidates, max_rules=1, **options)
    assert [each.rule for each in found.findings] == ["speed > 120 -> overtaking"]
    assert found.candidates == 4
    others = discover(DECLARED, TRAIN, *sets, candidates=candidates, exclude="speed", **options)
    assert others.candidates == 1


def test_a_search_over_numbers_alone():
    rules = Rules.parse("number speed\nnumber gear")
    speed = TRAIN["speed"]
    rows = {"speed": speed, "gear": speed / 25}
    assert discover(rules, rows).findings[0].rule.startswith("abs(gear - 0.04 * speed) <= ")
    with pytest.raises(mlnood.Error, match="no thresholds to try"):
        discover(rules, rows, rows, rows, method="paper")
    candidates = ["speed > 125 -> gear > 4.9"]
    assert len(discover(rules, rows, candidates=candidates).findings) == 1
    nothing = discover(rules, rows, candidates=candidates, max_rules=0)
    assert not nothing.findings and len(nothing.bounds) == 4


@pytest.fixture(scope="module")
def post():
    return posterior(RULES, TRAIN, "normal", chains=2, draws=400, workers=1)


def test_the_posterior_agrees_with_the_fit(post, tmp_path):
    mln = MLN(RULES).fit(TRAIN)
    assert ((post.mean - mln.weights).abs() < 0.5 * post.sd).all()
    scores = post.score(ODD)
    np.testing.assert_allclose(scores.mean, mln.score(ODD), atol=0.2)
    row = {name: column[[scores.mean.argmax()]] for name, column in ODD.items()}
    assert "above 120" in str(post.explain(row)[0])
    post.save(tmp_path / "a.posterior")
    assert mlnood.bayes.Posterior.load(tmp_path / "a.posterior").rules == RULES


def test_predictive_checks_and_comparisons(post):
    assert post.check(TEST).p_values.min() > 0.005
    assert post.check(ODD).p_values[:2].max() < 0.001

    fewer = posterior(RULES.select([0, 2, 3]), TRAIN, method="laplace")
    comparison = post.compare(fewer, TEST)
    assert comparison.difference > 5 * comparison.standard_error
    without_threshold = RULES[1:]
    with pytest.raises(mlnood.Error, match="the same thresholds"):
        post.compare(posterior(without_threshold, TRAIN, method="laplace"), TEST)
    idle = posterior(without_threshold.extend("speed > 120 @ 0"), TRAIN, method="laplace")
    assert post.compare(idle, TEST).difference > 0


def test_the_report_explains_numbers(post):
    detector = Detector(RULES).fit(TRAIN)
    page = report.page(detector, TEST, {"reckless": ODD}, posterior=post, top=12)
    assert "speed &gt; 120 -&gt; overtaking" in page and "above 120 by" in page


def test_the_example_finds_the_planted_slips(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(Path(__file__).parents[1] / "examples/table_of_numbers.py")["main"]()
    assert len(Rules.load("cells/cells.rules").numbers) == 30
    assert set(mlnood.load("cells/scores.csv")["score"].topk(3).indices.tolist()) == {10, 20, 30}
    assert "above 3.3 by" in capsys.readouterr().out
