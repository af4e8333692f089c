import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from peer import pytorch_ood
from scipy import stats
from signs import HEAD, RULES, signs

import mlnood
from mlnood import MLN, Detector, Rules, storage
from mlnood.baselines import BASES, KNN, Live
from mlnood.detector import fitting
from mlnood.metrics import auroc

rules = Rules.parse(RULES)
VAL, TRAIN, TEST = signs(1000, 0), signs(1000, 1), signs(1000, 2)
PAINTED, NOISE = signs(200, 3, "painted"), signs(200, 4, "noise")
OBSERVED = {
    "class": VAL["class_logits"].argmax(1),
    "color": VAL["color_logits"].argmax(1),
    "lit": VAL["lit_logits"] > 0,
}


def without(data, *keys):
    return {key: array for key, array in data.items() if key not in keys}


def rows(data, which):
    return {key: array[which] for key, array in data.items()}


@pytest.fixture(scope="module")
def detector():
    return Detector(rules).fit(VAL, train=TRAIN, head=HEAD)


def test_the_fusion_finds_what_each_part_misses(detector):
    result = detector.compare(TEST, {"painted": PAINTED, "noise": NOISE})
    assert list(result.results) == [
        "energy",
        "pattern",
        "vim",
        "joint",
        "all bases",
        "rules",
        "fusion",
    ]
    assert result.results["energy"]["painted"].auroc < 0.6
    assert result.results["rules"]["painted"].auroc > 0.95
    assert min(found.auroc for found in result.results["fusion"].values()) > 0.97
    assert result.drift.flagged == detector.predict(TEST).double().mean()
    assert "FPR95" in str(result) and "<table" in result._repr_html_()
    assert json.loads(result.to_json())["mean"]["fusion"]["auroc"] == result.mean()


