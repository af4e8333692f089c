"""A data set in files: one, or the shards that a folder, a glob or a list names."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from mlnood.data.array_checks import ArrayError
from mlnood.data.arrays import as_array, take_rows
from mlnood.data.formats import find_files, open_shard
from mlnood.data.formats.base import DataFile, FileChunk
from mlnood.data.layout import PREDICTED_NAME, Location
from mlnood.data.lengths import NO_ROWS
from mlnood.data.mapping import Chunked
from mlnood.data.table import CHUNK_ROWS, Selection, Table
from mlnood.errors import DataError, Error
from mlnood.files import PathLike
from mlnood.schema import Concept

READ_AT_ONCE_BYTES = 16 << 20  # files that are this small in all are not streamed


class Shards(Table):
    """`chunks` and `map` stream the files; anything else loads the columns that it uses."""

    def __init__(self, patterns: Sequence[PathLike]) -> None:
        self.paths = [path for pattern in patterns for path in find_files(pattern)]
        self.files = [open_shard(path, str(path)) for path in self.paths]
        self.column_names = dict.fromkeys(name for file in self.files for name in file.keys)
        self.uneven = {name: size for file in self.files for name, size in file.uneven.items()}
        self._loaded: dict[str, Any] = {}
        total_bytes = sum(file.likely_bytes for file in self.files)
        self._read_at_once = total_bytes <= READ_AT_ONCE_BYTES
        if self._read_at_once:
            for whole in self._whole_files:
                with suppress(Error):  # an unreadable column is an error only when it is used
                    whole.stored(whole.file.usable_names())

    @cached_property
    def _whole_files(self) -> list[FileChunk]:
        """One chunk for each file that has rows. It keeps the columns that are read from it."""
        return list(self._stream(None))

    def _stream(self, rows: int | None) -> Iterator[FileChunk]:
        empty = True
        for file in self.files:
            for chunk in file.chunks(rows):
                empty = False
                yield chunk
        if empty:
            raise self.error(NO_ROWS)

    @cached_property
    def rows(self) -> int:  # type: ignore[override]
        if self._read_at_once:
            return sum(whole.rows for whole in self._whole_files)
        return sum(map(_count_rows, self.files))

    @property
    def known_rows(self) -> int | None:
        counted = self._read_at_once or all(file.rows is not None for file in self.files)
        return self.rows if counted else None

    def stored(self, names: Sequence[str]) -> list[Any]:
        pieces = [_Piece(whole, whole.stored(names)) for whole in self._whole_files]
        return _concatenate(names, pieces)

    def parsed(self, names: Sequence[str]) -> list[Any]:
        unread = [name for name in names if name not in self._loaded]
        if unread:
            pieces = [_Piece(whole, whole.parsed(unread)) for whole in self._whole_files]
            self._loaded.update(zip(unread, _concatenate(unread, pieces), strict=True))
        return [self._loaded[name] for name in names]

    def place(self, row: int) -> str:
        for chunk in self.chunks():
            if row < chunk.rows:
                break
            row -= chunk.rows
        return chunk.place(row)

    def error(self, message: str) -> DataError:
        others = len(self.paths) - 1
        more = f" and {others} more" if others else ""
        return DataError(f"{self.paths[0]}{more}: {message}")

    def concepts(self) -> tuple[Concept, ...]:
        if any(map(PREDICTED_NAME.fullmatch, self)):  # their shapes show in any row
            return next(self.chunks(64)).concepts()
        return super().concepts()

    def _take_indices(self, indices: np.ndarray) -> Table:
        if self._read_at_once or not len(indices):
            return Selection(self, indices)
        return _StreamedSelection(self, indices)

    def _chunks(self, rows: int) -> Iterator[Table]:
        if self._read_at_once:
            return (chunk for whole in self._whole_files for chunk in whole.chunks(rows))
        return self._stream(rows)

    def _cluster_parts(self, rows: int) -> Iterator[Chunked]:
        return (_UnopenedShard(file.path, file.shown_path) for file in self.files)

    def __repr__(self) -> str:
        if self.known_rows is None:
            return f"<Table in {self.paths[0]}: {', '.join(list(self)[:8])}>"
        return super().__repr__()

    def __reduce__(self) -> tuple[Any, ...]:
        return Shards, ([file.path for file in self.files],)


def _count_rows(file: DataFile) -> int:
    if file.rows is not None:
        return file.rows
    return sum(chunk.rows for chunk in file.chunks(CHUNK_ROWS))


class _UnopenedShard(NamedTuple):
    """A file for a worker to open and read, so that its rows need not travel."""

    path: Path
    shown_path: str

    def chunks(self, rows: int) -> Iterator[FileChunk]:
        return open_shard(self.path, self.shown_path).chunks(rows)


class _Piece(NamedTuple):
    """Some rows of several columns."""

    table: Table  # knows where the rows came from, in case one is bad
    columns: list[Any]


class _StreamedSelection(Selection):
    """Scattered rows of large files, gathered in a pass that keeps nothing else."""

    _parent: Shards

    def __init__(self, parent: Shards, indices: np.ndarray) -> None:
        super().__init__(parent, indices)
        self._loaded: dict[str, Any] = {}

    def parsed(self, names: Sequence[str]) -> list[Any]:
        unread = [name for name in names if name not in self._loaded]
        if unread:
            self._load(unread)
        return [self._loaded[name] for name in names]

    def _load(self, names: list[str]) -> None:
        if self._parent.known_rows is None:  # text: each pass parses every column anyway
            in_every_file = set(self)
            for file in self._parent.files:
                in_every_file.intersection_update(file.usable_names())
            names = list(in_every_file.union(names))
        ascending, order = np.unique(self._indices, return_inverse=True)
        columns = _concatenate(names, list(self._pieces(names, ascending)))
        for name, column in zip(names, columns, strict=True):
            self._loaded[name] = take_rows(column, order)

    def _pieces(self, names: list[str], ascending: np.ndarray) -> Iterator[_Piece]:
        """The rows with these indices, from each chunk that has some of them."""
        start = 0
        for chunk in self._parent.chunks():
            low, high = np.searchsorted(ascending, [start, start + chunk.rows])
            indices = ascending[low:high]
            if len(indices):
                columns = chunk.take(indices - start).parsed(names)
                yield _Piece(Selection(self._parent, indices), columns)
            if high == len(ascending):
                return
            start += chunk.rows


class Concatenated(Table):
    """Chunks of files, end to end."""

    def __init__(self, parts: Sequence[Table]) -> None:
        self._parts = parts
        self.column_names = dict.fromkeys(name for part in parts for name in part)
        self.rows = sum(part.rows for part in parts)

    def stored(self, names: Sequence[str]) -> list[Any]:
        return _concatenate(names, [_Piece(part, part.stored(names)) for part in self._parts])

    def parsed(self, names: Sequence[str]) -> list[Any]:
        return _concatenate(names, [_Piece(part, part.parsed(names)) for part in self._parts])

    def place(self, row: int) -> str:
        for part in self._parts:
            if row < part.rows:
                break
            row -= part.rows
        return part.place(row)

    def error(self, message: str) -> DataError:
        files = {str(part.error(message)) for part in self._parts}
        return DataError(files.pop() if len(files) == 1 else message)


def _concatenate(names: Sequence[str], pieces: Sequence[_Piece]) -> list[Any]:
    """Each column's pieces end to end."""
    if len(pieces) == 1:
        return pieces[0].columns
    return [_concatenate_column(name, position, pieces) for position, name in enumerate(names)]


def _concatenate_column(name: str, position: int, pieces: Sequence[_Piece]) -> Any:
    columns = [piece.columns[position] for piece in pieces]
    if all(str(getattr(column, "dtype", "")) == "String" for column in columns):
        import polars as pl  # whose text would be slow to hand over cell by cell

        return pl.concat(columns)
    arrays: list[Any] = []
    for piece in pieces:
        try:
            arrays.append(as_array(piece.columns[position]))
            shape = tuple(arrays[-1].shape[1:])
            expected = tuple(arrays[0].shape[1:])
            if shape != expected:
                raise ArrayError(f"its rows have shape {shape}, but {expected} in the first shard")
        except ArrayError as error:
            raise piece.table.blame(error, Location((name,))) from None
    if all(isinstance(array, torch.Tensor) for array in arrays):
        return torch.cat(arrays)
    return np.concatenate([np.array(array.tolist(), dtype=object) for array in arrays])
