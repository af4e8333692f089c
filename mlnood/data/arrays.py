"""Whatever users hold their numbers in, as tensors: without a copy where one can be avoided."""

import math
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.errors import DataError

# How spreadsheets, R, pandas and databases write a cell that holds nothing.
BLANKS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"})

_NATIVE = frozenset(map(np.dtype, "bool uint8 int8 int16 int32 int64 f2 f4 f8".split()))  # noqa: SIM905


class Fault(Exception):
    """A cause and the index of the cell at fault, for a caller who knows the column's name."""

    def __init__(self, cause: str, index: tuple[int, ...] = ()) -> None:
        super().__init__(cause)
        self.index = index


def first(flags: Tensor) -> tuple[int, ...]:
    """The index of the first true cell."""
    return tuple(map(int, np.unravel_index(int(flags.byte().argmax()), flags.shape)))


def as_tensor(value: Any, name: str) -> Tensor:
    """A tensor of the numbers in an array, list, Series or frame. It may share their memory."""
    try:
        return numbers(value)
    except Fault as fault:
        row = f", row {fault.index[0]}" if fault.index else ""
        raise DataError(f"{name}{row}: {fault}") from None


def numbers(value: Any) -> Tensor:
    """Like `cells`, but text must spell numbers. Empty cells become NaN."""
    array = cells(value)
    if isinstance(array, Tensor):
        return array
    try:
        return torch.from_numpy(array.astype(np.float64))
    except (ValueError, TypeError, OverflowError):
        parsed = np.empty(array.shape)
    for index, cell in np.ndenumerate(array):
        try:
            parsed[index] = math.nan if text(cell).casefold() in BLANKS else float(cell)
        except (ValueError, TypeError, OverflowError):
            hint = "; use one decimal mark and no thousands separators" * ("," in text(cell))
            raise Fault(f"{text(cell)[:60]!r} is not a number{hint}", index) from None
    return torch.from_numpy(parsed)


def text(cell: Any) -> str:
    return (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()


def cells(value: Any) -> Tensor | np.ndarray:
    """A tensor if `value` holds numbers or Booleans, and otherwise an array of its cells."""
    if isinstance(value, Tensor):
        if value.is_complex() or value.layout != torch.strided:
            raise Fault("expected a dense tensor of real numbers")
        return value.long() if value.dtype in (torch.uint16, torch.uint32, torch.uint64) else value
    if type(value) is not np.ndarray or value.dtype.kind == "O":
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            _check_even(value)
            return cells(torch.stack([torch.as_tensor(row) for row in value]))
        value = _array(value)
    if value.dtype not in _NATIVE:
        if value.dtype.kind not in "biuf":
            if value.dtype.kind not in "OUST":
                raise Fault(f"expected real numbers or text, not {value.dtype}")
            return value
        value = value.astype(np.float64 if value.dtype.kind == "f" else np.int64)
    if not value.flags.writeable:
        # Torch warns of read-only memory, though nothing here writes to its input.
        interface = value.__array_interface__
        interface["data"] = (interface["data"][0], False)
        value = np.asarray(SimpleNamespace(__array_interface__=interface, owner=value))
    try:
        return torch.from_numpy(value)
    except ValueError:  # strides that are negative, or no multiple of the item size
        return torch.from_numpy(value.copy())


def _array(value: Any) -> np.ndarray:
    if isinstance(value, Mapping):
        raise Fault(f"expected an array, not a mapping; pass one of its entries: {list(value)}")
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(np.float64), np.nan)
    if _is_series(value):
        from mlnood.data.frames import series_array

        value = series_array(value)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        array = np.fromiter(value, dtype=object)
    if array.dtype.kind != "O" or array.ndim != 1:
        return array
    nested = next((cell for cell in array if cell is not None and not isinstance(cell, float)), 0)
    if not isinstance(nested, list | tuple | np.ndarray):
        return array
    # A column of lists, in which a row that holds no list is empty.
    blank = np.full(_array(nested).shape, np.nan)
    rows = [blank if row is None or isinstance(row, float) else _array(row) for row in array]
    _check_even(rows)
    return np.stack(rows)


def _is_series(value: Any) -> bool:
    """Whether it is a polars column, without importing polars to find out."""
    return type(value).__module__.startswith("polars.series")


def _check_even(rows: Any) -> None:
    shapes = [tuple(np.shape(row)) for row in rows]
    for row, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise Fault(f"a list of shape {shape}, after lists of shape {shapes[0]}", (row,))


def check_finite(tensor: Tensor) -> None:
    if not all_finite(tensor):
        refuse(~tensor.isfinite(), tensor, "{} is not a finite number")


def all_finite(tensor: Tensor) -> bool:
    """In one pass, with no temporary. Huge values may give a false alarm, so look closer."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.element_size() > 2 or not tensor.numel():
        return math.isfinite(tensor.sum().item())
    return math.isfinite(sum(bounds(tensor)))  # a sum in half precision would overflow


def bounds(tensor: Tensor) -> tuple[float, float]:
    """The least and the greatest entry, or NaN if there is one."""
    if tensor.numel() == 1:
        return (value := tensor.item()), value
    low, high = tensor.aminmax()
    return low.item(), high.item()


def refuse(bad: Tensor, tensor: Tensor, cause: str) -> None:
    """Raise a fault for the first bad cell, if there is one; `{}` in `cause` shows its value."""
    if bad.any():
        index = first(bad)
        value = tensor[index].item()
        if math.isnan(value):
            raise Fault("the cell is empty or NaN", index)
        raise Fault(cause.replace("{}", f"{value:.6g}", 1), index)


def cut(column: Any, rows: range | np.ndarray) -> Any:
    """Some rows of a column of any kind: a view for a range, a copy for indices."""
    if isinstance(rows, range):
        return getattr(column, "iloc", column)[rows.start : rows.stop]
    if isinstance(column, list | tuple):
        return [column[row] for row in rows]
    return getattr(column, "iloc", column)[rows]


def joined(parts: Iterable[Tensor], total: int, dim: int) -> Tensor:
    """Parts end to end, copied as they come.

    Small results that outlive large temporaries would pin the heap, and memory would grow.
    """
    start = 0
    for part in parts:
        size = part.shape[dim]
        if size == total:
            whole = part
            continue
        if not start:
            whole = part.new_empty(*part.shape[:dim], total, *part.shape[dim:][1:])
        whole.narrow(dim, start, size).copy_(part)
        start += size
    return whole


def entry(column: Any) -> Any:
    """A column as users get it."""
    try:
        return cells(column)
    except Fault:  # dates, say: of no use here, and no reason for `dict(table)` to fail
        return column


def length(column: Any) -> int:
    """The number of rows, or -1 for something that has none."""
    try:
        return -1 if isinstance(column, (str, bytes, dict)) else len(column)
    except TypeError:
        return -1


def stack(parts: list[Any], device: torch.device) -> Any:
    """Flat columns side by side, (n, columns)."""
    if all(map(_is_series, parts)):
        from mlnood.data.frames import side_by_side

        if (block := side_by_side(parts)) is not None:
            return cells(block)
    parts = [cells(part) for part in parts]
    if any(part.ndim != 1 for part in parts):
        raise Fault("a flat column needs one entry in each cell")
    if all(isinstance(part, Tensor) for part in parts):
        return torch.stack([part.to(device) for part in parts]).T.contiguous()
    return np.array([part.tolist() for part in parts], dtype=object).T
