"""`mlnood init` declares what it can, and accounts for every other column."""

import json
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from mlnood import MLN, Rules, detections, discover, load

ROWS = 60
random = np.random.default_rng(0)
COUNTRIES = random.choice(["DE", "fr", "New Zealand"], ROWS)
PEOPLE = {
    "Customer ID": random.permutation(1000)[:ROWS],
    "row": np.arange(ROWS),
    "age": random.integers(18, 90, ROWS),
    "bmi": random.normal(25, 4, ROWS),
    "bmi_std": random.random(ROWS),
    "credit_score": random.integers(300, 850, ROWS),
    "children": random.integers(0, 3, ROWS),
    "native-country": COUNTRIES,
    "smokes": np.where(COUNTRIES == "fr", "yes", "no"),
    "garage": random.choice(["None", "single", "other"], ROWS),
    "note": [f"called on day {day}" for day in range(ROWS)],
    "joined": [date(2020, 1 + day % 12, 1) for day in range(ROWS)],
    "price": [f"${day % 7}.50" for day in range(ROWS)],
    "site": ["north"] * ROWS,
}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["people.csv", "people.parquet", "people.json", "people.xlsx"])
def test_a_table_of_people(name, cli):
    frame = pl.DataFrame(PEOPLE)
    writer = {"csv": "write_csv", "parquet": "write_parquet", "json": "write_json"}
    getattr(frame, writer.get(name.partition(".")[2], "write_excel"))(name)
    done = cli("init", name, "-o", "people.rules")
    rules = Rules.load("people.rules")
    assert Path("people.rules").read_text().split("\n\n")[0].splitlines() == [
        "number age",
        "number bmi",
        "number credit_score",
        "concept children: {0, 1, 2, ...}",
        'concept "native-country": {de, fr, "new zealand", ...}',
        "concept smokes",
        "concept garage: {none, single, ...}",
    ]
    for words in [
        '"customer id", row: an id',
        "bmi_std: a number's standard deviation",
        "note: an id or free text",
        "joined: dates",
        "price: numbers with a unit",
        "site: it never varies",
    ]:
        assert words in done.err and words in Path("people.rules").read_text()
    assert cli("fmt", "people.rules", "--check").status == 0

    mln = MLN(rules.extend('age > 95 -> "native-country" = de @ 2'))
    newcomer = frame[:1].with_columns(age=99, children=7, **{"native-country": pl.lit("Peru")})
    assert mln.score(newcomer).tolist() == [2]


def test_discovery_starts_from_what_init_wrote(cli):
    pl.DataFrame(PEOPLE).write_parquet("people.parquet")
    cli("init", "people.parquet", "-o", "people.rules")
    found = discover(Rules.load("people.rules"), "people.parquet")
    assert found.findings[0].rule == '"native-country" determines smokes'
    assert any(each.rule.startswith("age >= ") for each in found.bounds)


def test_a_table_of_only_numbers(cli):
    pl.DataFrame({f"x{at}": random.normal(size=ROWS) for at in range(30)}).write_csv("a.csv")
    done = cli("init", "a.csv")
    assert len(Rules.parse(done.out).numbers) == 30 and "Left out" not in done.out


def test_gaps_and_stray_words_are_pointed_out(cli):
    ages = [str(age) for age in range(20, 100, 2)]
    pl.DataFrame({"age": [*ages, "?"], "height": [None, *np.linspace(1, 2, 40)]}).write_csv("a.csv")
    text = cli("init", "a.csv").out
    assert [number.name for number in Rules.parse(text).numbers] == ["height"]
    assert "Empty cells in height" in text and "age: numbers, but for cells such as '?'" in text


def test_only_small_whole_numbers_that_repeat_are_categories(cli):
    rows = "40,1,5,1,01067\n40,2,5,0,01067\n20,3,4,1,10115\n20,4,4,1,10115\n"
    Path("a.csv").write_text("hours,rank,stars,ok,zip\n" + rows)
    text = cli("init", "a.csv").out
    assert [number.name for number in Rules.parse(text).numbers] == ["hours", "rank"]
    assert "concept ok\n" in text and "Taken for categories: stars, zip." in text


def test_zeros_and_ones_may_be_a_count(cli):
    table = {"ok": [0, 1, 1], "crashes": [0, 0, 0], "paid": [True, False, True], "wet": ["no"] * 3}
    pl.DataFrame(table).write_parquet("a.parquet")
    text = cli("init", "a.parquet").out
    assert text.startswith("concept ok\nnumber crashes\nconcept paid\nconcept wet\n")
    assert "Taken for true and false: ok. Any other number will be refused" in text


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ("2024/01/{}", "dates"),
        ("{} Jan 2024", "dates"),
        ("{}-Jan-24", "dates"),
        ("January {}, 2024", "dates"),
        ("{}\u00a0500", "thousands separator"),
    ],
)
def test_dates_and_dressed_numbers_are_no_categories(cli, form, reason):
    cells = [form.format(day) for day in (11, 12, 13)] * 2
    pl.DataFrame({"a": cells, "b": [0.5] * 6}).write_csv("a.csv")
    text = cli("init", "a.csv").out
    assert text.startswith("number b\n") and reason in text


def test_images_inside_a_table_are_left_out(cli):
    towns = ["Ko\u0308ln", "Köln", "Bonn"]
    pl.DataFrame({"image": [b"\x89PNG", b"\xff\xd8", None], "town": towns}).write_parquet("a.pq")
    text = cli("init", "a.pq").out
    assert text.startswith("concept town: {bonn, köln, ...}\n") and "image: bytes" in text
    assert [concept.name for concept in load("a.pq").concepts()] == ["town"]


