import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny_models import tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_traffic_signs(shared_data, monkeypatch, capsys):
    monkeypatch.setenv("MLNOOD_DATA", str(shared_data))
    comparison = runpy.run_path(EXAMPLES / "traffic_signs.py")["main"](["--quick"])
    assert comparison.mean() > 0.7 and "p-value" in capsys.readouterr().out


def test_traffic_signs_keeps_official_tracks_apart(tmp_path):
    for label, track, frame in np.ndindex(2, 10, 2):
        (tmp_path / f"{label:05}").mkdir(exist_ok=True)
        image = Image.new("RGB", (30, 28), (label, track, frame))
        image.save(tmp_path / f"{label:05}/{track:05}_{frame:05}.ppm")
    splits, _ = runpy.run_path(EXAMPLES / "traffic_signs.py")["official"](tmp_path)
    tracks = [set(map(tuple, images[:, :2, 0, 0].tolist())) for images, _ in splits]
    assert list(map(len, tracks)) == [16, 2, 2] and len(set.union(*tracks)) == 20


def test_fashion_mnist(tmp_path, monkeypatch):
    example = runpy.run_path(EXAMPLES / "fashion_mnist.py")
    if not example["FOLDER"].is_dir():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    monkeypatch.chdir(tmp_path)
    assert example["main"](["--quick"]).mean() > 0.65
    assert "data:image/" in (tmp_path / "fashion-report.html").read_text(encoding="utf-8")


def test_juice_bottles(shared_data, tmp_path, capsys):
    """With a random model in place of SigLIP, only the measurements see anything."""
    chosen = {
        "train/good": slice(30),
        "test/good": slice(4),
        "test/logical_anomalies": slice(44, 48),
    }
    for folder, files in chosen.items():
        (tmp_path / folder).mkdir(parents=True)
        for file in sorted((shared_data / "bottles" / folder).iterdir())[files]:
            (tmp_path / folder / file.name).symlink_to(file)
    model = tiny_model(tmp_path / "clip", "clip")
    runpy.run_path(EXAMPLES / "juice_bottles.py")["main"]([str(tmp_path), "--model", str(model)])
    lines = capsys.readouterr().out.splitlines()
    assert sum("breaks 'it is full enough'" in line for line in lines) == 4
    assert lines[-1].startswith("AUROC ")
