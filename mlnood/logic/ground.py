"""Put objects in place of a formula's variables. Groundings of one shape are compiled once."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import product

from mlnood.logic import formula as f
from mlnood.logic import shapes
from mlnood.logic.diagrams import compile_shape
from mlnood.logic.program import Diagram, Grounding
from mlnood.logic.shapes import Shape
from mlnood.logic.vocabulary import Vocabulary
from mlnood.schema import Domain, Value

# Gives a term's shape under the present binding of the variables.
Evaluate = Callable[[], Shape]

_PRESENT, _ABSENT = (False, True), (True, False)  # a mask's two values as tests

_JOINS = {
    f.And: shapes.all_of,
    f.Or: shapes.any_of,
    f.Xor: shapes.parity,
    f.Add: shapes.sum_of,
    f.Mul: shapes.product_of,
    f.Implies: shapes.implication,
    f.Equivalent: shapes.equivalence,
}
_OPERATORS: dict[type, Callable[..., Shape]] = {
    f.Not: shapes.negation,
    f.Mod: shapes.remainder,
    f.Eq: shapes.equal,
    f.Ne: lambda left, right: shapes.negation(shapes.equal(left, right)),
    f.Le: shapes.at_most,
    f.Lt: shapes.less,
    f.Ge: lambda left, right: shapes.at_most(right, left),
    f.Gt: lambda left, right: shapes.less(right, left),
}
# How a quantifier joins its instances, how it joins one to its objects' masks, and the test.
_QUANTIFIERS = {
    f.ForAll: (shapes.all_of, shapes.any_of, _ABSENT),
    f.Exists: (shapes.any_of, shapes.all_of, _PRESENT),
    f.Total: (shapes.sum_of, shapes.product_of, _PRESENT),
}
_UNCOUNTED = {f.Eq, f.Ne, f.Indicator, f.DefinedTruth, f.DefinedTerm}  # in the size of a formula


class Grounder:
    """Turns a formula into nested functions once, and calls them for each binding."""

    def __init__(self, vocabulary: Vocabulary, masked: frozenset[str] = frozenset()) -> None:
        self.masks = {name: d.mask for name, d in vocabulary.domains.items() if name in masked}
        self.first_atom = dict(vocabulary.first_atom) if masked else vocabulary.first_atom
        atoms = vocabulary.atoms
        for mask in self.masks.values():
            self.first_atom[mask.name] = atoms
            atoms += mask.shape[0]
        self._vocabulary = vocabulary
        self._compiled: dict[Shape, tuple[tuple[int, ...], Diagram]] = {}
        self._bound: dict[int, Value] = {}  # each variable's value just now, by its id
        self._places: dict[int, int] = {}  # of the atoms that this grounding has read so far

    def ground(self, formula: f.Formula, rule: int) -> tuple[Grounding, ...]:
        variables, body = f.head_and_body(formula)
        variables = _ranging(variables)
        evaluate = self._prepare(body)
        if self.masks:  # a grounding holds if an object that it binds or names is absent
            objects = [(each.domain, each) for each in variables] + self._named_objects(body)
            evaluate = self._join(shapes.any_of, [*self._mask_tests(objects, _ABSENT), evaluate])
        names = [variable.name for variable in variables]
        return tuple(
            Grounding(rule, tuple(zip(names, values, strict=True)), *self._compile(evaluate))
            for values in self._bindings(variables)
        )

    def _compile(self, evaluate: Evaluate) -> tuple[tuple[int, ...], Diagram]:
        self._places.clear()
        shape = evaluate()
        compiled = self._compiled.get(shape)
        if compiled is None:
            compiled = self._compiled[shape] = compile_shape(shape)
        places, diagram = compiled
        atoms = list(self._places)
        return tuple([atoms[place] for place in places]), diagram

    def _bindings(self, variables: tuple[f.Variable, ...]) -> Iterator[tuple[Value, ...]]:
        """Bind the variables in each possible way, in turn."""
        ids = [id(variable) for variable in variables]
        for values in product(*(variable.values for variable in variables)):
            self._bound.update(zip(ids, values, strict=True))
            yield values

    def _prepare(self, term: f.Term) -> Evaluate:
        kind = type(term)
        if concept := self._vocabulary.concept_of(term):
            return self._read(concept.name, concept.domains, term.args[1:], concept.values)
        if kind in _JOINS:
            return self._join(_JOINS[kind], [self._prepare(operand) for operand in term.args])
        if kind in _OPERATORS:
            return _apply(_OPERATORS[kind], *map(self._prepare, term.args))
        if kind in _QUANTIFIERS:
            return self._quantifier(term)
        if kind is f.In:
            subject = self._prepare(term.args[0])
            members = frozenset(map(f.value_in, term.args[1:]))
            return lambda: shapes.membership(subject(), members)
        if kind is f.Variable:
            bound, key = self._bound, id(term)
            return lambda: bound[key]
        if isinstance(term, f.Definition | f.Indicator):
            return self._prepare(term.args[0])
        value = f.value_in(term)
        return lambda: value

    def _read(
        self,
        name: str,
        domains: tuple[Domain, ...],
        arguments: Iterable[f.Term],
        table: tuple[Value, ...],
    ) -> Evaluate:
        """Read the atom that the arguments pick, as `table[index of its value]`."""
        first, places = self.first_atom[name], self._places
        if not domains:
            return lambda: ("atom", places.setdefault(first, len(places)), table)
        axes = [
            (self._vocabulary.positions[domain.name], self._prepare(argument))
            for domain, argument in zip(domains, arguments, strict=True)
        ]

        def read() -> Shape:
            atom = 0
            for positions, argument in axes:
                atom = atom * len(positions) + positions[argument()]
            return "atom", places.setdefault(first + atom, len(places)), table

        return read

    def _join(self, join: Callable[[Iterable[Shape]], Shape], operands: list[Evaluate]) -> Evaluate:
        places = self._places

        def joined() -> Shape:
            earlier = len(places)
            shape = join(operand() for operand in operands)
            if type(shape) is not tuple:
                # It is settled, as by `p != q`. Atoms that it read in vain give their places
                # back, so that each is read where it first matters: that keeps diagrams narrow.
                while len(places) > earlier:
                    places.popitem()
            return shape

        return joined

    def _quantifier(self, term: f.Term) -> Evaluate:
        join, guard, test = _QUANTIFIERS[type(term)]
        variables = _ranging(term.args[1:])
        instance = self._prepare(term.args[0])
        # Each mask is read just before its object, which keeps the diagram narrow.
        if tests := self._mask_tests([(each.domain, each) for each in variables], test):
            instance = self._join(guard, [*tests, instance])
        return lambda: join(instance() for _ in self._bindings(variables))

    def _mask_tests(
        self, objects: list[tuple[Domain | None, f.Term]], test: tuple[bool, bool]
    ) -> list[Evaluate]:
        """A test of each object that can be absent."""
        return [
            self._read(self.masks[domain.name].name, (domain,), [item], test)
            for domain, item in objects
            if domain and domain.name in self.masks
        ]

    def _named_objects(self, body: f.Formula) -> list[tuple[Domain | None, f.Term]]:
        """The objects that are written as arguments, each once."""
        named: dict[tuple[str, f.Term], tuple[Domain | None, f.Term]] = {}
        for call in (term for term in f.walk(body) if type(term) is f.Call):
            concept = self._vocabulary.concepts[call.args[0].name]
            for domain, argument in zip(concept.domains, call.args[1:], strict=True):
                if type(argument) is not f.Variable:
                    named.setdefault((domain.name, argument), (domain, argument))
        return list(named.values())


def _ranging(variables: tuple[f.Variable, ...]) -> tuple[f.Variable, ...]:
    """Without those that only stand for the input."""
    return tuple([variable for variable in variables if variable.values])


def _apply(
    operator: Callable[..., Shape], left: Evaluate, right: Evaluate | None = None
) -> Evaluate:
    if right is None:
        return lambda: operator(left())
    return lambda: operator(left(), right())


def count_bindings(variables: Iterable[f.Variable]) -> int:
    return math.prod(len(variable.values) or 1 for variable in variables)


def count_terms(term: f.Term, vocabulary: Vocabulary) -> int:
    """The size of one grounding with its quantifiers written out. Two values make a term."""
    if concept := vocabulary.concept_of(term):
        return (len(concept.values) + 1) // 2
    kind, operands = type(term), term.args
    if kind in _QUANTIFIERS:
        return 1 + count_terms(operands[0], vocabulary) * count_bindings(operands[1:])
    if kind is f.In:
        return count_terms(operands[0], vocabulary) + (len(operands) - 1) // 2
    if kind in (f.Eq, f.Ne):  # a constant costs nothing beside the term that it is compared with
        operands = [operand for operand in operands if f.value_in(operand) is None]
    inside = sum([count_terms(operand, vocabulary) for operand in operands])
    return max(inside, 1) if kind in _UNCOUNTED else 1 + inside
