"""A detector whose rows are images does all that one over other rows does."""

import json
import pickle
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import mlnood
from mlnood import MLN, Detector, Rules, detections
from mlnood.cli import main
from mlnood.sklearn import OutlierDetector

TEXT = """domain box: detections
concept kind(box): {person, helmet}
worn: kind(b) = helmet -> exists p: kind(p) = person and inside(b, p)
sure: score(b) > 0.9
"""
RULES = Rules.parse(TEXT)


def site(seed, images, loose=0.0, empty=0.0, odd=0.0):
    """A person and a helmet in each image, or no box. `odd` moves what is given for the image."""
    rng = np.random.default_rng(seed)
    shifts = rng.uniform(0, 100, (images, 1, 2))
    corners = np.array([[2.0, 1, 4, 3], [0, 0, 6, 20]]) + np.tile(shifts, 2)
    corners[rng.random(images) < loose, 0] += 30
    lines = {
        "image": np.repeat([f"{seed}-{image}" for image in range(images)], 2),
        "kind": ["helmet", "person"] * images,
        "score": rng.beta(60, 1, 2 * images),
        "blur_score": rng.normal(odd, 1, images).repeat(2),
    }
    lines |= dict(zip(["x1", "y1", "x2", "y2"], corners.reshape(-1, 4).T, strict=True))
    has_boxes = pl.Series(rng.random(images).repeat(2) >= empty)
    of_boxes = pl.col("kind", "score", "x1", "y1", "x2", "y2")
    return pl.DataFrame(lines).with_columns(pl.when(has_boxes).then(of_boxes))


