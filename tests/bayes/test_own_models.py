"""Users' own Pyro priors and models."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

from mlnood import MLN, Rules, posterior
from mlnood.bayes import Posterior, RuleModel, model_posterior
from mlnood.errors import SettingError

ONE = Rules.parse("concept a\na")
RULES = Rules.parse("concept a\nconcept b\na -> b\nb\na @ normal(0, 1)\na or b @ hard")
DATA = MLN(RULES.with_weights([1.5, -0.5, 0.5, np.inf])).sample(500)
SHORT = {"chains": 1, "draws": 200, "warmup": 50}


def coin(held, rows):
    return {"a": np.arange(rows) < held}


def test_the_likelihood_has_two_derivatives():
    model = RuleModel(RULES, DATA | {"site": np.arange(500) % 2}, group="site")
    coefficients = torch.linspace(-1, 1, 9, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(model.log_likelihood, coefficients)
    assert torch.autograd.gradgradcheck(model.log_likelihood, coefficients, atol=1e-4)


def test_an_own_prior_matches_numerical_integration():
    post = posterior(ONE, coin(20, 20), dist.StudentT(7, 0, 2), chains=1, draws=500, warmup=50)
    grid = np.linspace(-5, 60, 5000)
    mass = stats.t(7, 0, 2).pdf(grid) * np.exp(-20 * np.logaddexp(0, -grid))
    expected = np.interp([0.25, 0.5, 0.75], mass.cumsum() / mass.sum(), grid)
    np.testing.assert_allclose(np.quantile(post.samples, [0.25, 0.5, 0.75]), expected, rtol=0.12)
    assert post.prior == "own" and post.energy.isfinite().all()
    assert post.prior_scales.mean() == pytest.approx(2.1, rel=0.3)


@pytest.mark.parametrize("method", ["svi", "laplace"])
def test_a_pyro_function_gives_what_the_same_built_in_prior_does(method, tmp_path):
    def prior(rules):
        assert [rule.label for rule in rules] == ["a -> b", "b"]
        with pyro.plate("rules", len(rules)):
            return 5 * pyro.sample("standard", dist.Normal(0.0, 1.0))

    expected = posterior(RULES, DATA, "normal", chains=1)
    found = posterior(RULES, DATA, prior, method=method, steps=100, **SHORT)
    assert ((found.mean - expected.mean)[:3].abs() < 0.4 * expected.sd[:3]).all()
    torch.testing.assert_close(found.sd, expected.sd, rtol=0.3, atol=0)
    torch.testing.assert_close(5 * found.sites["standard"], found.samples[..., :2].float())
    assert not found.problems
    found.save(tmp_path / "own.posterior")
    assert torch.equal(
        Posterior.load(tmp_path / "own.posterior").sites["standard"], found.sites["standard"]
    )


def test_models_side_by_side_share_what_the_user_says():
    before = RuleModel(ONE, coin(200, 400), "normal", name="before")
    after = RuleModel(ONE, coin(300, 400), name="after")

    def model():
        weights = before()
        after(weights + pyro.sample("change", dist.Normal(0.0, 5.0)))

    found = model_posterior(model, method="laplace", **SHORT)
    change = found["after"].sites["change"]
    assert set(found) == {"before", "after"} and "before/normal_weights" in found["after"].sites
    assert change.mean() == pytest.approx(np.log(3), abs=0.06)
    assert change.std() == pytest.approx((1 / 100 + 1 / 75) ** 0.5, rel=0.25)
    torch.testing.assert_close(
        found["after"].contrast(found["before"]).samples[..., 0].float(), change
    )


def test_a_hierarchical_prior_is_whitened_although_its_mode_is_degenerate():
    rules = Rules.parse("".join(f"concept x{i}\nx{i}\n" for i in range(6)))
    data = MLN(rules.with_weights([-2, -1, 0, 1, 2, 3])).sample(3000)

    def prior(rules):
        spread = pyro.sample("spread", dist.HalfNormal(3.0))
        return pyro.sample("w", dist.Normal(0.0, spread).expand([len(rules)]).to_event(1))

    post = posterior(rules, data, prior, method="laplace", draws=50)
    expected = posterior(rules, data, "normal", method="laplace")
    torch.testing.assert_close(post.sd, expected.sd, rtol=0.25, atol=0)
    assert 1.5 < post.sites["spread"].median() < 2.8 and not post.problems


def test_mistakes_are_named():
    first, second = RuleModel(RULES, DATA), RuleModel(RULES, DATA)
    mistakes = {
        "a `name` of its own": lambda: (first(), second()),
        "at least one RuleModel": lambda: pyro.sample("x", dist.Normal(0.0, 1.0)),
        "tensor of 3 free weights": lambda: first(torch.zeros(2)),
        "samples nothing": lambda: first(torch.zeros(3)),
        "'coin' is discrete": lambda: (first(), pyro.sample("coin", dist.Bernoulli(0.5))),
    }
    for message, model in mistakes.items():
        with pytest.raises(SettingError, match=message):
            model_posterior(model)
    with pytest.raises(SettingError, match=r"2 weights.*gave None"):
        posterior(RULES, DATA, lambda rules: None)
    with pytest.raises(SettingError, match=r"pyro\.distributions"):
        posterior(RULES, DATA, torch.distributions.Normal(0, 1))


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (dist.Normal, "your own prior is a distribution"),
        (lambda: 1, "a function whose one argument"),
        (dist.Bernoulli(0.5), "is discrete"),
    ],
)
def test_a_prior_of_the_wrong_kind_is_named(prior, message):
    with pytest.raises(SettingError, match=message):
        posterior(Rules.parse("concept a\na"), {"a": [0, 1, 1]}, prior)
