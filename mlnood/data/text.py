"""Tables saved as text: CSV, TSV and JSON Lines, in UTF-8."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import median_high
from typing import Any, NamedTuple, TextIO

import polars as pl

from mlnood.data.layout import NUMERIC, column_name, is_ours
from mlnood.data.source import Batch, Read, Source
from mlnood.errors import DataError, FileError

HEAD_LINES = 100  # the header is looked for among this many lines
BLOCK = 4 << 20  # characters parsed at a time

_NUMBER = re.compile(r"\s*[+-]?[\d.,]+(e[+-]?\d+)?\s*", re.IGNORECASE)
# A comma that cannot be a thousands separator, as it can in 1,234.
_DECIMAL_COMMA = re.compile(r"\s*[+-]?(?![1-9]\d{0,2},\d{3}\s*$)\d+,\d+([eE][+-]?\d+)?\s*")
_THOUSANDS_POINT = r"^\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*$"


class _Header(NamedTuple):
    known: int  # how many of its names belong to our layout
    above: int  # minus its line, so that the earliest is the greatest
    width: int
    separator: str
    names: list[str]
    below: list[list[str]]


class Csv(Source):
    """Polars parses the cells. All of them arrive as text, so that an id stays as it was typed."""

    format = "CSV in UTF-8"

    def open(self) -> None:
        with self._text() as file:
            lines = list(islice(file, HEAD_LINES))
        if any("\0" in line for line in lines):
            raise FileError(f"{self.shown} is not UTF-8 text; save it as 'CSV UTF-8'")
        headers = [header for separator in ",;\t|" if (header := _header(lines, separator))]
        if not headers:
            raise DataError(f"{self.shown}: no header row names the columns")
        header = max(headers, key=lambda h: (h.known, h.width > 1, h.above, h.width))
        self._header = header
        names = [header.names[0].removeprefix("# "), *header.names[1:]]  # as numpy.savetxt writes
        self.name_columns((name, str(at)) for at, name in enumerate(names) if name.strip())
        numeric = [int(key) for name, key in self.keys.items() if NUMERIC.fullmatch(name)]
        seen = (row[at] for row in header.below for at in numeric if at < len(row))
        self._commas_seen = any("," in cell and _DECIMAL_COMMA.fullmatch(cell) for cell in seen)

    def batches(self, rows: int | None) -> Iterator[Batch]:
        start = 0
        with self.reading():
            for line, block in self._blocks(BLOCK if rows else -1):
                whole = self._filled(self._parsed(block).with_row_index("line", line))
                for frame in whole.iter_slices(rows or max(whole.height, 1)):
                    span = range(start, start + frame.height)
                    yield Batch(self, self._reader(frame), span, frame["line"])
                    start = span.stop

    def _text(self) -> TextIO:
        # A byte that is not UTF-8 matters only in a cell that is used.
        return self.path.open(encoding="utf-8-sig", errors="replace")

    def _blocks(self, size: int) -> Iterator[tuple[int, str]]:
        """Whole rows with their first line's number. A polars scan would read far ahead."""
        with self._text() as file:
            line = 1 + len(list(islice(file, -self._header.above)))
            while block := file.read(size) + file.readline():
                parts, quotes = [block], block.count('"')
                while quotes % 2:  # inside a quoted cell
                    parts.append(file.readline())
                    quotes += parts[-1].count('"')
                    if not parts[-1] or len(parts) > 100_000:
                        odd = (text.count('"') % 2 for text in block.split("\n"))
                        line += max(at for at, unpaired in enumerate(odd) if unpaired)
                        raise DataError(f"{self.shown}, line {line}: a quote is never closed")
                block = "".join(parts)
                yield line, block
                line += block.count("\n")

    def _parsed(self, block: str) -> pl.DataFrame:
        return pl.read_csv(
            block.encode(),
            has_header=False,
            separator=self._header.separator,
            # One column more than the header has, which only a row that is too long fills.
            schema=dict.fromkeys(map(str, range(len(self._header.names) + 1)), pl.String),
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
        )

    def _filled(self, frame: pl.DataFrame) -> pl.DataFrame:
        """The rows that hold something, once none of them is too long."""
        width = len(self._header.names)
        if (long := _holds(frame[str(width)])).any():
            raise DataError(
                f"{self.shown}, line {frame['line'].filter(long)[0]}: more cells than the {width} "
                "in the header; quote a cell that holds the separator, such as a decimal comma"
            )
        filled = _holds(frame["0"])
        if width == 1:  # `""` is how a writer marks a row whose only cell is empty
            filled |= frame["0"].eq_missing("")
        for at in range(1, width):
            if filled.all():
                break
            filled |= _holds(frame[str(at)])
        return frame.filter(filled)

    def _reader(self, frame: pl.DataFrame) -> Read:
        return lambda names, *_: [frame[self.keys[name]] for name in names]

    def convert(self, name: str, column: pl.Series) -> pl.Series:
        """Numbers, if every cell is one. Otherwise text, in which the table finds the fault."""
        if not NUMERIC.fullmatch(name):
            if column.str.contains(r"^\s*0\d").any():  # an id
                return column
            integers = column.cast(pl.Int64, strict=False)
            if integers.null_count() == column.null_count():
                return integers
        elif self._commas_seen:
            for cell in column.filter(column.str.contains(_THOUSANDS_POINT)).head(1):
                raise DataError(
                    f"{self.shown}, column '{name}': beside decimal commas, the point in {cell} "
                    "may mark thousands; use one decimal mark and no thousands separators"
                )
        numbers = column.cast(pl.Float64, strict=False)
        if numbers.null_count() == column.null_count():
            return numbers
        tidy = column.str.strip_chars().str.replace_all("−", "-", literal=True)
        commas = self._commas_seen or self._header.separator == ";"
        if commas and not tidy.str.contains(".", literal=True).any():
            tidy = tidy.str.replace(r"^([+-]?\d*),(\d+(?:[eE][+-]?\d+)?)$", "${1}.${2}")
        numbers = tidy.cast(pl.Float64, strict=False)
        if numbers.null_count() == column.null_count():
            return numbers
        return tidy if NUMERIC.fullmatch(name) else column


