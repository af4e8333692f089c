"""Reading networks' outputs, from memory or from files of any size."""

import copy
from typing import Any

from mlnood.data.arrays import as_tensor
from mlnood.data.head import Head
from mlnood.data.output import Output
from mlnood.data.table import Table
from mlnood.data.writing import carried, write

__all__ = ["Head", "Output", "Table", "as_tensor", "carried", "load", "write"]


def load(source: Any, client: Any = None) -> Table:
    """A data set from a file, a folder, a glob or a list of them; or from a mapping or a frame.

    Files are read when they are used. With a Dask `client`, work on the table runs on its cluster.
    """
    table = Table.of(source)
    if client is not None:
        table = copy.copy(table) if table is source else table
        table.client = client
    return table
