"""The report on a detector over scenes."""

import re

import polars as pl
import pytest
from PIL import Image

import mlnood
from mlnood import Detector, Rules, detections, report
from mlnood.cli import main

RULES = Rules.parse("""domain box: detections
concept kind(box): {person, helmet}
worn: kind(b) = helmet -> exists p: kind(p) = person and inside(b, p) @ 2
""")


def yard(names, helmet_left):
    lines = []
    for name in names:
        helmet = name, "helmet", helmet_left, 10, helmet_left + 20, 30
        lines += [(name, "person", 10, 0, 50, 100), helmet]
    return pl.DataFrame(lines, ["image", "kind", "x1", "y1", "x2", "y2"], orient="row")


USUAL = yard(map(str, range(30)), 20)
DETECTOR = Detector(RULES).fit(USUAL)


def boxes(page):
    return re.findall(r'class="(box[a-z ]*)" title="([^"]*)" style="inset:([^"]*)"', page)


def test_the_blamed_box_is_marked_in_its_place_on_the_picture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (200, 100)).save("photos/loose.JPG")
    DETECTOR.save("site.mlnood")
    USUAL.write_csv("usual.csv")
    yard(["loose"], 100).write_csv("odd.csv")
    command = "report site.mlnood --id usual.csv --ood odd.csv --image-root photos --top 1"
    assert main(command.split()) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert boxes(page)[:2] == [
        ("box", "box 0 (person)", "0.0% 75.0% 0.0% 5.0%"),
        ("box blamed", "box 1 (helmet)", "10.0% 40.0% 70.0% 50.0%"),
    ]
    assert [kind for kind, _, _ in boxes(page)[2:]] == ["box", "box"]
    assert page.count("data:image/jpeg") == 1
    assert "A box is missing" in page
    assert "<dd>100.00%</dd>" in page


def test_users_text_stays_text_and_a_known_size_places_the_boxes():
    text = '"><script>alert(1)</script>'
    odd = yard([text], 100).with_columns(width=400, height=100)
    page = report.page(DETECTOR, USUAL, {text: detections(odd)}, title=text, top=1)
    assert "<script" not in page
    assert "<h4>&#34;&gt;&lt;script&gt;" in page
    assert boxes(page)[1] == ("box blamed", "box 1 (helmet)", "10.0% 70.0% 70.0% 25.0%")


def test_a_list_of_images_is_one_set_and_may_be_empty_or_crowded(tmp_path):
    crowd = {"boxes": [[0, 0, 9, 9]] * 150, "labels": [0] * 149 + [1]}
    found = [crowd, {"boxes": [], "labels": []}]
    page = report.write(tmp_path / "page.html", DETECTOR, USUAL, found, top=2).read_text("utf-8")
    assert "2 outliers in 1 set" in page
    assert "Boxes not drawn: 50." in page
    with pytest.raises(mlnood.Error, match="no folder"):
        report.page(DETECTOR, USUAL, image_root=tmp_path / "photos")
