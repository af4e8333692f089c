"""One way for results to appear in a terminal, a notebook, a data frame and JSON."""

import html
import json
import math
import re
import shutil
import sys
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import polars

Records = Sequence[Mapping[str, Any]]

# Control and direction characters, with which a name could redraw or reorder a terminal.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_NARROWEST_WRAP = 24  # characters: no column is wrapped to fewer


def printable(text: str) -> str:
    """`text` with its control characters spelt out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def listing(items: Iterable[Any], most: int = 8) -> str:
    """The first few of `items`, for a message."""
    words = [str(item) for item in items]
    if len(words) <= most:
        return ", ".join(words)
    return f"{', '.join(words[:most])} and {len(words) - most} more"


def counted(number: int, noun: str) -> str:
    """Such as "1 rule" or "1,200 rules"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def table(records: Records, *, floats: str = ".4g", as_html: bool = False) -> str:
    """Records as aligned text or escaped HTML. Text is never reread as a number."""
    from tabulate import tabulate

    if not records:
        return ""
    columns = list(dict.fromkeys(column for record in records for column in record))
    rows = [[_cell_text(record.get(column), floats) for column in columns] for record in records]
    if not as_html:
        widths = _column_widths(columns, rows)
        rows = [list(map(_wrap, row, widths)) for row in rows]
    text = tabulate(
        rows,
        headers=[printable(column) for column in columns],
        colalign=[_alignment(records, column) for column in columns],
        tablefmt="html" if as_html else "simple",
        disable_numparse=True,
    )
    if not as_html:
        return str(text)
    # Notebooks align every cell to the right unless told otherwise.
    styled = re.sub("<(t[dh])>", r'<\1 style="text-align: left; white-space: pre-line">', str(text))
    return _without_mathjax(styled)


def _cell_text(value: Any, floats: str) -> str:
    if isinstance(value, float):
        return format(value, floats)
    return "" if value is None else printable(str(value))


def _alignment(records: Records, column: str) -> str:
    has_numbers = any(type(record.get(column)) in (int, float) for record in records)
    return "right" if has_numbers else "left"


def prose(sentences: Iterable[str], *, as_html: bool = False) -> str:
    """Sentences as lines that fit the terminal, or as escaped HTML paragraphs."""
    lines = map(printable, sentences)
    if as_html:
        return _without_mathjax("".join(f"<p>{html.escape(line)}</p>" for line in lines))
    return "\n".join(_wrap(line, _terminal_width()) for line in lines)


def _without_mathjax(markup: str) -> str:
    """Keep a notebook from reading the dollar signs in a name as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'


def _terminal_width() -> int:
    """Text for a pipe or a file is never wrapped, so that it can be searched."""
    if sys.stdout and sys.stdout.isatty():
        return shutil.get_terminal_size().columns
    return sys.maxsize


def _column_widths(columns: list[str], rows: list[list[str]]) -> list[int]:
    """The widest columns are narrowed until all fit the terminal, if there is one."""
    widths = [len(column) + 2 for column in columns]  # tabulate pads a heading
    for row in rows:
        widths = [max(width, len(cell)) for width, cell in zip(widths, row, strict=True)]
    room = _terminal_width() - 2 * len(columns)  # less the gaps between columns
    limit = max(min(max(widths), room), _NARROWEST_WRAP)
    while limit > _NARROWEST_WRAP and sum(min(width, limit) for width in widths) > room:
        limit -= 1
    return [min(width, limit) for width in widths]


def _wrap(text: str, width: int) -> str:
    if len(text) <= width:
        return text
    return "\n".join(
        textwrap.fill(line, width, break_on_hyphens=False) for line in text.split("\n")
    )


def to_json(value: Any) -> str:
    """Strict JSON, which has no infinity or NaN: those become null."""
    return json.dumps(_finite_or_none(value), indent=2)


def _finite_or_none(item: Any) -> Any:
    if isinstance(item, Mapping):
        return {key: _finite_or_none(inner) for key, inner in item.items()}
    if isinstance(item, list | tuple):
        return [_finite_or_none(inner) for inner in item]
    if isinstance(item, float) and not math.isfinite(item):
        return None
    return item


class Tabular(ABC):
    """A result that is a table, perhaps with a few sentences under it."""

    floats = ".4g"  # the format in which they are shown

    @abstractmethod
    def records(self) -> Records:
        """One mapping of plain Python values for each line of the table."""

    def notes(self) -> list[str]:
        return []

    def to_dict(self) -> dict[str, Any]:
        return {"table": list(self.records()), "notes": self.notes()}

    def to_json(self) -> str:
        return to_json(self.to_dict())

    def to_frame(self) -> "polars.DataFrame":
        import polars

        return polars.DataFrame(list(self.records()), infer_schema_length=None)

    def __repr__(self) -> str:
        parts = [table(self.records(), floats=self.floats), prose(self.notes())]
        return "\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        notes = prose(self.notes(), as_html=True)
        return table(self.records(), floats=self.floats, as_html=True) + notes
