"""Rows in groups: by the values of a column, or as several data sets under their names."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from mlnood.data import Table, as_table
from mlnood.data.array_checks import ArrayError
from mlnood.data.arrays import as_array
from mlnood.data.layout import column_name
from mlnood.data.scenes import Scenes
from mlnood.data.sets import by_name
from mlnood.errors import DataError, SettingError
from mlnood.mln import Counts

T = TypeVar("T")

MAX_GROUPS = 500
WHOLE = ""  # the name under which data with no groups goes


class Part(NamedTuple):
    """What a job made of the rows that one group has in one chunk."""

    group: str
    rows: np.ndarray  # their places in all of the data
    result: Any


def data_sets(data: Any) -> dict[str, Any]:
    """The members of a dictionary of data sets or of counts; or else `data` under `WHOLE`."""
    if not isinstance(data, Mapping) or isinstance(data, Table) or not data:
        return {WHOLE: data}
    if all(isinstance(each, Counts | Scenes) for each in data.values()):
        return {str(name): each for name, each in data.items()}
    return by_name(data, WHOLE)


def map_groups(
    data: Any,
    column: str | None,
    job: Callable[[str, Table], Any],
    chunk_rows: Callable[[Table], int],
    label: str,
) -> Iterator[Part]:
    """`job(group, rows)`, streamed. Without a `column`, each data set is one group."""
    rows_done, seen = 0, set[str]()
    for name, each in data_sets(data).items():
        if isinstance(each, Counts):
            raise SettingError("this needs the rows themselves, not their counts")
        table = as_table(each)

        def split_chunk(chunk: Table, name: str = name) -> list[Part]:
            if column is None or name != WHOLE:
                return [Part(name, np.arange(chunk.rows), job(name, chunk))]
            rows_of = _rows_by_group(chunk, column)
            return [Part(own, rows, job(own, chunk.take(rows))) for own, rows in rows_of.items()]

        for parts in table.map(split_chunk, chunk_rows(table), label):
            seen.update(part.group for part in parts)
            _check_few(len(seen))
            yield from (part._replace(rows=part.rows + rows_done) for part in parts)
            rows_done += sum(len(part.rows) for part in parts)


def tables_by_group(data: Any, column: str | None) -> dict[str, Table]:
    """All of each group's rows, for a likelihood that has to keep them."""
    sets = data_sets(data)
    if any(isinstance(each, Counts) for each in sets.values()):
        raise SettingError("this needs the rows themselves, not their counts")
    tables = {name: as_table(each) for name, each in sets.items()}
    if column is None or WHOLE not in tables:
        return tables
    rows_of = _rows_by_group(tables[WHOLE], column)
    return {name: tables[WHOLE].take(rows_of[name]) for name in in_order(rows_of)}


def in_order(names: Any) -> list[str]:
    """By value if all are whole numbers, and otherwise as text."""
    if all(name.removeprefix("-").isdecimal() for name in names):
        return sorted(names, key=int)
    return sorted(names)


def _rows_by_group(chunk: Table, column: str) -> dict[str, np.ndarray]:
    if not isinstance(column, str):
        raise SettingError(f"group must be the name of a column, not a {type(column).__name__}")
    labels = chunk.read_named(column_name(column), _as_labels)
    names, group_of, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    _check_few(len(names))
    rows = np.split(np.argsort(group_of, kind="stable"), sizes.cumsum()[:-1])
    return dict(zip(names.tolist(), rows, strict=True))


def _as_labels(column: Any) -> np.ndarray:
    """Each row's group as text, so that every file format gives the same names."""
    is_dates = isinstance(column, np.ndarray) and column.dtype.kind == "M"
    cells = column if is_dates else as_array(column)
    if isinstance(cells, Tensor):
        cells = cells.double() if cells.is_floating_point() else cells
        cells = cells.numpy(force=True)
    if cells.shape[1:] not in ((), (1,)):
        raise ArrayError(f"its shape is {cells.shape}, but a group is one value for each row")
    if cells.dtype.kind == "O":
        cells = np.array([_label(cell) for cell in cells.ravel()])
    distinct, index = np.unique(cells.ravel(), return_inverse=True)
    labels = np.array([_label(cell) for cell in distinct])[index]
    if (labels == "").any():
        raise ArrayError("the cell is empty, but each row needs a group", (int(labels.argmin()),))
    return labels


def _label(cell: Any) -> str:
    if cell is None or cell != cell:  # NaN
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return (cell.decode() if isinstance(cell, bytes) else str(cell)).strip()


def _check_few(groups: int) -> None:
    if groups > MAX_GROUPS:
        raise DataError(
            f"there are more than {MAX_GROUPS} groups; group by a column with fewer values, "
            "such as the month in place of the day"
        )
