"""`mlnood export`: a saved detector as one ONNX file."""

import argparse
from typing import TYPE_CHECKING

from mlnood.cli.common import add_json, add_model, say
from mlnood.display import to_json
from mlnood.errors import SettingError
from mlnood.files import check_outputs

if TYPE_CHECKING:
    from torch import Tensor

    from mlnood.detector import Detector
    from mlnood.nn import DetectorModule


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the .onnx file")
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument(
        "--network",
        metavar="FILE",
        help="put this saved network into the file too, whose input is then prepared pictures",
    )
    inputs.add_argument(
        "--like",
        metavar="DATA",
        help="take the columns in the form that these rows have (default: as in the fit)",
    )
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    check_outputs([args.output], [args.model, args.network, args.like])

    from mlnood.detector import Detector
    from mlnood.export import to_onnx

    detector = Detector.load(args.model)
    if args.network is None:
        difference = to_onnx(detector, args.output, args.like)
    else:
        module, pictures = _with_network(detector, args.network)
        difference = to_onnx(module, args.output, pictures)
    if args.json:
        print(to_json({"output": args.output, "largest_difference": difference}))
    say(f"Saved {args.output}. On made-up rows its scores agree within {difference:.1g}.")


def _with_network(detector: "Detector", path: str) -> tuple["DetectorModule", "Tensor"]:
    """The two as one module, and a made-up batch of its inputs."""
    import numpy as np
    import torch
    from PIL import Image

    from mlnood.nn import ConceptNetwork, DetectorModule

    network = ConceptNetwork.load(path)
    if network.measurements:
        raise SettingError(f"{path} runs your own measurements, which cannot be exported")
    noise = np.random.default_rng(0).integers(256, size=(2, 64, 64, 3), dtype=np.uint8)
    pictures = torch.stack([network.prepare(Image.fromarray(pixels)) for pixels in noise])
    return DetectorModule(network, detector), pictures
