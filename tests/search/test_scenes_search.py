"""Discovery over detections."""

import numpy as np
import polars as pl
import pytest

import mlnood
from mlnood import MLN, Detector, Rules, discover

DECLARED = Rules.parse("domain box: detections\nconcept kind(box): {person, helmet, screw}")
WORN = "kind(p) = helmet -> (exists q in box: kind(q) = person and inside(p, q))"


def site(images, seed, planted=True):
    """All boxes are alike in size. If `planted`, helmets lie on people and screws come in pairs."""
    random, lines = np.random.default_rng(seed), []
    for image in range(images):
        people = random.uniform(0, 900, (random.poisson(2), 2))
        helmets = random.uniform(0, 900, (random.poisson(1), 2))
        screws = random.uniform(0, 900, (2 if planted else random.poisson(2), 2))
        if planted:
            helmets = people[random.random(len(people)) < 0.5] + 1
            helmets[random.random(len(helmets)) < 0.02] += 200
        for kind, corners in {"person": people, "helmet": helmets, "screw": screws}.items():
            for x, y in corners:
                size = random.uniform(99, 101)
                lines.append((image, kind, x, y, x + size, y + size))
    return pl.DataFrame(lines, ["image", "kind", "x1", "y1", "x2", "y2"], orient="row")


@pytest.fixture(scope="module")
def found():
    return discover(DECLARED, site(400, 0))


def test_planted_rules_are_found(found):
    rules = [finding.rule for finding in found.findings]
    assert WORN in rules and "count(kind(q) = screw for q in box) = 2" in rules
    assert Rules.parse(found.text) == found.rules
    odd = found.detector.predict(site(200, 1, planted=False)).float().mean()
    assert found.detector.predict(site(400, 2)).float().mean() < 0.1 < 0.6 < odd


def test_the_figures_agree_with_the_rules_as_they_are_scored(found):
    broken = MLN(found.rules).violations(found.held_out, "hard").sum(0).tolist()
    for finding, count in zip(found.findings, broken, strict=True):
        cases = found.held_out.rows if "count" in finding.rule else len(found.held_out.boxes)
        assert cases * finding.applies * (1 - finding.confidence) == pytest.approx(count)
        assert finding.confidence >= 0.9


def test_nothing_is_found_among_scattered_boxes():
    for seed in range(3):
        assert not discover(DECLARED, site(300, seed, planted=False)).findings


def test_boxes_of_one_size_get_round_bounds():
    side = pl.when(pl.col("kind") == "screw").then(12.3).otherwise(100.0)
    scenes = site(200, 0).with_columns(x2=pl.col("x1") + side, y2=pl.col("y1") + side)
    rules = [finding.rule for finding in discover(DECLARED, scenes).findings]
    limits = [
        rule.split()[-1] for rule in rules if rule.startswith("kind") and "exists" not in rule
    ]
    assert limits and all(len(limit) <= 5 for limit in limits)


def test_settings():
    scenes = site(100, 0)
    assert discover(DECLARED, scenes, time_limit=0).stopped == "time limit"
    assert not discover(DECLARED, scenes, exclude="kind").findings
    found = discover(DECLARED.extend(WORN), scenes, site(50, 1), max_rules=1)
    assert found.rules[0].weight > 2 and [WORN] != [each.rule for each in found.findings] != []
    with pytest.raises(mlnood.Error, match="takes no outliers"):
        discover(DECLARED, scenes, scenes, scenes)


def test_command(cli, tmp_path):
    (tmp_path / "site.rules").write_text(str(DECLARED))
    site(100, 0).write_csv(tmp_path / "site.csv")
    files = tmp_path / "site.rules", tmp_path / "site.csv"
    assert WORN in cli("discover", *files, "--model", tmp_path / "a.mlnood").out
    assert WORN in str(Detector.load(tmp_path / "a.mlnood").rules)


def test_heads_lie_inside_people(shared_data):
    path = shared_data / "scenes/voc_people.parquet"
    kinds = ", ".join(sorted(pl.read_parquet(path)["kind"].unique()))
    found = discover(Rules.parse(f"domain box: detections\nconcept kind(box): {{{kinds}}}"), path)
    assert WORN.replace("helmet", "head") in [finding.rule for finding in found.findings[:12]]
