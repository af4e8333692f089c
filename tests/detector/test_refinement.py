import numpy as np
import pytest
import torch
from signs import RULES, signs

from mlnood import Detector, Rules
from mlnood.metrics import auroc


def joined(*sets):
    return {key: np.concatenate([each[key] for each in sets]) for key in sets[0]}


def with_scores(rows, seed, lifts, centre=0.0):
    """Features about `centre`, and a column of scores for each lift."""
    random = np.random.default_rng(seed)
    columns = {f"part{at}_score": lift + random.normal(size=rows) for at, lift in enumerate(lifts)}
    return columns | {"features": centre + random.normal(size=(rows, 8))}


@pytest.fixture(scope="module")
def detector():
    return Detector(Rules.parse(RULES)).fit(signs(1000, 0), train=signs(1000, 1))


@pytest.mark.parametrize("method", ["refine", "rtl"])
def test_refined_p_values_are_recalibrated(detector, method):
    inliers, noise = signs(1000, 2), signs(200, 4, "noise")
    outlier = detector.refined(joined(inliers, noise), method, alpha=0.1).outlier.double()
    assert outlier[:1000].mean() == pytest.approx(0.1, abs=0.04) and outlier[1000:].mean() > 0.8
    assert detector.refined(inliers, "online").p_value is None
    assert detector.compare(inliers, {"noise": noise}, refine=method).mean("refined") > 0.95


def test_a_batch_with_nothing_to_gain_is_left_as_it_is(detector):
    batch = joined(signs(995, 2), signs(5, 3, "painted"))
    torch.testing.assert_close(tuple(detector.refined(batch)), tuple(detector.assess(batch)))


@pytest.mark.parametrize("method", ["refine", "rtl", "rtl_plus"])
def test_a_clear_row_stays_flagged_while_a_cluster_is_lifted(method):
    detector = Detector(None, "part0").fit(with_scores(2000, 0, [0]))
    lone, cluster = with_scores(40, 2, [3]), with_scores(300, 3, [1.5], centre=3)
    batch = joined(with_scores(1000, 1, [0]), lone, cluster)
    before, after = detector.assess(batch), detector.refined(batch, method)
    clear = before.p_value <= 0.01
    assert clear[1000:1040].sum() > 20
    assert (after.p_value[clear] <= 5 * before.p_value[clear]).all()
    assert before.outlier[1040:].double().mean() < 0.55 < after.outlier[1040:].double().mean()
    assert after.outlier[:1000].double().mean() < 0.07


def test_the_batch_shows_which_part_is_informative():
    detector = Detector(None, [f"part{at}" for at in range(6)]).fit(with_scores(1500, 0, [0] * 6))
    batch = joined(with_scores(1500, 1, [0] * 6), with_scores(500, 2, [2.5, 0, 0, 0, 0, 0]))
    before, after = detector.assess(batch), detector.refined(batch)
    assert auroc(before.score[:1500], before.score[1500:]) < 0.91
    assert auroc(after.score[:1500], after.score[1500:]) > 0.94
    assert after.outlier[:1500].double().mean() < 0.07


def test_near_copies_among_calibration_rows_do_not_multiply_refined_alarms(shared_data):
    folder = shared_data / "gtsrb"  # its validation rows are frames of videos
    detector = Detector(Rules.shipped("gtsrb")).fit(folder / "val.npz", train=folder / "train.npz")
    inliers = {key: array[::2] for key, array in np.load(folder / "test.npz").items()}
    before, after = detector.predict(inliers), detector.refined(inliers).outlier
    assert after.double().mean() < 1.5 * before.double().mean()
