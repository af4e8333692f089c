import json
from pathlib import Path

import numpy as np
import pytest
import torch
from exportable import fitted

import mlnood
from mlnood import Rules
from mlnood.export import file, portable, to_onnx

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="exporting needs torch 2.9")


def test_the_command_writes_a_file_that_needs_only_onnxruntime(cli, tmp_path):
    detector, draw = fitted("numbers and masks")
    detector.save(tmp_path / "model")
    assert cli("export", tmp_path / "model", "-o", tmp_path / "model.onnx").status == 0
    assert {path.name for path in tmp_path.iterdir()} == {"model", "model.onnx"}
    assert str(tmp_path).encode() not in (tmp_path / "model.onnx").read_bytes()
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    columns = json.loads(metadata["columns"])
    assert list(columns) == [each.name for each in session.get_inputs()]
    assert columns["size"]["values"] == [1, 2, 5] and len(Rules.parse(metadata["rules"])) == 4
    assert columns["looks_logits"]["objects"] == [["bright", "sharp"]]
    assert [columns[name]["objects"] for name in ("level", "slot_mask")] == [[[0, 1, 2]]] * 2

    data = draw(300, 1)
    inputs = {name: data[name].astype(column["dtype"]) for name, column in columns.items()}
    expected = detector.assess(inputs)
    inputs["speed"][0] = np.nan
    score, p_value = session.run(["score", "p_value"], inputs)
    assert np.isnan(score[0]) and np.isnan(p_value[0])
    np.testing.assert_allclose(score[1:], expected.score[1:], rtol=1e-4, atol=1e-4)
    assert np.array_equal(p_value[1:] <= 0.05, expected.outlier[1:])
    assert session.run(None, {name: rows[:0] for name, rows in inputs.items()})[0].shape == (0,)


def test_a_network_goes_into_the_same_file(with_network, tmp_path):
    module, inputs = with_network(0)
    to_onnx(module, tmp_path / "model.onnx", inputs[:1])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    [score] = session.run(["score"], {"images": inputs.numpy()})
    np.testing.assert_allclose(score, module(inputs), rtol=1e-4, atol=1e-4)


def test_the_command_takes_a_saved_network(cli, tmp_path):
    saved = Path(__file__).parents[1] / "released/format1/network-trained-convnet.mlnood"
    network = mlnood.nn.ConceptNetwork.load(saved)
    pictures = np.random.default_rng(0).integers(256, size=(40, 3, 8, 8), dtype=np.uint8)
    outputs = mlnood.nn.collect(network, pictures)
    detector = mlnood.Detector(network.rules, base=None).fit(outputs)
    detector.save(tmp_path / "model")
    done = cli("export", tmp_path / "model", "--network", saved, "-o", tmp_path / "model.onnx")
    assert done.status == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    [p_value] = session.run(["p_value"], {"images": pictures})
    np.testing.assert_allclose(p_value, detector.p_value(outputs), atol=0.05)


def test_a_file_that_disagrees_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "_TOLERANCE", -1)
    with pytest.raises(mlnood.Error, match="was not kept"):
        to_onnx(fitted("from the head")[0], tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("count", [1, 5, 33, 36, 400])
@pytest.mark.parametrize("right", [False, True])
def test_the_portable_search_is_torch_s(count, right):
    random = np.random.default_rng(count)
    bounds = torch.from_numpy(np.sort(random.integers(50, size=(3, count)))).double()
    values = torch.from_numpy(random.integers(-2, 53, size=(3, 80))).double()
    values[:, 0] = torch.inf
    search = portable.DECOMPOSITIONS[torch.ops.aten.searchsorted.Tensor]
    assert search(bounds, values, right=right).equal(
        torch.searchsorted(bounds, values, right=right)
    )
