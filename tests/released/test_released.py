"""What users saved with a released version opens in this one, and gives the same outputs."""

import json
from pathlib import Path

import numpy as np
import pytest
from released.outputs import outputs_of

from mlnood import Detector

FILES = sorted(Path(__file__).parent.glob("*/*.mlnood"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_file_gives_its_outputs(path, monkeypatch):
    if "pretrained" in path.name:
        pytest.importorskip("transformers", minversion="5")  # which wrote the tiny vision model
    monkeypatch.chdir(path.parent)  # where the networks find their vision model
    inputs = json.loads(Path("inputs.json").read_text())
    expected = json.loads(Path("outputs.json").read_text())[path.name]
    found = outputs_of(path, inputs)
    assert list(found) == list(expected)
    for name, values in expected.items():
        # Another processor rounds single precision otherwise.
        np.testing.assert_allclose(found[name], values, rtol=1e-3, atol=1e-5, err_msg=name)


def test_no_released_file_has_gone():
    for listed in Path(__file__).parent.glob("*/outputs.json"):
        names = {path.name for path in listed.parent.glob("*.mlnood")}
        assert names == set(json.loads(listed.read_text()))


def test_the_first_saved_detector_gives_its_scores():
    saved = Path(__file__).with_name("first_detector.mlnood")
    expected = json.loads(saved.with_suffix(".json").read_text())
    score, p_value, _ = Detector.load(saved).assess(expected["data"])
    assert score.tolist() == pytest.approx(expected["score"], rel=1e-3)
    assert p_value.tolist() == pytest.approx(expected["p_value"], abs=0.011)
