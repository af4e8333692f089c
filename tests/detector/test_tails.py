import numpy as np
import pytest
import torch
from scipy import stats

from mlnood.detector.scorer import Ranks
from mlnood.detector.tails import GEV, Empirical

random = np.random.default_rng(0)
SAMPLES = {
    "normal": random.normal(size=2000),
    "heavy": random.standard_cauchy(2000) ** 3,
    "bounded": random.uniform(size=2000),
    "tied": random.poisson(2, 2000).astype(float),
    "rarely not zero": 4.5 * (random.uniform(size=2000) < 0.01),
    "constant": np.full(50, 3.0),
    "two": np.array([1.0, 2.0]),
    "one": np.array([1.0]),
}


@pytest.mark.parametrize("kind", [Empirical, GEV])
@pytest.mark.parametrize("name", SAMPLES)
def test_tails_rise_stay_finite_and_ignore_scale(kind, name):
    scores = SAMPLES[name]
    probes = torch.tensor(np.unique(np.r_[scores, -1e12, -50, 50, 1e3, 1e12]))
    found = kind.fit(scores)(probes)
    assert found.min() >= 0
    assert (found.diff() > 0).all() if kind is Empirical else (found.diff() >= 0).all()
    assert found[-1] > found[-2]
    assert kind.fit(scores)(torch.tensor([1e200], dtype=torch.float64)) < 1e6
    for scale in (1e-9, 1e6):
        assert torch.allclose(kind.fit(scale * scores)(scale * probes), found, rtol=1e-3, atol=1e-3)


def test_an_exponential_score_is_its_own_surprisal():
    tail = Empirical.fit(np.random.default_rng(1).exponential(size=100_000))
    probes = torch.linspace(0.1, 20, 50, dtype=torch.float64)
    assert torch.allclose(tail(probes), probes, rtol=0.04)


def test_a_score_never_seen_is_as_surprising_as_the_rows_allow():
    tail = Empirical.fit(np.zeros(1000))
    assert tail(torch.tensor([0.0, 0.01]).double()).tolist() == pytest.approx([0, 6.9], abs=0.03)


@pytest.mark.parametrize("shape", [-0.4, 0.0, 0.3, 1.5])
def test_gev_recovers_a_planted_law(shape):
    law = stats.genextreme(-shape, 5e-7, 1e-8)
    fitted = GEV.fit(law.rvs(20_000, random_state=0))
    assert fitted.shape == pytest.approx(shape, abs=0.03)
    shares = np.array([0.9, 0.5, 0.1, 0.01])
    assert fitted(torch.tensor(law.isf(shares))).numpy() == pytest.approx(-np.log(shares), rel=0.06)


@pytest.mark.parametrize("rows", [1, 50, 100_000])
def test_ranks_give_the_conformal_p_value(rows):
    scores = np.random.default_rng(2).normal(size=rows).round(3)
    probes = np.linspace(-5, 5, 201).round(3)
    exact = np.array([(1 + (scores >= probe).sum()) / (1 + rows) for probe in probes])
    found = Ranks.of(torch.tensor(scores))(torch.tensor(probes)).numpy()
    assert (found >= exact - 1e-15).all()
    assert found == pytest.approx(exact, rel=2e-3 if rows > 50 else 1e-12)
