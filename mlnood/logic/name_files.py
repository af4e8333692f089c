"""Names that a declaration takes from a file: a list with one on each line, or a table's column."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from mlnood.display import listing
from mlnood.errors import FileError, RuleError, did_you_mean
from mlnood.logic import syntax as s
from mlnood.logic.source import Mistake, Mistakes, Source

_TABLES = (".csv", ".tsv")
_DELIMITERS = ",\t;"  # a spreadsheet in a language with decimal commas writes semicolons
_OPENING_ROWS = 20  # among which the header is looked for, since a title may stand above it
_FIELD = {s.ConceptLine: "values", s.DomainLine: "objects", s.FlagsLine: "concepts"}
_FIELD |= {s.LookupLine: "pairs"}


class NameFiles:
    """For one rule text. Files are looked for from `folder`, and noted in `seen`."""

    def __init__(self, source: Source, folder: Path | None, seen: set[Path]) -> None:
        self._source, self._folder, self._seen = source, folder, seen

    def filled_in(self, line: s.Statement, mistakes: Mistakes) -> s.Statement:
        """A statement with the names in the place of their file."""
        if not isinstance(line, s.ConceptLine | s.DomainLine | s.FlagsLine | s.LookupLine):
            return line
        field = _FIELD[type(line)]
        column = getattr(line, field)
        if not isinstance(column, s.Column):
            return line
        with mistakes:
            try:
                if isinstance(line, s.LookupLine):
                    return line._replace(pairs=self._pairs(line, column))
                names: Any = self._list(line, column)
            except (FileError, RuleError, csv.Error) as error:
                raise Mistake(self._source, column.at, str(error)) from None
            return line._replace(**{field: names})
        return s.BrokenLine(line.name)

    def _list(self, line: s.Declaration, column: s.Column) -> s.Listing:
        """A table repeats the names of groups, but a list gives each position its own name."""
        if _is_table(column):
            [names] = self._columns(column, column.heading or line.name)
            names = list(dict.fromkeys(names))
        elif column.heading:
            raise FileError(f"only a table ({' or '.join(_TABLES)}) has columns to choose from")
        else:
            lines = self._text(column).split("\n")
            names = [_name(text, column) for text in lines if text.strip()]
        if not names:
            raise FileError(f"{column.path} holds no name")
        return s.Listing(tuple(names), column.at)

    def _pairs(self, line: s.LookupLine, column: s.Column) -> tuple[tuple[s.Name, s.Name], ...]:
        if not _is_table(column):
            raise FileError(f"a definition needs a table ({' or '.join(_TABLES)}) with a header")
        keys, results = self._columns(column, line.parameter, column.heading or line.name)
        if not keys:
            raise FileError(f"{column.path} holds no name")
        return tuple(zip(keys, map(_without_zero_decimals, results), strict=True))

    def _columns(self, column: s.Column, *wanted: s.Name) -> list[list[s.Name]]:
        header, rows = _table(self._text(column), {name.text for name in wanted})
        for name in wanted:
            if name.text not in header:
                found = f"its header has {listing(header) or 'none'}"
                hint = did_you_mean(name.text, header)
                raise FileError(f"{column.path} has no column '{name.text}'; {found}{hint}")
        positions = [header.index(name.text) for name in wanted]
        columns: list[list[s.Name]] = [[] for _ in wanted]
        for line, row in rows:
            place = f"{column.path}, line {line}"
            if len(row) != len(header):
                raise FileError(f"{place}: it has {len(row)} cells, and the header {len(header)}")
            for names, position in zip(columns, positions, strict=True):
                if not row[position].strip():
                    raise FileError(f"{place}: the cell in column '{header[position]}' is empty")
                names.append(_name(row[position], column))
        return columns

    def _text(self, column: s.Column) -> str:
        if self._folder is None:
            raise FileError("these rules must stand alone, and cannot read names from a file")
        path = self._folder / column.path
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            raise FileError(f"cannot read names from {path}: there is no such file")
        self._seen.add(path.resolve())
        return Source.read(path).text


def _is_table(column: s.Column) -> bool:
    return column.path.lower().endswith(_TABLES)


def _table(text: str, wanted: set[str]) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The header, and the rows below it. It is the first row that has most of the wanted names."""

    def merit(candidate: tuple[str, int, list[str]]) -> tuple[int, int, int]:
        _, line, headings = candidate
        return len(wanted.intersection(headings)), -line, len(headings)

    candidates = [
        (delimiter, line, [cell.strip().casefold() for cell in row])
        for delimiter in _DELIMITERS
        for line, row in islice(_rows(text, delimiter), _OPENING_ROWS)
    ]
    delimiter, header_line, header = max(candidates, key=merit, default=(",", 0, []))
    return header, (each for each in _rows(text, delimiter) if each[0] > header_line)


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, each with the number of its line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, row) for row in reader if "".join(row).strip())


def _without_zero_decimals(name: s.Name) -> s.Name:
    """pandas writes 4.0 for a whole number, if its column ever had an empty cell."""
    whole = re.fullmatch(r"(-?[0-9]+)\.0+", name.text)
    return name._replace(text=whole[1]) if whole else name


def _name(cell: str, column: s.Column) -> s.Name:
    composed = unicodedata.normalize("NFC", cell)  # as keyboards type accents, and Macs may not
    return s.Name(composed.replace("\u00a0", " ").strip().casefold(), column.at, quoted=True)
