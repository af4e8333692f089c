"""From whatever users pass as data to a table."""

import copy
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

from mlnood.data.shards import Shards
from mlnood.data.table import Table
from mlnood.errors import DataError


def load(source: Any, client: Any = None) -> Table:
    """A data set from a file, a folder, a glob or a list of them; or from a mapping or a frame.

    Files are read when they are used. With a Dask `client`, work on the table runs on its cluster.
    """
    table = as_table(source)
    if client is not None:
        table = copy.copy(table) if table is source else table
        table.client = client
    return table


def as_table(data: Any) -> Table:
    """A table, a mapping of arrays, tensors or lists, a data frame, or paths; never a copy."""
    if type(data) is dict:
        return Table(data)
    if isinstance(data, Table):
        return data
    if isinstance(data, Mapping):
        return Table(data)
    paths = data if isinstance(data, list | tuple) else [data]
    if paths and all(isinstance(path, str | os.PathLike) for path in paths):
        return Shards(paths)
    if type(data).__name__ == "LazyFrame":
        data = data.collect()
    if hasattr(data, "columns"):
        names = list(data.columns)
        if len(set(names)) < len(names):
            raise DataError(f"two columns are named '{Counter(names).most_common(1)[0][0]}'")
        return Table({name: data[name] for name in names})
    raise DataError(
        f"data must be a mapping such as {{'class_logits': logits}}, a data frame or a path, "
        f"not {type(data).__name__}"
    )
