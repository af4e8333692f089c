"""What is written stays text, and appears whole or not at all."""

import csv
import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch

from mlnood.data import load, write
from mlnood.errors import DataError, FileError

SUFFIXES = [".csv", ".parquet", ".jsonl", ".npz"]


@pytest.fixture(autouse=True)
def spill_early(monkeypatch):
    monkeypatch.setattr("mlnood.data.writing.HELD_BYTES", 100)


def batches(count, rows=3):
    for at in range(count):
        score = torch.arange(rows, dtype=torch.float64) + at * rows + 1 / 3
        yield {"name": ["x" * (at + 1)] * rows, "score": score, "outlier": score > 4}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_batches_are_joined_in_order_and_exactly(suffix, tmp_path):
    write(tmp_path / f"a{suffix}", batches(4))
    table = load(tmp_path / f"a{suffix}")
    assert table["score"].tolist() == [row + 1 / 3 for row in range(12)]
    assert table["name"][[0, -1]].tolist() == ["x", "xxxx"]
    assert len(list(tmp_path.iterdir())) == 1


def test_no_cell_or_heading_is_a_formula(tmp_path):
    risky = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", " =1"]
    harmless = ["-1.5", "+7", "007", "a=b"]
    write(tmp_path / "a.csv", {"=name": pl.Series(risky + harmless, dtype=pl.Categorical)})
    with (tmp_path / "a.csv").open(newline="") as file:
        cells = [cell for (cell,) in csv.reader(file)]
    assert cells == ["'" + cell for cell in ["=name", *risky]] + harmless


def test_standard_output_obeys_no_control_character(capsys):
    name = "\x1b[2J\x9bé\u202e"
    write(None, {"name": [name]})
    assert capsys.readouterr().out == "name\n\\x1b[2J\\x9bé\\u202e\n"
    write(None, [{"name": [name]}, {"name": ["b"]}], json=True)
    printed = capsys.readouterr().out
    assert printed.replace("\n", "").isprintable()
    assert json.loads(printed) == [{"name": name}, {"name": "b"}]


@pytest.mark.parametrize("suffix", [*SUFFIXES, None])
def test_a_late_failure_leaves_the_earlier_output(suffix, tmp_path, capsys):
    def failing():
        yield from batches(4)
        raise DataError("a bad row")

    path = tmp_path / f"a{suffix}"
    path.write_text("earlier")
    with pytest.raises(DataError, match="a bad row"):
        write(path if suffix else None, failing())
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path]
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("count", [1, 5])
def test_a_full_disk_leaves_the_earlier_output(suffix, count, tmp_path):
    resource = pytest.importorskip("resource")
    path = tmp_path / f"a{suffix}"
    path.write_text("earlier")
    scores = [{"score": np.random.default_rng(0).random(50_000)}] * count
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(FileError, match="cannot write"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))  # writes fail past this
        try:
            write(path, scores)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == "earlier" and list(tmp_path.iterdir()) == [path]


def test_a_kill_leaves_the_earlier_output(tmp_path):
    script = (
        "import sys; from mlnood.data import write\n"
        "def batches():\n"
        "    yield {'score': [0.5] * 100_000}\n"
        "    print(flush=True); input()\n"
        "write(sys.argv[1], batches())"
    )
    path = tmp_path / "scores.csv"
    path.write_text("score\n1\n")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, path], **pipes) as writer:
        assert writer.stdout.readline()
        writer.kill()
    assert path.read_text() == "score\n1\n"
    assert load(tmp_path).paths == [path]  # what the kill left behind is no shard


def test_an_unknown_suffix_is_refused_before_any_work(tmp_path):
    with pytest.raises(FileError, match="must end in"):
        write(tmp_path / "a.xlsx", map(pytest.fail, ["the batches were read"]))


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".json", ".safetensors"])
def test_batches_that_do_not_match_are_refused(suffix, tmp_path):
    first = {"a": np.zeros((2, 3)), "b": np.zeros(2)}
    for later, message in [
        ({"a": first["a"]}, "batch 1: it has the columns a, but the first has a, b"),
        (first | {"c": np.zeros(2)}, "batch 1: it has the columns a, b, c"),
        (first | {"a": np.zeros((2, 4))}, "shape"),
        (first | {"a": np.zeros((2, 2))}, "shape"),
        ([1, 2], "a mapping of columns, not list"),
    ]:
        with pytest.raises(DataError, match=message):
            write(tmp_path / f"a{suffix}", [first, later])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".json"])
def test_later_batches_may_be_empty_or_in_another_order(suffix, tmp_path):
    empty = {"a": np.zeros(0), "b": np.zeros(0)}
    write(tmp_path / f"a{suffix}", [{"a": [1], "b": [2]}, empty, {"b": [4], "a": [3.5]}])
    assert load(tmp_path / f"a{suffix}")["a"].tolist() == [1, 3.5]


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".json"])
def test_the_columns_of_a_table_must_be_equally_long(suffix, tmp_path):
    with pytest.raises(DataError, match="'b' has 1 rows, but 'a' has 2"):
        write(tmp_path / f"a{suffix}", {"a": [1, 2], "b": [1]})


def test_types_that_parquet_cannot_join_are_refused(tmp_path):
    with pytest.raises(FileError, match="cannot write"):
        write(tmp_path / "a.parquet", [{"a": [{"x": 1}]}, {"a": [[1, 2]]}])
