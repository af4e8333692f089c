"""Formulas whose names are resolved, in the few operators that the rest reduce to."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlnood.schema import Concept, Domain, Value

LOGICAL = {"and", "or", "xor", "not", "in", "<=0", "=", "forall", "exists"}


@dataclass(eq=False)
class Variable:
    """What it ranges over is filled in as its uses are met. With no range, it is the input."""

    name: str
    values: tuple[Value, ...] = ()
    domain: Domain | None = None


class Read(NamedTuple):
    """`table[i]`, where i is the index of an atom's value."""

    concept: Concept
    arguments: tuple[Variable | Value, ...]
    table: tuple[Value, ...]


class Op(NamedTuple):
    """One of `LOGICAL`, or "+", "*", "%" or "sum". A truth value counts as 0 or 1."""

    kind: str
    operands: tuple["Term", ...]
    detail: Any  # the set of "in", the modulus of "%", the variables of a quantifier or sum
    static: bool  # reads no atom, so grounding alone decides it


Term = Value | Variable | Read | Op


class Formula(NamedTuple):
    variables: tuple[Variable, ...]  # one grounding for each way to bind these
    body: Term
    named: tuple[tuple[Domain, Value], ...]  # objects written as arguments


def is_static(term: Term) -> bool:
    return term.static if isinstance(term, Op) else not isinstance(term, Read)


def is_truth(term: Term) -> bool:
    if isinstance(term, Op):
        return term.kind in LOGICAL
    return isinstance(term.table[0] if isinstance(term, Read) else term, bool)


def values_of(term: Term) -> tuple[Value, ...]:
    """What an atom or a variable can be; nothing for any other term."""
    if isinstance(term, Read):
        return term.table
    return term.values if isinstance(term, Variable) else ()


def reads(term: Term) -> Iterator[str]:
    """The names of the concepts in `term`."""
    if isinstance(term, Read):
        yield term.concept.name
    for operand in term.operands if isinstance(term, Op) else ():
        yield from reads(operand)


def op(kind: str, *operands: Term, detail: object = None) -> Op:
    """Static operands go first: they may settle the result before any atom is read."""
    static = [operand for operand in operands if is_static(operand)]
    if static:
        operands = (*static, *(operand for operand in operands if not is_static(operand)))
    return Op(kind, operands, detail, len(static) == len(operands))


def bindings(variables: tuple[Variable, ...]) -> int:
    return math.prod(len(variable.values) or 1 for variable in variables)


def size(term: Term) -> int:
    """The terms of one grounding with its quantifiers written out. Two values make a term."""
    if not isinstance(term, Op):
        return (len(term.table) + 1) // 2 if isinstance(term, Read) else 1
    inside = sum(map(size, term.operands))
    if isinstance(term.detail, frozenset):
        return 1 + inside + len(term.detail) // 2
    return 1 + inside * (bindings(term.detail) if isinstance(term.detail, tuple) else 1)
