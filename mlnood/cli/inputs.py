"""How commands open data that may be large: as shards, here or on a Dask cluster."""

import argparse
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from mlnood.cli.common import by_name
from mlnood.errors import SettingError
from mlnood.files import PathLike, check_outputs

if TYPE_CHECKING:
    from mlnood.data import Table
    from mlnood.logic import Rules


def add_keep(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep",
        metavar="COLUMN",
        action="append",
        default=[],
        help="copy this column, such as an id, to the output; may be repeated",
    )


def kept_columns(args: argparse.Namespace, written: Collection[str]) -> list[str]:
    """The columns that `--keep` names, none of which may be among the `written` ones."""
    keep = list(dict.fromkeys(name for names in args.keep for name in names.split(",")))
    for name in keep:
        if name.strip().casefold() in written:
            raise SettingError(f"cannot keep '{name}': the output has a column of that name")
    return keep


def add_scheduler(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="run over the shards on this Dask cluster"
    )


def add_annotations(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--annotations",
        metavar="FILE",
        help="if the data is COCO results: the COCO file that lists their images and classes",
    )


@contextmanager
def opened(
    args: argparse.Namespace,
    paths: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    rules: "Rules | None" = None,
) -> Iterator["Table"]:
    """The data in `paths`, on the cluster if `args` names one. `output` may not be among them.

    It is read as scenes if the `rules` are about detections.
    """
    from mlnood.data.mapping import connect

    table = read(args, paths, output, rules)
    address = getattr(args, "scheduler", None)
    with connect(address) if address else nullcontext() as table.client:
        yield table


def read(
    args: argparse.Namespace,
    paths: PathLike | Sequence[PathLike],
    output: PathLike | None = None,
    rules: "Rules | None" = None,
    client: Any = None,
) -> "Table":
    """As `opened`, for a further data set, which may share the `client` of the first."""
    from mlnood.data import detections, load

    annotations = getattr(args, "annotations", None)
    if rules is not None and rules.detections:
        table = load(detections(paths, annotations=annotations), client)
    elif annotations is None:
        table = load(paths, client)
    else:
        raise SettingError("--annotations needs rules that declare 'domain box: detections'")
    check_outputs([output], [*table.paths, annotations])
    return table


def read_sets(
    args: argparse.Namespace,
    paths: Sequence[str],
    output: PathLike | None,
    rules: "Rules | None",
    client: Any,
) -> dict[str, "Table"]:
    """A data set for each path, under a short name."""
    return {name: read(args, path, output, rules, client) for name, path in by_name(paths).items()}
