"""The syntax tree, and what can be done to it without knowing what its names mean.

Every node keeps `at`, its offset in the source. Operators have one spelling here, the ASCII one.
"""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Literal, NamedTuple

from mlnood.schema import Value

KEYWORDS = {"concept", "domain", "define", "include", "each", "for", "if", "in"}
KEYWORDS |= {"forall", "exists", "not", "and", "xor", "or"}
VARIABLE = re.compile(r"[^\W\d_][0-9]*")  # one letter, with optional digits


class Name(NamedTuple):
    text: str  # case-folded
    at: int
    quoted: bool = False  # then never a variable


class Number(NamedTuple):
    value: int | float
    at: int


class Span(NamedTuple):
    first: Number
    last: Number


class Listing(NamedTuple):
    items: tuple[Name | Number | Span, ...]
    at: int
    open: bool = False  # whether it ends in `...`


class Column(NamedTuple):
    """Names that stand in a file. The reader puts them in its place before anything is declared."""

    heading: Name | None
    path: str
    at: int


Choices = Name | Listing  # a name is a domain, or a concept standing for its values


class Binder(NamedTuple):
    name: Name
    choices: Choices | None


class Call(NamedTuple):
    name: Name
    arguments: tuple["Node", ...]
    at: int


class Unary(NamedTuple):
    operator: str  # "not" or "-"
    operand: "Node"
    at: int


class Chain(NamedTuple):
    """Operands joined by operators of one precedence. Flat, so length costs no recursion."""

    operators: tuple[str, ...]
    operands: tuple["Node", ...]
    at: int


class Member(NamedTuple):
    operand: "Node"
    choices: Choices
    negated: bool
    at: int


class Quantified(NamedTuple):
    kind: str  # "forall", "exists", "count" or "sum"
    binders: tuple[Binder, ...]
    body: "Node"
    condition: "Node | None"  # the `if` of a count or sum
    at: int


Node = Name | Number | Call | Unary | Chain | Member | Quantified


class Prior(NamedTuple):
    kind: Literal["normal", "laplace"]
    loc: float
    scale: float

    def __str__(self) -> str:
        return f"{self.kind}({_real(self.loc)}, {_real(self.scale)})"


class DomainLine(NamedTuple):
    name: Name
    objects: Choices


class ConceptLine(NamedTuple):
    name: Name
    domains: tuple[Name, ...]
    values: Choices | None
    given: bool = False


class NumberLine(NamedTuple):
    name: Name
    domains: tuple[Name, ...]
    given: bool = False


class FlagsLine(NamedTuple):
    name: Name
    concepts: Choices


class LookupLine(NamedTuple):
    """A definition by a table, which gives a result for each value of its one parameter."""

    name: Name
    parameter: Name
    pairs: tuple[tuple[Name | Number, Name | Number], ...]


class DefineLine(NamedTuple):
    name: Name
    parameters: tuple[Name, ...]
    body: Node


class IncludeLine(NamedTuple):
    path: str
    at: int


class RuleLine(NamedTuple):
    name: Name | None
    each: tuple[Binder, ...]
    formula: Node
    weight: float | None
    prior: Prior | None
    at: int


class Fact(NamedTuple):
    """`color = red`, `smokes(anna)` or `not young`."""

    name: Name
    objects: tuple[Name | Number, ...]
    value: Name | Number | None
    negated: bool


class ExampleLine(NamedTuple):
    keeps: bool  # or else it breaks the rule
    rule: Name
    instance: tuple[Name | Number, ...]  # the values that pick one rule of a template
    facts: tuple[Fact, ...]
    at: int

    @property
    def label(self) -> str:
        return instance_name(self.rule, self.instance)


class BrokenLine(NamedTuple):
    """A declaration that could not be read. Uses of its name are not further mistakes."""

    name: Name


Declaration = DomainLine | ConceptLine | NumberLine | FlagsLine | DefineLine | LookupLine
Statement = Declaration | IncludeLine | RuleLine | ExampleLine | BrokenLine

_LEVELS = ["<->", "->", "or", "xor", "and", "not", "= != < <= > >=", "+ -", "* / %"]
PRECEDENCE = {op: level for level, ops in enumerate(_LEVELS, 1) for op in ops.split()}
_TIGHTEST = len(_LEVELS) + 1


def unary(operator: str, operand: Node, at: int) -> Node:
    """A minus sign before a number becomes part of it."""
    if operator == "-" and isinstance(operand, Number):
        return Number(-operand.value, at)
    return Unary(operator, operand, at)


def fold(word: str) -> str:
    """An unquoted name without its case, or the ligatures and italics of a typeset page."""
    return unicodedata.normalize("NFKC", word).casefold()


def instance_name(template: Name, values: tuple[Name | Number, ...]) -> str:
    """Such as `by_person[anna, 1]`; without values, the name itself."""
    suffix = ", ".join(each.text if isinstance(each, Name) else show(each) for each in values)
    return f"{template.text}[{suffix}]" if values else template.text


