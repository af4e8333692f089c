"""Whatever users hold their numbers in, as tensors: without a copy where one can be avoided."""

import math
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.data.array_checks import ArrayError
from mlnood.devices import where_doubles_work
from mlnood.errors import DataError

# How spreadsheets, R, pandas and databases write a cell that holds nothing.
BLANKS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"})

# The NumPy types that torch can share memory with, and compute on.
_SHARED_DTYPES = frozenset(
    map(np.dtype, ["bool", "uint8", "int8", "int16", "int32", "int64", "f2", "f4", "f8"])
)
# NumPy's letters for the kinds of type.
_NUMBER_KINDS = "biuf"  # Booleans, signed and unsigned integers, floats
_TEXT_KINDS = "OUST"  # Python objects, and three kinds of string


def as_tensor(value: Any, name: str) -> Tensor:
    """A tensor of the numbers in an array, list, Series or frame. It may share their memory."""
    try:
        return as_numbers(value)
    except ArrayError as error:
        row = f", row {error.index[0]}" if error.index else ""
        raise DataError(f"{name}{row}: {error}") from None


def as_numbers(value: Any) -> Tensor:
    """Like `as_array`, but text must spell numbers. Empty cells become NaN."""
    array = as_array(value)
    if isinstance(array, Tensor):
        return array
    try:
        return torch.from_numpy(array.astype(np.float64))
    except (ValueError, TypeError, OverflowError):
        numbers = np.empty(array.shape)  # some cell is empty or bad, so take them one by one
    for index, cell in np.ndenumerate(array):
        numbers[index] = _parse_number(cell, index)
    return torch.from_numpy(numbers)


def _parse_number(cell: Any, index: tuple[int, ...]) -> float:
    word = text(cell)
    if word.casefold() in BLANKS:
        return math.nan
    try:
        return float(cell)
    except (ValueError, TypeError, OverflowError):
        hint = "; use one decimal mark and no thousands separators" if "," in word else ""
        raise ArrayError(f"{word[:60]!r} is not a number{hint}", index) from None


def text(cell: Any) -> str:
    """What a cell says, without the spaces around it."""
    if isinstance(cell, bytes):
        try:
            cell = cell.decode()
        except UnicodeDecodeError:
            raise DataError(f"the cell {cell[:60]!r} is not UTF-8 text") from None
    return str(cell).strip()


def as_array(value: Any) -> Tensor | np.ndarray:
    """A tensor if `value` holds numbers or Booleans, and otherwise a NumPy array of its cells."""
    if isinstance(value, Tensor):
        if value.is_complex() or value.layout != torch.strided:
            raise ArrayError("expected a dense tensor of real numbers")
        value = where_doubles_work(value)
        return value.long() if value.dtype in (torch.uint16, torch.uint32, torch.uint64) else value
    if type(value) is not np.ndarray or value.dtype.kind == "O":
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            _check_same_shape(value)
            return as_array(torch.stack([torch.as_tensor(row) for row in value]))
        value = _as_numpy(value)
    if value.dtype not in _SHARED_DTYPES:
        kind = value.dtype.kind
        if kind in _TEXT_KINDS:
            return value
        if kind not in _NUMBER_KINDS:
            raise ArrayError(f"expected real numbers or text, not {value.dtype}")
        value = value.astype(np.float64 if kind == "f" else np.int64)
    return _shared_tensor(value)


def _shared_tensor(array: np.ndarray) -> Tensor:
    if not array.flags.writeable:
        # Torch warns of read-only memory, though nothing here writes to its input.
        interface = array.__array_interface__
        address, _read_only = interface["data"]
        interface["data"] = (address, False)
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    try:
        return torch.from_numpy(array)
    except ValueError:  # strides that are negative, or no multiple of the item size
        return torch.from_numpy(array.copy())


def _as_numpy(value: Any) -> np.ndarray:
    if isinstance(value, Mapping):
        raise ArrayError(
            f"expected an array, not a mapping; pass one of its entries: {list(value)}"
        )
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(np.float64), np.nan)
    if _is_series(value):
        from mlnood.data.series import series_array

        value = series_array(value)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):  # rows of different shapes
        array = np.fromiter(value, dtype=object)
    if array.dtype.kind == "O" and array.ndim == 1:
        return _stack_lists(array)
    return array


def _stack_lists(column: np.ndarray) -> np.ndarray:
    """A column of lists gains their axes. A column of other objects stays as it is."""
    example = next((cell for cell in column if not _holds_no_list(cell)), None)
    if not isinstance(example, list | tuple | np.ndarray):
        return column
    empty_row = np.full(_as_numpy(example).shape, np.nan)
    rows = [empty_row if _holds_no_list(cell) else _as_numpy(cell) for cell in column]
    _check_same_shape(rows)
    return np.stack(rows)


def _holds_no_list(cell: Any) -> bool:
    """In a column of lists, polars marks an empty row with None, and pandas with NaN."""
    return cell is None or isinstance(cell, float)


def _is_series(value: Any) -> bool:
    """Whether it is a polars column, without importing polars to find out."""
    return type(value).__module__.startswith("polars.series")


def _check_same_shape(rows: Sequence[Any]) -> None:
    shapes = [tuple(np.shape(row)) for row in rows]
    for row, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise ArrayError(f"a list of shape {shape}, after lists of shape {shapes[0]}", (row,))


def take_rows(column: Any, rows: range | np.ndarray) -> Any:
    """Some rows of a column of any kind: a view for a range, a copy for indices."""
    by_position = getattr(column, "iloc", column)  # pandas would go by the rows' labels
    if isinstance(rows, range):
        return by_position[rows.start : rows.stop]
    if isinstance(column, list | tuple):
        return [column[row] for row in rows]
    return by_position[rows]


def stack_columns(columns: list[Any], device: torch.device) -> Any:
    """Flat columns side by side, (n, columns)."""
    if all(map(_is_series, columns)):
        from mlnood.data.series import stack_floats

        stacked = stack_floats(columns)
        if stacked is not None:
            return as_array(stacked)
    columns = [as_array(column) for column in columns]
    if any(column.ndim != 1 for column in columns):
        raise ArrayError("a flat column needs one entry in each cell")
    if all(isinstance(column, Tensor) for column in columns):
        return torch.stack([column.to(device) for column in columns]).T.contiguous()
    return np.array([column.tolist() for column in columns], dtype=object).T


def joined(parts: Iterable[Tensor], total: int, dim: int) -> Tensor:
    """Parts end to end along `dim`, where their sizes add up to `total`; copied as they come.

    Small results that outlive large temporaries would pin the heap, and memory would grow.
    """
    start = 0
    for part in parts:
        size = part.shape[dim]
        if size == total:  # the only part, which needs no copy
            whole = part
            continue
        if start == 0:
            shape = list(part.shape)
            shape[dim] = total
            whole = part.new_empty(shape)
        whole.narrow(dim, start, size).copy_(part)
        start += size
    return whole
