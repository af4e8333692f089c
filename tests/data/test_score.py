"""`mlnood score`, and the detector behind it, as users meet them."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
import torch

import mlnood
from mlnood import Detector, storage
from mlnood.data import load, shards, write
from mlnood.schema import Concept

SUFFIXES = [".csv", ".tsv", ".parquet", ".jsonl", ".npz", ".safetensors"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_in_and_out(suffix, cli, model, detector, data, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "READ_AT_ONCE_BYTES", 0)
    source, output = tmp_path / f"in{suffix}", tmp_path / f"out{suffix}"
    write(source, data)
    result = cli("score", model, source, "-o", output, "--keep", "id", "--alpha", 0.1)
    assert (result.status, result.out) == (0, "")
    written, expected = load(output), detector.assess(data, 0.1)
    assert set(written) == {"id", "score", "p_value", "outlier"}
    assert written["id"].tolist() == list(range(1200))
    torch.testing.assert_close(written["score"], expected.score)
    torch.testing.assert_close(written["p_value"], expected.p_value)
    assert torch.equal(written.output(Concept("outlier")).values(), expected.outlier.long())


def test_standard_output(cli, model, detector, data, folder, tmp_path):
    expected = detector.assess(data)
    table = pl.read_csv(cli("score", model, folder).out.encode())
    assert table.columns == ["score", "p_value", "outlier"]
    assert table["score"].to_list() == pytest.approx(expected.score.tolist(), rel=1e-5)
    assert json.loads(cli("score", model, folder / "*.npz", "--json").out) == table.to_dicts()
    summary = json.loads(cli("score", model, folder, "-o", tmp_path / "a.csv", "--json").out)
    assert (summary["rows"], summary["outliers"]) == (1200, expected.outlier.sum())


def test_refined_scores_line_up_with_their_ids(cli, model, detector, data, folder):
    rows = json.loads(cli("score", model, folder, "--refine", "rtl", "--keep", "id", "--json").out)
    expected = detector.refined(data, "rtl")
    assert [row["id"] for row in rows] == list(range(1200))
    assert [row["score"] for row in rows] == pytest.approx(expected.score.tolist(), rel=1e-5)
    assert [row["outlier"] for row in rows] == expected.outlier.tolist()
    online = cli("score", model, folder, "--refine", "online")
    assert online.out.startswith("score\n") and "no valid p-values" in online.err


def test_missing_concepts_on_request(cli, model, data, tmp_path):
    write(tmp_path / "a.csv", data | {"stop_logits": np.where(data["id"] == 5, np.nan, 0)})
    assert "row 5 (line 7), column 'stop_logits'" in cli("score", model, tmp_path / "a.csv").err
    rows = json.loads(
        cli("score", model, tmp_path / "a.csv", "--missing", "marginalise", "--json").out
    )
    assert len(rows) == 1200 and rows[5]["score"] > 0


def test_ids_stay_text(cli, model, data, tmp_path):
    names = {"id": ["007", "1.50"], "file": ["=cmd()", "b.png"]}
    write(tmp_path / "a.parquet", dict(load(data).take([0, 1])) | names)
    lines = cli("score", model, tmp_path / "a.parquet", "--keep", "id,file").out.splitlines()
    assert [line.split(",")[:2] for line in lines[1:]] == [["007", "'=cmd()"], ["1.50", "b.png"]]


def test_a_bad_row_in_the_last_shard_leaves_nothing(cli, model, data, folder, tmp_path):
    bad, output = tmp_path / "bad.npz", tmp_path / "out.csv"
    write(bad, data | {"stop_logits": np.where(data["id"] == 1199, np.nan, 0)})
    output.write_text("earlier")
    for options in ([], ["--json"], ["-o", output]):
        result = cli("score", model, folder, bad, *options)
        assert (result.status, result.out) == (1, "")
        assert "bad.npz, row 1199, column 'stop_logits'" in result.err
    assert output.read_text() == "earlier"


def test_mistakes_in_the_command(cli, model, folder):
    for options, message in [
        (["-o", folder / "part-7.npz"], "also an input"),
        (["-o", model], "also an input"),
        (["--keep", "idd"], "did you mean 'id'"),
        (["--keep", "Score"], "cannot keep"),
        (["--alpha", "5"], "between 0 and 1"),
    ]:
        result = cli("score", model, folder, *options)
        assert (result.status, result.out) == (1, "") and message in result.err


def test_threads_share_a_fresh_detector_and_a_table(model, detector, data, folder, monkeypatch):
    monkeypatch.setattr(shards, "READ_AT_ONCE_BYTES", 0)
    shared, table = Detector.load(model), load(folder)
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(shared.score, [table, data] * 6))
    torch.testing.assert_close(found, [detector.score(folder), detector.score(data)] * 6)


def places(state):
    """Every (container, key) in a state."""
    for key in state if isinstance(state, dict) else range(len(state)):
        yield state, key
        if isinstance(state[key], dict | list):
            yield from places(state[key])


def test_forged_contents_raise_only_our_errors(model, data, tmp_path):
    """The checksum is right, so these reach the code that rebuilds a detector."""
    state, random = storage.load(model, "detector"), np.random.default_rng(0)
    junk = [None, "x", -1, np.nan, [], {}, torch.zeros(0), torch.ones(2, 2, 2)]
    rows, refused = load(data).take(slice(3)), 0
    for _ in range(120):
        forged = copy.deepcopy(state)
        everywhere = list(places(forged))
        container, key = everywhere[random.integers(len(everywhere))]
        container[key] = junk[random.integers(len(junk))]
        storage.save(tmp_path / "forged", "detector", forged)
        try:
            Detector.load(tmp_path / "forged").assess(rows)
        except mlnood.Error:
            refused += 1
    assert refused > 20
