"""A data set in files: one, or the shards that a folder, a glob or a list names."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlnood.data.archives import Archive
from mlnood.data.arrays import Fault, cells
from mlnood.data.layout import PREDICTED
from mlnood.data.source import Batch, Source
from mlnood.data.table import CHUNK, Lazy, Table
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
        names = {name: None for source in self.sources for name in source.keys}
        self._columns = Lazy(names, lambda name: self._fetch([name])[0])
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
        """The number of rows, if it takes no pass over the files."""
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
        return self._joined(names, Batch.stored)

    def _fetch(self, names: Sequence[str]) -> list[Any]:
        if unread := [name for name in names if name not in self._loaded]:
            self._loaded.update(zip(unread, self._joined(unread, Batch._fetch), strict=True))
        return [self._loaded[name] for name in names]

    def _joined(self, names: Sequence[str], get: Callable[..., list[Any]]) -> list[Any]:
        by_part = [get(part, names) for part in self._parts]
        if len(by_part) == 1:
            return by_part[0]
        return list(map(self._join, names, zip(*by_part, strict=True)))

    def _join(self, name: str, columns: Sequence[Any]) -> Any:
        arrays: list[Any] = []
        for part, column in zip(self._parts, columns, strict=True):
            try:
                arrays.append(cells(column))
                shape, first = tuple(arrays[-1].shape[1:]), tuple(arrays[0].shape[1:])
                if shape != first:
                    raise Fault(f"its rows have shape {shape}, but {first} in the first shard")
            except Fault as fault:
                raise part._blame(fault, (name,), None) from None
        if all(isinstance(array, torch.Tensor) for array in arrays):
            return torch.cat(arrays)
        return np.concatenate([np.array(array.tolist(), dtype=object) for array in arrays])

    def place(self, row: int) -> str:
        for part in self._parts:
            if row < part.rows:
                break
            row -= part.rows
        return part.place(row)

    def _error(self, message: str) -> DataError:
        more = f" and {len(self.paths) - 1} more" * (len(self.paths) > 1)
        return DataError(f"{self.paths[0]}{more}: {message}")

    def __repr__(self) -> str:
        if self.known_rows is None:
            return f"<Table in {self.paths[0]}: {', '.join(list(self)[:8])}>"
        return super().__repr__()

    def __reduce__(self) -> tuple[Any, ...]:
        return Shards, ([source.path for source in self.sources],)
