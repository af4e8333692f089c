"""From whatever users pass as data to a table."""

import copy
import os
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mlnood.data.shards import Shards
from mlnood.data.table import Table
from mlnood.errors import DataError

if TYPE_CHECKING:
    import polars as pl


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
    """From pandas, polars or pyarrow."""
    library = type(frame).__module__.partition(".")[0]
    _refuse_repeats(frame.column_names if library == "pyarrow" else list(frame.columns))
    if library not in ("polars", "pyarrow"):
        return Table({name: frame[name] for name in frame.columns})

    import polars as pl

    try:
        frame = pl.from_arrow(frame) if library == "pyarrow" else frame
    except pl.exceptions.PolarsError as error:  # an Arrow type that polars lacks
        cause = str(error).partition("\n")[0]
        raise DataError(f"cannot read this {type(frame).__name__}: {cause}") from error
    columns = [flat for column in frame for flat in _flattened(column)]
    _refuse_repeats([column.name for column in columns])
    return Table({column.name: column for column in columns})


def _flattened(column: "pl.Series") -> list["pl.Series"]:
    """A column of objects such as {"red": 0.9, "blue": 0.1} is a flat column for each field."""
    import polars as pl

    if not isinstance(column.dtype, pl.Struct):
        return [column]
    return [field.alias(f"{column.name}_{field.name}") for field in column.struct.unnest()]


def _refuse_repeats(names: list[Any]) -> None:
    if len(set(names)) < len(names):
        [(repeated, _)] = Counter(names).most_common(1)
        raise DataError(f"two columns are named '{repeated}'")
