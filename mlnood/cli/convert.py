"""`mlnood convert MLN [DB...]`: Alchemy's files as a rule file and a data set."""

import argparse
from pathlib import Path

from mlnood.cli.common import say
from mlnood.cli.init import emit, refuse_existing
from mlnood.errors import SettingError
from mlnood.files import check_outputs
from mlnood.logic.alchemy import convert
from mlnood.logic.source import Source


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("mln", metavar="MLN", help="an Alchemy .mln file")
    parser.add_argument("evidence", metavar="DB", nargs="*", help=".db files, one world in each")
    parser.add_argument("-o", "--output", help="a new .rules file (default: standard output)")
    parser.add_argument("--data", help="where to write the evidence, such as evidence.npz")
    parser.add_argument("--rows", metavar="TYPE", help="make each object of this type one row")
    parser.add_argument("--learn", action="store_true", help="leave the weights to be learned")


def run(args: argparse.Namespace) -> None:
    if args.data and not args.evidence:
        raise SettingError("--data needs at least one .db file of evidence")
    refuse_existing(args.output)
    check_outputs([args.data], [args.mln, *args.evidence])
    mln, *evidence = (Source.read(Path(path)) for path in [args.mln, *args.evidence])
    imported = convert(mln, evidence, rows=args.rows, learn=args.learn)
    if args.data:
        from mlnood.data import write

        write(args.data, imported.data)
        say(f"wrote {args.data}")
    elif evidence:
        say("the evidence only supplied constants; --data FILE writes it as a data set")
    if any(rule.weight == 0 for rule in imported.rules):
        say("weights of 0 stay fixed at 0; --learn leaves the weights to be learned")
    emit(imported.text, args.output)
