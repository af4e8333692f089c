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
    parser.add_argument(
        "--pictures", action="store_true", help="only draw the pictures that the tutorial uses"
    )
    parser.add_argument("--seed", metavar="N", type=int, default=0)


def run(args: argparse.Namespace) -> None:
    from mlnood import demo
    from mlnood.demo.tutorial import draw_pictures

    if args.pictures:
        draw_pictures(args.output, args.seed)
    else:
        demo.run(args.output, args.seed)
