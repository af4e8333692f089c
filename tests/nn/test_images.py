import json
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_models import tiny_model

import mlnood
from mlnood import Rules
from mlnood.nn import ConceptNetwork, ConvNet, ImageFiles, Pretrained, labelled_images, read_image

TEXT = """
concept class: {stop, "no entry", parking}
concept color: {red, blue}
class = parking <-> color = blue
"""
RULES = Rules.parse(TEXT)
PAINTS = {"stop": (220, 30, 30), "No Entry": (200, 200, 30), "parking": (30, 30, 220)}
GREYS = np.arange(0, 240, 10, np.uint8).reshape(4, 6)
PREPARE = ConvNet((2,), size=8).prepare


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "signs.rules").write_text(TEXT)
    random = np.random.default_rng(0)
    for name, paint in PAINTS.items():
        (tmp_path / "images" / name).mkdir(parents=True)
        for index in range(12):
            pixels = paint + random.integers(-25, 25, (20 + index, 24, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(f"images/{name}/{index:02}.png")
    return tmp_path / "images"


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", Image.fromarray(GREYS)),
        ("16.png", Image.fromarray(GREYS.astype(np.uint16) * 257)),
        ("16.pgm", Image.fromarray(GREYS.astype(np.uint16) * 257)),
        ("float.tiff", Image.fromarray(GREYS / np.float32(255))),
        ("cmyk.tiff", Image.fromarray(GREYS).convert("CMYK")),
        ("palette.gif", Image.fromarray(GREYS).convert("P")),
        ("rgba.png", Image.fromarray(GREYS).convert("RGBA")),
        ("rgb.ppm", Image.fromarray(GREYS).convert("RGB")),
    ],
)
def test_every_mode_reads_as_the_same_picture(tmp_path, name, image):
    image.save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), np.dstack([GREYS] * 3))


def test_rotation_and_transparency_are_as_a_viewer_shows_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREYS)).save(tmp_path / "turned.png", exif=exif)
    assert np.array_equal(np.array(read_image(tmp_path / "turned.png"))[..., 0], GREYS)
    Image.new("RGBA", (2, 2), (9, 99, 9, 0)).save(tmp_path / "clear.png")
    assert read_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)


def test_an_avif_photograph_is_found_and_turned(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (32, 16), "red").save(tmp_path / "phone.avif", exif=exif)
    [path] = mlnood.nn.ImageFiles(tmp_path, PREPARE).paths
    image = read_image(path)
    assert image.size == (16, 32)
    assert image.getpixel((8, 8)) == pytest.approx((255, 0, 0), abs=5)


@pytest.mark.parametrize("keep", [0, 20, 300])
def test_a_corrupt_file_is_named(folder, cli, keep):
    broken = folder / "stop" / "03.png"
    broken.write_bytes(broken.read_bytes()[:keep])
    result = cli("train", "signs.rules", "images", "--backbone", "convnet", "-o", "n")
    assert result.status == 1 and "03.png" in result.err and not (folder.parent / "n").exists()


def test_folders_give_labels_past_stray_files(folder):
    for stray in ("notes.txt", "stop/Thumbs.db", "stop/._00.png", ".DS_Store"):
        (folder / stray).write_text("no image")
    (folder / "stop" / "loop").symlink_to(folder)
    images, labels = labelled_images(RULES, folder.parent / "images", PREPARE)
    assert labels["class_labels"].tolist() == ["no entry"] * 12 + ["parking"] * 12 + ["stop"] * 12
    assert images[[0, 35]].shape == (2, 3, 8, 8)
    assert [path.name for path in images.skipped] == ["notes.txt", "Thumbs.db"]
    (folder / "stop").rename(folder / "stpo")
    with pytest.raises(mlnood.Error, match=r"stpo is not a folder named.*did you mean 'stop'"):
        labelled_images(RULES, folder, PREPARE)
    with pytest.raises(mlnood.Error, match="No such file"):
        ImageFiles(folder / "absent", PREPARE)


def test_the_official_gtsrb_layout(tmp_path):
    rules, root = Rules.shipped("gtsrb"), tmp_path / "Final_Training" / "Images"
    for index in (0, 14):
        (root / f"{index:05}").mkdir(parents=True)
        Image.new("RGB", (30, 29)).save(root / f"{index:05}" / "00000_00000.ppm")
    table = root / "00014" / "GT-00014.csv"
    table.write_text(
        "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId\n"
        "00000_00000.ppm;30;29;5;5;25;24;14\n"
    )
    labels = labelled_images(rules, tmp_path, PREPARE)[1]
    assert labels["class_labels"].tolist() == ["speed_limit_20", "stop"]
    assert labelled_images(rules, table.parent, PREPARE, table)[1]["class_labels"] == ["stop"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,class\nstop/00.png,stop\nstop/99.png,stop", r"line 3\): there is no file"),
        ("file,class\nstop/00.png,stpo", "line 2.*did you mean 'stop'"),
        ("file,kind\nstop/00.png,stop", "labels none of the concepts"),
        ("id,class\nstop/00.png,stop", "needs a column 'file'"),
    ],
)
def test_mistakes_in_a_table_of_labels(folder, text, message):
    (folder / "labels.csv").write_text(text)
    with pytest.raises(mlnood.Error, match=message):
        labelled_images(RULES, folder, PREPARE, folder / "labels.csv")


