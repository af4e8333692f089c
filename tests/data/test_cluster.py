"""A real cluster on this machine gives the results of a single process."""

import os
import signal

import numpy as np
import pytest
import torch

from mlnood import MLN, Rules
from mlnood.data import load, write
from mlnood.errors import DataError

distributed = pytest.importorskip("distributed")

RULES = Rules.parse("""
    concept color: {red, blue, white}
    concept stop
    stop -> color = red
    color != white
""")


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


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(0)
    return {
        "color_logits": random.normal(size=(1200, 3)) + np.array([2, 0, 0]),
        "stop_logits": random.normal(size=1200),
        "features": random.normal(size=(1200, 4)),
        "id": np.arange(1200),
    }


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for at, chunk in enumerate(load(data).chunks(100)):
        write(folder / f"part-{at}.npz", chunk)
    return folder


def test_rules_fit_and_score(client, folder, data):
    alone, spread = MLN(RULES).fit(data), MLN(RULES).fit(load(folder, client))
    torch.testing.assert_close(spread.weights, alone.weights)
    for source in (folder, data):
        torch.testing.assert_close(alone.score(load(source, client)), alone.score(data))


def test_work_runs_on_the_workers(client, folder):
    assert os.getpid() not in set(load(folder, client).map(lambda chunk: os.getpid()))


def test_a_bad_row_is_reported_from_a_worker(client, data):
    logits = np.where(data["id"] == 777, np.nan, data["stop_logits"])
    table = load({"stop_logits": logits}, client)
    with pytest.raises(DataError, match="row 777, column 'stop_logits'"):
        list(table.map(lambda chunk: chunk.output(RULES.concept("stop")).values(), rows=100))


def test_a_worker_killed_part_way(client, folder, data, tmp_path):
    mln, killed = MLN(RULES).fit(data), tmp_path / "killed"

    def score(chunk):
        if chunk["id"][0] == 600 and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        return mln.score(chunk)

    scores = torch.cat(list(load(folder, client).map(score)))
    assert killed.exists()
    torch.testing.assert_close(scores, mln.score(data))
