"""A data set in files: one, or the shards that a folder, a glob or a list names."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlnood.data.archives import Archive
from mlnood.data.arrays import Fault, cells, cut
from mlnood.data.layout import PREDICTED
from mlnood.data.source import Batch, Source
from mlnood.data.table import CHUNK, Rows, Table
from mlnood.errors import DataError, Error, FileError, did_you_mean
from mlnood.files import PathLike
from mlnood.schema import Concept

SMALL = 16 << 20  # bytes: files that are this small in all are read at once

# Imported on use, so that arrays are read without polars.
FORMATS = {
    ".npz": ("archives", "Npz"),
    ".safetensors": ("archives", "Safetensors"),
    ".pt": ("archives", "Pt"),
    ".pth": ("archives", "Pt"),
    ".parquet": ("frames", "Parquet"),
    ".pq": ("frames", "Parquet"),
    ".csv": ("text", "Csv"),
    ".tsv": ("text", "Csv"),
    ".jsonl": ("text", "JsonLines"),
    ".ndjson": ("text", "JsonLines"),
}


def expand(pattern: PathLike) -> list[Path]:
    """The files that a path, a folder or a glob names; shard-2 comes before shard-10."""
    given = os.path.expanduser(pattern)  # noqa: PTH111 (pathlib raises for an unknown user)
    path = Path(given)
    if os.path.isfile(given):  # noqa: PTH113 (pathlib raises for a name that is too long)
        return [path]
    if os.path.isdir(given):  # noqa: PTH112
        given = str(Path(glob.escape(given), "*"))
    elif os.path.exists(given):  # noqa: PTH110
        raise FileError(f"cannot read {path}: it is not a regular file")
    elif not glob.has_magic(given):
        siblings = glob.glob(str(Path(glob.escape(str(path.parent)), "*")))  # noqa: PTH207
        hint = did_you_mean(path.name, (Path(sibling).name for sibling in siblings))
        raise FileError(f"cannot read {path}: no such file{hint}")
    matches = map(Path, glob.glob(given, recursive=True))  # noqa: PTH207 (may be absolute)
    found = [file for file in matches if file.suffix.lower() in FORMATS and file.is_file()]
    if not found:
        raise FileError(f"no data files ({', '.join(FORMATS)}) in {pattern}")
    return sorted(found, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file)))


def open_file(path: Path, shown: str) -> Source:
    if path.suffix.lower() not in FORMATS:
        raise FileError(f"cannot read {shown}: its name must end in one of {', '.join(FORMATS)}")
    module, name = FORMATS[path.suffix.lower()]
    source: Source = getattr(import_module(f"mlnood.data.{module}"), name)(path.absolute(), shown)
    return source


def open_table(path: Path, shown: str) -> Source:
    source = open_file(path, shown)
    if isinstance(source, Archive):
        source.as_table()
    return source


class Shards(Table):
    """`chunks` and `map` stream the files; anything else loads the columns that it uses."""

    def __init__(self, patterns: Sequence[PathLike]) -> None:
        self.paths = [path for pattern in patterns for path in expand(pattern)]
        self.sources = [open_table(path, str(path)) for path in self.paths]
        self._uneven = {name: n for source in self.sources for name, n in source.uneven.items()}
        self._loaded: dict[str, Any] = {}
        self._columns = {name: None for source in self.sources for name in source.keys}
        self._small = sum(source.path.stat().st_size for source in self.sources) <= SMALL
        if self._small:
            for part in self._parts:
                with suppress(Error):  # an unreadable column is an error only when it is used
                    part.stored([name for name in part if name not in part.source.repeated])

    @cached_property
    def _parts(self) -> list[Batch]:
        return list(self._batches(None))

    def _batches(self, rows: int | None) -> Iterator[Batch]:
        empty = True
        for source in self.sources:
            for batch in source.batches(rows):
                empty = False
                yield batch
        if empty:
            raise self._error("the data has no rows")

    @cached_property
    def rows(self) -> int:  # type: ignore[override]
        if self._small:
            return sum(part.rows for part in self._parts)
        return sum(
            sum(batch.rows for batch in source.batches(CHUNK))
            if source.rows is None
            else source.rows
            for source in self.sources
        )

    @property
    def known_rows(self) -> int | None:
        counted = self._small or all(source.rows is not None for source in self.sources)
        return self.rows if counted else None

    def _chunks(self, rows: int) -> Iterator[Table]:
        if self._small:
            return (chunk for part in self._parts for chunk in part.chunks(rows))
        return self._batches(rows)

    def concepts(self) -> tuple[Concept, ...]:
        if any(map(PREDICTED.fullmatch, self)):  # their shapes show in any row
            return next(self.chunks(64)).concepts()
        return super().concepts()

    def stored(self, names: Sequence[str]) -> list[Any]:
        return _joined(names, [(part, part.stored(names)) for part in self._parts])

    def _fetch(self, names: Sequence[str]) -> list[Any]:
        if unread := [name for name in names if name not in self._loaded]:
            columns = _joined(unread, [(part, part._fetch(unread)) for part in self._parts])
            self._loaded.update(zip(unread, columns, strict=True))
        return [self._loaded[name] for name in names]

    def _scattered(self, picked: np.ndarray) -> Table:
        return Rows(self, picked) if self._small or not len(picked) else _Sample(self, picked)

    def place(self, row: int) -> str:
        for chunk in self.chunks():
            if row < chunk.rows:
                break
            row -= chunk.rows
        return chunk.place(row)

    def _error(self, message: str) -> DataError:
        more = f" and {len(self.paths) - 1} more" * (len(self.paths) > 1)
        return DataError(f"{self.paths[0]}{more}: {message}")

    def __repr__(self) -> str:
        if self.known_rows is None:
            return f"<Table in {self.paths[0]}: {', '.join(list(self)[:8])}>"
        return super().__repr__()

    def __reduce__(self) -> tuple[Any, ...]:
        return Shards, ([source.path for source in self.sources],)


class _Sample(Rows):
    """Scattered rows of large files, gathered in a pass that keeps nothing else."""

    _source: Shards

    def __init__(self, source: Shards, picked: np.ndarray) -> None:
        super().__init__(source, picked)
        self._loaded: dict[str, Any] = {}

    def _fetch(self, names: Sequence[str]) -> list[Any]:
        if unread := [name for name in names if name not in self._loaded]:
            if self._source.known_rows is None:  # text: each pass parses every column anyway
                sources = self._source.sources
                usable = set(self).intersection(*(s.keys.keys() - s.repeated for s in sources))
                unread = list(usable.union(unread))
            wanted, order = np.unique(self._picked, return_inverse=True)
            pieces: list[tuple[Table, list[Any]]] = []
            start = 0
            for chunk in self._source.chunks():
                low, high = np.searchsorted(wanted, [start, start + chunk.rows])
                if low < high:
                    columns = chunk.take(wanted[low:high] - start)._fetch(unread)
                    pieces.append((Rows(self._source, wanted[low:high]), columns))
                if high == len(wanted):
                    break
                start += chunk.rows
            for name, column in zip(unread, _joined(unread, pieces), strict=True):
                self._loaded[name] = cut(column, order)
        return [self._loaded[name] for name in names]


def _joined(names: Sequence[str], pieces: Sequence[tuple[Table, list[Any]]]) -> list[Any]:
    """Columns end to end. Each piece comes with the table to blame for a fault in it."""
    if len(pieces) == 1:
        return pieces[0][1]
    joined: list[Any] = []
    for at, name in enumerate(names):
        arrays: list[Any] = []
        for part, columns in pieces:
            try:
                arrays.append(cells(columns[at]))
                shape, first = tuple(arrays[-1].shape[1:]), tuple(arrays[0].shape[1:])
                if shape != first:
                    raise Fault(f"its rows have shape {shape}, but {first} in the first shard")
            except Fault as fault:
                raise part._blame(fault, (name,), None) from None
        if all(isinstance(array, torch.Tensor) for array in arrays):
            joined.append(torch.cat(arrays))
        else:
            joined.append(np.concatenate([np.array(a.tolist(), dtype=object) for a in arrays]))
    return joined
