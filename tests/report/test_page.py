import base64
import io
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
import torch
from PIL import Image

import mlnood
from mlnood import report
from mlnood.data import as_table
from mlnood.report import document, measures, rule_table
from mlnood.report.pictures import thumbnails


class Parser(HTMLParser):
    """Builds an element tree, and fails on a tag that is left open."""

    VOID = ("meta", "link", "img", "source")

    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag in self.VOID:
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def parsed(html):
    (parser := Parser()).feed(html)
    return parser.tree.close()


def text(element):
    return " ".join("".join(element.itertext()).split())


def body(root, where):
    return [[text(cell) for cell in row] for row in root.findall(f".//*[@id='{where}']//tbody/tr")]


def pixels(address):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(address.split(",")[1]))))


@pytest.fixture(scope="module")
def full(world, posterior, tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "report.html"
    options = {"posterior": posterior, "images": "image", "title": "</title>" + world.hostile[0]}
    return report.write(path, world.detector, world.inliers, world.outliers, **options)


@pytest.fixture
def quick(monkeypatch):
    """Pages whose plots are made but not drawn, which is most of the time."""
    monkeypatch.setattr(document, "svg", lambda figure: b"")
    return lambda *arguments, **options: parsed(report.page(*arguments, **options))


def test_the_metrics_are_evaluates(world, full):
    root = parsed(full.read_text("utf-8"))
    expected = world.detector.compare(world.inliers, world.outliers)
    rows = body(root, "detectors")
    assert [row[0] for row in rows] == ["energy", "rules", "fusion this detector"]
    for name, auroc, _, fpr95, *_ in rows:
        for metric, cell in ("auroc", auroc), ("fpr95", fpr95):
            value, low, high = map(float, re.split("[ –]", cell))
            assert value == pytest.approx(100 * expected.mean(name.split()[0], metric), abs=0.051)
            assert low < value < high
    for name, *cells in body(root, "grid"):
        assert cells[-1].startswith(f"{100 * expected.results['fusion'][name].auroc:.2f}")


def test_rules_show_their_weights_intervals_and_breaks(world, posterior, full):
    rows = body(parsed(full.read_text("utf-8")), "rules")
    _, weight, inliers, outliers = next(row for row in rows if "kind = stop" in row[0])
    own, *others = (
        np.mean((data["kind_logits"].argmax(1) == 0) & (data["red_logits"] < 0))
        for data in (world.inliers, *world.outliers.values())
    )
    low, high = posterior.interval(0.9)
    assert weight == f"{world.detector.mln.weights[0]:.3g} [{low[0]:.3g}, {high[0]:.3g}]"
    assert float(inliers[:-1]) == pytest.approx(100 * own, abs=0.051)
    assert outliers.startswith(f"{np.mean(others):.1%} {max(others):.1%} of ")
    assert next(row for row in rows if "round" in row[0])[1] == "2"  # fixed, so no interval


def test_each_card_has_its_own_rows_picture_and_repair(world, full):
    groups = parsed(full.read_text("utf-8")).findall(".//*[@id='outliers']/div[@class='cards']")
    for cards, data in zip(groups, [*world.outliers.values(), world.inliers], strict=True):
        for card, why in zip(cards, world.detector.explain(data, top=3), strict=True):
            assert text(card).startswith(f"Row {why.row} flagged score {why.score:.4g}")
            assert (pixels(card.find(".//img").get("src")) == data["image"][why.row]).all()
            assert not why.repair or str(why.repair) in text(card)


def test_chromium_shows_hostile_names_as_text(world, full, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("no chromium on PATH")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)

    def rendered(path):
        options = [f"--{flag}" for flag in flags.split()] + [
            f"--user-data-dir={tmp_path / path.stem}"
        ]
        command = [browser, *options, "--dump-dom", path.as_uri()]
        done = subprocess.run(command, capture_output=True, check=True, timeout=120)
        return parsed(done.stdout.decode())

    root = rendered(full)
    assert not root.findall(".//script") and not root.findall(".//*[@id='planted']")
    assert text(root.find(".//h1")) == text(root.find(".//title")) == "</title>" + world.hostile[0]
    assert [row[0] for row in body(root, "sets")] == world.hostile
    assert any(row[0].startswith(world.hostile[2]) for row in body(root, "rules"))
    headings = [text(heading) for heading in root.iter("h2")]
    assert headings == [
        "Metrics",
        "Scores",
        "Calibration",
        "Rules",
        "Top outliers",
        "Missed outliers",
    ]
    links = [e.get(key) for e in root.iter() for key in ("src", "srcset", "href") if e.get(key)]
    assert all(link.startswith(("data:", "#")) for link in links)

    # The page forbids scripts, so a copy measures it: at a phone's width, with every image loaded.
    probe = """<script>onload = () => {
        document.body.style.width = "360px";
        const widths = [...document.images].map(image => image.naturalWidth);
        document.title = [document.body.scrollWidth, ...widths];
    }</script></body>"""
    html = re.sub("<meta http-equiv.*", "", full.read_text("utf-8")).replace("</body>", probe)
    (copy := tmp_path / "probe.html").write_text(html.replace("40rem", "400rem"), "utf-8")
    width, *images = map(int, text(rendered(copy).find(".//title")).split(","))
    missed = len(root.findall(".//*[@id='missed']//img"))
    assert width == 360 and len(images) == 18 + missed and min(images) > 0


def test_without_outliers_or_rules(world, quick):
    root = quick(mlnood.Detector(None).fit(world.fitting), world.inliers)
    assert [text(heading) for heading in root.iter("h2")] == [
        "Scores",
        "Calibration",
        "Top outliers",
    ]
    assert len(root.findall(".//article")) == 12


@pytest.mark.parametrize(
    "settings",
    [{"base": None, "reading": "hard"}, {"method": "paper"}, {"reading": "strict", "base": "msp"}],
)
def test_every_kind_of_detector_and_a_single_row(world, quick, settings, device):
    detector = mlnood.Detector(world.rules, **settings).fit(world.fitting)
    row = {name: torch.tensor(column[:1], device=device) for name, column in world.inliers.items()}
    root = quick(detector, row, row, images="image")
    assert body(root, "detectors")[-1][1].startswith("50.00")
    assert len(root.findall(".//article//img")) == 3  # highest in each set, and one missed


def test_missing_concepts(world, quick):
    detector = mlnood.Detector(world.rules, "energy", missing="marginalise").fit(world.fitting)
    root = quick(detector, {"red_logits": world.inliers["red_logits"]}, world.outliers, top=0)
    assert len(body(root, "rules")) == 3 and not root.findall(".//article")


def test_the_page_is_bounded_in_rules_and_rows(monkeypatch, quick):
    monkeypatch.setattr(rule_table, "MAX_RULES", 25)
    monkeypatch.setattr(measures, "MAX_COUNTED_ROWS", 1000)
    rules = mlnood.Rules.parse("".join(f"concept c{i}\nc{i} @ 1\n" for i in range(30)))
    data = {f"c{i}": np.random.default_rng(i).random(3000) > i / 100 for i in range(29)}
    data["c29"] = np.arange(3000) < 1500  # sorted, so that the first rows are no sample
    root = quick(mlnood.Detector(rules, base=None).fit(data), data)
    rows = body(root, "rules")
    assert len(rows) == 25 and "the last 5 are not listed" in text(root)
    assert rows[0][0] == "c29" and float(rows[0][2][:-1]) == pytest.approx(50, abs=5)


def test_a_posterior_follows_its_rules_when_they_are_pruned(world, posterior, quick):
    pruned = mlnood.Detector(world.rules.select([1]), base=None).fit(world.fitting)
    (row,) = body(quick(pruned, world.inliers, posterior=posterior), "rules")
    assert f"[{posterior.interval()[0][1]:.3g}," in row[1]
    other = mlnood.Detector(world.rules[:0].extend("red @ 1"), base=None).fit(world.fitting)
    with pytest.raises(mlnood.Error, match="about other rules"):
        report.page(other, world.inliers, posterior=posterior)


@pytest.mark.parametrize(
    "stored",
    [
        lambda x: x.astype(np.int64),
        lambda x: x / 255,
        lambda x: (x - 100.0) / 60,
        lambda x: torch.tensor(x).permute(0, 3, 1, 2).half(),
    ],
)
def test_pixels_in_any_usual_layout_and_units(world, stored):
    images = world.inliers["image"][:20]
    found = thumbnails(as_table({"image": stored(images)}), "image", ".")
    assert (np.stack([Image.open(io.BytesIO(each[0])) for each in found]) == images).all()


def test_the_command_with_a_column_of_paths(world, cli, quick, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (1000, 500), "red").save("photos/a&b.png")
    world.detector.save("model")
    np.savez("id.npz", **world.inliers)
    np.savez("odd.npz", **world.outliers[world.hostile[0]], path=["a&b.png"] * 80)
    words = "report", "model", "--id", "id.npz", "--ood", "odd.npz", "--images", "Path"
    failed = cli(*words)
    assert failed.status == 1 and "odd.npz, row" in failed.err and "--image-root" in failed.err
    assert not list(tmp_path.glob("*.html"))
    assert cli(*words, "--image-root", "photos", "--top", 2).status == 0
    cards = parsed((tmp_path / "report.html").read_text("utf-8")).findall(".//article")
    highest, inliers, missed = [True, True], [False, False], [True, True]
    assert [card.find(".//img") is not None for card in cards] == highest + inliers + missed
    assert pixels(cards[0].find(".//img").get("src")).shape == (96, 192, 3)
    assert "a&b.png" in text(cards[0])
    assert "must end in .html" in cli(*words, "-o", "id.npz").err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": "imgae"}, "did you mean 'image'"),
        ({"images": "kind_logits"}, r"has shape \(3,\)"),
        ({"images": np.zeros((3, 3))}, "name of a column"),
        ({"top": 10**6}, "from 0 to 200"),
        ({"alpha": 5}, "between 0 and 1"),
        ({"posterior": "a.posterior"}, "Posterior.load"),
    ],
)
def test_mistakes_are_named(world, options, message):
    with pytest.raises(mlnood.Error, match=message):
        report.page(world.detector, world.inliers, **options)


