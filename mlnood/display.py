"""One way for results to appear in a terminal, a notebook, a data frame and JSON."""

import html
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import polars

Records = Sequence[Mapping[str, Any]]

# Control and direction characters, with which a name could redraw or reorder a terminal.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with its control characters spelt out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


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
    return str(
        tabulate(
            [[cell(record.get(column)) for column in columns] for record in records],
            headers=[printable(column) for column in columns],
            colalign=["right" if numeric(column) else "left" for column in columns],
            tablefmt="html" if as_html else "simple",
            disable_numparse=True,
        )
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
        parts = [table(self.records(), floats=self.floats), *map(printable, self.notes())]
        return "\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{html.escape(printable(note))}</p>" for note in self.notes())
        return table(self.records(), floats=self.floats, as_html=True) + notes
