"""Rules about scenes, against known answers and against listing every world."""

import math
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

import mlnood
from mlnood import MLN, Rules
from mlnood.mln.scenes import clusters, learning, programming, worlds
from mlnood.mln.scenes.facts import Facts

HEAD = "domain box: detections\nconcept kind(box): {person, helmet, screw}\n"
WORN = "kind(b) = helmet -> exists p: kind(p) = person and inside(b, p)"
TWO_SCREWS = "count(kind(b) = screw for b in box) = 2"
COLUMNS = ("image", "kind", "score", "x1", "y1", "x2", "y2")


def scenes_of(lines):
    return mlnood.detections([dict(zip(COLUMNS, line, strict=False)) for line in lines])


def test_a_helmet_inside_a_doubtful_person():
    scenes = scenes_of([("a", "helmet", 0.9, 2, 1, 4, 3), ("a", "person", 0.6, 0, 0, 6, 20)])
    mln = MLN(Rules.parse(f"{HEAD}{WORN} @ 2"))
    assert mln.score(scenes).tolist() == pytest.approx([0.72])
    boxes = mln.objects(scenes).to_frame()
    assert boxes["real"][1] == pytest.approx(0.8711804339, abs=1e-10)
    assert boxes["blame"].to_list() == pytest.approx([0.72, 0])
    assert boxes["image"].to_list() == ["a", "a"]


def test_screws_are_counted_and_an_empty_image_keeps_its_row():
    screws = [("kit", "screw", score, 0, 0, 1, 1) for score in (0.9, 0.8, 0.1)]
    mln = MLN(Rules.parse(f"{HEAD}{TWO_SCREWS} @ 1"))
    assert mln.score(scenes_of([("none",), *screws])).tolist() == pytest.approx([1, 0.326])
    assert mln.score(scenes_of([("none", *[None] * 6)])).tolist() == [1]


def shared(a, b):
    across, down = min(a.x2, b.x2) - max(a.x1, b.x1), min(a.y2, b.y2) - max(a.y1, b.y1)
    return max(across, 0) * max(down, 0)


def area(a):
    return shared(a, a)


def inside(a, b):
    return shared(a, b) >= 0.9 * area(a)


def iou(a, b):
    return shared(a, b) / (area(a) + area(b) - shared(a, b))


def of(boxes, kind):
    return [box for box in boxes if box.kind == kind]


# Each rule, with its number of false groundings among the real boxes `r` in plain Python.
RULES = {
    WORN: lambda r: sum(not any(inside(b, p) for p in of(r, "person")) for b in of(r, "helmet")),
    TWO_SCREWS: lambda r: len(of(r, "screw")) != 2,
    "kind(a) = kind(b) and a != b -> iou(a, b) < 0.2": lambda r: sum(
        a.kind == b.kind and a is not b and iou(a, b) >= 0.2 for a in r for b in r
    ),
    "overlaps(a, b) -> area(a) / area(b) > 1.5 xor above(a, b)": lambda r: sum(
        shared(a, b) > 0 and (area(a) / area(b) > 1.5) == (a.y1 + a.y2 < b.y1 + b.y2)
        for a in r
        for b in r
    ),
    "count(kind(b) = helmet for b in box) <= count(score(p) > 0.3 for p in box if x(p) < 9)": (
        lambda r: len(of(r, "helmet")) > sum(p.score > 0.3 and p.x1 + p.x2 < 18 for p in r)
    ),
    "(exists p: overlaps(b, p) and kind(p) in {person, screw}) <-> forall q: not left_of(q, b)": (
        lambda r: sum(
            any(shared(b, p) > 0 and p.kind != "helmet" for p in r)
            != all(q.x1 + q.x2 >= b.x1 + b.x2 for q in r)
            for b in r
        )
    ),
    "exists p: kind(p) = person and forall h: kind(h) = helmet -> overlaps(h, p)": lambda r: (
        not any(all(shared(h, p) > 0 for h in of(r, "helmet")) for p in of(r, "person"))
    ),
    "kind(b) = screw -> exists p, q: p != q and below(p, b) and overlaps(q, p)": lambda r: sum(
        not any(p is not q and p.y1 + p.y2 > b.y1 + b.y2 and shared(q, p) for p in r for q in r)
        for b in of(r, "screw")
    ),
    "sum(width(b) for b in box if kind(b) != screw) < 17": lambda r: (
        sum(b.x2 - b.x1 for b in r if b.kind != "screw") >= 17
    ),
    "forall k in kind: 1 <= count(kind(b) = k for b in box) <= 2": lambda r: sum(
        not 1 <= len(of(r, kind)) <= 2 for kind in ("person", "helmet", "screw")
    ),
    "size_of(kind(b)) * 30 > abs(area(b) - 20)": lambda r: sum(
        {"person": 3, "helmet": 2, "screw": 1}[b.kind] * 30 <= abs(area(b) - 20) for b in r
    ),
}
ALL = Rules.parse(
    f"{HEAD}define size_of(k) = {{person: 3, helmet: 2, screw: 1}}\n" + "\n".join(RULES)
).with_weights(np.linspace(-0.5, 2, len(RULES)))


