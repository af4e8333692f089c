"""Parse a long text in blocks of lines, so that after an edit only one block is parsed again.

No statement spans two blocks that are each free of mistakes, since half a statement is a mistake.
The one exception, a line that starts with a minus sign, never starts a block. A mistake may only
come from a cut, so the blocks that have one are parsed again in one piece with their neighbours.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple
from zlib import crc32

from mlnood.errors import RuleError
from mlnood.logic import syntax as s
from mlnood.logic.parser import parse
from mlnood.logic.source import Mistake, Mistakes, Source

_LINES = 32  # in a block, on average
_KEPT = 2048  # blocks
_LONGEST_KEPT = 50_000  # characters; or else each edit of one huge block would stay in memory


class _Parsed(NamedTuple):
    """Its places count from the start of the block."""

    statements: tuple[s.Statement, ...]
    mistakes: tuple[Mistake, ...]


def parse_in_blocks(source: Source, mistakes: Mistakes) -> list[s.Statement]:
    """The same as `parse`."""
    text = source.text
    blocks = [(start, end, _parsed(text[start:end])) for start, end in _cuts(text)]
    faulty = [index for index, (_, _, parsed) in enumerate(blocks) if parsed.mistakes]
    if faulty:
        near = slice(max(faulty[0] - 1, 0), faulty[-1] + 2)
        (start, _, _), (_, end, _) = blocks[near][0], blocks[near][-1]
        blocks[near] = [(start, end, _parsed(text[start:end]))]
    statements: list[s.Statement] = []
    for start, _, parsed in blocks:
        statements += _moved(parsed.statements, start)
        for mistake in parsed.mistakes:
            with mistakes:
                raise Mistake(source, start + mistake.at, mistake.message)
    return statements


def _cuts(text: str) -> Iterator[tuple[int, int]]:
    """A line's own text says whether it starts a block, so an edit moves no distant cut."""
    start = at = 0
    for line in text.split("\n"):
        may_start = line[:1].isalpha() or line.startswith('"')
        if may_start and crc32(line.encode(errors="replace")) % _LINES == 0:
            yield start, at
            start = at
        at += len(line) + 1
    yield start, len(text)


def _parsed(block: str) -> _Parsed:
    return _parse_and_keep(block) if len(block) <= _LONGEST_KEPT else _parse(block)


def _parse(block: str) -> _Parsed:
    mistakes, statements = Mistakes(), []
    with suppress(RuleError):  # too many mistakes to go on; the caller's count will say so too
        statements = parse(Source(block), mistakes)
    return _Parsed(tuple(statements), tuple(mistakes.found.values()))


_parse_and_keep = lru_cache(maxsize=_KEPT)(_parse)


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
