"""Name resolution: what each name in a formula means, and whether the formula makes sense."""

from collections.abc import Callable, Collection
from itertools import pairwise
from typing import NamedTuple

from mlnood.errors import did_you_mean
from mlnood.logic import limits
from mlnood.logic import syntax as s
from mlnood.logic.source import Mistake, Source, listed
from mlnood.logic.terms import Formula, Op, Read, Term, Variable, is_truth, op
from mlnood.logic.vocabulary import Vocabulary, distinct, value_of
from mlnood.schema import Concept, Domain, Value

_ZERO = frozenset([0])


class Scope(NamedTuple):
    source: Source
    # A definition's parameter stands for the caller's argument, which is resolved where it is used.
    names: dict[str, "Variable | tuple[s.Node, Scope]"]
    defines: tuple[str, ...] = ()  # being expanded

    def error(self, node: s.Node | s.Listing, message: str) -> Mistake:
        return Mistake(self.source, node.at, message)


class Resolver:
    """Resolves one formula. A variable's domain may show only late, so some checks wait."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.free: dict[str, Variable] = {}
        self.inputs: dict[Variable, tuple[s.Node, Scope]] = {}
        self.compared: dict[Variable, tuple[s.Node, Scope]] = {}
        self.equalities: list[tuple[Term, Term]] = []
        self.named: dict[tuple[str, Value], None] = {}
        self.checks: list[Callable[[], None]] = []
        self.depth = self.expanded = 0

    def rule(self, source: Source, node: s.Node) -> Formula:
        scope = Scope(source, {})
        leading: tuple[Variable, ...] = ()
        while isinstance(node, s.Quantified) and node.kind == "forall":
            variables, scope = self._bind(node.binders, scope)
            leading, node = leading + variables, node.body
        body = self._formula(node, scope)
        self._finish()
        variables = tuple(v for v in (*leading, *self.free.values()) if v.values)
        named = tuple((self.vocabulary.domains[domain], item) for domain, item in self.named)
        return Formula(variables, body, named)

    def definition(self, source: Source, line: s.DefineLine) -> None:
        """Find the mistakes that a definition has whatever its arguments are."""
        parameters = {name.text: Variable(name.text) for name in line.parameters}
        self._term(line.body, Scope(source, {**parameters}, (line.name.text,)))
        if not parameters:
            self._finish()

    def _finish(self) -> None:
        bound = [v for v in self.compared if not v.values and self.free.get(v.name) is not v]
        for _ in bound:  # one that is no argument takes the range of what it is compared with
            for first, second in self.equalities:
                for this, other in (first, second), (second, first):
                    if isinstance(this, Variable) and not this.values and this in bound:
                        this.values = _values(other) or ()
                        this.domain = other.domain if isinstance(other, Variable) else None
        for variable, (node, scope) in self.inputs.items():
            if variable.values:
                message = f"this concept takes no object, but '{variable.name}' ranges over objects"
                raise scope.error(node, f"{message}; leave it out, or declare the concept with one")
            if variable.name != (first_name := next(iter(self.inputs)).name):
                message = f"'{first_name}' and '{variable.name}' both stand for the one input"
                raise scope.error(node, f"{message}; for several objects, declare a domain")
        for variable, (node, scope) in self.compared.items():
            if not variable.values:
                name = variable.name
                message = f"'{name}' is no known value, and nothing says what it ranges over"
                raise scope.error(node, f"{message}; bind it, as in 'forall {name} in DOMAIN:'")
        for check in self.checks:
            check()

    def _formula(self, node: s.Node, scope: Scope) -> Term:
        term = self._term(node, scope)
        if is_truth(term):
            return term
        text = s.show(node)[:60]
        if isinstance(term, Read):
            advice = f"compare it, as in '{text} = {s.quote(term.concept.values[0])}'"
            raise scope.error(node, f"'{text}' is not Boolean; {advice}")
        if isinstance(term, str) or (isinstance(term, Variable) and not term.values):
            raise self._not_a_concept(s.Name(text, node.at), scope)
        raise scope.error(node, f"'{text}' is neither true nor false; compare it with something")

    def _number(self, node: s.Node, scope: Scope) -> Term:
        term = self._term(node, scope)
        self._numeric(term, node, scope)
        return term

    def _numeric(self, term: Term, node: s.Node, scope: Scope) -> None:
        def check() -> None:
            if any(isinstance(value, str) for value in _values(term) or [term]):
                message = f"'{s.show(node)[:60]}' is not a number"
                raise scope.error(node, f"{message}, so it can only be compared with =, != or in")

        self._eventually(check, term)

    def _eventually(self, check: Callable[[], None], *terms: Term) -> None:
        if any(isinstance(term, Variable) for term in terms):
            self.checks.append(check)
        else:
            check()

    def _term(self, node: s.Node, scope: Scope) -> Term:
        self.depth += 1
        self.expanded += bool(scope.defines)
        if self.depth > limits.NESTING + 1 or self.expanded > limits.FORMULA_SIZE:
            limit = f"{limits.NESTING} levels and {limits.FORMULA_SIZE:,} terms"
            raise scope.error(node, f"with its definitions, this is past the limit of {limit}")
        term: Term
        match node:
            case s.Name():
                term = self._name(node, scope)
            case s.Chain():
                term = self._chain(node, scope)
            case s.Unary("not", operand):
                term = op("not", self._formula(operand, scope))
            case s.Call(name, arguments):
                term = self._call(name, arguments, scope)
            case s.Number():
                term = value_of(scope.source, node)
            case s.Unary(_, operand):
                term = op("*", -1, self._number(operand, scope))
            case s.Member():
                term = self._member(node, scope)
            case s.Quantified():
                term = self._quantified(node, scope)
        self.depth -= 1
        return term

    def _name(self, name: s.Name, scope: Scope) -> Term:
        node, scope = _follow(name, scope)
        if not isinstance(node, s.Name):
            return self._term(node, scope)
        known = self.vocabulary
        variable = _bound(node, scope)
        if variable is None:
            if node.text in known.concepts or node.text in known.defines:
                return self._call(node, (), scope)
            if node.text in ("true", "false"):
                return node.text == "true"
            if (value := value_of(scope.source, node)) in known.constants:
                self.checks.append(lambda: self._not_also_free(node, scope))
                return value
            if node.text in known.broken or (variable := self._free(node, scope)) is None:
                raise self._not_a_concept(node, scope)
        self.compared.setdefault(variable, (node, scope))
        return variable

    def _not_also_free(self, name: s.Name, scope: Scope) -> None:
        if name.text in self.free and not name.quoted and not scope.defines:
            message = f"'{name.text}' is both a declared value and a variable of this rule"
            raise scope.error(name, f"{message}; rename the variable, or bind it with forall")

    def _not_a_concept(self, name: s.Name, scope: Scope) -> Mistake:
        known = self.vocabulary
        for concept in known.concepts.values():
            if name.text in concept.values:
                advice = f"write '{s.quote(concept.name)} = {s.show(name)}'"
                return scope.error(name, f"'{name.text}' is a value, not a concept; {advice}")
        advice = f"declare it with 'concept {s.show(name)}'"
        names = [*known.concepts, *known.defines]
        return known.unknown(scope.source, name, "concept", names, advice)

    def _free(self, name: s.Name, scope: Scope) -> Variable | None:
        if name.quoted or scope.defines or not s.VARIABLE.fullmatch(name.text):
            return None
        return self.free.setdefault(name.text, Variable(name.text))

    def _call(self, name: s.Name, arguments: tuple[s.Node, ...], scope: Scope) -> Term:
        known = self.vocabulary
        concept = known.concepts.get(name.text)
        if concept:
            wanted = [domain.name for domain in concept.domains]
        elif name.text in known.defines and name.text not in known.broken:
            source, line = known.defines[name.text]
            wanted = [parameter.text for parameter in line.parameters]
        elif name.text in ("count", "sum"):
            raise scope.error(name, f"write {name.text}(... for p in DOMAIN), or add with '+'")
        else:
            raise self._not_a_concept(name, scope)
        if len(arguments) == 1 and not wanted:
            self._input(name, *_follow(arguments[0], scope))
        elif len(arguments) != len(wanted):
            takes = f"the arguments ({listed(wanted)})" if wanted else "no arguments"
            raise scope.error(name, f"'{name.text}' takes {takes}, but is given {len(arguments)}")
        if concept:
            pairs = zip(arguments, concept.domains, strict=False)
            objects = tuple([self._object(*_follow(node, scope), domain) for node, domain in pairs])
            return Read(concept, objects, concept.values)
        if name.text in scope.defines:
            cycle = " -> ".join([*scope.defines, name.text])
            raise scope.error(name, f"'{name.text}' is defined in terms of itself: {cycle}")
        names = {p: _follow(node, scope) for p, node in zip(wanted, arguments, strict=False)}
        return self._term(line.body, Scope(source, {**names}, (*scope.defines, name.text)))

    def _input(self, concept: s.Name, node: s.Node, scope: Scope) -> None:
        if isinstance(node, s.Name):
            if variable := _bound(node, scope) or self._free(node, scope):
                self.inputs.setdefault(variable, (node, scope))
                return
            if scope.defines and s.VARIABLE.fullmatch(node.text):
                return
        message = f"'{concept.text}' takes no argument but a letter that stands for the input"
        if (found := self.vocabulary.concepts.get(concept.text)) and not found.boolean:
            message += f"; did you mean '{s.show(concept)} = {s.show(node)[:60]}'?"
        raise scope.error(node, message)

    def _object(self, node: s.Node, scope: Scope, domain: Domain) -> Variable | Value:
        if not isinstance(node, s.Name | s.Number):
            advice = "for the next slot, write 't = s + 1 -> ...'"
            raise scope.error(node, f"an argument is an object or a variable; {advice}")
        objects = self.vocabulary.positions[domain.name]
        variable = _bound(node, scope)
        if variable is None:
            if (value := value_of(scope.source, node)) in objects:
                self.named[domain.name, value] = None
                return value
            if isinstance(node, s.Number) or (variable := self._free(node, scope)) is None:
                error = _outside(value, f"an object of {domain.name}", domain.objects)
                if isinstance(value, str) and not error.endswith("?"):
                    error += "; a free variable is one letter"
                    error += ", and in a definition it must be a parameter" * bool(scope.defines)
                raise scope.error(node, error)
        if variable.domain is None and all(value in objects for value in variable.values):
            variable.domain, variable.values = domain, variable.values or domain.objects
        if variable.domain is None or variable.domain.name != domain.name:
            over = variable.domain.name if variable.domain else f"{{{listed(variable.values)}}}"
            message = f"'{variable.name}' ranges over {over}, but here must be in {domain.name}"
            raise scope.error(node, message)
        return variable

    def _bind(
        self, binders: tuple[s.Binder, ...], scope: Scope
    ) -> tuple[tuple[Variable, ...], Scope]:
        distinct(scope.source, (binder.name for binder in binders))
        variables = tuple(Variable(binder.name.text) for binder in binders)
        for variable, (_, choices) in zip(variables, binders, strict=True):
            if choices:
                variable.values = self._choices(choices, scope)
            if isinstance(choices, s.Name):
                variable.domain = self.vocabulary.domains.get(choices.text)
        return variables, scope._replace(names=scope.names | {v.name: v for v in variables})

    def _choices(self, choices: s.Choices, scope: Scope) -> tuple[Value, ...]:
        for item in choices.items if isinstance(choices, s.Listing) else ():
            if isinstance(item, s.Name) and not item.quoted and item.text in scope.names:
                message = f"'{item.text}' is a variable, and a list holds only values"
                raise scope.error(item, f"{message}; compare with '=' instead")
        return self.vocabulary.choices(scope.source, choices)

    def _quantified(self, node: s.Quantified, scope: Scope) -> Term:
        variables, inner = self._bind(node.binders, scope)
        body = (self._number if node.kind == "sum" else self._formula)(node.body, inner)
        if node.condition:
            body = op("*", self._formula(node.condition, inner), body)
        kind = "sum" if node.kind == "count" else node.kind
        if kind == "sum":
            for variable, binder in zip(variables, node.binders, strict=True):
                self.compared.setdefault(variable, (binder.name, scope))
        return Op(kind, (body,), variables, False)  # never static: a mask may hide objects

    def _chain(self, node: s.Chain, scope: Scope) -> Term:
        operators, operands, _ = node
        level = s.PRECEDENCE[operators[0]]
        if level < s.PRECEDENCE["not"]:
            parts = [self._formula(operand, scope) for operand in operands]
            if operators[0] == "->":
                return op("or", *(op("not", premise) for premise in parts[:-1]), parts[-1])
            if operators[0] == "<->":  # each link is an xor and a negation
                return op("xor", *parts, len(operators) % 2 == 1)
            return op(operators[0], *parts)
        if level == s.PRECEDENCE["="]:
            links = zip(operators, pairwise(operands), strict=True)
            parts = [self._compare(operator, *pair, scope) for operator, pair in links]
            return op("and", *parts) if parts[1:] else parts[0]
        parts = [self._number(operands[0], scope)]
        for operator, operand in zip(operators, operands[1:], strict=True):
            term = self._number(operand, scope)
            if operator != "%":
                parts.append(op("*", -1, term) if operator == "-" else term)
            elif type(term) is not int or term < 1 or operators.count("%") > 1:
                raise scope.error(operand, "'%' takes one whole number above 0 on its right")
            else:
                parts = [op("%", op("*", *parts), detail=term)]
        return op("+" if level == s.PRECEDENCE["+"] else "*", *parts)

    def _compare(self, operator: str, left: s.Node, right: s.Node, scope: Scope) -> Term:
        if operator in ("=", "!="):
            equal = self._equal(left, right, scope)
            return equal if operator == "=" else op("not", equal)
        low, high = self._number(left, scope), self._number(right, scope)
        if operator[0] == ">":
            low, high = op("*", -1, low), op("*", -1, high)
        return op("<=0", op("+", low, op("*", -1, high), int("=" not in operator)))

    def _equal(self, left: s.Node, right: s.Node, scope: Scope) -> Term:
        for subject, other in (left, right), (right, left):
            # Beside a concept, a name is first of all one of that concept's values.
            concept = self._concept(*_follow(subject, scope))
            node, home = _follow(other, scope)
            if concept and isinstance(node, s.Name | s.Number) and not _bound(node, home):
                value = value_of(home.source, node)
                if value in concept.values:
                    return _test(self._term(subject, scope), frozenset([value]))
                if not self._means_more(node, home):
                    message = _outside(value, f"a value of {concept.name}", concept.values)
                    raise home.error(node, message)
        first, second = self._term(left, scope), self._term(right, scope)
        if isinstance(first, Op) or isinstance(second, Op) or is_truth(first) or is_truth(second):
            self._numeric(first, left, scope)
            self._numeric(second, right, scope)
            return op("in", op("+", first, op("*", -1, second)), detail=_ZERO)
        self.equalities.append((first, second))
        self._eventually(lambda: _comparable(first, second, right, scope), first, second)
        if isinstance(first, Read) and isinstance(second, Read):
            codes = {value: code for code, value in enumerate(first.table)}
            mine = first._replace(table=tuple(codes.values()))
            theirs = second._replace(table=tuple(-codes.get(value, -1) for value in second.table))
            return op("in", op("+", mine, theirs), detail=_ZERO)
        return op("=", first, second)

    def _concept(self, node: s.Node, scope: Scope) -> Concept | None:
        """The concept with values that `node` reads, if that is all it does."""
        name = node.name if isinstance(node, s.Call) else node
        if not isinstance(name, s.Name) or (name is node and _bound(name, scope)):
            return None
        concept = self.vocabulary.concepts.get(name.text)
        return None if concept is None or concept.boolean else concept

    def _means_more(self, node: s.Name | s.Number, scope: Scope) -> bool:
        """Whether `node` can be a concept, a definition or a variable over some domain."""
        if isinstance(node, s.Number):
            return False
        known = self.vocabulary
        if any(node.text in names for names in (known.concepts, known.defines, known.broken)):
            return True
        return bool(known.domains and s.VARIABLE.fullmatch(node.text) and not scope.defines)

    def _member(self, node: s.Member, scope: Scope) -> Term:
        term = self._term(node.operand, scope)
        values = self._choices(node.choices, scope)

        def check() -> None:
            possible = _values(term)
            for item in node.choices.items if isinstance(node.choices, s.Listing) else ():
                if isinstance(item, s.Span):
                    self._numeric(term, node.operand, scope)
                elif possible and (value := value_of(scope.source, item)) not in possible:
                    what = f"a value of {s.show(node.operand)[:60]}"
                    raise scope.error(item, _outside(value, what, possible))
            if isinstance(term, Op) and any(isinstance(value, str) for value in values):
                raise scope.error(node.choices, "a number can only be in a list of numbers")

        self.checks.append(check)
        test = _test(term, frozenset(values))
        return op("not", test) if node.negated else test


def _follow(node: s.Node, scope: Scope) -> tuple[s.Node, Scope]:
    """A parameter's argument with the scope that it was written in, or else `node` itself."""
    if scope.defines and isinstance(node, s.Name) and not node.quoted:
        meaning = scope.names.get(node.text)
        if isinstance(meaning, tuple):
            return meaning
    return node, scope