def random_lines(rng, images, most):
    lines = []
    for image in range(images):
        lines.append((image, *[None] * 6))
        for _ in range(rng.integers(most + 1)):
            kind = str(rng.choice(["person", "helmet", "screw"]))
            score = rng.choice([0, 1, rng.random()], p=[0.05, 0.2, 0.75])
            corner, size = 10 * rng.random(2), rng.choice([3, 14]) * rng.uniform(0.3, 1, 2)
            lines.append((image, kind, score, *corner, *(corner + size)))
    return lines


def by_enumeration(lines, checks, weights):
    """Of one image: the expected and the hard violations, and P(real) of each box."""
    boxes = [SimpleNamespace(**dict(zip(COLUMNS, line, strict=True))) for line in lines if line[1]]
    expected, real, total = np.zeros(len(checks)), np.zeros(len(boxes)), 0
    for world in product([0, 1], repeat=len(boxes)):
        pairs = list(zip(boxes, world, strict=True))
        chance = math.prod(box.score if bit else 1 - box.score for box, bit in pairs)
        false = np.array([check([box for box, bit in pairs if bit]) for check in checks], float)
        expected += chance * false
        real += chance * np.exp(-weights @ false) * np.array(world)
        total += chance * np.exp(-weights @ false)
    hard = [check([box for box in boxes if box.score > 0.5]) for check in checks]
    return expected, np.array(hard, float), real / total


def test_random_scenes_agree_with_enumeration_in_any_order():
    rng, mln = np.random.default_rng(0), MLN(ALL)
    lines = random_lines(rng, 40, 6)
    by_image = [[line for line in lines if line[0] == image] for image in range(40)]
    slow = [by_enumeration(own, RULES.values(), mln.weights.numpy()) for own in by_image]
    expected, hard, real = zip(*slow, strict=True)
    real_by_line = dict(zip([line for line in lines if line[1]], np.concatenate(real), strict=True))
    assert (np.ptp(hard, axis=0) > 0).all()
    for order in range(len(lines)), rng.permutation(len(lines)):
        mixed = [lines[at] for at in order]
        scenes = scenes_of(mixed)
        rows = np.argsort(scenes.images)
        assert mln.violations(scenes)[rows].numpy() == pytest.approx(np.array(expected))
        assert mln.violations(scenes, "hard")[rows].numpy() == pytest.approx(np.array(hard))
        boxes = mln.objects(scenes)
        assert boxes.exact.all()
        assert boxes.real == pytest.approx([real_by_line[line] for line in mixed if line[1]])
    scores = [each.score for each in mln.explain(scenes)]
    assert scores == pytest.approx(mln.score(scenes).tolist())


def with_class_probabilities(rng, lines):
    """The boxes as a table, with random probabilities in place of their kinds."""
    lines = [line for line in lines if line[1]]
    probs = rng.dirichlet([1, 1, 1], len(lines)) * (rng.random((len(lines), 3)) < 0.8)
    probs[probs.sum(1) == 0, 0] = 1
    probs /= probs.sum(1, keepdims=True)
    table = dict(zip(COLUMNS, map(np.array, zip(*lines, strict=True)), strict=True))
    return {name: table[name] for name in COLUMNS if name != "kind"} | {"kind_probs": probs}


def listed_worlds(table, boxes, checks):
    """Of one image: each world's kinds (-1 if absent), q, greatest q, and violations."""
    found = []
    for kinds in product(range(-1, 3), repeat=len(boxes)):
        chance, greatest, real = 1, 1, []
        for box, kind in zip(boxes, kinds, strict=True):
            score, probs = table["score"][box], table["kind_probs"][box]
            chance *= 1 - score if kind < 0 else score * probs[kind]
            greatest *= (1 - score) * probs.max() if kind < 0 else score * probs[kind]
            if kind >= 0:
                about = {name: table[name][box] for name in COLUMNS[2:]}
                real.append(SimpleNamespace(kind=("person", "helmet", "screw")[kind], **about))
        if chance:
            found.append((kinds, chance, greatest, [check(real) for check in checks]))
    return [np.array(each, float) for each in zip(*found, strict=True)]


