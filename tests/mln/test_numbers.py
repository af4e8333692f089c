"""Rules about real numbers: known values, the interpreter, doubt, and the detector."""

import math
import pickle
import random
from fractions import Fraction
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reference import DECIMALS, Reference, rules_with_numbers
from scipy.special import logit
from scipy.stats import norm

import mlnood
from mlnood import MLN, Detector, Error, Rules
from mlnood.data import as_table
from mlnood.logic import Rule
from mlnood.logic.lint import lint

INF, NAN = math.inf, math.nan
ROW = {"speed": [110.0], "speed_std": [10.0], "fast_probs": [0.3]}


def speeds(rules):
    return MLN(Rules.parse(f"number speed\nconcept fast\n{rules}"))


def holds(formula, dtype=np.float64, **columns):
    mln = MLN(Rules.parse("".join(f"number {name}\n" for name in columns) + f"{formula} @ 1"))
    return (mln.score({k: np.array(v, dtype) for k, v in columns.items()}) == 0).tolist()


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("speed > 100 -> fast @ 2", 1.1778826445),
        ("speed > 100 or speed < 105 @ 1", 0),
        ("100 < speed <= 120 @ 1", 0.3173105079),
    ],
)
def test_known_values(rule, expected):
    assert speeds(rule).score(ROW).item() == pytest.approx(expected, abs=1e-10)


def test_without_a_std_the_value_is_exact():
    mln = speeds("speed > 100 -> fast @ 2")
    assert mln.score({"speed": [110], "fast_probs": [0.3]}).item() == pytest.approx(1.4)
    assert mln.score(ROW | {"speed_std": [0]}).item() == pytest.approx(1.4)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("speed > 100 or speed < 105", "tautology"),
        ("speed > 5 -> speed > 3", "tautology"),
        ("speed > 5 and 2 * speed < 6", "contradiction"),
        ("speed > 5 -> fast\n10 < speed * 2 -> fast", "duplicate"),
        ("speed > 3 -> fast\nspeed > 5 -> fast", "subsumed"),
        ("speed > 5 @ hard\nspeed < 3 -> fast\nnumber spare", "subsumed"),
    ],
)
def test_check_reasons_about_thresholds(text, kind):
    assert lint(speeds(text).rules)[0].kind == kind


def random_rows(reference, rng, count):
    """Facts for the interpreter, and the same rows as data."""
    rows, data = [{} for _ in range(count)], {}
    for name, (domains, values) in reference.declared.items():
        cells = list(product(*(reference.domains[domain] for domain in domains)))
        options = [*values, "mauve"] if name in reference.open else values
        options = options or [Fraction(text) for text in DECIMALS]
        for row in rows:
            row.update({(name, cell): rng.choice(options) for cell in cells})
        column = np.array([[row[name, cell] for cell in cells] for row in rows])
        shape = [len(reference.domains[domain]) for domain in domains]
        data[name] = (column if values else column.astype(float)).reshape(count, *shape)
    return rows, data


@settings(max_examples=120)
@given(rules_with_numbers(), st.booleans())
def test_random_rules_agree_with_the_interpreter(text, masked):
    reference, rules = Reference(text, ["person"] if masked else []), Rules.parse(text)
    rows, data = random_rows(reference, random.Random(0), 24)
    false = np.array([reference.violations_given(row) for row in rows], float)
    mln = MLN(rules)
    for reading in "expected", "hard", "map":
        np.testing.assert_allclose(mln.score(data, reading), false @ reference.weights, atol=1e-9)
    assert mln.score(data, "strict").tolist() == false.any(1).tolist()

    printed = Rules.parse(str(rules.with_rules(Rule(rule.formula) for rule in rules)))
    for copy in rules, printed, Rules.parse(str(rules)), pickle.loads(pickle.dumps(rules)):
        np.testing.assert_array_equal(MLN(copy).violations(data, "hard"), false)
    explained = mln.explain(data)[:4]
    np.testing.assert_allclose([row.score for row in explained], false[:4] @ reference.weights)
    assert not any("nan" in row.to_json() for row in explained)


@settings(max_examples=25)
@given(rules_with_numbers(("fixed", "learned")))
def test_random_rules_survive_doubt_gaps_and_infinities(text):
    rules, rng = Rules.parse(text), np.random.default_rng(0)
    _, data = random_rows(Reference(text), random.Random(0), 40)
    mln = MLN(rules).fit(data)
    assert mln.fit_result.converged
    for number in rules.numbers:
        shape = data[number.name].shape
        odd = rng.choice([0, 0, 0, 0, INF, -INF, 1e308, 0 if number.given else NAN], shape)
        data[number.name] = torch.tensor(data[number.name] + odd, requires_grad=True)
        data[f"{number.name}_std"] = rng.choice([0, 1e-300, 0.1, 5], shape)
    for reading in "hard", "map", "strict", "expected":
        scores = mln.score(data, reading, missing="marginalise")
        assert scores.isfinite().all()
        assert "nan" not in str(mln.explain(data, reading, missing="marginalise")[0])
    if scores.requires_grad:
        scores.sum().backward()
        slopes = [data[number.name].grad for number in rules.numbers]
        assert all(slope is None or slope.isfinite().all() for slope in slopes)


