"""Text to syntax trees: cut the tokens into statements, and run each through the grammar."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from lark import Lark, Token, Transformer
from lark.exceptions import UnexpectedToken
from lark.lark import PostLex

from mlnood.errors import did_you_mean
from mlnood.files import shipped
from mlnood.logic import limits
from mlnood.logic import syntax as s
from mlnood.logic.hints import AFTER_AT, CLOSERS, OPENERS, diagnose
from mlnood.logic.source import Mistake, Mistakes, Source

Diagnose = Callable[[list[Token], Token, Collection[str]], tuple[int, str]]

BINARY = {"IFF": "<->", "IMPLIES": "->", "OR": "or", "XOR": "xor", "AND": "and", "IN": "in"}
BINARY |= {"EQ": "=", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "NOT_IN": "not in"}
BINARY |= {"PLUS": "+", "MINUS": "-", "TIMES": "*", "DIVIDE": "/", "MODULO": "%"}
SPELLING = BINARY | {"NOT": "not", "FORALL": "forall", "EXISTS": "exists"}
_DECLARATIONS = {"_CONCEPT", "_DOMAIN", "_DEFINE"}
_OPENING_WORDS = {"given": "_GIVEN", "number": "_REAL", "flags": "_FLAGS"}
_ALL_DECLARATIONS = {*_DECLARATIONS, *_OPENING_WORDS.values()}
_CLAIMS = {"keeps": "_KEEPS", "breaks": "_BREAKS"}
_NAMES = {"NAME", "STRING"}
_SPACE = re.compile(r"\s")
_CONTINUES = {*BINARY, "AT", "COLON", "COMMA"}


class Invalid(Exception):
    """A place and a message, from the tree builder, which does not know its source."""


class _Weight(NamedTuple):
    weight: float | None
    prior: s.Prior | None
    at: int


class Builder(Transformer):
    """Makes each node as the parser reduces it. Methods are named after the grammar's rules."""

    def name(self, children: list[Any]) -> s.Name:
        (token,) = children
        if token.type == "NAME":
            return s.Name(s.fold(token.value), token.start_pos)
        typed = token[1:-1].replace("\u00a0", " ")  # a no-break space, from a word processor
        text = re.sub(r'\\(["\\])|\\u(?!d[89a-f])([0-9a-f]{4})', _unescape, typed)
        if not text.strip():
            raise Invalid(token.start_pos, "a name cannot be empty")
        return s.Name(text.casefold(), token.start_pos, True)

    def number(self, children: list[Any]) -> s.Number:
        digits, at = children[-1].replace("−", "-"), children[0].start_pos
        sign = -1 if children[0].type == "MINUS" else 1
        if digits.isdigit() and len(digits) <= limits.DIGITS:
            return s.Number(sign * int(digits), at)
        if math.isinf(float(digits)):
            raise Invalid(at, "this number is too large")
        return s.Number(sign * float(digits), at)

    def chain(self, children: list[Any]) -> s.Node:
        if len(children) == 1:
            return children[0]
        operators = tuple([BINARY[token.type] for token in children[1::2]])
        return s.Chain(operators, tuple(children[::2]), children[0].at)

    formula = implication = disjunction = parity = conjunction = condition = sum = product = chain

    def unary(self, children: list[Any]) -> s.Node:
        token, operand = children
        return s.unary(SPELLING[token.type], operand, token.start_pos)

    def member(self, children: list[Any]) -> s.Member:
        return s.Member(children[0], children[-1], children[1].type != "IN", children[0].at)

    def call(self, children: list[Any]) -> s.Call:
        return s.Call(children[0], tuple(children[1:]), children[0].at)

    def quantified(self, children: list[Any]) -> s.Quantified:
        token, binders, body = children
        return s.Quantified(SPELLING[token.type], binders, body, None, token.start_pos)

    def aggregate(self, children: list[Any]) -> s.Quantified:
        name, body, *groups, condition = children
        if name.text not in ("count", "sum"):
            hint = did_you_mean(name.text, ["count", "sum"])
            if name.text in ("min", "max"):
                hint = "; for the least or greatest of many, compare each under forall or exists"
            raise Invalid(name.at, f"'for' belongs in count(...) or sum(...){hint}")
        binders = tuple(binder for group in groups for binder in group)
        return s.Quantified(name.text, binders, body, condition, name.at)

    def binder(self, children: list[Any]) -> s.Binder:
        return s.Binder(self.name(children[:1]), children[-1])

    def span(self, children: list[Any]) -> s.Span:
        return s.Span(*children)

    def listing(self, children: list[Any]) -> s.Listing:
        is_open = isinstance(children[-1], Token)
        items = children[:-1] if is_open else children
        for dots in items or children:  # the latter, if there is nothing but dots
            if isinstance(dots, Token):
                message = "'...' comes last, after at least one value; a range is written 1..7"
                raise Invalid(dots.start_pos, message)
        first = items[0].first if isinstance(items[0], s.Span) else items[0]
        return s.Listing(tuple(items), first.at, is_open)

    def column(self, children: list[Any]) -> s.Column:
        heading, path = children
        return s.Column(heading, _path(path), path.start_pos)

    def names(self, children: list[Any]) -> tuple[Any, ...]:
        return tuple(children)

    binders = pairs = pair = instance = names

    def title(self, children: list[Any]) -> Any:
        return children[0]

    each = title

    def weight(self, children: list[Any]) -> _Weight:
        first, *numbers = children
        if isinstance(first, s.Number):
            return _Weight(float(first.value), None, first.at)
        if first.text == "hard" and not numbers[0]:
            return _Weight(math.inf, None, first.at)
        if first.text in ("normal", "laplace") and numbers[0]:
            loc, scale = numbers
            if scale.value <= 0:
                raise Invalid(scale.at, "the scale of a prior must be above 0")
            prior = s.Prior(first.text, float(loc.value), float(scale.value))
            return _Weight(None, prior, first.at)
        others = {"hard", "normal", "laplace"} - {first.text}
        raise Invalid(first.at, AFTER_AT + did_you_mean(first.text, others))

    def rule(self, children: list[Any]) -> s.RuleLine:
        weights = [child for child in children if isinstance(child, _Weight)]
        *prefixes, formula = children[: len(children) - len(weights)]
        names = [prefix for prefix in prefixes if isinstance(prefix, s.Name)]
        each = tuple(b for prefix in prefixes if not isinstance(prefix, s.Name) for b in prefix)
        if names[1:]:
            raise Invalid(names[1].at, "a rule has one name")
        if weights[1:]:
            raise Invalid(weights[1].at, "a rule takes one of a weight, hard or a prior, not two")
        weight, prior = (weights[0].weight, weights[0].prior) if weights else (None, None)
        return s.RuleLine(names[0] if names else None, each, formula, weight, prior, formula.at)

    def facts(self, children: list[Any]) -> tuple[s.Fact, ...]:
        return tuple(map(_fact, children))

    def keeping(self, children: list[Any]) -> s.ExampleLine:
        rule, instance, facts = children
        return s.ExampleLine(True, rule, instance or (), facts, rule.at)

    def breaking(self, children: list[Any]) -> s.ExampleLine:
        return self.keeping(children)._replace(keeps=False)

    def concept(self, children: list[Any]) -> s.ConceptLine:
        return s.ConceptLine(children[0], children[1] or (), children[2])

    def given(self, children: list[Any]) -> s.ConceptLine:
        return self.concept(children)._replace(given=True)

    def real(self, children: list[Any]) -> s.NumberLine:
        return s.NumberLine(children[0], children[1] or ())

    def given_real(self, children: list[Any]) -> s.NumberLine:
        return self.real(children)._replace(given=True)

    def flags(self, children: list[Any]) -> s.FlagsLine:
        return s.FlagsLine(*children)

    def lookup(self, children: list[Any]) -> s.LookupLine:
        name, parameters, _, pairs = children
        if len(parameters or ()) != 1:
            example = "define group_of(class) = {tabby: cat, beagle: dog}"
            raise Invalid(name.at, f"a definition by a table has one parameter, as in '{example}'")
        return s.LookupLine(name, parameters[0], pairs)

    def domain(self, children: list[Any]) -> s.DomainLine:
        return s.DomainLine(children[0], children[-1])

    def define(self, children: list[Any]) -> s.DefineLine:
        return s.DefineLine(children[0], children[1] or (), children[-1])

    def include(self, children: list[Any]) -> s.IncludeLine:
        return s.IncludeLine(_path(children[0]), children[0].start_pos)


