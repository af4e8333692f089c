"""The first visible sheet of an Excel workbook. Formulas give the values that were saved."""

import warnings
import zipfile
from collections.abc import Sequence
from typing import Any

from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from mlnood.data.formats.base import OPENING_LINES, ColumnReader, DataFile
from mlnood.data.formats.header import find_header
from mlnood.errors import DataError

_EXACT_INTEGERS = 2**53  # a float holds every whole number up to this


class Excel(DataFile):
    """Read whole. A column's key is its position."""

    format = "an Excel workbook without a password"

    def read_header(self) -> None:
        sheet = self._read_sheet()
        opening = enumerate(sheet[:OPENING_LINES], 1)
        header = find_header({line: list(map(_text, row)) for line, row in opening})
        if header is None:
            raise DataError(f"{self.shown_path}: no header row names the columns")
        for position, heading in enumerate(header.headings):
            if heading.strip():
                self.add_column(heading, position)
        below = enumerate(sheet[header.line :], header.line + 1)
        filled = {line: row for line, row in below if any(_text(cell).strip() for cell in row)}
        self._cells = list(filled.values())
        self.lines = list(filled)
        self.rows = len(filled)

    def _read_sheet(self) -> list[list[Any]]:
        with zipfile.ZipFile(self.path) as archive:
            self.check_expansion(sum(member.file_size for member in archive.infolist()))
        with CalamineWorkbook.from_path(self.path) as book:
            sheets = (
                book.get_sheet_by_name(sheet.name, load_merged_cells=False)
                for sheet in book.sheets_metadata
                if sheet.typ == SheetTypeEnum.WorkSheet
                and sheet.visible == SheetVisibleEnum.Visible
            )
            filled = (sheet for sheet in sheets if sheet.height)
            first = next(filled, None)
            if first is None:
                return []
            if next(filled, None) is not None:
                message = f"has several sheets; only the first, '{first.name}', is read"
                warnings.warn(f"{self.shown_path} {message}", stacklevel=2)
            return first.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)

    def new_reader(self) -> ColumnReader:
        def read(names: Sequence[str], span: range) -> list[Any]:
            rows = self._cells[span.start : span.stop]
            return [[_value(row[self.keys[name]]) for row in rows] for name in names]

        return read


def _value(cell: Any) -> Any:
    """A number, a Boolean, text or None. Excel holds 7 as a float, and shows it as 7."""
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() and abs(cell) <= _EXACT_INTEGERS else cell
    if cell is None or isinstance(cell, int | str):
        return cell
    return cell.value if isinstance(cell, CellError) else str(cell)  # such as #DIV/0!, or a date


def _text(cell: Any) -> str:
    return "" if cell is None else str(_value(cell))
