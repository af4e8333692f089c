"""JSON files: a list of rows, or one row on each line. A row is an object of columns.

They are parsed by the standard library: polars refuses the -Infinity that Python's writer emits.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from mlnood.data.formats.base import OPENING_LINES, ColumnReader, FileChunk
from mlnood.data.formats.text import BLOCK_CHARACTERS, TextFile
from mlnood.data.layout import column_name, is_layout_name
from mlnood.errors import DataError, FileError
from mlnood.memory import rows_at_once

Record = dict[str, Any]  # a row's cells, by their column names


class JsonList(TextFile):
    """Read whole, since nothing short of parsing tells where a row ends."""

    format = "JSON in UTF-8"

    def read_header(self) -> None:
        numbered = _records(enumerate(self._parse()), f"{self.shown_path}, row")
        self._records = [record for _, record in numbered]
        self.rows = len(self._records)
        for record in self._records:
            self.keys |= dict.fromkeys(record)

    def _parse(self) -> list[Any]:
        try:
            with self.open_text() as file:
                rows = json.load(file)
        except json.JSONDecodeError as error:
            cause = f"truncated or not JSON ({error.msg})"
            if error.msg == "Extra data":
                cause = "more than one value; if each line is a row, end the file's name in .jsonl"
            raise FileError(f"{self.shown_path}, line {error.lineno}: {cause}") from None
        if not isinstance(rows, list):
            raise DataError(
                f'{self.shown_path} is not a list of rows, such as [{{"color": "red"}}]; '
                "pandas writes one with to_json(path, orient='records')"
            )
        return rows

    def new_reader(self) -> ColumnReader:
        return lambda names, span: _columns(self._records[span.start : span.stop], names)


class JsonLines(TextFile):
    format = "JSON Lines in UTF-8"

    def read_header(self) -> None:
        self._line_length = 1  # roughly, in characters
        for _, record in islice(self._numbered_records(), OPENING_LINES):
            self.keys |= dict.fromkeys(record)
            self._line_length = max(self._line_length, len(str(record)))

    def chunks(self, rows: int | None) -> Iterator[FileChunk]:
        if rows is not None:
            rows = min(rows, rows_at_once(self._line_length, BLOCK_CHARACTERS))
        start = 0
        with self.reading():
            numbered_records = self._numbered_records()
            while block := list(islice(numbered_records, rows)):
                lines, records = zip(*block, strict=True)
                self._refuse_late_columns(lines, records)
                span = range(start, start + len(records))
                yield FileChunk(self, _reader_of(records), span, lines)
                start = span.stop

    def _numbered_records(self) -> Iterator[tuple[int, Record]]:
        with self.open_text() as file:
            yield from _records(self._parsed_lines(file), f"{self.shown_path}, line")

    def _parsed_lines(self, file: Iterable[str]) -> Iterator[tuple[int, Any]]:
        is_first = True
        for line, text in enumerate(file, 1):
            if text.isspace():
                continue
            if is_first and text.lstrip().startswith("["):
                raise FileError(
                    f"{self.shown_path} starts with a list, but JSON Lines has one object on each "
                    "line; if it is one list of rows, end its name in .json"
                )
            is_first = False
            try:
                yield line, json.loads(text)
            except json.JSONDecodeError as error:
                raise FileError(
                    f"{self.shown_path}, line {line}: truncated or not JSON ({error.msg}); "
                    "JSON Lines has one whole object on each line"
                ) from None

    def _refuse_late_columns(self, lines: Sequence[int], records: Sequence[Record]) -> None:
        """A column that the opening lines lack is ignored, unless its name says that it matters."""
        late_names = set().union(*records) - self.keys.keys()
        for name in filter(is_layout_name, late_names):
            numbered_records = zip(lines, records, strict=True)
            line = next(line for line, record in numbered_records if name in record)
            raise DataError(f"{self.shown_path}, line {line}: '{name}' is not in the first lines")


def _records(numbered_rows: Iterable[tuple[int, Any]], place: str) -> Iterator[tuple[int, Record]]:
    """In a message, a row's number follows `place`."""
    keys: tuple[str, ...] = ()
    names: list[str] = []
    for number, row in numbered_rows:
        if not isinstance(row, dict):
            raise DataError(f"{place} {number}: expected an object of columns")
        if dict in map(type, row.values()):
            row = dict(_flattened(row))
        if tuple(row) != keys:  # nearly every row has those of the row before
            keys = tuple(row)
            names = list(map(column_name, keys))
            if len(set(names)) < len(names):
                raise DataError(f"{place} {number}: two keys differ only in case")
        yield number, dict(zip(names, row.values(), strict=True))


def _flattened(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """{"color_probs": {"red": 0.9}} is the flat column `color_probs_red`."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}_")
        else:
            yield prefix + key, value


def _columns(records: Sequence[Record], names: Sequence[str]) -> list[list[Any]]:
    return [[record.get(name) for record in records] for name in names]


def _reader_of(records: Sequence[Record]) -> ColumnReader:
    return lambda names, _span: _columns(records, names)
