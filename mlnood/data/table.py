"""A data set: named arrays with one row for each input, which are worked on in chunks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_count
from mlnood.data.array_checks import ArrayError, check_finite
from mlnood.data.arrays import as_array, as_numbers, joined, take_rows
from mlnood.data.concept_columns import absent_cells, has_output, read_labels, read_output
from mlnood.data.implied import implied_concepts
from mlnood.data.layout import by_column_name, column_name
from mlnood.data.lengths import NO_ROWS, length, settle_rows
from mlnood.data.mapping import Chunked, map_here, map_on_cluster, progress_bar
from mlnood.data.output import Output
from mlnood.data.store import ColumnStore
from mlnood.devices import where_doubles_work
from mlnood.display import listing
from mlnood.errors import DataError
from mlnood.memory import CHUNK, rows_at_once
from mlnood.schema import Concept, Domain

T = TypeVar("T")

# For a caller who does not say how many rows a chunk should have.
CHUNK_ROWS = rows_at_once(numbers_per_row=128, budget=CHUNK)


class Table(ColumnStore):
    """Columns by their case-folded names: tensors of numbers, and NumPy arrays of text.

    Columns are converted and checked when they are used, so extra ones cost nothing. This class
    holds them in memory; `ColumnStore` says what a subclass gives to hold them elsewhere.
    """

    client: Any = None  # the Dask client on which `map` runs
    paths: Sequence[Path] = ()  # the files that it was read from
    _row_numbers: range | np.ndarray | None = (
        None  # in the table that a pickled selection came from
    )

    def __init__(self, columns: Mapping[Any, Any]) -> None:
        self._columns = by_column_name(columns)
        lengths = {}
        for name, column in self._columns.items():
            lengths[name] = length(column)
            if isinstance(column, Tensor) and not column.is_cpu:
                self._columns[name] = column = where_doubles_work(column)
                self.device = self.device if column.is_cpu else column.device
        self.rows, self.uneven = settle_rows(lengths)
        for name in self.uneven:
            del self._columns[name]
        self.column_names = self._columns

    def stored(self, names: Sequence[str]) -> list[Any]:
        return [self._columns[name] for name in names]

    def place(self, row: int) -> str:
        return f"row {row if self._row_numbers is None else self._row_numbers[row]}"

    def __repr__(self) -> str:
        return f"<Table of {self.rows} rows: {listing(self)}>"

    # Checked arrays

    def has(self, concept: Concept) -> bool:
        return has_output(self, concept)

    def output(self, concept: Concept, missing: bool = False) -> Output:
        """A concept's logits, else its probabilities, else its observed values; checked.

        With `missing`, empty cells and an absent column are marked instead of refused.
        """
        return read_output(self, concept, missing)

    def labels(self, concept: Concept) -> Tensor | None:
        """The ground truth as value indices, if the table has it."""
        return read_labels(self, concept)

    def masked(self, domains: Iterable[Domain]) -> frozenset[str]:
        """The names of those domains whose objects may be absent."""
        return frozenset(domain.name for domain in domains if self.has(domain.mask))

    def absent(self, concept: Concept) -> Tensor | None:
        """Which of a concept's cells have an argument that the row's mask leaves out."""
        return absent_cells(self, concept)

    def features(self) -> Tensor:
        """(n, d), finite, in the precision in which they were stored."""
        return self.read_named("features", _as_features)

    def score(self, name: str) -> Tensor:
        """The user's own detector, from column `<name>_score`: (n,), finite, in float64."""
        return self.read_named(column_name(f"{name}_score"), _as_scores)

    def concepts(self) -> tuple[Concept, ...]:
        """The concepts that the columns imply."""
        return implied_concepts(self)

    # Rows and chunks

    @property
    def known_rows(self) -> int | None:
        """The number of rows, if it takes no pass over files."""
        return self.rows

    def take(self, rows: Any) -> "Table":
        """Some rows, by a slice, indices or a Boolean mask. Messages keep their first numbers."""
        if isinstance(rows, slice):
            span = range(self.rows)[rows]
            return Selection(self, span if span.step == 1 else np.asarray(span, dtype=np.int64))
        rows = np.atleast_1d(rows.cpu() if isinstance(rows, Tensor) else rows)
        if not rows.size:  # an empty list becomes an array of floats
            rows = rows.astype(int)
        try:
            indices = np.arange(self.rows)[rows]
        except IndexError as error:
            raise DataError(f"cannot take these rows of {self.rows}: {error}") from None
        return self._take_indices(indices)

    def chunks(self, rows: int = CHUNK_ROWS) -> Iterator["Table"]:
        """Consecutive tables of at most `rows` rows. Files are streamed."""
        check_count("the number of rows in a chunk", rows)
        return self._chunks(rows)

    def map(
        self, fn: Callable[["Table"], T], rows: int = CHUNK_ROWS, label: str = ""
    ) -> Iterator[T]:
        """`fn(chunk)` for each chunk, in order: here, or on the cluster that `load` was given.

        `fn` must not rely on side effects, and for a cluster it and its results must pickle.
        Progress, under `label`, appears on a terminal once the job has taken a second.
        """
        if self.client is None and not self.paths and self.rows <= rows:
            return iter([fn(self)])
        return self._map_with_progress(fn, rows, label)

    def join(
        self, fn: Callable[["Table"], Tensor], rows: int = CHUNK_ROWS, label: str = "", dim: int = 0
    ) -> Tensor:
        """`map` for a function that gives one entry for each row, along `dim`, as one tensor."""
        parts = self.map(fn, rows, label)
        total = self.known_rows
        return torch.cat(list(parts), dim) if total is None else joined(parts, total, dim)

    def _map_with_progress(self, fn: Callable[["Table"], T], rows: int, label: str) -> Iterator[T]:
        if self.client is None:
            results = map_here(fn, self, rows)
        else:
            results = map_on_cluster(self.client, fn, self._cluster_parts(rows), rows)
        rows_done = 0
        with progress_bar(self.known_rows, label) as progress:
            for result in results:
                progress.update(result.rows)
                rows_done += result.rows
                yield result.value
        if self.client is not None and rows_done == 0:  # no worker can tell that all are empty
            raise self.error(NO_ROWS)

    # A table in files overrides these three, so that it need not load all of its rows.

    def _take_indices(self, indices: np.ndarray) -> "Table":
        return Selection(self, indices)

    def _chunks(self, rows: int) -> Iterator["Table"]:
        if self.rows <= rows and self.client is None:  # a chunk never has a client of its own
            return iter([self])
        return (self.take(slice(start, start + rows)) for start in range(0, self.rows, rows))

    def _cluster_parts(self, rows: int) -> Iterator[Chunked]:
        """What is sent to the workers, one part for each task."""
        return self.chunks(rows)


