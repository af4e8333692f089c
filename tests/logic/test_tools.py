"""check, fmt and init."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from reference import Reference, propositional_rules, rule_texts

from mlnood.files import shipped
from mlnood.logic import Rules, redundancy
from mlnood.logic.layout import tidy
from mlnood.logic.lint import lint
from mlnood.logic.source import Source

FAULTY = """\
concept a
concept b
concept spare
concept color: {red, blue, green}
domain d: 1..9
concept s(d)
a -> b and color = red
a or not a
color = red and color = blue
not (color = red and b) -> not a
a -> color != green
b @ hard
not b @ hard
count(s(p) for p in d) <= 1
count(s(p) for p in d) <= 2
not exists p, q: p != q and s(p) and s(q)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_check_finds_each_kind_of_fault(cli, folder):
    Path("my.rules").write_text(FAULTY)
    result = cli("check", "my.rules", "--json")
    found = {(f["where"], f["kind"]): f["message"] for f in json.loads(result.out)["findings"]}
    assert result.status == 1
    assert sorted((int(where[9:]), kind) for where, kind in found) == [
        (3, "unused"),
        (8, "tautology"),
        (9, "contradiction"),
        (10, "duplicate"),
        (11, "subsumed"),
        (13, "conflict"),
        (15, "subsumed"),
        (16, "duplicate"),
    ]
    assert "'b' (my.rules:12), 'not b' (my.rules:13)" in found["my.rules:13", "conflict"]
    assert "(my.rules:7)" in found["my.rules:11", "subsumed"]


def test_warnings_fail_only_when_strict(cli, folder):
    Path("my.rules").write_text("concept a\na\na")
    assert (cli("check", "my.rules").status, cli("check", "my.rules", "--strict").status) == (0, 1)


@settings(max_examples=30)
@given(propositional_rules(weights=("learned",), most=8))
def test_findings_agree_with_truth_tables(text):
    rules, reference = Rules.parse(text), Reference(text)
    columns = list(zip(*map(reference.counts, reference.worlds()), strict=True))
    expected = {}
    for i, (rule, column) in enumerate(zip(rules, columns, strict=True)):
        stronger = (
            o for o in columns if o != column and any(o) and min(np.subtract(column, o)) == 0
        )
        if len(set(column)) == 1:
            expected[rule.where] = "tautology" if column[0] else "contradiction"
        elif column in columns[:i]:
            expected[rule.where] = "duplicate"
        elif any(stronger):
            expected[rule.where] = "subsumed"
    assert {f.where: f.kind for f in lint(rules) if f.kind != "unused"} == expected


def test_check_counts_where_rules_apply_and_break(cli, folder):
    text = "domain d: 0..1\nconcept a\nconcept s(d)\nforall p: a -> s(p) @ hard\nnot a"
    Path("my.rules").write_text(text)
    np.savez("rows.npz", a=[1, 1, 0, 0], s=[[1, 1], [0, 0], [0, 1], [1, 1]])
    table = json.loads(cli("check", "my.rules", "rows.npz", "--json").out)["table"]
    assert [(row["applies"], row["broken"]) for row in table] == [(2, 1), (4, 2)]


def test_check_imports_no_torch(folder):
    code = "import sys; from mlnood.cli import main; main(['check', 'rules/gtsrb.rules']); "
    code += "sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "no mistakes found" in done.stdout


@pytest.mark.parametrize("path", sorted(shipped("rules").glob("*.rules")), ids=lambda p: p.stem)
def test_shipped_files_are_clean_and_tidy(cli, path):
    assert cli("check", path, "--strict").status == cli("fmt", path, "--check").status == 0


UNTIDY = """

  # colours
CONCEPT color :{red ,“light blue”,   # the usual
# and a rare one
 green
   }
concept n : - 2 .. 2 # signed
concept Young# Boolean


∀x YOUNG (x)⇒¬(color∈{red}) @-1
∃k∈0..1 (n−k*-1≥0)   &
n ∉ {0} @ normal( 0,1 )

"""
TIDY = """\
# colours
concept color: {red, "light blue",  # the usual
    # and a rare one
    green
}
concept n: -2..2  # signed
concept Young     # Boolean

forall x: YOUNG(x) -> not (color in {red}) @ -1
exists k in 0..1: (n - k * -1 >= 0) and
    n not in {0} @ normal(0, 1)
"""


def test_fmt_rewrites_in_place_and_keeps_comments(cli, folder):
    path = Path("my.rules")
    path.write_text(UNTIDY, "utf-8")
    assert cli("fmt", path, "--stdout").out == TIDY
    assert cli("fmt", path, "--check").status == 1
    assert path.read_text("utf-8") == UNTIDY
    assert cli("fmt", path).status == cli("fmt", path, "--check").status == 0
    assert path.read_text("utf-8") == TIDY


def test_fmt_leaves_a_file_with_mistakes_alone(cli, folder):
    Path("my.rules").write_text("a  ->  (b")
    assert "my.rules:1:8: this bracket is never closed" in cli("fmt", "my.rules").err
    assert Path("my.rules").read_text() == "a  ->  (b"


@settings(max_examples=30)
@given(rule_texts())
def test_fmt_is_idempotent_and_keeps_the_rules(text):
    tidied = tidy(Source(text.replace("(", "(  # why\n").replace(" - ", "\n - ")))
    assert tidy(Source(tidied)) == tidied
    assert tidied.count("# why") == text.count("(")
    assert Rules.parse(tidied) == Rules.parse(text)


def test_init_declares_what_the_columns_hold(cli, folder):
    columns = {"young_logits": (5,), "color_logits": (5, 4), "digit_logits": (5, 3, 10)}
    arrays = {name: np.zeros(shape) for name, shape in columns.items()}
    np.savez("rows.npz", **arrays, slot_mask=np.ones((5, 3), bool), features=np.zeros((5, 7)))
    assert cli("init", "rows.npz", "-o", "new.rules").status == 0
    assert str(Rules.load("new.rules")).splitlines() == [
        "domain slot: 0..2",
        "concept young",
        "concept color: 0..3",
        "concept digit(slot): 0..9",
    ]
    assert cli("fmt", "new.rules", "--check").status == 0
    assert "already exists" in cli("init", "rows.npz", "-o", "new.rules").err


def test_init_takes_names_from_a_table(cli, folder):
    Path("rows.csv").write_text("sign_probs_stop,sign_probs_in\n0.25,0.75\n")
    assert 'concept sign: {stop, "in"}' in cli("init", "rows.csv").out


def test_many_thresholds_are_compared_without_listing_their_breaches():
    lines = [f"x > {step} -> y > {step}" for step in range(100)]
    rules = Rules.parse("\n".join(["number x", "number y", *lines, "x > 99 -> y > 98"]))
    listed_before = redundancy._layer_breaches.cache_info().misses
    [finding] = lint(rules)
    assert finding.message.startswith("'x > 99 -> y > 98' follows from")
    assert redundancy._layer_breaches.cache_info().misses - listed_before < 10