def test_on_traffic_signs(shared_data, quick):
    folder = shared_data / "gtsrb"
    detector = mlnood.Detector(mlnood.Rules.shipped("gtsrb"), "energy").fit(folder / "val.npz")
    rows = body(quick(detector, folder / "test.npz", folder / "ood-cifar10.npz"), "rules")
    # A row has one class, so it breaks at most one rule; the data's notes say that 79.5% do.
    assert len(rows) == 43
    assert sum(float(row[3].strip("<%")) for row in rows) == pytest.approx(79.5, abs=0.5)


def test_the_worst_set_stands_beside_the_mean(world, full):
    root = parsed(full.read_text("utf-8"))
    results = world.detector.compare(world.inliers, world.outliers).results
    for detector, *cells in body(root, "detectors"):
        by_set = results[detector.split()[0]]
        worst = min(world.outliers, key=lambda name: by_set[name].auroc)
        assert cells[3] == f"{100 * by_set[worst].auroc:.2f} {worst}"
    assert text(root.find(".//*[@id='worst']")).endswith(worst)


def test_missed_outliers_are_the_lowest_that_are_not_flagged(world, quick):
    odd = next(iter(world.outliers.values()))
    odd = {name: np.concatenate([odd[name][:70], world.inliers[name][:10]]) for name in odd}
    score, _, flagged = world.detector.assess(odd)
    caught = {name: column[flagged.numpy()] for name, column in odd.items()}
    root = quick(world.detector, world.inliers, {"caught": caught, "odd": odd}, top=2)
    section = root.find(".//*[@id='missed']")
    assert [text(each) for each in section.iter("h3")] == [f"odd {(~flagged).sum()} of 80 missed"]
    expected = [f"Row {row} not flagged" for row in score.argsort()[:2].tolist()]
    assert [text(each) for each in section.iter("h4")] == expected


def test_each_concepts_accuracy(world, quick, full):
    assert parsed(full.read_text("utf-8")).find(".//*[@id='concepts']") is None
    red = world.inliers["red_logits"] > 0
    red[:30] = ~red[:30]
    labels = {"kind_labels": world.inliers["kind_logits"].argmax(1), "red_labels": red}
    rows = body(quick(world.detector, world.inliers | labels, top=0), "concepts")
    assert rows[0][:2] == ["red", "90.0%"] and ["kind", "100%", ""] in rows
    page = quick(world.detector, world.inliers | {"red_labels": ["mauve"] * 300}, top=0)
    assert "could not be measured" in text(page.find(".//*[@id='concepts']"))
