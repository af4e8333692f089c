"""Scenes from each format, through detectors and the commands."""

import json
import pickle

import numpy as np
import polars as pl
import pytest
import torch

import mlnood
from mlnood import MLN, Detector, Rules, detections
from mlnood.cli import main

TEXT = """domain box: detections
concept kind(box): {person, helmet}
worn: kind(b) = helmet -> exists p: kind(p) = person and inside(b, p)
"""
RULES = Rules.parse(TEXT)
WEIGHTED = MLN(RULES.with_weights([2]))
TABLE = {
    "image": ["007", "007", "008", "009"],
    "kind": ["helmet", "person", None, "helmet"],
    "score": [0.9, 0.6, None, 0.7],
    "x1": [20, 10, None, 20],
    "y1": [10, 0, None, 10],
    "x2": [40, 50, None, 40],
    "y2": [30, 100, None, 30],
}
SCORES = pytest.approx([0.72, 0, 1.4])
COCO = {
    "images": [{"id": i, "file_name": f"{i}.jpg", "width": 100, "height": 100} for i in (7, 8, 9)],
    "categories": [{"id": 1, "name": "Person"}, {"id": 5, "name": "helmet"}],
}
RESULTS = [
    {"image_id": 7, "category_id": 5, "bbox": [20, 10, 20, 20], "score": 0.9},
    {"image_id": 7, "category_id": 1, "bbox": [10, 0, 40, 100], "score": 0.6},
    {"image_id": 9, "category_id": 5, "bbox": [20, 10, 20, 20], "score": 0.7},
]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scores(source, **settings):
    return WEIGHTED.score(detections(source, **settings)).tolist()


def test_tables_in_memory_and_in_files():
    frame = pl.DataFrame(TABLE)
    frame.write_csv("boxes.csv")
    frame.write_parquet("boxes.parquet")
    frame.write_json("boxes.json")
    for source in TABLE, frame, frame.to_dicts(), "boxes.csv", "boxes.parquet", "boxes.json":
        assert scores(source) == SCORES
        assert detections(source).images == ["007", "008", "009"]


def test_the_lines_of_an_image_need_not_be_together():
    frame = pl.DataFrame(TABLE)[[0, 2, 3, 1]]
    assert scores(frame) == SCORES
    assert scores(frame.with_columns(image=pl.Series(["é", "b", "c", " e\u0301 "]))) == SCORES
    with pytest.raises(mlnood.Error, match="row 2: 'image' is empty"):
        scores(frame.with_columns(image=pl.Series(["a", "a", None, "b"])))


def test_coco_annotations_and_results(tmp_path):
    (tmp_path / "coco.json").write_text(json.dumps(COCO | {"annotations": RESULTS}))
    (tmp_path / "results.json").write_text(json.dumps(RESULTS))
    assert scores("coco.json") == scores("results.json", annotations="coco.json") == SCORES
    assert scores([], annotations="coco.json") == [0, 0, 0]
    assert scores(RESULTS, names={1: "person", 5: "helmet"}) == pytest.approx([0.72, 1.4])
    with pytest.raises(mlnood.Error, match="classes of these boxes are numbers"):
        scores("results.json")
    with pytest.raises(mlnood.Error, match="a box of image 7 is not"):
        scores([RESULTS[0] | {"bbox": [1, 2, 3]}])


