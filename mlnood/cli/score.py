"""`mlnood score`, and the way in which every command opens data that may be large."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from mlnood.cli.common import add_json, say
from mlnood.display import to_json
from mlnood.errors import SettingError
from mlnood.files import PathLike, refuse_overwrite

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


def add_scheduler(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="run over the shards on this Dask cluster"
    )


@contextmanager
def opened(
    args: argparse.Namespace, paths: PathLike | Sequence[PathLike], output: PathLike | None = None
) -> Iterator["Table"]:
    """The data in `paths`, on the cluster if `args` names one. `output` may not be among them."""
    from mlnood.data import load
    from mlnood.data.mapping import connect

    table = load(paths)
    refuse_overwrite(output, *table.paths)
    address = getattr(args, "scheduler", None)
    with connect(address) if address else nullcontext() as table.client:
        yield table
