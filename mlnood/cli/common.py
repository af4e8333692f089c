"""How commands speak: results to standard output, everything else to standard error."""

import argparse
import sys

from mlnood.display import Tabular, printable


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def show(result: Tabular, args: argparse.Namespace) -> None:
    print(result.to_json() if args.json else printable(str(result)))


def say(message: object) -> None:
    print(printable(str(message)), file=sys.stderr)
