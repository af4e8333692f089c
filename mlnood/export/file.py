"""Writing an ONNX file, which is kept only if it agrees with the detector."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlnood.data import as_tensor
from mlnood.detector import Detector
from mlnood.errors import Error, SettingError
from mlnood.export.portable import DECOMPOSITIONS
from mlnood.export.probe import probe_rows
from mlnood.files import PathLike, atomic, check_model_output
from mlnood.nn import DetectorModule
from mlnood.schema import Concept, Number

OUTPUTS = ("score", "p_value")
_TOLERANCE = 1e-3  # of a score, or of 1 if it is smaller; single precision sums in another order

Inputs = dict[str, Tensor]


def to_onnx(model: Detector | DetectorModule, path: PathLike, example: Any = None) -> float:
    """Write one file, and return the largest difference that the check found in a score.

    For a `Detector`, the inputs are its columns; `example` may be data that has them in another
    form than the fit's had. For a `DetectorModule`, `example` is a batch of the network's inputs,
    or a mapping with those under "images" and any given columns beside them.
    """
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise Error("exporting needs ONNX's packages: from the checkout, pip install '.[onnx]'")
    if torch.__version__ < "2.9":
        raise Error(f"exporting needs torch 2.9 or newer, not {torch.__version__}")
    check_model_output(path)
    if isinstance(model, DetectorModule):
        detector = model.detector
        inputs, graph, reference = _with_network(model, example)
    else:
        detector, graph = model, model.module(example)
        inputs, reference = probe_rows(graph), detector.score

    program = _translated(graph, inputs)
    program.model.metadata_props.update(_metadata(detector, inputs))
    with atomic(path) as scratch:
        program.save(scratch, external_data=False)
        return _largest_difference(scratch, inputs, reference)


def _with_network(
    model: DetectorModule, example: Any
) -> tuple[Inputs, nn.Module, Callable[[Inputs], Tensor]]:
    if example is None:
        raise SettingError("to export a network, pass a batch of its inputs as the example")
    named = example if isinstance(example, Mapping) else {"images": example}
    inputs = {name: as_tensor(column, name) for name, column in named.items()}
    # With a single row, the exporter would fix the size of the batch.
    inputs = {name: torch.cat([column, column]) for name, column in inputs.items()}

    def reference(rows: Inputs) -> Tensor:
        return model(rows["images"], {name: rows[name] for name in rows if name != "images"})

    return inputs, _WithNetwork(model), reference


class _WithNetwork(nn.Module):
    def __init__(self, model: DetectorModule) -> None:
        super().__init__()
        self.outputs, self.scorer = model.outputs, model.record()

    def forward(self, rows: Inputs) -> tuple[Tensor, Tensor]:
        return self.scorer(rows | self.outputs(rows["images"]))


def _translated(graph: nn.Module, inputs: Inputs) -> Any:
    rows = torch.export.Dim.DYNAMIC
    shapes = ({name: {0: rows} for name in inputs},)
    with _quietly(), torch.no_grad():
        exported = torch.export.export(graph, (inputs,), dynamic_shapes=shapes, strict=False)
        program: Any = torch.onnx.export(
            exported.run_decompositions(DECOMPOSITIONS),
            input_names=list(inputs),
            output_names=list(OUTPUTS),
            dynamo=True,
            verbose=False,
        )
    for value in [*program.model.graph.inputs, *program.model.graph.outputs]:
        value.shape = type(value.shape)(["rows", *value.shape[1:]])
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return program


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on much that is no concern of the user's."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _metadata(detector: Detector, inputs: Inputs) -> dict[str, str]:
    columns = {
        name: {"shape": column.shape[1:], "dtype": str(column.dtype).removeprefix("torch.")}
        | _meaning(name, detector)
        for name, column in inputs.items()
    }
    mln = detector.mln
    rules = "" if mln is None else str(mln.rules.with_weights(mln.weights.tolist()))
    metadata = {"rules": rules, "columns": json.dumps(columns, ensure_ascii=False)}
    if detector.scorer.parts.reading == "strict" and mln is not None:
        metadata["always_flag_from"] = str(detector.scorer.fusion.always_flag)
    return metadata


def _meaning(column: str, detector: Detector) -> dict[str, Any]:
    """The order of a column's values, and of the objects or flags along its first axes."""
    rules, layout = detector.rules, detector.layout
    declared: dict[str, Concept | Number] = {each.name: each for each in layout.concepts}
    for concept in layout.concepts:
        if concept.flags:
            declared[concept.flags.name] = Concept(concept.flags.name, domains=(concept.flags,))
    if rules is not None:
        declared |= {number.name: number for number in rules.numbers}
        declared |= {domain.mask.name: domain.mask for domain in rules.domains}
    found = declared.get(column) or declared.get(column.rpartition("_")[0])
    if found is None or column.endswith("_score"):
        return {"values": None, "objects": []}
    values = list(found.values) if isinstance(found, Concept) else None
    return {"values": values, "objects": [list(domain.objects) for domain in found.domains]}


def _largest_difference(path: Path, inputs: Inputs, reference: Callable[[Inputs], Tensor]) -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    read = [each.name for each in session.get_inputs()]
    largest = 0.0
    for rows in slice(None), slice(1):
        batch = {name: column[rows] for name, column in inputs.items()}
        found = session.run(["score"], {name: batch[name].numpy(force=True) for name in read})[0]
        expected = reference(batch).numpy(force=True)
        difference = float((np.abs(found - expected) / np.abs(expected).clip(1)).max())
        if not difference <= _TOLERANCE:
            raise Error(
                f"the exported scores differ from the detector's by up to {difference:.1g}, "
                "so the file was not kept"
            )
        largest = max(largest, difference)
    return largest
