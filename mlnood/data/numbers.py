"""Finding and checking the columns that hold a number: `speed`, and perhaps `speed_std`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mlnood.data.array_checks import ArrayError, extremes, refuse_cells, surely_finite
from mlnood.data.arrays import as_numbers
from mlnood.data.concept_columns import absent_cells, locate
from mlnood.data.layout import Location
from mlnood.data.output import with_row_shape
from mlnood.data.store import ColumnStore
from mlnood.display import listing
from mlnood.errors import did_you_mean
from mlnood.recording import any_true
from mlnood.schema import Concept, Number


@dataclass(slots=True)
class Measurement:
    """One number's checked columns, each (n, *number.shape) and in at least single precision.

    `value` may be infinite, but is never NaN: a missing or absent cell holds 0, with a `std` of 0.
    """

    number: Number
    value: Tensor
    std: Tensor | None = None
    missing: Tensor | None = None

    def __getitem__(self, rows: Any) -> "Measurement":
        return self._with(lambda tensor: tensor[rows])

    def cpu(self) -> "Measurement":
        return self._with(lambda tensor: tensor.detach().cpu())

    def _with(self, change: Callable[[Tensor], Tensor]) -> "Measurement":
        std, missing = (None if each is None else change(each) for each in (self.std, self.missing))
        return Measurement(self.number, change(self.value), std, missing)

    @staticmethod
    def concat(parts: Sequence["Measurement"]) -> "Measurement":
        stds, missing = None, None
        if any(part.std is not None for part in parts):
            stds = torch.cat([_or_zeros(part.std, part.value) for part in parts])
        if any(part.missing is not None for part in parts):
            missing = torch.cat([_or_zeros(part.missing, part.value).bool() for part in parts])
        values = torch.cat([part.value for part in parts])
        return Measurement(parts[0].number, values, stds, missing)


def _or_zeros(tensor: Tensor | None, like: Tensor) -> Tensor:
    return torch.zeros_like(like) if tensor is None else tensor


def read_number(store: ColumnStore, number: Number, missing: bool = False) -> Measurement:
    """With `missing`, empty cells and an absent column are marked, unless the number is given."""
    missing = missing and not number.given
    cells = Concept(number.name, domains=number.domains)  # laid out as an observed concept is
    absent = absent_cells(store, cells) if number.domains else None

    location = locate(store, number.name, cells, "values")
    if location is not None:
        value, empty = _read_cells(store, location, cells, absent, missing)
    elif missing:
        value = torch.zeros(store.rows, *number.shape, device=store.device)
        empty = torch.ones_like(value, dtype=torch.bool) if absent is None else ~absent
        return Measurement(number, value, None, empty)
    else:
        hint = did_you_mean(number.name, store)
        raise store.error(f"no column for number '{number.name}'; found {listing(store)}{hint}")

    location = locate(store, f"{number.name}_std", cells, "values")
    if location is None:
        return Measurement(number, value, None, empty)
    std, empty_std = _read_cells(store, location, cells, absent, missing)
    if empty is not None:
        std = std.masked_fill(empty, 0)
    try:
        _check_std(std)
    except ArrayError as error:
        raise store.blame(error, location) from None
    if empty_std is not None:
        empty = empty_std if empty is None else empty | empty_std
    return Measurement(number, value, std, empty)


def read_number_labels(store: ColumnStore, number: Number) -> Tensor | None:
    """The true values, from `<name>_labels`, with NaN for an empty cell; None with no column."""
    cells = Concept(number.name, domains=number.domains)
    location = locate(store, f"{number.name}_labels", cells, "values")
    if location is None:
        return None
    labels, empty = _read_cells(store, location, cells, absent=None, missing=True)
    return labels if empty is None else labels.masked_fill(empty, torch.nan)


def _read_cells(
    store: ColumnStore, location: Location, cells: Concept, absent: Tensor | None, missing: bool
) -> tuple[Tensor, Tensor | None]:
    """The numbers, with 0 in place of the absent and the empty ones; and which are empty."""
    try:
        x = with_row_shape(as_numbers(store.read(location)), cells.shape, cells).to(store.device)
        if x.dtype not in (torch.float32, torch.float64):
            x = x.float() if x.is_floating_point() else x.double()
        if absent is not None:
            x = x.masked_fill(absent, 0)
        if surely_finite(x) or not any_true(empty := x.isnan()):
            return x, None
        if not missing:
            refuse_cells(empty, x, "the cell is empty")
            return x, None
    except ArrayError as error:
        raise store.blame(error, location) from None
    return x.masked_fill(empty, 0), empty


def _check_std(std: Tensor) -> None:
    if not std.numel():
        return
    low, high = extremes(std.detach())
    if not (low >= 0 and high < torch.inf):
        cause = "{} is not a standard deviation; if the column means something else, rename it"
        refuse_cells((std < 0) | std.isinf(), std, cause)