def _holds(column: pl.Series) -> pl.Series:
    return (column.str.strip_chars() != "").fill_null(False)


def _header(lines: Sequence[str], separator: str) -> _Header | None:
    """The row with the most names from our layout; without any, the first full row of words."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, row) for row in reader if any(map(str.strip, row))]
    except csv.Error:  # one huge cell: this is not the separator
        return None
    if not rows:
        return None
    width = median_high(
        max(at for at, cell in enumerate(row, 1) if cell.strip()) for _, row in rows
    )
    headers = []
    for at, (line, row) in enumerate(rows):
        words = [cell for cell in row if cell.strip() and not _NUMBER.fullmatch(cell)]
        known = sum(is_ours(column_name(word)) for word in words)
        unnamed_index = bool(words) and not row[0].strip()
        full = len(row) >= width and len(words) + unnamed_index > width / 2
        if known or full:
            below = [cells for _, cells in rows[at + 1 :]]
            headers.append((known, full, _Header(known, -line, width, separator, row, below)))
    return max(headers, key=lambda header: header[:2])[2] if headers else None


class JsonLines(Source):
    """Parsed by the standard library: polars refuses the -Infinity that Python's writer emits."""

    format = "JSON Lines in UTF-8"
    _line = 1  # about how long a line is

    def open(self) -> None:
        for _, record in islice(self._records(), HEAD_LINES):
            self.keys |= dict.fromkeys(record)
            self._line = max(self._line, len(str(record)))

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        names: dict[tuple[str, ...], list[str]] = {}  # nearly every line has the same keys
        with self.path.open(encoding="utf-8-sig") as file:
            for line, text in enumerate(file, 1):
                if text.isspace():
                    continue
                try:
                    record = json.loads(text)
                except json.JSONDecodeError as error:
                    raise FileError(
                        f"{self.shown}, line {line}: truncated or not JSON ({error.msg}); "
                        "JSON Lines has one whole object on each line"
                    ) from None
                if not isinstance(record, dict):
                    raise DataError(f"{self.shown}, line {line}: expected an object of columns")
                if dict in map(type, record.values()):
                    record = dict(_flat(record))
                keys = tuple(record)
                if keys not in names:
                    names = {keys: list(map(column_name, keys))}
                    if len(set(names[keys])) < len(keys):
                        raise DataError(f"{self.shown}, line {line}: two keys differ only in case")
                yield line, dict(zip(names[keys], record.values(), strict=True))

    def batches(self, rows: int | None) -> Iterator[Batch]:
        size = rows and min(rows, max(BLOCK // self._line, 1))
        with self.reading():
            records, start = self._records(), 0
            while some := list(islice(records, size)):
                lines, objects = zip(*some, strict=True)
                for name in set().union(*objects) - self.keys.keys():
                    if is_ours(name):
                        line = next(line for line, record in some if name in record)
                        raise DataError(
                            f"{self.shown}, line {line}: '{name}' is not in the first lines"
                        )
                yield Batch(self, _picker(objects), range(start, start + len(some)), lines)
                start += len(some)


def _flat(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """{"color_probs": {"red": 0.9}} is the flat column `color_probs_red`."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}_")
        else:
            yield prefix + key, value


def _picker(records: Sequence[dict[str, Any]]) -> Read:
    return lambda names, *_: [[record.get(name) for record in records] for name in names]
