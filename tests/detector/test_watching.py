"""`drift` and `monitor`: quiet on streams like the calibration rows, and quick on others."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
from signs import RULES, signs

import mlnood
from mlnood import Detector, Rules
from mlnood.detector.runs import run_length


def rows(data, which):
    return {key: array[which] for key, array in data.items()}


def frames(tracks, length, seed, kind="usual"):
    """Each row becomes a run of slightly different copies."""
    random = np.random.default_rng(seed)
    data = rows(signs(tracks, seed, kind), np.arange(tracks).repeat(length))
    noisy = [key for key in data if key != "class_labels"]
    return data | {key: data[key] + random.normal(0, 0.05, data[key].shape) for key in noisy}


def dimmed(count, seed):
    data = signs(count, seed)
    return data | {"class_logits": 0.9 * data["class_logits"]}


@pytest.fixture(scope="module")
def detector():
    return Detector(Rules.parse(RULES)).fit(signs(1000, 0), train=signs(1000, 1))


def test_drift_is_noticed_and_calibrate_mends_it(detector):
    assert not detector.drift(signs(1000, 2))
    assert not detector.drift(signs(1, 2))
    drift = detector.drift(dimmed(1000, 5))
    assert drift and drift.flagged > 0.1
    assert max(drift.parts, key=lambda part: part["shift"])["part"] in ("energy", "vim")
    mended = copy.copy(detector).calibrate(dimmed(4000, 6))
    assert not mended.drift(dimmed(1000, 5))
    assert mended.drift(dimmed(4000, 5)).flagged == pytest.approx(0.05, abs=0.02)
    assert torch.equal(mended.score(signs(9, 2)), detector.score(signs(9, 2)))


def test_drift_sees_a_few_outliers_that_leave_the_bulk_alone(detector):
    batch = signs(1000, 2)
    for key, odd in signs(30, 3, "noise").items():
        batch[key][:30] = odd
    assert detector.drift(batch)


@pytest.mark.parametrize("length", [1, 5, 30, 100])
def test_the_length_of_runs_is_measured(length):
    random = np.random.default_rng(length)
    points = random.normal(size=(2000 // length, 16)).repeat(length, 0)
    points += random.normal(0, 0.1, points.shape)
    assert run_length(torch.from_numpy(points)) == pytest.approx(length, rel=0.25)


def test_runs_of_frames_are_no_drift(detector):
    assert not any(detector.drift(frames(6, 30, seed)) for seed in range(10, 30))
    assert not any(detector.monitor().update(frames(40, 30, seed)) for seed in range(10, 20))
    assert any(detector.monitor(run_length=1).update(frames(40, 30, s)) for s in range(10, 20))
    monitor = detector.monitor()
    assert monitor.update(frames(20, 30, 0, "noise")) and "in runs" in str(monitor)


def test_a_monitor_stays_quiet_and_then_names_the_part_that_moved(detector):
    monitor = detector.monitor()
    assert not any(monitor.update(signs(2000, seed)) for seed in range(10, 20))
    assert not monitor and monitor.moved is None
    recoloured = signs(40, 3, "painted")
    assert monitor.update(recoloured)
    assert 20_000 < monitor.alarm_row <= 20_040 and monitor.moved in ("rules", "pattern", "joint")
    assert monitor.update(signs(2000, 2)), "an alarm stays raised"
    assert json.loads(monitor.to_json())["moved"] == monitor.moved
    assert f"'{monitor.moved}' moved up" in str(monitor)


def test_a_monitor_sees_scores_fall():
    detector = Detector(None, "energy").fit(signs(1000, 0))
    sharper = signs(1000, 1)
    sharper["class_logits"] *= 1.2
    monitor = detector.monitor()
    assert monitor.update(sharper) and "'energy' moved down" in str(monitor)


def test_a_monitor_takes_rows_one_at_a_time(detector):
    monitor, odd = detector.monitor(), signs(120, 3, "noise")
    alarms = [monitor.update(rows(odd, [row])) for row in range(120)]
    assert alarms == [False] * 99 + [True] * 21
    assert detector.monitor(run_length=1).update(rows(odd, slice(10)))


@pytest.mark.parametrize("stop", [40, 600])
def test_a_monitor_survives_a_restart(detector, stop, tmp_path):
    stream = signs(800, 2)
    monitor = detector.monitor(alpha=0.001)
    monitor.update(rows(stream, slice(stop)))
    monitor.save(tmp_path / "watch")
    detector.save(tmp_path / "model")
    resumed = Detector.load(tmp_path / "model").resume_monitor(tmp_path / "watch")
    twins = [monitor, resumed, pickle.loads(pickle.dumps(monitor))]
    for twin in twins:
        twin.update(rows(stream, slice(stop, None)))
        assert twin.update(dimmed(1000, 5))
    assert twins[0].to_dict() == twins[1].to_dict() == twins[2].to_dict()
    with pytest.raises(mlnood.Error, match="another detector"):
        copy.copy(detector).calibrate(stream).resume_monitor(tmp_path / "watch")


def test_refused_rows_leave_a_monitor_as_it_was(detector, tmp_path):
    np.savez(tmp_path / "1.npz", **signs(300, 2))
    spoilt = signs(300, 3)
    spoilt["color_logits"][7] = np.nan
    np.savez(tmp_path / "2.npz", **spoilt)
    monitor = detector.monitor()
    before = monitor.to_dict()
    with pytest.raises(mlnood.Error, match="NaN"):
        monitor.update(mlnood.load(tmp_path))
    assert monitor.to_dict() == before


def test_video_frames_do_not_drift_from_themselves(shared_data):
    frames = mlnood.load(shared_data / "gtsrb/val.npz")
    detector = Detector(mlnood.Rules.shipped("gtsrb")).fit(frames)
    windows = [frames.take(slice(start, start + 100)) for start in range(0, 3900, 100)]
    monitor = detector.monitor()
    assert not any(detector.drift(window) or monitor.update(window) for window in windows)
    assert monitor.update(shared_data / "gtsrb/ood-belgium_signs.npz")
