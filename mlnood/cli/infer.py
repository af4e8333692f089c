"""`mlnood infer`: what is probably true of each row, given its outputs and the rules."""

import argparse
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlnood.cli.common import add_json, say
from mlnood.cli.inputs import add_annotations, add_keep, add_scheduler, kept_columns, opened, read
from mlnood.display import table as as_text
from mlnood.display import to_json
from mlnood.errors import SettingError
from mlnood.files import check_outputs

if TYPE_CHECKING:
    from mlnood.data import Table
    from mlnood.mln import MLN, Inferred

Columns = dict[str, Any]

_FLAT = (".csv", ".tsv")  # formats with one number in each cell


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL_OR_RULES",
        help="a detector that `mlnood fit` saved, or a .rules file",
    )
    add("data", metavar="DATA", nargs="+", help="files, folders or globs; gaps are filled in")
    add(
        "-o",
        "--output",
        metavar="FILE",
        help="a .csv, .tsv, .parquet, .jsonl or .npz file (default: CSV on standard output)",
    )
    add("--query", help="a line for each of these atoms: a query file, or 'cancer,friends(bob, y)'")
    add(
        "--fit",
        metavar="FILE",
        nargs="+",
        help="rows to learn the open weights from (default: DATA)",
    )
    add("--objective", default="likelihood", help="'labels' learns from the _labels columns")
    add("--best", default="world", help="values from the best world, or each largest 'marginal'")
    add("--method", default="auto", help="auto, exact or approximate")
    add(
        "--error-rate",
        metavar="RATE",
        type=float,
        default=0.0,
        help="how often observed values err",
    )
    add("--seed", type=int, default=0, help="of the approximate engine")
    add_keep(parser)
    add_annotations(parser)
    add_scheduler(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood.data import carried, write
    from mlnood.mln.inference.result import change_records

    mln = _model(args)
    check_outputs([args.output], [args.model, *mln.rules.files])
    if mln.rules.detections:
        _infer_boxes(mln, args)
        return
    to_columns, written = _layout(mln, args)
    keep = kept_columns(args, written)
    qualities, changes = [], dict[str, Counter[str]]()

    with opened(args, args.data, args.output, mln.rules) as data:
        _fit(mln, data, args)
        infer = mln.inferrer(
            method=args.method, best=args.best, error_rate=args.error_rate, seed=args.seed
        )

        def batches() -> Iterator[Columns]:
            done = 0
            for found, kept in mln.inference.map(
                data, lambda chunk: (infer(chunk), carried(chunk, keep)), "inferring"
            ):
                qualities.append(found.quality)
                for name, counts in found.changes().items():
                    changes.setdefault(name, Counter()).update(counts)
                yield kept | to_columns(found, done)
                done += found.quality.rows

        write(args.output, batches(), json=args.json)
    quality, records = sum(qualities[1:], qualities[0]), change_records(changes)
    if args.output and args.json:
        how = {
            key: getattr(quality, key) for key in ("rows", "engine", "exact", "error", "trusted")
        }
        print(to_json(how | {"table": records, "output": args.output}))
    say("\n".join([as_text(records), *quality.notes()]))


def _infer_boxes(mln: "MLN", args: argparse.Namespace) -> None:
    from mlnood.data import write

    if args.query or args.keep:
        raise SettingError("on scenes a line is written for each box, with no --query or --keep")
    with opened(args, args.data, args.output, mln.rules) as data:
        _fit(mln, data, args)
        found = mln.infer(data, method=args.method, best=args.best, error_rate=args.error_rate)
    write(args.output, found.to_columns(flat=_is_flat(args)), json=args.json)
    if args.output and args.json:
        print(to_json({"boxes": len(found["real"]), "exact": found.exact, "output": args.output}))
    say("\n".join(found.notes()))


def _is_flat(args: argparse.Namespace) -> bool:
    if args.output is None:
        return not args.json
    return Path(args.output).suffix.lower() in _FLAT


def _model(args: argparse.Namespace) -> "MLN":
    from mlnood.logic import Rules
    from mlnood.mln import MLN

    if Path(args.model).suffix.lower() == ".rules":
        return MLN(Rules.load(args.model))
    from mlnood.detector import Detector

    mln = Detector.load(args.model).mln
    if mln is None:
        raise SettingError(f"{args.model} was fitted without rules, so there is nothing to infer")
    return mln


def _fit(mln: "MLN", data: "Table", args: argparse.Namespace) -> None:
    if mln.weighted and not args.fit and args.objective == "likelihood":
        return
    if args.fit:
        data = read(args, args.fit, args.output, mln.rules, data.client)
    else:
        say("Learning the open weights from DATA itself; --fit names other rows to learn from.")
    missing = "error" if mln.rules.detections else "marginalise"
    mln.fit(data, missing=missing, objective=args.objective)
    assert mln.fit_result is not None
    say("\n".join(mln.fit_result.notes()))


def _layout(
    mln: "MLN", args: argparse.Namespace
) -> tuple[Callable[["Inferred", int], Columns], list[str]]:
    """From a chunk's result and its first row to what is written; and the columns' names."""
    from mlnood.logic.alchemy.query import query_source, read_query

    modelled = {concept.name: concept for concept in mln.rules.concepts if not concept.given}
    if args.query is None:
        is_flat = _is_flat(args)
        names = [name + ending for name in modelled for ending in ("", "_probs", "_wrong")]
        return lambda found, _: found.to_columns(flat=is_flat), names
    if args.keep:
        raise SettingError(
            "--query writes a line for each atom, so it cannot --keep a row's columns"
        )
    patterns = read_query(query_source(args.query), modelled)
    cells = [(each.concept, each.cells(modelled[each.concept])) for each in patterns]
    return lambda found, first_row: found.by_atom(cells, first_row), []
