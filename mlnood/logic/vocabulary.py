"""What declarations declare: domains, concepts, numbers and definitions."""

import math
import re
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path

from sympy import Float, Rational, Symbol

from mlnood.errors import did_you_mean
from mlnood.logic import formula as f
from mlnood.logic import limits
from mlnood.logic import syntax as s
from mlnood.logic.printing import show_declaration
from mlnood.logic.source import Mistake, Source
from mlnood.schema import ANY_BOX, BOOLEAN, OTHER, Concept, Domain, LookupTable, Number, Value

_WHOLE = re.compile(rf"0|-?[1-9][0-9]{{0,{limits.DIGITS - 1}}}")
_NOT_A_LIST = {
    **dict.fromkeys(["bool", "boolean"], "a concept declared with no values is Boolean"),
    **dict.fromkeys(["number", "real", "float"], "a real value is declared as 'number NAME'"),
    "detection": "did you mean 'detections'?",
}
_ALWAYS_REAL = {f.Abs, f.Min, f.Max, f.Pow, Float, f.Measure}


def value_of(source: Source, node: s.Name | s.Number) -> Value:
    """What reads as a whole number is one, even in quotes."""
    if isinstance(node, s.Name):
        return int(node.text) if _WHOLE.fullmatch(node.text) else node.text
    if isinstance(node.value, float):
        message = f"only whole numbers of up to {limits.DIGITS} digits can stand here"
        raise Mistake(source, node.at, f"{message}; put a name in quotes, and a weight after '@'")
    return node.value


