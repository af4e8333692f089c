"""Arithmetic on real numbers, in a normal form: a comparison is a *quantity* against a threshold.

`2 * speed > 10`, `5 < speed` and `speed - 5 > 0` all cut the one quantity `speed` at 5, and
`start <= end` cuts `end - start` at 0. Constants are exact fractions until they become thresholds.

A `Sum` adds multiples of *factors*. A factor is a `Leaf`, or an `Operation` on further sums.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from mlnood.logic import limits, shapes
from mlnood.logic.shapes import Shape

Constant = Any  # a Fraction or an int; after a division by zero, an infinite float

_LARGEST = 2**1000  # of a constant's numerator or denominator, so that it fits a float


class Leaf(NamedTuple):
    """One cell of the data."""

    kind: str  # "number"; or, inside a total, a "given" concept or a domain's "mask"
    name: str
    cell: int  # among its tuples of objects
    table: tuple[int, ...] = ()  # what each value of a given concept counts as


class Operation(NamedTuple):
    kind: str  # "abs", "min", "max", "*", or "/", which divides the first operand by the others
    operands: tuple["Sum", ...]


class Sum(NamedTuple):
    terms: tuple[tuple[Leaf | Operation, Constant], ...]  # sorted, and with no coefficient of zero
    offset: Constant = 0


class Cut(NamedTuple):
    """A value lies above a cut if it is at least the threshold or, for a strict one, greater."""

    threshold: float
    strict: bool

    def __str__(self) -> str:
        return show_constant(self.threshold)


class Scale(NamedTuple):
    quantity: Sum
    cuts: tuple[Cut, ...]


def constant(value: Constant) -> Sum:
    return Sum((), value)


def single(factor: Leaf | Operation) -> Sum:
    return Sum(((factor, 1),))


def add(*sums: Sum) -> Sum:
    coefficients: dict[Leaf | Operation, Constant] = {}
    for each in sums:
        for factor, coefficient in each.terms:
            coefficients[factor] = coefficients.get(factor, 0) + coefficient
    terms = sorted(term for term in coefficients.items() if term[1])
    return Sum(tuple(terms), _checked(sum(each.offset for each in sums)))


def scaled(total: Sum, by: Constant) -> Sum:
    """`by` is finite."""
    if not by:
        return constant(0)
    terms = tuple([(factor, _checked(coefficient * by)) for factor, coefficient in total.terms])
    return Sum(terms, _checked(total.offset * by))


def absolute(total: Sum) -> Sum:
    if not total.terms:
        return constant(abs(total.offset))
    size, unit = _as_multiple(total)
    return scaled(single(Operation("abs", (unit,))), abs(size))


def least(*sums: Sum) -> Sum:
    return _extreme("min", min, sums)


def greatest(*sums: Sum) -> Sum:
    return _extreme("max", max, sums)


def _extreme(kind: str, pick: Callable[..., Constant], sums: Iterable[Sum]) -> Sum:
    distinct = sorted(set(sums))
    if not any(each.terms for each in distinct):
        return constant(pick(each.offset for each in distinct))
    return single(Operation(kind, tuple(distinct))) if len(distinct) > 1 else distinct[0]


def quotient(factors: list[Sum], divisors: list[Sum]) -> Sum:
    """The product of the factors, divided by each divisor. Nothing is cancelled."""
    result = _product(factors)
    kept = []
    for divisor in divisors:
        if divisor.terms or divisor.offset == 0:
            kept.append(divisor)
        elif math.isinf(divisor.offset):
            return constant(0)
        else:
            result = scaled(result, 1 / Fraction(divisor.offset))
    if not kept or result == constant(0):
        return result
    if not result.terms and not any(divisor.terms for divisor in kept):
        return constant(math.copysign(math.inf, result.offset))
    size, unit = _as_multiple(result) if result.terms else (1, result)
    return scaled(single(Operation("/", (unit, *kept))), size)


def _product(factors: list[Sum]) -> Sum:
    coefficient: Constant = 1
    kept = []
    for factor in factors:
        if factor.terms:
            size, unit = _as_multiple(factor)
            kept.append(unit)
        else:
            size = factor.offset
        coefficient = _checked(coefficient * size)
    if not kept:
        return constant(coefficient)
    if math.isinf(coefficient):
        return single(Operation("*", (constant(coefficient), *sorted(kept))))
    whole = single(Operation("*", tuple(sorted(kept)))) if len(kept) > 1 else kept[0]
    return scaled(whole, coefficient)


def _as_multiple(total: Sum) -> tuple[Constant, Sum]:
    """A size, and the same `unit` for all multiples of a sum: its largest coefficient is 1."""
    size = max((coefficient for _, coefficient in total.terms), key=abs)
    return size, total if size == 1 else scaled(total, 1 / Fraction(size))


def _checked(value: Constant) -> Constant:
    if isinstance(value, float):
        return value if math.isinf(value) else 0  # what has no answer, as ∞ − ∞, gives 0
    if abs(value.numerator) > _LARGEST or value.denominator > _LARGEST:
        raise limits.TooLarge("computes a constant of more than 300 digits")
    return value


# For each comparison: whether it holds below its threshold, on it, and above it.
_HOLDS = {
    "<": (True, False, False),
    "<=": (True, True, False),
    "=": (False, True, False),
    "!=": (True, False, True),
    ">=": (False, True, True),
    ">": (False, False, True),
}


def compared(difference: Sum, sign: str, place_of: Callable[[Sum], int]) -> Shape:
    """The shape of `difference sign 0`. `place_of` numbers the quantity that it reads."""
    below, on, above = _HOLDS[sign]
    if not difference.terms or math.isinf(difference.offset):
        if difference.offset == 0:
            return on
        return above if difference.offset > 0 else below
    size, unit = _as_multiple(difference)
    if size < 0:
        below, above = above, below
    place, threshold = place_of(Sum(unit.terms)), float(-unit.offset)
    reaches, passes = (("above", place, Cut(threshold, strict)) for strict in (False, True))
    if below == above:
        equal = shapes.all_of([reaches, shapes.negation(passes)])
        return equal if on else shapes.negation(equal)
    beyond = reaches if on == above else passes
    return beyond if above else shapes.negation(beyond)


def check_cuts(count: int) -> None:
    if count > limits.THRESHOLDS:
        raise limits.TooLarge(
            f"takes the thresholds on one quantity past the limit of {limits.THRESHOLDS:,}"
        )


def leaves(total: Sum) -> Iterator[Leaf]:
    for factor, _ in total.terms:
        if isinstance(factor, Leaf):
            yield factor
        else:
            for operand in factor.operands:
                yield from leaves(operand)


def computed(total: Sum, value_of: Callable[[Leaf], Constant]) -> Constant:
    """Its exact value, given that of each leaf."""

    def factor_value(factor: Leaf | Operation) -> Sum:
        if isinstance(factor, Leaf):
            return constant(value_of(factor))
        operands = [constant(computed(operand, value_of)) for operand in factor.operands]
        if factor.kind == "*":
            return _product(operands)
        if factor.kind == "/":
            return quotient(operands[:1], operands[1:])
        if factor.kind == "abs":
            return absolute(operands[0])
        return least(*operands) if factor.kind == "min" else greatest(*operands)

    terms = [scaled(factor_value(factor), coefficient) for factor, coefficient in total.terms]
    return add(*terms, constant(total.offset)).offset


def template(total: Sum) -> tuple[Sum, list[Leaf]]:
    """A form that is equal for the same arithmetic on other objects, and the distinct leaves.

    In the form, each leaf's `cell` is its index among those.
    """
    slots = {leaf: slot for slot, leaf in enumerate(dict.fromkeys(leaves(total)))}

    def form_of(part: Sum) -> Sum:
        terms = [(factor_form(factor), coefficient) for factor, coefficient in part.terms]
        return Sum(tuple(terms), part.offset)

    def factor_form(factor: Leaf | Operation) -> Leaf | Operation:
        if isinstance(factor, Leaf):
            return factor._replace(cell=slots[factor])
        return Operation(factor.kind, tuple(map(form_of, factor.operands)))

    return form_of(total), list(slots)


def show_constant(value: Constant) -> str:
    return f"{float(value) + 0.0:.15g}"  # adding 0.0 turns -0.0 into 0.0


def show(total: Sum, name_of: Callable[[Leaf], str]) -> str:
    """As it would be written in a rule, with what is added before what is subtracted."""
    added: list[str] = []
    subtracted: list[str] = []
    for factor, coefficient in total.terms:
        text = name_of(factor) if isinstance(factor, Leaf) else _show_operation(factor, name_of)
        if abs(coefficient) != 1:
            text = f"{show_constant(abs(coefficient))} * {text}"
        (added if coefficient > 0 else subtracted).append(text)
    if total.offset or not total.terms:
        (added if total.offset >= 0 else subtracted).append(show_constant(abs(total.offset)))
    first = " + ".join(added) or f"-{subtracted.pop(0)}"
    return " - ".join([first, *subtracted])


def _show_operation(operation: Operation, name_of: Callable[[Leaf], str]) -> str:
    texts = [show(operand, name_of) for operand in operation.operands]
    if operation.kind not in ("*", "/"):
        return f"{operation.kind}({', '.join(texts)})"
    return f" {operation.kind} ".join(f"({text})" if " " in text else text for text in texts)
