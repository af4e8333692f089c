"""`mlnood calibrate`: new thresholds for a detector whose inputs have drifted."""

import argparse

from mlnood.cli.common import add_json, add_model, say, show
from mlnood.cli.inputs import add_annotations, add_scheduler, opened


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("data", metavar="DATA", nargs="+", help="new in-distribution rows")
    parser.add_argument(
        "-o",
        "--output",
        metavar="MODEL",
        help="save the recalibrated detector here (default: only report the drift)",
    )
    add_annotations(parser)
    add_scheduler(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood.detector import Detector
    from mlnood.files import check_outputs

    check_outputs([args.output], [args.model])
    detector = Detector.load(args.model)
    with opened(args, args.data, args.output, detector.rules) as data:
        drift = detector.drift(data)
        if args.output:
            detector.calibrate(data).save(args.output)
    show(drift, args)
    if args.output:
        say(f"{detector.notes()[-1]}\nSaved {args.output}.")
