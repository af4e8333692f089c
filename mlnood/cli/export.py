"""`mlnood export`: a saved detector as one ONNX file."""

import argparse

from mlnood.cli.common import add_json, add_model, say
from mlnood.display import to_json
from mlnood.files import check_outputs


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("-o", "--output", metavar="FILE", required=True, help="the .onnx file")
    parser.add_argument(
        "--like",
        metavar="DATA",
        help="take the columns in the form that these rows have (default: as in the fit)",
    )
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    check_outputs([args.output], [args.model, args.like])

    from mlnood.detector import Detector
    from mlnood.export import to_onnx

    difference = to_onnx(Detector.load(args.model), args.output, args.like)
    if args.json:
        print(to_json({"output": args.output, "largest_difference": difference}))
    say(f"Saved {args.output}. On made-up rows its scores agree within {difference:.1g}.")
