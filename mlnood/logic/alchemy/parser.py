"""Alchemy's statements as syntax trees, by grammars/alchemy.lark. Names keep their case here."""

import math
from collections.abc import Collection
from typing import Any

from lark import Token

from mlnood.logic import syntax as s
from mlnood.logic.hints import bracket
from mlnood.logic.parser import Builder, Grammar, Invalid, split
from mlnood.logic.source import Mistake, Mistakes, Source

UNKNOWN = -math.inf  # the weight given to evidence such as ?Smokes(Anna)

_UNSUPPORTED = {
    "#": "directives such as #include",
    "*": "the * operator and multiplication",
    "@": "real-valued terms",
    "|": "count constraints",
} | dict.fromkeys("+-/%", "arithmetic")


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

    def binder(self, children: list[Any]) -> s.Binder:
        return s.Binder(self.name(children), None)

    def unary(self, children: list[Any]) -> s.Node:
        token, operand = children
        return s.Unary("not" if token.type == "NOT" else "+", operand, token.start_pos)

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
        weight = math.inf if stop else float(number.value) if number else None
        return s.RuleLine(None, (), formula, weight, None, (number or formula).at)

    def unknown(self, children: list[Any]) -> s.RuleLine:
        return s.RuleLine(None, (), children[1], UNKNOWN, None, children[0].start_pos)


def _diagnose(words: list[Token], culprit: Token, expected: Collection[str]) -> tuple[int, str]:
    before = words if culprit.type == "$END" else words[: [*map(id, words)].index(id(culprit))]
    kinds = [word.type for word in (*before, culprit)]
    if found := bracket(before, culprit):
        return found[0].start_pos or 0, found[1]
    if kinds[-1] == "$END":
        return words[-1].end_pos or 0, f"something must follow '{words[-1]}'"
    what = _UNSUPPORTED.get(culprit[0]) if before or kinds[-1] == "STRAY" else None
    is_function = kinds == ["NAME", "NAME"] and [word.type for word in words[2:3]] == ["LPAR"]
    if is_function or kinds[-2:] in (["NAME", "LPAR"], ["RPAR", "EQ"], ["RPAR", "NE"]):
        what = "functions"
    message = f"the importer does not support {what}" if what else f"unexpected '{culprit}'"
    return culprit.start_pos or 0, message


_ALCHEMY = Grammar("alchemy", _Builder(), _diagnose)


def parse(source: Source, mistakes: Mistakes) -> list[s.DomainLine | s.RuleLine]:
    """The statements that can be read. The others go to `mistakes`."""
    statements = []
    stream = _ALCHEMY.tokens(source)
    for last in stream[-1:]:
        if last.startswith("/*") and not last[2:].endswith("*/"):
            raise Mistake(source, last.start_pos or 0, "this comment is never closed")
    for words in split(source, stream):
        with mistakes:
            statements.append(_ALCHEMY.statement(source, words))
    return statements
