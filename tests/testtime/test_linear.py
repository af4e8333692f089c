import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.linear_model import Lasso, LinearRegression
from sklearn.preprocessing import normalize

import mlnood
from mlnood.testtime import Gram, linear, rtl, rtl_plus, rtl_plus_fit
from mlnood.testtime.linear import rtl_over, rtl_plus_over
from mlnood.testtime.shortcuts import fit_mixed_precision


def problem(rows, width, seed=0, rank=None):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(rows, rank or width))
    z = (z @ rng.normal(size=(rank, width)) if rank else z) + 2
    return z, z @ rng.normal(size=width) + rng.standard_t(3, size=rows) + 5


def least_squares(z, s):
    return LinearRegression().fit(z, s).predict(z)


@given(st.integers(1, 60), st.integers(1, 30), st.none() | st.integers(1, 8), st.integers(0, 99))
def test_rtl_is_least_squares_at_any_shape_and_rank(rows, width, rank, seed):
    z, s = problem(rows, width, seed, rank)
    np.testing.assert_allclose(rtl(z, s), least_squares(z, s), atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(5000, 40), (30, 40), (10, 40)])
def test_low_precision_input_loses_nothing_more(dtype, shape, device):
    z, s = (torch.tensor(x).to(dtype) for x in problem(*shape))
    z[:, 1], z[:, 2], z[:, 3] = z[:, 0], 0, 0.1
    refined = rtl(z.to(device), s.to(device))
    assert refined.device.type == device
    expected = least_squares(z.double().numpy(), s.double().numpy())
    np.testing.assert_allclose(refined.cpu(), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["plain", "correlated", "deficient", "tiny"])
def test_mixed_precision_matches_double_or_gives_way(kind, monkeypatch):
    z, s = problem(400, 40, rank=10 if kind in ("correlated", "deficient") else None)
    z += 0.2 * problem(400, 40, seed=1)[0] * (kind == "correlated")
    z[:, 0] *= 1e-30 if kind == "tiny" else 0
    expected = rtl(z, s)
    monkeypatch.setattr(linear, "WIDE_FEATURES", 8)
    torch.testing.assert_close(rtl(z, s), expected, atol=1e-7, rtol=0)
    gave_way = fit_mixed_precision(torch.tensor(z), torch.tensor(s)) is None
    assert gave_way == (kind in ("deficient", "tiny"))


def test_rounding_to_single_precision_adds_no_rank():
    z, s = problem(500, 20, rank=5)
    np.testing.assert_allclose(rtl(z.astype("float32"), s), least_squares(z, s), atol=1e-4)


def test_rtl_ignores_the_units_and_origin_of_each_feature():
    z, s = problem(300, 6)
    moved = (z + 1e5) * np.logspace(-9, 9, 6)
    np.testing.assert_allclose(rtl(moved, s), rtl(z, s), atol=1e-6)


def test_grams_add_up_and_weights_count_rows():
    z, s = map(torch.tensor, problem(90, 4))
    whole = Gram.of(torch.cat([z, z[:30]]), torch.cat([s, s[:30]]))
    weighted = Gram.of(z, s, 1 + (torch.arange(90) < 30).double())
    for gram in (Gram.of(z[:0], s[:0]) + Gram.of(z, s) + Gram.of(z[:30], s[:30]), weighted):
        assert gram.weight == 120
        torch.testing.assert_close((gram.mean, gram.scatter), (whole.mean, whole.scatter))


@pytest.mark.parametrize(("lam", "dims"), [(None, None), (0.05, None), (2.0, None), (None, 3)])
def test_the_shift_is_the_optimum_of_the_papers_lasso(lam, dims):
    z, s = problem(80, 6)
    fit = rtl_plus_fit(z, s, lam=lam, dims=dims)
    unit = PCA(dims).fit_transform(normalize(z)) if dims else normalize(z)
    design = np.c_[unit, np.ones(80)]
    maker = np.eye(80) - design @ np.linalg.pinv(design)
    lasso = Lasso(fit.lam / 80, fit_intercept=False, tol=1e-13, max_iter=10**6)
    shift = lasso.fit(maker, maker @ s).coef_
    assert fit.converged and 0 < np.count_nonzero(shift) < 80
    np.testing.assert_allclose(fit.shift, shift, atol=1e-5)


def test_the_refit_uses_the_least_shifted_rows_and_their_own_features(device):
    z, s = problem(200, 5)
    s[:20] += 60
    fit = rtl_plus_fit(torch.tensor(z, device=device), s, keep=0.7)
    kept, shift = fit.kept.cpu().numpy(), fit.shift.abs().cpu().numpy()
    assert kept.sum() == 140 and not kept[:20].any()
    assert shift[kept].max() <= shift[~kept].min()
    expected = LinearRegression().fit(z[kept], s[kept]).predict(z)
    np.testing.assert_allclose(fit.scores.cpu(), expected, atol=1e-8)


def test_rows_with_no_shift_are_ordered_by_their_residual():
    z, s = problem(100, 4)
    fit = rtl_plus_fit(z, s, keep=0.5, lam=1e6)
    left = np.abs(s - least_squares(normalize(z), s))
    assert not fit.shift.any()
    np.testing.assert_array_equal(fit.kept, left < np.median(left))


def test_keeping_every_row_is_rtl():
    z, s = problem(100, 4)
    torch.testing.assert_close(rtl_plus(z, s, keep=1), rtl(z, s))


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_rtl_plus_follows_the_units_of_the_scores(scale):
    z, s = problem(300, 5)
    torch.testing.assert_close(rtl_plus(z, scale * (s + 100)) / scale - 100, rtl_plus(z, s))


def test_chunks_give_the_answer_of_one_batch():
    z, s = map(torch.tensor, problem(500, 7))

    def source(job):
        return map(pickle.loads(pickle.dumps(job)), z.split(61), s.split(61))

    torch.testing.assert_close(rtl_over(source)(z), rtl(z, s))
    torch.testing.assert_close(rtl_plus_over(source).scores, rtl_plus(z, s))


@pytest.mark.parametrize("setting", [{"keep": 80}, {"keep": 0}, {"lam": -1}, {"dims": 2.5}])
def test_settings_out_of_range_are_named(setting):
    with pytest.raises(mlnood.Error, match=next(iter(setting))):
        rtl_plus(*problem(20, 3), **setting)
