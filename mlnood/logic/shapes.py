"""The shape of a grounding: its formula once the variables are bound and constants are folded.

Atoms are numbered in the order in which they are read, so groundings that differ only in their
objects have equal shapes. A shape is a constant, or one of these tuples, which are quick to hash:

    ("atom", number, table)        table[index of the atom's value]
    ("and" | "or" | "xor" | "+" | "*", *shapes), ("not", shape)
    ("<=0", shape), ("in", shape, values), ("%", shape, modulus)
    ("above", number, cut)         whether a quantity lies above a cut; see `with_intervals`

A truth value counts as 0 or 1. A join stops asking for operands once its result is settled.
"""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from mlnood.schema import Value

Shape = Any

_ZERO = frozenset([0])


def all_of(shapes: Iterable[Shape]) -> Shape:
    open_shapes = []
    for shape in shapes:
        if type(shape) is tuple:
            open_shapes.append(shape)
        elif not shape:
            return False
    return _node("and", open_shapes, True)


def any_of(shapes: Iterable[Shape]) -> Shape:
    open_shapes = []
    for shape in shapes:
        if type(shape) is tuple:
            open_shapes.append(shape)
        elif shape:
            return True
    return _node("or", open_shapes, False)


def negation(shape: Shape) -> Shape:
    return ("not", shape) if type(shape) is tuple else not shape


def implication(shapes: Iterable[Shape]) -> Shape:
    sides = iter(shapes)
    premise = next(sides)
    if not premise:
        return True
    return any_of([negation(premise), next(sides)])


def parity(shapes: Iterable[Shape]) -> Shape:
    constants, open_shapes = _apart(shapes)
    shape = _node("xor", open_shapes, False)
    return negation(shape) if sum(constants) % 2 else shape


def equivalence(shapes: Iterable[Shape]) -> Shape:
    return negation(parity(shapes))


def sum_of(shapes: Iterable[Shape]) -> Shape:
    constants, open_shapes = _apart(shapes)
    if offset := sum(constants):
        open_shapes.insert(0, offset)
    return _node("+", open_shapes, 0)


def product_of(shapes: Iterable[Shape]) -> Shape:
    constants: list[int] = []
    open_shapes: list[Shape] = []
    for shape in shapes:
        if type(shape) is tuple:
            open_shapes.append(shape)
        elif not shape:
            return 0
        else:
            constants.append(shape)
    if (factor := math.prod(constants)) != 1:
        open_shapes.insert(0, factor)
    return _node("*", open_shapes, 1)


def remainder(shape: Shape, modulus: int) -> Shape:
    return ("%", shape, modulus) if type(shape) is tuple else shape % modulus


def membership(shape: Shape, members: frozenset[Any]) -> Shape:
    if type(shape) is not tuple:
        return shape in members
    if shape[0] == "atom":
        return "atom", shape[1], members_among(shape[2], members)
    return "in", shape, members


def looked_up(shape: Shape, table: Mapping[Value, Value]) -> Shape:
    """`shape` is a constant or an atom."""
    if type(shape) is not tuple:
        return table[shape]
    return "atom", shape[1], tuple([table[value] for value in shape[2]])


def equal(left: Shape, right: Shape) -> Shape:
    if type(right) is not tuple:
        return membership(left, frozenset([right]))
    if type(left) is not tuple:
        return membership(right, frozenset([left]))
    if left[0] == right[0] == "atom":  # their values may be names, so number them alike
        left_codes, right_codes = _shared_codes(left[2], right[2])
        left, right = ("atom", left[1], left_codes), ("atom", right[1], right_codes)
    return membership(_difference(left, right), _ZERO)


def at_most(left: Shape, right: Shape) -> Shape:
    difference = _difference(left, right)
    return ("<=0", difference) if type(difference) is tuple else difference <= 0


def less(left: Shape, right: Shape) -> Shape:
    return at_most(sum_of([left, 1]), right)  # both are whole numbers


def cuts_in(shape: Shape) -> dict[int, tuple[Any, ...]]:
    """For the number of each quantity that a shape reads, its cuts in rising order."""
    found: dict[int, set[Any]] = {}
    waiting = [shape]
    while waiting:
        part = waiting.pop()
        if type(part) is not tuple or part[0] == "atom":
            continue
        if part[0] == "above":
            found.setdefault(part[1], set()).add(part[2])
        else:
            waiting += part[1:]
    return {number: tuple(sorted(cuts)) for number, cuts in found.items()}


def with_intervals(shape: Shape, cuts: Mapping[int, tuple[Any, ...]]) -> Shape:
    """With each quantity as an atom, whose value counts the cuts that it lies above."""
    if type(shape) is not tuple or shape[0] == "atom":
        return shape
    if shape[0] != "above":
        return shape[0], *(with_intervals(part, cuts) for part in shape[1:])
    _, number, cut = shape
    below = cuts[number].index(cut) + 1
    return "atom", number, (False,) * below + (True,) * (len(cuts[number]) + 1 - below)


def _difference(left: Shape, right: Shape) -> Shape:
    return sum_of([left, product_of([-1, right])])


@lru_cache(maxsize=256)
def members_among(table: tuple[Value, ...], members: frozenset[Any]) -> tuple[bool, ...]:
    return tuple([value in members for value in table])


@lru_cache(maxsize=256)
def _shared_codes(
    left: tuple[Value, ...], right: tuple[Value, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    codes = {value: code for code, value in enumerate(left)}
    return tuple(map(codes.__getitem__, left)), tuple([codes.get(value, -1) for value in right])


def _apart(shapes: Iterable[Shape]) -> tuple[list[int], list[Shape]]:
    """The constants, and the shapes that read atoms."""
    constants: list[int] = []
    open_shapes: list[Shape] = []
    for shape in shapes:
        (open_shapes if type(shape) is tuple else constants).append(shape)
    return constants, open_shapes


def _node(kind: str, operands: list[Shape], if_none: int) -> Shape:
    if len(operands) > 1:
        return (kind, *operands)
    return operands[0] if operands else if_none