def _fact(node: s.Node) -> s.Fact:
    """The grammar reads any formula, so that one which is no fact gets this message."""
    subject, value, negated = node, None, False
    if isinstance(node, s.Unary) and node.operator == "not":
        subject, negated = node.operand, True
    elif isinstance(node, s.Chain) and node.operators == ("=",):
        left, right = node.operands
        if isinstance(right, s.Name | s.Number):
            subject, value = left, right
    if isinstance(subject, s.Name):
        return s.Fact(subject, (), value, negated)
    if isinstance(subject, s.Call):
        objects = tuple(each for each in subject.arguments if isinstance(each, s.Name | s.Number))
        if len(objects) == len(subject.arguments):
            return s.Fact(subject.name, objects, value, negated)
    facts = "'color = red, speed = 1.5, smokes(anna), not young'"
    raise Invalid(node.at, f"an example lists plain facts with commas between them, as in {facts}")


def _path(token: Token) -> str:
    return token[1:-1].replace("\\", "/")


def _unescape(match: re.Match[str]) -> str:
    return match[1] or chr(int(match[2], 16))


class _KeepLayout(PostLex):
    """Keeps the terminals that no rule of the grammar mentions, which Lark would drop."""

    always_accept = ("COMMENT", "NEWLINE", "STRAY")

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        return stream


