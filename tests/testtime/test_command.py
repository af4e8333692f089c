import json

import numpy as np
import polars as pl
import pytest
import torch

import mlnood
from mlnood.bayes.shift import shift_posterior
from mlnood.testtime import Chunks, apply, chunks, rtl_over, rtl_plus_fit, rtl_plus_over


@pytest.fixture
def data(tmp_path, monkeypatch):
    """One batch, saved whole and as three shards, and read in chunks of 64 rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(chunks, "LARGE", 64 * 6)
    rng = np.random.default_rng(0)
    z = rng.normal(size=(384, 6))
    logits = z[:, :3] * 3 + rng.normal(size=(384, 3))
    arrays = {"features": z, "class_logits": logits, "id": np.arange(384)}
    np.savez("batch.npz", **arrays)
    (tmp_path / "shards").mkdir()
    for part in range(3):
        rows = slice(128 * part, 128 * (part + 1))
        np.savez(f"shards/{part}.npz", **{key: value[rows] for key, value in arrays.items()})
    return z, -torch.tensor(logits).logsumexp(1)


def output(cli, *words):
    result = cli("refine", *words)
    assert result.status == 0, result.err
    return pl.read_csv(result.out.encode())


@pytest.mark.parametrize("method", ["refine", "rtl", "rtl_plus", "online"])
def test_shards_give_the_scores_of_the_python_call(cli, data, method):
    options = {"batch_size": 32} if method == "online" else {}
    words = ["--batch-size", 32] if options else []
    table = output(cli, "shards", "--method", method, "--keep", "id", *words)
    assert table.columns[:3] == ["id", "score", "unrefined"]
    assert table["id"].to_list() == list(range(384))
    np.testing.assert_allclose(table["unrefined"], data[1], atol=1e-5)
    np.testing.assert_allclose(table["score"], apply(method, *data, **options).scores, atol=1e-5)


def test_rtl_plus_and_bayes_write_their_shifts(cli, data):
    table = output(cli, "batch.npz", "--method", "rtl_plus", "--keep-share", 0.5, "--lam", 0.3)
    np.testing.assert_allclose(table["shift"], rtl_plus_fit(*data, lam=0.3).shift, atol=1e-5)
    assert table["kept"].sum() == 192
    table = output(cli, "batch.npz", "--method", "bayes", "--prior", "spike_slab")
    expected = shift_posterior(*data, prior="spike_slab")
    np.testing.assert_allclose(table["score"], expected.scores, atol=1e-3)
    assert ((table["low"] < table["score"]) & (table["score"] < table["high"])).all()


def test_a_reference_and_a_score_column(cli, data):
    z, s = data
    for name, rows in (("new", slice(200)), ("known", slice(200, None))):
        frame = pl.DataFrame(z[rows], [f"features_{i}" for i in range(6)])
        frame.with_columns(mine_score=s[rows].numpy()).write_csv(f"{name}.csv")
    result = cli("refine", "new.csv", "--reference", "known.csv", "-o", "out.npz", "--json")
    assert json.loads(result.out)["base"] == "mine_score"
    expected = mlnood.refine(z[:200], s[:200], reference=(z[200:], s[200:]))
    np.testing.assert_allclose(np.load("out.npz")["score"], expected)


def test_a_saved_detector_supplies_the_score(cli, data):
    batch = mlnood.load("batch.npz")
    detector = mlnood.Detector(None, base=["msp", "energy"]).fit(batch)
    detector.save("model.mlnood")
    table = output(cli, "batch.npz", "--model", "model.mlnood", "--method", "rtl")
    np.testing.assert_allclose(
        table["score"], mlnood.rtl(data[0], detector.score(batch)), atol=1e-5
    )


def test_an_online_state_carries_over_between_runs(cli, data):
    for part in range(3):
        table = output(cli, f"shards/{part}.npz", "--method", "online", "--state", "state.mlnood")
    np.testing.assert_allclose(table["score"], mlnood.rtl(*data)[256:], atol=1e-5)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--lam 1", "needs --method rtl_plus"),
        ("--base vim", "needs training"),
        ("--base nothing", "nothing_score"),
        ("--keep score", "cannot keep"),
        ("--method online --batch-size 0", "batch size"),
        ("--method online --state batch.npz", "batch.npz"),
        ("--method online --state out.csv -o out.csv", "same file"),
        ("--reference shards -o shards/1.npz", "also an input"),
    ],
)
def test_mistakes_get_one_message(cli, data, words, cause):
    result = cli("refine", "batch.npz", *words.split())
    assert result.status == 1 and cause in result.err and not result.out


def test_features_alone_are_refused(cli, data):
    np.savez("bare.npz", features=data[0])
    assert "no score to refine" in cli("refine", "bare.npz").err


def test_a_cluster_gives_the_results_of_one_process(cli, data):
    distributed = pytest.importorskip("distributed")
    here = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(
            n_workers=2, processes=False, protocol="tcp", dashboard_address=None, **here
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        shards = mlnood.load("shards", client=client)
        source = Chunks(shards, lambda chunk: -chunk["class_logits"].logsumexp(1))
        torch.testing.assert_close(rtl_over(source)(torch.tensor(data[0])), mlnood.rtl(*data))
        torch.testing.assert_close(rtl_plus_over(source).scores, mlnood.rtl_plus(*data))
        table = output(cli, "shards", "--method", "rtl", "--scheduler", cluster.scheduler_address)
    np.testing.assert_allclose(table["score"], mlnood.rtl(*data), atol=1e-5)
