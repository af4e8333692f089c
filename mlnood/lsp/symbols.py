"""Where each name is declared and used, found by walking the syntax trees."""

from collections.abc import Container, Iterable, Iterator
from typing import Literal, NamedTuple

from mlnood.logic import syntax as s
from mlnood.logic.reader import Reader
from mlnood.logic.source import Source
from mlnood.logic.vocabulary import Vocabulary
from mlnood.schema import Value

# A "name" is a concept, a number or a definition. A "value" is also a domain's object. Values that
# are spelt alike are one symbol, because concepts compare by the names of their values.
Kind = Literal["name", "domain", "value", "variable", "rule"]


class Symbol(NamedTuple):
    kind: Kind
    name: str
    statement: tuple[str, int] | None = None  # the file and place that a variable belongs to


class Use(NamedTuple):
    symbol: Symbol
    source: Source
    at: int
    declares: bool


def uses(reader: Reader) -> Iterator[Use]:
    for source, line in reader.statements:
        yield from _Walk(reader.vocabulary, source).statement(line)


class _Walk:
    """Through one statement. It reads a name as `logic/resolve.py` does, but refuses nothing."""

    def __init__(self, vocabulary: Vocabulary, source: Source) -> None:
        self._known, self._source = vocabulary, source
        self._place = 0

    def statement(self, line: s.Statement) -> Iterator[Use]:
        match line:
            case s.RuleLine():
                self._place = line.at
                if line.name:
                    yield self._use("rule", line.name, declares=True)
                yield from self._binders(line.each, set())
                yield from self._node(line.formula, {binder.name.text for binder in line.each})
            case s.ExampleLine():
                yield self._use("rule", line.rule)
                yield from self._choices(s.Listing(line.instance, line.at), set())
                for fact in line.facts:
                    yield from self._fact(fact)
            case s.DefineLine():
                self._place = line.name.at
                yield self._use("name", line.name, declares=True)
                yield from self._declared("variable", line.parameters)
                yield from self._node(line.body, {name.text for name in line.parameters})
            case s.LookupLine():
                yield self._use("name", line.name, declares=True)
                yield from self._declared("value", (side for pair in line.pairs for side in pair))
            case s.DomainLine():
                yield self._use("domain", line.name, declares=True)
                yield from self._members("value", line.objects)
            case s.FlagsLine():
                yield self._use("domain", line.name, declares=True)
                yield from self._members("name", line.concepts)
            case s.ConceptLine() | s.NumberLine():
                yield self._use("name", line.name, declares=True)
                yield from (self._use("domain", domain) for domain in line.domains)
                if isinstance(line, s.ConceptLine):
                    yield from self._members("value", line.values)

    def _use(self, kind: Kind, name: s.Name, declares: bool = False) -> Use:
        statement = (self._source.name, self._place) if kind == "variable" else None
        return Use(Symbol(kind, name.text, statement), self._source, name.at, declares)

    def _fact(self, fact: s.Fact) -> Iterator[Use]:
        if self._known.declares(fact.name.text):
            yield self._use("name", fact.name)
        items = [*fact.objects, fact.value] if values(self._known, fact.name.text) else fact.objects
        for item in items:
            if isinstance(item, s.Name) and item.text in self._known.constants:
                yield self._use("value", item)

    def _declared(self, kind: Kind, items: Iterable[object]) -> Iterator[Use]:
        return (self._use(kind, item, True) for item in items if isinstance(item, s.Name))

    def _members(self, kind: Kind, choices: s.Choices | None) -> Iterator[Use]:
        if isinstance(choices, s.Listing):
            yield from self._declared(kind, choices.items)
        elif isinstance(choices, s.Name):
            yield from self._choices(choices, set())

    def _binders(self, binders: tuple[s.Binder, ...], bound: set[str]) -> Iterator[Use]:
        for name, choices in binders:
            yield self._use("variable", name, declares=True)
            if choices:
                yield from self._choices(choices, bound)

    def _choices(self, choices: s.Choices, bound: set[str]) -> Iterator[Use]:
        if isinstance(choices, s.Listing):
            for item in choices.items:
                if isinstance(item, s.Name):
                    yield from self._name(item, bound, item.text in self._known.constants)
        elif choices.text in self._known.domains or choices.text in self._known.flags:
            yield self._use("domain", choices)
        else:
            yield from self._name(choices, bound)

    def _name(self, name: s.Name, bound: set[str], is_value: bool = False) -> Iterator[Use]:
        if name.text in bound and not name.quoted:
            yield self._use("variable", name)
        elif self._known.declares(name.text) and not is_value:
            yield self._use("name", name)
        elif name.text in self._known.constants:
            yield self._use("value", name)
        elif s.VARIABLE.fullmatch(name.text):
            yield self._use("variable", name)

    def _node(self, node: s.Node, bound: set[str]) -> Iterator[Use]:
        match node:
            case s.Name():
                yield from self._name(node, bound)
            case s.Call(name, arguments):
                yield from self._name(name, bound)
                for index, argument in enumerate(arguments):
                    domain = objects(self._known, name.text, index)
                    yield from self._operand(argument, bound, domain)
            case s.Chain(operators, operands) if {"=", "!="} & set(operators):
                expected = {value for side in operands for value in self._values(side)}
                for operand in operands:
                    yield from self._operand(operand, bound, expected)
            case s.Member(operand, choices):
                yield from self._node(operand, bound)
                yield from self._choices(choices, bound)
            case _:
                if isinstance(node, s.Quantified):
                    yield from self._binders(node.binders, bound)
                    bound = bound | {binder.name.text for binder in node.binders}
                for child in s.children(node):
                    yield from self._node(child, bound)

    def _operand(self, node: s.Node, bound: set[str], expected: Container[Value]) -> Iterator[Use]:
        """Where some values are expected, a name is first of all one of them."""
        if isinstance(node, s.Name):
            return self._name(node, bound, node.text in expected)
        return self._node(node, bound)

    def _values(self, node: s.Node) -> tuple[Value, ...]:
        name = node.name if isinstance(node, s.Call) else node
        return values(self._known, name.text) if isinstance(name, s.Name) else ()


def values(known: Vocabulary, name: str) -> tuple[Value, ...]:
    """Those of a concept that is not Boolean, or the results of a table."""
    if lookup := known.lookups.get(name):
        return lookup.results
    concept = known.concepts.get(name)
    return concept.values if concept and not concept.boolean else ()


def objects(known: Vocabulary, name: str, argument: int) -> tuple[Value, ...]:
    """Those that a concept or a number takes as this argument."""
    declared = known.concepts.get(name) or known.numbers.get(name)
    if declared is None or argument >= len(declared.domains):
        return ()
    return declared.domains[argument].objects
