import math
import pickle
from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.special import expit

import mlnood
from mlnood import MLN, Error, Rules
from mlnood.mln.newton import newton

RULES = Rules.parse("""
domain person: {a, b, c}
concept smokes(person)
concept cancer(person)
concept friends(person, person)
concept city: {north, south, east}
smokes(p) -> cancer(p)
friends(p, q) -> (smokes(p) <-> smokes(q))
friends(p, q)
city = north -> count(smokes(p) for p in person) <= 1
""")
PLANTED = [1.5, 1.1, -0.7, 2.0]


@pytest.fixture(scope="module")
def worlds():
    return MLN(RULES.with_weights(PLANTED)).sample(20_000, seed=1)


@pytest.mark.parametrize("method", ["exact", "pseudo"])
def test_planted_weights_are_recovered(worlds, method, device):
    mln = MLN(RULES).fit({name: column.to(device) for name, column in worlds.items()}, method)
    assert (mln.fit_result.method, mln.fit_result.converged) == (method, True)
    hessian = mln.likelihood(mln.count(worlds), "exact").hessian(mln.weights)
    standard_errors = torch.linalg.inv(-hessian).diag().sqrt()
    assert ((mln.weights - torch.tensor(PLANTED)).abs() < 4 * standard_errors).all()


def test_both_optimisers_reach_the_same_weights(worlds):
    newton = MLN(RULES).fit(worlds)
    with patch("mlnood.mln.fit._CHEAP", 0):
        quasi_newton = MLN(RULES).fit(worlds)
    assert quasi_newton.fit_result.converged
    assert quasi_newton.weights.tolist() == pytest.approx(newton.weights.tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("prior", "pull"),
    [
        ("", lambda w: w / 25),
        ("@ normal(1, 0.5)", lambda w: (w - 1) / 0.25),
        ("@ laplace(0, 2)", lambda w: 1 / 2),
    ],
)
def test_a_rule_that_is_never_broken_is_held_by_its_prior(prior, pull):
    mln = MLN(Rules.parse(f"concept a\na {prior}")).fit({"a": [True] * 100})
    answer = brentq(lambda w: 100 * expit(-w) - pull(w), 0.01, 20)
    assert mln.fit_result.converged
    assert mln.weights.item() == pytest.approx(answer, abs=1e-4)


def test_a_laplace_prior_can_switch_a_rule_off():
    mln = MLN(Rules.parse("concept a\na @ laplace(0, 0.1)")).fit({"a": [1] * 55 + [0] * 45})
    assert mln.weights.item() == pytest.approx(0, abs=1e-5)


def test_fixed_and_hard_rules_stay_and_impossible_rows_are_reported():
    rules = Rules.parse("concept a\nconcept b\na -> b @ hard\nb @ 0.5\na")
    mln = MLN(rules).fit({"a": [1, 1, 0, 0, 1], "b": [1, 0, 1, 0, 1]})
    assert mln.weights[:2].tolist() == [math.inf, 0.5]
    assert (mln.fit_result.rows, mln.fit_result.excluded) == (4, 1)
    assert "Left out 1" in str(mln.fit_result)
    with pytest.raises(Error, match="every row breaks a hard rule"):
        mln.fit({"a": [1], "b": [0]})


def test_rules_too_wide_for_exact_likelihood_use_pseudo_likelihood():
    names = [f"c{i}" for i in range(30)]
    text = "".join(f"concept {name}\n" for name in names)
    text += "".join(f"{a} <-> {b}\n" for i, a in enumerate(names) for b in names[:i])
    rng = np.random.default_rng(0)
    data = {name: rng.random(1500) < 0.5 for name in names}
    data["c1"] = data["c0"] ^ (rng.random(1500) < expit(-2))
    mln = MLN(Rules.parse(text)).fit(data)
    assert mln.fit_result.converged
    assert "pseudo-likelihood" in str(mln.fit_result)
    assert mln.weights[0] == pytest.approx(2, abs=0.3)
    assert mln.weights[1:].abs().max() < 0.4
    with pytest.raises(Error, match="cannot be computed exactly"):
        mln.fit(data, method="exact")


@pytest.mark.parametrize("method", ["exact", "pseudo"])
def test_counts_of_parts_add_up_to_the_whole(worlds, method):
    mln, table = MLN(RULES), mlnood.data.as_table(worlds)
    first, second = (mln.count(chunk, method) for chunk in table.chunks(12_000))
    counts = pickle.loads(pickle.dumps(second + first))
    assert torch.equal(mln.fit(counts, method).weights, MLN(RULES).fit(worlds, method).weights)


def test_absent_objects_do_not_bias_the_fit():
    rng = np.random.default_rng(0)
    mask = rng.random((3000, 4)) < 0.5
    data = {"on": (rng.random(mask.shape) < expit(1.2)) & mask, "slot_mask": mask}
    for method in ("exact", "pseudo"):
        mln = MLN(Rules.parse("domain slot: 0..3\nconcept on(slot)\non(s)")).fit(data, method)
        assert mln.weights.item() == pytest.approx(1.2, abs=0.1)


