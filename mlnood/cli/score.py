"""`mlnood score`: a score, a p-value and a decision for each row."""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mlnood.cli.common import add_json, add_model, say
from mlnood.cli.inputs import add_annotations, add_keep, add_scheduler, kept_columns, opened
from mlnood.display import to_json
from mlnood.errors import SettingError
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
    rates = parser.add_mutually_exclusive_group()
    rates.add_argument(
        "--alpha", metavar="RATE", type=float, help="false-alarm rate (default: 0.05)"
    )
    rates.add_argument(
        "--fdr",
        metavar="RATE",
        type=float,
        help="instead, the share of the alarms that may be false, on average",
    )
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
    parser.add_argument(
        "--objects", action="store_true", help="for scenes: a line for each box, not each image"
    )
    add_annotations(parser)
    add_scheduler(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood.data import write
    from mlnood.detector import Detector, Verdict
    from mlnood.detector.decisions import DEFAULT_ALPHA

    check_outputs([args.output], [args.model])
    detector = Detector.load(args.model, missing=args.missing)
    if args.objects:
        _write_objects(detector, args)
        return
    keep = kept_columns(args, Verdict._fields)
    if detector.rules is not None and detector.rules.detections:
        keep = ["image", *(name for name in keep if name.strip().casefold() != "image")]
    rate_name, rate = "alpha", DEFAULT_ALPHA if args.alpha is None else args.alpha
    if args.fdr is not None:
        rate_name, rate = "fdr", args.fdr
    rows, outliers = 0, None

    def counted(columns: dict[str, Any]) -> dict[str, Any]:
        nonlocal rows, outliers
        rows += len(columns["score"])
        if "outlier" in columns:
            outliers = (outliers or 0) + int(columns["outlier"].sum())
        return columns

    with opened(args, args.data, args.output, detector.rules) as table:
        batches = _of_rows(detector, table, args, keep, rate)
        write(args.output, map(counted, batches), json=args.json)
    if args.output and args.json:
        print(to_json({"rows": rows, "outliers": outliers, rate_name: rate, "output": args.output}))
    if outliers is None:
        say(f"Refining by '{args.refine}' leaves no valid p-values here, so there are only scores.")
    else:
        share = outliers / rows
        say(f"Outliers at {rate_name} = {rate:g}: {outliers:,} of {rows:,} ({share:.1%}).")


def _write_objects(detector: "Detector", args: argparse.Namespace) -> None:
    from mlnood.data import write

    for option in "keep", "alpha", "fdr", "refine":
        if getattr(args, option):
            raise SettingError(f"--{option} is for whole images, and does not go with --objects")
    with opened(args, args.data, args.output, detector.rules) as scenes:
        write(args.output, vars(detector.objects(scenes)), json=args.json)


def _of_rows(
    detector: "Detector", table: "Table", args: argparse.Namespace, keep: list[str], alpha: float
) -> Iterator[dict[str, Any]]:
    if args.refine is not None:
        refined = detector.refined(table, args.refine, args.alpha, fdr=args.fdr)
        return _beside_kept_columns(refined._asdict(), table, keep)
    if args.fdr is not None:
        return _beside_kept_columns(detector.assess(table, fdr=args.fdr)._asdict(), table, keep)
    return _row_by_row(detector, table, keep, alpha)


def _row_by_row(
    detector: "Detector", table: "Table", keep: list[str], alpha: float
) -> Iterator[dict[str, Any]]:
    from mlnood.data import carried

    yield from table.map(
        lambda chunk: carried(chunk, keep) | detector.assess(chunk, alpha)._asdict(),
        detector.layout.chunk_rows,
        "scoring",
    )


def _beside_kept_columns(
    verdict: dict[str, Any], table: "Table", keep: list[str]
) -> Iterator[dict[str, Any]]:
    """For a verdict that depends on the whole batch, where only the kept columns can stream."""
    from mlnood.data import carried

    columns = {name: column for name, column in verdict.items() if column is not None}
    start = 0
    for rows, kept in table.map(lambda chunk: (chunk.rows, carried(chunk, keep))):
        yield kept | {name: column[start : start + rows] for name, column in columns.items()}
        start += rows
