"""`mlnood score`: a score, a p-value and a decision for each row."""

import argparse
from typing import TYPE_CHECKING, Any

from mlnood.cli.common import add_json, say
from mlnood.cli.inputs import add_scheduler, opened
from mlnood.display import to_json
from mlnood.errors import SettingError
from mlnood.files import refuse_overwrite

if TYPE_CHECKING:
    from mlnood.data import Table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a detector that `mlnood fit` saved")
    parser.add_argument("data", metavar="DATA", nargs="+", help="files, folders or globs")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="a .csv, .tsv, .parquet, .jsonl or .npz file (default: CSV on standard output)",
    )
    parser.add_argument(
        "--keep",
        metavar="COLUMN",
        action="append",
        default=[],
        help="copy this column, such as an id, to the output; may be repeated",
    )
    parser.add_argument(
        "--alpha", metavar="RATE", type=float, default=0.05, help="false-alarm rate (default: 0.05)"
    )
    add_scheduler(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from mlnood.data import carried, write
    from mlnood.detector import Detector, Verdict

    refuse_overwrite(args.output, args.model)
    detector, alpha = Detector.load(args.model), args.alpha
    keep = list(dict.fromkeys(name for names in args.keep for name in names.split(",")))
    for name in keep:
        if name.strip().casefold() in Verdict._fields:
            raise SettingError(f"cannot keep '{name}': the output has a column of that name")
    summary = {"rows": 0, "outliers": 0, "alpha": alpha}

    def assess(chunk: "Table") -> dict[str, Any]:
        return carried(chunk, keep) | detector.assess(chunk, alpha)._asdict()

    def counted(columns: dict[str, Any]) -> dict[str, Any]:
        summary["rows"] += len(columns["outlier"])
        summary["outliers"] += int(columns["outlier"].sum())
        return columns

    with opened(args, args.data, args.output) as table:
        batches = table.map(assess, detector.layout.chunk_rows, "scoring")
        write(args.output, map(counted, batches), json=args.json)
    if args.output and args.json:
        print(to_json(summary | {"output": args.output}))
    rows, outliers = summary["rows"], summary["outliers"]
    say(f"Outliers at alpha = {alpha:g}: {outliers:,} of {rows:,} ({outliers / rows:.1%}).")
