import csv
import math
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from reference import violations

from mlnood.data import load
from mlnood.errors import Error
from mlnood.logic import Rules, dimacs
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


@pytest.mark.parametrize("start", ["1.5 ", "1.5 EXIST y "])
def test_commas_join_the_premises_of_a_tuffy_rule(start):
    head = "t = {A, B}\nP(t)\nR(t, t)\n" + start
    with_commas = imported(head + "R(x, y), !P(x), P(A) => P(y) v P(B)").rules
    assert with_commas == imported(head + "R(x, y) ^ !P(x) ^ P(A) => P(y) v P(B)").rules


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
        ("log(0.8/0.2) P(x)", f"p(x) @ {math.log(0.8) - math.log(0.2)}"),
        ("logx(0) !P(x)", "not p(x) @ -100"),
        ("@5 P(A)", "p(a) @ 5"),
        ("R(?x, who) ^ ?x =/= ?v v P(?v)", "r(x, who) and x != v or p(v)"),
        ("EXIST ?y (R(?x, ?y))", "exists y in t: r(x, y)"),
        ("P(Ab) v P(AB)", "p(ab) or p(ab_2)"),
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
        ("Ab(t)\nAB(t)", "", "differ only in case"),
        ("R(t, t?)", "", "not support arguments with at most one value"),
        ("#group", "", "not support directives such as #group"),
        ("P(P(x)) = 0.15", "", "not support probability constraints"),
        ("log(1-0.2) P(x)", "", "not support arithmetic in a weight"),
        ("log(0) P(x)", "", "not a finite number"),
        ("1 P(x) => P(y), P(A)", "", "not support commas after '=>'"),
        ("*Q(t)", "?Q(A)", "closed by its"),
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


def test_an_empty_file_is_no_model():
    with pytest.raises(Error, match="declares no predicate"):
        imported("// nothing yet", "")


def test_each_object_of_a_type_can_be_a_row():
    evidence = "Color(I1, Blue)\nRound(I1)\nColor(I2, Red)\n?Round(I3)"
    _, rules, data = imported(COLORS + "Color(x, Red) => Round(x)", evidence, rows="img")
    assert rules[0].text == "color = red -> round"
    assert data["img"].tolist() == ["i1", "i2", "i3"]
    assert data["color"].tolist() == ["blue", "red", ""]
    np.testing.assert_equal(data["round"], [1, 0, math.nan])


def test_fixed_weights_are_not_learned():
    rules = imported("t = {A}\nP(t)\n@2 P(x)\n#fixweight\n3 P(x)\n4 P(x)", learn=True).rules
    assert [rule.weight for rule in rules] == [2, 3, None]


def test_a_star_closes_one_predicate_and_opens_the_others():
    _, rules, data = imported(
        SMOKERS.replace("Friends(p", "*Friends(p"), "Friends(A, B)\nSmokes(A)"
    )
    assert [concept.given for concept in rules.concepts] == [True, False, False]
    assert data["friends"].tolist() == [[[0, 1], [0, 0]]]
    np.testing.assert_equal(data["smokes"], [[1, math.nan]])


def test_a_query_opens_what_it_asks_for_and_what_is_never_listed():
    evidence, query = "Friends(A, B)\nSmokes(A)", Source("Smokes(x)")
    _, rules, data = imported(SMOKERS, evidence, query=query)
    assert [concept.given for concept in rules.concepts] == [True, False, False]
    np.testing.assert_equal(data["smokes"], [[1, math.nan]])
    assert np.isnan(data["cancer"]).all()


def test_a_constant_that_is_only_a_value_is_present_too():
    _, _, data = imported("In(person, place!)\nWet(place)", "In(A, York)\nWet(Rome)")
    assert "place_mask" not in data


def test_evidence_may_list_its_objects():
    _, _, data = imported(SMOKERS, "person = {A, B}\nSmokes(C)", "person = {B}")
    assert data["person_mask"].tolist() == [[True, True, True], [False, True, False]]


def test_answers_become_labels():
    _, _, data = imported(SMOKERS, "Friends(A, B)\nSmokes(A)", labels=[Source("Cancer(B)")])
    assert data["cancer_labels"].tolist() == [[0, 1]]
    assert np.isnan(data["cancer"]).all()


