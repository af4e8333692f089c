"""The approximate engine on models that are hard for samplers, and past the exact limit."""

import math
from itertools import combinations
from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy.special import comb, softmax

from mlnood import MLN, Rules


def over(atoms, lines):
    return MLN(Rules.parse(f"domain i: 1..{atoms}\nconcept x(i)\n" + "\n".join(lines)))


def grid(weights):
    across = [(a, a + 1) for a in range(1, 37) if a % 6] + [(a, a + 6) for a in range(1, 31)]
    return [f"x({a}) <-> x({b}) @ {w:.2f}" for (a, b), w in zip(across, weights, strict=True)]


HARD_FOR_SAMPLERS = {
    "two modes": grid([2.0] * 60),
    "frustration": grid(np.random.default_rng(0).normal(0, 2, 60)),
    "hard equalities": [f"x({a}) <-> x({a + 1}) @ hard" for a in range(1, 36) if a % 12],
    "exactly one": ["count(x(k) for k in i) = 1 @ hard"],
    "parity": [f"x({a}) xor x({a + 1}) xor x({a + 2}) @ hard" for a in range(1, 35, 2)],
}


@pytest.mark.filterwarnings("ignore:.*cannot be trusted")
@pytest.mark.parametrize("name", HARD_FOR_SAMPLERS)
def test_marginals_are_close_or_not_trusted_and_hard_rules_hold(name):
    model = over(36, HARD_FOR_SAMPLERS[name])
    row = {"x_logits": np.random.default_rng(1).normal(0, 0.5, (1, 36))}
    with patch("mlnood.mln.inference.sampler.BUDGET", 4e9):
        found, exact = model.infer(row, method="approximate"), model.infer(row)
    assert (exact.exact, found.exact, found.consistent.item()) == (True, False, True)
    error = (found["x_probs"] - exact["x_probs"]).abs().max()
    assert error <= max(found.error.item(), 0.02)
    assert found.trusted == (found.error.item() <= 0.02)
    assert not model.violations({"x": found["x"]}, "hard")[:, model.weights.isinf()].any()


def test_past_the_exact_limit():
    """On a clique, a world's probability depends only on how many atoms are true."""
    model = over(40, ["x(a) and x(b) @ -0.02", "x(a) @ 0.5", "not x(1) or not x(2) @ 0"])
    true = np.arange(41)
    answer = softmax(np.log(comb(40, true)) - 0.02 * true**2 + 0.5 * true) @ true / 40
    found = model.marginals()
    assert (found.exact, found.trusted, found.engine) == (False, True, "annealed Gibbs sampling")
    assert found["x"].tolist() == pytest.approx([answer] * 40, abs=0.02)
    drawn = model.sample(500)
    assert drawn["x"].double().mean() == pytest.approx(answer, abs=0.02)
    assert torch.equal(drawn["x"], model.sample(500)["x"])


def test_samples_and_best_worlds_keep_hard_rules():
    rng = np.random.default_rng(0)
    pairs = [pair for pair in combinations(range(1, 31), 2) if rng.random() < 0.2]
    model = over(30, [f"not x({a}) or not x({b}) @ hard" for a, b in pairs])
    drawn = model.sample(300, method="approximate")
    assert not model.violations(drawn, "hard").any()
    row = {"x_logits": rng.normal(1, 2, (1, 30))}
    assert torch.equal(model.infer(row, method="approximate")["x"], model.infer(row)["x"])


def test_a_needle_that_annealing_misses_is_found_by_the_solver_and_not_trusted():
    model = over(30, [" and ".join(f"x({a})" for a in range(1, 31)) + " @ hard"])
    with patch("mlnood.mln.inference.sampler.BUDGET", 1e9), pytest.warns(match="cannot be trusted"):
        found = model.infer({"x_logits": np.full((1, 30), -math.e)}, method="approximate")
    assert found["x"].all()
    assert (found.consistent.item(), found.trusted) == (True, False)


def test_many_observed_rows_are_settled_by_the_quick_round():
    mln = over(12, [f"x({a}) <-> x({a + 1}) @ 1" for a in range(1, 12)])
    rows = mln.sample(40)
    exact = mln.infer(rows, error_rate=0.02, method="exact")
    found = mln.infer(rows, error_rate=0.02, method="approximate")
    assert found.trusted
    assert (found["x_probs"] - exact["x_probs"]).abs().max() < 0.02