def test_a_yolo_folder(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf1 .3 .2 .2 .2 .9\r\n0 .3 .5 .4 1 .6\r\n\r\n")
    (tmp_path / "b.txt").write_text("")
    (tmp_path / "c.txt").write_text("1 .3 .2 .2 .2 .7")
    assert scores(tmp_path) == SCORES
    (tmp_path / "b.txt").rename(tmp_path / "b.JPG")
    (tmp_path / "c.png").touch()
    assert scores(tmp_path) == scores(tmp_path, names={"0": "person", "1": "helmet"}) == SCORES
    (tmp_path / "classes.txt").write_text("helmet\nperson\n")
    assert scores(tmp_path) == pytest.approx([1.2, 0, 0])
    (tmp_path / "c.txt").write_text("1 30 20 20 20")
    with pytest.raises(mlnood.Error, match=r"c\.txt, line 1 .* not pixels"):
        scores(tmp_path)


@pytest.mark.parametrize(
    ("split", "given"), [("", "set"), ("", "set/labels"), ("val", "set/labels/val")]
)
def test_a_yolo_data_set_keeps_its_pictures_with_no_box(tmp_path, split, given):
    labels, images = tmp_path / "set/labels" / split, tmp_path / "set/images" / split
    labels.mkdir(parents=True)
    images.mkdir(parents=True)
    (tmp_path / "set/classes.txt").write_text("helmet\nperson\n")
    (labels / "a.txt").write_text("0 .3 .2 .2 .2 .9\n1 .3 .5 .4 1 .6")
    (labels / "c.txt").write_text("0 .3 .2 .2 .2 .7")
    for name in "abc":
        (images / f"{name}.jpg").touch()
    assert scores(given) == SCORES


def test_a_path_in_another_format_is_not_passed_over(tmp_path):
    (tmp_path / "a.xml").write_text("<annotation></annotation>")
    pl.DataFrame(TABLE).write_csv("b.csv")
    with pytest.raises(mlnood.Error, match=r"b\.csv cannot be read together"):
        detections(["a.xml", "b.csv"])


def test_the_posterior_command_reads_coco_results(tmp_path, capsys):
    (tmp_path / "site.rules").write_text(TEXT)
    (tmp_path / "coco.json").write_text(json.dumps(COCO))
    (tmp_path / "found.json").write_text(json.dumps(RESULTS))
    command = "posterior site.rules found.json --annotations coco.json --method laplace"
    assert not main(command.split())
    assert "of 3 rows" in capsys.readouterr().out


def test_a_voc_folder_with_parts(tmp_path):
    def box(name, *corners):
        sides = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*corners)
        return f"<name>{name}</name><bndbox>{sides}</bndbox>"

    helmet, person = box("helmet", 20, 10, 40, 30), box("person", 10, 0, 50, 100)
    size = "<size><width>200</width><height>100</height></size>"
    inner = [f"<object><part>{helmet}</part>{person}</object>", "", f"<object>{helmet}</object>"]
    for name, objects in zip("abc", inner, strict=True):
        (tmp_path / f"{name}.xml").write_text(f"<annotation>{size}{objects}</annotation>")
    assert scores(tmp_path) == [0, 0, 2]
    assert scores("*.xml") == scores(["a.xml", "b.xml", "c.xml"]) == [0, 0, 2]
    with pytest.raises(mlnood.Error, match=r"d\.xml: no such file"):
        scores(["a.xml", "d.xml"])
    narrow = MLN(RULES[:0].extend("width(b) < 0.15 @ 1"))
    assert narrow.score(tmp_path).tolist() == [1, 0, 0]
    (tmp_path / "c.xml").write_text("<annotation><object>")
    with pytest.raises(mlnood.Error, match=r"c\.xml is not Pascal VOC"):
        scores(tmp_path)


def test_dictionaries_of_tensors():
    boxes = torch.tensor([[20.0, 10, 40, 30], [10, 0, 50, 100]], requires_grad=True)
    found = [
        {"boxes": boxes, "labels": torch.tensor([1, 0]), "scores": torch.tensor([0.9, 0.6])},
        {"boxes": boxes[:0], "labels": torch.zeros(0), "scores": torch.zeros(0)},
        {"boxes": boxes[:1], "labels": torch.tensor([1]), "scores": torch.tensor([0.7])},
    ]
    assert scores(found) == scores(found, names=["person", "helmet"]) == SCORES
    as_floats = [each | {"labels": 1.0 - each["labels"]} for each in found]
    assert scores(as_floats, names=["helmet", "person"]) == SCORES
    with pytest.raises(mlnood.Error, match="no image"):
        scores([])
    with pytest.raises(mlnood.Error, match=r"image 0.*'hat' is not a value"):
        scores(found, names=["person", "hat"])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x2": [40, 50, None, 10]}, "image '009'.*inverted"),
        ({"y1": [10, None, None, 10]}, "image '007'.*not finite"),
        ({"score": [90, 60, None, 70]}, "image '007'.*not a probability"),
        ({"width": [20, 40, 0, 20], "height": [20, 100, 0, 20]}, "image '007'.*image's size"),
        ({"kind": ["helmet", "dog", None, "helmet"]}, "row 1.*dog"),
        ({"image": ["a", None, "b", "c"]}, "row 1: 'image' is empty"),
        ({"x1": None, "bbox": [[0, 0, 1, 1]] * 4}, "ambiguous"),
        ({"kind": None}, "no column for concept 'kind'"),
    ],
)
def test_bad_boxes_are_named(change, words):
    with pytest.raises(mlnood.Error, match=words):
        scores({name: column for name, column in (TABLE | change).items() if column})


def test_an_explanation_names_boxes_and_repairs():
    worn, empty, alone = WEIGHTED.explain(TABLE)
    assert [term.boxes for term in worn.terms] == [[0]]
    assert (worn.repairs, empty.terms) == ([], [])
    assert "Drop box 0 (helmet, score 0.7)" in repr(alone)
    sure = WEIGHTED.explain(TABLE | {"score": [1, 0.4, None, 1]})
    assert sure[0].repairs[0].startswith("Keep box 1 (person, score 0.4)")
    assert sure[2].repairs == [
        "A box is missing: p with kind(p) = person and inside(b, p), where b is box 0 (helmet)."
    ]
    assert sure.to_frame()["contribution"].to_list() == pytest.approx([1.2, 2])


