"""Finding the header of a sheet or a CSV file, which may stand under a title; and the separator."""

import csv
import re
from collections.abc import Mapping, Sequence
from statistics import median_high
from typing import NamedTuple

from mlnood.data.layout import column_name, is_layout_name

_SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"\s*[+-]?[\d.,]+(e[+-]?\d+)?\s*", re.IGNORECASE)


class Header(NamedTuple):
    """A row that may name the columns."""

    separator: str  # at which the lines were split, if they were text
    line: int  # counting from 1
    headings: list[str]
    rows_below: list[list[str]]  # those among the opening lines
    usual_width: int  # how many cells the file's rows have
    layout_names: int  # how many headings belong to the layout, as `color_logits_red` does
    is_full: bool  # whether it is as wide as the other rows, and mostly words


def find_header(rows_by_line: Mapping[int, list[str]], separator: str = "") -> Header | None:
    """The row with the most names from the layout; without any, the first full row of words."""
    filled = {line: row for line, row in rows_by_line.items() if any(map(str.strip, row))}
    return max(_candidates(filled, separator), key=_merit_of_row, default=None)


def find_csv_header(lines: Sequence[str]) -> Header | None:
    headers = (find_header(_rows_by_line(lines, separator), separator) for separator in _SEPARATORS)
    return max(filter(None, headers), key=_merit_of_separator, default=None)


def _merit_of_row(header: Header) -> tuple[int, ...]:
    return header.layout_names, header.is_full, -header.line


def _merit_of_separator(header: Header) -> tuple[int, ...]:
    splits_the_lines = header.usual_width > 1
    return header.layout_names, splits_the_lines, -header.line, header.usual_width


def _candidates(rows_by_line: Mapping[int, list[str]], separator: str) -> list[Header]:
    if not rows_by_line:
        return []
    rows = list(rows_by_line.values())
    usual_width = median_high(map(_filled_width, rows))
    candidates = []
    for position, (line, row) in enumerate(rows_by_line.items()):
        words = [cell for cell in row if cell.strip() and not _NUMBER.fullmatch(cell)]
        layout_names = sum(is_layout_name(column_name(word)) for word in words)
        headings = len(words)
        if words and not row[0].strip():  # pandas leaves the heading of its index empty
            headings += 1
        is_full = len(row) >= usual_width and headings > usual_width / 2
        if layout_names or is_full:
            rows_below = rows[position + 1 :]
            candidates.append(
                Header(separator, line, row, rows_below, usual_width, layout_names, is_full)
            )
    return candidates


def _rows_by_line(lines: Sequence[str], separator: str) -> dict[int, list[str]]:
    """The rows, by the number of the line on which they end."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = {}
    try:
        for row in reader:
            rows[reader.line_num] = row
    except csv.Error:  # one huge cell: this is not the separator
        return {}
    return rows


def _filled_width(row: list[str]) -> int:
    """The number of cells, up to the last that holds something."""
    return max(number for number, cell in enumerate(row, 1) if cell.strip())
