"""The approximate engine on models that are hard for samplers, and past the exact limit."""

import math
from itertools import combinations
from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy.special import comb, softmax

from mlnood import MLN, Rules
from mlnood.mln.inference import sampler


def over(atoms, lines):
    return MLN(Rules.parse(f"domain i: 1..{atoms}\nconcept x(i)\n" + "\n".join(lines)))


def without_groups():
    """As if the ties were too wide to eliminate, which those of a model with an answer are not."""
    return patch("mlnood.mln.inference.groups.MOST_ATOMS", 0)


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
    with patch("mlnood.mln.inference.sampler.BUDGET", 4e9), without_groups():
        found, exact = model.infer(row, method="approximate"), model.infer(row)
    assert (exact.exact, found.exact, found.consistent.item()) == (True, False, True)
    error = (found["x_probs"] - exact["x_probs"]).abs().max()
    assert error <= max(found.error.item(), 0.02)
    assert found.trusted == (found.error.item() <= 0.02)
    assert not model.violations({"x": found["x"]}, "hard")[:, model.weights.isinf()].any()


CHAINS = {
    "equalities": [f"x({a}) <-> x({a + 1}) @ hard" for a in range(1, 16)],
    "implications": [f"x({a}) -> x({a + 1}) @ hard" for a in range(1, 16)],
    "exclusions": [f"not x({a}) or not x({a + 1}) @ hard" for a in range(1, 16)],
    "parities": [f"x({a}) xor x({a + 1}) xor x({a + 2}) @ hard" for a in range(1, 15, 2)],
    "soft ties": [f"x({a}) <-> x({a + 1}) @ 12" for a in range(1, 16)],
}


def errors_after(rounds, lines, logits):
    """Each row's true error and its stated one."""
    model, rows = over(16, lines), {"x_logits": logits}
    with patch.object(sampler, "_EFFORTS", sampler._EFFORTS[:rounds]):
        found = model.infer(rows, method="approximate")
    return (found["x_probs"] - model.infer(rows)["x_probs"]).abs().amax(1), found.error


@pytest.mark.parametrize("name", CHAINS)
def test_tied_groups_are_drawn_exactly_however_sure_the_evidence(name):
    logits = np.random.default_rng(0).normal(0, [[0.5], [3], [8], [30]], (4, 16))
    error, stated = errors_after(1, CHAINS[name], logits)
    assert stated.max() < 0.001
    assert error.max() < 0.001


@pytest.mark.filterwarnings("ignore:.*cannot be trusted")
@pytest.mark.parametrize("name", ["equalities", "implications", "soft ties"])
def test_chains_that_stick_under_conflicting_evidence_are_not_trusted(name):
    logits = np.random.default_rng(0).normal(0, 8, (30, 16))
    logits[:5] = np.abs(logits[:5])  # which conflicts with no rule
    with without_groups():
        error, stated = errors_after(2, CHAINS[name], logits)
    assert (stated[:5] <= 0.02).all()
    assert error[stated <= 0.02].max() <= 0.02


def test_populations_stuck_in_a_hopeless_mode_do_not_count():
    """Those that anneal without evidence land in any Latin square, and cannot leave it."""
    cells = [(row, column) for row in range(4) for column in range(4)]
    pairs = combinations(enumerate(cells), 2)
    lines = [f"d({a}) != d({b}) @ hard" for (a, p), (b, q) in pairs if p[0] == q[0] or p[1] == q[1]]
    model = MLN(Rules.parse("domain i: 0..15\nconcept d(i): 0..3\n" + "\n".join(lines)))
    square = np.eye(4)[[(row + column) % 4 for row, column in cells]]
    with patch.object(sampler, "_EFFORTS", sampler._EFFORTS[:1]):
        found = model.infer({"d_logits": 8 * square[None]}, method="approximate")
    assert found.trusted
    assert found["d_probs"][0].numpy() == pytest.approx(square, abs=0.001)


def test_a_group_feels_the_atoms_around_it():
    ties = [f"x({a}) <-> x({a + 1}) @ hard" for a in range(1, 16) if a not in (6, 12, 13, 14, 15)]
    around = ["x(2) -> x(8) @ 1", "x(1) and x(13) -> x(3) xor x(14) @ 1", "x(9) or x(15) @ 2"]
    model = over(16, ties + around)
    row = {"x_logits": np.random.default_rng(0).normal(0, 0.3, (1, 16))}
    found = model.infer(row, method="approximate")
    assert found.trusted
    assert (found["x_probs"] - model.infer(row)["x_probs"]).abs().max() < 0.02
    drawn = model.sample(2000, method="approximate")["x"].double().mean(0)
    assert drawn.tolist() == pytest.approx(model.marginals()["x"].tolist(), abs=0.05)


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
    with (
        patch("mlnood.mln.inference.sampler.BUDGET", 1e9),
        without_groups(),
        pytest.warns(match="cannot be trusted"),
    ):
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
