"""JSON Lines files in UTF-8: one object of columns on each line."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from mlnood.data.formats.base import (
    BLOCK_CHARACTERS,
    OPENING_LINES,
    ColumnReader,
    DataFile,
    FileChunk,
)
from mlnood.data.layout import column_name, is_layout_name
from mlnood.errors import DataError, FileError
from mlnood.memory import rows_at_once

Record = dict[str, Any]


class JsonLines(DataFile):
    """Parsed by the standard library: polars refuses the -Infinity that Python's writer emits."""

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
        """Each line's number, and its cells by their column names."""
        keys: tuple[str, ...] = ()
        names: list[str] = []
        with self.path.open(encoding="utf-8-sig") as file:
            for line, text in enumerate(file, 1):
                if text.isspace():
                    continue
                record = self._parse_line(line, text)
                if tuple(record) != keys:  # nearly every line has those of the line before
                    keys = tuple(record)
                    names = list(map(column_name, keys))
                    if len(set(names)) < len(names):
                        raise DataError(
                            f"{self.shown_path}, line {line}: two keys differ only in case"
                        )
                yield line, dict(zip(names, record.values(), strict=True))

    def _parse_line(self, line: int, text: str) -> Record:
        try:
            record = json.loads(text)
        except json.JSONDecodeError as error:
            raise FileError(
                f"{self.shown_path}, line {line}: truncated or not JSON ({error.msg}); "
                "JSON Lines has one whole object on each line"
            ) from None
        if not isinstance(record, dict):
            raise DataError(f"{self.shown_path}, line {line}: expected an object of columns")
        is_nested = dict in map(type, record.values())
        return dict(_flattened(record)) if is_nested else record

    def _refuse_late_columns(self, lines: Sequence[int], records: Sequence[Record]) -> None:
        """A column that the opening lines lack is ignored, unless its name says that it matters."""
        late_names = set().union(*records) - self.keys.keys()
        for name in filter(is_layout_name, late_names):
            numbered_records = zip(lines, records, strict=True)
            line = next(line for line, record in numbered_records if name in record)
            raise DataError(f"{self.shown_path}, line {line}: '{name}' is not in the first lines")


def _flattened(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """{"color_probs": {"red": 0.9}} is the flat column `color_probs_red`."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}_")
        else:
            yield prefix + key, value


def _reader_of(records: Sequence[Record]) -> ColumnReader:
    return lambda names, _span: [[record.get(name) for record in records] for name in names]
