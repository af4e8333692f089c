"""Values, hierarchies and flags that come from a list or a table of names."""

from itertools import product

import numpy as np
import pytest
import torch

from mlnood import MLN, Detector, Error, Rules
from mlnood.logic.layout import tidy
from mlnood.logic.source import Source

HIERARCHY = """\
concept class: from "taxonomy.csv"
concept group: from "taxonomy.csv"
define group_of(class) = group from "taxonomy.csv"
each g in group: group = g <-> group_of(class) = g @ 1
"""


def load(folder, text, **files):
    for name, content in files.items():
        (folder / name.replace("_", ".")).write_bytes(content.encode())
    (folder / "main.rules").write_text(text, encoding="utf-8")
    return Rules.load(folder / "main.rules")


def test_a_thousand_classes_under_sixty_groups(tmp_path):
    table = "Class,Group\n" + "".join(f'"kind {i}, or so",g{i % 60}\n' for i in range(1000))
    rules = load(tmp_path, HIERARCHY, taxonomy_csv=table)
    assert [len(concept.values) for concept in rules.concepts] == [1000, 60]
    assert (tmp_path / "taxonomy.csv").resolve() in rules.files
    assert Rules.parse(str(rules), includes=False) == rules
    assert tidy(Source(HIERARCHY)) == HIERARCHY

    rng = np.random.default_rng(0)
    classes, groups = (torch.tensor(rng.normal(0, 4, (5, n))).softmax(1) for n in (1000, 60))
    agree = (classes * groups[:, np.arange(1000) % 60]).sum(1)
    scores = MLN(rules).score({"class_probs": classes, "group_probs": groups})
    torch.testing.assert_close(scores, 2 * (1 - agree))  # the rules of both groups break


@pytest.mark.parametrize(
    "table",
    [
        "class,group\nTabby cat,cat\nbeagle,dog\n",
        "\ufeffid;Class ;Group\r\n0;Tabby\u00a0cat;cat\r\n1; beagle ;dog\r\n;;\r\n\r\n",
        '\nclass\tgroup\n"Tabby cat"\tcat\nbeagle\tdog',
        "Our classes, by group\n\nclass;group\nTabby cat;cat\nbeagle;dog\n",
        "sep=,\nclass,group\nTabby cat,cat\nbeagle,dog\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, table):
    rules = load(tmp_path, HIERARCHY, taxonomy_csv=table)
    assert [c.values for c in rules.concepts] == [("tabby cat", "beagle"), ("cat", "dog")]


def test_a_tables_whole_numbers_may_end_in_a_point_and_zero(tmp_path):
    text = 'concept c: from "a.csv"\ndefine legs(c) = from "a.csv"\nlegs(c) > 2'
    rules = load(tmp_path, text, a_csv="c,legs\ncat,4.0\nhen,2.0\n")
    assert "define legs(c) = {cat: 4, hen: 2}" in str(rules)
    with pytest.raises(Error, match=r"not a number \(it can be '4.5'\)"):
        load(tmp_path, text, a_csv="c,legs\ncat,4.5\nhen,2\n")


@pytest.mark.parametrize(
    ("short", "written_out"),
    [
        ("count(f for f in face) <= 1", "a + b + c <= 1"),
        ("exists f in face: not f", "not (a and b and c)"),
        ("c -> forall a in face: a", "c -> a and b"),
        ("count(f and g for f in face for g in face) = 4", "a + b + c = 2"),
        ("sum(points(f) for f in face if f) > 2", "a + 2 * b + 4 * c > 2"),
        ("exists n in 2..3, f in face: f and points(f) = n", "b"),
    ],
)
def test_quantifiers_range_over_flags(short, written_out):
    declared = "flags face: {a, b, c}\ndefine points(face) = {a: 1, b: 2, c: 4}\n"
    rules = Rules.parse(f"{declared}{short} @ 1\n{written_out} @ 1")
    rules = rules.extend(f"{rules[0].negated()} @ 1")
    broken = MLN(rules).violations({"face": np.array(list(product([0, 1], repeat=3)))})
    assert broken[:, 0].tolist() == broken[:, 1].tolist() == (1 - broken[:, 2]).tolist()


def test_lists_serve_concepts_domains_and_flags(tmp_path):
    text = 'concept c: from "a.txt"\ndomain d: from "a.txt"\nflags f: from "b.txt"\n'
    rules = load(tmp_path, text, a_txt="No entry\r\n\r\n 30 \r\n", b_txt="young\nblase\u0301")
    assert rules.concepts[0].values == rules.domains[0].objects == ("no entry", 30)
    assert [concept.name for concept in rules.concepts[1:]] == ["young", "blasé"]


@pytest.mark.parametrize(
    ("text", "content", "cause"),
    [
        ('concept c: from "a.txt"', "crane\nkite\nCrane", "'crane' is listed twice"),
        ('concept c: from "a.txt"', "\n", "holds no name"),
        ('concept c: name from "a.txt"', "x", "only a table"),
        ('define t(c) = g from "a.txt"', "x", "needs a table"),
        ('concept colour: from "a.csv"', "color,n\nred,1", "did you mean 'color'"),
        ('concept c: from "a.csv"', "c,n\nred,1\n,2", "line 3: the cell in column 'c' is empty"),
        ('concept c: from "a.csv"', "c,n\nred, or pink,1", "line 2: it has 3 cells"),
        ('define g(c) = from "a.csv"', "c,g\ncrane,bird\ncrane,machine", "two results"),
    ],
)
def test_a_faulty_file_is_named_once(tmp_path, text, content, cause):
    with pytest.raises(Error, match=cause) as caught:
        load(tmp_path, text, a_txt=content, a_csv=content)
    assert len(str(caught.value).splitlines()) == 3


def test_rules_that_must_stand_alone_read_no_file(tmp_path):
    (tmp_path / "a.txt").write_text("x\ny")
    with pytest.raises(Error, match="must stand alone"):
        Rules.parse(f'concept c: from "{tmp_path}/a.txt"', includes=False)


def test_one_matrix_feeds_many_flags(tmp_path):
    names, rule = ["young", "bald", "smiling"], "bald -> not young @ 2"
    flags = Rules.parse(f"flags face: {{young, bald, smiling}}\n{rule}")
    apart = Rules.parse("".join(f"concept {name}\n" for name in names) + rule)
    logits = np.random.default_rng(0).normal(0, 2, (60, 3))
    columns = {f"{name}_logits": logits[:, index] for index, name in enumerate(names)}
    flat = {f"face_logits_{name}": logits[:, index] for index, name in enumerate(names)}
    overridden = {"face_logits": logits * [1, 0, 1], "bald_logits": logits[:, 1]}
    for data in {"face_logits": logits}, flat, overridden:
        torch.testing.assert_close(MLN(flags).score(data), MLN(apart).score(columns))

    Detector(flags).fit({"face_logits": logits}).save(tmp_path / "model")
    scores = Detector.load(tmp_path / "model").score({"face_logits": logits})
    torch.testing.assert_close(scores, Detector(apart).fit(columns).score(columns))

    logits[3, 0] = columns["young_logits"][3] = np.nan
    scores = MLN(flags).score({"face_logits": logits}, missing="marginalise")
    torch.testing.assert_close(scores, MLN(apart).score(columns, missing="marginalise"))
    with pytest.raises(Error, match=r"row 3, column 'face_logits' at \[0\]"):
        MLN(flags).score({"face_logits": logits})
    with pytest.raises(Error, match="expected 'face_logits'"):
        MLN(flags).score({"x": [1]})
