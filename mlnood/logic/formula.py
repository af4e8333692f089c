"""A rule's formula: a sympy expression over the declared concepts and numbers.

    rain                 Symbol("rain")
    friends(p, anna)     Call(Symbol("friends"), p, Constant("anna")), where p is a Variable
    color = red          Eq(Symbol("color"), Constant("red"))
    digit(0) in {1, 3}   In(Call(Symbol("digit"), 0), 1, 3)
    speed / 3.6 > 20     Gt(Mul(Symbol("speed"), Pow(Rational(18, 5), -1)), 20)
    count(s(p) for p)    Total(Indicator(Call(Symbol("s"), p)), p)

The connectives, comparisons and arithmetic are sympy's own, so `subs`, `satisfiable` and the rest
of sympy work on a formula. They only differ in being built as they were written; `doit` gives
sympy's own normal form, in which `true` and `false` are folded away.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from sympy import Basic, Expr, Integer, Symbol
from sympy.logic.boolalg import Boolean

from mlnood.logic import syntax as s
from mlnood.schema import Concept, Domain, Number, Value

Formula = Any  # a sympy expression that is true or false
Term = Any  # any sympy expression: a formula, a number, a concept's value or an object


class AsWritten:
    """Makes a sympy operator keep its operands as they are given.

    Left to itself, sympy sorts and merges them. But their order is the order in which a decision
    diagram reads its atoms, which decides its size, and sorting takes longer than all the parsing.
    """

    args = Basic.args
    is_commutative = True

    def __new__(cls, *operands: Term) -> Any:
        return Basic.__new__(cls, *operands)

    @property
    def func(self) -> Any:
        """What sympy rebuilds this with, as in `subs`: its ordinary operator, which simplifies."""
        return next(kind for kind in type(self).__mro__ if kind.__module__.startswith("sympy."))

    @property
    def _argset(self) -> frozenset[Term]:
        return frozenset(self.args)  # which sympy's connectives expect to have


class Not(AsWritten, sympy.Not): ...


class And(AsWritten, sympy.And): ...


class Or(AsWritten, sympy.Or): ...


class Xor(AsWritten, sympy.Xor): ...


class Implies(AsWritten, sympy.Implies): ...


class Equivalent(AsWritten, sympy.Equivalent): ...


class Eq(AsWritten, sympy.Eq): ...


class Ne(AsWritten, sympy.Ne): ...


class Lt(AsWritten, sympy.Lt): ...


class Le(AsWritten, sympy.Le): ...


class Gt(AsWritten, sympy.Gt): ...


class Ge(AsWritten, sympy.Ge): ...


class Add(AsWritten, sympy.Add): ...


class Mul(AsWritten, sympy.Mul): ...


class Mod(AsWritten, sympy.Mod): ...


class Pow(AsWritten, sympy.Pow):
    """Only ever to the power -1: a divisor among the factors of a product."""


class Abs(AsWritten, sympy.Abs): ...


class Min(AsWritten, sympy.Min): ...


class Max(AsWritten, sympy.Max): ...


COMPARISONS = {"=": Eq, "!=": Ne, "<": Lt, "<=": Le, ">": Gt, ">=": Ge}
FUNCTIONS = {"abs": Abs, "min": Min, "max": Max}
_OPPOSITES = {Eq: Ne, Ne: Eq, Lt: Ge, Ge: Lt, Gt: Le, Le: Gt}


class Constant(Symbol):
    """A concept's value or a domain's object, other than a whole number."""

    is_number = False

    @property
    def free_symbols(self) -> set[Symbol]:
        return set()

    def _eval_Eq(self, other: Term) -> bool | None:
        return self == other if isinstance(other, Constant | Integer) else None


class Annotated:
    """Lets a node keep its attributes when it is pickled or copied, which sympy's do not."""

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))


class Variable(Annotated, sympy.Dummy):
    """Its range is filled in as its uses are met. One that has none stands for the input."""

    values: tuple[Value, ...] = ()
    domain: Domain | None = None
    free = False  # if so, no quantifier was written for it
    choices: s.Choices | None = None  # what was written after `in`


class Call(Expr, Boolean):
    """A concept's or a number's symbol, followed by objects or variables."""

    is_commutative = True

    def _sympystr(self, printer: Any) -> str:
        name, *arguments = map(printer.doprint, self.args)
        return f"{name}({', '.join(arguments)})"


class In(Annotated, Boolean):
    """Whether the first operand equals one of the constants that follow it."""

    choices: s.Choices  # how those were written, perhaps as a range or a name


class Lookup(Annotated, Expr):
    """What a table gives for the first operand. The second is the table's name."""

    is_commutative = True
    table: dict[Value, Value]


class Indicator(Expr):
    """A truth value as a number: 1 or 0."""

    is_commutative = True


class Measure(Expr):
    """The name of a built-in number, such as `iou`, followed by its boxes."""

    is_commutative = True


class Relation(Boolean):
    """The name of a built-in relation, such as `inside`, followed by its boxes."""


class ForAll(Boolean):
    """A body, followed by the variables that it binds."""


class Exists(Boolean):
    """A body, followed by the variables that it binds."""


class Total(Expr):
    """The sum of a body over the variables that follow it."""

    is_commutative = True


class Groundings(ForAll):
    """The head of a first-order rule: the rule counts once for each binding of these variables."""


class Definition(Annotated):
    """Marks the one operand as what a `define` stands for, so that it prints under that name."""

    args: tuple[Term]
    written: s.Node


