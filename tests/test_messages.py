"""Likely slips, each of which gets its right result or a message that points to the cause."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mlnood
from mlnood import Detector, Rules

RULES = Rules.parse("concept stop\nconcept red\nstop -> red")
random = np.random.default_rng(0)
ROWS = {"stop_logits": random.normal(size=200), "red_logits": random.normal(size=200)}


def test_data_whose_only_key_is_logits():
    data = {"logits": random.normal(size=(200, 3))}
    with pytest.raises(mlnood.Error, match=r"such as 'class_logits'.* but it has logits"):
        Detector().fit(data)
    with pytest.raises(mlnood.Error, match="rename 'logits' to 'class_logits'"):
        Detector(Rules.parse("concept class: {a, b, c}\nclass != a")).fit(data)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no /dev/full")
@pytest.mark.parametrize("command", ["check a.rules --json", "explain a.mlnood a.npz --top 50"])
def test_printing_into_a_full_disk(command, tmp_path):
    (tmp_path / "a.rules").write_text(str(RULES))
    np.savez(tmp_path / "a.npz", **ROWS)
    Detector(RULES, base=None).fit(ROWS).save(tmp_path / "a.mlnood")
    with Path("/dev/full").open("w") as full:
        words = [sys.executable, "-m", "mlnood", *command.split()]
        done = subprocess.run(words, stdout=full, stderr=subprocess.PIPE, text=True, cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr == "mlnood: cannot write to standard output: No space left on device\n"


def test_two_rules_with_the_same_words_have_distinct_labels_in_arviz():
    pytest.importorskip("arviz")
    rules = RULES.extend("red @ 1\nstop\nstop -> red")
    exported = mlnood.posterior(rules, ROWS, method="laplace").to_arviz()
    labels = exported.posterior["rule"].values.tolist()
    assert labels == ["stop -> red (rule 1)", "stop", "stop -> red (rule 4)"]
