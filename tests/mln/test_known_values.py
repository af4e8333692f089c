"""Small models with answers from enumeration, confirmed with pracmln or ProbLog."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from mlnood import MLN, Error, Rules
from mlnood.data import as_table
from mlnood.errors import TooWideError

SMOKERS = """
domain person: {a, b}
concept smokes(person)
concept cancer(person)
concept friends(person, person)
smokes(p) -> cancer(p) @ 1.5
friends(p, q) -> (smokes(p) <-> smokes(q)) @ 1.1
"""
SIGNS = """
concept label: {stop, yield, limit}
concept color: {red, blue}
concept shape: {octagon, triangle, circle}
label = stop -> color = red and shape = octagon @ 2.0
label = yield -> shape = triangle @ 1.0
color = blue @ -0.5
"""


def mln(text):
    return MLN(Rules.parse(text))


def exactly(value):
    return pytest.approx(value, abs=1e-9)


def booleans(count):
    return "".join(f"concept c{i}\n" for i in range(count))


@pytest.mark.parametrize(
    ("text", "log_z"),
    [
        (SMOKERS, 12.2097741109),
        (SIGNS, 5.2110252862),
        ("domain d: {a, b}\nconcept knows(d, d)\nexists q: knows(p, q) @ 0.7", 3.9035737295),
        ("concept p\nconcept q\nconcept r\np or q and r @ 1", 2.8088850399),
        ("concept a", math.log(2)),
        pytest.param(
            booleans(2000) + "".join(f"c{i} @ 0\n" for i in range(2000)),
            2000 * math.log(2),
            id="unrelated",
        ),
    ],
)
def test_log_partition(text, log_z):
    assert mln(text).log_partition() == exactly(log_z)


@pytest.mark.parametrize(
    ("text", "query", "given", "answer"),
    [
        (SMOKERS, "smokes(a)", None, 0.3367482909),
        (SMOKERS, "friends(a, b)", None, 0.4290908600),
        (SMOKERS, "smokes(b)", "smokes(a) and friends(a, b)", 0.7338174524),
        (SMOKERS, "cancer(b)", "smokes(a) and friends(a, b)", 0.7330416931),
        (SIGNS, "label = stop", None, 0.1662371898),
        (SIGNS, "color = red", None, 0.6582339815),
        *[(f"concept heads\nheads @ {w}", "heads", None, 0.7310585786) for w in (1, 1.0, "1e0")],
        ("concept a\nconcept b\na -> b @ hard", "b", "a", 1),
        ("concept a\na @ 800", "a", "not a", 0),
    ],
)
def test_probability(text, query, given, answer):
    assert mln(text).probability(query, given=given) == exactly(answer)


def test_expected_reading():
    data = {
        "label_probs": [[0.7, 0.2, 0.1]],
        "color_probs": [[0.6, 0.4]],
        "shape_probs": [[0.5, 0.3, 0.2]],
    }
    assert mln(SIGNS).violations(data)[0].tolist() == exactly([0.49, 0.14, 0.6])
    assert mln(SIGNS).score(data).item() == exactly(0.82)


def test_values_of_a_concept_exclude_each_other():
    model = mln("concept color: {red, blue}\ncolor = red or color = blue @ 1")
    assert model.score({"color_probs": [[0.6, 0.4]]}).tolist() == [0]


@pytest.mark.parametrize("reading", ["hard", "expected", "strict"])
def test_a_contradiction_is_broken_in_each_row(reading):
    model = mln("concept a\nconcept c\n(not c and c) and a @ 1")
    assert model.score({"a_probs": [0.2, 0.9], "c_probs": [0.5, 0.1]}, reading).tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tiny_probabilities_keep_their_precision(dtype):
    model = mln("concept x: {a, b, c}\nnot (x = a or x = b) @ 1")
    probs = torch.tensor([[1e-8, 1e-8, 1 - 2e-8]], dtype=dtype)
    assert model.score({"x_probs": probs}).item() == pytest.approx(2e-8, rel=1e-6)


@pytest.mark.parametrize("reading", ["expected", "map"])
def test_confident_rows_are_not_tied(reading):
    scores = mln("concept a\na @ 1").score({"a_logits": torch.tensor([60.0, 50, 40])}, reading)
    assert 0 < scores[0] < scores[1] < scores[2]


def test_a_row_with_no_object():
    model = mln("domain s: 0..2\nconcept on(s)\nforall i: on(i) @ 1\nexists i: on(i) @ 2")
    data = {"on_logits": np.full((1, 3), np.nan), "s_mask": np.zeros((1, 3), bool)}
    for reading in ("hard", "expected", "map"):
        assert model.violations(data, reading).tolist() == [[0, 1]]
        assert model.score(data, reading).tolist() == [2]


def test_conflicting_hard_rules_are_named():
    with pytest.raises(Error, match=r"(?s)first.*second"):
        mln("concept a\nfirst: a @ hard\nsecond: not a @ hard")


def test_a_hard_rule_outweighs_all_soft_ones_but_finitely():
    model = mln("concept a\nconcept b\nconcept c\na @ hard\nb @ 30\nc @ -20")
    worst_soft, best_hard = model.score({"a": [1, 0], "b": [0, 1], "c": [1, 0]}, "hard").tolist()
    assert worst_soft < best_hard < math.inf
    assert model.weights.tolist() == [math.inf, 30, -20]


@pytest.mark.parametrize("objects", [3, 69, 200])  # the last one's product would underflow
def test_the_conflict_adds_up_over_groundings(objects):
    model = mln(f"domain slot: 1..{objects}\nconcept lit(slot)\nlit(s) @ 10")
    noise = np.random.default_rng(0).normal(size=objects)
    logits = np.stack([noise, 20 * noise, noise - 40])
    evidence = model.compiled.read(as_table({"lit_logits": logits}))
    conflict = model.compiled.score_with_conflict(evidence, np.array([10.0]), "expected")[1]
    kept = 1 / (1 + np.exp(-logits))
    assert conflict.tolist() == exactly(-np.log(kept + (1 - kept) * math.exp(-10)).sum(1))


def test_a_sum_over_twenty_digits_is_exact():
    model = mln(
        "domain slot: 0..19\nconcept digit(slot): 0..9\nsum(digit(s) for s in slot) = 90 @ 2"
    )
    logits = torch.randn(3, 20, 10, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def chance(digits):
        total = np.ones(1)
        for digit in digits:
            total = np.convolve(total, digit)
        return total[90]

    answer = [2 * (1 - chance(row)) for row in logits.softmax(-1).numpy()]
    assert model.score({"digit_logits": logits}).tolist() == exactly(answer)
    uniform = chance(np.full((20, 10), 0.1))
    log_z = 20 * math.log(10) + math.log(uniform * math.e**2 + 1 - uniform)
    assert model.log_partition() == exactly(log_z)
    assert model.map_is_exact


def test_a_query_that_is_too_wide_says_so_and_others_still_work():
    pairs = "".join(f"c{i} -> c{j} @ 0.1\n" for i in range(40) for j in range(i))
    model = mln(booleans(41) + pairs + "c40 @ 1")
    exact_marginals = partial(model.marginals, method="exact")
    for ask in (model.log_partition, exact_marginals, partial(model.probability, "c0")):
        with pytest.raises(TooWideError, match="cannot be computed exactly"):
            ask()
    assert model.probability("c40") == exactly(0.7310585786)


def test_long_evidence_does_not_widen_a_query():
    pairs = "".join(f"c{i} <-> c{i * 7 % 200} @ 1\n" for i in range(1, 200))
    evidence = " and ".join(f"c{i}" for i in np.random.default_rng(0).permutation(199) + 1)
    assert mln(booleans(200) + pairs).probability("c0", given=evidence) == exactly(0.5)