class DefinedTruth(Definition, And): ...


class DefinedTerm(Definition, Add): ...


_symbol = lru_cache(maxsize=4096)(Symbol)  # quicker than sympy's own cache


@lru_cache(maxsize=4096, typed=True)
def constant(value: Value) -> Term:
    if isinstance(value, bool):
        return sympy.true if value else sympy.false
    return Constant(value) if isinstance(value, str) else Integer(value)


def value_in(term: Term) -> Value | None:
    """The inverse of `constant`; None for any other term."""
    if isinstance(term, Constant):
        return term.name
    if isinstance(term, Integer):
        return int(term)
    return bool(term) if term is sympy.true or term is sympy.false else None


def decimal(number: float) -> Term:
    """A real constant, exactly as its shortest decimal says: 0.1 is one tenth."""
    return sympy.Rational(*Fraction(repr(float(number))).as_integer_ratio())


def fraction_in(term: Term) -> Fraction:
    """The value of a sympy number. A `Float` counts as its shortest decimal."""
    exact = term if term.is_Rational else decimal(float(term))
    return Fraction(exact.p, exact.q)


def reciprocal(term: Term) -> Term:
    return Pow(term, constant(-1))


def atom(concept: Concept | Number, *arguments: Term) -> Term:
    """A concept or a number, applied to its objects or variables if it takes any."""
    return Call(_symbol(concept.name), *arguments) if arguments else _symbol(concept.name)


def literal(concept: Concept, index: int, *objects: Value) -> Formula:
    """That a concept has the value at `index`."""
    subject = atom(concept, *map(constant, objects))
    if concept.boolean:
        return subject if index else Not(subject)
    return Eq(subject, constant(concept.values[index]))


def joined(connective: Any, operands: list[Formula]) -> Formula:
    """One flat `And` or `Or` of the operands; a single operand stands alone."""
    flat: list[Formula] = []
    for operand in operands:
        flat += operand.args if type(operand) is connective else [operand]
    return connective(*flat) if len(flat) > 1 else flat[0]


def parity(operands: list[Formula]) -> Formula:
    """`Xor` of the operands. sympy expects those to differ, so equal pairs become false."""
    times = Counter(operands)
    # A pair's own words stay in, so that the objects which they name still have to be present.
    distinct = [each if times[each] % 2 else And(each, Not(each)) for each in times]
    return Xor(*distinct) if len(distinct) > 1 else distinct[0]


def written_out(term: Term) -> Term:
    """What a definition stands for, and any other term as it is."""
    while isinstance(term, Definition):
        term = term.args[0]
    return term


def walk(term: Term) -> Iterator[Term]:
    """A term and all that it contains, in the order in which they were written."""
    waiting = [term]
    while waiting:
        yield (term := waiting.pop())
        waiting += reversed(term.args)


def concepts_read(formula: Formula) -> set[str]:
    """The names of the concepts and numbers that it reads."""
    return {term.name for term in walk(formula) if type(term) is Symbol}


def head_and_body(formula: Formula) -> tuple[tuple[Variable, ...], Formula]:
    """The variables whose bindings are a rule's groundings, and what each grounding says."""
    if type(formula) is Groundings:
        return formula.args[1:], formula.args[0]
    return (), formula


def count_bindings(variables: Iterable[Variable]) -> int:
    return math.prod(len(variable.values) or 1 for variable in variables)


def with_body(formula: Formula, body: Formula) -> Formula:
    """A formula with the same groundings, each of which says `body`."""
    variables, _ = head_and_body(formula)
    return Groundings(body, *variables) if variables else body


def negated(formula: Formula) -> Formula:
    """The formula with the same groundings and the opposite truth value in each."""
    return with_body(formula, opposite(head_and_body(formula)[1]))


def opposite(formula: Formula) -> Formula:
    """`not formula`, in the form that people read most easily."""
    kind, operands = type(formula), formula.args
    if kind is Not:
        return operands[0]
    if kind in _OPPOSITES:
        return _OPPOSITES[kind](*operands)
    if kind is Equivalent:
        return parity(list(operands))
    if kind is Xor and len(operands) == 2:
        return Equivalent(*operands)
    if kind is ForAll:
        return Exists(opposite(operands[0]), *operands[1:])
    if kind is Or:
        return joined(And, [opposite(operand) for operand in operands])
    if kind is Implies:
        return joined(And, [operands[0], opposite(operands[1])])
    if kind is And:
        return _not_all(list(operands))
    return Not(formula)


def _not_all(operands: list[Formula]) -> Formula:
    """As an implication where possible: "a -> b" reads better than "not a or b"."""
    premises = [operand for operand in operands if type(operand) is not Not]
    conclusions = [operand.args[0] for operand in operands if type(operand) is Not]
    if not conclusions:
        conclusions = [opposite(premises.pop())]
    conclusion = joined(Or, conclusions)
    return Implies(joined(And, premises), conclusion) if premises else conclusion


def does_not_apply(formula: Formula) -> Formula:
    """A formula with the same groundings, which is false in those where the rule applies.

    An implication applies where its premise holds, and any other rule wherever it has a grounding.
    """
    _, body = head_and_body(formula)
    # The rule's own words stay in, so that the objects which they name still have to be present.
    if type(body) is Implies:
        premise, conclusion = body.args
        return with_body(formula, Implies(premise, And(sympy.false, conclusion)))
    return with_body(formula, And(sympy.false, body))