class Selection(Table):
    """Some rows of another table. They are taken from a column when it is used."""

    def __init__(self, parent: Table, indices: range | np.ndarray) -> None:
        self._parent = parent
        self._indices = indices
        self.column_names = parent.column_names
        self.rows = len(indices)
        self.uneven = parent.uneven
        self.device = parent.device

    def stored(self, names: Sequence[str]) -> list[Any]:
        return [take_rows(column, self._indices) for column in self._parent.stored(names)]

    def parsed(self, names: Sequence[str]) -> list[Any]:
        return [take_rows(column, self._indices) for column in self._parent.parsed(names)]

    def place(self, row: int) -> str:
        return self._parent.place(int(self._indices[row]))

    def error(self, message: str) -> DataError:
        return self._parent.error(message)

    @property
    def rows_in_all(self) -> int:
        return self._parent.rows_in_all

    def __reduce__(self) -> tuple[Any, ...]:
        """Only these rows travel, as a table in memory."""
        names = list(self)
        columns = {}
        for name, column in zip(names, self.parsed(names), strict=True):
            # A view of a tensor would take all of its storage along.
            columns[name] = column.clone() if isinstance(column, Tensor) else column
        return Table, (columns,), {"_row_numbers": self._indices, "uneven": self.uneven}


def _as_features(column: Any) -> Tensor:
    features = as_array(column)
    if features.ndim == 1:
        raise ArrayError(
            "it has one cell for each row, not (n, d) numbers. This name is kept for a network's "
            "features: rename the column if it holds something else"
        )
    features = as_numbers(features)
    if features.ndim != 2 or not features.shape[1]:
        hint = "; pool the tokens first, as in features.mean(1)" if features.ndim > 2 else ""
        raise ArrayError(f"its shape is {tuple(features.shape)}, not (n, d){hint}")
    check_finite(features)
    return features if features.is_floating_point() else features.float()


def _as_scores(column: Any) -> Tensor:
    scores = as_numbers(column)
    if scores.shape[1:] not in ((), (1,)):
        raise ArrayError(f"its shape is {tuple(scores.shape)}, not (n,)")
    check_finite(scores)
    return scores.reshape(-1).double()
