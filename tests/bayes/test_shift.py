import itertools

import numpy as np
import pyro
import pytest
import torch
from pyro import poutine
from scipy import optimize, stats

import mlnood
from mlnood.bayes.isolation import isolated
from mlnood.bayes.shift import PRIORS, shift_model, shift_posterior
from mlnood.metrics import auroc
from mlnood.testtime import rtl_plus, rtl_plus_fit


def planted(rows=600, width=8, share=0.1, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(rows, width))
    truth, shifted = z @ rng.normal(size=width) + 3, rng.random(rows) < share
    shift = shifted * rng.choice([-1, 1], rows) * rng.uniform(0.6, 2, rows)
    return z, truth + shift + 0.1 * rng.normal(size=rows), truth, shifted


@pytest.mark.parametrize("prior", PRIORS)
def test_planted_shifts_are_found(prior, device):
    z, s, truth, shifted = planted()
    found = shift_posterior(torch.tensor(z, dtype=torch.float32, device=device), s, prior)
    assert found.converged and found.scores.device.type == device
    for evidence in (found.shift.abs().cpu(), found.shift_probability.cpu()):
        assert evidence.dtype == torch.float64
        assert auroc(evidence[~shifted], evidence[shifted]) > 0.99
    assert ((found.shift_probability.cpu().numpy() > 0.5) == shifted).mean() > 0.99
    assert np.abs(found.scores.cpu().numpy() - truth).mean() < 0.03


def test_spike_and_slab_recovers_the_noise_and_finds_nothing_in_clean_rows():
    found = shift_posterior(*planted(share=0)[:2], "spike_slab")
    assert found.noise == pytest.approx(0.1, rel=0.1)
    assert found.shift_probability.mean() < 0.02
    assert "spike_slab" in str(found)


def test_intervals_cover_the_planted_line():
    covered = []
    for seed in range(5):
        z, s, truth, _ = planted(400, 20, seed=seed)
        low, high = shift_posterior(z, s, "spike_slab").interval(0.9)
        covered.append((low.numpy() < truth) & (truth < high.numpy()))
    assert np.mean(covered) == pytest.approx(0.9, abs=0.06)


def test_the_laplace_mode_is_the_shift_of_rtl_plus():
    z, s, *_ = planted(200)
    found = shift_posterior(z, s, noise=0.5, scale=0.8, unit_length=True)
    expected = rtl_plus_fit(z, s, lam=0.5**2 / 0.8).shift
    assert 0 < expected.count_nonzero() < 200
    torch.testing.assert_close(found.mode, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("prior", PRIORS)
def test_summing_out_the_shift_leaves_the_law_of_the_scores(prior):
    values = {"coefficients": [0.0, 1.0], "noise": 0.3, "ratio": 4.0, "share": 0.2}
    model = poutine.condition(shift_model, {k: torch.tensor(v).double() for k, v in values.items()})
    features, draws = torch.zeros(20_000, 1).double(), []
    with isolated(0):
        for marginalise in (True, False):
            trace = poutine.trace(model).get_trace(features, prior=prior, marginalise=marginalise)
            draws.append(trace.nodes["scores"]["value"])
    assert "shift" in trace.nodes
    assert stats.ks_2samp(*draws).pvalue > 0.01


def test_it_is_seeded_scale_free_and_leaves_global_state_alone():
    z, s, *_ = planted(100, 3)
    state, names = torch.get_rng_state(), set(pyro.get_param_store())
    first = shift_posterior(z, s, seed=1)
    with torch.inference_mode():
        again = shift_posterior(torch.tensor(z), torch.tensor(s), seed=1)
    assert torch.equal(first.scores, again.scores)
    assert torch.equal(state, torch.get_rng_state()) and names == set(pyro.get_param_store())
    tiny = shift_posterior(z, 1e-9 * s, seed=1)
    torch.testing.assert_close(1e9 * tiny.shift, first.shift, atol=1e-3, rtol=0)


def test_degenerate_batches_give_finite_results():
    z, s, *_ = planted(30, 4)
    cases = [(z[:n], s[:n]) for n in (0, 1, 2)]
    for features, scores in [*cases, (0 * z, s), (z, 0 * s), (z, s > 5), (z, z[:, 0])]:
        found = shift_posterior(features, scores)
        for values in (found.scores, found.shift, found.shift_probability, *found.interval()):
            assert values.shape == (len(scores),) and values.isfinite().all()


@pytest.mark.parametrize("prior", ["horseshoe", "spike_slab"])
def test_a_fit_whose_line_search_fails_has_not_converged(prior):
    z, s, *_ = planted(30, 4)
    found = shift_posterior(z, s, prior, noise=1e-200, scale=1e-200)  # their squares underflow
    assert found.converged is False and "did not converge" in str(found)


@pytest.mark.parametrize("cut_short", [0, 1, 2], ids=["shifts", "probabilities", "mode"])
def test_a_fit_has_not_converged_if_any_of_its_searches_runs_out_of_steps(cut_short, monkeypatch):
    searches = itertools.count()

    def minimize(*arguments, options, **settings):
        if next(searches) == cut_short:
            options = options | {"maxiter": 1}
        return optimize.minimize(*arguments, options=options, **settings)

    z, s, *_ = planted(100, 3)
    assert shift_posterior(z, s).converged
    monkeypatch.setattr("mlnood.bayes.shift.fit.minimize", minimize)
    assert not shift_posterior(z, s).converged


def test_mistakes_are_named():
    z, s, *_ = planted(30, 4)
    for options, cause in [({"prior": "flat"}, "horseshoe"), ({"noise": 0}, "noise")]:
        with pytest.raises(mlnood.Error, match=cause):
            shift_posterior(z, s, **options)
    with pytest.raises(mlnood.Error, match="nan in row 0"):
        shift_posterior(z, s * np.nan)


def test_it_matches_rtl_plus_on_a_real_network(shared_data):
    known, novel = (np.load(shared_data / "cifar10" / f"{x}.npz") for x in ("test", "ood-scenes"))
    z, logits = (np.r_[known[k][:3000], novel[k][:600]] for k in ("features", "class_logits"))
    energy = -torch.tensor(logits).double().logsumexp(1)
    ours, peer = (
        auroc(*x.split(3000)) for x in (shift_posterior(z, energy).scores, rtl_plus(z, energy))
    )
    assert ours > peer - 0.003
