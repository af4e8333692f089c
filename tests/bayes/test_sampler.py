"""The model, its fast potential and the sampler, against Pyro, SciPy and numerical integration."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.contrib.autoname import scope
from pyro.infer import MCMC, NUTS
from scipy import stats

from mlnood import MLN, Rules, posterior
from mlnood.bayes import RuleModel
from mlnood.bayes.diagnostics import Diagnostics
from mlnood.bayes.geometry import Geometry
from mlnood.bayes.isolation import isolated
from mlnood.bayes.nuts import Nuts
from mlnood.bayes.potential import Potential, State
from mlnood.bayes.priors import WeightPrior
from mlnood.bayes.scales import ConditionalPrior, Scales

ONE = Rules.parse("concept a\na")
TWO = Rules.parse("concept a\nconcept b\na -> b\nb")
MIXED = Rules.parse("""
    concept a
    concept b
    concept c
    concept d
    concept e
    a -> b
    c
    d @ normal(1, 2)
    e @ laplace(-1, 3)
    a or c @ 0.5
    b or c @ hard
    a
""")


def mixed_data(rows=300):
    a, b, c = np.random.default_rng(0).random((3, rows)) < 0.6
    return {"a": a, "b": a | b, "c": c, "d": np.zeros(rows, bool), "e": np.ones(rows, bool)}


def two_data(times):
    """Rows with (a, b) = 00, 01, 10 and 11, so many of each."""
    return {"a": np.repeat([0, 0, 1, 1], times), "b": np.repeat([0, 1, 0, 1], times)}


def log_density(model, coefficients, scales):
    """By Pyro."""
    prior = ConditionalPrior.read(model.prior)
    sites = {name: coefficients[places] for name, places in prior.sites.items()}
    for horseshoe, own in zip(prior.horseshoes, scales, strict=True):
        sites |= dict(zip(horseshoe.sites, own, strict=True))
    given = pyro.condition(model, {name: torch.tensor(value) for name, value in sites.items()})
    return pyro.poutine.trace(given).get_trace().log_prob_sum().item()


def prior_draw(prior, rng):
    """The scales, by NumPy."""
    return [
        Scales(
            abs(rng.standard_cauchy(len(each.places))),
            np.array(abs(rng.standard_cauchy()) * each.global_width),
        )
        for each in prior.horseshoes
    ]


def test_the_model_has_the_density_that_is_documented():
    model = RuleModel(TWO, two_data([5, 9, 1, 7]), scale=3)
    weights, scales = np.array([0.7, -0.2]), Scales(np.array([2.0, 0.3]), np.array(0.4))
    tilde = 9 * scales.local**2 / (9 + scales.shared**2 * scales.local**2)
    potential = np.array([[1, 0], [1, 1], [0, 0], [1, 1]]) @ weights
    expected = (
        stats.halfcauchy.logpdf([*scales.local, scales.shared]).sum()
        + stats.norm.logpdf(weights, 0, scales.shared * np.sqrt(tilde)).sum()
        + (potential - np.logaddexp.reduce(potential)) @ [5, 9, 1, 7]
    )
    assert log_density(model, weights, [scales]) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("groups", [0, 3])
@pytest.mark.parametrize("likelihood", ["exact", "pseudo"])
def test_the_potential_is_the_models_density_in_other_coordinates(likelihood, groups):
    data, rng = mixed_data() | {"site": np.arange(300) % 3}, np.random.default_rng(1)
    model = RuleModel(MIXED, data, likelihood=likelihood, group="site" if groups else None)
    geometry = Geometry(model.observed, ConditionalPrior.read(model.prior))
    scales = [Scales(np.array([9, 0.5, 0.01]), np.array(0.7)), *prior_draw(geometry.prior, rng)[1:]]
    assert set(geometry.cliffs.side) == {1, -1}  # both kinds of cliff are bent
    potential, size = Potential(geometry, geometry.prior.variance(scales)), 5 * (1 + groups)

    def slopes(function, z):
        return np.array([function(z + h) - function(z - h) for h in 1e-5 * np.eye(size)]) / 2e-5

    gaps = []
    for z in rng.normal(size=(4, size)):
        state = potential(z)
        np.testing.assert_allclose(potential.at(state.fit).position, z, atol=1e-8)
        np.testing.assert_allclose(
            state.gradient, slopes(lambda x: potential(x).value, z), 1e-5, 1e-5
        )
        jacobian = np.linalg.slogdet(slopes(lambda x: potential(x).fit.coefficients, z))[1]
        gaps.append(state.value + jacobian + log_density(model, state.fit.coefficients, scales))
    assert np.ptp(gaps) < 1e-6


def test_the_density_of_the_scales_is_the_models():
    model = RuleModel(MIXED, mixed_data() | {"site": np.arange(300) % 2}, group="site")
    prior, rng, gaps = ConditionalPrior.read(model.prior), np.random.default_rng(0), []
    for _ in range(5):
        scales = prior_draw(prior, rng)
        coefficients = rng.normal(0, np.sqrt(prior.variance(scales)))
        ours = prior.log_density(scales, coefficients) + model.observed.evaluate(coefficients).value
        jacobian = sum(np.log(own.local).sum() + np.log(own.shared) for own in scales)
        gaps.append(ours - jacobian - log_density(model, coefficients, scales))
    assert np.ptp(gaps) < 1e-6


@pytest.mark.parametrize("method", ["nuts", "svi", "laplace"])
def test_every_method_takes_its_prior_from_the_pyro_program(monkeypatch, method):
    def elsewhere(self, kind, places):
        law = dist.Normal(torch.tensor([3.0]).double(), 0.01).to_event(1)
        return pyro.sample("moved", law, infer={"places": places})

    monkeypatch.setattr(WeightPrior, "_sample", elsewhere)
    post = posterior(ONE, {"a": [0, 1]}, "normal", method=method, chains=1, draws=100, steps=50)
    assert post.mean.item() == pytest.approx(3, abs=0.01) and post.sd < 0.02


def test_steps_on_the_scales_keep_their_prior():
    """Successive steps, since a small bias in one only shows when it has built up."""
    prior = ConditionalPrior.read(WeightPrior(list(TWO), "horseshoe", 2, groups=2))
    rng, after = np.random.default_rng(0), []
    for _ in range(300):
        scales = prior_draw(prior, rng)
        for _ in range(12):
            coefficients = rng.normal(0, np.sqrt(prior.variance(scales)))
            scales, coefficients = prior.shift(scales, coefficients, 2, rng)
            scales = prior.redraw(scales, coefficients, rng)
        (local, shared), (departure_local, departure_shared) = scales
        z = coefficients / np.sqrt(prior.variance(scales))
        after.append([local[0], shared, departure_local[0], departure_shared / 0.1, z[0], z[-1]])
    for column, law in zip(np.transpose(after), ["halfcauchy"] * 4 + ["norm"] * 2, strict=True):
        assert stats.kstest(column, law).pvalue > 0.005


def prior_density(prior, grids, scale):
    """On the product of grids. The horseshoe's scales are summed out, over their logarithms."""
    if prior != "horseshoe":
        law = stats.norm if prior == "normal" else stats.laplace
        return np.prod(np.meshgrid(*(law.pdf(g, 0, scale) for g in grids), indexing="ij"), 0)
    logs = np.linspace(-14, 14, 57)
    mass = 1 / np.cosh(logs)
    sd = (np.exp(-2 * (logs[:, None] + logs)) + scale**-2) ** -0.5
    # Mass in each cell, since the density has a pole.
    edges = [np.append(g, 2 * g[-1] - g[-2]) - (g[1] - g[0]) / 2 for g in grids]
    cells = [np.diff(stats.norm.cdf(e[:, None, None] / sd) @ mass, axis=0) for e in edges]
    return cells[0] @ mass if len(grids) == 1 else (cells[0] * mass) @ cells[1].T


