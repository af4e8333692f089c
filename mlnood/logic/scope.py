"""The variables of a formula: where each is bound, what it ranges over, and whether it fits."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from mlnood.display import listing
from mlnood.errors import did_you_mean
from mlnood.logic import syntax as s
from mlnood.logic.formula import Lookup, Term, Variable, constant, value_in, written_out
from mlnood.logic.source import Mistake, Source
from mlnood.logic.vocabulary import Vocabulary, value_of
from mlnood.schema import OTHER, Domain, Value


class Scope(NamedTuple):
    source: Source
    # A definition's parameter stands for the caller's argument, which is resolved where it is used.
    names: dict[str, "Variable | tuple[s.Node, Scope]"]
    defines: tuple[str, ...] = ()  # being expanded

    def error(self, node: s.Node | s.Listing, message: str) -> Mistake:
        return Mistake(self.source, node.at, message)

    def follow(self, node: s.Node) -> tuple[s.Node, "Scope"]:
        """A parameter's argument with the scope that it was written in, or else `node` itself."""
        if self.defines and isinstance(node, s.Name) and not node.quoted:
            meaning = self.names.get(node.text)
            if isinstance(meaning, tuple):
                return meaning
        return node, self

    def bound(self, node: s.Node) -> Variable | None:
        meaning = isinstance(node, s.Name) and not node.quoted and self.names.get(node.text)
        return meaning if isinstance(meaning, Variable) else None


