"""A quick part of `benchmarks/false_alarms.py`, and the awkward cases one by one."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from signs import RULES, signs

from mlnood import Detector, Rules

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return runpy.run_path(str(BENCHMARKS / "false_alarms.py"))


@pytest.mark.parametrize(
    ("title", "changes"),
    [
        ("20 rows", {"fits": 10}),
        ("500 rows", {"width": 16, "fits": 6}),
        ("100 rows", {"classes": 80, "width": 100, "fits": 6}),
        ("ties: observed values", {"fits": 10}),
        ("ties: a tenth are one blank row", {"rows": 200, "width": 16, "fits": 6}),
        ("duplicates: each row five times", {"rows": 250, "fits": 6}),
        ("order: those frames shuffled", {"rows": 1500, "classes": 4, "width": 32, "fits": 5}),
    ],
)
def test_every_promise_holds(sweep, title, changes):
    case = replace(sweep["CASES"][title], **changes)
    found = sweep["measure"](case)
    assert sweep["broken_promises"](case, found) == []
    assert found["predict"][0] < 0.09 and found["calibrate"][0] < 0.09


def test_the_order_of_the_calibration_rows_changes_nothing(sweep):
    random = np.random.default_rng(0)
    case = sweep["Case"](rows=600, classes=3, order="frames")
    ordered, new = case.calibration_rows(random), case.draw(random, 300)
    order = random.permutation(600)
    shuffled = {key: array[order] for key, array in ordered.items()}
    first, second = (Detector(case.rules).fit(data).score(new) for data in (ordered, shuffled))
    assert first.tolist() == pytest.approx(second.tolist(), rel=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_a_repeated_row_ties_with_its_copies_alone_as_in_a_batch(sweep, seed):
    random = np.random.default_rng(seed)
    case = sweep["Case"](ties="blank")
    train = sweep["Case"]().draw(random, 500)
    detector = Detector(case.rules).fit(case.calibration_rows(random), train=train)
    new = case.draw(random, 200)
    blank = np.flatnonzero(new["features"][:, 0] == -2)
    alone = detector.p_value({key: array[blank[:1]] for key, array in new.items()})
    assert min(alone.min(), detector.p_value(new)[blank].min()) > 0.06


def test_vim_works_with_fewer_rows_than_features(sweep):
    random, case = np.random.default_rng(0), sweep["Case"](rows=100, classes=5, width=256)
    detector = Detector(None, "vim").fit(case.calibration_rows(random))
    assert 0.6 < detector.parts(case.draw(random, 1000), calibrated=True)["vim"].mean() < 1.4


def test_calibrate_keeps_fresh_rows_that_equal_old_ones(sweep):
    random, case = np.random.default_rng(0), sweep["Case"](classes=3, width=0, ties="twentieths")
    detector = Detector(case.rules).fit(case.calibration_rows(random))
    assert "Calibrated on 500 rows" in str(detector.calibrate(case.calibration_rows(random)))


def test_a_clean_batch_is_not_flagged_more_after_refinement():
    detectors = [Detector(Rules.parse(RULES)).fit(signs(200, seed)) for seed in range(10)]
    batch = signs(1000, 99)
    assert np.mean([each.refined(batch).outlier.double().mean() for each in detectors]) < 0.058


def test_many_wide_rows_are_split_once_and_keep_their_rate(sweep):
    random, case = np.random.default_rng(0), sweep["Case"](rows=8000, width=512)
    detector = Detector(case.rules).fit(case.calibration_rows(random))
    assert "on 6,000 of the rows" in str(detector) and "Calibrated on 2,000" in str(detector)
    assert detector.predict(case.draw(random, 4000)).double().mean() == pytest.approx(
        0.05, abs=0.015
    )


def test_more_logits_than_a_covariance_could_hold_still_find_outliers(sweep):
    random, case = np.random.default_rng(0), sweep["Case"](rows=300, classes=1500, width=0)
    detector = Detector(None, "pattern").fit(case.calibration_rows(random))
    noise = case.draw(random, 100) | {"class_logits": random.standard_normal((100, 1500), "f4")}
    assert detector.predict(case.draw(random, 500)).double().mean() < 0.1
    assert detector.predict(noise).all()


def test_rows_of_observed_values_are_recognised_when_they_are_given_again():
    def table(seed, rows):
        x, y = np.random.default_rng(seed).normal(size=(2, rows))
        return {"big": y > 1, "x": x, "y": y}

    rules = Rules.parse("concept big\nnumber x\nnumber y\nbig -> x < 1")
    detector = Detector(rules, "neighbours").fit(table(0, 100))
    with pytest.warns(UserWarning, match="left out 100 of 100 rows"):
        detector.calibrate(table(0, 100))
    five_times = {name: np.tile(column, 5) for name, column in table(1, 19).items()}
    assert detector.calibrate(five_times).scorer.ranks.least_p_value == pytest.approx(1 / 20)
