"""The probability that each grounding is false, when atoms are independent.

The diagrams become one arithmetic circuit in which equal parts are shared. It only adds and
multiplies probabilities, so a tiny result keeps its precision, and on one-hot inputs it is the
rules' exact predicate. Those may come as bytes.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlnood.logic.program import Diagram, Grounding
from mlnood.mln.arrays import constant, starts

Products = tuple[tuple[int, int], ...]  # a node is a sum of products of two earlier nodes
Index = Tensor | slice

_LONGEST_SUM = 64  # values; a longer one is built from halves, which other sums can share


class Layer(NamedTuple):
    """Nodes of equal depth, which one gather, product and segment sum compute together."""

    nodes: slice
    left: Index
    right: Index | None  # None where every second factor is one
    segments: Tensor | None  # None where every sum has one term
    each: Tensor  # the rows to sum: of the table if there is no second factor, else of the products


class Placed(NamedTuple):
    """A circuit's tensors on one device."""

    layers: list[Layer]
    roots: Index
    rest: Tensor  # what follows the inputs in a new table: zero, one, and room for the sums


class Circuit:
    """Nodes are numbered: each value of each atom, zero, one, then sums in order of depth."""

    def __init__(self, groundings: Sequence[Grounding], sizes: Sequence[int]) -> None:
        first = starts(sizes).tolist()
        self.inputs = first[-1]
        zero, one = self.inputs, self.inputs + 1
        known: dict[Products, int] = {}
        depth = [0] * (one + 1)

        def node(products: Products) -> int:
            if not products:
                return zero
            if len(products) == 1 and products[0][1] == one:
                return products[0][0]
            if products not in known:
                known[products] = len(depth)
                depth.append(1 + max(max(depth[a], depth[b]) for a, b in products))
            return known[products]

        @cache
        def literal(atom: int, values: tuple[int, ...]) -> int:
            if len(values) <= _LONGEST_SUM:
                return node(tuple((first[atom] + value, one) for value in values))
            return node(tuple((literal(atom, half), one) for half in _halves(values)))

        def branch(atom: int, edges: dict[int, tuple[int, ...]], below: list[int]) -> int:
            if len(edges) == 1:  # the atom does not matter here
                return below[next(iter(edges))]
            live = [(values, below[to]) for to, values in edges.items() if below[to] != zero]
            return node(tuple((literal(atom, values), child) for values, child in live))

        edges_of = cache(_edges)
        roots = []
        for grounding in groundings:
            below = [one, zero]  # P(false) from the final states false and true
            for atom, layer in zip(grounding.atoms[::-1], edges_of(grounding.diagram), strict=True):
                below = [branch(atom, edges, below) for edges in layer]
            roots.append(below[grounding.diagram.start])

        self._sums = sorted(known.items(), key=lambda item: depth[item[1]])
        self._depth = depth
        self._number = np.argsort(np.argsort(depth, kind="stable"))
        self._roots = self._number[roots]
        self._placed: dict[torch.device, Placed] = {}
        self.nodes = len(depth)
        terms_by_depth: Counter[int] = Counter()
        for products, number in known.items():
            terms_by_depth[depth[number]] += len(products)
        # Working memory for one row: the table, and the roots or the terms of the widest layer.
        self.cost = self.nodes + max(len(roots), *terms_by_depth.values(), 0)

    def __call__(self, probs: Sequence[Tensor]) -> Tensor:
        """From blocks of value probabilities, together (inputs, rows), to (groundings, rows)."""
        like = probs[0]
        layers, roots, rest = self._placed.get(like.device) or self._place(like.device)
        table = torch.cat([*probs, rest.to(like.dtype).expand(-1, like.shape[1])])
        for layer in layers:
            table[layer.nodes] = _sums_of_products(table, layer)
        return _take(table, roots)

    def _place(self, device: torch.device) -> Placed:
        def index(nodes: np.ndarray) -> Index:
            if len(nodes) and (np.diff(nodes) == 1).all():
                return slice(int(nodes[0]), int(nodes[-1]) + 1)
            return constant(nodes, device)

        layers, one = [], self.inputs + 1
        start = one + 1
        for _, items in groupby(self._sums, key=lambda item: self._depth[item[1]]):
            sums = [products for products, _ in items]
            left, right = self._number[np.array([pair for each in sums for pair in each])].T
            segments = starts([len(each) for each in sums])[:-1]
            is_plain_sum = (right == one).all()
            layers.append(
                Layer(
                    slice(start, start + len(sums)),
                    index(left.copy()),
                    None if is_plain_sum else index(right.copy()),
                    None if len(left) == len(sums) else constant(segments, device),
                    constant(left.copy() if is_plain_sum else np.arange(len(left)), device),
                )
            )
            start += len(sums)
        rest = np.arange(self.inputs, self.nodes)[:, None] == one
        self._placed[device] = Placed(layers, index(self._roots), constant(rest, device))
        return self._placed[device]


def _take(table: Tensor, index: Index) -> Tensor:
    if isinstance(index, Tensor):
        return table.index_select(0, index)
    # Autograd keeps the factors of a product, and the table goes on changing.
    return table[index].clone() if table.requires_grad else table[index]


def _sums_of_products(table: Tensor, layer: Layer) -> Tensor:
    in_bytes = table.dtype == torch.uint8
    if layer.right is None and layer.segments is not None and not in_bytes:
        return _sum_floats(table, layer.each, layer.segments)
    terms = _take(table, layer.left)
    if layer.right is not None:
        right = _take(table, layer.right)
        terms = terms & right if in_bytes else terms * right
    if layer.segments is None:
        return terms
    if in_bytes:
        return _sum_bytes(terms, layer.segments)
    return _sum_floats(terms, layer.each, layer.segments)


def _sum_floats(table: Tensor, rows: Tensor, segments: Tensor) -> Tensor:
    """The sum of each segment of these rows of the table."""
    return torch.embedding_bag(table, rows, segments)[0]


def _halves(values: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Rising values, cut at the roundest number in binary, where similar lists are cut too."""
    step = 2 ** ((values[0] ^ values[-1]).bit_length() - 1)  # the highest bit in which they differ
    middle = bisect_left(values, values[-1] // step * step)
    return values[:middle], values[middle:]


def _sum_bytes(terms: Tensor, segments: Tensor) -> Tensor:
    """The sum of each segment of rows. Torch's own ways are slow on bytes, or refuse them."""
    rows, first = terms.numpy(), segments.numpy()
    lengths, sums = np.diff(first, append=len(rows)), rows[first]
    for step in range(1, lengths.max()):
        longer = lengths > step
        sums[longer] += rows[first[longer] + step]
    return torch.from_numpy(sums)


def _edges(diagram: Diagram) -> list[list[dict[int, tuple[int, ...]]]]:
    """Last layer first: for each state, the values that lead to each next state."""

    def group(row: list[int]) -> dict[int, tuple[int, ...]]:
        edges: dict[int, list[int]] = {}
        for value, to in enumerate(row):
            edges.setdefault(to, []).append(value)
        return {to: tuple(values) for to, values in edges.items()}

    return [[group(row) for row in layer.tolist()] for layer in reversed(diagram.layers)]
