"""The main job through the command line, and what each command does with bad input."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mlnood import Detector, load
from mlnood.cli import COMMANDS, main

RULES = """
concept class: {stop, ahead, limit}
concept color: {red, blue}
stop_is_red: class = stop -> color = red
class = ahead -> color = blue
"""


def signs(seed, rows=400, flipped=False, sharpness=6):
    rng = np.random.default_rng(seed)
    sign = rng.integers(2 if flipped else 3, size=rows)
    color = (sign == 1) ^ flipped
    return {
        "class_logits": sharpness * np.eye(3)[sign] + rng.normal(size=(rows, 3)),
        "color_logits": sharpness * np.eye(2)[color.astype(int)] + rng.normal(size=(rows, 2)),
    }


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("signs.rules").write_text(RULES)
    np.savez("val.npz", **signs(0))
    np.savez("test.npz", **signs(1))
    np.savez("odd.npz", **signs(2, flipped=True))


@pytest.fixture
def model(cli):
    assert (
        cli("fit", "signs.rules", "val.npz", "-o", "m.mlnood", "--base", "energy,msp").status == 0
    )
    return "m.mlnood"


def test_fit_prints_weights_and_says_how_it_ended(cli):
    done = cli("fit", "signs.rules", "val.npz", "-o", "m.mlnood")
    assert "stop_is_red" in done.out
    assert "converged" in done.err
    done = cli("fit", "signs.rules", "val.npz", "-o", "m.mlnood", "--base", "none", "--json")
    weights = [line["weight"] for line in json.loads(done.out)["fit"]["table"]]
    assert weights == Detector.load("m.mlnood").mln.weights.tolist()


def test_eval_shows_bases_rules_and_fusion(cli, model):
    result = json.loads(cli("eval", model, "--id", "test.npz", "--ood", "odd.npz", "--json").out)
    assert result["mean"]["energy"]["auroc"] < 0.6
    assert result["mean"]["rules"]["auroc"] > 0.99
    assert result["mean"]["fusion"]["auroc"] > 0.99
    assert 0.01 < result["false_alarm_rate"] < 0.1


def test_eval_keeps_outlier_sets_of_the_same_name_apart(cli, model):
    Path("more").mkdir()
    np.savez("more/odd.npz", **signs(3))
    done = cli("eval", model, "--id", "test.npz", "--ood", "odd.npz", "more/odd.npz", "--json")
    assert {line["outliers"] for line in json.loads(done.out)["table"]} == {
        "odd.npz",
        "more/odd.npz",
    }


def test_explain_gives_the_top_rows_or_chosen_ones(cli, model):
    scores = Detector.load(model).score(load("odd.npz"))
    rows = json.loads(cli("explain", model, "odd.npz", "--top", 2, "--json").out)["rows"]
    assert [row["row"] for row in rows] == scores.topk(2).indices.tolist()
    out = cli("explain", model, "odd.npz", "--row", 7).out
    assert out.startswith("Row 7")
    assert "would satisfy the rules" in out


def test_calibrate_mends_a_drift(cli, model):
    np.savez("later.npz", **signs(4, 2000, sharpness=4))
    np.savez("later_test.npz", **signs(5, 2000, sharpness=4))
    assert cli("calibrate", model, "later.npz", "-o", "new.mlnood").status == 0
    before, after = (Detector.load(m).predict("later_test.npz") for m in (model, "new.mlnood"))
    assert before.double().mean() > 0.3
    assert 0.03 < after.double().mean() < 0.07


def spoil(name, change):
    data = signs(0)
    column = change(data.pop(name))
    return data if column is None else data | {name: column}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (spoil("color_logits", lambda x: None), ["color"]),
        (spoil("color_logits", lambda x: np.c_[x, x]), ["color_logits", "shape"]),
        (spoil("color_logits", lambda x: x[:-1]), ["color_logits", "rows"]),
        (spoil("color_logits", lambda x: x * np.nan), ["color_logits", "NaN"]),
        (
            spoil("color_logits", lambda x: None) | {"color_probs": np.full((400, 2), 0.3)},
            ["color_probs", "sum"],
        ),
        (signs(0, rows=0), ["no rows"]),
    ],
)
def test_bad_data_gives_one_message_and_no_output(cli, model, data, words):
    np.savez("bad.npz", **data)
    for command in (
        ["fit", "signs.rules", "bad.npz", "-o", "out.mlnood"],
        ["score", model, "bad.npz", "-o", "out.csv"],
        ["explain", model, "bad.npz"],
        ["eval", model, "--id", "test.npz", "--ood", "bad.npz"],
    ):
        done = cli(*command)
        assert (done.status, done.out, done.err.count("\n")) == (1, "", 1)
        assert all(word in done.err for word in words), done.err
    assert not list(Path().glob("*out.*"))


def test_a_damaged_model_is_refused(cli, model):
    Path(model).write_bytes(Path(model).read_bytes()[:-20])
    done = cli("explain", model, "test.npz")
    assert done.status == 1
    assert model in done.err


@pytest.mark.parametrize("output", ["val.npz", "signs.rules", "main.rules", "test.npz"])
def test_fit_does_not_overwrite_an_input(cli, output):
    Path("main.rules").write_text('include "signs.rules"')
    before = Path(output).read_bytes()
    done = cli("fit", "main.rules", "val.npz", "--train", "test.npz", "-o", output)
    assert "also an input" in done.err
    assert Path(output).read_bytes() == before


def test_help_and_check_do_not_import_torch():
    script = f"""
