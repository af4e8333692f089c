"""Examples in rule files, and counterexamples."""

import json
import random
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from mlnood import MLN, Error, Rules
from mlnood.logic.counterexample import counterexample
from mlnood.logic.layout import tidy
from mlnood.logic.lint import failed_examples
from mlnood.logic.reader import Reader
from mlnood.logic.source import Source

NAMES = """\
concept class: {stop, "give way"}
concept color: {red, blue}
domain person: {anna, bob}
concept smokes(person)
concept friends(person, person)
number speed
define warm = color = red
red_stop: class = stop -> color = red
spreads: friends(p, q) and smokes(p) -> smokes(q)
slow: each t in {1.5, 3}: class = stop -> speed < t
"""


def failures(text):
    reader = Reader()
    reader.read(Source(text), None)
    assert reader.examples
    return [finding.message for finding in failed_examples(reader)]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my.rules").write_text(NAMES)
    return Path("my.rules")


@pytest.mark.parametrize(
    ("example", "failure"),
    [
        ("keeps red_stop: class = stop, color = red", None),
        ("keeps red_stop: color = red", None),
        ("breaks red_stop: class = stop,\n color = blue", None),
        ("breaks red_stop: color = red", "should break 'red_stop', but keeps it"),
        ("keeps red_stop: class = stop", "needs a value for color to settle 'red_stop'"),
        ("breaks red_stop: color = blue", "needs a value for class to settle 'red_stop'"),
        ("keeps spreads: smokes(anna) = true, friends(bob, anna)", None),
        (
            "keeps spreads: smokes(anna), friends(anna, bob)",
            "should keep 'spreads' for p = anna, q = bob, but breaks it",
        ),
        ("keeps slow[3]: class = stop, speed = 1.5", None),
        ("keeps slow: class = stop, speed = 1.5", "should keep 'slow[1.5]', but breaks it"),
        ("keeps slow: class = stop, speed = -2", None),
        ("keeps slow: class = stop", "needs a value for speed to settle 'slow'"),
    ],
)
def test_an_example_passes_or_says_why_not(example, failure):
    assert failures(f"example {example}\n{NAMES}") == ([f"this row {failure}"] if failure else [])


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ("keeps red_stpo: color = red", "1:15: unknown rule 'red_stpo'; did you mean 'red_stop'?"),
        ("keeps slow[2]: speed = 1", "there are: slow[1.5], slow[3]"),
        ("keeps slow: color = rde", "1:29: 'rde' is not a value of color; did you mean 'red'?"),
        ("keeps slow: colr = red", "did you mean 'color'?"),
        ("keeps slow: not color", "'color' is not Boolean"),
        ("keeps slow: speed = red", "'speed' is a number"),
        ("keeps slow: speed = 1, speed = 1", "listed twice"),
        ("keeps slow: smokes(p)", "'p' is not an object of person"),
        ("keeps slow: smokes", "takes the arguments (person)"),
        ("keeps slow: warm", "is a definition"),
        ("keeps slow: not person_mask(bob)", "cannot have masks"),
        ("keeps slow: speed > 1", "plain facts"),
        ("keeps slow: smokes(anna) and smokes(bob)", "with commas"),
        ("keep slow: speed = 1", "an example reads"),
        ("keeps slow", "an example reads"),
    ],
)
def test_a_mistake_in_an_example_is_named(example, message):
    with pytest.raises(Error, match=re.escape(message)):
        Rules.parse(f"example {example}\n{NAMES}")


def test_a_mistake_in_a_rule_is_not_blamed_on_its_examples():
    with pytest.raises(Error) as caught:
        Rules.parse("concept a\nfirst: a ->)\nexample keeps first: a")
    assert str(caught.value).count("<text>") == 1


def test_scenes_and_rules_that_wait_for_evidence_are_refused():
    scene = "domain box: detections\nconcept car(box)\ncars: car(b)\n"
    with pytest.raises(Error, match="cannot describe scenes"):
        Rules.parse(scene + "example keeps cars: car(b)")
    with pytest.raises(Error, match="scenes"):
        counterexample(Rules.parse(scene))
    with pytest.raises(Error, match="over 10,000 groundings"):
        Rules.parse("domain n: 0..200\ngiven e(n, n)\nr: e(x, y)\nexample keeps r: e(0, 0)")


def test_examples_change_no_model_and_take_no_name():
    assert Rules.parse(NAMES + "example breaks red_stop: color = red") == Rules.parse(NAMES)
    text = "concept example\nconcept keeps\nexample: example -> keeps\nexample\nkeeps\n"
    assert [rule.text for rule in Rules.parse(text)] == ["example -> keeps", "example", "keeps"]
    assert failures(text + "example breaks example: example, not keeps") == []


