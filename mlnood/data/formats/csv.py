"""CSV and TSV files in UTF-8, as people and spreadsheets save them."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TextIO

import polars as pl

from mlnood.data.formats.base import OPENING_LINES, ColumnReader, FileChunk
from mlnood.data.formats.csv_quotes import quote_stray_marks
from mlnood.data.formats.header import find_csv_header
from mlnood.data.formats.text import BLOCK_CHARACTERS, TextFile
from mlnood.data.layout import NUMERIC_NAME
from mlnood.errors import DataError

_MOST_QUOTED_LINES = 100_000  # a quote that is open for longer is taken to be a slip

# A comma that cannot be a thousands separator, as it can in 1,234.
_SURE_DECIMAL_COMMA = re.compile(r"\s*[+-]?(?![1-9]\d{0,2},\d{3}\s*$)\d+,\d+([eE][+-]?\d+)?\s*")
_WORD = re.compile(r"\s*(?!inf|nan)[^\W\d]", re.IGNORECASE)  # no number starts so
# These patterns are for polars.
_AROUND_DECIMAL_COMMA = r"^([+-]?\d*),(\d+(?:[eE][+-]?\d+)?)$"
_THOUSANDS_POINT = r"^\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*$"
_LEADING_ZERO = r"^\s*0\d"


class Csv(TextFile):
    """Polars splits the cells. All of them arrive as text, so that an id stays as it was typed.

    A column's key is its position, as text: "0", "1" and so on.
    """

    format = "CSV in UTF-8"

    def read_header(self) -> None:
        with self.open_text() as file:
            lines = list(islice(file, OPENING_LINES))
        header = find_csv_header(lines)
        if header is None:
            raise DataError(f"{self.shown_path}: no header row names the columns")
        self._header = header
        for position, heading in enumerate(header.headings):
            if position == 0:
                heading = heading.removeprefix("# ")  # as numpy.savetxt writes
            if heading.strip():
                self.add_column(heading, str(position))
        numeric = [int(key) for name, key in self.keys.items() if NUMERIC_NAME.fullmatch(name)]
        self._has_decimal_commas = self._opens_with_decimal_commas(numeric)
        # Other columns may hold numbers too, or text like "3,4". So they speak only for each other.
        self._others_have_decimal_commas = self._has_decimal_commas or (
            header.separator != "," and self._opens_with_decimal_commas(range(len(header.headings)))
        )

    def _opens_with_decimal_commas(self, positions: Sequence[int]) -> bool:
        for row in self._header.rows_below:
            cells = (row[position] for position in positions if position < len(row))
            if any("," in cell and _SURE_DECIMAL_COMMA.fullmatch(cell) for cell in cells):
                return True
        return False

    # From lines to rows

    def chunks(self, rows: int | None) -> Iterator[FileChunk]:
        start = 0
        with self.reading():
            for line, block in self._blocks(BLOCK_CHARACTERS if rows else -1):
                frame = self._split_cells(block).with_row_index("line", line)
                self._refuse_long_rows(frame)
                frame = self._without_empty_rows(frame)
                for part in frame.iter_slices(rows or max(frame.height, 1)):
                    span = range(start, start + part.height)
                    yield FileChunk(self, self._reader_of(part), span, part["line"])
                    start = span.stop

    def _blocks(self, characters: int) -> Iterator[tuple[int, str]]:
        """Whole rows with their first line's number. A polars scan would read far ahead."""
        with self.open_text() as file:
            for _ in range(self._header.line):
                file.readline()
            line = self._header.line + 1
            while block := file.read(characters) + file.readline():
                block = self._with_quotes_closed(block, line, file)
                yield line, block
                line += block.count("\n")

    def _with_quotes_closed(self, block: str, first_line: int, file: TextIO) -> str:
        """If a block ends inside a quoted cell, read on to the end of that row."""
        separator = self._header.separator
        block = quote_stray_marks(block, separator)
        parts = [block]
        quotes = block.count('"')
        while quotes % 2:
            more = file.readline()
            if not more or len(parts) >= _MOST_QUOTED_LINES:
                lines = enumerate(block.split("\n"), first_line)
                line = max(number for number, text in lines if text.count('"') % 2)
                raise DataError(f"{self.shown_path}, line {line}: a quote is never closed")
            more = quote_stray_marks(f'"{more}', separator)[1:]  # it starts inside the quotes
            parts.append(more)
            quotes += more.count('"')
        return "".join(parts)

    def _split_cells(self, block: str) -> pl.DataFrame:
        # One column more than the header has, which only a row that is too long fills.
        keys = map(str, range(len(self._header.headings) + 1))
        return pl.read_csv(
            block.encode(),
            has_header=False,
            separator=self._header.separator,
            schema=dict.fromkeys(keys, pl.String),
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
        )

    def _refuse_long_rows(self, frame: pl.DataFrame) -> None:
        width = len(self._header.headings)
        too_long = _is_filled(frame[str(width)])
        if too_long.any():
            line = frame["line"].filter(too_long)[0]
            raise DataError(
                f"{self.shown_path}, line {line}: more cells than the {width} in the header; "
                "quote a cell that holds the separator, such as a decimal comma"
            )

    def _without_empty_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        width = len(self._header.headings)
        filled = _is_filled(frame["0"])
        if width == 1:  # `""` is how a writer marks a row whose only cell is empty
            filled |= frame["0"].eq_missing("")
        for position in range(1, width):
            if filled.all():
                break
            filled |= _is_filled(frame[str(position)])
        return frame.filter(filled)

    def _reader_of(self, frame: pl.DataFrame) -> ColumnReader:
        return lambda names, _span: [frame[self.keys[name]] for name in names]

    # From text to numbers

    def parse(self, name: str, column: pl.Series) -> pl.Series:
        """Numbers, if every cell is one. Otherwise text, in which the table finds the bad cell."""
        must_be_numbers = NUMERIC_NAME.fullmatch(name) is not None
        has_commas = self._has_decimal_commas
        if not must_be_numbers:
            has_commas = self._others_have_decimal_commas
            if _WORD.match(column[0] or ""):  # spares a column of text the attempts below
                return column
            if column.str.contains(_LEADING_ZERO).any():  # an id
                return column
            if (integers := _cast_every_cell(column, pl.Int64)) is not None:
                return integers
        if has_commas:
            self._refuse_thousands_points(name, column)
        if (numbers := _cast_every_cell(column, pl.Float64)) is not None:
            return numbers
        respelt = self._respell_numbers(column, has_commas)
        if (numbers := _cast_every_cell(respelt, pl.Float64)) is not None:
            return numbers
        return respelt if must_be_numbers else column

    def _refuse_thousands_points(self, name: str, column: pl.Series) -> None:
        ambiguous = column.filter(column.str.contains(_THOUSANDS_POINT))
        if len(ambiguous):
            raise DataError(
                f"{self.shown_path}, column '{name}': beside decimal commas, the point in "
                f"{ambiguous[0]} may mark thousands; "
                "use one decimal mark and no thousands separators"
            )

    def _respell_numbers(self, column: pl.Series, has_commas: bool) -> pl.Series:
        """Without spaces around them, and with a plain minus sign and a decimal point."""
        column = column.str.strip_chars().str.replace_all("−", "-", literal=True)
        may_have_commas = has_commas or self._header.separator == ";"
        if may_have_commas and not column.str.contains(".", literal=True).any():
            return column.str.replace(_AROUND_DECIMAL_COMMA, "${1}.${2}")
        return column


def _is_filled(column: pl.Series) -> pl.Series:
    return (column.str.strip_chars() != "").fill_null(False)


def _cast_every_cell(column: pl.Series, dtype: type[pl.DataType]) -> pl.Series | None:
    """None if some cell that holds text is not of that type."""
    cast = column.cast(dtype, strict=False)
    return cast if cast.null_count() == column.null_count() else None
