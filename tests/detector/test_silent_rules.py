"""Rules to which the likelihood gives no positive weight, although the rows keep them."""

import numpy as np
import pytest

from mlnood import MLN, Detector, Rules


def test_a_rule_that_the_given_facts_never_tested_still_counts():
    driving = Rules.parse("""
        given wet
        number speed
        slow: wet -> speed < 100
        idle: wet -> speed < 200 @ normal(0, 1)
    """)
    summer = {"wet": np.zeros(500, bool), "speed": np.linspace(50, 150, 500)}
    detector = Detector(driving).fit(summer)
    assert detector.mln.weights.tolist() == pytest.approx([np.log(501), 0])
    assert "no positive weight: slow." in str(detector)
    assert detector.predict({"wet": [True, True], "speed": [90, 110]}).tolist() == [False, True]


def test_a_rule_about_an_object_that_was_never_present_still_counts():
    wheels = Rules.parse("domain axle: 0..1\nconcept sound(axle)\neach a in axle: sound(a)")
    one_axle = {"sound": np.ones((100, 2), bool), "axle_mask": [[True, False]] * 100}
    new = {"sound": [[True, True], [True, False]], "axle_mask": [[True, True]] * 2}
    assert Detector(wheels).fit(one_axle).predict(new).tolist() == [False, True]


def orders(rows, seed):
    """Two fifths are from country 0, and one in forty of those is not in dollars."""
    random = np.random.default_rng(seed)
    country = np.where(random.random(rows) < 0.4, 0, random.integers(1, 200, rows))
    return {"country": country, "usd": random.random(rows) < np.where(country, 0.1, 0.975)}


def test_a_rule_about_the_most_common_of_many_values_counts():
    rules = Rules.parse("concept country: 0..199\nconcept usd\ncountry = 0 -> usd")
    usual = orders(2000, 0)
    assert MLN(rules).fit(usual).weights < 0
    assert Detector(rules, method="paper").fit(usual).mln.weights < 0
    detector = Detector(rules).fit(usual)
    assert detector.predict({"country": [0, 0], "usd": [True, False]}).tolist() == [False, True]
    assert detector.predict(orders(2000, 1)).double().mean() < 0.05


def test_base_rates_keep_their_negative_weights():
    rules = Rules.parse("concept day: 1..30\neach d in day: day != d")
    usual = {"day": np.random.default_rng(0).integers(1, 31, 600)}
    weights = Detector(rules).fit(usual).mln.weights
    assert weights.min() < 0 and weights.equal(MLN(rules).fit(usual).weights)
