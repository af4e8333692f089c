"""What `check` finds among rules about scenes, and that scenes bear it out."""

from pathlib import Path

import numpy as np
import pytest

from mlnood import MLN, Rules
from mlnood.logic.lint import lint

HEAD = """domain box: detections
concept kind(box): {person, helmet, screw}
concept level(box): 0..3
concept worn(box)
number depth(box)
define size_of(k) = {person: 3, helmet: 2, screw: 1}
"""
CASES = {
    "score(b) <= 1": "tautology",
    "area(b) > 0.1 -> area(b) > 0.05": "tautology",
    "inside(a, b) -> covered(a, b) > 0.5": "tautology",
    "above(a, b) -> not above(b, a)": "tautology",
    "iou(a, b) > 0.3 -> overlaps(b, a)": "tautology",
    "kind(b) in {person, helmet} or kind(b) = screw": "tautology",
    "count(worn(b) for b in box) >= 0": "tautology",
    "count(worn(b) for b in box) = 2 -> exists p: worn(p)": "tautology",
    "forall k in kind: kind(b) = k or k != kind(b)": "tautology",
    "level(b) < 2 or level(b) > 1": "tautology",
    "a = b or b != a or inside(a, b)": "tautology",
    "worn(a) -> exists p: worn(p) and inside(a, p)": "tautology",
    "not exists p: inside(p, b)": "contradiction",
    "exists p: overlaps(p, b)": None,
    "iou(a, b) > 50": "contradiction",
    "kind(b) = person and kind(b) = helmet": "contradiction",
    "exists p: depth(p) > 3 and depth(p) < 2": "contradiction",
    "1 < count(worn(b) for b in box) < 2": "contradiction",
    "worn(a) -> exists p: above(a, p)\nnot worn(b) or exists q: above(b, q)": "duplicate",
    "worn(a) and worn(b) -> below(a, b)\nworn(a) and worn(b) -> above(b, a)": "duplicate",
    "worn(b) -> area(b) > 20\nworn(b) -> area(b) > 10": "subsumed",
    "count(worn(b) for b in box) = 2\nexists b: worn(b)": "subsumed",
    "forall b in box: false": None,
    "score(b) < 1": None,
    "area(b) <= 1": None,
    "covered(a, b) > 0.5 -> covered(b, a) > 0.5": None,
    "width(b) / height(b) > 1 or width(b) / height(b) <= 1": None,
    "size_of(kind(b)) > 1 xor size_of(kind(b)) * level(b) in {2, 3}": None,
    "sum(depth(b) for b in box) >= 0": None,
    "worn(b)\nexists b: worn(b)": None,
    "exists p: inside(b, p) and worn(p)\nexists p: inside(p, b) and worn(p)": None,
    "(exists p: worn(p) and overlaps(a, p)) -> exists p: worn(p) and overlaps(b, p)": None,
}


def random_scenes():
    rng, count = np.random.default_rng(0), 600
    corner, size = rng.integers(0, 5, (2, count)), rng.integers(0, 7, (2, count))
    table = dict(zip(["x1", "y1", "x2", "y2"], [*corner, *corner + size], strict=True))
    table |= {"image": rng.integers(200, size=count), "kind": rng.integers(3, size=count)}
    table |= {"level": rng.integers(4, size=count), "worn": rng.random(count) < 0.5}
    return table | {"depth": rng.normal(size=count), "score": rng.choice([0.7, 1], count)}


@pytest.mark.parametrize(("text", "kind"), CASES.items())
def test_findings_are_borne_out(text, kind):
    rules = Rules.parse(HEAD + text)
    found = [finding for finding in lint(rules) if finding.kind != "unused"]
    assert [(each.kind, each.where) for each in found] == (
        [(kind, rules[-1].where)] if kind else []
    )
    false = MLN(rules).violations(random_scenes(), "hard").numpy()
    assert false.any() == (kind != "tautology")
    if kind == "contradiction":
        assert false.all()
    if kind in ("duplicate", "subsumed"):
        assert (false[:, 1] <= false[:, 0]).all()
        assert (false[:, 1] == false[:, 0]).all() == (kind == "duplicate")


def test_hard_rules_that_conflict():
    rules = Rules.parse(
        f"{HEAD}count(worn(b) for b in box) = 2 @ hard\nnot exists p: worn(p) @ hard"
    )
    assert lint(rules)[0].kind == "conflict"


def test_the_example_has_no_findings():
    assert lint(Rules.load(Path(__file__).parents[2] / "examples/body_parts.rules")) == []
