"""Named columns, wherever they are held: reading an array from them, and reporting a bad cell."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from mlnood.data.array_checks import ArrayError
from mlnood.data.arrays import as_array, stack_columns
from mlnood.data.layout import Location, column_name, endings_by_stem, numbered_columns
from mlnood.data.lengths import uneven_message
from mlnood.display import listing
from mlnood.errors import DataError, did_you_mean

T = TypeVar("T")

CPU = torch.device("cpu")


class ColumnStore(Mapping[str, Any]):
    """The part of a table that differs between memory, a file and a selection of rows.

    Each kind of table sets the attributes below and gives `stored`. One that reads files also
    overrides `parsed`, `place`, `error` and `rows_in_all`. Everything else is built on those.
    """

    column_names: Collection[str]  # case-folded, in order
    rows: int
    uneven: Mapping[str, int | None] = {}  # the lengths of entries that are no columns
    device = CPU

    _endings: dict[str, list[str]] | None = None
    _stacked: dict[tuple[str, ...], Any] | None = None

    # What each kind of table supplies

    @abstractmethod
    def stored(self, names: Sequence[str]) -> list[Any]:
        """Columns, by their case-folded names, before any conversion."""

    def parsed(self, names: Sequence[str]) -> list[Any]:
        """The same columns, once their format's text or lists have been turned into numbers."""
        return self.stored(names)

    @abstractmethod
    def place(self, row: int) -> str:
        """Where a row came from, for messages. Rows count from 0."""

    def error(self, message: str) -> DataError:
        """An error about the whole table, which names its files if it has any."""
        return DataError(message)

    @property
    def rows_in_all(self) -> int:
        """The rows of the file or table that these were taken from."""
        return self.rows

    # As a mapping

    def __iter__(self) -> Iterator[str]:
        return iter(self.column_names)

    def __len__(self) -> int:
        """The number of columns, as for any mapping; see `rows`."""
        return len(self.column_names)

    def __contains__(self, key: object) -> bool:
        return self._locate_named(column_name(key)) is not None

    def __getitem__(self, key: str) -> Any:
        """A column; numbered flat columns also come as one array, as `features` does."""
        if key not in self:
            raise KeyError(key)
        return self.read_named(column_name(key), _as_array_if_possible)

    # Reading arrays

    def endings(self, stem: str) -> Sequence[str]:
        """What follows `stem_` in the names that start so."""
        if self._endings is None:
            self._endings = endings_by_stem(tuple(self.column_names))
        return self._endings.get(stem, ())

    def read(self, location: Location) -> Any:
        """One column, or flat ones as one array; numbers are on the table's device.

        Pass an ArrayError from this, or from a check of its result, to `blame`.
        """
        if location.flat_shape is None:
            [array] = self.parsed(location.names)
        else:
            array = self._stack(location.names).reshape(self.rows, *location.flat_shape)
        if self.device is CPU:
            return array
        array = as_array(array)
        return array.to(self.device) if isinstance(array, Tensor) else array

    def read_named(self, name: str, convert: Callable[[Any], T]) -> T:
        """`convert` of the column `name`, or of the flat columns `name_0`, `name_1`, ..."""
        location = self._locate_named(name)
        if location is None:
            raise self.error(f"no column '{name}'; found {listing(self)}{did_you_mean(name, self)}")
        try:
            return convert(self.read(location))
        except ArrayError as error:
            raise self.blame(error, location) from None

    def _locate_named(self, name: str) -> Location | None:
        if name in self.column_names:
            return Location((name,))
        return numbered_columns(name, self.endings(name))

    def _stack(self, names: tuple[str, ...]) -> Any:
        if self._stacked is None:
            self._stacked = {}
        if names not in self._stacked:  # kept, since rules and bases read the same columns
            self._stacked[names] = stack_columns(self.parsed(names), self.device)
        return self._stacked[names]

    # Reporting mistakes

    def blame(self, error: ArrayError, location: Location) -> DataError:
        """An error in an array, told in terms of the user's own columns and rows."""
        if not error.index:
            return self.error(f"{location.describe(())}: {error}")
        row, *cell = error.index
        return DataError(f"{self.place(row)}, {location.describe(cell)}: {error}")

    def refuse_uneven(self, name: str) -> None:
        """If `name` is no column only because of its length, say so."""
        if name in self.uneven:
            even_column = next(other for other in self if other not in self.uneven)
            raise self.error(uneven_message(name, self.uneven[name], even_column, self.rows_in_all))


def _as_array_if_possible(column: Any) -> Any:
    try:
        return as_array(column)
    except ArrayError:  # dates, say: of no use here, and no reason for `dict(table)` to fail
        return column
