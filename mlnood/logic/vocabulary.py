"""What declarations declare: domains, concepts and definitions."""

import math
import re
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from sympy import Symbol

from mlnood.errors import did_you_mean
from mlnood.logic import limits
from mlnood.logic import syntax as s
from mlnood.logic.formula import Call, Term
from mlnood.logic.source import Mistake, Source
from mlnood.schema import BOOLEAN, Concept, Domain, Value

_WHOLE = re.compile(rf"0|-?[1-9][0-9]{{0,{limits.DIGITS - 1}}}")


def value_of(source: Source, node: s.Name | s.Number) -> Value:
    """What reads as a whole number is one, even in quotes."""
    if isinstance(node, s.Name):
        return int(node.text) if _WHOLE.fullmatch(node.text) else node.text
    if isinstance(node.value, float):
        message = f"only whole numbers of up to {limits.DIGITS} digits can stand here"
        raise Mistake(source, node.at, f"{message}; put a name in quotes, and a weight after '@'")
    return node.value


def show_values(values: tuple[Value, ...]) -> str:
    steps = (type(a) is int and b == a + 1 for a, b in pairwise(values))
    if len(values) > 2 and all(steps):
        return f"{values[0]}..{values[-1]}"
    return "{" + ", ".join(map(s.quote, values)) + "}"


def show_concept(concept: Concept) -> str:
    """The line that declares `concept`."""
    domains = ", ".join(s.quote(domain.name) for domain in concept.domains)
    values = "" if concept.boolean else f": {show_values(concept.values)}"
    return f"concept {s.quote(concept.name)}{f'({domains})' if domains else ''}{values}"


def show_domain(domain: Domain) -> str:
    return f"domain {s.quote(domain.name)}: {show_values(domain.objects)}"


def show_define(line: s.DefineLine) -> str:
    parameters = f"({', '.join(map(s.show, line.parameters))})" if line.parameters else ""
    return f"define {s.show(line.name)}{parameters} = {s.show(line.body)}"


