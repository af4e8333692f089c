"""What the shape of a formula tells before any scene is seen."""

import math
from functools import lru_cache
from typing import NamedTuple

from sympy import Symbol

from mlnood.logic import formula as f
from mlnood.logic.formula import Term, Variable
from mlnood.logic.geometry import is_box
from mlnood.mln.scenes.geometry import ZERO_IF_APART

QUANTIFIERS = (f.ForAll, f.Exists, f.Total)


class Condition(NamedTuple):
    """That a formula has a truth value. It depends on no box's being real."""

    formula: Term
    truth: bool


@lru_cache(maxsize=4096)
def free_variables(term: Term) -> frozenset[Variable]:
    if type(term) is Variable:
        return frozenset([term])
    inside = frozenset().union(*map(free_variables, term.args))
    return inside - set(term.args[1:]) if isinstance(term, QUANTIFIERS) else inside


def box_quantifiers(term: Term) -> list[Term]:
    """The outermost quantifiers that range over boxes, themselves or further in."""
    inner = [found for operand in term.args for found in box_quantifiers(operand)]
    if isinstance(term, QUANTIFIERS) and (inner or any(map(is_box, term.args[1:]))):
        return [term]
    return inner


def conditions(formula: Term, truth: bool) -> list[Condition]:
    """Some that must all be met for the formula to have this truth value, in the written order."""
    formula = f.written_out(formula)
    kind, operands = type(formula), formula.args
    if kind is f.Not:
        return conditions(operands[0], not truth)
    if kind is (f.And if truth else f.Or):
        return [each for operand in operands for each in conditions(operand, truth)]
    if kind is f.Implies and not truth:
        return conditions(operands[0], True) + conditions(operands[1], False)
    return [] if box_quantifiers(formula) else [Condition(formula, truth)]


@lru_cache(maxsize=4096)
def in_stages(conditions: tuple[Condition, ...]) -> list[list[Condition]]:
    """The cheap ones together, and then each costly one, which tests only what is left by then."""
    costly = [each for each in conditions if _is_costly(each.formula)]
    cheap = [each for each in conditions if each not in costly]
    return [stage for stage in (cheap, *([each] for each in costly)) if stage]


def _is_costly(term: Term) -> bool:
    """Whether it holds a quantifier, or the geometry of two boxes."""
    term = f.written_out(term)
    is_of_pair = type(term) in (f.Measure, f.Relation) and len(term.args) > 2
    return is_of_pair or isinstance(term, QUANTIFIERS) or any(map(_is_costly, term.args))


def compared_concept(condition: Condition) -> str | None:
    """The concept, if it says that two boxes agree in one, as kind(a) = kind(b) does."""
    formula, truth = condition
    if type(formula) is not (f.Eq if truth else f.Ne):
        return None
    left, right = formula.args
    if type(left) is f.Call and type(right) is f.Call and left.args[0] == right.args[0]:
        return left.args[0].name
    return None


@lru_cache(maxsize=4096)
def overlap_terms(term: Term) -> frozenset[Term] | None:
    """Its terms that are settled for two boxes that lie apart. None if it reads any others."""
    term = f.written_out(term)
    kind, operands = type(term), term.args
    if kind in (f.Measure, f.Relation):
        is_of_two = operands[0].name in ZERO_IF_APART and operands[1] != operands[2]
        return frozenset([term]) if is_of_two else None
    if kind in (f.Eq, f.Ne) and all(map(is_box, operands)) and operands[0] != operands[1]:
        return frozenset([term])
    if kind in (Variable, Symbol, f.Call, *QUANTIFIERS):
        return None
    found: frozenset[Term] = frozenset()
    for inner in map(overlap_terms, operands):
        if inner is None:
            return None
        found |= inner
    return found


def conditions_to_count(quantifier: Term) -> list[Condition]:
    """What a binding must meet to be a witness, a counterexample, or a term of the sum."""
    body = quantifier.args[0]
    if type(quantifier) is not f.Total:
        return conditions(body, type(quantifier) is f.Exists)
    tests = [each.args[0] for each in _factors(body) if type(each) is f.Indicator]
    return [each for test in tests for each in conditions(test, True)]


def _factors(term: Term) -> tuple[Term, ...]:
    return term.args if type(term) is f.Mul else (term,)


def is_plain_count(quantifier: Term) -> bool:
    """Whether all that matters is how many of some boxes, known in advance, are real."""
    body, *variables = quantifier.args
    if len(variables) > 1 or box_quantifiers(body):
        return False
    is_sum = type(quantifier) is f.Total
    return not is_sum or all(type(each) is f.Indicator for each in _factors(body))


def asks_for_any(quantifiers: list[Term]) -> bool:
    """Whether they are just one `exists` or `forall`, over boxes that are known in advance."""
    first, *others = quantifiers
    return not others and type(first) is not f.Total and is_plain_count(first)


def highest_count(quantifier: Term, formula: Term) -> float:
    """The count from which on `formula` cannot tell one from another."""
    if type(quantifier) is not f.Total:
        return 1
    for term in f.walk(formula):
        if type(term) in f.COMPARISONS.values():
            left, right = map(f.written_out, term.args)
            for count, bound in (left, right), (right, left):
                if count is quantifier and bound.is_Number:
                    return max(math.floor(bound) + 1, 0)
    return math.inf
