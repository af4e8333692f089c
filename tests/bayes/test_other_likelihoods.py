"""Pseudo-likelihood, labels, large relational rules, and the rows that a search held out."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch

from mlnood import MLN, Rules, detections, discover, posterior, storage
from mlnood.bayes import Posterior
from mlnood.errors import Error, SettingError

QUICK = {"prior": "normal", "method": "laplace", "chains": 1}
MIXED = Rules.parse("""
    concept a
    concept b
    concept c: {x, y, z}
    given g
    a -> b
    g -> c = x
    b <-> c = y
    a or c != z @ hard
    g
""")


def mixed_rows(rows):
    rng = np.random.default_rng(0)
    a, b, g = rng.random((3, rows)) < 0.6
    return {"a": a, "b": b, "g": g, "c": rng.integers(3, size=rows)}


def test_a_condensed_pseudo_likelihood_is_the_same_function(monkeypatch):
    monkeypatch.setattr(
        "mlnood.mln.pseudo.working_blocks", lambda rows, _: [slice(9), slice(9, rows)]
    )
    mln = MLN(MIXED)
    whole = mln.likelihood(mln.count(mixed_rows(200), "pseudo"), "pseudo")
    condensed, weights = whole.condensed(), np.array([0.5, -1, 2, np.inf, 0.3])
    assert condensed.evaluate(weights)[0] == pytest.approx(whole.evaluate(weights)[0])
    np.testing.assert_allclose(condensed.evaluate(weights)[1], whole.evaluate(weights)[1])
    np.testing.assert_allclose(condensed.curvature(weights), whole.curvature(weights), atol=1e-9)


def test_the_score_variance_sums_each_rows_squared_gradient():
    mln, rows = MLN(MIXED[:3]), mixed_rows(40)
    weights, gradients = np.array([0.5, -1, 2]), []
    for row in range(40):
        counts = mln.count({name: column[[row]] for name, column in rows.items()}, "pseudo")
        gradients.append(mln.likelihood(counts, "pseudo").evaluate(weights)[1])
    found = mln.likelihood(mln.count(rows, "pseudo"), "pseudo").score_variance(weights)
    np.testing.assert_allclose(found, np.transpose(gradients) @ gradients)


def covered(rules, draw_weights, rows, data_sets):
    hits = []
    for seed in range(data_sets):
        planted = torch.tensor(draw_weights(np.random.default_rng(seed)))
        data = MLN(rules.with_weights(planted)).sample(rows, seed)
        low, high = posterior(rules, data, likelihood="pseudo", draws=300, **QUICK).interval(0.9)
        hits += ((low < planted) & (planted < high)).tolist()
    return np.mean(hits)


def test_pseudo_likelihood_intervals_cover_with_many_rows():
    names = [f"x{i}" for i in range(6)]
    lines = [*(f"concept {name}" for name in names), *map(" <-> ".join, combinations(names, 2))]
    rules = Rules.parse("\n".join(lines))
    assert 0.85 < covered(rules, lambda rng: rng.normal(0, 0.5, 15), 600, 25) < 0.95


def test_one_relational_world_is_as_wide_as_under_the_exact_likelihood():
    rules = Rules.parse("domain p: 0..399\nconcept s(p)\nconcept c(p)\ns(x) <-> c(x)")
    world = MLN(rules.with_weights([1])).sample(1)
    exact, pseudo = (
        posterior(rules, world, likelihood=each, **QUICK) for each in ("exact", "pseudo")
    )
    assert pseudo.sd.item() == pytest.approx(exact.sd.item(), rel=0.03)


def test_rules_that_are_never_broken_keep_their_lower_bound():
    rules = Rules.parse("concept a\nconcept b\nconcept c\na -> b\nb <-> c")
    data = MLN(rules.with_weights([20, 1])).sample(500)
    exact, pseudo = (
        posterior(rules, data, "normal", likelihood=each, chains=1) for each in ("exact", "pseudo")
    )
    assert pseudo.interval()[0][0] == pytest.approx(exact.interval()[0][0].item(), abs=1)
    assert pseudo.sd[1] == pytest.approx(exact.sd[1].item(), rel=0.15)


def test_a_costly_exact_likelihood_gives_way_unless_it_is_asked_for(monkeypatch):
    monkeypatch.setattr("mlnood.bayes.observed._COSTLY_PASS", -1)
    assert not posterior(MIXED, mixed_rows(200), **QUICK).exact
    assert posterior(MIXED, mixed_rows(200), likelihood="exact", **QUICK).exact
    assert posterior(MIXED, mixed_rows(20), **QUICK).exact  # too few rows for a good adjustment


def test_an_old_pseudo_likelihood_run_is_not_trusted(tmp_path, monkeypatch):
    posterior(MIXED, mixed_rows(200), likelihood="pseudo", **QUICK).save(path := tmp_path / "old")
    with monkeypatch.context() as released:
        state = storage.load(path, "posterior")
        released.setattr("mlnood.migrations.current_format", lambda kind: 1)
        storage.save(path, "posterior", state)
    assert "too narrow" in Posterior.load(path).problems[0]


LABELLED = Rules.parse("concept a\nconcept b\na <-> b")


def labelled_rows(rows=600):
    """The logits are twice the true log-likelihood ratios, so their temperature is 2."""
    truth, rng = MLN(LABELLED.with_weights([1.5])).sample(rows), np.random.default_rng(0)
    data = {f"{name}_labels": labels for name, labels in truth.items()}
    for name, labels in truth.items():
        data[f"{name}_logits"] = 2 * rng.normal(2 * labels.numpy() - 1, 2**0.5)
    return data


@pytest.mark.parametrize("likelihood", ["exact", "pseudo"])
def test_labels(likelihood, tmp_path):
    data, settings = labelled_rows(), {"objective": "labels", "likelihood": likelihood}
    post = posterior(LABELLED, data, "normal", chains=1, draws=200, warmup=30, **settings)
    fitted = MLN(LABELLED).fit(data, likelihood, objective="labels")
    assert post.samples.shape == (1, 200, 1) and "the labels of 600 rows" in str(post)
    assert post.mean.item() == pytest.approx(fitted.weights.item(), abs=0.05)
    assert post.sd.item() == pytest.approx(0.125, abs=0.04)
    assert post.inverse_temperatures["a"].mean() == pytest.approx(0.5, abs=0.1)
    post.save(tmp_path / "labels")
    temperatures = Posterior.load(tmp_path / "labels").mln().temperatures
    assert temperatures == pytest.approx(fitted.temperatures, rel=0.05)
    with pytest.raises(SettingError, match="model of the rows"):
        post.check(data)


def test_labels_in_groups():
    data = labelled_rows() | {"camera": np.arange(600) % 2}
    data["a_logits"] *= 1 + 3 * data["camera"]
    post = posterior(LABELLED, data, group="camera", objective="labels", **QUICK)
    first, second = (post.groups[camera].mln().temperatures["a"] for camera in (0, 1))
    assert 2.5 < second / first < 6 and not post.differences().records()


def test_rules_that_are_grounded_by_their_evidence(monkeypatch):
    data = mixed_rows(200)
    expected = posterior(MIXED[:3], data, **QUICK)
    monkeypatch.setattr("mlnood.mln.inference.calls.Inference.needs_evidence", True)
    found = posterior(MIXED[:3], data, **QUICK)
    torch.testing.assert_close(found.samples, expected.samples, atol=1e-3, rtol=0)


def test_a_discovery_is_judged_on_rows_that_did_not_choose_it():
    rules = Rules.parse("concept a\nconcept b\nconcept c\nconcept d\na -> b\nc -> d")
    found = discover(rules[:0], MLN(rules.with_weights([4, 4])).sample(2000))
    post = posterior(found, **QUICK)
    findings = [place for finding in found.findings for place in finding.places]
    assert post.rows == found.held_out.rows < 2000 and post.free.all()
    assert findings and post.supported[findings].all()

    # Where the second rule is no more, the weights that were fitted beside it must not prop it up.
    later = posterior(found, MLN(rules.with_weights([4, 0])).sample(500, 1), **QUICK)
    assert [later.supported[at].item() for at in findings] == [
        "a" in found.rules[at].text.replace("and", "").split() for at in findings
    ]
    with pytest.raises(SettingError, match="held no rows out"):
        posterior(replace(found, held_out=None))


def test_numbers_and_given_facts_in_groups():
    rules = Rules.parse("number speed\ngiven wet\nwet -> speed < 50")
    rng = np.random.default_rng(0)
    wet, site = rng.random((2, 4000)) < 0.5
    slow = rng.random(4000) < np.where(wet & site, 0.9, 0.5)
    data = {"wet": wet, "speed": np.where(slow, 30.0, 70.0), "site": site * 1}
    post = posterior(rules, data, group="site", **QUICK)
    means = [post.groups[name].mean.item() for name in (0, 1)]
    assert means == pytest.approx([0, np.log(9)], abs=0.25)
    assert post.check(data).p_values > 0.1


SCENE_RULES = Rules.parse("""
    domain box: detections
    wide: width(b) > 15
    never: width(b) > 0 @ hard
