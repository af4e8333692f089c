"""`mlnood convert MODEL [DB...]`: another tool's files as a rule file and a data set."""

import argparse
from pathlib import Path

from mlnood.cli.common import say
from mlnood.cli.init import emit, refuse_existing
from mlnood.errors import SettingError
from mlnood.files import check_outputs
from mlnood.logic import alchemy, dimacs
from mlnood.logic.alchemy.query import query_source
from mlnood.logic.source import Source


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("mln", metavar="MODEL", help="a .mln file (Alchemy, Tuffy, pracmln), or a DIMACS .cnf")
    add("evidence", metavar="DB", nargs="*", help=".db files, one world in each")
    add("-o", "--output", help="a new .rules file (default: standard output)")
    add("--data", help="where to write the evidence, such as evidence.npz")
    add("--query", help="a query file, or predicates with commas between: these are left unknown")
    add("--labels", metavar="DB", nargs="+", default=[], help="the true answers for each .db file")
    add("--rows", metavar="TYPE", help="make each object of this type one row")
    add("--learn", action="store_true", help="leave the weights to be learned")


def run(args: argparse.Namespace) -> None:
    if args.data and not args.evidence:
        raise SettingError("--data needs at least one .db file of evidence")
    refuse_existing(args.output)
    check_outputs([args.data], [args.mln, *args.evidence, *args.labels])
    model = Source.read(Path(args.mln))
    if Path(args.mln).suffix.lower() in dimacs.SUFFIXES:
        if args.evidence or args.query or args.labels or args.rows:
            raise SettingError("a DIMACS file takes no evidence, --query, --labels or --rows")
        emit(dimacs.convert(model, learn=args.learn), args.output)
        return
    imported = alchemy.convert(
        model,
        [Source.read(Path(path)) for path in args.evidence],
        query=query_source(args.query) if args.query else None,
        labels=[Source.read(Path(path)) for path in args.labels],
        rows=args.rows,
        learn=args.learn,
    )
    if args.data:
        from mlnood.data import write

        write(args.data, imported.data)
        say(f"wrote {args.data}")
    elif args.evidence:
        say("the evidence only supplied constants; --data FILE writes it as a data set")
    if any(rule.weight == 0 for rule in imported.rules):
        say("weights of 0 stay fixed at 0; --learn leaves the weights to be learned")
    emit(imported.text, args.output)
