"""What users call, and what they read from the result."""

import json
import random
from dataclasses import replace
from itertools import combinations

import numpy as np
import pyro
import pytest
import torch

import mlnood
from mlnood import MLN, Rules, posterior, storage
from mlnood.bayes import Posterior
from mlnood.errors import DataError, FileError, SettingError

CONCEPTS = "concept a\nconcept b\nconcept c\nconcept d\n"
RULES = Rules.parse(
    CONCEPTS + "real: a -> b\ndecoy: c\nd @ 0.5\na or b or c @ hard\na @ normal(0, 1)"
)
TRUTH = MLN(RULES.with_weights([2, 0, 0.5, np.inf, -1]))
DATA, TEST = TRUTH.sample(1500), TRUTH.sample(1000, seed=1)
SHORT = {"chains": 2, "draws": 20, "warmup": 10}

PEOPLE = "domain p: 0..2\nconcept s(p)\nconcept c(p)\ns(x) -> c(x)\ns(x) <-> s(y)"


def quick(rules, data=DATA, **settings):
    return posterior(rules, data, method="laplace", draws=200, **settings)


def soft(rows=20):
    probs = torch.rand(4, rows, generator=torch.Generator().manual_seed(0))
    return {f"{name}_probs": column for name, column in zip("abcd", probs, strict=True)}


@pytest.fixture(scope="module")
def post():
    return posterior(RULES, DATA, workers=1)


def test_samples_and_summary_follow_the_file(post):
    assert post.samples.dtype == torch.float64 and post.samples.shape[::2] == (4, 5)
    assert (post.samples[..., 2] == 0.5).all() and post.samples[..., 3].isposinf().all()
    assert post.mean.tolist() == pytest.approx(MLN(RULES).fit(DATA).weights.tolist(), abs=0.15)
    real, decoy, fixed, hard, own = post.summary().records()
    assert real["rule"] == "real" and real["low"] < real["mean"] < real["high"]
    assert real["p_positive"] == real["p_matters"] == own["p_matters"] == 1
    assert own["p_positive"] == 0 and decoy["p_matters"] < 0.5
    assert real["r_hat"] < 1.01 and real["ess"] > 400 and fixed["r_hat"] is None
    verdicts = [each["verdict"] for each in (real, decoy, fixed, hard)]
    assert verdicts == ["supported", "unsupported", "fixed", "hard"]
    assert json.loads(post.to_json())["trusted"] and "0 divergent" in str(post)
    kappa = post.shrinkage.mean((0, 1))
    assert kappa[0] < 0.05 and kappa[1] > 0.2 and kappa[2].isnan()
    assert (post.prior_scales[..., 4] == 1).all()


def test_the_summary_says_which_verdicts_turn_on_the_prior(post):
    assert not post.turns_on_prior.any() and "No verdict turns on the prior" in str(post)
    rules = Rules.parse(
        CONCEPTS + "real: a -> b\nbelief: c @ normal(1, 0.01)\ndoubt: d @ normal(0, 0.01)"
    )
    data = MLN(rules.with_weights([2, 0, 1])).sample(300)
    stubborn = posterior(rules, data, chains=1, draws=300)
    assert stubborn.supported.tolist() == [True, True, False]
    assert [each["turns_on_prior"] for each in stubborn.records()] == [False, True, True]
    assert "normal prior: belief, doubt." in str(stubborn) and "yes (by prior)" in str(stubborn)


def test_a_short_run_says_that_it_cannot_be_trusted():
    short = posterior(RULES, DATA, **SHORT)
    assert short.samples.shape == (2, 20, 5)
    assert "CANNOT be trusted" in str(short) and not short.to_dict()["trusted"]


def test_slow_chains_run_on_by_default(monkeypatch):
    monkeypatch.setattr("mlnood.bayes.chains.DRAWS", 20)
    monkeypatch.setattr("mlnood.bayes.chains.MOST_DRAWS", 60)
    assert posterior(RULES, DATA, chains=1, warmup=10).samples.shape == (1, 60, 5)


def test_the_seed_alone_decides_the_draws():
    here = posterior(RULES, DATA, workers=1, **SHORT).samples
    assert torch.equal(here, posterior(RULES, DATA, workers=2, **SHORT).samples)
    assert torch.equal(here, posterior(RULES, MLN(RULES).count(DATA), **SHORT).samples)
    assert not torch.equal(here, posterior(RULES, DATA, seed=1, **SHORT).samples)
    assert not torch.equal(here[0], here[1])


@pytest.mark.parametrize("method", ["nuts", "svi", "laplace"])
def test_the_callers_state_is_untouched(method):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    with pyro.get_param_store().scope(), pyro.poutine.trace() as outer:
        mine = pyro.param("z", torch.ones(1))
        before = state()
        with torch.inference_mode():
            first = posterior(RULES, soft(), method=method, steps=3, **SHORT)
        assert state() == before
        assert dict(pyro.get_param_store()) == {"z": mine} and list(outer.trace.nodes) == ["z"]
    torch.rand(1)
    again = posterior(RULES, soft(), method=method, steps=3, **SHORT)
    assert torch.equal(first.samples, again.samples) and first.samples.dtype == torch.float64


