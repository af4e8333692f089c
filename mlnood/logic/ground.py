"""Put objects in place of variables. Groundings of one shape are compiled once."""

import math
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

from mlnood.logic.diagrams import Shape, compile_shape
from mlnood.logic.program import Diagram, Grounding
from mlnood.logic.terms import Formula, Op, Read, Term, Variable
from mlnood.logic.vocabulary import Vocabulary
from mlnood.schema import BOOLEAN, Domain, Value


class Grounder:
    def __init__(self, vocabulary: Vocabulary, masked: frozenset[str] = frozenset()) -> None:
        self.positions = vocabulary.positions
        self.masks = {name: d.mask for name, d in vocabulary.domains.items() if name in masked}
        self.offsets = dict(vocabulary.offsets) if masked else vocabulary.offsets
        atoms = vocabulary.atoms
        for mask in self.masks.values():
            self.offsets[mask.name] = atoms
            atoms += mask.shape[0]
        self.compiled: dict[Shape, tuple[tuple[int, ...], Diagram]] = {}
        self.values: dict[Any, Any] = {}  # of the variables, just now
        self.numbers: dict[int, int] = {}  # of the atoms that this grounding has read so far

    def ground(self, formula: Formula, rule: int) -> tuple[Grounding, ...]:
        variables, body, named = formula
        if absent := self._absent([*((v.domain, v) for v in variables), *named]):
            body = Op("or", (*absent, body), None, False)
        pairs = product(*([(v.name, value) for value in v.values] for v in variables))
        return tuple(
            Grounding(rule, binding, *self._compile(body))
            for binding, _ in zip(pairs, self._bindings(variables), strict=True)
        )

    def _compile(self, body: Term) -> tuple[tuple[int, ...], Diagram]:
        self.numbers = {}
        shape = self._shape(body)
        compiled = self.compiled.get(shape)
        if compiled is None:
            compiled = self.compiled[shape] = compile_shape(shape)
        atoms = list(self.numbers)
        return tuple([atoms[number] for number in compiled[0]]), compiled[1]

    def _bindings(self, variables: tuple[Variable, ...]) -> Iterator[None]:
        for values in product(*(variable.values for variable in variables)):
            self.values.update(zip(variables, values, strict=True))
            yield

    def _absent(
        self, objects: Iterable[tuple[Domain | None, Variable | Value]], table: Any = (True, False)
    ) -> list[Read]:
        """Tests that each of `objects` is absent, for those that can be."""
        return [
            Read(self.masks[domain.name], (item,), table)
            for domain, item in objects
            if domain and domain.name in self.masks
        ]

    def _shape(self, term: Any) -> Shape:
        """The shape of `term` under the present binding, or its value if no atom matters."""
        if type(term) is Read:
            atom = 0
            for argument, domain in zip(term.arguments, term.concept.domains, strict=True):
                positions = self.positions[domain.name]
                atom = atom * len(positions) + positions[self.values.get(argument, argument)]
            atom += self.offsets[term.concept.name]
            return "atom", self.numbers.setdefault(atom, len(self.numbers)), term.table
        if type(term) is not Op:
            return self.values.get(term, term)
        kind, operands, detail, _ = term
        if kind in _JOINS:
            return _JOINS[kind](map(self._shape, operands))
        if kind in _QUANTIFIERS:
            return self._quantify(kind, tuple(v for v in detail if v.values), operands[0])
        first = self._shape(operands[0])
        if kind == "=":
            second = self._shape(operands[1])
            if type(second) is tuple:  # an atom, which `op` has put after the variable
                return "atom", second[1], tuple([value == first for value in second[2]])
            return first == second
        if type(first) is tuple:
            return (kind, first) if detail is None else (kind, first, detail)
        if kind == "in":
            return first in detail
        return not first if kind == "not" else first <= 0 if kind == "<=0" else first % detail

    def _quantify(self, kind: str, variables: tuple[Variable, ...], body: Term) -> Shape:
        join, guard = _QUANTIFIERS[kind]
        table = (True, False) if kind == "forall" else BOOLEAN
        if tests := self._absent(((v.domain, v) for v in variables), table):
            # Each mask is read just before its object, which keeps the diagram narrow.
            inner = body.operands if isinstance(body, Op) and body.kind == guard else (body,)
            static = [x for x in inner if isinstance(x, Op) and x.static]
            rest = [x for x in inner if not (isinstance(x, Op) and x.static)]
            body = Op(guard, (*static, *tests, *rest), None, False)
        return _JOINS[join](self._shape(body) for _ in self._bindings(variables))


def _all(shapes: Iterable[Shape]) -> Shape:
    kept = []
    for shape in shapes:
        if type(shape) is tuple:
            kept.append(shape)
        elif not shape:
            return False
    return _node("and", kept, True)


def _any(shapes: Iterable[Shape]) -> Shape:
    kept = []
    for shape in shapes:
        if type(shape) is tuple:
            kept.append(shape)
        elif shape:
            return True
    return _node("or", kept, False)


def _parity(shapes: Iterable[Shape]) -> Shape:
    constants, kept = _apart(shapes)
    shape = _node("xor", kept, False)
    return shape if sum(constants) % 2 == 0 else ("not", shape) if kept else True


def _sum(shapes: Iterable[Shape]) -> Shape:
    constants, kept = _apart(shapes)
    return _node("+", [sum(constants), *kept] if any(constants) else kept, 0)


def _product(shapes: Iterable[Shape]) -> Shape:
    constants, kept = [], []
    for shape in shapes:
        if type(shape) is tuple:
            kept.append(shape)
        elif not shape:
            return 0
        else:
            constants.append(shape)
    factor = math.prod(constants)
    return _node("*", kept if factor == 1 else [factor, *kept], 1)


def _apart(shapes: Iterable[Shape]) -> tuple[list[int], list[Shape]]:
    """The constants, and the shapes that read atoms."""
    listed = list(shapes)
    return [x for x in listed if type(x) is not tuple], [x for x in listed if type(x) is tuple]


def _node(kind: str, operands: list[Shape], empty: int) -> Shape:
    return (kind, *operands) if len(operands) > 1 else operands[0] if operands else empty


_JOINS = {"and": _all, "or": _any, "xor": _parity, "+": _sum, "*": _product}
# How a quantifier joins its instances, and how it joins an instance to its objects' masks.
_QUANTIFIERS = {"forall": ("and", "or"), "exists": ("or", "and"), "sum": ("+", "*")}
