"""Quotation marks in a CSV cell that is not quoted, such as the inch mark of `5" disk`.

Spreadsheets and Python's reader take them as text. Polars would take them to open a quote.
"""

import re

import polars as pl

_QUOTED = r'"(?:[^"]|"")*"'


def quote_stray_marks(rows: str, separator: str) -> str:
    """The same rows, with such cells quoted. The text may end inside a quoted cell."""
    ends = rf"\x{ord(separator):02x}\n"  # the characters that end a cell, for a class
    if '"' not in rows or _is_well_quoted(rows, ends):
        return rows
    cell_with_marks = re.compile(
        rf"""(?<![^{ends}]) (?:
            (?P<stray>
                (?: [ ]*+ [^"{ends}]+ "            # text before the first mark,
                  | "[^"{ends}]*" [ ]*+ [^"{ends}]  # or after the second
                ) [^{ends}]*
            )
            | [ ]* " (?:[^"]|"")*+ "?             # a quoted cell, which is passed over
        )""",
        re.VERBOSE,
    )
    return cell_with_marks.sub(_quoted_if_stray, rows)


def _is_well_quoted(rows: str, ends: str) -> bool:
    """By polars' regular expressions, which take a small part of the time of Python's."""
    cell = rf'(?: *{_QUOTED} *|[^"{ends}]*)'
    return pl.Series([rows]).str.contains(rf"\A{cell}(?:[{ends}]{cell})*\z").item()


def _quoted_if_stray(cell: re.Match[str]) -> str:
    if cell["stray"] is None:
        return cell[0]
    doubled = cell[0].replace('"', '""')
    return f'"{doubled}"'