def with_features(frame, shift=0.0):
    features = np.random.default_rng(len(frame)).normal(size=(len(frame) // 2, 4))
    features = features * [1, 1, 1, 0.1] + [5, 0, 0, shift]
    return frame.with_columns(features=features.repeat(2, 0))


USUAL, FRESH, LOOSE = site(0, 200), site(11, 200), site(2, 60, loose=1)


@pytest.fixture(scope="module")
def detector():
    return Detector(RULES).fit(USUAL)


@pytest.mark.parametrize("reading", ["expected", "map", "hard", "strict"])
def test_the_rules_part_is_their_reading(reading):
    fitted = Detector(RULES, reading=reading).fit(USUAL)
    assert fitted.mln.weights.tolist() == MLN(RULES).fit(USUAL).weights.tolist()
    raw = fitted.parts(FRESH)["rules"]
    assert torch.allclose(raw, fitted.mln.score(FRESH, reading))
    scored = fitted.scored(FRESH)
    assert (scored.scores[raw.argsort()].diff() >= 0).all()
    assert torch.equal(scored.scores, fitted.score(FRESH))
    assert torch.equal(scored.p_values, fitted.p_value(FRESH))


def false_alarms(draw, fits, **settings):
    """The mean share of fresh images that are flagged at 0.1, with its standard error."""
    fresh = detections(site(1000, 1500, **settings))
    fitted = (Detector(RULES).fit(draw(seed)) for seed in range(fits))
    rates = [float(each.predict(fresh, 0.1).double().mean()) for each in fitted]
    return np.mean(rates), np.std(rates) / fits**0.5


@pytest.mark.parametrize(
    ("images", "settings", "times", "least"),
    [
        (19, {}, 1, 0.05),
        (150, {"loose": 0.05}, 1, 0.08),
        (40, {"empty": 0.8}, 1, 0.04),
        (40, {"empty": 0.97}, 1, 0),
        (12, {}, 5, 0.03),
    ],
)
def test_false_alarms_keep_to_alpha(images, settings, times, least):
    def draw(seed):
        once = site(seed, images, **settings)
        return pl.concat(once.with_columns(pl.col("image") + f"/{copy}") for copy in range(times))

    rate, error = false_alarms(draw, 16, **settings)
    assert least <= rate <= 0.1 + 2 * error


def test_the_order_of_images_and_boxes_changes_nothing(detector):
    shuffled = Detector(RULES).fit(USUAL.sample(fraction=1, shuffle=True, seed=0))
    assert torch.allclose(shuffled.p_value(FRESH), detector.p_value(FRESH))


def test_fdr_finds_the_loose_helmets(detector):
    flagged = detector.predict(pl.concat([FRESH, LOOSE]), fdr=0.1)
    assert flagged[200:].double().mean() > 0.9
    assert flagged[:200].sum() <= 0.2 * flagged.sum()


def test_calibrating_on_copies_counts_them_once(detector):
    once = site(3, 19)
    thrice = pl.concat(once.with_columns(pl.col("image") + copy) for copy in "abc")
    again = Detector.from_state(detector.state()).calibrate(thrice)
    assert torch.equal(again.score(FRESH), detector.score(FRESH))
    assert again.p_value(LOOSE).min() == pytest.approx(1 / 20)


def test_drift_and_a_monitor(detector, tmp_path):
    assert not detector.drift(FRESH)
    assert detector.drift(site(4, 200, loose=0.3))
    monitor = detector.monitor()
    assert not monitor.update(FRESH)
    assert monitor.run_length == 1
    monitor.save(tmp_path / "watch")
    resumed = detector.resume_monitor(tmp_path / "watch")
    assert resumed.update(LOOSE)
    assert (resumed.moved, resumed.rows) == ("rules", 260)


def test_a_monitor_takes_a_run_of_frames_for_one_observation(detector):
    frames = pl.concat(FRESH.with_columns(pl.col("image") + f"/{frame}") for frame in range(8))
    monitor = detector.monitor()
    assert not monitor.update(frames.sort("image", maintain_order=True))
    assert 6 < monitor.run_length < 20  # the estimate errs on the cautious side


def test_a_score_of_the_whole_image_is_a_base():
    blurred = site(5, 60, odd=4, empty=0.2)
    fitted = Detector(RULES, "blur").fit(USUAL)
    found = fitted.compare(FRESH, {"loose": detections(LOOSE), "blurred": blurred}).results
    assert found["rules"]["blurred"].auroc < 0.6 < 0.95 < found["blur"]["blurred"].auroc
    assert found["fusion"]["blurred"].auroc > 0.9 < found["fusion"]["loose"].auroc
    [why] = fitted.explain(blurred, top=1)
    assert (why.kind, "'blur'" in repr(why)) == ("new", True)
    with pytest.raises(mlnood.Error, match=r"blur_score.*differ"):
        fitted.score(FRESH.with_columns(blur_score="score"))


def test_known_outliers_weigh_the_parts():
    plain = Detector(RULES, "blur").fit(USUAL)
    taught = Detector(RULES, "blur").fit(USUAL, outliers=site(6, 30, loose=1, odd=-1))
    assert "Dropped as no better than chance on those: blur." in taught.notes()
    sharp = site(7, 100, loose=0.5, odd=-1)
    assert taught.compare(FRESH, sharp).mean() > plain.compare(FRESH, sharp).mean()


def test_features_of_the_whole_image_get_a_base_and_those_of_boxes_do_not():
    fitted = Detector(RULES).fit(with_features(USUAL))
    assert list(fitted.bases) == ["mahalanobis_unit"]
    assert fitted.predict(with_features(site(8, 300))).double().mean() < 0.1
    assert fitted.predict(with_features(site(8, 50), shift=2)).double().mean() > 0.8
    of_boxes = USUAL.with_columns(features=pl.concat_list("x1", "y1"))
    assert "No base reads 'features'" in repr(Detector(RULES).fit(of_boxes))


def test_a_surely_broken_hard_rule_outranks_any_base():
    hard = Rules.parse(TEXT.replace("inside(b, p)", "inside(b, p) @ hard"))
    fitted = Detector(hard, "blur").fit(USUAL.with_columns(score=1))
    loose, blurred = (each.with_columns(score=1) for each in (LOOSE, site(9, 20, odd=50)))
    assert fitted.score(loose).min() > fitted.score(blurred).max()


def test_an_explanation_names_the_image_and_its_boxes(detector):
    mixed = pl.concat([FRESH[:6], LOOSE[:2].with_columns(score=0.95)])
    [why] = explanations = detector.explain(mixed, top=1)
    assert (why.row, why.image, why.kind, why.p_value) == (3, "2-0", "combination", 1 / 201)
    assert [(term.rule, term.boxes) for term in why.broken] == [("worn", [0])]
    assert explanations.to_frame()["term"].sum() == pytest.approx(why.parts[0].raw)
    assert "Drop box 0 (helmet, score 0.95)" in why.reason
    assert why.reason in repr(why)
    assert detector.objects(mixed).blame.argmax() == 6
    [named] = detector.explain(mixed[:2].with_columns(image=pl.lit("<b>")))
    assert "<b>" not in named._repr_html_()


def test_under_map_an_explanation_names_what_the_repair_mends():
    explanations = (
        Detector(RULES, reading="map").fit(USUAL).explain(LOOSE[:2].with_columns(score=0.95))
    )
    [why] = explanations
    assert explanations.to_frame()["term"].sum() == pytest.approx(why.parts[0].raw)
    assert why.notes()[0] == "Breaks worn: box 0 (helmet, score 0.95)."
    assert why.reason.startswith("Drop box 0")


def test_saved_and_pickled_detectors_score_alike(tmp_path):
    rules = Rules.parse(TEXT + "concept indoor\nnumber lux\nindoor -> lux < 5")
    usual = with_features(USUAL).with_columns(indoor=True, lux=1)
    fitted = Detector(rules, ["blur", "knn"]).fit(usual)
    fitted.save(tmp_path / "site.mlnood")
    for twin in Detector.load(tmp_path / "site.mlnood"), pickle.loads(pickle.dumps(fitted)):
        assert torch.equal(twin.p_value(usual), fitted.p_value(usual))
    with pytest.raises(mlnood.Error, match="missing must be 'error'"):
        Detector.load(tmp_path / "site.mlnood", missing="marginalise")


def test_a_file_that_held_only_the_readings_ranks_opens():
    early = Detector.load(Path(__file__).with_name("early_detector.mlnood"))
    readings = early.mln.score(FRESH)
    assert torch.allclose(early.score(FRESH), readings)
    as_high = early.mln.score(USUAL) >= readings[:, None]
    assert torch.allclose(early.p_value(FRESH), (1 + as_high.sum(1).double()) / 201, atol=0.02)
    assert not early.drift(FRESH)
    assert early.drift(LOOSE)


def test_rules_without_detections_may_read_the_images_own_columns():
    scenes = detections(USUAL.with_columns(blur="blur_score"))
    [why] = Detector(Rules.parse("number blur\nblur < 1")).fit(scenes).explain(scenes, top=1)
    assert "above 1" in why.broken[0].reason


def test_what_scenes_cannot_have_is_refused_by_name(detector, tmp_path):
    for call in [
        detector.module,
        lambda: detector.module(USUAL),
        lambda: Detector(RULES, "msp"),
        lambda: Detector(RULES, target="kind"),
        lambda: Detector(RULES[:0]),
        lambda: OutlierDetector(RULES).fit(USUAL),
        lambda: Detector(RULES).fit(USUAL, head=(torch.eye(2), torch.zeros(2))),
    ]:
        with pytest.raises(mlnood.Error, match=r"scenes|detections"):
            call()


def test_shards_in_chunks_and_on_a_cluster(detector, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    for name, frame in {"a": FRESH, "b": LOOSE}.items():
        frame.write_parquet(tmp_path / f"{name}.parquet")
    expected = detector.score(pl.concat([FRESH, LOOSE]))
    monkeypatch.setattr("mlnood.detector.fitted.Fitted.chunk_rows", 70)
    assert torch.allclose(detector.score(tmp_path), expected)
    options = {"processes": False, "n_workers": 1, "protocol": "inproc", "dashboard_address": None}
    with distributed.Client(**options) as client:
        scenes = mlnood.load(detections(tmp_path), client)
        assert torch.allclose(detector.score(scenes), expected)
        assert detector.explain(scenes)[200].image == "2-0"


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("site.rules").write_text(TEXT)
    for name, frame in {"usual": USUAL, "fresh": FRESH, "loose": LOOSE}.items():
        frame.write_csv(f"{name}.csv")

    def output(command, status=0):
        assert main(command.split()) == status
        return capsys.readouterr().out

    output("fit site.rules usual.csv --base blur --outliers loose.csv -o m.mlnood")
    head, first, *_ = output("score m.mlnood loose.csv --keep blur_score --fdr 0.1").split()
    assert (head, first[:4]) == ("image,blur_score,score,p_value,outlier", "2-0,")
    assert "Row 3, image 2-3" in output("explain m.mlnood loose.csv --row 3")
    measured = json.loads(output("eval m.mlnood --id fresh.csv --ood loose.csv --json"))
    assert measured["mean"]["fusion"]["auroc"] > 0.95
    LOOSE.with_columns(score=0.8, real_labels=pl.col("kind") == "person").write_csv("marked.csv")
    before, after = json.loads(output("eval m.mlnood --id marked.csv --json"))["accuracy"]["table"]
    assert (before["AUROC %"], before["errors"], after["AUROC %"]) == (50, 60, 100)
    output("monitor m.mlnood fresh.csv --state watch")
    assert "'rules' moved up" in output("monitor m.mlnood loose.csv --state watch", status=3)
    assert "have drifted" in output("calibrate m.mlnood loose.csv -o new.mlnood")
    assert not Detector.load("new.mlnood").drift(site(10, 60, loose=1))
    output("export m.mlnood -o m.onnx", status=1)


def shelves(seed, images, on_the_floor=False):
    """Up to 24 bottles on one shelf, so that a little doubt about the shelf adds up."""
    rng, lines = np.random.default_rng(seed), []
    for image in range(images):
        boxes = [("shelf", 0, 0, 100, 10)]
        boxes += [("bottle", 4 * at, 1, 4 * at + 3, 9) for at in range(rng.integers(2, 25))]
        if on_the_floor:
            boxes.append(("bottle", 0, 20, 3, 28))
        lines += [(image, *box, rng.beta(30, 1)) for box in boxes]
    return pl.DataFrame(lines, ["image", "kind", "x1", "y1", "x2", "y2", "score"], orient="row")


def test_doubt_about_many_boxes_does_not_drown_one_sure_breach():
    rules = Rules.parse("""
        domain box: detections
        concept kind(box): {shelf, bottle}
        kind(b) = bottle -> exists s: kind(s) = shelf and inside(b, s)
    """)
    fitted, faulty = Detector(rules).fit(shelves(0, 300)), shelves(1, 100, on_the_floor=True)
    assert fitted.predict(shelves(2, 300)).double().mean() < 0.08
    assert fitted.predict(faulty).double().mean() > 0.95
    [why] = fitted.explain(faulty, top=1)
    assert why.parts[0].contribution + why.rest == pytest.approx(why.score)