""")


def boxes(images, copies, share_wide=0.8):
    """Each image holds so many copies of one box, which say no more than the one does."""
    rng = np.random.default_rng(0)
    wide, real = (rng.random((2, images)) < [[share_wide], [0.7]]).repeat(copies, 1)
    corner = np.zeros(len(wide))
    table = {"image": np.arange(images).repeat(copies), "x1": corner, "y1": corner}
    table |= {"x2": 10.0 + 10 * wide, "y2": corner + 10}
    return table, {"score": corner + 0.7, "real_labels": real}


@pytest.mark.parametrize("objective", ["likelihood", "labels"])
def test_scenes_count_each_image_once(objective):
    found = []
    for copies in 1, 4:
        table, labels = boxes(300, copies)
        table |= labels if objective == "labels" else {}
        found.append(posterior(SCENE_RULES, table, objective=objective, **QUICK))
        fitted = MLN(SCENE_RULES).fit(table, objective=objective)
        assert found[-1].mean[0] == pytest.approx(fitted.weights[0].item(), abs=0.05)
        assert found[-1].mln().temperatures.keys() == fitted.temperatures.keys()
    assert found[1].sd[0] == pytest.approx(found[0].sd[0].item(), rel=0.15)
    assert "300 rows" in str(found[1])


def test_scenes_are_grouped_by_a_column_of_the_image():
    day, night = boxes(100, 2)[0], boxes(100, 2, share_wide=0.3)[0]
    night["image"] = night["image"] + 100
    both = {name: np.concatenate([day[name], night[name]]) for name in day}
    both["shift"] = np.repeat(["day", "night"], 200)
    by_column = posterior(SCENE_RULES, both, group="shift", **QUICK)
    by_name = posterior(SCENE_RULES, {"day": day, "night": night}, **QUICK)
    assert torch.equal(by_column.groups["night"].samples, by_name.groups["night"].samples)
    with pytest.raises(Error, match="shift"):
        posterior(SCENE_RULES, both | {"shift": np.tile(["day", "night"], 200)}, group="shift")


def test_scenes_in_groups():
    sets = {"day": boxes(300, 2)[0], "night": detections(boxes(300, 2, share_wide=0.3)[0])}
    post = posterior(SCENE_RULES, sets | {"day": detections(sets["day"])}, chains=1, draws=200)
    assert post.contrast("day", "night").differs.tolist() == [True]
    assert len(post.groups["day"].mln().score(sets["day"])) == 300
    for call in post.score, post.explain, post.check, post.loo:
        with pytest.raises(Error, match="rules about detections has no checks"):
            call(sets["day"])