@dataclass
class Vocabulary:
    """Filled while a text is read, and never changed afterwards."""

    domains: dict[str, Domain] = field(default_factory=dict)
    concepts: dict[str, Concept] = field(default_factory=dict)
    defines: dict[str, tuple[Source, s.DefineLine]] = field(default_factory=dict)
    positions: dict[str, dict[Value, int]] = field(default_factory=dict)  # of a domain's objects
    first_atom: dict[str, int] = field(default_factory=dict)  # of each concept
    constants: set[Value] = field(default_factory=set)  # every object and value
    declarations: list[tuple[Source, s.Declaration]] = field(default_factory=list)  # in order
    broken: set[str] = field(default_factory=set)  # names whose declarations have mistakes
    places: dict[str, str] = field(default_factory=dict)  # "file:line" of each concept
    files: tuple[Path, ...] = ()  # that were read
    atoms: int = 0
    value_count: int = 0  # of values and objects, over all declarations

    def copy(self) -> "Vocabulary":
        """One that can take further declarations, while this one stays as it is."""
        return Vocabulary(**{key: copy(value) for key, value in vars(self).items()})

    def concept_of(self, term: Term) -> Concept | None:
        """The concept that a term reads, if that is all it does."""
        if type(term) is Call:
            return self.concepts[term.args[0].name]
        return self.concepts[term.name] if type(term) is Symbol else None

    def lines(self) -> list[str]:
        return [
            *map(show_domain, self.domains.values()),
            *map(show_concept, self.concepts.values()),
            *(show_define(line) for _, line in self.defines.values()),
        ]

    def declare(self, source: Source, line: s.Declaration) -> None:
        """Add one declaration. Repeating one exactly is harmless, so files can share them."""
        try:
            if isinstance(line, s.DomainLine):
                self._domain(source, line)
            elif isinstance(line, s.ConceptLine):
                self._concept(source, line)
            elif self._is_new(source, line.name, show_define(line)):
                check_variables(source, line.parameters)
                self.defines[line.name.text] = source, line
        except Mistake:
            self.broken.add(line.name.text)
            raise
        self.declarations.append((source, line))

    def _domain(self, source: Source, line: s.DomainLine) -> None:
        domain = Domain(line.name.text, self._counted_choices(source, line.objects))
        if self.domains.setdefault(domain.name, domain) != domain:
            message = f"domain '{domain.name}' is already declared with other objects"
            raise Mistake(source, line.name.at, message)
        self.positions[domain.name] = {item: i for i, item in enumerate(domain.objects)}
        self.constants.update(domain.objects)

    def _concept(self, source: Source, line: s.ConceptLine) -> None:
        name = line.name
        for domain in line.domains:
            if domain.text not in self.domains:
                advice = f"declare it with 'domain {s.show(domain)}: {{...}}'"
                raise self.unknown(source, domain, "domain", self.domains, advice)
        domains = tuple(self.domains[domain.text] for domain in line.domains)
        values = self._counted_choices(source, line.values) if line.values else BOOLEAN
        concept = Concept(name.text, values, domains)
        if name.text.endswith("_mask") and name.text.removesuffix("_mask") in self.domains:
            message = f"'{name.text}' is the column that says which objects are present"
            raise Mistake(source, name.at, f"{message}; give this concept another name")
        if not self._is_new(source, name, show_concept(concept)):
            return
        if self.atoms + math.prod(concept.shape) > limits.ATOMS:
            message = f"with '{name.text}' a world has more atoms than the limit"
            raise Mistake(source, name.at, f"{message} of {limits.ATOMS:,}")
        self.concepts[name.text], self.first_atom[name.text] = concept, self.atoms
        self.places[name.text] = source.where(name.at)
        self.atoms += math.prod(concept.shape)
        self.constants.update(() if concept.boolean else values)

    def _counted_choices(self, source: Source, node: s.Choices) -> tuple[Value, ...]:
        values = self.choices(source, node)
        self.value_count += len(values)
        if self.value_count > limits.ALL_VALUES:
            message = f"the declarations list more values than the limit of {limits.ALL_VALUES:,}"
            raise Mistake(source, node.at, message)
        return values

    def _is_new(self, source: Source, name: s.Name, declaration: str) -> bool:
        if name.text in self.concepts:
            earlier = show_concept(self.concepts[name.text])
        elif name.text in self.defines:
            earlier = show_define(self.defines[name.text][1])
        else:
            return True
        if earlier != declaration:
            raise Mistake(source, name.at, f"'{name.text}' is already declared: {earlier[:200]}")
        return False

    def choices(self, source: Source, node: s.Choices) -> tuple[Value, ...]:
        """The members of a list or range, a domain's objects, or a concept's values."""
        if isinstance(node, s.Name):
            if node.text in self.domains:
                return self.domains[node.text].objects
            if node.text not in self.concepts:
                advice = "a list of values goes in braces, as in {red, blue}"
                if node.text in ("bool", "boolean"):
                    advice = "a concept declared with no values is Boolean"
                raise self.unknown(source, node, "domain", [*self.domains, *self.concepts], advice)
            if self.concepts[node.text].boolean:
                raise Mistake(
                    source, node.at, f"'{node.text}' is Boolean: it has no list of values"
                )
            return self.concepts[node.text].values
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

    def unknown(
        self, source: Source, name: s.Name, what: str, known: Iterable[str], advice: str
    ) -> Mistake:
        if name.text in self.broken:
            return Mistake(source, name.at)
        hint = did_you_mean(name.text, known) or f"; {advice}"
        return Mistake(source, name.at, f"unknown {what} '{name.text}'{hint}")


def check_variables(source: Source, variables: Iterable[s.Name]) -> None:
    seen = set()
    for name in variables:
        if s.show(name) != name.text:
            raise Mistake(source, name.at, "a variable needs a plain name, without quotes")
        if name.text in seen:
            raise Mistake(source, name.at, f"the variable '{name.text}' is listed twice")
        seen.add(name.text)
