"""Arguments that commands share, and how they speak: results alone go to standard output."""

import argparse
import glob
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from mlnood.display import Tabular, printable


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a detector that `mlnood fit` saved")


def add_alpha(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--alpha", metavar="RATE", type=float, default=0.05, help="false-alarm rate (default: 0.05)"
    )


def expanded(patterns: Sequence[str]) -> list[str]:
    """As a shell expands them, which it does not do if they are quoted, or on Windows."""
    paths = []
    for pattern in patterns:
        is_plain = os.path.exists(pattern)  # noqa: PTH110 (pathlib raises for a very long name)
        matches = [] if is_plain else glob.glob(pattern, recursive=True)  # noqa: PTH207
        paths += sorted(matches) or [pattern]
    return paths


def by_name(paths: Sequence[str]) -> dict[str, str]:
    """Paths under short names for a table: their stems, unless two would be the same."""
    paths = expanded(paths)
    short = {Path(path).stem: path for path in paths}
    return short if len(short) == len(set(paths)) else {path: path for path in paths}


def show(result: Tabular, args: argparse.Namespace) -> None:
    print(result.to_json() if args.json else printable(str(result)))


def say(message: object) -> None:
    print(printable(str(message)), file=sys.stderr)