@dataclass
class Vocabulary:
    """Filled while a text is read, and never changed afterwards."""

    domains: dict[str, Domain] = field(default_factory=dict)
    concepts: dict[str, Concept] = field(default_factory=dict)
    numbers: dict[str, Number] = field(default_factory=dict)
    flags: dict[str, Domain] = field(default_factory=dict)  # each with the names of its concepts
    lookups: dict[str, LookupTable] = field(default_factory=dict)
    defines: dict[str, tuple[Source, s.DefineLine]] = field(default_factory=dict)
    positions: dict[str, dict[Value, int]] = field(default_factory=dict)  # of a domain's objects
    first_atom: dict[str, int] = field(default_factory=dict)  # of each concept
    constants: set[Value] = field(default_factory=set)  # every object and value
    declarations: list[tuple[Source, s.Declaration]] = field(default_factory=list)  # in order
    broken: set[str] = field(default_factory=set)  # names whose declarations have mistakes
    places: dict[str, str] = field(default_factory=dict)  # "file:line" of each concept and number
    files: tuple[Path, ...] = ()  # that were read
    atoms: int = 0  # of the concepts
    number_cells: int = 0
    value_count: int = 0  # of values and objects, over all declarations

    def copy(self) -> "Vocabulary":
        """One that can take further declarations, while this one stays as it is."""
        return Vocabulary(**{key: copy(value) for key, value in vars(self).items()})

    def without(self, names: set[str]) -> "Vocabulary":
        """A concept or number stays all the same if it is a flag, or another line names it."""
        needed = {name for _, line in self.declarations for name in _names_used(line)}
        smaller = Vocabulary(files=self.files)
        for source, line in self.declarations:
            is_plain = isinstance(line, s.ConceptLine | s.NumberLine)
            if not is_plain or line.name.text not in names or line.name.text in needed:
                smaller.declare(source, line)
        return smaller

    @property
    def detections(self) -> Domain | None:
        return next((domain for domain in self.domains.values() if domain.detections), None)

    def declared(self, name: str) -> Concept | Number | LookupTable | s.DefineLine | None:
        """The concept, number or definition of this name. Those share one set of names."""
        if name in self.defines:
            return self.defines[name][1]
        return self.concepts.get(name) or self.numbers.get(name) or self.lookups.get(name)

    def declares(self, name: str) -> bool:
        return self.declared(name) is not None

    def names(self) -> list[str]:
        return [*self.concepts, *self.numbers, *self.defines, *self.lookups]

    def concept_of(self, term: f.Term) -> Concept | None:
        """The concept that a term reads, if that is all it does."""
        if type(term) is f.Call:
            return self.concepts.get(term.args[0].name)
        return self.concepts.get(term.name) if type(term) is Symbol else None

    def number_of(self, term: f.Term) -> Number | None:
        """The number that a term reads, if that is all it does."""
        if type(term) is f.Call:
            return self.numbers.get(term.args[0].name)
        return self.numbers.get(term.name) if type(term) is Symbol else None

    def is_real(self, term: f.Term) -> bool:
        """Whether it takes arithmetic on real numbers, and not just on whole ones."""
        kind = type(term)
        if kind in (Symbol, f.Constant):  # by far the commonest case
            return kind is Symbol and term.name in self.numbers
        if kind in (f.Add, f.Mul, f.DefinedTerm, f.Total):
            return any(map(self.is_real, term.args))
        if isinstance(term, Rational):
            return term.q != 1
        return kind in _ALWAYS_REAL or self.number_of(term) is not None

    def lines(self) -> list[str]:
        declared = [
            *map(show_declaration, self.domains.values()),
            *(show_declaration(each) for each in self.concepts.values() if _has_own_line(each)),
            *map(show_declaration, self.numbers.values()),
            *map(show_declaration, self.lookups.values()),
        ]
        return declared + [show_declaration(line) for _, line in self.defines.values()]

    def declare(self, source: Source, line: s.Declaration) -> None:
        """Add one declaration. Repeating one exactly is harmless, so files can share them."""
        try:
            if isinstance(line, s.DomainLine):
                self._domain(source, line)
            elif isinstance(line, s.ConceptLine):
                self._concept(source, line)
            elif isinstance(line, s.NumberLine):
                self._number(source, line)
            elif isinstance(line, s.FlagsLine):
                self._flags(source, line)
            elif isinstance(line, s.LookupLine):
                self._lookup(source, line)
            elif self._is_new(source, line.name, line):
                check_variables(source, line.parameters)
                self.defines[line.name.text] = source, line
        except Mistake:
            self.broken.add(line.name.text)
            raise
        self.declarations.append((source, line))

    def _domain(self, source: Source, line: s.DomainLine) -> None:
        domain = Domain(line.name.text, self._objects(source, line))
        if domain.detections:
            self._make_room_for_detections(source, line.name, domain)
        if self.domains.setdefault(domain.name, domain) != domain:
            message = f"domain '{domain.name}' is already declared with other objects"
            raise Mistake(source, line.name.at, message)
        self.positions[domain.name] = {item: i for i, item in enumerate(domain.objects)}
        self.constants.update(domain.objects)

    def _make_room_for_detections(self, source: Source, name: s.Name, domain: Domain) -> None:
        if self.detections not in (None, domain):
            message = "only one domain can hold detections; tell them apart by a concept"
            raise Mistake(source, name.at, message)
        declared: list[Concept | Number] = [*self.concepts.values(), *self.numbers.values()]
        if any(each.domains not in ((), (domain,)) for each in declared):
            message = "detections cannot join concepts that take the objects of another domain"
            raise Mistake(source, name.at, message)

    def _objects(self, source: Source, line: s.DomainLine) -> tuple[Value, ...]:
        word = line.objects.text if isinstance(line.objects, s.Name) else None
        if word == "detections" and word not in self.domains:
            return (ANY_BOX,)
        return self._counted_choices(source, line.objects)

    def _concept(self, source: Source, line: s.ConceptLine) -> None:
        domains, choices = self._argument_domains(source, line), line.values
        is_open = False
        if isinstance(choices, s.Listing):
            is_open, choices = choices.open, choices._replace(open=False)
        elif choices and choices.text in self.concepts and choices.text not in self.domains:
            is_open = self.concepts[choices.text].open
        values = self._counted_choices(source, choices) if choices else BOOLEAN
        if ANY_BOX in values:
            raise Mistake(source, line.name.at, "detections cannot be the values of a concept")
        if is_open and OTHER not in values:
            values = (*values, OTHER)
        concept = Concept(line.name.text, values, domains, given=line.given, open=is_open)
        if self._is_new(source, line.name, concept):
            self._add_concept(source, line.name, concept)

    def _add_concept(self, source: Source, name: s.Name, concept: Concept) -> None:
        self._make_room(source, name, concept)
        self.concepts[name.text], self.first_atom[name.text] = concept, self.atoms
        self.atoms += math.prod(concept.shape)
        self.constants.update(() if concept.boolean else concept.values)

    def _number(self, source: Source, line: s.NumberLine) -> None:
        number = Number(line.name.text, self._argument_domains(source, line), line.given)
        if self._is_new(source, line.name, number):
            self._make_room(source, line.name, number)
            self.numbers[number.name] = number
            self.number_cells += math.prod(number.shape)

    def _flags(self, source: Source, line: s.FlagsLine) -> None:
        group = Domain(line.name.text, self._counted_choices(source, line.concepts))
        if self.flags.get(group.name) == group:
            return
        if group.name in self.flags or group.name in self.domains or self.declares(group.name):
            raise Mistake(source, line.name.at, f"'{group.name}' is already declared")
        for name in group.objects:
            if not isinstance(name, str):
                raise Mistake(source, line.concepts.at, f"a flag needs a name, and {name} is none")
            if self.declares(name) or name == group.name:
                raise Mistake(source, line.concepts.at, f"the flag '{name}' is already declared")
        self.flags[group.name] = group
        for name in map(str, group.objects):
            self._add_concept(source, s.Name(name, line.name.at), Concept(name, flags=group))

    def _lookup(self, source: Source, line: s.LookupLine) -> None:
        table: dict[Value, Value] = {}
        for key_node, result_node in line.pairs:
            key, result = value_of(source, key_node), value_of(source, result_node)
            if table.setdefault(key, result) != result:
                message = f"'{key}' is given two results: '{table[key]}' and '{result}'"
                raise Mistake(source, key_node.at, message)
        results = tuple(dict.fromkeys(table.values()))
        lookup = LookupTable(line.name.text, line.parameter.text, table, results)
        if self._is_new(source, line.name, lookup):
            self._count_values(source, line.name.at, len(table))
            self.lookups[lookup.name] = lookup
            self.constants.update(table, results)

    def _argument_domains(
        self, source: Source, line: s.ConceptLine | s.NumberLine
    ) -> tuple[Domain, ...]:
        for domain in line.domains:
            if domain.text not in self.domains:
                advice = f"declare it with 'domain {s.show(domain)}: {{...}}'"
                raise self.unknown(source, domain, "domain", self.domains, advice)
        domains, boxes = tuple(self.domains[each.text] for each in line.domains), self.detections
        if boxes and domains not in ((), (boxes,)):
            message = f"beside detections, '{line.name.text}' takes one {boxes.name} or no argument"
            raise Mistake(source, line.name.at, message)
        return domains

    def _make_room(self, source: Source, name: s.Name, declared: Concept | Number) -> None:
        if name.text.endswith("_mask") and name.text.removesuffix("_mask") in self.domains:
            message = f"'{name.text}' is the column that says which objects are present"
            raise Mistake(source, name.at, f"{message}; give this concept another name")
        if self.atoms + self.number_cells + math.prod(declared.shape) > limits.ATOMS:
            message = f"with '{name.text}' a world has more atoms than the limit"
            raise Mistake(source, name.at, f"{message} of {limits.ATOMS:,}")
        self.places[name.text] = source.where(name.at)

    def _counted_choices(self, source: Source, node: s.Choices) -> tuple[Value, ...]:
        values = self.choices(source, node)
        self._count_values(source, node.at, len(values))
        return values

    def _count_values(self, source: Source, at: int, count: int) -> None:
        self.value_count += count
        if self.value_count > limits.ALL_VALUES:
            message = f"the declarations list more values than the limit of {limits.ALL_VALUES:,}"
            raise Mistake(source, at, message)

    def _is_new(
        self, source: Source, name: s.Name, declared: Concept | Number | LookupTable | s.DefineLine
    ) -> bool:
        """False if it repeats an earlier declaration exactly; any other clash is a mistake."""
        if name.text in self.flags:
            earlier = f"flags {s.show(name)}"
        elif namesake := self.declared(name.text):
            earlier = show_declaration(namesake)
        else:
            return True
        if earlier != show_declaration(declared):
            raise Mistake(source, name.at, f"'{name.text}' is already declared: {earlier[:200]}")
        return False

    def choices(self, source: Source, node: s.Choices) -> tuple[Value, ...]:
        """The members of a list or range, or of what a name stands for."""
        if isinstance(node, s.Name):
            return self._named_choices(source, node)
        if node.open:
            raise Mistake(source, node.at, "only the values of a concept can end in '...'")
        found: dict[Value, None] = {}
        for item in node.items:
            values: range | list[Value]
            if isinstance(item, s.Span):
                first, last = (int(value_of(source, end)) for end in item)
                at, values = item.first.at, range(first, last + 1)
                if not values:
                    raise Mistake(source, at, f"this range is empty; did you mean {last}..{first}?")
            else:
                at, values = item.at, [value_of(source, item)]
            if len(found) + len(values) > limits.VALUES:
                raise Mistake(
                    source, at, f"this is more values than the limit of {limits.VALUES:,}"
                )
            for value in values:
                if value in found:
                    raise Mistake(source, at, f"'{value}' is listed twice (names ignore case)")
                found[value] = None
        return tuple(found)

    def _named_choices(self, source: Source, name: s.Name) -> tuple[Value, ...]:
        """A domain's objects, the names of some flags, a table's results or a concept's values."""
        if domain := self.domains.get(name.text) or self.flags.get(name.text):
            return domain.objects
        if name.text in self.lookups:
            return self.lookups[name.text].results
        if name.text in self.numbers:
            raise Mistake(source, name.at, f"'{name.text}' is a number: it has no list of values")
        if name.text not in self.concepts:
            advice = _NOT_A_LIST.get(name.text, "a list goes in braces, as in {red, blue}")
            if name.text.endswith((".txt", ".csv", ".tsv")):
                advice = f"to read names from a file, write: from {s.show(name)}"
            raise self.unknown(source, name, "domain", [*self.domains, *self.concepts], advice)
        if self.concepts[name.text].boolean:
            raise Mistake(source, name.at, f"'{name.text}' is Boolean: it has no list of values")
        return self.concepts[name.text].values

    def unknown(
        self, source: Source, name: s.Name, what: str, known: Iterable[str], advice: str
    ) -> Mistake:
        if name.text in self.broken:
            return Mistake(source, name.at)
        hint = did_you_mean(name.text, known) or f"; {advice}"
        return Mistake(source, name.at, f"unknown {what} '{name.text}'{hint}")


def _has_own_line(concept: Concept) -> bool:
    """The first of some flags stands for them all."""
    return not concept.flags or concept.flags.objects[0] == concept.name


def _names_used(line: s.Declaration) -> Iterator[str]:
    """Those in a definition, or the one whose values a declaration takes as its own."""
    match line:
        case s.DefineLine(body=body):
            yield from s.names_in(body)
        case s.ConceptLine(values=s.Name(text)) | s.FlagsLine(concepts=s.Name(text)):
            yield text


def check_variables(source: Source, variables: Iterable[s.Name]) -> None:
    seen = set()
    for name in variables:
        if s.show(name) != name.text:
            raise Mistake(source, name.at, "a variable needs a plain name, without quotes")
        if name.text in seen:
            raise Mistake(source, name.at, f"the variable '{name.text}' is listed twice")
        seen.add(name.text)