def test_fitting_works_in_inference_mode_and_leaves_the_caller_alone(worlds):
    before, state = {name: column.clone() for name, column in worlds.items()}, torch.get_rng_state()
    with torch.inference_mode():
        mln = MLN(RULES).fit(worlds)
        assert 0 < mln.marginals()["smokes"][0] < 0.5
        mln.sample(3)
    assert torch.equal(mln.weights, MLN(RULES).fit(worlds).weights)
    assert all(torch.equal(before[name], worlds[name]) for name in worlds)
    assert torch.equal(state, torch.get_rng_state())


def test_a_fitted_model_survives_saving_and_pickling(worlds):
    mln = MLN(RULES).fit(worlds)
    for copy in (MLN.from_state(mln.state()), pickle.loads(pickle.dumps(mln))):
        assert torch.equal(copy.score(worlds), mln.score(worlds))
        assert copy.fit_result == mln.fit_result


def test_unfitted_weights_are_an_error_except_where_none_are_needed(worlds):
    with pytest.raises(Error, match="call fit"):
        MLN(RULES).score(worlds)
    broken = MLN(RULES).violations(worlds, "hard").any(1)
    assert torch.equal(MLN(RULES).score(worlds, "strict"), broken.double())


def test_rules_alone_on_real_traffic_signs(shared_data):
    folder = shared_data / "gtsrb"
    mln = MLN(Rules.shipped("gtsrb")).fit(mlnood.load(folder / "val.npz"))
    inliers = mln.score(mlnood.load(folder / "test.npz"))
    sets = [mln.score(mlnood.load(path)) for path in folder.glob("ood-*.npz")]
    assert np.mean([mlnood.evaluate(inliers, outliers).auroc for outliers in sets]) >= 0.984


def test_redundant_rules_under_a_flat_prior_still_fit():
    rules = Rules.parse("concept k: {x, y, z}\neach v in k: k = v @ normal(0, 1e6)")
    mln = MLN(rules).fit({"k": np.repeat([0, 1, 2], [50_000, 30_000, 20_000])})
    assert mln.marginals()["k"].tolist() == pytest.approx([0.5, 0.3, 0.2])


def test_the_plan_gives_the_same_weights_unrolled_or_not(worlds):
    with patch("mlnood.mln.likelihood._UNROLLED", 0):
        general = MLN(RULES).fit(worlds)
    torch.testing.assert_close(general.weights, MLN(RULES).fit(worlds).weights)


def test_a_fit_that_does_not_converge_says_so(monkeypatch):
    monkeypatch.setattr("mlnood.mln.newton.MAX_STEPS", 2)
    mln = MLN(Rules.parse("concept a\na")).fit({"a": [True] * 1000})
    assert not mln.fit_result.converged and mln.fit_result.iterations == 2
    assert "did NOT converge" in str(mln.fit_result)


def test_newton_solves_a_batch_as_it_solves_each_and_reports_a_dead_end():
    def solve(target, error=0):
        def objective(x):
            return np.cosh(x - target).sum(-1), np.sinh(x - target) + error

        def curvature(x):
            return np.cosh(x - target)[..., None] * np.eye(2)

        return newton(objective, curvature, np.zeros_like(target))

    targets = np.array([[0, 0], [0.1, -0.2], [25, -3]])
    assert solve(targets).converged
    np.testing.assert_allclose(solve(targets).point, targets, atol=1e-9)
    np.testing.assert_allclose([solve(each).point for each in targets], targets, atol=1e-9)
    assert not solve(targets[1], error=5).converged  # no step along a wrong gradient helps


@pytest.mark.parametrize("other", ["a\na -> b", "a -> b @ hard\na", "b -> a\na"])
def test_counts_are_refused_by_other_rules(other):
    declared, rows = Rules.parse("concept a\nconcept b"), {"a": [1, 0], "b": [1, 1]}
    counts, stranger = MLN(declared.extend("a -> b\na")).count(rows), MLN(declared.extend(other))
    for mistake in (lambda: stranger.fit(counts), lambda: counts + stranger.count(rows)):
        with pytest.raises(Error, match="made for other rules"):
            mistake()
    assert MLN(declared.extend("named: a -> b @ 2\na")).fit(counts).fit_result.converged


@pytest.mark.parametrize("method", ["exact", "pseudo"])
def test_a_fit_that_runs_out_of_steps_says_so(method, monkeypatch):
    rules = Rules.parse("concept a\nconcept b\na -> b")
    data = {"a": [True, False] * 500, "b": [True] * 1000}
    finished = MLN(rules).fit(data, method).fit_result
    monkeypatch.setattr("mlnood.mln.newton.MAX_STEPS", 2)
    stopped = MLN(rules).fit(data, method).fit_result
    assert finished.converged
    assert not stopped.converged
    assert stopped.log_likelihood < finished.log_likelihood
    assert "did NOT converge in 2 steps" in str(stopped)
    assert stopped.to_dict()["converged"] is False
    assert "did NOT converge" in repr(mlnood.Detector(rules).fit(data))
