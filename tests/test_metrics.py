import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

import mlnood
from mlnood.metrics import auroc, bootstrap, evaluate

tied = st.lists(st.integers(-5, 5), min_size=1, max_size=40)


@pytest.mark.parametrize("scale", [1, 1e6, 1e-6])
def test_separated_scores_are_perfect_at_any_scale(scale):
    result = evaluate(np.array([98, 99]) * scale, np.array([100, 101]) * scale)
    assert (result.auroc, result.fpr95, result.aupr_in, result.aupr_out) == (1, 0, 1, 1)


def test_both_conventions_of_fpr95():
    result = evaluate([0] * 90, [0] * 2 + [1] * 8)
    assert (result.fpr95, result.false_alarms95) == (0.2, 1.0)


def test_constant_score():
    result = evaluate([3.0] * 90, [3.0] * 10)
    assert (result.auroc, result.aupr_in, result.aupr_out) == pytest.approx((0.5, 0.9, 0.1))


@given(tied, tied)
def test_equals_scikit_learn(inliers, outliers):
    result = evaluate(inliers, outliers)
    outlier, scores = np.r_[[0] * len(inliers), [1] * len(outliers)], np.r_[inliers, outliers]
    assert result.auroc == pytest.approx(roc_auc_score(outlier, scores))
    assert result.aupr_out == pytest.approx(average_precision_score(outlier, scores))
    assert result.aupr_in == pytest.approx(average_precision_score(1 - outlier, -scores))
    for rate, curve in [
        (result.false_alarms95, roc_curve(outlier, scores, drop_intermediate=False)),
        (result.fpr95, roc_curve(1 - outlier, -scores, drop_intermediate=False)),
    ]:
        assert rate == pytest.approx(curve[0][np.argmax(curve[1] >= 0.95)])


def test_auroc_is_batched_and_broadcasts(device):
    random = np.random.default_rng(0)
    inliers, outliers = random.integers(9, size=(3, 1, 50)), random.integers(12, size=(4, 20))
    found = auroc(torch.tensor(inliers, device=device), torch.tensor(outliers, device=device))
    assert found.device.type == device
    assert found.tolist() == [[evaluate(i[0], o).auroc for o in outliers] for i in inliers]


def test_infinite_scores_rank_like_any_other():
    assert evaluate([-np.inf, 0], [1, np.inf]).auroc == 1


def test_bootstrap_matches_plain_resampling():
    random = np.random.default_rng(0)
    inliers, sets = random.normal(size=200), [random.normal(m, size=80) for m in (1, 2)]
    plain = []
    for _ in range(400):
        resampled = random.choice(inliers, 200)
        results = [evaluate(resampled, random.choice(s, 80)) for s in sets]
        plain.append(np.mean([(r.auroc, r.fpr95) for r in results], axis=0))
    low, high = np.quantile(plain, [0.025, 0.975], axis=0)
    found = bootstrap(inliers, *sets)
    assert found["auroc"] == pytest.approx((low[0], high[0]), abs=0.01)
    assert found["fpr95"] == pytest.approx((low[1], high[1]), abs=0.035)


@pytest.mark.parametrize(
    ("outliers", "cause"),
    [([], "no outlier scores"), ([1, np.nan], "NaN, first in row 1"), (np.eye(2), "shape")],
)
def test_bad_scores_are_named(outliers, cause):
    with pytest.raises(mlnood.Error, match=cause):
        evaluate([0.0], outliers)
