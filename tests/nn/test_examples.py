import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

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