def test_calls_agree_on_the_data_s_device_and_change_nothing(device):
    val, test = ({k: torch.tensor(v, device=device) for k, v in d.items()} for d in (VAL, TEST))
    before, random = copy.deepcopy([val, test]), torch.get_rng_state()
    detector = Detector(rules).fit(val, head=HEAD)
    score, p_value, outlier = detector.assess(test, alpha=0.1)
    assert {x.device.type for x in (score, p_value, outlier)} == {device}
    assert torch.equal(score, detector.score(test))
    assert torch.equal(p_value, detector.p_value(test))
    assert torch.equal(outlier, p_value <= 0.1)
    scored = detector.scored(test)
    assert torch.equal(scored.scores, score.cpu()) and torch.equal(
        scored.flagged(0.1), outlier.cpu()
    )
    torch.testing.assert_close(scored.by_part(True), detector.parts(test, True), check_device=False)
    assert torch.allclose(detector.score(rows(test, slice(1))), score[:1], rtol=1e-3)
    assert torch.allclose(detector.score(TEST), score.cpu(), rtol=1e-2)
    assert detector.explain(test, top=1)[0].score == pytest.approx(score.max().item(), rel=1e-3)
    assert detector.refined(test, "rtl").p_value.device.type == device
    assert not detector.calibrate(test).drift(test)
    torch.testing.assert_close([val, test], before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize(
    ("data", "settings", "parts"),
    [
        (without(VAL, "features"), {}, "energy pattern rules"),
        (without(VAL, "class_labels"), {}, "energy pattern vim joint rules"),
        (OBSERVED, {}, "rules"),
        (OBSERVED | {"features": VAL["features"]}, {}, "mahalanobis_unit rules"),
        (VAL, {"base": None}, "rules"),
        (VAL, {"method": "paper"}, "energy rules"),
        (VAL, {"rules": None}, "energy pattern vim joint"),
        ({"features": VAL["features"]}, {"rules": None}, "mahalanobis_unit"),
        ({"lit_logits": VAL["lit_logits"]}, {"rules": None}, "ensemble"),
        ({"class_probs": np.eye(6)[OBSERVED["class"]]}, {"rules": None}, "msp pattern"),
        ({f"{k}_logits": VAL["class_logits"] for k in "ab"}, {"rules": None}, "pattern"),
    ],
)
def test_the_default_uses_what_the_data_offers(data, settings, parts):
    found = Detector(**{"rules": rules} | settings).fit(rows(data, slice(200))).parts(data, True)
    assert list(found) == parts.split()
    assert all(part.isfinite().all() for part in found.values())


def test_training_rows_teach_what_they_can():
    detector = Detector(rules).fit(VAL, train=without(TRAIN, "color_logits"))
    assert "Cross-fitted pattern, joint on" in str(detector)


def test_every_base_works_by_name_and_reloads(tmp_path):
    of_networks = [name for name in BASES if name != "neighbours"]
    detector = Detector(None, of_networks).fit(rows(VAL, slice(100)), train=PAINTED, head=HEAD)
    detector.save(tmp_path / "model")
    assert torch.equal(Detector.load(tmp_path / "model").score(NOISE), detector.score(NOISE))


def test_the_paper_s_score_is_the_hard_reading_less_log_survival():
    detector = Detector(rules, "energy", method="paper").fit(VAL)
    energy, hard = detector.parts(PAINTED).values()
    law = stats.genextreme(*stats.genextreme.fit(detector.parts(VAL)["energy"].numpy()))
    assert torch.equal(hard, MLN(rules).fit(VAL).score(PAINTED, "hard"))
    expected = hard.numpy() - law.logsf(energy.numpy())
    assert detector.score(PAINTED).numpy() == pytest.approx(expected, rel=0.05, abs=0.01)


@pytest.mark.parametrize("base", [None, "energy"])
def test_the_strict_reading_flags_every_broken_rule(base):
    detector = Detector(rules, base, reading="strict").fit(VAL)
    broken = MLN(rules).score(TEST, "strict").bool()
    scores = detector.score(TEST)
    assert scores[broken].min() > scores[~broken].max()
    assert detector.predict(TEST, alpha=0.002)[broken].all()


def test_given_weights_are_kept():
    mln = MLN(rules)
    mln.weights = [1, 2, 3, 4]
    detector = Detector(mln, None, reading="expected").fit(VAL)
    assert detector.mln.weights.tolist() == [1, 2, 3, 4]
    assert torch.equal(detector.score(TEST).argsort(), mln.score(TEST).argsort())


def test_a_broken_hard_rule_scores_high_but_finitely():
    detector = Detector(rules.with_weights([np.inf] * 4), None).fit(VAL)
    assert detector.score(PAINTED).isfinite().all()
    assert auroc(detector.score(TEST), detector.score(PAINTED)) > 0.95


@pytest.mark.parametrize(
    ("size", "settings"),
    [(20, {}), (20, {"base": None, "reading": "hard"})],
)
def test_p_values_are_honest_on_small_data(size, settings):
    fits = [Detector(rules, **settings).fit(signs(size, seed)) for seed in range(10, 22)]
    assert np.mean([fit.predict(TEST, alpha=0.1).double().mean() for fit in fits]) < 0.125


@pytest.mark.parametrize("size", [1, 2, 4, 5])
def test_a_few_rows_flag_nothing_and_say_so(size):
    detector = Detector(rules).fit(signs(size, 0))
    with pytest.warns(UserWarning, match="at least 19"):
        score, p_value, outlier = detector.assess(NOISE)
    assert score.isfinite().all() and p_value.min() >= 1 / (size + 1) and not outlier.any()


@pytest.mark.parametrize("case", ["alone", "twice", "overlap", "sorted", "frames", "sampled"])
def test_rows_that_were_learned_from_do_not_spoil_p_values(case, monkeypatch):
    data, train = VAL, {"twice": dict(VAL), "overlap": signs(2000, 1)}.get(case)
    if case == "overlap":
        train = {key: np.concatenate([train[key], VAL[key]]) for key in train}
    if case == "sorted":
        data = rows(VAL, VAL["class_labels"].argsort())
    if case == "frames":
        data = rows(VAL, np.arange(400).repeat(5))
    if case == "sampled":
        monkeypatch.setattr(fitting, "MANY", 300)
    detector = Detector(None, KNN(k=1)).fit(data, train=train)
    rate = detector.predict(TEST, alpha=0.1).double().mean()
    assert (0.02 if case == "frames" else 0.06) < rate < 0.13


def test_calibrating_on_training_rows_changes_nothing(detector):
    with pytest.warns(UserWarning, match="learned from"):
        again = copy.copy(detector).calibrate(TRAIN)
    assert torch.equal(again.p_value(TEST), detector.p_value(TEST))


@pytest.mark.parametrize("reading", ["expected", "map", "hard"])
def test_explanations_are_exact_at_both_levels(reading):
    detector = Detector(rules, "energy", reading=reading).fit(VAL)
    explained = detector.explain(PAINTED)
    assert [each.score for each in explained] == pytest.approx(detector.score(PAINTED).tolist())
    for each in explained[:20]:
        assert sum(part.contribution for part in each.parts) + each.rest == pytest.approx(
            each.score
        )
        terms = sum(term.contribution for term in each.rules.terms) + each.rules.repair_cost
        assert terms == pytest.approx(each.parts[-1].raw, rel=1e-5)
    frame = detector.explain(PAINTED, rows=[7]).to_frame()
    assert frame["contribution"].sum() == pytest.approx(explained[7].score)
    assert "highest scores of 200" in str(explained)


def test_a_blue_stop_sign_is_explained(detector):
    data = rows(TEST, TEST["class_labels"] == 0)
    data["color_logits"][3] = [0, 3, -3]
    explained = detector.explain(data, rows=3)
    assert "Row 3" in str(explained) and "stop_is_red" in str(explained)
    assert "Row 3" in explained._repr_html_() and "stop_is_red" in explained._repr_html_()
    assert "color = red would satisfy the rules" in explained[0].reason
    assert json.loads(explained.to_json())["rows"][0]["broken"][0]["label"] == "stop_is_red"


def test_saving_pickling_and_threads_give_identical_results(detector, tmp_path):
    detector.save(tmp_path / "model")
    twins = [Detector.load(tmp_path / "model"), pickle.loads(pickle.dumps(detector))]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda twin: twin.assess(TEST), twins * 4))
    torch.testing.assert_close(found, [detector.assess(TEST)] * 8, rtol=0, atol=0)
    assert twins[0].notes() == detector.notes()


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state["fusion"]["tails"][0][1].update(knots={}),
        lambda state: state["fusion"]["tails"].pop(),
        lambda state: state["bases"][1][1]["fitted"].pop("means"),
        lambda state: state["ranks"].update(p_values=torch.ones(2)),
    ],
)
def test_a_misshapen_model_is_refused_when_opened(detector, damage, tmp_path):
    state = copy.deepcopy(detector.state())
    damage(state)
    storage.save(tmp_path / "model", "detector", state)
    with pytest.raises(mlnood.Error, match="damaged"):
        Detector.load(tmp_path / "model")