def ordinary(rng, images):
    corners = np.tile([[2, 1, 4, 3], [0, 0, 6, 20]], (images, 1))
    table = {"image": np.repeat(np.arange(images), 2), "kind": ["helmet", "person"] * images}
    table["score"] = rng.beta(8, 1, 2 * images)
    return table | dict(zip(["x1", "y1", "x2", "y2"], corners.T, strict=True))


def test_p_values_hold():
    rng, rules = np.random.default_rng(0), RULES.extend("score(b) > 0.7\nscore(b) < 0.99")
    detectors = (Detector(rules).fit(ordinary(rng, 39)) for _ in range(40))
    rates = [each.predict(ordinary(rng, 200), 0.1).double().mean() for each in detectors]
    assert 0.06 < np.mean(rates) < 0.12


def test_a_detector_is_saved_and_refuses_what_it_cannot_do():
    detector = Detector(RULES).fit(ordinary(np.random.default_rng(0), 200))
    assert detector.predict(TABLE).tolist() == [True, False, True]
    detector.save("model.mlnood")
    for twin in Detector.load("model.mlnood"), pickle.loads(pickle.dumps(detector)):
        assert torch.equal(twin.p_value(TABLE), detector.p_value(TABLE))
    [worst] = detector.explain(TABLE, top=1)
    assert (worst.row, worst.image, worst.p_value) == (2, "009", 1 / 201)

    scenes = detections(TABLE)
    for call in [
        detector.module,
        lambda: Detector(RULES, "msp"),
        lambda: WEIGHTED.log_prob(scenes),
        lambda: WEIGHTED.sample(1),
        lambda: mlnood.discover(RULES, TABLE, TABLE, TABLE),
    ]:
        with pytest.raises(mlnood.Error, match=r"scenes|detections"):
            call()


def test_the_commands(tmp_path, capsys):
    (tmp_path / "site.rules").write_text(TEXT)
    pl.DataFrame(ordinary(np.random.default_rng(0), 50)).write_csv("usual.csv")
    pl.DataFrame(TABLE).write_csv("new.csv")

    def output(command):
        assert main(command.split()) == 0
        return capsys.readouterr().out

    assert json.loads(output("check site.rules new.csv --json"))["table"][0]["broken"] == 1
    output("fit site.rules usual.csv -o site.mlnood")
    assert [line[:3] for line in output("score site.mlnood new.csv").split()[1:]] == [
        "007",
        "008",
        "009",
    ]
    assert output("score site.mlnood new.csv --objects").startswith("image,box,score,real,blame")
    assert "Drop box 0" in output("explain site.mlnood new.csv --top 1")
    assert json.loads(output("explain site.mlnood new.csv --json"))["rows"][0]["image"] == "009"
    for model in "site.mlnood", "site.rules --fit usual.csv":
        name, *options = model.split()
        lines = output(" ".join(["infer", name, "new.csv", *options])).split()
        assert lines[0] == "image,box,real,real_probs,exact"
        assert [line.split(",")[2] for line in lines[1:]] == ["true", "true", "false"]


def test_classes_as_probabilities(tmp_path, capsys):
    table = {name: column for name, column in TABLE.items() if name != "kind"}
    table["kind_probs_person"], table["kind_probs_helmet"] = [0, 0.4, None, 0], [1, 0.6, None, 1]
    table["score"] = [1, 1, None, 0.7]
    rules = RULES.extend("kind(b) = helmet -> area(b) < 1000").with_weights([2, 2])
    mln = MLN(rules)
    assert mln.score(table).tolist() == pytest.approx([0.6 * 6, 0, 1.4])
    assert mln.explain(table, "map")[0].repairs == [
        "Give box 1 (helmet, probability 0.6) kind = person."
    ]
    assert "kind = person: that has probability over 0.99" in mln.explain(table)[0].repairs[0]
    assert mln.infer(table).to_frame()["kind"].to_list() == ["helmet", "person", "helmet"]
    for reading in "expected", "map":
        detector = Detector(rules, reading=reading).fit(ordinary(np.random.default_rng(0), 50))
        assert detector.explain(table)[0].repairs[0].startswith("Give box 1")
    with pytest.raises(mlnood.Error, match="'night' describes a whole image"):
        MLN(Rules.parse(f"{TEXT}concept night\nnight")).violations(table | {"night_probs": [1] * 4})