class Grammar:
    """One of the shipped grammars, each of which reads a single statement."""

    def __init__(self, name: str, builder: Transformer, diagnose: Diagnose) -> None:
        self.name, self.builder, self.diagnose = name, builder, diagnose

    @cached_property
    def lark(self) -> Lark:
        text = (shipped("grammars") / f"{self.name}.lark").read_text(encoding="utf-8")
        options = {"transformer": self.builder, "postlex": _KeepLayout()}
        return Lark(text, parser="lalr", lexer="basic", **options)

    def tokens(self, source: Source) -> list[Token]:
        """Everything but spaces: comments, line ends and stray characters too."""
        return list(self.lark.parse_interactive(source.text).lexer_thread.lex(None))

    def statement(self, source: Source, words: list[Token]) -> Any:
        parser = self.lark.parse_interactive("")
        feed = parser.parser_state.feed_token
        try:
            for word in words:
                feed(word)
            statement = parser.feed_eof(words[-1])
        except UnexpectedToken as error:
            raise Mistake(source, *self.diagnose(words, error.token, error.expected)) from None
        except Invalid as error:
            raise Mistake(source, *error.args) from None
        if len(words) > limits.NESTING and isinstance(statement, s.RuleLine | s.DefineLine):
            formula = statement.body if isinstance(statement, s.DefineLine) else statement.formula
            for deep in islice(s.levels(formula), limits.NESTING + 1, None):
                message = f"this formula nests deeper than the limit of {limits.NESTING} levels"
                raise Mistake(source, deep[0].at, message)
        return statement


RULES = Grammar("rules", Builder(), diagnose)


def split(source: Source, stream: list[Token]) -> Iterator[list[Token]]:
    """The tokens of each statement, without comments and line ends."""
    unclosed = _unclosed(stream)
    statement: list[Token] = []
    depth, new_line = 0, False
    for token in stream:
        kind = token.type
        if kind in ("NEWLINE", "COMMENT"):
            new_line = new_line or kind == "NEWLINE"
            continue
        if new_line and statement and not depth and not _joins(source, statement[-1], token):
            yield with_keywords(statement)
            statement = []
        new_line = False
        statement.append(token)
        if kind in OPENERS and token.start_pos not in unclosed:
            depth += 1
        elif kind in CLOSERS and depth:
            depth -= 1
    if statement:
        yield with_keywords(statement)


def with_keywords(words: list[Token]) -> list[Token]:
    """Mark the words that are keywords only in their place, where a name would be a mistake."""

    def mark(index: int, kind: str) -> None:
        words[index] = words[index].update(kind)

    def opens(index: int) -> str | None:
        has_name = len(words) > index + 1 and words[index + 1].type in _NAMES
        return _OPENING_WORDS.get(words[index].lower()) if has_name else None

    if opener := opens(0):
        mark(0, opener)
        if opener == "_GIVEN" and opens(1) == "_REAL":
            mark(1, "_REAL")
    if words[0].lower() == "example" and words[1:] and words[1].type in _NAMES:
        mark(0, "_EXAMPLE")
        if claim := _CLAIMS.get(words[1].lower()):
            mark(1, claim)
    names_a_file = len(words) > 4 and words[-1].type == "STRING" and words[-2].lower() == "from"
    if names_a_file and words[0].type in _ALL_DECLARATIONS:
        before = words[-4] if words[-3].type in _NAMES else words[-3]
        if before.type in ("COLON", "EQ"):
            mark(-2, "_FROM")
    return words


def _joins(source: Source, last: Token, first: Token) -> bool:
    """Whether a line that starts with `first` goes on from one that ends with `last`."""
    if first.type in _DECLARATIONS:
        return False
    is_sign = first.type == "MINUS" and not _SPACE.match(source.text, first.end_pos or 0)
    return last.type in _CONTINUES or (first.type in _CONTINUES and not is_sign)


def _unclosed(stream: list[Token]) -> set[int | None]:
    """Where brackets open and never close. They must not swallow the rest of the file."""
    opened = []
    for token in stream:
        if token.type in OPENERS:
            opened.append(token.start_pos)
        elif token.type in CLOSERS and opened:
            opened.pop()
    return set(opened)


def parse(source: Source, mistakes: Mistakes) -> list[s.Statement]:
    """The statements that can be read. The others go to `mistakes`."""
    statements: list[s.Statement] = []
    for words in split(source, RULES.tokens(source)):
        with mistakes:
            try:
                statements.append(RULES.statement(source, words))
            except Mistake:
                # A misspelt keyword leaves a name undeclared too.
                if words[0].type in {*_ALL_DECLARATIONS, "NAME"} and words[1:]:
                    name = words[2] if words[1].type == "_REAL" else words[1]
                    folded = s.fold(name.strip('"'))
                    statements.append(s.BrokenLine(s.Name(folded, name.start_pos or 0)))
                raise
    return statements
