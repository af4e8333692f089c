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

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return format(value, floats)
        return "" if value is None else printable(str(value))

    def numeric(column: str) -> bool:
        return any(type(record.get(column)) in (int, float) for record in records)

    if not records:
        return ""
    columns = list(dict.fromkeys(column for record in records for column in record))
    cells = [[cell(record.get(column)) for column in columns] for record in records]
    if not as_html:
        widths = _fitted([[name, *(row[at] for row in cells)] for at, name in enumerate(columns)])
        cells = [list(map(_wrap, row, widths)) for row in cells]
    text = str(
        tabulate(
            cells,
            headers=[printable(column) for column in columns],
            colalign=["right" if numeric(column) else "left" for column in columns],
            tablefmt="html" if as_html else "simple",
            disable_numparse=True,
        )
    )
    if as_html:  # notebooks align every cell to the right unless told otherwise
        text = _inert(
            re.sub("<(t[dh])>", r'<\1 style="text-align: left; white-space: pre-line">', text)
        )
    return text


def prose(sentences: Iterable[str], *, as_html: bool = False) -> str:
    """Sentences as lines that fit the terminal, or as escaped HTML paragraphs."""
    lines = map(printable, sentences)
    if as_html:
        return _inert("".join(f"<p>{html.escape(line)}</p>" for line in lines))
    return "\n".join(_wrap(line, _terminal_width()) for line in lines)


def _inert(markup: str) -> str:
    """Keep a notebook from reading the dollar signs in a name as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'


def _terminal_width() -> int:
    """Text for a pipe or a file is never wrapped, so that it can be searched."""
    return shutil.get_terminal_size().columns if sys.stdout and sys.stdout.isatty() else sys.maxsize


def _fitted(columns: list[list[str]]) -> list[int]:
    """Column widths, the widest narrowed until all fit the terminal, if there is one."""
    widths = [max(len(name) + 2, *map(len, cells)) for name, *cells in columns]
    room = _terminal_width() - 2 * len(columns)
    limit = min(max(widths), room)
    while limit > 24 and sum(min(width, limit) for width in widths) > room:
        limit -= 1
    return [min(width, max(limit, 24)) for width in widths]


def _wrap(text: str, width: int) -> str:
    if len(text) <= width:
        return text
    return "\n".join(
        textwrap.fill(line, width, break_on_hyphens=False) for line in text.split("\n")
    )


def to_json(value: Any) -> str:
    """Strict JSON, which has no infinity or NaN: those become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=2)


class Tabular(ABC):
    """A result that is a table, perhaps with a few sentences under it."""

    floats = ".4g"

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