def test_beside_a_networks_outputs(cli):
    arrays = {"class_logits": np.zeros((ROWS, 3)), "speed": random.random(ROWS), "site": COUNTRIES}
    arrays |= {"mine_score": random.random(ROWS), "image": np.zeros((ROWS, 16, 16))}
    np.savez("a.npz", **arrays, features=np.zeros((ROWS, 4)), names=["a", "b"])
    text = cli("init", "a.npz").out
    assert str(Rules.parse(text)).splitlines() == ["concept class: 0..2", "number speed"]
    for name in ("site", "mine_score", "image", "features", "names"):
        assert f"Left out {name}:" in text


def test_names_stay_text_and_long_lists_are_wrapped(cli):
    values = [f'a "long", name {number}' for number in range(30)]
    pl.DataFrame({"in": values * 2, "x\nconcept y": ["same"] * 60}).write_parquet("a.parquet")
    text = cli("init", "a.parquet").out
    [concept] = Rules.parse(text).concepts
    assert concept.name == "in" and set(concept.values) == {*values, "other"}
    assert max(map(len, text.splitlines())) <= 100


def test_a_column_is_a_mask_only_if_it_has_objects(cli):
    Path("a.csv").write_text("face_mask,seat_mask_0,seat_mask_1\nyes,1,0\nno,1,1\n")
    text = cli("init", "a.csv").out
    assert text.startswith("concept face_mask\n") and "Left out seat_mask_0, seat_mask_1" in text


def test_nothing_to_declare_says_why(cli):
    Path("a.csv").write_text("id,site\n1,north\n2,north\n")
    done = cli("init", "a.csv")
    assert done.status == 1 and "id: an id" in done.err and "site: it never varies" in done.err


def test_the_manuals_rules_for_the_adult_table(cli, shared_data):
    adult = pl.read_parquet(shared_data / "tables/adult.parquet")
    adult[::2].write_parquet("even.parquet")
    adult[1::2].write_parquet("odd.parquet")
    manual = (Path(__file__).parents[2] / "docs/writing-rules.md").read_text(encoding="utf-8")
    written = manual.partition("```text\n")[2].partition("```")[0]

    declared = cli("init", "even.parquet").out
    assert "Left out" not in declared
    Path("adult.rules").write_text(declared + written)
    assert cli("fit", "adult.rules", "even.parquet", "-o", "adult.mlnood").status == 0
    assert "59 of 16,280" in cli("score", "adult.mlnood", "odd.parquet", "-o", "scores.csv").err
    assert "above 7000 by 34310" in cli("explain", "adult.mlnood", "odd.parquet", "--top", 1).out


BOXES = {"image": ["a", "a", "b", "b", "c"], "kind": ["Cat", "cat", "cat", "cat", None]}
BOXES |= {
    name: [value] * 4 + [None] for name, value in {"x1": 0, "y1": 0, "x2": 5, "y2": 9}.items()
}


def test_a_table_of_boxes_declares_detections(cli):
    more = {"depth": [1.5, 2.5, 3.5, 1.5, None], "weather": ["dry", "dry", "wet", "wet", "dry"]}
    more |= {"score": [0.5] * 4 + [None], "speed": [1.5, None, 2.5, 3.5, None]}
    pl.DataFrame(BOXES | more).write_csv("a.csv")
    text = cli("init", "a.csv").out
    assert text.split("\n\n")[0].splitlines() == [
        "domain box: detections",
        "concept kind(box): {cat, ...}",
        "number depth(box)",
        "concept weather: {dry, wet, ...}",
    ]
    assert "Left out speed: scenes take one value on each line" in text
    rules = Rules.parse(text + "kind(b) = cat and weather = wet -> depth(b) < 2 @ 1")
    assert MLN(rules).score(detections("a.csv")).tolist() == [0, 0.5, 0]


def test_boxes_with_class_probabilities_or_with_no_class(cli):
    table = pl.DataFrame(BOXES).drop("kind")
    table.write_csv("bare.csv")
    assert cli("init", "bare.csv").out.startswith("domain box: detections\n\n#")
    table.with_columns(kind_probs_cat=0.25, kind_probs_dog=0.75).write_csv("a.csv")
    assert "\nconcept kind(box): {cat, dog}\n" in cli("init", "a.csv").out


def test_boxes_in_other_tools_formats(cli):
    results = [{"image_id": 1, "category_id": 17, "bbox": [0, 0, 5, 5], "score": 0.5}]
    coco = {
        "images": [{"id": 1}],
        "categories": [{"id": 17, "name": "cat"}],
        "annotations": results,
    }
    Path("coco.json").write_text(json.dumps(coco))
    Path("results.json").write_text(json.dumps(results))
    Path("yolo").mkdir()
    Path("yolo/a.txt").write_text("0 0.5 0.5 0.2 0.2\n21 0.5 0.5 0.1 0.1\n")
    for arguments, values in [
        (["coco.json"], "cat"),
        (["results.json", "--annotations", "coco.json"], "cat"),
        (["results.json"], "17"),
        (["yolo"], "0, 21"),
    ]:
        assert f"concept kind(box): {{{values}, ...}}" in cli("init", *arguments).out
    assert "no such file; did you mean 'coco.json'" in cli("init", "cocoa.json").err
    Path("rows.txt").write_text("a\tb\n1\t2\n")
    complaint = cli("init", "rows.txt").err
    assert "its name must end in" in complaint and "is not a YOLO box" in complaint