def test_division_by_zero_and_infinities():
    x, y = [1, -1, 0, 1, INF, INF, 0], [0, 0, 0, -0.0, INF, 1, INF]
    assert holds("x / y > 1e30", x=x, y=y) == [True, False, False, True, False, True, False]
    assert holds("x / y = 0", x=x, y=y) == [False, False, True, False, True, False, True]
    assert holds("x * y = 0", x=x, y=y) == [True, True, True, True, False, False, True]
    assert holds("x = y", x=x, y=y) == [False, False, True, False, True, False, False]
    assert holds("x / 0 > 5", x=[1, 0, -1]) == [True, False, False]
    assert holds("x < 1 / 0 and x / x = 1", x=[3, 0]) == [True, False]
    assert holds("x > 1e300", np.float32, x=[INF, 1e30, -INF]) == [True, False, False]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_decimals_mean_what_they_say(dtype):
    assert holds("x <= 0.1 and x >= 0.1", dtype, x=[0.1, 0.1001]) == [True, False]
    assert all(holds("abs(x - y) + x = y", dtype, x=[0.1, 0.2, -0.1], y=[0.3, 1.5, 0.2]))
    cents = np.random.default_rng(0).integers(1, 100_000, (2, 2000))
    columns = {"net": cents[0] / 100, "tax": cents[1] / 100}
    assert all(holds("total = net + tax", dtype, total=cents.sum(0) / 100, **columns))
    assert not any(holds("total = net + tax", dtype, total=(cents.sum(0) + 1) / 100, **columns))


def test_many_thresholds_on_one_number():
    mln = MLN(Rules.parse("number x\neach t in 1..300: x <= t @ 1"))
    assert mln.score({"x": [0.5, 7, 7.5, 299.5, 1e9]}).tolist() == [0, 6, 7, 299, 300]
    mln = MLN(Rules.parse("number x\neach t in {0.5, 1.5, 2}: x <= t @ 1"))
    assert mln.score({"x": [0.5, 1.6, 3]}).tolist() == [0, 2, 3]


def test_doubt_passes_through_arithmetic():
    data = {"x": [1.0], "x_std": [0.3], "y": [0.5], "y_std": [0.2]}

    def broken(rule):
        return MLN(Rules.parse(f"number x\nnumber y\n{rule} @ 1")).score(data).item()

    assert broken("x > 2 * y + 0.1") == pytest.approx(norm.cdf(0.1, 0, 0.5))
    inside = norm.cdf(0.6, 0.5, math.hypot(0.3, 0.2)) - norm.cdf(-0.6, 0.5, math.hypot(0.3, 0.2))
    assert broken("abs(x - y) < 0.6") == pytest.approx(1 - inside)
    assert broken("x * y > 0.4") == pytest.approx(norm.cdf(0.4, 0.5, 0.25))  # to first order
    assert broken("x < 7") == pytest.approx(norm.sf(20), rel=1e-9, abs=0)
    assert broken("x = 1") == 1


def test_the_expected_reading_is_differentiable(device):
    mln = MLN(Rules.parse("number x\nnumber y\n0 < x <= 1 @ 2\nx / y > 0.5 or abs(x - y) < 1 @ 1"))
    values = torch.tensor([[0.2, 1.3], [0.4, 2.0], [0.5, 0.2], [0.3, 0.6]], device=device).double()

    def score(values):
        return mln.score(dict(zip(["x", "y", "x_std", "y_std"], values, strict=True)))

    assert torch.autograd.gradcheck(score, values.requires_grad_())