def test_a_table_may_leave_labels_out(folder):
    (folder / "t.csv").write_text("File,Class,color\nstop\\01.png,Stop,\nparking/00.png,,blue\n")
    images, labels = labelled_images(RULES, folder, PREPARE, folder / "t.csv")
    assert images.paths == [folder / "stop/01.png", folder / "parking/00.png"]
    assert labels["class_labels"].tolist() == ["stop", ""]
    assert labels["color_labels"].tolist() == ["", "blue"]


def test_accents_match_however_they_are_stored(folder):
    (folder / "stop/00.png").rename(folder / "arre\u0302t.png")
    (folder / "t.csv").write_text("file,class\narr\u00eat.png,stop\n", encoding="utf-8")
    assert labelled_images(RULES, folder, PREPARE, folder / "t.csv")[0].paths[0].is_file()


def test_from_a_folder_to_an_explained_image(folder, cli):
    model = tiny_model(folder.parent / "vit")
    assert not cli("train", "signs.rules", "images", "--backbone", "vit", "-o", "n").status
    result = cli("extract", "n", "images", "-o", "val.npz", "--head", "head.npz")
    assert "class 100.0%, color 100.0%" in result.err
    assert mlnood.load("val.npz")["file"][0].endswith("00.png")
    assert not cli("fit", "signs.rules", "val.npz", "--head", "head.npz", "-o", "m").status
    Image.new("RGB", (9, 9), "lime").save("new.jpg")
    verdict = cli("extract", "n", "new.jpg", "--model", "m").out
    assert verdict.startswith("new.jpg: OUTLIER at alpha = 0.05\nscore ")
    rows = json.loads(cli("extract", "n", "images", "--model", "m", "--json").out)
    scores = mlnood.Detector.load("m").score("val.npz").tolist()
    assert [row["score"] for row in rows] == pytest.approx(scores, rel=1e-3)
    assert len(cli("extract", "n", "images", "--model", "m").out.splitlines()) == 38
    assert cli("extract", "n", "new.jpg").out.startswith("file,class_logits_0,")

    assert "also an input" in cli("extract", "n", "new.jpg", "-o", "n").err
    assert "cannot use device" in cli("extract", "n", "new.jpg", "--device", "abacus").err
    tiny_model(model, seed=1)
    assert "has changed since heads were trained" in cli("extract", "n", "new.jpg").err
    shutil.rmtree(model)
    assert "vit is not a folder" in cli("extract", "n", "new.jpg").err


def test_a_fine_tuned_backbone_is_saved_with_its_heads(folder, cli):
    published = Pretrained(tiny_model(folder.parent / "vit"))
    words = "--backbone", "vit", "--fine-tune", "--epochs", 1, "-o", "n"
    assert not cli("train", "signs.rules", "images", *words).status
    tuned, x = ConceptNetwork.load("n"), ImageFiles(folder, published.prepare)[:2]
    assert 0 < (tuned(x)["features"] - published(x)).abs().max() < 0.5


def test_a_models_own_code_is_never_run(tmp_path):
    model = tiny_model(tmp_path / "vit")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (model / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(mlnood.Error, match="cannot load the vision model"):
        Pretrained(model)
    assert not (tmp_path / "ran").exists()


def test_a_missing_extra_names_its_command(folder, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "[transformers]" in cli("train", "signs.rules", "images", "-o", "n").err


def test_a_published_backbone(folder):
    try:
        backbone = Pretrained("facebook/dinov2-small")
    except mlnood.Error as error:
        pytest.skip(str(error))
    with torch.no_grad():
        red, other_red, blue = backbone(ImageFiles(folder, backbone.prepare)[[24, 25, 12]])
    assert red.shape == (384,) and red.dist(other_red) < red.dist(blue)


def test_given_facts_come_from_the_table_of_labels(folder, cli):
    given = "given road: {town, lane}\ngiven number limit\n"
    (folder.parent / "signs.rules").write_text(
        TEXT + given + "class = parking -> road = town and limit < 50"
    )
    files = [f"{name}/{index:02}.png" for name in PAINTS for index in range(12)]
    lines = [f"{file},{file.partition('/')[0]},town,30" for file in files]
    (folder.parent / "all.csv").write_text("\n".join(["file,class,road,limit", *lines]))
    (folder.parent / "new.csv").write_text("file,road,limit\nparking/00.png,lane,30")
    backbone = tiny_model(folder.parent / "clip", "clip")
    labels = "images", "--labels", "all.csv"
    assert not cli("train", "signs.rules", *labels, "--backbone", backbone, "-o", "n").status
    assert "given (limit, road); a --labels table" in cli("extract", "n", "images").err
    assert not cli("extract", "n", *labels, "-o", "val.npz").status
    assert not cli("fit", "signs.rules", "val.npz", "-o", "m").status
    verdict = cli("extract", "n", "images", "--labels", "new.csv", "--model", "m").out
    assert "OUTLIER" in verdict and "road = lane" in verdict
