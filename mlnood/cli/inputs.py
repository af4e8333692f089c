"""How commands open data that may be large: as shards, here or on a Dask cluster."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from mlnood.files import PathLike, refuse_overwrite

if TYPE_CHECKING:
    from mlnood.data import Table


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