@pytest.mark.parametrize("most_listed", [10, 0])
def test_probabilities_and_the_best_world_agree_with_enumeration(monkeypatch, most_listed):
    """With nothing listed, propagation, dominance and integer programming have to do it."""
    monkeypatch.setattr(clusters, "MOST_LISTED", most_listed)
    monkeypatch.setattr(programming, "_FEW_NODES", 0)
    rng, mln = np.random.default_rng(6), MLN(ALL)
    table, weights = with_class_probabilities(rng, random_lines(rng, 16, 4)), mln.weights.numpy()
    order = rng.permutation(len(table["image"]))
    table = {name: column[order] for name, column in table.items()}
    scenes = mlnood.detections(table)
    expected, least, found = mln.violations(scenes), mln.score(scenes, "map"), mln.infer(scenes)
    assert found.exact == bool(most_listed)
    for row, image in enumerate(scenes.images):
        boxes = np.flatnonzero(table["image"] == image)
        kinds, chance, greatest, false = listed_worlds(table, boxes, RULES.values())
        assert expected[row].numpy() == pytest.approx(chance @ false)
        costs = false @ weights - np.log(greatest)
        assert float(least[row]) == pytest.approx(costs.min())
        chosen = np.where(found["real"][boxes], found["kind"][boxes], -1)
        assert chosen.tolist() == kinds[costs.argmin()].tolist()

        after = chance * np.exp(-false @ weights)
        real = after @ (kinds >= 0) / after.sum()
        of_kinds = np.column_stack([after @ (kinds == kind) for kind in range(3)]) / after.sum()
        of_kinds += (1 - real[:, None]) * table["kind_probs"][boxes]
        error = 1e-7 if found.is_exact[boxes].all() else 0.15
        assert found["real_probs"][boxes].numpy() == pytest.approx(real, abs=error)
        assert found["kind_probs"][boxes].numpy() == pytest.approx(of_kinds, abs=error)
    for reading in "expected", "map":
        scores = [each.score for each in mln.explain(scenes, reading)]
        assert scores == pytest.approx(mln.score(scenes, reading).tolist())
    blame = np.bincount(scenes.boxes.image_of, MLN(ALL[2:4]).objects(scenes).blame)
    assert blame == pytest.approx(MLN(ALL[2:4]).score(scenes).numpy())


def test_propagation_over_variants_is_exact_on_trees(monkeypatch):
    rng, mln = np.random.default_rng(7), MLN(ALL[1:2].with_weights([3]))
    table = with_class_probabilities(rng, random_lines(rng, 20, 5))
    counts = MLN(ALL[4:5])
    listed = [each.infer(table)["kind_probs"] for each in (mln, counts)]
    monkeypatch.setattr(clusters, "MOST_LISTED", 0)
    for each, probs in zip((mln, counts), listed, strict=True):
        found = each.infer(table, method="exact")
        assert found["kind_probs"].numpy() == pytest.approx(probs.numpy(), abs=1e-7)


def test_the_best_world_keeps_hard_rules_where_any_does(monkeypatch):
    rules = ALL[:3].with_weights([math.inf, math.inf, 1])
    mln, scenes = MLN(rules), scenes_of(random_lines(np.random.default_rng(8), 30, 9))
    listed, broken = mln.score(scenes, "map"), mln.violations(scenes, "map")[:, :2].sum(1)
    assert 0 < (broken == 0).sum() < scenes.rows
    assert (broken <= mln.violations(scenes, "hard")[:, :2].sum(1)).all()
    monkeypatch.setattr(clusters, "MOST_LISTED", 0)
    assert mln.score(scenes, "map").numpy() == pytest.approx(listed.numpy())
    monkeypatch.setattr(programming, "_FEW_NODES", 0)
    assert mln.score(scenes, "map").numpy() == pytest.approx(listed.numpy())
    monkeypatch.setattr(programming, "_ROUNDS", 1)
    with pytest.warns(UserWarning, match="reached its limit"):
        assert mln.violations(scenes, "map")[:, :2].sum(1).tolist() == broken.tolist()
    monkeypatch.setattr(programming, "MOST_NODES", 1)
    with pytest.raises(mlnood.Error, match=r"image \d+: the hard rules need more than 1 "):
        mln.score(scenes, "map")


