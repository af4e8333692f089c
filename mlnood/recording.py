"""While a scorer is recorded as a graph, its tensors have shapes but no values.

The same code runs as always, so there is no second path for export. It only has to take the general
branch wherever it would look at the data, and to note the cells that it would have refused.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

_REFUSED: ContextVar[list[Tensor] | None] = ContextVar("refused", default=None)


@contextmanager
def recording() -> Iterator[list[Tensor]]:
    """Yields a list, which collects a mask of bad cells, rows first, from each check."""
    refused: list[Tensor] = []
    token = _REFUSED.set(refused)
    try:
        yield refused
    finally:
        _REFUSED.reset(token)


def is_recording() -> bool:
    return _REFUSED.get() is not None


def note_refused(bad: Tensor) -> None:
    refused = _REFUSED.get()
    assert refused is not None
    refused.append(bad)


def any_true(mask: Tensor) -> bool:
    """For skipping work that no cell needs. A graph must do the work."""
    return is_recording() or bool(mask.any())
