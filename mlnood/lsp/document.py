"""A text as an editor sees it: editors count columns in code units, the parser in characters."""

import re
from bisect import bisect_right
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from lark import Token
from lsprotocol.types import Position, Range
from pygls.workspace import PositionCodec

from mlnood.logic.parser import RULES, Builder, Invalid, split
from mlnood.logic.source import Source

NAMES = ("NAME", "STRING")


class Word:
    """A token and its place in the whole text."""

    def __init__(self, token: Token, offset: int) -> None:
        self.kind, self.text = token.type, str(token)
        self.start = offset + (token.start_pos or 0)
        self.end = self.start + len(token)

    @cached_property
    def name(self) -> str | None:
        """The name that it spells, without case or quotes."""
        if self.kind not in NAMES:
            return None
        try:
            return Builder().name([Token(self.kind, self.text, 0)]).text
        except Invalid:  # nothing but spaces
            return None


class Document:
    """Its offsets are those of its `source`, since both have one character for each line end."""

    def __init__(self, uri: str, path: Path, text: str, codec: PositionCodec) -> None:
        self.uri, self.folder, self.path = uri, path.parent, path.resolve()
        self.text = re.sub(r"\r\n?", "\n", text)
        self._units = codec.client_num_units
        self._lines = self.text.split("\n")
        self._starts = [0, *accumulate(len(line) + 1 for line in self._lines[:-1])]
        self._words: dict[int, list[Word]] = {}

    @cached_property
    def source(self) -> Source:
        return Source(self.text, str(self.path))

    def line(self, at: int) -> int:
        return bisect_right(self._starts, at) - 1

    def line_start(self, at: int, lines_above: int = 0) -> int:
        return self._starts[max(0, self.line(at) - lines_above)]

    def position(self, at: int) -> Position:
        return Position(self.line(at), self._units(self.text[self.line_start(at) : at]))

    def range(self, start: int, end: int) -> Range:
        return Range(self.position(start), self.position(end))

    def offset(self, position: Position) -> int:
        """A position past the end of its line, or of the text, is taken to be at that end."""
        if position.line >= len(self._lines):
            return len(self.text)
        ends = list(accumulate(map(self._units, self._lines[position.line])))
        return self._starts[position.line] + bisect_right(ends, position.character)

    def words_on_line(self, at: int) -> list[Word]:
        """No token spans lines, so a line can be cut into words without reading the others."""
        line = self.line(at)
        if line not in self._words:
            tokens = RULES.tokens(Source(self._lines[line]))
            self._words[line] = [Word(token, self._starts[line]) for token in tokens]
        return self._words[line]

    def word_at(self, at: int) -> Word | None:
        """The word that holds the character at `at`."""
        return next((word for word in self.words_on_line(at) if word.start <= at < word.end), None)

    def word_span(self, at: int) -> tuple[int, int]:
        """Of the word at `at`, or else of the one that ends there."""
        word = self.word_at(at)
        if at and (word is None or word.kind == "COMMENT"):
            word = self.word_at(at - 1)
        return (word.start, word.end) if word else (at, at)

    def name_at(self, cursor: int) -> Word | None:
        """The name that a cursor is in, or at the end of."""
        touched = (word for word in self.words_on_line(cursor) if word.start <= cursor <= word.end)
        return next((word for word in touched if word.kind in NAMES), None)


def statements(text: str, offset: int = 0) -> list[list[Word]]:
    """The words of each statement in a stretch of text that starts at `offset`."""
    source = Source(text)
    cut = split(source, RULES.tokens(source))
    return [[Word(token, offset) for token in tokens] for tokens in cut]
