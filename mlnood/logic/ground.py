"""Put objects in place of a formula's variables. Groundings of one shape are compiled once."""

from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from mlnood.logic import formula as f
from mlnood.logic import limits, shapes
from mlnood.logic import quantities as q
from mlnood.logic.cases import Cases
from mlnood.logic.diagrams import compile_shape
from mlnood.logic.program import Diagram, Grounding
from mlnood.logic.shapes import Shape
from mlnood.logic.vocabulary import Vocabulary
from mlnood.schema import Concept, Domain, Number, Value

# Gives a term's shape under the present binding of the variables.
Evaluate = Callable[[], Shape]
Compute = Callable[[], q.Sum]  # the same for a term that is a real number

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
_SIGNS = {kind: sign for sign, kind in f.COMPARISONS.items()}
_ARITHMETIC: dict[type, Callable[..., q.Sum]] = {
    f.Add: q.add,
    f.Abs: q.absolute,
    f.Min: q.least,
    f.Max: q.greatest,
}


class Draft(NamedTuple):
    """One rule's groundings, before `assembly` has joined them with those of the other rules.

    A concept's atom has its number in the vocabulary. A negative number `~i` is the quantity of
    `scales[i]`, whose values are the intervals between the cuts of that grounding alone.
    """

    groundings: tuple[Grounding, ...]
    scales: tuple[q.Scale, ...]


class _Compiled(NamedTuple):
    places: tuple[int, ...]  # that the diagram reads
    diagram: Diagram
    cuts: dict[int, tuple[q.Cut, ...]]  # of the places that hold quantities