def _bound(node: s.Node, scope: Scope) -> Variable | None:
    meaning = isinstance(node, s.Name) and not node.quoted and scope.names.get(node.text)
    return meaning if isinstance(meaning, Variable) else None


def _values(term: Term) -> tuple[Value, ...] | None:
    if isinstance(term, Read):
        return term.table
    return term.values if isinstance(term, Variable) else None


def _test(term: Term, values: frozenset[Value]) -> Term:
    if isinstance(term, Read):
        return Read(term.concept, term.arguments, tuple([value in values for value in term.table]))
    return op("in", term, detail=values)


def _outside(value: object, what: str, known: Collection[Value]) -> str:
    hint = did_you_mean(value, map(str, known)) if isinstance(value, str) else ""
    return f"'{value}' is not {what}{hint or f' ({listed(known)})'}"


def _comparable(first: Term, second: Term, node: s.Node, scope: Scope) -> None:
    """Refuse an equality that can never hold, since it is sure to be a slip."""
    mine, theirs = _values(first), _values(second)
    if mine and theirs:
        if mine is not theirs and set(mine).isdisjoint(theirs):
            values = f"{{{listed(mine)}}} and {{{listed(theirs)}}}"
            raise scope.error(node, f"the two sides have no value in common: {values}")
    elif (known := mine or theirs) and (value := second if mine else first) not in known:
        raise scope.error(node, _outside(value, "one of the other side's values", known))
