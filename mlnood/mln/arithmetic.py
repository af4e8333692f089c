"""The value of a quantity in each row, and how far rounding and the numbers' `_std` can move it.

Both follow from the quantity's slope in each number that it reads, so those travel with the value.
No result is NaN: x / 0 is infinite with the sign of x, and what has no answer, as 0 / 0, is 0.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlnood.logic.quantities import Leaf, Operation, Sum


class Computed(NamedTuple):
    value: Tensor
    slopes: list[tuple[int, Any]]  # for each use of a leaf: its index, and a tensor or a float


def compute(form: Sum, leaves: Sequence[Tensor]) -> Computed:
    """`form` comes from `quantities.template`, and `leaves` hold the values of its leaves."""
    terms = [_times(_factor(factor, leaves), float(size)) for factor, size in form.terms]
    if len(terms) == 1 and not form.offset:
        return terms[0]
    if not terms:
        return Computed(torch.full_like(leaves[0], float(form.offset)), [])
    total = reduce(torch.add, (term.value for term in terms))
    if form.offset:
        total = total + float(form.offset)
    return Computed(_answered(total), _chained([(term, 1.0) for term in terms]))


def rounding_error(found: Computed, leaves: Sequence[Tensor]) -> Tensor:
    """A bound on the error from storing decimals in binary, and from the arithmetic on them."""
    size = found.value.abs()
    for index, slope in found.slopes:  # use by use, since errors need not cancel where slopes do
        size += (leaves[index] * slope).abs_()
    precision = max(torch.finfo(leaf.dtype).eps for leaf in leaves)
    return size.mul_(2 * precision).nan_to_num_(0, 0)


def standard_deviation(found: Computed, stds: Sequence[Tensor | None]) -> Tensor:
    """With the numbers independent: exact for a sum of their multiples, else to first order."""
    slopes: dict[int, Any] = defaultdict(float)
    for index, slope in found.slopes:
        slopes[index] = slopes[index] + slope
    moves = [(std * slopes[i]).nan_to_num(0, 0, 0) for i, std in enumerate(stds) if std is not None]
    return moves[0].abs() if len(moves) == 1 else torch.stack(moves).norm(dim=0)


def _factor(factor: Leaf | Operation, leaves: Sequence[Tensor]) -> Computed:
    if isinstance(factor, Leaf):
        return Computed(leaves[factor.cell], [(factor.cell, 1.0)])
    operands = [compute(operand, leaves) for operand in factor.operands]
    if factor.kind == "abs":
        [inner] = operands
        sign = torch.ones_like(inner.value).copysign(inner.value.detach())
        return Computed(inner.value.abs(), _chained([(inner, sign)]))
    if factor.kind == "/":
        return reduce(_quotient, operands)
    return _by_halves(_ASSOCIATIVE[factor.kind], operands)


def _by_halves(
    combine: Callable[[Computed, Computed], Computed], operands: list[Computed]
) -> Computed:
    """One by one, each step would rework the slopes of all the operands before it."""
    if len(operands) == 1:
        return operands[0]
    middle = len(operands) // 2
    return combine(_by_halves(combine, operands[:middle]), _by_halves(combine, operands[middle:]))


def _times(term: Computed, size: float) -> Computed:
    return term if size == 1 else Computed(term.value * size, _chained([(term, size)]))


def _product(left: Computed, right: Computed) -> Computed:
    slopes = _chained([(left, right.value), (right, left.value)])
    return Computed(_answered(left.value * right.value), slopes)


def _quotient(left: Computed, right: Computed) -> Computed:
    divisor = right.value + 0.0  # turns -0.0 into 0.0
    value = _answered(left.value / divisor)
    return Computed(value, _chained([(left, 1 / divisor), (right, -value / divisor)]))


def _either(takes_left: Tensor, left: Computed, right: Computed) -> Computed:
    value = torch.where(takes_left, left.value, right.value)
    share = takes_left.to(value.dtype)
    return Computed(value, _chained([(left, share), (right, 1 - share)]))


_ASSOCIATIVE = {
    "*": _product,
    "min": lambda left, right: _either(left.value <= right.value, left, right),
    "max": lambda left, right: _either(left.value >= right.value, left, right),
}


def _chained(operands: list[tuple[Computed, Any]]) -> list[tuple[int, Any]]:
    """The chain rule, given each operand with the result's slope in it."""
    return [(index, outer * inner) for each, outer in operands for index, inner in each.slopes]


def _answered(value: Tensor) -> Tensor:
    return value.nan_to_num(0, torch.inf, -torch.inf)
