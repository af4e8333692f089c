"""Small cases with known answers, and how the calls treat their data."""

import json
import math
import pickle

import networkx
import numpy as np
import polars
import pytest
import torch

import mlnood
from mlnood import MLN, Detector, Rules
from mlnood.errors import DataError, RuleError, SettingError, TooWideError

SIGNS = "concept class: {stop, ahead}\nconcept color: {red, blue}\nclass = stop <-> color = red"
SMOKERS = """\
given friends(person, person)
concept smokes(person)
concept cancer(person)
smokes(p) -> cancer(p) @ 1.5
friends(p, q) -> (smokes(p) <-> smokes(q)) @ 0.3
"""
ROW = {"class_probs": [[0.4, 0.6]], "color_probs": [[0.9, 0.1]]}


def mln(text):
    return MLN(Rules.parse(text))


def exactly(value):
    return pytest.approx(value, abs=1e-9)


def signs(rows, sharpness=1.0):
    """Calibrated outputs of two networks, made too sure by a factor, with labels."""
    rng = np.random.default_rng(0)
    truth = {"class": rng.integers(2, size=rows)}
    truth["color"] = truth["class"] ^ (rng.random(rows) < 1 / (1 + math.exp(2)))
    data = {}
    for name, labels in truth.items():
        log_odds = 2 * (2 * labels - 1 + rng.normal(size=rows))
        data[f"{name}_logits"] = sharpness * np.stack([0 * log_odds, log_odds], 1)
        data[f"{name}_labels"] = labels
    return data


def test_a_sure_colour_corrects_an_unsure_class():
    found = mln(SIGNS + " @ 2").infer(ROW)
    assert found["class_probs"][0, 0] == exactly(0.7330340405)
    assert (found["class"].item(), found["color"].item(), found.exact) == (0, 0, True)
    assert found.wrong["class"].item() == exactly(0.7330340405)
    assert found.to_frame()["class", "color"].row(0) == ("stop", "red")
    assert "Solved 1 row exactly" in repr(found)
    assert mln(SIGNS + " @ 2").log_partition(ROW) == exactly(math.log(0.42 * math.e**2 + 0.58))


def test_the_largest_marginals_need_not_be_a_possible_world():
    model = mln("domain i: 1..3\nconcept x(i)\ncount(x(k) for k in i) = 1 @ hard")
    row = {"x_logits": [[0, 0.1, 0]]}
    assert model.infer(row)["x"].tolist() == [[0, 1, 0]]
    assert model.infer(row, best="marginal")["x"].tolist() == [[0, 0, 0]]


def test_the_karate_club():
    model = mln("domain person: 0..33\n" + SMOKERS)
    friends = networkx.to_numpy_array(networkx.karate_club_graph(), weight=None)
    row = {"friends": friends[None], "smokes": [[1, *[math.nan] * 32, 0]]}
    found = model.infer(row)
    assert found.exact
    assert found["smokes_probs"][0, [1, 16]].tolist() == exactly([0.1948954296, 0.4057028705])
    assert found["cancer_probs"][0, 1] == exactly(0.5618938140)
    assert model.probability("cancer(1)", given=row) == exactly(0.5618938140)
    assert model.marginals(given=row)["smokes"][16] == exactly(0.4057028705)


def test_evidence_narrows_a_query():
    model = mln("domain p: 1..23\nconcept f(p, p)\nconcept s(p)\nf(x, y) -> (s(x) <-> s(y)) @ 1")
    assert model.probability("s(1)", given="not f(x, y)") == exactly(0.5)


