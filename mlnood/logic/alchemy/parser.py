"""Alchemy's statements as syntax trees, by grammars/alchemy.lark. Names keep their case here."""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from lark import Token

from mlnood.logic import syntax as s
from mlnood.logic.hints import bracket, words_before
from mlnood.logic.parser import Builder, Grammar, Invalid, split
from mlnood.logic.source import Mistake, Mistakes, Source

UNKNOWN = -math.inf  # the weight given to evidence such as ?Smokes(Anna)
_LOG_OF_ZERO = -100.0  # as pracmln's logx has it

_UNSUPPORTED = {
    "*": "the * operator and multiplication",
    "?": "arguments with at most one value, which '?' marks",
    "|": "count constraints",
    ":": "weights that come from a variable",
} | dict.fromkeys("+-/%", "arithmetic")
_COMPARISONS = {"EQ", "NE", "LT", "LE", "GT", "GE"}


class Statement(NamedTuple):
    line: s.DomainLine | s.RuleLine
    closed: bool  # Tuffy's `*`: all that the evidence does not list is false
    fixed: bool  # Tuffy's `@` or pracmln's `#fixweight`: the weight is never learned


class _Builder(Builder):
    def name(self, children: list[Any]) -> s.Name:
        (token,) = children
        if not token.strip('" '):
            raise Invalid(token.start_pos, "a name cannot be empty")
        return s.Name(token.strip('"'), token.start_pos, token.type == "STRING")

    def number(self, children: list[Any]) -> s.Number:
        (token,) = children
        size = super().number([token.update(value=token.lstrip("+-−"))])
        return s.Number(-size.value if token[0] in "-−" else size.value, size.at)

    def logarithm(self, children: list[Any]) -> s.Number:
        (token,) = children
        function, _, argument = token.removesuffix(")").partition("(")
        ratio = argument if "/" in argument else f"{argument}/1"
        try:
            numerator, denominator = map(float, ratio.split("/"))
        except ValueError:
            message = "the importer does not support arithmetic in a weight, beyond log(a/b)"
            raise Invalid(token.start_pos, message) from None
        if numerator == 0 and function.endswith("logx"):
            weight = _LOG_OF_ZERO
        elif 0 < numerator < math.inf and 0 < denominator < math.inf:
            weight = math.log(numerator) - math.log(denominator)
        else:
            raise Invalid(token.start_pos, "this logarithm is not a finite number")
        return s.Number(-weight if function.startswith("-") else weight, token.start_pos)

    def binder(self, children: list[Any]) -> s.Binder:
        return s.Binder(self.name(children), None)

    def unary(self, children: list[Any]) -> s.Node:
        token, operand = children
        return s.Unary("not" if token.type == "NOT" else "+", operand, token.start_pos)

    def premises(self, children: list[Any]) -> s.Node:
        return s.Chain(("and",) * (len(children) - 1), tuple(children), children[0].at)

    def exactly_one(self, children: list[Any]) -> s.Node:
        return s.Unary("!", children[0], children[0].at)

    def type(self, children: list[Any]) -> s.DomainLine:
        name, _, *written = children
        items: list[Any] = []
        for item in written:
            if items and isinstance(items[-1], Token):
                dots = items.pop()
                if not items or not isinstance(item, s.Number) or type(items[-1]) is not s.Number:
                    raise Invalid(dots.start_pos, "a range reads {1, ..., 9}")
                item = s.Span(items.pop(), item)
            items.append(item)
        if isinstance(items[-1], Token):
            raise Invalid(items[-1].start_pos, "a range reads {1, ..., 9}")
        return s.DomainLine(name, s.Listing(tuple(items), name.at))

    def rule(self, children: list[Any]) -> s.RuleLine:
        number, formula, stop = children
        if number and stop:
            raise Invalid(stop.start_pos, "a formula has a weight or a full stop, not both")
        weight = float(number.value) if number else None
        if stop:
            weight = math.inf
        return s.RuleLine(None, (), formula, weight, None, (number or formula).at)

    def unknown(self, children: list[Any]) -> s.RuleLine:
        return s.RuleLine(None, (), children[1], UNKNOWN, None, children[0].start_pos)


def _diagnose(words: list[Token], culprit: Token, expected: Collection[str]) -> tuple[int, str]:
    before = words_before(words, culprit)
    if found := bracket(before, culprit):
        return found[0].start_pos or 0, found[1]
    if culprit.type == "$END":
        return words[-1].end_pos or 0, f"something must follow '{words[-1]}'"
    what = _unsupported(words, before, culprit)
    message = f"the importer does not support {what}" if what else f"unexpected '{culprit}'"
    return culprit.start_pos or 0, message


def _unsupported(words: list[Token], before: list[Token], culprit: Token) -> str | None:
    """The feature of another tool's language that the parser seems to have stopped at."""
    kinds = [word.type for word in words]
    read = kinds[: len(before) + 1]
    if culprit.type == "COMMA" and "IMPLIES" in kinds:
        return "commas after '=>', or mixed with other operators; write ^"
    if words[:2] == ["P", "("] and kinds[-2:] == ["EQ", "NUMBER"]:
        return "probability constraints"
    declares_function = len(before) == 1 and kinds[:3] == ["NAME", "NAME", "LPAR"]
    calls_function = read[-2:] in (["NAME", "LPAR"], ["RPAR", "EQ"], ["RPAR", "NE"])
    if declares_function or calls_function:
        return "functions"
    return _UNSUPPORTED.get(culprit[0]) if before or culprit.type == "STRAY" else None


_ALCHEMY = Grammar("alchemy", _Builder(), _diagnose)


def parse(source: Source, mistakes: Mistakes) -> list[Statement]:
    """The statements that can be read. The others go to `mistakes`."""
    statements = []
    stream = _ALCHEMY.tokens(source)
    for last in stream[-1:]:
        if last.startswith("/*") and not last[2:].endswith("*/"):
            raise Mistake(source, last.start_pos or 0, "this comment is never closed")
    follows_directive = False
    for words in _with_marked_variables(list(split(source, stream))):
        mark = words[0] if words[1:] else ""
        if words == ["#", "fixweight"]:
            follows_directive = True
            continue
        fixed, follows_directive = follows_directive or mark == "@", False
        with mistakes:
            if mark == "#":
                message = f"the importer does not support directives such as #{words[1]}"
                raise Mistake(source, words[0].start_pos or 0, message)
            line = _ALCHEMY.statement(source, words[1:] if mark in ("*", "@") else words)
            statements.append(Statement(line, mark == "*", fixed))
    return statements


def _with_marked_variables(statements: list[list[Token]]) -> list[list[Token]]:
    """If a file writes its variables as `?x`, as pracmln may, no other name in it is a variable."""
    joined = [list(_join_marks(words)) for words in statements]
    if joined == statements:
        return statements

    def as_constant(word: Token) -> Token:
        is_plain = word.type == "NAME" and not word.startswith("?")
        return word.update("STRING") if is_plain else word

    return [list(map(as_constant, words)) for words in joined]


def _join_marks(words: list[Token]) -> Iterator[Token]:
    """Make one name of `?` and `x`. Before an atom of evidence, the mark means "unknown"."""
    index = 0
    while index < len(words):
        word, *following = words[index : index + 3]
        kinds = [each.type for each in following]
        is_inside = index > 0 or not _COMPARISONS.isdisjoint(kinds)
        if word.type == "UNKNOWN" and is_inside and kinds[:1] in (["NAME"], ["OR"]):
            word = word.update("NAME", f"?{following[0]}")
            index += 1
        yield word
        index += 1