def test_the_horseshoe_finds_planted_rules_among_decoys():
    rng, names = np.random.default_rng(0), [f"x{i}" for i in range(11)]
    pairs = rng.permutation(list(combinations(names, 2)))[:50]
    rules = Rules.parse("\n".join([*(f"concept {n}" for n in names), *map(" -> ".join, pairs)]))
    planted = np.append(rng.uniform(1, 2, 10), np.zeros(40))
    data = MLN(rules.with_weights(planted)).sample(2000)
    kept = posterior(rules, data, chains=1, draws=400, warmup=50).supported
    assert kept[:10].sum() >= 9 and kept[10:].sum() <= 2


def test_pruning_gives_a_rule_file(post):
    assert Rules.parse(str(post.prune())) == RULES.select([0, 2, 3, 4])


def test_pruning_keeps_one_of_two_equivalent_rules_and_no_tautology():
    twins = quick(Rules.parse(CONCEPTS + "a -> b\nnot b -> not a\nc or not c"), prior="normal")
    assert (twins.p_positive < 0.95).all()
    assert twins.supported[:2].sum() == 1 and not twins.supported[2]


def test_pseudo_likelihood_is_marked_as_approximate():
    pseudo = quick(RULES, likelihood="pseudo")
    assert not pseudo.exact and "pseudo-likelihood (approximate)" in str(pseudo)
    assert pseudo.mean[0] == pytest.approx(
        MLN(RULES).fit(DATA, "pseudo").weights[0].item(), abs=0.1
    )


@pytest.mark.parametrize("reading", ["expected", "hard", "map"])
def test_score_intervals_match_scoring_under_each_draw(post, reading, device):
    few, data = replace(post, samples=post.samples[:1, :41]), soft()
    scores = torch.stack([MLN(RULES.with_weights(w)).score(data, reading) for w in few.samples[0]])
    found = few.score({name: column.to(device) for name, column in data.items()}, reading)
    assert found.mean.device.type == device
    expected = scores.mean(0), scores.quantile(0.05, 0), scores.quantile(0.95, 0)
    torch.testing.assert_close([each.cpu() for each in found], list(expected), atol=1e-5, rtol=1e-5)


def test_explanations_have_intervals(post):
    row, scores = post.explain(soft())[0], post.score(soft())
    assert row.interval == pytest.approx((scores.low[0].item(), scores.high[0].item()), rel=0.01)
    terms = {term["rule"]: term for term in json.loads(row.to_json())["table"]}
    assert terms["real"]["low"] < terms["real"]["contribution"] < terms["real"]["high"]
    assert terms["d"]["low"] == terms["d"]["high"] and "90% interval" in str(row)


def test_a_predictive_check_finds_the_rule_that_changed(post):
    assert (post.check(TEST).p_values > 0.01).all()
    changed = post.check(TEST | {"d": torch.ones(1000, dtype=torch.bool)})
    assert (changed.p_values < 0.01).tolist() == [False, False, True, False, False]
    assert changed.records()[2]["predicted"] == pytest.approx(1000 / (1 + np.exp(0.5)), rel=0.01)


def test_replicated_counts_vary_as_sampled_worlds_do():
    rules = Rules.parse(PEOPLE)
    truth = MLN(rules.with_weights([1, 0.3]))
    data = truth.sample(50)
    known = replace(quick(rules, data), samples=truth.weights.expand(1, 100, 2))
    counts = truth.violations(truth.sample(50 * 2000), "hard").view(2000, 50, 2).sum(1)
    replicated = known.check(data).replicated
    np.testing.assert_allclose(replicated.mean(0), counts.mean(0), rtol=0.03)
    np.testing.assert_allclose(replicated.std(0), counts.std(0), rtol=0.08)


def test_comparison_prefers_the_rules_that_made_the_data(post):
    comparison = post.compare(quick(RULES[1:]), TEST)
    assert comparison.difference > 4 * comparison.standard_error > 0
    assert "The first predicts better" in str(comparison)
    assert "Neither" in str(post.compare(post, TEST))
    with pytest.raises(SettingError, match="same concepts"):
        post.compare(quick(Rules.parse("concept a\na")), TEST)


def test_predictive_densities_sum_to_one_over_the_worlds(post):
    worlds = dict(zip("abcd", np.indices([2] * 4).reshape(4, -1), strict=True))
    comparison = post.compare(quick(RULES[:2]), worlds)
    assert comparison.log_density.exp().sum(1).tolist() == pytest.approx([1, 1])
    assert [each["impossible_rows"] for each in comparison.records()] == [2, 0]