def test_rules_too_large_to_ground_are_fitted_and_inferred_by_joins():
    """A hundred million groundings, of which the chain of 100 links leaves a few."""
    rules = Rules.parse(
        "domain p: 0..99\ngiven link(p, p)\nconcept on(p)\n"
        "link(w, x) and link(x, y) and link(y, z) -> (on(w) <-> on(z))"
    )
    with pytest.raises(RuleError, match="past the limit"):
        rules.ground()
    row = {"link": np.eye(100, k=1)[None], "on": [[1, *[math.nan] * 99]]}
    truth = MLN(rules.with_weights([1]))
    assert truth.infer(row)["on_probs"][0, 6] == exactly((1 + math.tanh(0.5) ** 2) / 2)
    worlds = truth.sample(30, given=row)
    for method in "exact", "pseudo":
        assert MLN(rules).fit(worlds, method).weights.item() == pytest.approx(1, abs=0.15)


def test_the_choice_of_likelihood_counts_the_patterns_of_masks():
    model = mln("domain o: 1..8\nconcept k(o): 0..4\nk(x) = 1\nk(x) = k(y)")
    rng = np.random.default_rng(0)
    data = {"k": rng.integers(5, size=(300, 8)), "o_mask": rng.random((300, 8)) < 0.5}
    assert model.fit(data).fit_result.method == "pseudo"
    data["o_mask"][:] = [True] * 7 + [False]
    assert model.fit(data).fit_result.method == "exact"


def test_too_many_open_groundings_are_refused_at_once():
    model = mln("domain p: 1..90\ngiven g(p)\nconcept f(p, p)\nf(w, x) or f(y, z) @ 1")
    with pytest.raises(TooWideError, match="leaves more than 20,000,000 groundings"):
        model.infer({"g": np.ones((1, 90))})


def test_numbers_are_evidence_too():
    model = mln("number speed\nconcept fast\nspeed > 100 -> fast @ 2")
    assert model.infer({"speed": [110, 90]})["fast_probs"].tolist() == exactly([0.880797078, 0.5])
    kept = 1 - 0.8413447461 * (1 - math.exp(-2))  # the speed is above 100 with that probability
    found = model.infer({"speed": [110], "speed_std": [10], "fast_probs": [0.3]})
    assert found["fast_probs"].item() == exactly(0.3 / (0.3 + 0.7 * kept))
    surprise = model.surprise({"speed": [110], "fast": [False]})
    assert surprise["speed"].item() == surprise["fast"].item() == exactly(math.log(1 + math.exp(2)))


def test_data_with_none_of_the_columns_is_refused_beside_numbers_too():
    with pytest.raises(mlnood.Error, match="no column"):
        mln("number speed\nconcept fast\nspeed > 100 -> fast @ 2").infer({"velocity": [110.0]})


def test_many_rules_between_two_wide_concepts_share_one_plan():
    lines = [f"code in {{{a}, {a + 1}}} -> town = {a // 2} @ 9" for a in range(0, 1500, 6)]
    model = mln("concept code: 0..1499\nconcept town: 0..749\n" + "\n".join(lines))
    rows = {"code": np.arange(0, 300, 6), "town": np.full(50, np.nan)}
    found = model.infer(rows)
    assert found.engine == "variable elimination"
    assert found["town"].tolist() == list(range(0, 150, 3))
    surprise = model.surprise({"code": [0, 0], "town": [0, 1]})["town"]
    assert surprise.tolist() == exactly(np.log1p(749 * np.exp(-9)) + np.array([0, 9]))


def test_log_prob_and_surprise_take_a_doubtful_number_at_its_value():
    model, rows = mln("number x\n-1 < x < 1 @ 3"), {"x": [0.0], "x_std": [3.0]}
    assert model.log_prob(rows).item() == exactly(-np.log1p(2 * np.exp(-3)))
    assert model.surprise(rows)["x"].item() == exactly(np.log1p(2 * np.exp(-3)))


def test_observed_values_are_certain_unless_they_may_be_wrong():
    model, row = mln(SIGNS + " @ 6"), {"class": ["stop"], "color_probs": [[0.01, 0.99]]}
    assert model.infer(row).wrong["class"].item() == 0
    found = model.infer(row, error_rate=0.1)
    stop, ahead = 0.9 * (0.01 + 0.99 * math.exp(-6)), 0.1 * (0.99 + 0.01 * math.exp(-6))
    assert found.wrong["class"].item() == exactly(ahead / (ahead + stop))
    assert found["class"].item() == 1