class Grounder:
    """Turns a formula into nested functions once, and calls them for each binding."""

    def __init__(self, vocabulary: Vocabulary, masked: frozenset[str] = frozenset()) -> None:
        self.masks = {name: d.mask for name, d in vocabulary.domains.items() if name in masked}
        self.first_atom = dict(vocabulary.first_atom) if masked else vocabulary.first_atom
        atoms = vocabulary.atoms
        for mask in self.masks.values():
            self.first_atom[mask.name] = atoms
            atoms += mask.shape[0]
        self.vocabulary = vocabulary
        self._compiled: dict[Shape, _Compiled] = {}
        self._bound: dict[int, Value] = {}  # each variable's value just now, by its id
        self._places: dict[Any, int] = {}  # of the atoms and quantities that a grounding has read
        self._scales: dict[q.Scale, int] = {}  # that this rule has read
        self._cases = 0  # that this rule's comparisons have been split into
        self._facts: np.ndarray | None = None

    def ground(
        self,
        formula: f.Formula,
        rule: int,
        bindings: Iterable[tuple[Value, ...]] | None = None,
        facts: np.ndarray | None = None,
    ) -> Draft:
        """For some `bindings`, or for all. `facts` has each atom's value, or -1 if open."""
        self._scales, self._cases, self._facts = {}, 0, facts
        variables, body = f.head_and_body(formula)
        variables = _ranging(variables)
        evaluate = self._prepare(body)
        if self.masks:  # a grounding holds if an object that it binds or names is absent
            objects = [(each.domain, each) for each in variables] + self._named_objects(body)
            evaluate = self._join(shapes.any_of, [*self._mask_tests(objects, _ABSENT), evaluate])
        names = [variable.name for variable in variables]
        groundings = tuple(
            Grounding(rule, tuple(zip(names, values, strict=True)), *self._compile(evaluate))
            for values in self._bindings(variables, bindings)
        )
        return Draft(groundings, tuple(self._scales))

    def _compile(self, evaluate: Evaluate) -> tuple[tuple[int, ...], Diagram]:
        self._places.clear()
        shape = evaluate()
        compiled = self._compiled.get(shape)
        if compiled is None:
            cuts = shapes.cuts_in(shape) if q.Sum in map(type, self._places) else {}
            q.check_cuts(max(map(len, cuts.values()), default=0))
            plain = shapes.with_intervals(shape, cuts) if cuts else shape
            compiled = self._compiled[shape] = _Compiled(*compile_shape(plain), cuts)
        atoms = list(self._places)
        for place, own_cuts in compiled.cuts.items():
            scale = q.Scale(atoms[place], own_cuts)
            atoms[place] = ~self._scales.setdefault(scale, len(self._scales))
        return tuple([atoms[place] for place in compiled.places]), compiled.diagram

    def _bindings(
        self, variables: tuple[f.Variable, ...], chosen: Iterable[tuple[Value, ...]] | None = None
    ) -> Iterator[tuple[Value, ...]]:
        """Bind the variables in each chosen or possible way, in turn."""
        ids = [id(variable) for variable in variables]
        if chosen is None:
            chosen = product(*(variable.values for variable in variables))
        for values in chosen:
            self._bound.update(zip(ids, values, strict=True))
            yield values

    def _prepare(self, term: f.Term) -> Evaluate:
        kind = type(term)
        if concept := self.vocabulary.concept_of(term):
            return self._read(concept.name, concept.domains, term.args[1:], concept.values)
        if _compares_with_a_name(term) and (concept := self.vocabulary.concept_of(term.args[0])):
            subject, value = term.args  # by far the commonest case, so it skips the general steps
            table = shapes.members_among(concept.values, frozenset([value.name]))
            return self._read(concept.name, concept.domains, subject.args[1:], table)
        if kind in _JOINS:
            return self._join(_JOINS[kind], [self._prepare(operand) for operand in term.args])
        if kind in _SIGNS and any(map(self.vocabulary.is_real, term.args)):
            return self._compare_reals(term)
        if kind in _OPERATORS:
            return _apply(_OPERATORS[kind], *map(self._prepare, term.args))
        if kind in _QUANTIFIERS:
            return self._quantifier(term)
        if kind is f.In:
            subject = self._prepare(term.args[0])
            members = frozenset(map(f.value_in, term.args[1:]))
            return lambda: shapes.membership(subject(), members)
        if kind is f.Lookup:
            key_shape = self._prepare(term.args[0])
            return lambda: shapes.looked_up(key_shape(), term.table)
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
        first, places, facts = self.first_atom[name], self._places, self._facts
        if facts is None and not domains:
            return lambda: ("atom", places.setdefault(first, len(places)), table)
        cell = self._cell(domains, arguments)

        def read() -> Shape:
            atom = first + cell()
            if facts is not None and facts[atom] >= 0:
                return table[facts[atom]]
            return "atom", places.setdefault(atom, len(places)), table

        return read

    def _cell(self, domains: tuple[Domain, ...], arguments: Iterable[f.Term]) -> Callable[[], int]:
        """The index of the arguments among all tuples of objects."""
        axes = [
            (self.vocabulary.positions[domain.name], self._prepare(argument))
            for domain, argument in zip(domains, arguments, strict=True)
        ]

        def cell() -> int:
            index = 0
            for positions, argument in axes:
                index = index * len(positions) + positions[argument()]
            return index

        return cell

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

    def _compare_reals(self, term: f.Formula) -> Evaluate:
        cases, places, sign = Cases(), self._places, _SIGNS[type(term)]
        left, right = (self._prepare_real(side, cases) for side in term.args)

        def difference() -> q.Sum:
            return q.add(left(), q.scaled(right(), -1))

        def place_of(quantity: q.Sum) -> int:
            return places.setdefault(quantity, len(places))

        def compare() -> Shape:
            shape = cases.split(difference, lambda found: q.compared(found, sign, place_of))
            self._cases += cases.count
            if self._cases > limits.RULE_CASES:
                raise limits.TooLarge(f"has more cases than the limit of {limits.RULE_CASES:,}")
            return shape

        return compare

    def _prepare_real(self, term: f.Term, cases: Cases, in_total: bool = False) -> Compute:
        term = f.written_out(term)
        kind = type(term)
        if term.is_Number:
            constant = q.constant(f.fraction_in(term))
            return lambda: constant
        if number := self.vocabulary.number_of(term):
            return self._read_number(number, term.args[1:])
        if not self.vocabulary.is_real(term):
            return self._prepare_whole(term, cases, in_total)
        if kind is f.Total:
            return self._real_total(term, cases)
        if kind is f.Mul:
            above = [factor for factor in term.args if type(factor) is not f.Pow]
            below = [factor.args[0] for factor in term.args if type(factor) is f.Pow]
            factors = [self._prepare_real(each, cases, in_total) for each in above]
            divisors = [self._prepare_real(each, cases, in_total) for each in below]
            return lambda: q.quotient([each() for each in factors], [each() for each in divisors])
        operands = [self._prepare_real(each, cases, in_total) for each in term.args]
        return lambda: _ARITHMETIC[kind](*[operand() for operand in operands])

    def _prepare_whole(self, term: f.Term, cases: Cases, in_total: bool) -> Compute:
        """A whole number among real ones. The comparison is split by its values.

        The terms of a total would multiply the cases, so there a given fact joins the quantity.
        """
        evaluate = self._prepare(term)
        given = _one_given_concept(term, self.vocabulary) if in_total else None

        def compute() -> q.Sum:
            shape = evaluate()
            if given and type(shape) is tuple and shape[0] == "atom":
                cell = list(self._places)[shape[1]] - self.first_atom[given.name]
                return q.single(q.Leaf("given", given.name, cell, shape[2]))
            return q.constant(cases.value_of(shape))

        return compute

    def _read_number(self, number: Number, arguments: Iterable[f.Term]) -> Compute:
        cell = self._cell(number.domains, arguments)
        return lambda: q.single(q.Leaf("number", number.name, cell()))

    def _real_total(self, term: f.Term, cases: Cases) -> Compute:
        variables = _ranging(term.args[1:])
        instance = self._prepare_real(term.args[0], cases, in_total=True)
        masked = [
            (each.domain.name, self._cell((each.domain,), [each]))
            for each in variables
            if each.domain and each.domain.name in self.masks
        ]

        def if_present() -> q.Sum:
            masks = [q.single(q.Leaf("mask", domain, cell())) for domain, cell in masked]
            return q.quotient([*masks, instance()], [])

        return lambda: q.add(*[if_present() for _ in self._bindings(variables)])

    def _named_objects(self, body: f.Formula) -> list[tuple[Domain | None, f.Term]]:
        """The objects that are written as arguments, each once."""
        named: dict[tuple[str, f.Term], tuple[Domain | None, f.Term]] = {}
        for call in (term for term in f.walk(body) if type(term) is f.Call):
            name, known = call.args[0].name, self.vocabulary
            declared = known.concepts.get(name) or known.numbers[name]
            for domain, argument in zip(declared.domains, call.args[1:], strict=True):
                if type(argument) is not f.Variable:
                    named.setdefault((domain.name, argument), (domain, argument))
        return list(named.values())


def _ranging(variables: tuple[f.Variable, ...]) -> tuple[f.Variable, ...]:
    """Without those that only stand for the input."""
    return tuple([variable for variable in variables if variable.values])


def _compares_with_a_name(term: f.Term) -> bool:
    return type(term) is f.Eq and type(term.args[1]) is f.Constant


def _one_given_concept(term: f.Term, vocabulary: Vocabulary) -> Concept | None:
    """The given concept that a term reads or tests, if it reads no other atom."""
    read = [concept for concept in map(vocabulary.concept_of, f.walk(term)) if concept]
    is_plain = type(term) is f.Indicator or vocabulary.concept_of(term) is not None
    if not is_plain or len(set(read)) != 1 or not read[0].given:
        return None
    return None if any(type(part) in _QUANTIFIERS for part in f.walk(term)) else read[0]


def _apply(
    operator: Callable[..., Shape], left: Evaluate, right: Evaluate | None = None
) -> Evaluate:
    if right is None:
        return lambda: operator(left())
    return lambda: operator(left(), right())