def integrated(prior, truth, times, scale):
    """Means and deviations, given each world's true rules and how often it was seen."""
    grids = [np.linspace(-10, 30, 801)] * truth.shape[1]
    weights = np.stack(np.meshgrid(*grids, indexing="ij"), -1)
    potential = weights @ truth.T
    fit = (potential - np.logaddexp.reduce(potential, -1, keepdims=True)) @ times
    mass = (np.exp(fit - fit.max()) * prior_density(prior, grids, scale)).ravel()
    weights = weights.reshape(len(mass), -1)
    mean = np.average(weights, 0, mass)
    return mean, np.sqrt(np.average((weights - mean) ** 2, 0, mass))


def assert_close(post, mean, sd, within=0.1):
    assert (abs(post.mean.numpy() - mean) < within * sd).all()
    np.testing.assert_allclose(post.sd, sd, rtol=within)


@pytest.mark.parametrize("prior", ["horseshoe", "normal", "laplace"])
@pytest.mark.parametrize("times", [(15, 25), (0, 60)], ids=["doubtful", "never broken"])
def test_one_rule_matches_numerical_integration(prior, times):
    post = posterior(ONE, {"a": np.repeat([0, 1], times)}, prior, scale=2, chains=1, draws=2000)
    assert_close(post, *integrated(prior, np.array([[0], [1]]), times, 2))


@pytest.mark.parametrize("prior", ["horseshoe", "normal", "laplace"])
def test_two_rules_match_numerical_integration(prior):
    times = [12, 17, 0, 19]
    post = posterior(TWO, two_data(times), prior, scale=2, chains=1, draws=2000)
    assert_close(post, *integrated(prior, np.array([[1, 0], [1, 1], [0, 0], [1, 1]]), times, 2))


