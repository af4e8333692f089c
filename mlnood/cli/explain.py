"""`mlnood explain`: each part's and each rule's share of a score, and the repair."""

import argparse

from mlnood.cli.common import add_json, add_model, show
from mlnood.cli.inputs import add_annotations, opened


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("data", metavar="DATA", nargs="+", help="files, folders or globs")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--row", metavar="N", type=int, action="append", help="counted from 0; may be repeated"
    )
    which.add_argument("--top", metavar="N", type=int, help="the N highest scores (default: 5)")
    add_annotations(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood.detector import Detector

    detector = Detector.load(args.model)
    top = 5 if args.row is None and args.top is None else args.top
    with opened(args, args.data, rules=detector.rules) as data:
        explanations = detector.explain(data, rows=args.row, top=top)
    if args.json:
        show(explanations, args)
    else:  # every row that was asked for, however many
        print("\n\n".join(map(repr, explanations)))