def test_the_best_world_of_a_crowd(monkeypatch):
    scores = np.random.default_rng(0).uniform(0.3, 0.9, 300)
    scenes = scenes_of([("crowd", "screw", score, 0, 0, 1, 1) for score in scores])
    mln = MLN(Rules.parse(f"{HEAD}{TWO_SCREWS} @ hard"))
    assert mln.infer(scenes)["real"].tolist() == (scores >= np.sort(scores)[-2]).tolist()
    monkeypatch.setattr(programming, "SECONDS", 0.0)
    with pytest.warns(UserWarning, match="image 'crowd'.*reached its limit"):
        assert mln.violations(scenes, "map").tolist() == [[0]]


OVERLAPS = [
    "kind(a) = kind(b) and score(a) < score(b) -> iou(a, b) < 0.3",
    "covered(b, a) <= 0.5 or kind(a) = person or kind(b) = screw",
    "a != b and kind(b) = helmet -> not (inside(a, b) or iou(b, a) > 0.6)",
    "exists p: kind(p) = kind(b) and p != b and not overlaps(p, b)",
    "not exists p: kind(p) = screw and covered(p, b) < 0.2",
    "kind(b) = person -> forall p: p = b or iou(p, b) < 0.25",
    "count(inside(p, b) for p in box) < 3",
    "forall k in kind: kind(b) = k or exists p: kind(p) = k and overlaps(b, p)",
    "inside(a, b) and inside(b, c) -> kind(a) = kind(c)",
    "covered(a, b) > 0 -> area(a) > 0",
]


@pytest.mark.parametrize("has_variants", [False, True])
def test_a_sweep_finds_what_testing_all_pairs_does(monkeypatch, has_variants):
    rng, mln = np.random.default_rng(9), MLN(Rules.parse(HEAD + "\n".join(OVERLAPS)))
    corner, size = rng.integers(-12, 12, (2, 150)), rng.integers(0, 9, (2, 150))
    kinds, scores = rng.choice(["person", "helmet", "screw"], 150), rng.choice([0.1, 0.6, 1], 150)
    images = rng.choice(4, 150, p=[0.45, 0.45, 0.07, 0.03])
    lines = list(zip(images, kinds, scores, *corner, *corner + size, strict=True))
    scenes = with_class_probabilities(rng, lines) if has_variants else scenes_of(lines)
    found, sweeps, original = [], [], worlds.Touching.where
    monkeypatch.setattr(worlds.Touching, "where", lambda *x: sweeps.append(0) or original(*x))
    for fewest in math.inf, -math.inf:
        monkeypatch.setattr(worlds, "_TOO_FEW_TO_SWEEP", fewest)
        found.append(np.vstack([mln.violations(scenes, each) for each in ("expected", "hard")]))
        assert (len(sweeps) >= len(OVERLAPS)) == (fewest < 0)
    assert found[0].any(0).all()
    assert found[1] == pytest.approx(found[0], abs=1e-9)


def test_a_scene_scores_alone_as_among_others():
    scenes, mln = scenes_of(random_lines(np.random.default_rng(5), 12, 2)), MLN(ALL)
    alone = [mln.explain(scenes.take(row))[0].score for row in range(scenes.rows)]
    assert alone == pytest.approx(mln.score(scenes).tolist())


def test_blocks_of_any_size_give_the_same(monkeypatch):
    scenes, mln = scenes_of(random_lines(np.random.default_rng(1), 12, 6)), MLN(ALL)
    scores, real = mln.score(scenes), mln.objects(scenes).real
    for name in "facts.SMALL", "worlds._BLOCK", "grounding.SMALL", "clusters.SMALL":
        monkeypatch.setattr(f"mlnood.mln.scenes.{name}", 60)
    assert mln.score(scenes).numpy() == pytest.approx(scores.numpy())
    assert mln.objects(scenes).real == pytest.approx(real)


def test_a_limit_is_for_each_image_alone(monkeypatch):
    scenes, mln = scenes_of(random_lines(np.random.default_rng(1), 12, 6)), MLN(ALL[:4])
    scores = mln.score(scenes)
    monkeypatch.setattr("mlnood.mln.scenes.worlds.MOST_OPEN", 36)
    assert mln.score(scenes).numpy() == pytest.approx(scores.numpy())


