"""Scenes: a table whose rows are images, each with any number of boxes."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from mlnood.data.arrays import as_array
from mlnood.data.boxes import Boxes, Classes, check_columns
from mlnood.data.formats.base import FileChunk
from mlnood.data.mapping import Chunked
from mlnood.data.ranges import runs, spread
from mlnood.data.shards import Concatenated, Shards
from mlnood.data.table import CHUNK_ROWS, Table
from mlnood.data.writing import carried
from mlnood.display import counted
from mlnood.errors import DataError
from mlnood.memory import CHUNK, blocks, rows_at_once

T = TypeVar("T")

CHUNK_LINES = rows_at_once(numbers_per_row=64, budget=CHUNK)

Columns = dict[str, np.ndarray]


class Scenes(Table):
    """A row for each image, in the order of their first lines. A chunk holds whole images.

    Its columns are those on which all lines of an image agree. `images` lists the names, `lines` is
    the table with a line for each box, and `boxes` holds those as checked arrays.
    """

    _separate_files: Sequence[Any] = ()  # the files, if no image has lines in two of them

    def __init__(
        self, lines: Table, images: list[Any], row_of_line: np.ndarray, classes: Classes | None
    ) -> None:
        self.lines, self.images, self._row_of_line = lines, images, row_of_line
        self.rows, self.column_names, self.uneven = len(images), lines.column_names, lines.uneven
        self._classes, self._chunk_lines = classes, CHUNK_LINES
        if any("_probs" in name or "_logits" in name for name in lines):
            self._chunk_lines //= 16  # each box is worked on once for each of its values

    @classmethod
    def of(cls, lines: Table, classes: Classes | None = None) -> "Scenes":
        """Of a large table this reads only the column `image`. Its boxes are checked when used."""
        check_columns(lines)
        parts = list(lines.map(_names, CHUNK_LINES, "listing")) if lines.paths else [_names(lines)]
        row_of_key: dict[Any, int] = {}
        images: list[Any] = []
        rows = []
        for name in (name for part in parts for name in part.names):
            rows.append(row_of_key.setdefault(_key(name), len(images)))
            if rows[-1] == len(images):
                images.append(name)
        repeats = np.concatenate([part.repeats for part in parts])
        scenes = cls(lines, images, np.repeat(rows, repeats), classes)
        scenes.paths, scenes.client = lines.paths, lines.client
        files = list(dict.fromkeys(part.file for part in parts))
        if None not in files and len(files) == len(lines.paths):
            images_in_files = {(_key(name), part.file) for part in parts for name in part.names}
            if len(images_in_files) == scenes.rows:
                scenes._separate_files = files
        if len(scenes._row_of_line) <= CHUNK_LINES:
            _ = scenes.boxes
        return scenes

    @cached_property
    def boxes(self) -> Boxes:
        return Boxes(self.lines, self.images, self._row_of_line, self._classes)

    def __len__(self) -> int:
        return self.rows

    def __repr__(self) -> str:
        lines = counted(len(self._row_of_line), "line")
        return f"<Scenes: {counted(self.rows, 'image')} on {lines}>"

    # The images' columns

    def stored(self, names: Sequence[str]) -> list[Any]:
        """From each image's first line."""
        firsts = self.lines.take(self._first_lines)
        return [self.images if name == "image" else firsts.stored([name])[0] for name in names]

    def parsed(self, names: Sequence[str]) -> list[Any]:
        return [self._shared_by_lines(name) for name in names]

    def _shared_by_lines(self, name: str) -> Any:
        of_lines = self.lines.read_named(name, as_array)
        of_images = of_lines[self._first_lines]
        expected = of_images[self._row_of_line]
        is_filled = (of_lines == of_lines) | (expected == expected)  # NaN differs from itself
        differs = (of_lines != expected) & is_filled
        if differs.any():
            differs = differs.numpy(force=True) if isinstance(differs, Tensor) else differs
            place = self.place(self._row_of_line[differs.nonzero()[0][0]])
            raise self.error(f"{place}: '{name}' stands for the whole image, but its lines differ")
        return of_images

    def place(self, row: int) -> str:
        return f"image {self.images[row]!r}"

    def error(self, message: str) -> DataError:
        return self.lines.error(message)

    # From images to their lines

    @cached_property
    def _lines_by_image(self) -> np.ndarray:
        return np.argsort(self._row_of_line, kind="stable")

    @cached_property
    def _line_counts(self) -> np.ndarray:
        return np.bincount(self._row_of_line, minlength=self.rows)

    @cached_property
    def _starts(self) -> np.ndarray:
        """Of each image, in `_lines_by_image`."""
        return np.cumsum(self._line_counts) - self._line_counts

    @cached_property
    def _first_lines(self) -> np.ndarray:
        return self._lines_by_image[self._starts]

    def _part(self, rows: np.ndarray, take_lines: Callable[[np.ndarray], Table]) -> "Scenes":
        """These images. Their lines keep the order of the input."""
        new_row, places = spread(self._starts[rows], self._line_counts[rows])
        lines = self._lines_by_image[places]
        order = np.argsort(lines, kind="stable")
        images = [self.images[row] for row in rows.tolist()]
        return Scenes(take_lines(lines[order]), images, new_row[order], self._classes)

    # Rows and chunks

    def take(self, rows: Any) -> "Scenes":
        """Some of the images, by a slice, their row numbers or a Boolean mask."""
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(self.rows))
        part = super().take(rows)
        assert isinstance(part, Scenes)
        return part

    def map(self, fn: Callable[[Any], T], rows: int = CHUNK_ROWS, label: str = "") -> Iterator[T]:
        if len(self._row_of_line) > self._chunk_lines:  # a few images may hold many boxes
            return self._map_with_progress(fn, rows, label)
        return super().map(fn, rows, label)

    def _take_indices(self, indices: np.ndarray) -> "Scenes":
        return self._part(indices, self.lines.take)

    def _chunks(self, rows: int) -> Iterator["Scenes"]:
        spans = [
            np.arange(start + block.start, start + block.stop)
            for start, stop in runs(self._line_counts, self._chunk_lines)
            for block in blocks(stop - start, rows)
        ]
        if len(spans) <= 1 and self.client is None:  # a chunk never has a client of its own
            return iter([self])
        take_lines = _LineStream(self.lines).take if self.lines.paths else self.lines.take
        return (self._part(span, take_lines) for span in spans)

    def _cluster_parts(self, rows: int) -> Iterator[Chunked]:
        if self._separate_files:
            return map(_UnopenedScenes, self._separate_files)
        return self.chunks(rows)

    def join_boxes(self, fn: Callable[["Scenes"], Columns], label: str = "") -> Columns:
        """`map` for a function that gives an entry for each box, in the order of `boxes`.

        The columns come in the order of the input, after `image`.
        """

        def with_places(chunk: Scenes) -> tuple[Columns, np.ndarray, int]:
            place_of_line = np.argsort(chunk._lines_by_image, kind="stable")
            return fn(chunk), place_of_line[chunk.boxes.line], len(place_of_line)

        parts, places, done = [], [], 0
        for columns, own_places, count in self.map(with_places, label=label):
            parts.append(columns)
            places.append(done + own_places)
            done += count
        lines = self._lines_by_image[np.concatenate(places)]
        order = np.argsort(lines, kind="stable")
        images = np.fromiter(self.images, object)[self._row_of_line[lines[order]]]
        # A chunk without boxes cannot tell which columns they would have had.
        parts = [part for part, own in zip(parts, places, strict=True) if len(own)] or parts
        names = [name for name in parts[0] if all(name in part for part in parts)]
        joined = {name: np.concatenate([part[name] for part in parts])[order] for name in names}
        return {"image": images} | joined


