"""`mlnood score`: a score, a p-value and a decision for each row."""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mlnood.cli.common import add_alpha, add_json, add_model, say
from mlnood.cli.inputs import add_keep, add_scheduler, kept_columns, opened
from mlnood.display import to_json
from mlnood.files import check_outputs

if TYPE_CHECKING:
    from mlnood.data import Table
    from mlnood.detector import Detector


def configure(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("data", metavar="DATA", nargs="+", help="files, folders or globs")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="a .csv, .tsv, .parquet, .jsonl or .npz file (default: CSV on standard output)",
    )
    add_keep(parser)
    add_alpha(parser)
    parser.add_argument(
        "--refine",
        metavar="METHOD",
        nargs="?",
        const="refine",
        help="refine the scores on the rows' features: refine (the default), rtl, rtl_plus, online",
    )
    parser.add_argument(
        "--missing",
        metavar="HOW",
        help="'marginalise' accepts rows that lack a concept, 'error' refuses (default: as fitted)",
    )
    add_scheduler(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood.data import write
    from mlnood.detector import Detector, Verdict

    check_outputs([args.output], [args.model])
    detector = Detector.load(args.model, missing=args.missing)
    keep = kept_columns(args, Verdict._fields)
    rows, outliers = 0, None

    def counted(columns: dict[str, Any]) -> dict[str, Any]:
        nonlocal rows, outliers
        rows += len(columns["score"])
        if "outlier" in columns:
            outliers = (outliers or 0) + int(columns["outlier"].sum())
        return columns

    with opened(args, args.data, args.output) as table:
        batches = _batches(detector, table, keep, args.alpha, args.refine)
        write(args.output, map(counted, batches), json=args.json)
    if args.output and args.json:
        print(
            to_json(
                {"rows": rows, "outliers": outliers, "alpha": args.alpha, "output": args.output}
            )
        )
    if outliers is None:
        say(f"Refining by '{args.refine}' leaves no valid p-values here, so there are only scores.")
    else:
        say(
            f"Outliers at alpha = {args.alpha:g}: {outliers:,} of {rows:,} ({outliers / rows:.1%})."
        )


def _batches(
    detector: "Detector", table: "Table", keep: list[str], alpha: float, refine: str | None
) -> Iterator[dict[str, Any]]:
    from mlnood.data import carried

    if refine is None:
        yield from table.map(
            lambda chunk: carried(chunk, keep) | detector.assess(chunk, alpha)._asdict(),
            detector.layout.chunk_rows,
            "scoring",
        )
        return
    # A refined score depends on the whole batch, so only the kept columns can be streamed.
    verdict, start = detector.refined(table, refine, alpha)._asdict(), 0
    for rows, kept in table.map(lambda chunk: (chunk.rows, carried(chunk, keep))):
        yield kept | {k: v[start : start + rows] for k, v in verdict.items() if v is not None}
        start += rows
