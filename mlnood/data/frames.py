"""Polars columns as arrays, and Parquet files."""

from collections.abc import Iterator, Sequence
from threading import Lock
from typing import Any

import polars as pl

from mlnood.data.source import Read, Source

AHEAD = 192 << 20  # bytes of a Parquet file that may be read before they are needed


def series_array(series: pl.Series) -> Any:
    """A column as NumPy sees it. Empty numbers become NaN; lists of one length, further axes."""
    if isinstance(series.dtype, pl.List | pl.Array):
        sizes = (series.list if isinstance(series.dtype, pl.List) else series.arr).len()
        size = sizes.max()
        if series.has_nulls() or not size or sizes.min() != size:
            return series.to_list()
        inner = series_array(series.explode())
        if isinstance(inner, list):
            return series.to_list()
        return inner.reshape(-1, size, *inner.shape[1:])
    if series.dtype.is_decimal() or series.dtype == pl.Null:
        series = series.cast(pl.Float64)
    return series.to_numpy()


def side_by_side(columns: Sequence[pl.Series]) -> Any:
    """Columns of floats as one array of rows, four times faster than torch can; else None."""
    frame = pl.DataFrame([column.alias(str(at)) for at, column in enumerate(columns)])
    return frame.to_numpy(order="c") if all(dtype.is_float() for dtype in frame.dtypes) else None


class Parquet(Source):
    format = "a Parquet file"

    def open(self) -> None:
        scan = self._scan()
        for position, (name, dtype) in enumerate(scan.collect_schema().items()):
            # Selected by position, since polars reads a name like `^a$` or `*` as a pattern.
            column = pl.nth(position)
            if isinstance(dtype, pl.Struct):  # {"red": ..., "blue": ...} is two flat columns
                fields = enumerate(dtype.fields)
                self.name_columns((f"{name}_{f.name}", column.struct[at]) for at, f in fields)
            else:
                self.name_columns([(name, column)])
        self.rows = scan.select(pl.len()).collect().item()

    def _scan(self) -> pl.LazyFrame:
        return pl.scan_parquet(self.path, glob=False, hive_partitioning=False)

    def select(self, names: Sequence[str]) -> pl.LazyFrame:
        return self._scan().select(self.keys[name].alias(str(at)) for at, name in enumerate(names))

    def convert(self, name: str, column: pl.Series) -> Any:
        return series_array(column) if column.dtype.is_nested() else column

    def reader(self) -> Read:
        return _Cursor(self).read


class _Cursor:
    """Streams the columns that earlier batches used; any other request is a seek."""

    def __init__(self, source: Parquet) -> None:
        self.source, self.lock = source, Lock()
        self.used: dict[str, None] = {}
        self.stream: Iterator[pl.DataFrame] = iter(())
        self.streamed: list[str] = []
        self.ahead = pl.DataFrame()  # rows that the stream has given beyond `stop`
        self.start = self.stop = 0
        self.current: dict[str, pl.Series] = {}

    def read(self, names: Sequence[str], start: int, stop: int) -> list[pl.Series]:
        with self.lock, self.source.reading():
            self.used |= dict.fromkeys(names)
            if start and start == self.stop:
                self._advance(stop - start)
            elif start != self.start:
                self.current, self.streamed = {}, []
            self.start, self.stop = start, stop
            if unread := [name for name in names if name not in self.current]:
                frame = self.source.select(unread).slice(start, stop - start).collect()
                self.current |= zip(unread, frame.get_columns(), strict=True)
            return [self.current[name] for name in names]

    def _advance(self, rows: int) -> None:
        if self.streamed != list(self.used):
            self.streamed, self.ahead = list(self.used), pl.DataFrame()
            size = sum(column.estimated_size() / len(column) for column in self.current.values())
            self.stream = self._stream(self.stop, rows, max(int(AHEAD / max(size, 8)), rows))
        while self.ahead.height < rows:
            more = next(self.stream)
            self.ahead = self.ahead.vstack(more) if self.ahead.height else more
        self.current = dict(zip(self.streamed, self.ahead.head(rows).get_columns(), strict=True))
        self.ahead = self.ahead.slice(rows)

    def _stream(self, start: int, rows: int, window: int) -> Iterator[pl.DataFrame]:
        """Window by window: left alone, polars reads ahead by a share of the machine's memory."""
        scan, starts = (
            self.source.select(self.streamed),
            range(start, self.source.rows or 0, window),
        )
        return (
            frame
            for at in starts
            for frame in scan.slice(at, window).collect_batches(chunk_size=rows)
        )