def test_predictive_densities_are_conditional_on_the_objects_present():
    rules, bits = Rules.parse(PEOPLE), np.tile(np.indices([2] * 6).reshape(6, -1).T, (2, 1))
    fitted = quick(rules, MLN(rules.with_weights([1, 0.3])).sample(50))
    fitted = replace(fitted, samples=fitted.samples[:1, :3])
    mask = np.repeat([[True, True, True], [True, False, True]], 64, 0)
    density = fitted.compare(fitted, {"s": bits[:, :3], "c": bits[:, 3:], "p_mask": mask})
    assert density.log_density[0].exp().view(2, 64).sum(1).tolist() == pytest.approx([1, 1])


def test_a_detector_takes_the_mean_weights(post):
    detector = post.detector(DATA, base=None)
    assert torch.equal(detector.mln.weights, post.mean)
    scores = detector.score({"a": [0, 1], "b": [1, 0], "c": [1, 1], "d": [1, 1]})
    assert scores[1] > scores[0]


def test_saving_and_loading(post, tmp_path):
    post.save(path := tmp_path / "post.mlnood")
    loaded = Posterior.load(path)
    assert torch.equal(loaded.samples, post.samples) and loaded.to_json() == post.to_json()
    state = storage.load(path, "posterior")
    storage.save(path, "posterior", state | {"samples": state["samples"][..., :2]})
    with pytest.raises(FileError, match="damaged"):
        Posterior.load(path)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_export_to_arviz(post):
    pytest.importorskip("arviz")
    exported = post.to_arviz()
    assert np.array_equal(exported.posterior["weights"].sel(rule="decoy"), post.samples[..., 1])
    assert exported.sample_stats["diverging"].shape == post.diverged.shape


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prior": "horsehoe"}, "horseshoe, normal, laplace.*did you mean"),
        ({"method": "mcmc"}, "nuts, svi, laplace"),
        ({"rules": TRUTH.rules}, "no weight is free"),
        ({"draws": 3}, "draws must be a whole number, at least 10"),
        ({"draws": 0}, "draws must be"),
        ({"draws": 10**9}, "at most"),
        ({"chains": 1.5}, "chains must be"),
        ({"scale": 0}, "scale must be"),
        ({"scale": float("nan")}, "scale must be"),
        ({"seed": -1}, "seed must be"),
        ({"target_accept": 1}, "between 0 and 1"),
        ({"threshold": -1}, "threshold must be"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(SettingError, match=message):
        posterior(**{"rules": RULES, "data": DATA} | settings)


def test_bad_data_and_levels(post):
    with pytest.raises(DataError, match="a_probs"):
        posterior(RULES, soft() | {"a_probs": torch.full((20,), torch.nan)})
    with pytest.raises(SettingError, match="between 0 and 1"):
        post.summary(90)
    with pytest.raises(SettingError, match="seed must be"):
        post.check(TEST, seed=-1)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "all.rules").write_text(str(RULES))
    (tmp_path / "few.rules").write_text(str(RULES[1:]))
    np.savez("data.npz", **DATA)
    np.savez("test.npz", **TEST)
    return "posterior", "all.rules", "data.npz", "--method", "laplace", "--draws", 100


def test_the_command(cli, files, tmp_path):
    outputs = "-o post.mlnood --prune kept.rules --detector model.mlnood --plots plots"
    run = cli(*files, *outputs.split(), "--test", "test.npz", "--compare", "few.rules", "--json")
    result = json.loads(run.out)
    assert run.status == 0 and result["comparison"]["difference"] > 0
    assert len(result["table"]) == len(result["check"]["table"]) == 5
    assert Rules.load("kept.rules") == RULES.select([0, 2, 3, 4])
    saved = Posterior.load("post.mlnood")
    assert torch.equal(mlnood.Detector.load("model.mlnood").mln.weights, saved.mean)
    assert sorted(path.stem for path in tmp_path.glob("plots/*.png")) == [
        "forest",
        "shrinkage",
        "trace",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--prune all.rules", "also an input"),
        ("-o test.npz --test test.npz", "also an input"),
        ("-o x --prune x", "same path"),
        ("-o nowhere/x", "no folder"),
        ("--compare few.rules", "--test"),
        ("--prior cauchy", "horseshoe, normal, laplace"),
    ],
)
def test_the_command_refuses_mistakes(cli, files, words, message):
    run = cli(*files, *words.split())
    assert run.status == 1 and message in run.err and not run.out
    assert Rules.load("all.rules") == RULES


def test_traffic_signs_mix_under_the_defaults(shared_data):
    post = posterior(Rules.shipped("gtsrb"), mlnood.load(shared_data / "gtsrb/val.npz"))
    assert post.r_hat.max() < 1.01 and post.diverged.double().mean() < 0.01
    assert post.supported.all()
