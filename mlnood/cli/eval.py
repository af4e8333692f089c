"""`mlnood eval`: the bases alone, the rules alone and the fusion, side by side."""

import argparse

from mlnood.cli.common import add_alpha, add_json, add_model, by_name, show
from mlnood.cli.inputs import add_scheduler, opened


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--id", metavar="FILE", required=True, help="in-distribution test rows")
    parser.add_argument(
        "--ood",
        metavar="FILE",
        nargs="+",
        action="extend",
        required=True,
        help="outliers; each file is one set; may be repeated",
    )
    parser.add_argument(
        "--refine",
        metavar="METHOD",
        nargs="?",
        const="refine",
        help="also show the fusion after test-time refinement (default method: refine)",
    )
    add_alpha(parser)
    add_scheduler(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood.data import load
    from mlnood.detector import Detector

    detector = Detector.load(args.model)
    with opened(args, args.id) as inliers:
        sets = {name: load(path, client=inliers.client) for name, path in by_name(args.ood).items()}
        show(detector.compare(inliers, sets, args.alpha, refine=args.refine), args)