def test_own_bases_are_fitted_as_copies_and_saved_as_columns(tmp_path):
    class Centre:
        def fit(self, data):
            self.mean = data["features"].mean(0)

        def score(self, data):
            return (data["features"] - self.mean).norm(dim=1)

    own = Centre()
    detector = Detector(rules, {"mine": own}).fit(VAL)
    assert not hasattr(own, "mean")
    detector.save(tmp_path / "model")
    column = TEST | {"mine_score": detector.parts(TEST)["mine"]}
    again = Detector.load(tmp_path / "model", base={"mine": detector.bases["mine"].detector})
    for scores in (Detector.load(tmp_path / "model").score(column), again.score(TEST)):
        assert torch.equal(scores, detector.score(TEST))


def test_pytorch_ood_works_in_both_directions():
    peer = pytorch_ood() or pytest.skip("pytorch-ood is not installed")
    theirs, ours = (Detector(None, b).fit(VAL) for b in (peer.Mahalanobis(None), "mahalanobis"))
    assert (theirs.p_value(TEST) - ours.p_value(TEST)).mean().abs() < 0.02
    assert stats.spearmanr(theirs.score(NOISE), ours.score(NOISE)).statistic > 0.99
    loader = [(torch.tensor(VAL["class_logits"]), torch.tensor(VAL["class_labels"]))]
    live = Live(Detector(), torch.nn.Identity()).fit(loader)
    assert auroc(*(live(torch.tensor(data["class_logits"])) for data in (TEST, NOISE))) > 0.95


