"""A real cluster on this machine gives the results of a single process."""

import os
import signal

import numpy as np
import pytest
import torch

from mlnood import MLN, Detector
from mlnood.data import load
from mlnood.errors import DataError

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_rules_fit_and_score(client, rules, folder, data):
    alone, spread = MLN(rules).fit(data), MLN(rules).fit(load(folder, client))
    torch.testing.assert_close(spread.weights, alone.weights)
    for source in (folder, data):
        torch.testing.assert_close(alone.score(load(source, client)), alone.score(data))


def test_work_runs_on_the_workers(client, folder):
    assert os.getpid() not in set(load(folder, client).map(lambda chunk: os.getpid()))


def test_a_bad_row_is_reported_from_a_worker(client, rules, data):
    logits = np.where(data["id"] == 777, np.nan, data["stop_logits"])
    table = load({"stop_logits": logits}, client)
    with pytest.raises(DataError, match="row 777, column 'stop_logits'"):
        list(table.map(lambda chunk: chunk.output(rules.concept("stop")).values(), rows=100))


def test_a_detector_fits(client, rules, folder, data):
    alone, spread = Detector(rules).fit(folder), Detector(rules).fit(load(folder, client))
    torch.testing.assert_close(spread.assess(data), alone.assess(data))


@pytest.mark.parametrize("method", ["rtl", "rtl_plus"])
def test_rtl(client, cli, folder, method):
    command = ["refine", folder / "part-[123].npz", "--method", method, "--keep", "id"]
    spread = cli(*command, "--scheduler", client.scheduler.address)
    assert spread.status == 0
    assert spread.out == cli(*command).out


def test_the_score_command(client, cli, model, folder):
    spread = cli("score", model, folder, "--keep", "id", "--scheduler", client.scheduler.address)
    assert spread.status == 0
    assert spread.out == cli("score", model, folder, "--keep", "id").out


def test_a_worker_killed_part_way(client, folder, detector, tmp_path):
    killed = tmp_path / "killed"

    def score(chunk):
        if chunk["id"][0] == 600 and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        return detector.score(chunk)

    scores = torch.cat(list(load(folder, client).map(score)))
    assert killed.exists()
    torch.testing.assert_close(scores, detector.score(folder))
