"""How many rows some named arrays have.

Arrays may have company, such as a list of class names. An entry of another length than the rest
is *uneven*: it is no column of the table, and it is an error only if it is asked for.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mlnood.data.layout import is_layout_name
from mlnood.errors import DataError

Lengths = Mapping[str, int | None]  # by column name; None for an entry that is no array

NO_ROWS = "the data has no rows"


def length(entry: Any) -> int | None:
    if isinstance(entry, Tensor):  # several times faster than its `len`
        return entry.shape[0] if entry.ndim else None
    if isinstance(entry, (str, bytes, dict)):
        return None
    try:
        return len(entry)
    except TypeError:
        return None


def settle_rows(lengths: Lengths) -> tuple[int, Lengths]:
    """The number of rows, and the uneven entries. The entries that the layout names decide."""
    distinct = set(lengths.values())
    if len(distinct) == 1 and (rows := distinct.pop()):
        return rows, {}
    if not lengths:
        raise DataError(NO_ROWS)

    in_layout = [name for name in lengths if is_layout_name(name)]
    deciding = in_layout or list(lengths)
    votes = Counter(size for name in deciding if (size := lengths[name]) is not None)
    if not votes:
        raise DataError(f"column '{deciding[0]}' needs one entry for each row")
    [(rows, _)] = votes.most_common(1)

    uneven = {name: size for name, size in lengths.items() if size != rows}
    even_column = next(name for name in lengths if name not in uneven)
    for name in in_layout:
        if name in uneven:
            raise DataError(uneven_message(name, uneven[name], even_column, rows))
    if rows == 0:
        raise DataError(NO_ROWS)
    return rows, uneven


def uneven_message(name: str, size: int | None, even_column: str, rows: int) -> str:
    found = "is no array" if size is None else f"has {size} rows"
    return f"column '{name}' {found}, but '{even_column}' has {rows} rows"
