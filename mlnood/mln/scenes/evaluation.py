"""Formulas on many bindings at once, in worlds where it is known which boxes are real."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from sympy import Symbol

from mlnood.logic import formula as f
from mlnood.logic.formula import Term, Variable
from mlnood.logic.geometry import is_box
from mlnood.mln.scenes import analysis
from mlnood.mln.scenes.facts import Facts
from mlnood.mln.scenes.geometry import Pairs

Known = Mapping[Term, Any]  # the values of some terms, which are then not worked out

_COMBINED: dict[type, Any] = {
    f.And: np.logical_and,
    f.Or: np.logical_or,
    f.Xor: np.logical_xor,
    f.Implies: operator.le,
    f.Equivalent: operator.eq,
    f.Eq: operator.eq,
    f.Ne: operator.ne,
    f.Lt: operator.lt,
    f.Le: operator.le,
    f.Gt: operator.gt,
    f.Ge: operator.ge,
    f.Add: operator.add,
    f.Mod: operator.mod,
    f.Min: np.minimum,
    f.Max: np.maximum,
}
_UNARY: dict[type, Any] = {
    f.Not: np.logical_not,
    f.Abs: np.abs,
    f.Indicator: partial(np.asarray, dtype=np.float64),
    f.Pow: np.reciprocal,
}


class Bindings(NamedTuple):
    """For each binding, its world and the box or value of each variable."""

    world: np.ndarray
    of: dict[Variable, np.ndarray]

    @property
    def size(self) -> int:
        return len(self.world)

    def take(self, rows: np.ndarray) -> "Bindings":
        return Bindings(
            self.world.take(rows), {name: each.take(rows) for name, each in self.of.items()}
        )


class Evaluator(ABC):
    """`images` gives the image of each world. A subclass knows which boxes are real in it."""

    def __init__(self, facts: Facts, images: np.ndarray) -> None:
        self.facts, self.images = facts, images

    @abstractmethod
    def _total(self, quantifier: Term, rows: Bindings) -> np.ndarray:
        """For each binding: its witnesses, its counterexamples or its sum."""

    def values(self, term: Term, rows: Bindings, known: Known | None = None) -> np.ndarray:
        """For each binding. What is `known` of a quantifier is its count."""
        with np.errstate(all="ignore"):  # x / 0 is infinite, and 0 / 0 neither more nor less
            return np.broadcast_to(self._value(term, rows, known or {}), rows.size)

    def _value(self, term: Term, rows: Bindings, known: Known) -> Any:
        facts, term = self.facts, f.written_out(term)
        kind, operands = type(term), term.args
        if kind in analysis.QUANTIFIERS:
            total = known[term] if term in known else self._total(term, rows)
            if kind is f.Total:
                return total
            return total > 0 if kind is f.Exists else total == 0
        if known and term in known:
            return known[term]
        if kind is Variable:
            is_variant = facts.has_variants and is_box(term)  # those of one box are equal
            return facts.box_of.take(rows.of[term]) if is_variant else rows.of[term]
        if kind is Symbol:
            return facts.values[term.name][self.images[rows.world]]
        if kind is f.Call:
            return facts.values[operands[0].name].take(rows.of[operands[1]])
        if kind in (f.Measure, f.Relation):
            name, boxes = operands[0].name, [rows.of[box] for box in operands[1:]]
            if len(boxes) == 1:
                return facts.measures[name].take(boxes[0])
            return Pairs(facts.pixels, *boxes).measure(name)
        if not operands:
            return self._constant(term)
        if kind is f.Mul:
            return self._product(operands, rows, known)

        first = self._value(operands[0], rows, known)
        if kind in _UNARY:
            return _UNARY[kind](first)
        if kind is f.In:
            return np.isin(first, [self._constant(each) for each in operands[1:]])
        if kind is f.Lookup:
            keys, results = facts.codes(term.table), facts.codes(term.table.values())
            order = keys.argsort()
            return results[order[np.searchsorted(keys[order], first)]]
        others = (self._value(each, rows, known) for each in operands[1:])
        return reduce(_COMBINED[kind], others, first)

    def _constant(self, term: Term) -> Any:
        value = f.value_in(term)
        if isinstance(value, bool):
            return np.bool_(value)
        return np.float64(term if value is None else self.facts.code(value))

    def _product(self, factors: Sequence[Term], rows: Bindings, known: Known) -> Any:
        product: Any = np.float64(1)
        for factor in factors:
            if type(factor) is f.Pow:  # dividing rounds once, and a reciprocal twice
                product = product / self._value(factor.args[0], rows, known)
            else:
                product = product * self._value(factor, rows, known)
        return product
