"""`mlnood demo`."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        metavar="FOLDER",
        default="demo-output",
        help="for the picture, rules, model and data (default: %(default)s)",
    )
    parser.add_argument("--seed", metavar="N", type=int, default=0)


def run(args: argparse.Namespace) -> None:
    from mlnood import demo

    demo.run(args.output, args.seed)
