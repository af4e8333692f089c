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
        if table is source:  # the caller's own table keeps its client
            table = copy.copy(table)
        table.client = client
    return table


def as_table(data: Any) -> Table:
    """A table, a mapping of arrays, tensors or lists, a data frame, or paths; never a copy."""
    if type(data) is dict:  # the commonest case, and the quickest to tell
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
        return _frame_as_table(data)
    raise DataError(
        f"data must be a mapping such as {{'class_logits': logits}}, a data frame or a path, "
        f"not {type(data).__name__}"
    )


def _frame_as_table(frame: Any) -> Table:
    names = list(frame.columns)
    if len(set(names)) < len(names):
        [(repeated, _)] = Counter(names).most_common(1)
        raise DataError(f"two columns are named '{repeated}'")
    return Table({name: frame[name] for name in names})
