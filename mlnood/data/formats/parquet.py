"""Parquet files, of which only the columns in use are read."""

from collections.abc import Iterator, Sequence
from threading import Lock
from typing import Any

import polars as pl

from mlnood.data.formats.base import ColumnReader, DataFile
from mlnood.data.series import series_array
from mlnood.memory import CHUNK

READ_AHEAD_BYTES = 3 * 8 * CHUNK  # three chunks in float64 may be read before they are needed


class Parquet(DataFile):
    format = "a Parquet file"

    def read_header(self) -> None:
        scan = self._scan()
        for position, (name, dtype) in enumerate(scan.collect_schema().items()):
            # Selected by position, since polars reads a name like `^a$` or `*` as a pattern.
            column = pl.nth(position)
            if isinstance(dtype, pl.Struct):  # {"red": ..., "blue": ...} is two flat columns
                for field_position, field in enumerate(dtype.fields):
                    self.add_column(f"{name}_{field.name}", column.struct[field_position])
            else:
                self.add_column(name, column)
        self.rows = scan.select(pl.len()).collect().item()

    def _scan(self) -> pl.LazyFrame:
        return pl.scan_parquet(self.path, glob=False, hive_partitioning=False)

    def select(self, names: Sequence[str]) -> pl.LazyFrame:
        columns = [self.keys[name].alias(str(position)) for position, name in enumerate(names)]
        return self._scan().select(columns)

    def parse(self, name: str, column: pl.Series) -> Any:
        return series_array(column) if column.dtype.is_nested() else column

    def new_reader(self) -> ColumnReader:
        return _ParquetReader(self).read


class _ParquetReader:
    """Streams the columns that earlier chunks used; any other request is a seek."""

    def __init__(self, file: Parquet) -> None:
        self._file = file
        self._lock = Lock()
        self._used_names: dict[str, None] = {}  # a set that keeps its order
        self._span = range(0)  # the rows that were last asked for
        self._columns: dict[str, pl.Series] = {}  # what has been read of those rows
        self._stream: Iterator[pl.DataFrame] = iter(())
        self._streamed_names: list[str] = []
        self._ahead = pl.DataFrame()  # rows that the stream has given beyond the span

    def read(self, names: Sequence[str], span: range) -> list[pl.Series]:
        with self._lock, self._file.reading():
            self._used_names |= dict.fromkeys(names)
            is_next_chunk = span.start > 0 and span.start == self._span.stop
            if is_next_chunk:
                self._advance(span)
            elif span.start != self._span.start:
                self._columns = {}
                self._streamed_names = []
            self._span = span
            unread = [name for name in names if name not in self._columns]
            if unread:
                frame = self._file.select(unread).slice(span.start, len(span)).collect()
                self._columns |= zip(unread, frame.get_columns(), strict=True)
            return [self._columns[name] for name in names]

    def _advance(self, span: range) -> None:
        """Take the next rows from the stream."""
        if self._streamed_names != list(self._used_names):
            self._restart_stream(span)
        rows = len(span)
        while self._ahead.height < rows:
            more = next(self._stream)
            self._ahead = self._ahead.vstack(more) if self._ahead.height else more
        columns = self._ahead.head(rows).get_columns()
        self._columns = dict(zip(self._streamed_names, columns, strict=True))
        self._ahead = self._ahead.slice(rows)

    def _restart_stream(self, span: range) -> None:
        """Window by window: left alone, polars reads ahead by a share of the machine's memory."""
        self._streamed_names = list(self._used_names)
        self._ahead = pl.DataFrame()
        row_bytes = sum(column.estimated_size() / len(column) for column in self._columns.values())
        window = max(int(READ_AHEAD_BYTES / max(row_bytes, 8)), len(span))
        scan = self._file.select(self._streamed_names)
        self._stream = (
            frame
            for start in range(span.start, self._file.rows or 0, window)
            for frame in scan.slice(start, window).collect_batches(chunk_size=len(span))
        )