def quote(name: Value) -> str:
    """A name or value as it must be written in a rule."""
    if not isinstance(name, str):
        return str(name).lower()
    bare = re.fullmatch(r"(?![0-9]+([eE][0-9]*)?$)\w+", name) and fold(name) == name.casefold()
    # Keywords are matched without regard to case, which makes a dotless i an i.
    return name if bare and name.upper().lower() not in KEYWORDS else _quoted(name)


def _quoted(name: str) -> str:
    def escape(char: str) -> str:
        if char in '"\\':
            return "\\" + char
        return char if char.isprintable() or ord(char) > 0xFFFF else f"\\u{ord(char):04x}"

    return '"' + "".join(map(escape, name)) + '"'


def _real(number: float) -> str:
    return repr(number + 0.0).removesuffix(".0")  # adding 0.0 turns -0.0 into 0.0


def show_weight(weight: float | None, prior: Prior | None) -> str:
    """What follows the `@`, or nothing."""
    if weight is None:
        return str(prior or "")
    return "hard" if weight == math.inf else _real(weight)


def show(node: Node | Listing | Span, tightness: int = 0) -> str:
    """Tidy text that parses to the same tree; in brackets if it binds less than `tightness`."""
    level = _TIGHTEST
    match node:
        case Name(name, _, quoted):
            return _quoted(name) if quoted else quote(name)
        case Number(value):
            return str(value)
        case Chain(operators, operands):
            level = PRECEDENCE[operators[0]]
            first, *rest = (show(operand, level + 1) for operand in operands)
            text = first + "".join(f" {op} {x}" for op, x in zip(operators, rest, strict=True))
        case Unary("not", operand):
            level = PRECEDENCE["not"]
            text = f"not {show(operand, level)}"
        case Unary(_, operand):
            text = f"-{show(operand, level)}"
        case Call(name, arguments):
            text = f"{show(name)}({', '.join(map(show, arguments))})"
        case Member(operand, choices, negated):
            level = PRECEDENCE["="]
            text = f"{show(operand, level + 1)} {'not in' if negated else 'in'} {show(choices)}"
        case Quantified(kind, binders, body, condition):
            bound = show_binders(binders)
            if kind in ("forall", "exists"):
                level, text = 0, f"{kind} {bound}: {show(body)}"
            else:
                only = f" if {show(condition)}" if condition else ""
                text = f"{kind}({show(body)} for {bound}{only})"
        case Span(low, high):
            text = f"{low.value}..{high.value}"
        case Listing(items):
            text = ", ".join(map(show, items))
            text = text if len(items) == 1 and isinstance(items[0], Span) else f"{{{text}}}"
    return f"({text})" if level < tightness else text


def show_binders(binders: tuple[Binder, ...]) -> str:
    return ", ".join(show(name) + (f" in {show(c)}" if c else "") for name, c in binders)


def children(node: Node) -> tuple[Node, ...]:
    match node:
        case Chain(_, operands) | Call(_, operands):
            return operands
        case Unary(_, operand) | Member(operand):
            return (operand,)
        case Quantified(_, _, body, condition):
            return (body, condition) if condition else (body,)
    return ()


def levels(node: Node) -> Iterator[list[Node]]:
    """The nodes at each depth, without recursion."""
    level = [node]
    while level:
        yield level
        level = [child for parent in level for child in children(parent)]


def names_in(node: Node) -> Iterator[str]:
    """Every name that a formula may read, also as the list after `in`."""
    for part in chain.from_iterable(levels(node)):
        match part:
            case Name(text) | Call(Name(text)) | Member(choices=Name(text)):
                yield text
            case Quantified(binders=binders):
                yield from (choices.text for _, choices in binders if isinstance(choices, Name))


def substitute(node: Node, values: Mapping[str, Name | Number]) -> Node:
    """`node` with values in place of a template's variables."""

    def leaf(name: Name) -> Name | Number:
        if name.quoted or name.text not in values:
            return name
        return values[name.text]._replace(at=name.at)

    def choose(choices: Choices) -> Choices:
        if isinstance(choices, Name):
            found = leaf(choices)
            return Name(show(found), found.at) if isinstance(found, Number) else found
        items = tuple(leaf(item) if isinstance(item, Name) else item for item in choices.items)
        return Listing(items, choices.at)

    match node:
        case Name():
            return leaf(node)
        case Call(name, arguments, at):
            concept = leaf(name)
            inner = tuple(substitute(argument, values) for argument in arguments)
            return Call(concept if isinstance(concept, Name) else name, inner, at)
        case Unary(operator, operand, at):
            return unary(operator, substitute(operand, values), at)
        case Chain(operators, operands, at):
            return Chain(operators, tuple(substitute(operand, values) for operand in operands), at)
        case Member(operand, choices, negated, at):
            return Member(substitute(operand, values), choose(choices), negated, at)
        case Quantified(kind, binders, body, condition, at):
            bound = {binder.name.text for binder in binders}
            # A value spelt like a variable bound here is quoted, so that it is not captured.
            visible = {
                name: Name(v.text, v.at, True) if isinstance(v, Name) and v.text in bound else v
                for name, v in values.items()
                if name not in bound
            }
            binders = tuple(Binder(name, c and choose(c)) for name, c in binders)
            condition = condition and substitute(condition, visible)
            return Quantified(kind, binders, substitute(body, visible), condition, at)
    return node
