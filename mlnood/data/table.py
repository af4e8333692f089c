"""A data set: named arrays with one row for each input."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_count
from mlnood.data import implied, layout
from mlnood.data.arrays import (
    Fault,
    cells,
    check_finite,
    cut,
    entry,
    joined,
    length,
    numbers,
    stack,
)
from mlnood.data.layout import column_name
from mlnood.data.output import Kind, Output, observed, predicted
from mlnood.display import listing
from mlnood.errors import DataError, did_you_mean
from mlnood.schema import Concept, Domain

T = TypeVar("T")

CHUNK = 1 << 16  # rows at a time, unless the caller says otherwise
CPU = torch.device("cpu")
_KINDS: dict[Kind, str] = {"logits": "_logits", "probs": "_probs", "values": ""}


class Table(Mapping[str, Any]):
    """Columns by their case-folded names: tensors of numbers, and NumPy arrays of text.

    Columns are converted and checked when they are used, so extra ones cost nothing.
    """

    client: Any = None  # the Dask client on which `map` runs
    paths: Sequence[Path] = ()  # the files that it was read from
    device = CPU
    rows: int
    _columns: Mapping[str, Any]  # a subclass keeps only the names here, and overrides `_fetch`
    _families: dict[str, list[str]] | None = None
    _stacked: dict[tuple[str, ...], Any] | None = None
    _numbers: Any = None  # of the rows in the table that they were taken from
    _uneven: Mapping[str, int] = {}  # entries of another length: an error only if they are used

    def __init__(self, columns: Mapping[Any, Any]) -> None:
        self._columns = folded = {}
        lengths = {}
        for key, column in columns.items():
            name = column_name(key)
            if name in folded:
                raise DataError(f"two columns are named '{name}', if case and spaces are ignored")
            folded[name] = column
            if isinstance(column, Tensor):
                lengths[name] = column.shape[0] if column.ndim else -1
                if not column.is_cpu:
                    self.device = column.device
            else:
                lengths[name] = length(column)
        self.rows = self._agree(lengths)
        for name in self._uneven:
            del folded[name]

    def _agree(self, lengths: Mapping[str, int]) -> int:
        """The number of rows. Arrays may have company, such as a list of class names."""
        distinct = set(lengths.values())
        if len(distinct) == 1 and (rows := distinct.pop()) > 0:
            return rows
        ours = {name: length for name, length in lengths.items() if layout.is_ours(name)}
        counts = Counter(length for length in (ours or lengths).values() if length >= 0)
        if not counts and lengths:
            raise self._error(
                f"column '{next(iter(ours or lengths))}' needs one entry for each row"
            )
        self.rows = counts.most_common(1)[0][0] if counts else 0
        self._uneven = {name: length for name, length in lengths.items() if length != self.rows}
        for name in ours:
            self._check_even(name, lengths)
        if not self.rows:
            raise self._error("the data has no rows")
        return self.rows

    def _check_even(self, name: str, others: Iterable[str]) -> None:
        if name in self._uneven:
            other = next(other for other in others if other not in self._uneven)
            found = f"has {self._uneven[name]} rows" if self._uneven[name] >= 0 else "is no array"
            raise self._error(f"column '{name}' {found}, but '{other}' has {self._whole} rows")

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        """The number of columns, as for any mapping; see `rows`."""
        return len(self._columns)

    def __contains__(self, key: object) -> bool:
        name = column_name(key)
        return name in self._columns or bool(layout.numbered(name, self._endings(name)))

    def __getitem__(self, key: str) -> Any:
        """A column; numbered flat columns also come as one array, as `features` does."""
        if key not in self:
            raise KeyError(key)
        return self._vector(column_name(key), entry)

    def __repr__(self) -> str:
        return f"<Table of {self.rows} rows: {listing(self)}>"

    def take(self, rows: Any) -> "Table":
        """Some rows, by a slice, indices or a Boolean mask. Messages keep their first numbers."""
        if isinstance(rows, slice):
            picked: Any = range(self.rows)[rows]
            return Rows(self, picked if picked.step == 1 else np.asarray(picked, dtype=np.int64))
        rows = np.atleast_1d(rows.cpu() if isinstance(rows, Tensor) else rows)
        try:
            picked = np.arange(self.rows)[rows if rows.size else rows.astype(int)]
        except IndexError as error:
            raise DataError(f"cannot take these rows of {self.rows}: {error}") from None
        return self._scattered(picked)

    def _scattered(self, picked: np.ndarray) -> "Table":
        return Rows(self, picked)

    def chunks(self, rows: int = CHUNK) -> Iterator["Table"]:
        """Consecutive tables of at most `rows` rows. Files are streamed."""
        check_count("the number of rows in a chunk", rows)
        return self._chunks(rows)

    def _chunks(self, rows: int) -> Iterator["Table"]:
        if self.rows <= rows and self.client is None:  # a chunk is worked on where it is
            return iter([self])
        return (self.take(slice(start, start + rows)) for start in range(0, self.rows, rows))

    def map(self, fn: Callable[["Table"], T], rows: int = CHUNK, label: str = "") -> Iterator[T]:
        """`fn(chunk)` for each chunk, in order: here, or on the cluster that `load` was given.

        `fn` must not rely on side effects, and for a cluster it and its results must pickle.
        Progress, under `label`, appears on a terminal once the job has taken a second.
        """
        if self.client is None and not self.paths and self.rows <= rows:
            return iter([fn(self)])
        from mlnood.data.mapping import mapped

        return mapped(self, fn, rows, label)

    def join(
        self, fn: Callable[["Table"], Tensor], rows: int = CHUNK, label: str = "", dim: int = 0
    ) -> Tensor:
        """`map` for a function that gives one entry for each row, along `dim`, as one tensor."""
        parts, total = self.map(fn, rows, label), self.known_rows
        return torch.cat(list(parts), dim) if total is None else joined(parts, total, dim)

    @property
    def known_rows(self) -> int | None:
        """The number of rows, if it takes no pass over files."""
        return self.rows

    def has(self, concept: Concept) -> bool:
        return self._find(concept) is not None

    def masked(self, domains: Iterable[Domain]) -> frozenset[str]:
        """The names of those domains whose objects may be absent."""
        return frozenset(domain.name for domain in domains if self.has(domain.mask))

    def output(self, concept: Concept, missing: bool = False) -> Output:
        """A concept's logits, else its probabilities, else its observed values; checked.

        With `missing`, empty cells and an absent column are marked instead of refused.
        """
        found = self._find(concept)
        if found is not None:
            return self._output(concept, *found, missing)
        if not missing:
            name = concept.name
            hint = did_you_mean(f"{name}_logits", self) or did_you_mean(name, self)
            raise self._error(
                f"no column for concept '{name}': expected '{name}_logits', '{name}_probs' or "
                f"'{name}', but found {listing(self)}{hint}"
            )
        unknown = torch.full((self.rows, *concept.shape), torch.nan, device=self.device)
        return observed(concept, unknown, self.absent(concept), missing)

    def labels(self, concept: Concept) -> Tensor | None:
        """The ground truth as value indices, if the table has it."""
        found = self._locate(f"{concept.name}_labels", concept, "values")
        return None if found is None else self._output(concept, *found, False).values()

    def features(self) -> Tensor:
        """(n, d), finite, in the precision in which they were stored."""

        def check(column: Any) -> Tensor:
            x = numbers(column)
            if x.ndim != 2 or not x.shape[1]:
                pool = "; pool the tokens first, as in features.mean(1)" * (x.ndim > 2)
                raise Fault(f"its shape is {tuple(x.shape)}, not (n, d){pool}")
            check_finite(x)
            return x if x.is_floating_point() else x.float()

        return self._vector("features", check)

    def score(self, name: str) -> Tensor:
        """The user's own detector, from column `<name>_score`: (n,), finite, in float64."""

        def check(column: Any) -> Tensor:
            x = numbers(column)
            if x.shape[1:] not in ((), (1,)):
                raise Fault(f"its shape is {tuple(x.shape)}, not (n,)")
            check_finite(x)
            return x.reshape(-1).double()

        return self._vector(column_name(f"{name}_score"), check)

    def concepts(self) -> tuple[Concept, ...]:
        """The concepts that the columns imply."""
        return implied.concepts(self)

    def _find(self, concept: Concept) -> tuple[Kind, tuple[str, ...], Any] | None:
        for kind, suffix in _KINDS.items():
            if found := self._locate(concept.name + suffix, concept, kind):
                return found
        return None

    def _locate(
        self, stem: str, concept: Concept, kind: Kind
    ) -> tuple[Kind, tuple[str, ...], Any] | None:
        """The columns that hold array `stem` and, if they are flat, the shape of its rows."""
        if stem in self._columns:
            return kind, (stem,), None
        if self._uneven:
            self._check_even(stem, self)
        ends = self._endings(stem)
        if not ends or (kind == "values" and not concept.domains):
            return None
        try:
            found = layout.flat(stem, concept, kind != "values", tuple(ends))
        except DataError as error:
            raise self._error(str(error)) from None
        return found and (kind, *found)

    def _endings(self, stem: str) -> Sequence[str]:
        """What follows `stem_` in the names that start so."""
        if self._families is None:
            self._families = layout.families(tuple(self._columns))
        return self._families.get(stem, ())

    def _output(
        self, concept: Concept, kind: Kind, names: tuple[str, ...], shape: Any, missing: bool
    ) -> Output:
        absent = self.absent(concept) if concept.domains else None
        try:
            column = self._gather(names, shape)
            if kind != "values":
                output = predicted(concept, kind, column, absent, missing)
            else:
                output = observed(concept, column, absent, missing)
        except Fault as fault:
            raise self._blame(fault, names, shape) from None
        if self.device is not CPU:  # text is decoded on the CPU
            output.tensor = output.tensor.to(self.device)
            output.missing = None if output.missing is None else output.missing.to(self.device)
        return output

    def absent(self, concept: Concept) -> Tensor | None:
        """Which of a concept's cells have an argument that the row's mask leaves out."""
        absent = None
        for axis, domain in enumerate(concept.domains):
            if concept != domain.mask and self.has(domain.mask):
                shape = [size if other == axis else 1 for other, size in enumerate(concept.shape)]
                gone = (self.output(domain.mask).values() == 0).reshape(self.rows, *shape)
                absent = gone.expand(self.rows, *concept.shape) if absent is None else absent | gone
        return absent

    def _vector(self, stem: str, convert: Callable[[Any], T]) -> T:
        names, shape = [stem], None
        if stem not in self._columns:
            names = layout.numbered(stem, self._endings(stem))
            shape = (len(names),)
        if not names:
            raise self._error(
                f"no column '{stem}'; found {listing(self)}{did_you_mean(stem, self)}"
            )
        try:
            return convert(self._gather(tuple(names), shape))
        except Fault as fault:
            raise self._blame(fault, tuple(names), shape) from None

    def _gather(self, names: tuple[str, ...], shape: tuple[int, ...] | None) -> Any:
        """One column, or flat ones as one array; numbers are on the table's device."""
        if shape is None:
            column = self._fetch(names)[0]
        else:
            if self._stacked is None:
                self._stacked = {}
            if names not in self._stacked:  # kept, since rules and bases read the same columns
                self._stacked[names] = stack(self._fetch(names), self.device)
            column = self._stacked[names].reshape(self.rows, *shape)
        if self.device is not CPU and isinstance(column := cells(column), Tensor):
            return column.to(self.device)
        return column

    def _fetch(self, names: Sequence[str]) -> list[Any]:
        return [self._columns[name] for name in names]

    def stored(self, names: Sequence[str]) -> list[Any]:
        """Columns, by their case-folded names, before any conversion."""
        return self._fetch(names)

    def _blame(self, fault: Fault, names: tuple[str, ...], shape: Any) -> DataError:
        """A fault in an array, told in terms of the user's own columns and rows."""
        row, *cell = fault.index or [None]
        if shape is None:
            column = f"column '{names[0]}'" + (f" at {cell}" if cell else "")
        else:
            group = np.array(names).reshape(shape)[tuple(cell)].ravel()
            column = f"column '{group[0]}'"
            if len(group) > 1:
                column = f"columns '{group[0]}' to '{group[-1]}'"
        if row is None:
            return self._error(f"{column}: {fault}")
        return DataError(f"{self.place(row)}, {column}: {fault}")

    def place(self, row: int) -> str:
        """Where a row came from, for messages. Rows count from 0."""
        return f"row {row if self._numbers is None else self._numbers[row]}"

    def _error(self, message: str) -> DataError:
        return DataError(message)

    @property
    def _whole(self) -> int:
        """The rows of the table that this one was taken from."""
        return self.rows


class Rows(Table):
    """Some rows of another table. A column is cut when it is used."""

    def __init__(self, source: Table, picked: range | np.ndarray) -> None:
        self._source, self._picked = source, picked
        self.rows, self.device, self._uneven = len(picked), source.device, source._uneven
        self._columns = source._columns

    def _fetch(self, names: Sequence[str]) -> list[Any]:
        return [cut(column, self._picked) for column in self._source._fetch(names)]

    def stored(self, names: Sequence[str]) -> list[Any]:
        return [cut(column, self._picked) for column in self._source.stored(names)]

    def __reduce__(self) -> tuple[Any, ...]:
        # Only these rows travel; a view of a tensor would take all of its storage along.
        fetched = zip(self, self._fetch(list(self)), strict=True)
        columns = {n: c.clone() if isinstance(c, Tensor) else c for n, c in fetched}
        return Table, (columns,), {"_numbers": self._picked, "_uneven": self._uneven}

    def place(self, row: int) -> str:
        return self._source.place(int(self._picked[row]))

    def _error(self, message: str) -> DataError:
        return self._source._error(message)

    @property
    def _whole(self) -> int:
        return self._source._whole