import contextlib, sys
from mlnood.cli import main
for words in [[], *([name] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
assert main(["check", "signs.rules"]) == 0
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_train_does_not_overwrite_an_included_rule_file(cli):
    Path("main.rules").write_text('include "signs.rules"')
    done = cli("train", "main.rules", ".", "--backbone", "convnet", "-o", "signs.rules")
    assert "also an input" in done.err


def test_score_controls_the_false_discovery_rate(cli, model):
    done = cli("score", model, "test.npz", "odd.npz", "--fdr", 0.1, "-o", "out.npz", "--json")
    expected = Detector.load(model).predict(load(["test.npz", "odd.npz"]), fdr=0.1)
    assert np.array_equal(np.load("out.npz")["outlier"], expected)
    assert json.loads(done.out)["fdr"] == 0.1 and expected[400:].all()


def test_fit_weighs_the_parts_on_known_outliers(cli):
    done = cli("fit", "signs.rules", "val.npz", "-o", "m.mlnood", "--outliers", "odd.npz")
    assert "400 outliers (odd)" in done.err
    done = cli("fit", "signs.rules", "val.npz", "-o", "odd.npz", "--outliers", "odd.npz")
    assert done.status == 1 and len(np.load("odd.npz")["class_logits"]) == 400


def test_monitor_goes_on_from_its_state(cli, model):
    calm = cli("monitor", model, "test.npz", "--state", "watch.mlnood")
    assert calm.status == 0 and "No sign in 400 rows" in calm.out
    assert cli("monitor", model, "odd.npz", "--state", "watch.mlnood", "--alpha", 0.5).status == 1
    alarm = cli("monitor", model, "odd.npz", "--state", "watch.mlnood", "--json")
    found = json.loads(alarm.out)
    assert (alarm.status, found["rows"], found["moved"]) == (3, 800, "rules")


def test_redirected_output_is_utf8_whatever_the_system_s_encoding():
    Path("a.rules").write_text("concept color: {grün, żółty}\ncolor = żółty\n", encoding="utf-8")
    command = [sys.executable, "-m", "mlnood", "fmt", "--stdout", "a.rules"]
    as_on_windows = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(command, capture_output=True, env=as_on_windows)
    assert "żółty".encode() in done.stdout


def test_a_quoted_glob_means_the_sets_that_a_shell_would_give(cli, model):
    np.savez("odd2.npz", **signs(3))
    quoted = cli("eval", model, "--id", "test.npz", "--ood", "odd*.npz")
    assert quoted.out == cli("eval", model, "--id", "test.npz", "--ood", "odd.npz", "odd2.npz").out


@pytest.mark.parametrize("name", ["other.rules", "odd.npz"])
def test_a_model_never_replaces_rules_or_data(cli, model, name):
    Path("other.rules").write_text(RULES)
    before = Path(name).read_bytes()
    assert "holds rules or data" in cli("fit", "signs.rules", "val.npz", "-o", name).err
    assert "holds rules or data" in cli("calibrate", model, "val.npz", "-o", name).err
    assert Path(name).read_bytes() == before
    for _ in range(2):
        Detector.load(model).save("model.safetensors")


@pytest.mark.skipif(sys.platform == "win32", reason="there SIGTERM cannot be caught")
def test_sigterm_leaves_no_file_behind(cli, model, monkeypatch):
    def assess(*_):
        assert any("partial" in path.name for path in Path().iterdir())
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Detector, "assess", assess)
    before = set(Path().iterdir())
    with pytest.raises(SystemExit, match="143"):
        main(["score", model, "test.npz", "-o", "scores.csv"])
    assert set(Path().iterdir()) == before