def test_intervals_behave_as_the_values_of_a_concept():
    numeric = speeds("speed > 100 -> fast\n50 < speed <= 120\nfast -> speed > 50")
    named = MLN(
        Rules.parse(
            "concept fast\nconcept band: 0..3\nband > 1 -> fast\nband in 1..2\nfast -> band > 0"
        )
    )
    rng = np.random.default_rng(0)
    speed = rng.normal(90, 25, 500)
    data = {"speed": speed, "fast_logits": (speed - 100) / 8 + rng.normal(size=500)}
    data["band"] = np.searchsorted([50, 100, 120], speed)
    for method in "pseudo", "exact":
        torch.testing.assert_close(
            numeric.fit(data, method).weights, named.fit(data, method).weights
        )
    assert numeric.log_partition() == pytest.approx(named.log_partition())
    torch.testing.assert_close(numeric.marginals()["speed"], named.marginals()["band"])
    assert numeric.probability("fast", "speed > 100") == pytest.approx(
        named.probability("fast", "band > 1")
    )
    drawn = mlnood.posterior(numeric.rules, data, prior="normal", method="laplace")
    same = mlnood.posterior(named.rules, data, prior="normal", method="laplace")
    torch.testing.assert_close(drawn.samples, same.samples)

    data["speed_std"] = np.full(500, 7.0)
    data["band_probs"] = np.diff(norm.cdf([-INF, 50, 100, 120, INF], speed[:, None], 7))
    data["speed"][::5] = data["band_probs"][::5] = NAN
    for reading in "expected", "map":
        ours, theirs = (mln.score(data, reading, "marginalise") for mln in (numeric, named))
        torch.testing.assert_close(ours, theirs)
    with pytest.raises(Error, match="apart only as its rules do"):
        numeric.probability("speed > 70")
    assert set(numeric.sample(500)["speed_interval"]) >= {"50 < speed <= 100", "speed > 120"}


def test_the_hard_reading_takes_a_number_at_its_value():
    mln = speeds("109 < speed < 111 @ 1")  # the interval is narrow, and so not the likeliest
    assert mln.score(ROW, "hard").item() == 0
    assert mln.score(ROW).item() > 0.9


def test_one_threshold_gets_the_log_odds_of_holding():
    mln = MLN(Rules.parse("number x\nx < 0.9")).fit({"x": np.arange(10_000) / 10_000})
    assert mln.weights.item() == pytest.approx(logit(0.9), abs=1e-3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"speed": [1, None]}, "row 1, column 'speed': the cell is empty"),
        ({"speed": ["1", "fast"]}, "row 1, column 'speed': 'fast' is not a number"),
        ({"speed": [[1, 2], [3, 4]]}, r"its shape is \(n, 2\)"),
        (
            {"speed": [1, 2], "speed_std": [1, -1]},
            "row 1, column 'speed_std': -1 is not a standard",
        ),
        ({"speed": [1, 2], "speed_std": [1, NAN]}, "row 1, column 'speed_std': the cell is empty"),
        ({"sped": [1, 2]}, "no column for number 'speed'.*did you mean 'sped'"),
    ],
)
def test_a_bad_cell_is_named(change, cause):
    with pytest.raises(Error, match=cause):
        speeds("speed > 100 -> fast @ 1").score({"fast": [True, False]} | change)


@pytest.mark.parametrize(
    ("rule", "level", "words"),
    [
        ("level <= 0.35", 0.41, "level = 0.41, above 0.35 by 0.06"),
        ("0.2 < level <= 0.35", 0.05, "level = 0.05, below 0.2 by 0.15"),
        ("level < 0.35", 0.35, "level = 0.35, not below 0.35"),
        ("level <= 0.35", 0.350002, "level = 0.350002, above 0.35 by 2e-06"),
        ("level < 0.1 or level > 0.5", 0.4, "level = 0.4, below 0.5 by 0.1"),
        ("level != 0.4", 0.4, "level = 0.4"),
        ("level < brim", 1.5, "brim - level = -0.5, below 0 by 0.5 (brim = 1, level = 1.5)"),
    ],
)
def test_an_explanation_says_how_far(rule, level, words):
    mln = MLN(Rules.parse(f"number level\nnumber brim\n{rule} @ 2\nlevel != 0.38 @ 1"))
    assert mln.explain({"level": [level], "brim": [1]})[0].terms[0].reason == words


def test_a_repair_moves_a_number_to_the_nearest_interval_that_will_do():
    mln = MLN(Rules.parse("number x\nx < 10 @ 2\nx > 1 or x <= 1 @ 1\nx != 5 @ 0"))
    explained = mln.explain({"x": [3, 12]})
    assert str(explained[1].repair) == "x = 12: 5 < x < 10 would satisfy the rules."
    assert explained.to_frame()["row"].to_list() == [1]


