"""Parse a long text in blocks of lines, so that after an edit only one block is parsed again.

If every block is free of mistakes on its own, no statement spans two of them: half a statement is
a mistake. The one exception, a line that starts with a minus sign, never starts a block.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from zlib import crc32

from mlnood.errors import RuleError
from mlnood.logic import syntax as s
from mlnood.logic.parser import parse
from mlnood.logic.source import Mistakes, Source

_LINES = 32  # in a block, on average
_KEPT = 2048  # blocks


def parse_in_blocks(source: Source, mistakes: Mistakes) -> list[s.Statement]:
    """The same as `parse`."""
    statements: list[s.Statement] = []
    for start, end in _blocks(source.text):
        found = _parsed(source.text[start:end])
        if found is None:  # the mistake may only come from the cut, so the whole text decides
            return parse(source, mistakes)
        statements += _moved(found, start)
    return statements


def _blocks(text: str) -> Iterator[tuple[int, int]]:
    """A line's own text says whether it starts a block, so an edit moves no distant cut."""
    start = at = 0
    for line in text.split("\n"):
        if line[:1].isalpha() and crc32(line.encode(errors="replace")) % _LINES == 0:
            yield start, at
            start = at
        at += len(line) + 1
    yield start, len(text)


@lru_cache(maxsize=_KEPT)
def _parsed(block: str) -> tuple[s.Statement, ...] | None:
    mistakes = Mistakes()
    try:
        statements = parse(Source(block), mistakes)
    except RuleError:  # too many mistakes to go on
        return None
    return None if mistakes.found else tuple(statements)


def _moved(part: Any, distance: int) -> Any:
    """A part of a syntax tree, with every place in it further on by `distance`."""
    kind: Any = type(part)
    # Names and chains are nearly all nodes, and naming their fields is several times as fast.
    if kind is s.Name:
        return s.Name(part.text, part.at + distance, part.quoted)
    if kind is s.Chain:
        operands = tuple([_moved(operand, distance) for operand in part.operands])
        return s.Chain(part.operators, operands, part.at + distance)
    if not isinstance(part, tuple):
        return part
    items = [_moved(item, distance) for item in part]
    if kind is tuple:
        return tuple(items)
    if "at" in kind._fields:
        items[kind._fields.index("at")] += distance
    return kind(*items)
