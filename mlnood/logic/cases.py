"""Comparisons that mix real numbers with concepts, as `speed > limit` does for `limit: {30, 50}`.

They are split into a case for each value of each whole number that they read:
`limit = 30 and speed > 30 or limit = 50 and speed > 50`.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable
from functools import reduce

from mlnood.logic import limits, shapes
from mlnood.logic.quantities import Sum
from mlnood.logic.shapes import Shape


class Cases:
    """Splits one comparison, for one binding of its variables at a time."""

    def __init__(self) -> None:
        self.count = 0  # of the cases in the last split; 0 if there was nothing to split
        self._options: dict[Shape, list[int]] = {}
        self._assumed: dict[Shape, int] = {}

    def value_of(self, shape: Shape) -> int:
        """What a whole number is in the present case."""
        if type(shape) is not tuple:
            return int(shape)
        if shape not in self._assumed:
            values = sorted(map(int, _possible_values(shape)))
            self._assumed[shape] = values[0]
            if len(values) > 1:
                self._options[shape] = values
        return self._assumed[shape]

    def split(self, compute: Callable[[], Sum], compare: Callable[[Sum], Shape]) -> Shape:
        """The shape of `compare(compute())` over all cases. `compute` calls `value_of`."""
        self._options, self._assumed, self.count = {}, {}, 0
        first = compute()
        if not self._options:
            return compare(first)
        self.count = math.prod(map(len, self._options.values()))
        _check(self.count)
        return self._branch(list(self._options), lambda: compare(compute()))

    def _branch(self, undecided: list[Shape], outcome: Callable[[], Shape]) -> Shape:
        if not undecided:
            return outcome()
        shape, *rest = undecided
        values_by_outcome = defaultdict(list)
        for value in self._options[shape]:
            self._assumed[shape] = value
            values_by_outcome[self._branch(rest, outcome)].append(value)
        return shapes.any_of(
            shapes.all_of([shapes.membership(shape, frozenset(values)), result])
            for result, values in values_by_outcome.items()
        )


def _possible_values(shape: Shape) -> set[int]:
    """All that a shape can be, and perhaps more."""
    match shape:
        case int():
            return {shape}
        case "atom", _, table:
            return set(table)
        case "%", total, modulus:
            return {value % modulus for value in _possible_values(total)}
        case ("+" | "*") as sign, *operands:
            combine = operator.add if sign == "+" else operator.mul

            def combined(first: set[int], second: set[int]) -> set[int]:
                _check(len(second))
                values = {combine(one, other) for one in first for other in second}
                _check(len(values))
                return values

            return reduce(combined, map(_possible_values, operands))
    return {0, 1}


def _check(cases: int) -> None:
    if cases > limits.CASES:
        raise limits.TooLarge(
            f"mixes real numbers with concepts that have more than the limit of {limits.CASES:,} "
            "combinations of values; declare those concepts as numbers, or split the rule"
        )