@pytest.mark.parametrize("rows", [1, 100])
def test_sure_outputs_that_clash_with_a_hard_rule_keep_their_precision(rows):
    logits = {"class_logits": [[0, -200.0]], "color_logits": [[-201.0, 0]]}
    data = {name: torch.tensor(each).repeat(rows, 1) for name, each in logits.items()}
    found = mln(SIGNS + " @ hard").infer(data)
    assert found["class_probs"][0, 1].item() == pytest.approx(1 / (1 + math.exp(-1)))
    agreeing = data | {"color_logits": torch.tensor([[0, 0.0]]).repeat(rows, 1)}
    agreeing["class_logits"] = agreeing["class_logits"] / 5
    assert mln(SIGNS + " @ hard").infer(agreeing).wrong["class"][0].log() == pytest.approx(-40)


def test_an_impossible_row_is_marked_and_the_others_are_answered():
    model = mln(SIGNS + " @ hard\nconcept lit\ncolor = red -> lit @ 1")
    with pytest.warns(UserWarning, match="For 1 row, no world was found"):
        found = model.infer({"class": ["stop", "stop"], "color": ["blue", "red"]})
    assert found.consistent.tolist() == [False, True]
    assert found["lit_probs"].tolist() == exactly([0.5, 0.7310585786])
    assert not found.trusted


def test_labels_recover_the_weight_and_the_temperatures():
    model = mln(SIGNS).fit(signs(6000, sharpness=3), objective="labels")
    assert model.weights.item() == pytest.approx(2, abs=0.15)
    assert model.temperatures == pytest.approx({"class": 3, "color": 3}, rel=0.1)
    expected = model.infer(ROW)["class_probs"]
    for twin in MLN.from_state(model.state()), pickle.loads(pickle.dumps(model)), model.copy():
        assert torch.equal(twin.infer(ROW)["class_probs"], expected)


def test_a_saved_detector_keeps_the_temperatures(tmp_path):
    model = mln(SIGNS).fit(signs(300, sharpness=3), objective="labels")
    Detector(model).fit(signs(300)).save(tmp_path / "a.mlnood")
    assert Detector.load(tmp_path / "a.mlnood").mln.temperatures == model.temperatures