def test_fmt_tidies_an_example():
    text = "EXAMPLE  Keeps slow [ 1.5 ] :speed==−2 ,\n¬smokes( anna )"
    expected = "example keeps slow[1.5]: speed = -2,\n    not smokes(anna)\n"
    assert tidy(Source(text)) == expected == tidy(Source(expected))


def test_the_manuals_examples_pass():
    page = (Path(__file__).parents[2] / "docs/language.md").read_text("utf-8")
    assert failures("".join(re.findall(r"```rules\n(.*?)```", page, re.DOTALL))) == []


@pytest.mark.parametrize(
    "formula",
    [
        "x + y = z",
        "x / y > z or a",
        "x / y / z <= 1 -> a",
        "abs(x - y) < 0.2 * max(z, 1) xor a",
        "x * y >= min(z, k) + 0.1",
        "x / y - z / y != 0",
        "sum(w(i) * x for i in d) > y",
    ],
)
def test_examples_agree_with_scoring(formula):
    text = "given w(d): 0..2\ndomain d: 0..1\nconcept a\nconcept k: 0..2\n"
    text += f"number x\nnumber y\nnumber z\nr: {formula} @ 1\n"
    rng = np.random.default_rng(0)
    data = {name: rng.choice([-1, 0, 0.1, 0.2, 0.3, 2], 150) for name in "xyz"}
    data |= {"k": rng.integers(3, size=150), "a": rng.random(150) < 0.5}
    w = rng.integers(3, size=(150, 2))
    broken = MLN(Rules.parse(text)).violations(data | {"w": w}, "hard")[:, 0] > 0
    assert 0 < broken.sum() < 150
    for row in range(150):
        facts = ", ".join(f"{name} = {column[row]}" for name, column in data.items())
        claim = "breaks" if broken[row] else "keeps"
        text += f"example {claim} r: {facts}, w(0) = {w[row, 0]}, w(1) = {w[row, 1]}\n"
    assert failures(text) == []


def test_a_counterexample_breaks_its_rule_and_none_is_smaller():
    rng = random.Random(0)

    def formula(depth):
        if not depth:
            return rng.choice(["a", "b", "c", "d", "(not a)", "(not d)", "(k == 1)", "(k != 0)"])
        return f"({formula(depth - 1)} {rng.choice(['and', 'or', '^'])} {formula(depth - 1)})"

    worlds = [dict(zip("abcdk", w, strict=True)) for w in product(*[(0, 1)] * 4, range(3))]
    for _ in range(100):
        rule = formula(3)
        text = f"flags f: {{a, b, c, d}}\nconcept k: 0..2\nr: {rule}\n"
        sizes = [sum(w[name] for name in "abcd") for w in worlds if not eval(rule, {}, w)]
        facts = counterexample(Rules.parse(text)).facts
        assert (facts is None) == (not sizes)
        if facts:
            assert sum(fact in "abcd" for fact in facts) == min(sizes)
            assert failures(f"{text}example breaks r: {', '.join(facts)}") == []


@pytest.mark.parametrize(
    ("wanted", "line"),
    [
        ("Red_Stop", "my.rules:8: 'red_stop' is broken by: class = stop, color = blue"),
        ("class = stop -> color = red", "my.rules:8: 'red_stop' is broken by"),
        ("9", "for p = anna, q = bob by: friends(anna, bob), smokes(anna), not smokes(bob)"),
        ("slow[3]", "'slow[3]' is broken by: class = stop, speed >= 3"),
        ("always", "no world breaks 'always'"),
        ("never", "'never' is broken by every world"),
    ],
)
def test_check_prints_a_counterexample(file, cli, wanted, line):
    file.write_text(NAMES + "always: warm or not warm\nnever: warm and not warm")
    done = cli("check", file, "--counterexample", wanted)
    assert done.status == 0
    assert line in done.out


def test_check_names_a_rule_that_it_cannot_find(file, cli):
    done = cli("check", file, "--counterexample", "spread")
    assert done.status != 0
    assert "no rule 'spread'; did you mean 'spreads'?" in done.err


def test_check_runs_examples_without_torch_and_fails_with_them(file, cli):
    tests = Path("tests.rules")
    tests.write_text('include "my.rules"\nexample keeps red_stop: color = red\n')
    passed = cli("check", tests)
    assert (passed.status, passed.out.splitlines()[-2]) == (0, "1 of 1 example passed")
    tests.write_text(tests.read_text() + "example breaks red_stop: color = red")
    code = "import sys; from mlnood.cli import main; "
    code += "status = main(['check', 'tests.rules', '--counterexample', 'slow', '--json']); "
    code += "assert 'torch' not in sys.modules; sys.exit(status)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    report = json.loads(done.stdout)
    failed = [each["where"] for each in report["findings"] if each["kind"] == "example"]
    assert (report["examples"], failed) == (2, ["tests.rules:3"])
    assert report["counterexample"]["facts"] == ["class = stop", "1.5 <= speed < 3"]
