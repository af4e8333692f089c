"""From the shape of a grounding to its minimal decision diagram.

Connectives combine their operands' diagrams. A comparison becomes a diagram by a dynamic programme
over partial sums, so that counts and sums never list their cases.
"""

import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from weakref import WeakValueDictionary

import numpy as np

from mlnood.logic import limits
from mlnood.logic.program import Diagram
from mlnood.logic.shapes import Shape

Operation = Callable[[int, int], int]
Verdict = Callable[[int, int], int | None]  # the result, if bounds on a sum already settle it

_FOLDS = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "*": operator.mul}
_LEAF = sys.maxsize  # the level of a constant, below every atom
# For each operation, the constant that leaves the other operand as it is, and the one that wins.
_IDENTITY = {operator.and_: 1, operator.or_: 0, operator.xor: 0, operator.mul: 1}
_ABSORBING = {operator.and_: 0, operator.or_: 1, operator.xor: None, operator.mul: 0}
_DIAGRAMS: WeakValueDictionary[object, Diagram] = WeakValueDictionary()


def compile_shape(shape: Shape) -> tuple[tuple[int, ...], Diagram]:
    """The numbers of the atoms that matter, and the diagram that reads them in that order."""
    forest = Forest()
    return forest.layered(forest.build(shape))


class Forest:
    """Reduced, ordered decision diagrams with whole numbers at their leaves.

    A node is an index into the lists here; nodes 0 and 1 are the constants 0 and 1. No method
    recurses over levels, since a diagram may have more of them than Python has stack frames.
    A node may have thousands of children, few of them distinct, so Python loops only over those.
    """

    def __init__(self) -> None:
        self.level = [_LEAF, _LEAF]
        self.children: list[tuple[int, ...]] = [(), ()]
        self.low, self.high = [0, 1], [0, 1]  # the least and greatest leaf below each node
        self.unique: dict[object, int] = {0: 0, 1: 1}
        self.applied: dict[Operation, dict[tuple[int, int], int]] = {}
        self.steps = 0

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > limits.DIAGRAM_STEPS:
            raise limits.TooLarge(
                f"needs a decision diagram past the limit of {limits.DIAGRAM_STEPS:,} steps; "
                "split it, or write the atoms that belong together side by side"
            )

    def leaf(self, value: int) -> int:
        if value not in self.unique:
            self.spend(value.bit_length() // 64)
            self._add(value, _LEAF, (), value, value)
        return self.unique[value]

    def node(self, level: int, children: tuple[int, ...]) -> int:
        if children.count(children[0]) == len(children):
            return children[0]
        key = level, children
        if key not in self.unique:
            distinct = set(children)
            low, high = map(self.low.__getitem__, distinct), map(self.high.__getitem__, distinct)
            self._add(key, level, children, min(low), max(high))
        return self.unique[key]

    def _add(self, key: object, level: int, children: tuple[int, ...], low: int, high: int) -> None:
        self.unique[key] = len(self.level)
        self.level.append(level)
        self.children.append(children)
        self.low.append(low)
        self.high.append(high)

    def build(self, shape: Shape) -> int:
        match shape:
            case int():
                return self.leaf(shape)
            case "atom", level, table:
                leaves = {value: self.leaf(value) for value in dict.fromkeys(table)}
                return self.node(level, tuple(map(leaves.__getitem__, table)))
            case "<=0", total:
                return self.total(total, _at_most_zero)
            case "in", total, values:
                return self.total(total, partial(_within, values, min(values), max(values)))
            case "%", total, modulus:
                return self.total(total, partial(_remainder, modulus), modulus)
            case "+", *_:
                return self.total(shape, lambda low, high: low if low == high else None)
            case "not", operand:
                return self.apply(operator.xor, self.build(operand), 1)
        kind, *operands = shape
        return self.fold(_FOLDS[kind], [self.build(operand) for operand in operands])

    def fold(self, operation: Operation, nodes: list[int]) -> int:
        """From the last atom up: each step then only walks the operand that it adds."""
        result = _IDENTITY[operation]
        for node in sorted(nodes, key=self.level.__getitem__, reverse=True):
            result = self.apply(operation, node, result)
        return result

    def apply(self, operation: Operation, first: int, second: int) -> int:
        """Bryant's memoised combination of two diagrams."""
        done = self.applied.setdefault(operation, {})
        identity, absorbing = _IDENTITY[operation], _ABSORBING[operation]
        level, children = self.level, self.children
        stack = [(first, second)]
        while stack:
            a, b = pair = stack.pop()
            if pair in done:
                continue
            if a == identity or b == absorbing:
                done[pair] = b
            elif b == identity or a == absorbing:
                done[pair] = a
            elif (top := min(level[a], level[b])) == _LEAF:
                done[pair] = self.leaf(operation(self.low[a], self.low[b]))
            else:
                left = children[a] if level[a] == top else (a,) * len(children[b])
                right = children[b] if level[b] == top else (b,) * len(left)
                below = list(zip(left, right, strict=True))
                if waiting := [child for child in dict.fromkeys(below) if child not in done]:
                    stack.append(pair)
                    stack += waiting
                else:
                    self.spend(len(below))
                    done[pair] = self.node(top, tuple(map(done.__getitem__, below)))
        return done[first, second]

    def _summands(self, shape: Shape, scale: int) -> Iterator[int]:
        match shape:
            case "+", *terms:
                for term in terms:
                    yield from self._summands(term, scale)
            case "*", int(factor), term:
                yield from self._summands(term, scale * factor)
            case _:
                yield self.apply(operator.mul, self.leaf(scale), self.build(shape))

    def total(self, shape: Shape, verdict: Verdict, modulus: int | None = None) -> int:
        """The diagram of `verdict` on a sum.

        A state is the sum so far, with what is left of the summands that are partly read. It ends
        once the bounds on the rest settle the verdict, so "at most one of n" has O(n) states.
        """
        level, children, low, high = self.level, self.children, self.low, self.high
        waiting = sorted(self._summands(shape, 1), key=level.__getitem__, reverse=True)
        start = sum(low[node] for node in waiting if level[node] == _LEAF)
        waiting = [node for node in waiting if level[node] != _LEAF]
        least, most = sum(low[node] for node in waiting), sum(high[node] for node in waiting)
        if (result := verdict(start + least, start + most)) is not None:
            return self.leaf(result)
        states: dict[tuple[int, tuple[int, ...]], int] = {(start, ()): 0}
        layers = []
        while states:
            upcoming = waiting[-1:] + [node for _, partly_read in states for node in partly_read]
            first = min(upcoming, key=level.__getitem__)
            top, values = level[first], range(len(children[first]))
            entering: tuple[int, ...] = ()
            while waiting and level[waiting[-1]] == top:
                entering += (waiting.pop(),)
                least, most = least - low[entering[-1]], most - high[entering[-1]]
            self.spend(len(values) * (len(states) * max(len(entering), 1) + len(upcoming) - 1))
            effects: dict[tuple[int, ...], list[tuple[int, tuple[int, ...], int, int]]] = {}
            following: dict[tuple[int, tuple[int, ...]], int] = {}
            rows = []
            for so_far, partly_read in states:
                if partly_read not in effects:
                    nodes = partly_read + entering
                    effects[partly_read] = [self._read(nodes, top, value) for value in values]
                row = []
                for gain, rest, lower, upper in effects[partly_read]:
                    now = (so_far + gain) % modulus if modulus else so_far + gain
                    result = verdict(now + lower + least, now + upper + most)
                    if result is None:
                        row.append(following.setdefault((now, rest), len(following)))
                    else:
                        row.append(~self.leaf(result))  # negative, to tell it from a state
                rows.append(row)
            layers.append((top, rows))
            states = following
        return self._from_layers(layers)

    def _from_layers(self, layers: list[tuple[int, list[list[int]]]]) -> int:
        """The root, from each level's moves: to a state of the next layer, or to a `~leaf`."""
        below: list[int] = []
        for level, rows in reversed(layers):
            targets = [[below[move] if move >= 0 else ~move for move in row] for row in rows]
            below = [self.node(level, tuple(children)) for children in targets]
        return below[0]

    def _read(
        self, nodes: tuple[int, ...], level: int, value: int
    ) -> tuple[int, tuple[int, ...], int, int]:
        """After reading one atom: the sum of the finished nodes, the others, and their bounds."""
        moved = [self.children[n][value] if self.level[n] == level else n for n in nodes]
        rest = tuple(sorted(node for node in moved if self.level[node] != _LEAF))
        gain = sum(self.low[node] for node in moved if self.level[node] == _LEAF)
        return gain, rest, sum(self.low[n] for n in rest), sum(self.high[n] for n in rest)

    def layered(self, root: int) -> tuple[tuple[int, ...], Diagram]:
        """The levels that `root` reads, and its `Diagram`: one object for equal functions."""
        self.steps = 0
        levels, layers = [], []
        states = {root: 0}
        while True:
            first = min(states, key=self.level.__getitem__)
            top, width = self.level[first], len(self.children[first])
            if top == _LEAF:
                break
            self.spend(len(states) * width)
            # A node that skips this level stays where it is, whatever the value.
            rows = [self.children[n] if self.level[n] == top else (n,) * width for n in states]
            states = {node: state for state, node in enumerate(dict.fromkeys(chain(*rows)))}
            levels.append(top)
            layers.append([tuple(map(states.__getitem__, row)) for row in rows])
        if layers:
            layers[-1] = rows  # nodes 0 and 1 are the truth values themselves
        start = 0 if layers else root
        key = start, tuple(map(tuple, layers))
        diagram = _DIAGRAMS.get(key)
        if diagram is None:
            arrays = tuple(np.array(layer, dtype=np.int64) for layer in layers)
            diagram = _DIAGRAMS[key] = Diagram(start, arrays)
        return tuple(levels), diagram


def _at_most_zero(low: int, high: int) -> int | None:
    if high <= 0:
        return 1
    return 0 if low > 0 else None


def _within(values: frozenset[int], least: int, most: int, low: int, high: int) -> int | None:
    if high < least or low > most:
        return 0
    return int(low in values) if low == high else None


def _remainder(modulus: int, low: int, high: int) -> int | None:
    return low % modulus if low == high else None