@pytest.mark.parametrize("method", ["svi", "laplace"])
@pytest.mark.parametrize("prior", ["horseshoe", "normal", "laplace"])
def test_approximations_hold_where_the_data_is_ample(method, prior):
    times = [60, 160, 30, 150]
    post = posterior(TWO, two_data(times), prior, method=method, steps=150)
    truth = np.array([[1, 0], [1, 1], [0, 0], [1, 1]])
    assert_close(post, *integrated(prior, truth, times, 5), within=0.3)
    assert not post.problems and post.r_hat.isnan().all()


def test_svi_improves_on_a_skewed_posterior_and_a_poor_fit_is_reported():
    data = {"a": np.ones(60, bool)}
    mean, _ = integrated("normal", np.array([[0], [1]]), (0, 60), 5)
    quick, fitted = (
        posterior(ONE, data, "normal", method=m, steps=200) for m in ("laplace", "svi")
    )
    assert abs(fitted.mean - mean[0]) < abs(quick.mean - mean[0]) / 2
    assert "CANNOT be trusted: the posterior is far from normal" in str(quick)


def test_the_sampler_agrees_with_pyros_on_the_exported_model():
    data = two_data([12, 17, 2, 19])
    ours = posterior(TWO, data, "normal", chains=1, draws=2000)
    with isolated(0):
        run = MCMC(NUTS(RuleModel(TWO, data, "normal")), 300, 50, disable_progbar=True)
        run.run()
    theirs = run.get_samples()["normal_weights"].numpy()
    assert_close(ours, theirs.mean(0), theirs.std(0), within=0.3)


@pytest.mark.parametrize("is_normal", [[True, True], [False, True]])
def test_nuts_on_a_skewed_and_stretched_density(is_normal):
    def potential(x):  # the logarithm of a Gamma(2) variable, and a Normal(0, 3)
        gradient = np.array([np.exp(x[0]) - 2, x[1] / 9])
        return State(x, np.exp(x[0]) - 2 * x[0] + x[1] ** 2 / 18, gradient, None)

    nuts = Nuts(np.random.default_rng(0), 0.6, 0.8, np.array(is_normal))
    states = [potential(np.zeros(2))]
    for _ in range(4000):
        states.append(nuts.step(potential, states[-1]))
    first, second = np.transpose([state.position for state in states[::5]])
    assert stats.kstest(np.exp(first), stats.gamma(2).cdf).pvalue > 0.005
    assert stats.kstest(second / 3, "norm").pvalue > 0.005
    nuts = Nuts(np.random.default_rng(0), 20, 0.8, np.array([False, False]))
    assert nuts.step(potential, states[-1]) is states[-1] and nuts.diverged


def test_the_model_composes_with_a_users_own():
    weights_of = RuleModel(ONE, {"a": np.repeat([0, 1], 20)}, "normal")

    def model():
        (weight,) = scope(weights_of, "rules")()
        pyro.sample("expert", dist.Normal(weight, 0.01), obs=torch.tensor(2.0))

    with isolated(0):
        guide = pyro.infer.autoguide.AutoDelta(model)
        svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.2}), pyro.infer.Trace_ELBO())
        for _ in range(100):
            svi.step()
        assert guide()["rules/normal_weights"].item() == pytest.approx(2, abs=0.1)


def test_intervals_cover_planted_weights():
    rng, covered = np.random.default_rng(0), []
    rules = Rules.parse("".join(f"concept x{i}\nx{i} -> x{(i + 1) % 8}\n" for i in range(8)))
    for seed in range(20):
        planted = torch.tensor(rng.normal(0, 2, 8))
        data = MLN(rules.with_weights(planted)).sample(100, seed)
        post = posterior(rules, data, "normal", seed, scale=2, chains=1, draws=200, warmup=30)
        low, high = post.interval(0.9)
        covered += ((low < planted) & (planted < high)).tolist()
    assert 0.83 < np.mean(covered) < 0.96


def test_diagnostics_agree_with_arviz():
    arviz = pytest.importorskip("arviz")
    noise = np.random.default_rng(0).normal(size=(4, 500, 3))
    for step in range(1, 500):
        noise[:, step] += noise[:, step - 1] * [0, 0.7, 0.5]
    noise[0, :, 2] *= 2  # a chain with the right centre and the wrong spread
    found = Diagnostics.of(noise)
    for at in range(3):
        assert found.r_hat[at] == pytest.approx(arviz.rhat(noise[..., at]), abs=1e-6)
        assert found.ess[at] == pytest.approx(arviz.ess(noise[..., at]), rel=0.15)
    assert not found.mixed


def test_stuck_or_divergent_chains_are_reported():
    problems = Diagnostics.of(np.zeros((2, 50, 1))).problems(["r"], np.ones((2, 50), bool))
    assert "disagree" in problems[0] and "effective" in problems[1] and "100.0%" in problems[2]