class _LineStream:
    """One pass over files, in which each line is taken once. It holds the chunks that are begun."""

    def __init__(self, lines: Table) -> None:
        self._unread, self._lines_read = lines.chunks(CHUNK_LINES), 0
        self._chunks: dict[int, Table] = {}  # by their first lines
        self._lines_left: dict[int, int] = {}

    def take(self, ascending: np.ndarray) -> Table:
        while self._lines_read <= ascending[-1]:
            chunk = self._chunks[self._lines_read] = next(self._unread)
            self._lines_left[self._lines_read] = chunk.rows
            self._lines_read += chunk.rows
        pieces = []
        for start, chunk in list(self._chunks.items()):
            low, high = np.searchsorted(ascending, [start, start + chunk.rows])
            if low < high:
                pieces.append(chunk.take(ascending[low:high] - start))
            self._lines_left[start] -= high - low
            if not self._lines_left[start]:
                del self._chunks[start], self._lines_left[start]
        return Concatenated(pieces).take(slice(None))  # a selection can travel to a worker


class _UnopenedScenes(NamedTuple):
    """A file of whole images, for a worker to open and read."""

    path: Path

    def chunks(self, rows: int) -> Iterator[Table]:
        return Scenes.of(Shards([self.path])).chunks(rows)


class _Names(NamedTuple):
    """The column `image` of some lines, as runs of equal names."""

    names: list[Any]
    repeats: np.ndarray
    file: Path | None


def _names(lines: Table) -> _Names:
    """As they were stored: an image 007 in a CSV file stays 007."""
    column = carried(lines, ["image"])["image"]
    if hasattr(column, "rle"):  # a polars column is slow to hand over line by line
        repeats, column = column.rle().struct.unnest().get_columns()
    else:
        repeats = np.ones(lines.rows)
    names, repeats = _as_list(column), np.asarray(repeats, np.int64)
    try:
        distinct = dict.fromkeys(names)
    except TypeError:
        raise lines.error("'image' must hold one name or number on each line") from None
    for name in distinct:
        if str(name).strip() in ("", "None", "nan", "<NA>"):
            run = next(at for at, each in enumerate(names) if each is name)
            raise DataError(f"{lines.place(int(repeats[:run].sum()))}: 'image' is empty")
    return _Names(names, repeats, lines.file.path if isinstance(lines, FileChunk) else None)


def _key(name: Any) -> Any:
    """Spaces around a name, and how its accents are encoded, do not make it another image's."""
    return unicodedata.normalize("NFC", name.strip()) if isinstance(name, str) else name


def _as_list(column: Any) -> list[Any]:
    if hasattr(column, "to_list"):
        return column.to_list()
    return column.tolist() if hasattr(column, "tolist") else list(column)