class Variables:
    """What one formula shows of its variables. A range may show late, so some checks wait."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.free: dict[str, Variable] = {}
        self.inputs: dict[Variable, tuple[s.Node, Scope]] = {}  # x in young(x)
        self.ranged: dict[Variable, tuple[s.Node, Scope]] = {}  # those that must have a range
        self.equalities: list[tuple[Term, Term]] = []
        self.checks: list[Callable[[], None]] = []

    def find(self, node: s.Node, scope: Scope) -> Variable | None:
        """The variable that `node` is, given that it is nothing declared."""
        if variable := scope.bound(node):
            return variable
        if not isinstance(node, s.Name) or node.quoted or scope.defines:
            return None
        if node.text not in self.free and s.VARIABLE.fullmatch(node.text):
            self.free[node.text] = Variable(node.text)
            self.free[node.text].free = True
        return self.free.get(node.text)

    def values_of(self, term: Term) -> tuple[Value, ...]:
        """What a concept, a table or a variable can be; nothing for any other term."""
        term = written_out(term)
        if concept := self.vocabulary.concept_of(term):
            return concept.values
        if type(term) is Lookup:
            return self.vocabulary.lookups[term.args[1].name].results
        return term.values if isinstance(term, Variable) else ()

    def argument(self, node: s.Node, scope: Scope, domain: Domain) -> Term:
        """The object or variable that `node` is, as an argument in `domain`."""
        if not isinstance(node, s.Name | s.Number):
            advice = "for the next slot, write 't = s + 1 -> ...'"
            raise scope.error(node, f"an argument is an object or a variable; {advice}")
        objects = self.vocabulary.positions[domain.name]
        value = value_of(scope.source, node)
        if value in objects and not scope.bound(node):
            return constant(value)
        variable = self.find(node, scope)
        if variable is None:
            message = outside(value, f"an object of {domain.name}", domain.objects)
            if domain.detections:
                message = f"'{value}' is no variable, and detections have no names"
            if isinstance(value, str) and not message.endswith("?"):
                kind = "parameter of the definition" if scope.defines else "single letter"
                message += f"; a variable that no forall or exists binds must be a {kind}"
            raise scope.error(node, message)
        if variable.domain is None and all(value in objects for value in variable.values):
            variable.domain, variable.values = domain, variable.values or domain.objects
        if variable.domain is None or variable.domain.name != domain.name:
            over = variable.domain.name if variable.domain else f"{{{listing(variable.values)}}}"
            message = f"'{variable.name}' ranges over {over}, but here must be in {domain.name}"
            raise scope.error(node, message)
        return variable

    def input(self, node: s.Node, scope: Scope, owner: s.Name) -> None:
        """Take `node`, the argument of something that has none, to stand for the input."""
        if variable := self.find(node, scope):
            self.inputs.setdefault(variable, (node, scope))
        elif not (scope.defines and isinstance(node, s.Name) and s.VARIABLE.fullmatch(node.text)):
            message = f"'{owner.text}' takes no argument but a letter that stands for the input"
            if (concept := self.vocabulary.concepts.get(owner.text)) and not concept.boolean:
                message += f"; did you mean '{s.show(owner)} = {s.show(node)[:60]}'?"
            raise scope.error(node, message)

    def note_constant(self, name: s.Name, scope: Scope) -> None:
        """Note that `name` was read as a value, which is wrong if it turns out to be free."""

        def check() -> None:
            if name.text in self.free and not name.quoted and not scope.defines:
                message = f"'{name.text}' is both a declared value and a variable of this rule"
                raise scope.error(name, f"{message}; rename the variable, or bind it with forall")

        self.checks.append(check)

    def require_numbers(self, term: Term, node: s.Node, scope: Scope) -> None:
        """Refuse arithmetic on a term that can be a name."""

        def check() -> None:
            values = self.values_of(term) or [value_in(written_out(term))]
            names = [value for value in values if isinstance(value, str)]
            if not names:
                return
            message = f"'{s.show(node)[:60]}' is not a number"
            if self.values_of(term):
                message += f" (it can be '{names[0]}')"
            message += ", so it can only be compared with =, != or in"
            if names == [OTHER]:
                message += "; declare it as a number, or take the '...' out of its values"
            raise scope.error(node, message)

        self.eventually(check, term)

    def equate(self, first: Term, second: Term, node: s.Node, scope: Scope) -> None:
        """Note an equality, and refuse one that can never hold, since it is sure to be a slip."""

        def check() -> None:
            left, right = self.values_of(first), self.values_of(second)
            if left and right:
                if left is not right and set(left).isdisjoint(right):
                    values = f"{{{listing(left)}}} and {{{listing(right)}}}"
                    raise scope.error(node, f"the two sides have no value in common: {values}")
            elif known := left or right:
                value = value_in(second if left else first)
                if value not in known:
                    raise scope.error(node, outside(value, "one of the other side's values", known))

        self.equalities.append((first, second))
        self.eventually(check, first, second)

    def member(self, term: Term, node: s.Member, values: tuple[Value, ...], scope: Scope) -> None:
        """Refuse a test with `in` that lists what the term can never be."""

        def check() -> None:
            possible, what = dict.fromkeys(self.values_of(term)), s.show(node.operand)[:60]
            for item in node.choices.items if isinstance(node.choices, s.Listing) else ():
                if isinstance(item, s.Span):
                    self.require_numbers(term, node.operand, scope)
                elif possible and (value := value_of(scope.source, item)) not in possible:
                    raise scope.error(item, outside(value, f"a value of {what}", possible))
            if possible and possible.keys().isdisjoint(values):
                raise scope.error(node.choices, f"none of these is a value of {what}")

        self.checks.append(check)

    def eventually(self, check: Callable[[], None], *terms: Term) -> None:
        """Run `check` now, or once the variables among `terms` have their ranges."""
        if any(isinstance(written_out(term), Variable) for term in terms):
            self.checks.append(check)
        else:
            check()

    def finish(self) -> None:
        """Settle the ranges, now that the whole formula is read, and run the checks that waited."""
        self._infer_ranges()
        self._check_inputs()
        for variable, (node, scope) in self.ranged.items():
            if not variable.values:
                name = variable.name
                message = f"'{name}' is not declared, and nothing says what it ranges over"
                raise scope.error(node, f"{message}; bind it with '{name} in DOMAIN'")
        for check in self.checks:
            check()

    def _infer_ranges(self) -> None:
        """A bound variable that is no argument takes the range of what it is compared with."""
        links = [*self.equalities, *((second, first) for first, second in self.equalities)]
        while known := [
            pair for pair in links if _lacks_range(pair[0]) and self.values_of(pair[1])
        ]:
            for variable, term in reversed(known):  # so that the first comparison has the last word
                variable.values = self.values_of(term)
                variable.domain = term.domain if isinstance(term, Variable) else None

    def _check_inputs(self) -> None:
        for variable, (node, scope) in self.inputs.items():
            if variable.values:
                message = f"this concept takes no object, but '{variable.name}' ranges over objects"
                raise scope.error(node, f"{message}; leave it out, or declare the concept with one")
            first = next(iter(self.inputs)).name
            if variable.name != first:
                message = f"'{first}' and '{variable.name}' both stand for the one input"
                raise scope.error(node, f"{message}; for several objects, declare a domain")


def _lacks_range(term: Term) -> bool:
    return isinstance(term, Variable) and not term.values and not term.free


def outside(value: object, what: str, known: Collection[Value]) -> str:
    """Say that `value` is not among `known`, with the nearest one or the first few."""
    hint = did_you_mean(value, map(str, known)) if isinstance(value, str) else ""
    return f"'{value}' is not {what}{hint or f' ({listing(known)})'}"
