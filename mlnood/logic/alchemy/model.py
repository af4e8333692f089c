"""The types and predicates of an Alchemy model, and the declarations that they become."""

from itertools import chain, count
from typing import NamedTuple

from mlnood.checks import check_choice
from mlnood.errors import RuleError, did_you_mean
from mlnood.logic import limits
from mlnood.logic import syntax as s
from mlnood.logic.alchemy.parser import UNKNOWN, Statement
from mlnood.logic.printing import show_values
from mlnood.logic.source import Mistake, Source
from mlnood.logic.vocabulary import Vocabulary, value_of
from mlnood.schema import Value

_BUILT_IN = {"greaterThan", "lessThan", "greaterThanEq", "lessThanEq", "substr", "succ"}


class Predicate(NamedTuple):
    name: str
    types: tuple[str, ...]
    value: int | None  # which argument is marked "!", and so becomes the concept's value


def is_variable(node: s.Node) -> bool:
    if not isinstance(node, s.Name) or node.quoted:
        return False
    return node.text[0].islower() or node.text[0] == "?"


def bare(node: s.Node) -> s.Node:
    """Without its mark: the `!` of a negation or of a declaration, or the `+` of a template."""
    return node.operand if isinstance(node, s.Unary) else node


class Model:
    """The types and predicates met so far. A type gains every constant that is used as one."""

    def __init__(self) -> None:
        self.types: dict[str, dict[Value, None]] = {}
        self.declared: dict[str, set[Value]] = {}  # the constants in the .mln file
        self.predicates: dict[str, Predicate] = {}
        self._spellings: dict[tuple[str, str], str] = {}
        self.constant_names: dict[str, dict[str, str]] = {}  # by type, and then as written
        self._in_ranges = 0  # how many constants the ranges have held
        self.input: str | None = None  # the type whose objects are the rows
        self.closed: set[str] = set()  # concepts that are always observed, and so become `given`
        self.open: set[str] = set()  # concepts whose unlisted atoms are unknown, and not false

    def _folded(self, source: Source, kind: str, name: s.Name) -> str:
        key = name.text.casefold()
        if (other := self._spellings.setdefault((kind, key), name.text)) != name.text:
            message = f"'{name.text}' and '{other}' differ only in case, which rules ignore"
            raise Mistake(source, name.at, message)
        return key

    def constant(self, source: Source, kind: str, node: s.Node) -> Value:
        if isinstance(node, s.Name):
            node = node._replace(text=self._constant_name(kind, node.text))
        if not isinstance(node, s.Name | s.Number):
            raise Mistake(source, node.at, "a constant must stand here")
        value = value_of(source, node)
        self.types[kind][value] = None
        return value

    def _constant_name(self, kind: str, text: str) -> str:
        """Rules ignore case, so a constant that differs from another only by that gets a number."""
        names = self.constant_names.setdefault(kind, {})
        if text not in names:
            options = (f"{text}_{n}" if n > 1 else text for n in count(1))
            names[text] = next(x for x in map(str.casefold, options) if x not in self.types[kind])
        return names[text]

    def renamed(self) -> dict[str, str]:
        pairs = (pair for names in self.constant_names.values() for pair in names.items())
        return {text: name for text, name in pairs if name != text.casefold()}

    def statement(self, source: Source, statement: Statement) -> s.RuleLine | None:
        """Take in one statement of the .mln file, and hand it back if it is a formula."""
        line = statement.line
        if isinstance(line, s.DomainLine):
            self.add_constants(source, line)
            return None
        if line.weight == UNKNOWN:
            raise Mistake(source, line.at, "'?' marks unknown evidence, and belongs in a .db file")
        atom = line.formula
        name = atom.name if isinstance(atom, s.Call) else atom
        if line.weight is None and isinstance(name, s.Name) and name.text not in self.predicates:
            self._declare(source, name, s.children(atom))
            if statement.closed:
                self.closed.add(self.predicates[name.text].name)
            return None
        if statement.closed:
            message = "the importer does not support the * operator in a formula"
            raise Mistake(source, line.at, message)
        for node in chain.from_iterable(s.levels(atom)):
            if isinstance(node, s.Call):
                self._add_constants_of(source, node)
        return line

    def _add_constants_of(self, source: Source, atom: s.Call) -> None:
        for kind, argument in zip(self.predicate(source, atom).types, atom.arguments, strict=True):
            if not is_variable(bare(argument)):
                self.constant(source, kind, argument)

    def add_constants(self, source: Source, line: s.DomainLine) -> tuple[str, list[Value]]:
        """Take in a list of constants, and return its type and its members."""
        members: list[Value] = []
        kind = self._folded(source, "type", line.name)
        constants = self.types.setdefault(kind, {})
        for item in line.objects.items if isinstance(line.objects, s.Listing) else ():
            if isinstance(item, s.Span):
                numbers = Vocabulary().choices(source, s.Listing((item,), 0))
                constants.update(dict.fromkeys(numbers))
                members += numbers
                self._in_ranges += len(numbers)
            else:
                members.append(self.constant(source, kind, item))
            if self._in_ranges > limits.ALL_VALUES:
                message = f"the ranges hold more constants than the limit of {limits.ALL_VALUES:,}"
                raise Mistake(source, line.name.at, message)
        return kind, members

    def _declare(self, source: Source, name: s.Name, arguments: tuple[s.Node, ...]) -> None:
        marked = [i for i, node in enumerate(arguments) if isinstance(node, s.Unary)]
        types = []
        for node in arguments:
            kind, is_template = bare(node), isinstance(node, s.Unary) and node.operator == "+"
            if not isinstance(kind, s.Name) or is_template:
                message = f"'{name.text}' is not declared yet, so its arguments must be types"
                raise Mistake(source, node.at, message)
            types.append(self._folded(source, "type", kind))
            self.types.setdefault(types[-1], {})
        if marked[1:]:
            message = "the importer does not support more than one '!' in a predicate"
            raise Mistake(source, arguments[marked[1]].at, message)
        concept = self._folded(source, "predicate", name)
        self.predicates[name.text] = Predicate(concept, tuple(types), marked[0] if marked else None)

    def predicate(self, source: Source, atom: s.Call | s.Name) -> Predicate:
        name = atom.name.text if isinstance(atom, s.Call) else atom.text
        found, given = self.predicates.get(name), len(s.children(atom))
        if found is None and name in _BUILT_IN:
            message = f"the importer does not support built-in predicates such as {name}"
        elif found is None:
            message = f"the predicate '{name}' is not declared{did_you_mean(name, self.predicates)}"
        elif given != len(found.types):
            message = f"'{name}' takes ({', '.join(found.types)}), but is given {given} arguments"
        else:
            return found
        raise Mistake(source, atom.at, message)

    def choose_open(self, asked: set[str], listed: set[str], unknown: set[str]) -> None:
        """Decide what it means that the evidence leaves an atom out, as the file's own tool does.

        With any `*`, all other predicates are open, as in Tuffy. Else a query opens what it asks
        for and what the evidence never lists, as in Alchemy. With neither, such atoms are false.
        """
        if clash := asked & self.closed:
            raise RuleError(f"'{min(clash)}' is closed by its *, so there is nothing to ask of it")
        concepts = {predicate.name for predicate in self.predicates.values()}
        if self.closed:
            self.open = concepts - self.closed
        elif asked:
            self.open = asked | (concepts - listed)
            valued = {p.name for p in self.predicates.values() if p.value is not None}
            self.closed = concepts - self.open - valued - unknown

    def choose_input(self, rows: str | None) -> None:
        """Without `rows`, a type that has no constants at all can only be the input."""
        empty = [kind for kind, constants in self.types.items() if not constants]
        if rows is not None:
            check_choice("type", rows.casefold(), self.types)
            self.input = rows.casefold()
        elif len(empty) == 1:
            self.input = empty[0]
        for name, types, value in self.predicates.values():
            for index, kind in enumerate(types):
                is_row = kind == self.input and types.count(kind) == 1 and index != value
                if not is_row and kind in empty:
                    advice = f"list them, as in '{kind} = {{A, B}}', or give evidence"
                    raise RuleError(f"the type '{kind}' has no constants; {advice}")
                if not is_row and kind == self.input:
                    raise RuleError(f"'{kind}' cannot give the rows, since '{name}' relates them")

    def axes(self, predicate: Predicate) -> list[int]:
        """The arguments that stay arguments: neither the input nor the value."""
        types, value = predicate.types, predicate.value
        return [i for i, kind in enumerate(types) if kind != self.input and i != value]

    def declarations(self) -> list[str]:
        lines = [
            f"domain {s.quote(kind)}: {show_values(tuple(constants))}"
            for kind, constants in self.types.items()
            if constants and kind != self.input
        ]
        for predicate in self.predicates.values():
            name, types, value = predicate
            domains = ", ".join(s.quote(types[i]) for i in self.axes(predicate))
            arguments = f"({domains})" if domains else ""
            values = "" if value is None else f": {s.quote(types[value])}"
            keyword = "given" if name in self.closed else "concept"
            lines.append(f"{keyword} {s.quote(name)}{arguments}{values}")
        return lines
