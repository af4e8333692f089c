import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression

import mlnood
from mlnood.testtime import OnlineRTL, rtl


def stream(rows, width, seed=0):
    """Rectified features, among them a dead one, a copy, and one that wakes late."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(rows, width)).clip(0) * np.logspace(-1, 1, width)
    z[:, 0], z[:, 1], z[: rows // 2, 2] = 0, z[:, 3], 0
    return z, z @ rng.normal(size=width) + rng.normal(size=rows)


feed = OnlineRTL.update_in_batches


@pytest.mark.parametrize("size", [1, 3, 32, 400])
def test_each_batch_gets_the_offline_fit_of_all_rows_so_far(size, device):
    z, s = stream(400, 32)
    online = OnlineRTL()
    refined = feed(online, torch.tensor(z, device=device), s, size)
    assert refined.device.type == device
    for start in range(0, 400, size):
        end = start + size
        expected = rtl(z[:end], s[:end])[start:]
        torch.testing.assert_close(refined[start:end].cpu(), expected, atol=1e-5, rtol=0)
    np.testing.assert_allclose(
        online.coefficients.cpu(), LinearRegression().fit(z, s).coef_, 0, 1e-8
    )
    torch.testing.assert_close(online.predict(z), rtl(z, s))


def test_wide_features_are_updated_in_place_to_the_same_result():
    z, s = stream(800, 520)
    online = OnlineRTL()
    online.update(z[:780], s[:780])
    torch.testing.assert_close(feed(online, z[780:], s[780:], 4)[-4:], rtl(z, s)[-4:])


def test_small_batches_seldom_factorise(monkeypatch):
    calls = []
    for linalg in (torch.linalg, np.linalg):
        real = linalg.cholesky
        monkeypatch.setattr(linalg, "cholesky", lambda x, real=real: calls.append(1) or real(x))
    feed(OnlineRTL(), *stream(1000, 64), 1)
    assert 1 <= len(calls) <= 8


@pytest.mark.parametrize("size", [1, 4, 50])
def test_forgetting_is_weighted_least_squares_at_any_batch_size(size):
    z, s = stream(600, 32)
    s[300:] *= -1
    online = OnlineRTL(half_life=40)
    refined = feed(online, z, s, size)
    fit = LinearRegression().fit(z, s, sample_weight=0.5 ** (np.arange(600)[::-1] / 40))
    np.testing.assert_allclose(online.coefficients, fit.coef_, atol=1e-7)
    np.testing.assert_allclose(refined[-size:], fit.predict(z[-size:]), atol=1e-6)


def test_a_feature_that_has_faded_away_can_return():
    z, s = stream(2500, 8)
    z[5:-3, 4] = 0
    online = OnlineRTL(half_life=2)
    refined = feed(online, z, s, 1)
    assert refined.isfinite().all()
    assert refined[-1].item() == pytest.approx(online.predict(z[-1:]).item(), abs=1e-5)


def test_states_merge_save_and_resume(tmp_path):
    z, s = stream(300, 16)
    first, second = OnlineRTL(), OnlineRTL()
    feed(first, z[:100], s[:100], 1)
    feed(second, z[100:250], s[100:250], 50)
    before = first.coefficients
    (first + OnlineRTL()).update(z[:1], s[:1] + 9)
    first.merge(second).save(tmp_path / "state.mlnood")
    resumed = OnlineRTL.load(tmp_path / "state.mlnood")
    last = feed(resumed, z[250:], s[250:], 2)[-2:]
    assert resumed.rows == 300 and torch.equal(first.coefficients, before)
    torch.testing.assert_close(last, rtl(z, s)[-2:])
    with pytest.raises(mlnood.Error, match="half-lives"):
        first.merge(OnlineRTL(half_life=10))


def test_a_refused_batch_leaves_the_state_as_it_was():
    z, s = stream(50, 8)
    online = OnlineRTL(half_life=100)
    with pytest.raises(mlnood.Error, match="no rows yet"):
        online.predict(z)
    online.update(z, s)
    before = online.state()
    for batch in ((z[:, :5], s), (z, s[:9]), (z * np.nan, s), (z, s + np.inf), (z * 1e200, s)):
        with pytest.raises(mlnood.Error):
            online.update(*batch)
    torch.testing.assert_close(online.state(), before, atol=0, rtol=0)
