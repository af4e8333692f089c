"""Running a function over a table's chunks, in order."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from tqdm import tqdm

from mlnood.data.table import Table

T = TypeVar("T")


def mapped(table: Table, fn: Callable[[Table], T], rows: int, label: str) -> Iterator[T]:
    with tqdm(
        total=table.rows, desc=label, unit=" rows", disable=None, delay=1, leave=False
    ) as bar:
        for chunk in table.chunks(rows):
            yield fn(chunk)
            bar.update(chunk.rows)
