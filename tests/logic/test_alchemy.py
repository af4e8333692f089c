import math
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from reference import violations

from mlnood.data import load
from mlnood.errors import Error
from mlnood.logic import Rules
from mlnood.logic.alchemy import convert
from mlnood.logic.source import Source

SMOKERS = """\
// predicates
Friends(person, person)
Smokes(person)
Cancer(person)

/* Smoking causes cancer,
   and friends smoke alike. */
1.5 Smokes(x) => Cancer(x)
1.1 Friends(x, y) => (Smokes(x) <=> Smokes(y))
"""
COLORS = "color = {Red, Blue}\nColor(img, color!)\nRound(img)\n"


def imported(mln, *evidence, **options):
    return convert(Source(mln, "my.mln"), [Source(db, "my.db") for db in evidence], **options)


def test_friends_and_smokers_has_the_known_partition_function():
    rules = imported("person = {A, B}\n" + SMOKERS).rules
    program = rules.ground()
    broken = np.array([violations(program, w) for w in product(*map(range, program.sizes))])
    log_z = np.log(np.exp(([2, 4] - broken) @ [rule.weight for rule in rules]).sum())
    assert log_z == pytest.approx(12.2097741109, abs=1e-9)


def test_exactly_one_and_a_template():
    rules = imported(COLORS + "0 Color(x, +c)").rules
    assert rules.concept("color").values == ("red", "blue")
    assert [str(rule) for rule in rules] == ["color = red @ 0", "color = blue @ 0"]
    assert imported(COLORS + "0 Color(x, +c)", learn=True).rules[0].weight is None


@pytest.mark.parametrize(
    ("alchemy", "ours"),
    [
        ("P(x) v Q(x) ^ !P(x).", "p(x) or q(x) and not p(x) @ hard"),
        ("P(x) => Q(x) => P(x)", "(p(x) -> q(x)) -> p(x)"),
        ("-1e-1 EXIST y R(x, y) ^ x != y", "exists y in t: r(x, y) and x != y @ -0.1"),
        ("R(a, A) ^ P(a)", "r(a1, a) and p(a1)"),
        ("P(who) =>\n Q(C)", "forall who in t: p(who) -> q(c)"),
        ("forall x, y [R(x, y)]", "forall x in t, y in t: r(x, y)"),
        ("Day(x, d) ^ d > 2", "forall x in t, d in day: day(x) = d and d > 2"),
    ],
)
def test_formulas(alchemy, ours):
    declarations = "t = {A, B}\nday = {1, ..., 7}\nP(t)\nQ(t)\nR(t, t)\nDay(t, day!)\n"
    assert str(imported(declarations + alchemy).rules[0]) == ours


@pytest.mark.parametrize(
    ("mln", "db", "message"),
    [
        ("person motherOf(person)", "", "my.mln:3:8: .* not support functions"),
        ("1 P(motherOf(x))", "", "not support functions"),
        ("1 motherOf(x) = y", "", "not support functions"),
        ("1 *P(x)", "", r"not support the \* operator"),
        ("1 P(x) ^ x + 1 = 2", "", "not support arithmetic"),
        ("1 greaterThan(x, y)", "", "not support built-in predicates"),
        ('#include "other.mln"', "", "not support directives"),
        ("R(t!, t!)", "", "more than one '!'"),
        ("1 P(x).", "", "a weight or a full stop"),
        ("1 Pp(x)", "", "'Pp' is not declared; did you mean 'P'"),
        ("1 P(x, y)", "", "is given 2 arguments"),
        ("Q(u)\n1 P(x) ^ Q(x)", "Q(A)", "both a t and a u"),
        ("1 P(Ab) v P(AB)", "", "differ only in case"),
        ("R(u, u)", "", "type 'u' has no constants"),
        ("/* open", "", "never closed"),
        ("", "0.7 P(A)", "my.db:1:1: .* not support soft evidence"),
        ("", "P(A)\n!P(A)", "my.db:2:2: this contradicts"),
        ("C(t, t!)", "C(A, A)\nC(A, B)", "contradicts"),
    ],
)
def test_what_cannot_be_imported_is_named(mln, db, message):
    with pytest.raises(Error, match=message):
        imported("t = {A, B}\nP(t)\n" + mln, db)


@pytest.mark.parametrize("suffix", [".npz", ".csv", ".parquet"])
def test_evidence_becomes_rows_with_masks(cli, tmp_path, monkeypatch, suffix):
    monkeypatch.chdir(tmp_path)
    Path("s.mln").write_text(SMOKERS + "Hat(person, color!)")
    Path("1.db").write_text("Friends(Anna, Bob)\n!Smokes(Bob)\nHat(Anna, Red)\nHat(Bob, Blue)")
    Path("2.db").write_text("Smokes(Bob)\nHat(Bob, Red)")
    assert not cli(
        "convert", "s.mln", "1.db", "2.db", "-o", "s.rules", "--data", f"s{suffix}"
    ).status
    rules, table = Rules.load("s.rules"), load(f"s{suffix}")
    assert rules.domains[0].objects == ("anna", "bob")
    assert table.output(rules.domains[0].mask).values().tolist() == [[1, 1], [0, 1]]
    assert table.output(rules.concept("friends")).values()[0].tolist() == [[0, 1], [0, 0]]
    assert table.output(rules.concept("smokes")).values()[:, 1].tolist() == [0, 1]
    assert table.output(rules.concept("hat")).values()[:, 1].tolist() == [1, 0]


def test_each_object_of_a_type_can_be_a_row():
    evidence = "Color(I1, Blue)\nRound(I1)\nColor(I2, Red)\n?Round(I3)"
    _, rules, data = imported(COLORS + "Color(x, Red) => Round(x)", evidence, rows="img")
    assert rules[0].text == "color = red -> round"
    assert data["img"].tolist() == ["i1", "i2", "i3"]
    assert data["color"].tolist() == ["blue", "red", ""]
    np.testing.assert_equal(data["round"], [1, 0, math.nan])