@pytest.mark.parametrize("with_logits", [False, True])
def test_further_past_a_threshold_scores_higher(with_logits, tmp_path):
    rules = Rules.parse("number age\nconcept kind: {a, b, c}\nage >= 18\nage > 65 -> kind = a")
    rng = np.random.default_rng(0)

    def rows(ages, unit=1, logits=(0.0, 3.0, 0.0)):
        logits = np.broadcast_to(logits, (len(ages), 3))
        kind = {"kind_logits": logits} if with_logits else {"kind": logits.argmax(1)}
        return {"age": np.array(ages) * unit} | kind

    ages, logits = rng.uniform(17.5, 66, 600), rng.normal(0, 3, (600, 3))
    detector = Detector(rules).fit(rows(ages, 1, logits))
    detector.save(tmp_path / "model")
    for further in [40, 66, 67, 89, 200, 1e6, INF], [40, 17, 10, -5, -INF]:
        scores = detector.score(rows(further))
        assert scores.isfinite().all()
        assert (scores.diff() > 0).all()
        assert torch.equal(Detector.load(tmp_path / "model").score(rows(further)), scores)
    assert detector.score(rows([30, 50])).diff().item() == 0

    in_months = Rules.parse(str(rules).replace("18", "216").replace("65", "780"))
    monthly = Detector(in_months).fit(rows(ages, 12, logits))
    torch.testing.assert_close(monthly.score(rows([17, 89], 12)), detector.score(rows([17, 89])))
    [explanation] = detector.explain(rows([89]))
    assert "age = 89, above 65 by 24" in str(explanation)
    total = sum(part.contribution for part in explanation.parts) + explanation.rest
    assert total == pytest.approx(explanation.score)


def test_p_values_hold_with_numbers():
    rules, rng = (
        Rules.parse("number x\nnumber y\nx < 1\nabs(x - y) < 1.5"),
        np.random.default_rng(0),
    )

    def draw(rows):
        return dict(zip("xy", rng.standard_t(3, (2, rows)), strict=True))

    alarms = [
        Detector(rules).fit(draw(99)).predict(draw(500), 0.1).float().mean() for _ in range(30)
    ]
    assert 0.05 < np.mean(alarms) < 0.1 + 2 * 0.03 / math.sqrt(30)


def test_an_open_concept_takes_any_value():
    mln = MLN(Rules.parse("concept land: {de, fr, ...}\nconcept n: {1, 2, ...}\nland != other @ 1"))
    assert mln.score({"land": ["DE", "Peru", "other", "fr"], "n": [1, 7, 2.5, 2]}).tolist() == [
        *(0, 1, 1, 0)
    ]
    for columns, other in [
        ({"land_probs": [[0.5, 0.3, 0.2]]}, 0.2),
        ({"land_probs": [[0.5, 0.3]]}, 0.2),
        ({"land_logits": [[0.5, 0.3]]}, 0),
        ({f"land_logits_{name}": [0.0] for name in ["it", "fr", "pe", "de", "nz"]}, 0.6),
    ]:
        assert mln.score(columns | {"n": [1]}).item() == pytest.approx(other)
    with pytest.raises(Error, match="row 0, column 'land': the cell is empty"):
        mln.score({"land": [""], "n": [1]})
    with pytest.raises(Error, match="did you mean 'germany'"):
        MLN(Rules.parse("concept land: {germany, peru}\nland = peru @ 1")).score(
            {"land": ["germny"]}
        )


@settings(max_examples=25)
@given(rules_with_numbers(("fixed", "fixed", "hard"), most=5), st.sampled_from([4, 64, 2**15]))
def test_the_paths_for_many_rows_agree_with_the_general_one(text, merged_cells):
    try:
        compiled = MLN(Rules.parse(text)).compiled
    except Error as error:
        assume("hard" not in str(error))
        raise
    _, data = random_rows(Reference(text), random.Random(0), 30)
    weights = np.array([rule.weight for rule in compiled.rules]) * 5  # some are past the firmest
    observed = compiled.read(as_table(data))
    doubtful = compiled.read(as_table(data | {"u_std": [0] * 30, "bar_std": [0] * 30}))
    spreads = compiled.spreads(observed)
    general = compiled.score_with_conflict(doubtful, weights, "expected", spreads)
    with (
        patch("mlnood.mln.energy._MANY_ROWS", 1),
        patch("mlnood.mln.energy._MERGED_CELLS", merged_cells),
        patch("mlnood.mln.readings._BYTE_ROWS", 1),
    ):
        quick = compiled.score_with_conflict(observed, weights, "expected", spreads)
    assert torch.equal(quick[0], general[0])
    torch.testing.assert_close(quick, general, rtol=1e-3, atol=1e-3)  # single precision, in a log


def test_a_row_scores_the_same_alone_and_among_many_that_break_nothing():
    rules = Rules.parse("number x\nnumber y\nx < 2\ny > -2 or x > 0\nx < 3.5 @ hard")
    data = dict(zip("xy", np.random.default_rng(0).normal(size=(2, 20_000)), strict=True))
    detector = Detector(rules).fit({name: column[:500] for name, column in data.items()})
    together = detector.score(data)
    rows = together.argsort(descending=True)[:600:6]
    assert together[rows[0]] > 1e6 > together[rows[1]] > together[rows[-1]]
    torch.testing.assert_close(detector.score(as_table(data).take(rows)), together[rows])