def test_propagation_is_exact_where_it_says_so_and_close_elsewhere(monkeypatch):
    scenes = scenes_of(random_lines(np.random.default_rng(2), 60, 9))
    mln = MLN(ALL[:3].with_weights([2, 1, 1]))
    listed = mln.objects(scenes).real
    monkeypatch.setattr(clusters, "MOST_LISTED", 1)
    found = mln.objects(scenes)
    assert 0.2 < found.exact.mean() < 0.95
    assert found.real[found.exact] == pytest.approx(listed[found.exact], abs=1e-7)
    assert np.abs(found.real - listed).mean() < 0.005


def test_a_crowd_is_counted_exactly():
    from scipy.stats import binom

    screws = [("crowd", "screw", 0.001, at, 0, at + 1, 1) for at in range(3000)]
    mln = MLN(Rules.parse(f"{HEAD}{TWO_SCREWS} @ 1"))
    assert float(mln.score(scenes_of(screws))) == pytest.approx(1 - binom.pmf(2, 3000, 0.001))


def test_a_nested_rule_past_its_limit_is_refused_by_name():
    scenes = scenes_of([("crowd", "person", 0.6, at, 0, at + 1, 1) for at in range(40)])
    mln = MLN(Rules.parse(f"{HEAD}wide: sum(width(b) for b in box) < 9 @ 1"))
    with pytest.raises(mlnood.Error, match="image 'crowd': the rule 'wide' meets 40 doubtful"):
        mln.score(scenes)
    assert mln.score(scenes, "hard").tolist() == [1]


def test_the_expected_number_of_groundings():
    scenes = scenes_of(random_lines(np.random.default_rng(3), 8, 5))
    never = ["false", "x(a) < -1", "x(a) + x(b) < -1", "x(a) + x(b) + x(c) < -1"]
    rules = Rules.parse(HEAD + "\n".join([*never, "forall k in kind: kind(a) = k and false"]))
    found = learning.expected_groundings(rules, Facts(rules, scenes))
    assert found == pytest.approx(MLN(rules).violations(scenes).numpy())


def test_labels_give_back_planted_weights_and_temperature():
    rng, n = np.random.default_rng(4), 4000
    log_odds = rng.normal(0, 1.5, (n, 2))  # of a helmet, and of the person who wears it
    pairs = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    noisy = log_odds @ pairs.T - [0, 0, 2, 0] + rng.gumbel(size=(n, 4))
    labels = pairs[noisy.argmax(1)].ravel().astype(object)
    labels[:50] = None
    corners = np.tile([[2, 1, 4, 3], [0, 0, 6, 20]], (n, 1))
    table = {"image": np.repeat(np.arange(n), 2), "kind": ["helmet", "person"] * n}
    table |= {"score": 1 / (1 + np.exp(-2 * log_odds.ravel())), "real_labels": labels.tolist()}
    table |= dict(zip(COLUMNS[3:], corners.T, strict=True))
    mln = MLN(Rules.parse(HEAD + WORN)).fit(table, objective="labels")
    assert float(mln.weights) == pytest.approx(2, abs=0.2)
    assert mln.temperatures["real"] == pytest.approx(2, abs=0.15)
    assert mln.fit_result.excluded == 25


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("inside(a)", "takes two boxes"),
        ("insde(a, b)", "did you mean 'inside'"),
        ("area(0) > 1", "detections have no names"),
        ("area(b)", "neither true nor false"),
        ("each b in box: kind(b) = screw", "cannot be listed"),
        ("concept near(box, box)", "takes one box or no argument"),
        ("concept best: box", "cannot be the values"),
        ("domain more: detections", "only one domain"),
    ],
)
def test_mistakes_in_rules_are_named(text, words):
    with pytest.raises(mlnood.Error, match=words):
        Rules.parse(HEAD + text)


def test_declared_names_win_and_images_have_facts_of_their_own():
    text = "given above(box)\nnumber depth(box)\ngiven night\nnight -> above(b) or depth(b) < 2 @ 1"
    rules = Rules.parse(HEAD + text)
    assert Rules.parse(str(rules)) == rules
    table = {"image": [1, 1, 2], "night": [1, 1, 0], "above": [1, 0, 0], "depth": [5, 5, 5]}
    table |= dict.fromkeys(COLUMNS[3:], (0, 0, 0))
    assert MLN(rules).score(table).tolist() == [1, 0]
    with pytest.raises(mlnood.Error, match="'night' stands for the whole image"):
        MLN(rules).score(table | {"night": [1, 0, 0]})
    assert not Rules.parse("domain detections: {a}\ndomain box: detections").detections