@pytest.mark.parametrize(
    ("query", "atoms"),
    [
        ("Smokes(B)", ["smokes(b)"]),
        ("cancer,Hat(B, Red)", ["cancer(a)", "cancer(b)", "hat(b) = red"]),
        ("Friends(x, x)", ["friends(a, a)", "friends(b, b)"]),
        ("query.db", ["friends(b, a)", "friends(b, b)"]),
    ],
)
def test_a_query_picks_the_atoms_that_are_answered(cli, tmp_path, monkeypatch, query, atoms):
    monkeypatch.chdir(tmp_path)
    Path("s.mln").write_text(SMOKERS + "color = {Red, Blue}\nHat(person, color!)")
    Path("s.db").write_text("Smokes(A)\n!Smokes(B)")
    Path("query.db").write_text("// Bob's friends\nFriends(B, y)\n")
    cli("convert", "s.mln", "s.db", "--query", "Cancer", "-o", "s.rules", "--data", "s.npz")
    Path("s.rules").write_text(Path("s.rules").read_text().replace("given", "concept"))
    lines = csv.DictReader(cli("infer", "s.rules", "s.npz", "--query", query).out.splitlines())
    found = {line["atom"]: float(line["probability"]) for line in lines}
    assert list(found) == atoms
    if "cancer(a)" in found:
        assert found["cancer(a)"] == pytest.approx(1 / (1 + math.exp(-1.5)))


@pytest.mark.parametrize(
    ("name", "text", "rules"),
    [
        ("a.cnf", "c hello\np cnf 3 2\n1 -2\n 3 0 -1 0\n%\n0\n", ["hard", "hard"]),
        ("a.wcnf", "p wcnf 3 2 10\n10 1 -2 3 0\n4 -1 0", ["hard", "4"]),
        ("a.wcnf", "h 1 -2 3 0\n4 -1 0", ["hard", "4"]),
    ],
)
def test_dimacs(cli, tmp_path, name, text, rules):
    (tmp_path / name).write_text(text)
    found = Rules.parse(cli("convert", tmp_path / name).out)
    assert found.concept("x").shape == (3,)
    clauses = ["x(1) or not x(2) or x(3)", "not x(1)"]
    assert list(map(str, found)) == [f"{c} @ {w}" for c, w in zip(clauses, rules, strict=True)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 0", "not DIMACS"),
        ("p cnf 0 0", "holds no clause"),
        ("p cnf 2 2\n1 2 0", "promises 2 clauses, but the file has 1"),
        ("p cnf 2 1\n1 2", "cut short"),
        ("p cnf 2 1\n1 3 0", "a.cnf:2:3: the header declares only 2"),
        ("p cnf 2 1\n1 x 0", "a literal is a whole number"),
        ("p cnf 2 1\n0", "empty"),
        ("p cnf 1 2\n1 0\n-1 0", "cannot all hold"),
    ],
)
def test_mistakes_in_dimacs_are_named(text, message):
    with pytest.raises(Error, match=message):
        dimacs.convert(Source(text, "a.cnf"))


@pytest.mark.parametrize(
    ("model", "evidence", "query", "atom", "probability"),
    [
        ("tuffy/smoke/prog.mln", "evidence.db", "Cancer(x)", "cancer(anna)", 0.6224593312),
        ("pracmln/alarm/alarm-noisyor.mln", "query1.db", "alarm", "alarm(james)", None),
        ("pracmln/smokers/smoking.mln", "smoking-test.db", "Cancer", "cancer(ivan)", 0.5),
    ],
)
def test_real_files(cli, shared_data, tmp_path, model, evidence, query, atom, probability):
    path, rules, data = shared_data / "mln" / model, tmp_path / "a.rules", tmp_path / "a.npz"
    cli("convert", path, path.parent / evidence, "--query", query, "-o", rules, "--data", data)
    lines = csv.DictReader(cli("infer", rules, data, "--query", query).out.splitlines())
    found = {line["atom"]: float(line["probability"]) for line in lines}
    # A burglary sets off the alarm with 0.9, and a tornado that is not there with 0.01.
    assert found[atom] == pytest.approx(probability or 1 - 0.1 * 0.99)
