import pickle
from pathlib import Path

import pytest
import torch
from exportable import CASES, fitted
from signs import RULES, signs

import mlnood
from mlnood import Detector, Rules

ROWS = torch.export.Dim("rows")


def tensors(data):
    return {name: torch.tensor(array) for name, array in data.items()}


def assert_agrees(module, detector, draw):
    for rows in (1, 2, 50):
        data = tensors(draw(rows, 1))
        score, p_value = module(data)
        torch.testing.assert_close(score, detector.score(data), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(p_value, detector.p_value(data), rtol=0, atol=0.011)


@pytest.mark.parametrize("name", CASES)
def test_the_module_is_the_detector_for_any_number_of_rows(name):
    detector, draw = fitted(name)
    module = detector.module()
    assert_agrees(module, detector, draw)
    no_rows = {name: array[:0] for name, array in draw(1, 1).items()}
    assert [len(output) for output in module(no_rows)] == [0, 0]


def test_it_exports_compiles_pickles_and_keeps_its_precision():
    detector, draw = fitted("default")
    module, example = detector.module(), tensors(draw(5, 0))
    shapes = ({name: {0: ROWS} for name in example},)
    exported = torch.export.export(module, (example,), dynamic_shapes=shapes)
    assert_agrees(exported.module(), detector, draw)
    assert_agrees(torch.compile(module, fullgraph=True, backend="eager"), detector, draw)
    assert_agrees(pickle.loads(pickle.dumps(module.half())), detector, draw)

    other = fitted("paper")[0].module()
    other.load_state_dict(module.state_dict())
    assert_agrees(other, detector, draw)


def test_a_row_that_the_detector_refuses_gets_nan():
    detector, draw = fitted("numbers and masks")
    data = tensors(draw(7, 1))
    data["slot_mask"][0] = True
    data["digit_logits"][0] = torch.nan
    data["looks_logits"][1, 0] = torch.inf
    data["size"][2] = 3
    data["speed"][3] = torch.nan
    data["speed_std"][4] = -1
    for found in detector.module()(data):
        assert found.isnan().tolist() == [True] * 5 + [False] * 2


def test_a_model_that_noted_no_columns_takes_logits():
    detector = Detector.load(
        Path(__file__).parents[1] / "released/format1/detector-expected.mlnood"
    )
    module = detector.module()
    data = {name: torch.randn(4, *shape) for name, (shape, _) in module.inputs.items()}
    torch.testing.assert_close(module(data)[0], detector.score(data), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"reading": "map"}, "'map'"),
        ({"missing": "marginalise"}, "marginalise"),
        ({"base": {"mine": lambda rows: rows["lit_logits"]}}, "'mine'"),
    ],
)
def test_what_cannot_be_exported_is_named(settings, name):
    detector = Detector(Rules.parse(RULES), **{"base": None} | settings).fit(signs(50, 0))
    with pytest.raises(mlnood.Error, match=name):
        detector.module()


@pytest.mark.skipif(torch.__version__ < "2.9", reason="compiling a network needs torch 2.9")
@pytest.mark.filterwarnings("ignore")  # of the tracer, which is then refused
def test_a_network_exports_and_compiles_with_its_detector(with_network):
    module, inputs = with_network(0)
    exported = torch.export.export(module, (inputs[:5],), dynamic_shapes=({0: ROWS},)).module()
    for twin in (exported, torch.compile(module, fullgraph=True, backend="eager")):
        for rows in (1, 9):
            expected = module(inputs[:rows])
            torch.testing.assert_close(twin(inputs[:rows]), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(mlnood.Error, match=r"use torch\.export"):
        torch.jit.trace(module, inputs[:2])
    module.detector.calibrate(module.outputs(inputs + 1))
    with pytest.raises(mlnood.Error, match=r"call record\(\)"):
        torch.export.export(module, (inputs,))


def test_a_network_s_state_dict_holds_its_detector(with_network, tmp_path):
    (first, inputs), (second, _) = with_network(0), with_network(1)
    torch.save(first.state_dict(), tmp_path / "weights.pt")
    second.load_state_dict(torch.load(tmp_path / "weights.pt", weights_only=True))
    assert torch.equal(second(inputs), first(inputs))


def test_a_state_dict_without_a_detector_still_loads_its_network(with_network):
    (first, inputs), (second, _) = with_network(0), with_network(1)
    before = second.detector.score(first.outputs(inputs))
    second.load_state_dict({k: v for k, v in first.state_dict().items() if k != "_extra_state"})
    assert torch.equal(second(inputs), before)