def test_files_and_chunks_give_the_same_answer(tmp_path):
    model, data = mln(SIGNS + " @ 2"), signs(40_000)
    for part in 0, 1:
        np.savez(tmp_path / f"{part}.npz", **{k: np.split(v, 2)[part] for k, v in data.items()})
    files, last = mlnood.load(tmp_path), {name: column[-3:] for name, column in data.items()}
    for source in data, files:
        torch.testing.assert_close(
            model.infer(source)["color_probs"][-3:], model.infer(last)["color_probs"]
        )
        torch.testing.assert_close(model.log_prob(source)[-3:], model.log_prob(last))
        torch.testing.assert_close(
            model.surprise(source)["class"][-3:], model.surprise(last)["class"]
        )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.infer({"logits": [[0, 1]]}), DataError, "class_logits"),
        (lambda m: m.infer(ROW, method="gibbs"), SettingError, "auto, exact, approximate"),
        (lambda m: m.infer(ROW, error_rate=1), SettingError, "error_rate"),
        (lambda m: m.surprise({"class": ["stop"]}), DataError, "no column for concept 'color'"),
        (lambda m: m.marginals(given=signs(2)), DataError, "one row, not 2"),
        (lambda m: m.fit(ROW, objective="labels"), DataError, "class_labels, color_labels"),
        (
            lambda m: m.fit(ROW | {"class_labels": [""]}, objective="labels"),
            DataError,
            "nothing to",
        ),
        (lambda m: m.fit(m.count(ROW), objective="labels"), SettingError, "not their counts"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(mln(SIGNS + " @ 2"))


def test_the_commands(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = signs(500)
    (tmp_path / "a.rules").write_text(SIGNS)
    np.savez("a.npz", id=np.arange(500), **data)
    cli("fit", "a.rules", "a.npz", "-o", "a.mlnood")
    found = Detector.load("a.mlnood").mln.infer(data)

    done = cli("infer", "a.mlnood", "a.npz", "-o", "out.csv", "--keep", "id", "--json")
    assert json.loads(done.out)["table"] == found.records()
    written = polars.read_csv("out.csv")
    assert written["id"].to_list() == list(range(500))
    assert written["class"].to_list() == found.to_frame()["class"].to_list()
    np.testing.assert_allclose(written["class_probs_stop"], found["class_probs"][:, 0])
    assert mlnood.load("out.csv").has(found.concepts[0])

    done = cli(
        "infer", "a.rules", "a.npz", "-o", "out.npz", "--fit", "a.npz", "--objective", "labels"
    )
    assert "Temperatures" in done.err
    assert np.load("out.npz")["color_probs"].shape == (500, 2)

    line = json.loads(cli("eval", "a.mlnood", "--id", "a.npz", "--json").out)["accuracy"]["table"][
        0
    ]
    assert line["errors before"] == (data["class_logits"].argmax(1) != data["class_labels"]).sum()
    assert line["errors after"] == (found["class"].numpy() != data["class_labels"]).sum()
    assert line["errors after"] < line["errors before"]
    assert "accuracy after" in cli("eval", "a.mlnood", "--id", "a.npz", "--ood", "a.npz").out

    np.savez("odd.npz", **data | {"color_labels": data["color_labels"] - 1})
    done = cli("eval", "a.mlnood", "--id", "odd.npz", "--ood", "a.npz")
    assert (done.status, "AUROC" in done.out, "No accuracy" in done.err) == (0, True, True)


@pytest.mark.parametrize("rows", [1, 100])
def test_autograd_modes_change_nothing(rows):
    model, data = mln(SIGNS + " @ 2"), {k: torch.tensor(v) for k, v in signs(rows).items()}
    with torch.inference_mode():
        first = model.infer(data)["class_probs"]
    data["class_logits"].requires_grad_()
    assert torch.equal(model.infer(data)["class_probs"], first)


def test_a_cluster_gives_the_same_answers():
    distributed = pytest.importorskip("distributed")
    model, data = mln(SIGNS), signs(200)
    options = {"processes": False, "n_workers": 1, "protocol": "inproc", "dashboard_address": None}
    with distributed.Client(**options) as client:
        remote = mlnood.load(data, client=client)
        weights = model.fit(remote, objective="labels").weights
        torch.testing.assert_close(dict(model.infer(remote)), dict(model.infer(data)))
        torch.testing.assert_close(model.surprise(remote), model.surprise(data))
        torch.testing.assert_close(model.log_prob(remote), model.log_prob(data))
    torch.testing.assert_close(model.fit(data, objective="labels").weights, weights)


def test_traffic_signs_are_corrected(shared_data):
    folder = shared_data / "gtsrb"
    model, test = MLN(Rules.shipped("gtsrb")).fit(folder / "val.npz"), np.load(folder / "test.npz")
    found, labels = model.infer(folder / "test.npz"), torch.tensor(test["class_labels"])
    is_wrong, doubt = found.predicted["class"] != labels, found.wrong["class"]
    assert (found["class"] != labels).sum() <= 195
    assert mlnood.evaluate(doubt[~is_wrong], doubt[is_wrong]).auroc >= 0.992


def test_best_worlds_keep_the_road_requirements(cli, shared_data):
    model = mln(cli("convert", shared_data / "mln/road_r.cnf").out)
    found = model.infer({"x_logits": np.random.default_rng(0).normal(0, 3, (1000, 41))})
    assert (len(model.rules), found.exact) == (243, True)
    assert not model.violations({"x": found["x"]}, "hard").any()
