import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mlnood
from mlnood.metrics import auroc
from mlnood.testtime import METHODS, apply, graph, refine


def batch(inliers, outliers, seed=0, width=16):
    """Five classes and one more cluster, whose scores are only 1.5 deviations higher."""
    centres = 3 * np.random.default_rng(0).normal(size=(6, width))
    rng = np.random.default_rng(seed)
    label = np.r_[rng.integers(5, size=inliers), np.full(outliers, 5)]
    noise = rng.normal(size=(len(label), width + 1))
    return centres[label] + noise[:, 1:], 1.5 * (label == 5) + noise[:, 0]


def area(scores, inliers):
    return 100 * auroc(scores[:inliers], scores[inliers:]).item()


def test_outliers_that_resemble_each_other_are_lifted(device):
    z, s = batch(1000, 200)
    refined = refine(torch.tensor(z, device=device), s)
    assert refined.device.type == device
    assert area(s, 1000) < 88 and area(refined, 1000) > 99


def test_a_reference_clears_a_class_that_merely_scores_high():
    def with_hard_class(z, s):
        return z, s + 1.5 * (np.linalg.norm(z - z[0], axis=1) < 9)

    z, s = with_hard_class(*batch(1600, 200))
    alone, helped = refine(z[600:], s[600:]), refine(z[600:], s[600:], (z[:600], s[:600]))
    assert area(alone, 1000) < 95 and area(helped, 1000) > 98


def test_scores_that_the_features_do_not_bear_out_keep_their_order():
    z, s = batch(1000, 0)
    s[:40] += 6
    assert torch.equal(refine(z, s).argsort(), torch.tensor(s).argsort())


def test_only_the_order_of_scores_and_the_shape_of_features_matter():
    z, s = batch(300, 60)
    torch.testing.assert_close(refine(z * 2.0**-60, np.exp(s)), refine(z, s))


@given(st.integers(16, 700), st.integers(1, 30), st.integers(0, 99))
def test_the_grouped_search_finds_the_true_neighbours(rows, k, seed):
    k = min(k, rows - 1)
    points = torch.randn(rows, 5, generator=torch.Generator().manual_seed(seed))
    points /= points.norm(dim=1, keepdim=True)
    cosines = (points @ points.T).fill_diagonal_(-2)
    similarity, nearest = graph._nearest(points, k)
    torch.testing.assert_close(similarity.sort(descending=True).values, cosines.topk(k).values)
    torch.testing.assert_close(similarity, cosines.gather(1, nearest))


def test_a_large_batch_is_searched_in_cells_and_still_gains(monkeypatch):
    sizes, search = [], graph._nearest
    monkeypatch.setattr(graph, "_nearest", lambda p, k: sizes.append(len(p)) or search(p, k))
    monkeypatch.setattr(graph, "ALL_PAIRS_ROWS", 1000)
    monkeypatch.setattr(graph, "CELL_ROWS", 400)
    assert area(refine(*batch(2000, 400)), 2000) > 98
    assert max(sizes) <= 400


@pytest.mark.parametrize("method", ["refine", "rtl", "rtl_plus"])
def test_calibration_rows_are_treated_as_rows_of_the_batch(method):
    z, s = batch(300, 60)
    order = np.random.default_rng(1).permutation(360)
    first, rest, reference = order[:200], order[200:], batch(100, 0, seed=2)
    refined = apply(method, z[first], s[first], reference, (z[rest], s[rest]))
    torch.testing.assert_close(torch.cat(refined), apply(method, z, s, reference).scores[order])


def test_p_values_from_calibration_rows_keep_their_level():
    z, s = batch(2000, 400)
    refined = apply("refine", z, s, batch(500, 0, seed=1), batch(2000, 0, seed=2))
    p = (1 + (refined.calibration >= refined.scores[:, None]).sum(1)) / 2001
    assert (p[:2000] <= 0.1).double().mean().item() == pytest.approx(0.1, abs=0.025)
    assert (p[2000:] <= 0.1).all()
    assert apply("online", z, s, calibration=batch(50, 0)).calibration is None


@pytest.mark.parametrize("method", METHODS)
def test_degenerate_batches_give_finite_scores(method):
    z, s = batch(40, 0, width=4)
    wide = batch(20, 0, width=50)
    blank = np.where(np.arange(40)[:, None] < 9, 0, z)
    cases = [(z[:n], s[:n]) for n in (0, 1, 2, 5)]
    for features, scores in [*cases, wide, (blank, s), (0 * z, s), (z, s > 1), (z > 0, s)]:
        refined = apply(method, features, scores).scores
        assert refined.shape == (len(scores),) and refined.isfinite().all()
    constant = apply(method, z, np.full(40, 0.1)).scores
    torch.testing.assert_close(constant, constant[0].expand(40))


@pytest.mark.parametrize("method", METHODS)
def test_bad_input_is_named_and_good_input_is_left_alone(method):
    z, s = batch(60, 0, width=4)
    holed = z.copy()
    holed[7, 2] = np.nan
    for features, scores, cause in [
        (holed, s, "features hold nan in row 7"),
        (z, s[:9], "60 rows of features"),
        (z.reshape(60, 2, 2), s, "pool"),
    ]:
        with pytest.raises(mlnood.Error, match=cause):
            apply(method, features, scores)
    with pytest.raises(mlnood.Error, match="speed"):
        apply(method, z, s, speed=2)
    given = torch.tensor(z, requires_grad=True), torch.tensor(s), torch.get_rng_state()
    apply(method, *given[:2])
    expected = torch.tensor(z), torch.tensor(s), torch.get_rng_state()
    torch.testing.assert_close(given, expected, atol=0, rtol=0)


def test_a_bad_reference_is_named():
    z, s = batch(60, 0)
    for reference, cause in [(z, "pair"), ((z[:, :3], s), "3 wide"), ((z, s[:5]), "reference")]:
        with pytest.raises(mlnood.Error, match=cause):
            refine(z, s, reference)


@pytest.mark.parametrize(
    ("folder", "name", "outliers", "gain"),
    [("cifar10", "scenes", 600, 7), ("cifar10", "textures", 30, 0), ("gtsrb", "scenes", 30, -0.3)],
)
def test_real_networks(shared_data, folder, name, outliers, gain):
    known, novel = (np.load(shared_data / folder / f"{x}.npz") for x in ("test", f"ood-{name}"))
    z, logits = (np.r_[known[k][:3000], novel[k][:outliers]] for k in ("features", "class_logits"))
    energy = -torch.tensor(logits).double().logsumexp(1)
    assert area(refine(z, energy), 3000) >= area(energy, 3000) + gain


def test_the_highest_scorers_keep_their_places_even_where_smoothing_pays():
    z, s = batch(1000, 200)
    s[:5] = 10 + np.arange(5)  # outliers that only the score can see
    refined = refine(z, s)
    assert (refined[:5] >= refined.topk(10).values[-1]).all()  # beside the five who held them
    assert area(refined[5:], 995) > 99