@pytest.mark.parametrize("name", ["ASH", "SCALE", "ReAct"])
def test_pytorch_ood_s_detectors_of_feature_maps_work_as_bases(name):
    peer = pytorch_ood() or pytest.skip("pytorch-ood is not installed")
    last_layer = torch.nn.Linear(12, 6)
    last_layer.load_state_dict({key: torch.tensor(array) for key, array in HEAD.items()})
    pooling = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), last_layer)
    fits = [
        Detector(None, getattr(peer, name)(None, head)).fit(VAL) for head in (last_layer, pooling)
    ]
    assert torch.allclose(fits[0].score(NOISE), fits[1].score(NOISE))
    assert auroc(fits[0].score(TEST), fits[0].score(NOISE)) > 0.8
    with pytest.raises(mlnood.Error, match="needs the network's inputs"):
        Detector(None, peer.RankFeat(None, pooling))


def test_missing_concepts_are_marginalised(detector, tmp_path):
    holed = copy.deepcopy(TEST)
    holed["class_logits"][::2] = np.nan
    with pytest.raises(mlnood.Error, match="class_logits"):
        detector.score(holed)
    detector.save(tmp_path / "model")
    lenient = Detector.load(tmp_path / "model", missing="marginalise")
    assert torch.allclose(lenient.score(holed)[1::2], detector.score(TEST)[1::2], rtol=1e-4)
    assert lenient.parts(holed, calibrated=True)["energy"][0] == 1
    assert lenient.predict(without(TEST, "color_logits")).double().mean() < 0.06
    fitted = Detector(rules, missing="marginalise").fit(holed)
    assert fitted.predict(TEST).double().mean() < 0.12
    assert auroc(fitted.score(TEST), fitted.score(PAINTED)) > 0.95


def test_absent_objects_do_not_count():
    random = np.random.default_rng(0)
    mask = random.random((300, 3)) < 0.6
    data = {"digit_logits": random.normal(0, 3, (300, 3, 4)), "slot_mask": mask}
    padded = data | {"digit_logits": np.where(mask[..., None], data["digit_logits"], np.nan)}
    detector = Detector(Rules.parse("domain slot: 0..2\nconcept digit(slot): 0..3\ndigit(s) > 0"))
    scores = detector.fit(padded).score(padded)
    assert scores.isfinite().all() and torch.equal(scores, detector.score(data))


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (lambda fitted: Detector(rules).score(TEST), "not fitted"),
        (lambda fitted: Detector(None, None), "at least one"),
        (lambda fitted: Detector(rules, method="papre"), "did you mean 'paper'"),
        (lambda fitted: Detector(rules, "enrgy").fit(VAL), "did you mean 'energy'"),
        (lambda fitted: Detector(rules, target="colour").fit(VAL), "did you mean 'color'"),
        (lambda fitted: Detector(rules, "react").fit(VAL), "head"),
        (lambda fitted: Detector(rules, "msp").fit(OBSERVED), "no confidence"),
        (lambda fitted: Detector().fit(OBSERVED), "needs a column such as"),
        (lambda fitted: Detector(rules, lambda d: d["lit_logits"].log()).fit(VAL), "is NaN"),
        (lambda fitted: fitted.score(without(TEST, "features")), "features"),
        (lambda fitted: fitted.predict(TEST, alpha=5), "between 0 and 1"),
        (lambda fitted: fitted.explain(TEST, rows=[1000]), "0 to 999"),
        (lambda fitted: fitted.compare(TEST, {}), "dictionary"),
        (lambda fitted: Detector(rules).fit(OBSERVED).refined(TEST), "features"),
    ],
)
def test_mistakes_are_named(detector, job, cause):
    with pytest.raises(mlnood.Error, match=cause):
        job(detector)
