"""`mlnood fmt RULES...`: lay rule files out in the standard way."""

import argparse

from mlnood.cli.common import say
from mlnood.display import printable
from mlnood.files import read_text, write_text
from mlnood.logic.layout import tidy
from mlnood.logic.reader import locate
from mlnood.logic.source import Source


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rules", metavar="RULES", nargs="+", help=".rules files, changed in place")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="only fail if a file would change")
    mode.add_argument("--stdout", action="store_true", help="print the result, and change nothing")


def run(args: argparse.Namespace) -> int:
    # Every file is read first, so that a mistake in one leaves them all as they were.
    texts = {path: tidy(Source.read(path)) for path in map(locate, args.rules)}
    if args.stdout:
        print(printable("".join(texts.values())), end="")
        return 0
    # Line ends are the platform's affair, and reading turns them all into one kind.
    changed = [path for path, text in texts.items() if read_text(path) != text]
    for path in changed:
        if not args.check:
            write_text(path, texts[path])
        say(f"{path} {'is not in the standard layout' if args.check else 'is reformatted'}")
    return int(args.check and bool(changed))
