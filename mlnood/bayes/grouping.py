"""Rows in groups: by the values of a column, or as several data sets under their names."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlnood.data import Table, as_table
from mlnood.data.array_checks import ArrayError
from mlnood.data.arrays import as_array, text
from mlnood.data.layout import column_name
from mlnood.data.sets import by_name
from mlnood.errors import DataError, SettingError
from mlnood.mln import Counts

MAX_GROUPS = 500
WHOLE = ""  # the name under which data with no groups goes

_NEEDLESS_ENDING = re.compile(r"([T ]00:00:00)?(\.0+)?$")  # of a day, or of a whole number


class Part(NamedTuple):
    """What a job made of the rows that one group has in one chunk."""

    group: str
    rows: np.ndarray  # their places in all of the data
    result: Any


def data_sets(data: Any) -> dict[str, Any]:
    """The members of a dictionary of data sets or of counts; or else `data` under `WHOLE`."""
    if not isinstance(data, Mapping) or isinstance(data, Table) or not data:
        return {WHOLE: data}
    are_counts = [isinstance(each, Counts) for each in data.values()]
    if any(are_counts) and not all(are_counts):
        raise DataError("give every group as rows, or every group as counts")
    holds_columns = not any(are_counts) and by_name(data, WHOLE).get(WHOLE) is data
    if holds_columns:
        return {WHOLE: data}
    sets = {group_name(name): each for name, each in data.items()}
    if WHOLE in sets or len(sets) < len(data):
        raise DataError(f"each group needs a name of its own, but they are {list(data)}")
    return sets


def map_groups(
    data: Any,
    column: str | None,
    job: Callable[[str, Table], Any],
    chunk_rows: Callable[[Table], int],
    label: str,
) -> Iterator[Part]:
    """`job(group, rows)`, streamed. Without a `column`, each data set is one group."""
    rows_done, seen = 0, set[str]()
    for name, table in _tables(data).items():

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
    tables = _tables(data)
    if column is None or WHOLE not in tables:
        return tables
    rows_of = _rows_by_group(tables[WHOLE], column)
    return {name: tables[WHOLE].take(rows_of[name]) for name in in_order(rows_of)}


def _tables(data: Any) -> dict[str, Table]:
    sets = data_sets(data)
    if any(isinstance(each, Counts) for each in sets.values()):
        raise SettingError("this needs the rows themselves, not their counts")
    return {name: as_table(each) for name, each in sets.items()}


def in_order(names: Collection[str]) -> list[str]:
    """By value if all are whole numbers, and otherwise as text."""
    if all(name.removeprefix("-").isdecimal() for name in names):
        return sorted(names, key=int)
    return sorted(names)


def _rows_by_group(chunk: Table, column: str) -> dict[str, np.ndarray]:
    if not isinstance(column, str):
        raise SettingError(f"group must be the name of a column, not a {type(column).__name__}")
    of_rows = chunk.read_named(column_name(column), _as_group_names)
    names, group_of, sizes = np.unique(of_rows, return_inverse=True, return_counts=True)
    _check_few(len(names))
    rows = np.split(np.argsort(group_of, kind="stable"), sizes.cumsum()[:-1])
    return dict(zip(names.tolist(), rows, strict=True))


def _as_group_names(column: Any) -> np.ndarray:
    cells = _cells(column)
    if cells.shape[1:] not in ((), (1,)):
        raise ArrayError(f"its shape is {cells.shape}, but a group is one value for each row")
    if cells.dtype.kind == "O":  # which NumPy may be unable to sort
        cells = np.array([group_name(cell) for cell in cells.ravel()])
    distinct, index = np.unique(cells.ravel(), return_inverse=True)
    names = np.array([group_name(cell) for cell in distinct])[index]
    if (names == "").any():
        raise ArrayError("the cell is empty, but each row needs a group", (int(names.argmin()),))
    return names


def _cells(column: Any) -> np.ndarray:
    """Dates are among them here, although no concept or number may hold one."""
    is_series = hasattr(column, "to_numpy") or isinstance(column, np.ndarray)
    if is_series and np.asarray(column[:1]).dtype.kind == "M":
        return np.asarray(column)
    cells = as_array(column)
    if not isinstance(cells, Tensor):
        return cells
    return (cells.float() if cells.dtype == torch.bfloat16 else cells).numpy(force=True)


def group_name(cell: Any) -> str:
    """As text, so that every file format gives the same names. That of a gap is empty."""
    name = text(cell)
    if isinstance(cell, str | bytes):  # in which "NA" may well be a place
        return name
    if name in ("None", "nan", "NaT", "<NA>"):
        return ""
    return _NEEDLESS_ENDING.sub("", name)


def _check_few(groups: int) -> None:
    if groups > MAX_GROUPS:
        raise DataError(
            f"there are more than {MAX_GROUPS} groups; group by a column with fewer values, "
            "such as the month in place of the day"
        )
