"""From a syntax tree to a sympy formula: what each name means, and whether it all makes sense."""

from itertools import pairwise
from typing import TypeGuard

from sympy import Expr

from mlnood.display import listing
from mlnood.logic import formula as f
from mlnood.logic import geometry, limits
from mlnood.logic import syntax as s
from mlnood.logic.formula import Formula, Term, Variable
from mlnood.logic.scope import Scope, Variables, outside
from mlnood.logic.source import Mistake, Source
from mlnood.logic.templates import over_flags
from mlnood.logic.vocabulary import Vocabulary, check_variables, value_of
from mlnood.schema import Concept, Domain, Number, Value

_QUANTIFIERS = {"forall": f.ForAll, "exists": f.Exists}
_MISSING_FUNCTIONS = {"sqrt", "log", "ln", "exp", "pow", "round", "floor", "ceil", "sin", "cos"}


class Resolver:
    """Resolves one formula."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.variables = Variables(vocabulary)
        self.depth = self.terms = self.values = 0

    def rule(self, source: Source, node: s.Node) -> Formula:
        scope = Scope(source, {})
        leading: tuple[Variable, ...] = ()
        while isinstance(node, s.Quantified) and node.kind == "forall":
            bound, scope = self._bind(node.binders, scope)
            leading, node = leading + bound, node.body
        body = self._formula(node, scope)
        self.variables.finish()
        if self.vocabulary.detections and geometry.names_a_box(body):
            raise scope.error(node, "detections cannot be listed one by one; use a variable")
        variables = [*leading, *(each for each in self.variables.free.values() if each.values)]
        return f.Groundings(body, *variables) if variables else body

    def definition(self, source: Source, line: s.DefineLine) -> None:
        """Find the mistakes that a definition has whatever its arguments are."""
        parameters = {name.text: Variable(name.text) for name in line.parameters}
        self._term(line.body, Scope(source, {**parameters}, (line.name.text,)))
        if not parameters:
            self.variables.finish()

    def _is_truth(self, term: Term) -> bool:
        term = f.written_out(term)
        if concept := self.vocabulary.concept_of(term):
            return concept.boolean
        return not isinstance(term, Expr)

    def _is_computed(self, term: Term) -> bool:
        """Whether it is more than one concept, table, variable or whole constant."""
        term = f.written_out(term)
        has_operands = bool(term.args) and type(term) not in (f.Call, f.Lookup)
        return has_operands or self.vocabulary.is_real(term)

    def _formula(self, node: s.Node, scope: Scope) -> Formula:
        term = self._term(node, scope)
        if self._is_truth(term):
            return term
        text = s.show(node)[:60]
        if concept := self.vocabulary.concept_of(f.written_out(term)):
            advice = f"compare it, as in '{text} = {s.quote(concept.values[0])}'"
            raise scope.error(node, f"'{text}' is not Boolean; {advice}")
        variable = scope.bound(node)
        if variable and self._names_flags(variable.choices):  # bound at the head of the rule
            advice = f"write 'each {text} in {s.show(variable.choices)}:' for a rule on each flag"
            raise scope.error(node, f"a rule's groundings cannot range over flags; {advice}")
        if isinstance(node, s.Name) and not self._is_computed(term) and not variable:
            raise self._not_a_concept(node, scope)
        raise scope.error(node, f"'{text}' is neither true nor false; compare it with something")

    def _number(self, node: s.Node, scope: Scope, unless_truth: str = "") -> Term:
        """A truth value counts as 0 or 1, unless there is advice on why it is refused here."""
        term = self._term(node, scope)
        if unless_truth and self._is_truth(term):
            message = f"'{s.show(node)[:60]}' is true or false, not a number; {unless_truth}"
            raise scope.error(node, message)
        return self._as_number(term, node, scope)

    def _as_number(self, term: Term, node: s.Node, scope: Scope) -> Term:
        self.variables.require_numbers(term, node, scope)
        return f.Indicator(term) if self._is_truth(term) else term

    def _term(self, node: s.Node, scope: Scope) -> Term:
        self.depth += 1
        self.terms += bool(scope.defines)
        if self.depth > limits.NESTING + 1:
            message = f"this nests deeper than the limit of {limits.NESTING} levels"
            raise scope.error(node, f"with its definitions, {message}")
        if self.terms > limits.DEFINED_TERMS:
            message = f"is past the limit of {limits.DEFINED_TERMS:,} terms"
            raise scope.error(node, f"written out, the definition '{scope.defines[0]}' {message}")
        term: Term
        match node:
            case s.Name():
                term = self._name(node, scope)
            case s.Chain():
                term = self._chain(node, scope)
            case s.Unary("not", operand):
                term = f.Not(self._formula(operand, scope))
            case s.Call(name, arguments):
                term = self._call(name, arguments, scope)
            case s.Number(float(number)):
                term = f.decimal(number)
            case s.Number():
                term = f.constant(value_of(scope.source, node))
            case s.Unary(_, operand):
                advice = "negate it with 'not', and write 'b -> a' for 'a <- b'"
                term = _minus(self._number(operand, scope, advice))
            case s.Member():
                term = self._member(node, scope)
            case s.Quantified():
                term = self._quantified(node, scope)
        self.depth -= 1
        return term

    def _name(self, name: s.Name, scope: Scope) -> Term:
        node, scope = scope.follow(name)
        if not isinstance(node, s.Name):
            return self._term(node, scope)
        known = self.vocabulary
        if not scope.bound(node):
            if known.declares(node.text):
                return self._call(node, (), scope)
            if node.text in ("true", "false"):
                return f.constant(node.text == "true")
            if (value := value_of(scope.source, node)) in known.constants:
                self.variables.note_constant(node, scope)
                return f.constant(value)
            if node.text in known.broken:
                raise self._not_a_concept(node, scope)
        if variable := self.variables.find(node, scope):
            self.variables.ranged.setdefault(variable, (node, scope))
            return variable
        raise self._not_a_concept(node, scope)

    def _not_a_concept(self, name: s.Name, scope: Scope) -> Mistake:
        known = self.vocabulary
        for concept in known.concepts.values() if name.text in known.constants else ():
            if name.text in concept.values:
                advice = f"write '{s.quote(concept.name)} = {s.show(name)}'"
                return scope.error(name, f"'{name.text}' is a value, not a concept; {advice}")
        if name.text in known.flags:
            advice = f"name one, or count them with 'count(f for f in {s.show(name)})'"
            return scope.error(name, f"'{name.text}' stands for several flags; {advice}")
        advice = f"declare it with 'concept {s.show(name)}' or 'number {s.show(name)}'"
        if name.text in _MISSING_FUNCTIONS:
            advice = "numbers take only + - * /, abs, min, max and sum; compute it in the data"
        objects = (item for domain in known.domains.values() for item in domain.objects)
        names = [*known.names(), *(x for x in objects if isinstance(x, str))]
        names += geometry.BUILT_IN if known.detections else ()
        return known.unknown(scope.source, name, "name", set(names) - {name.text}, advice)

    def _call(self, name: s.Name, arguments: tuple[s.Node, ...], scope: Scope) -> Term:
        known = self.vocabulary
        if declared := known.concepts.get(name.text) or known.numbers.get(name.text):
            return self._atom(declared, name, arguments, scope)
        if name.text in known.lookups:
            return self._lookup(name, arguments, scope)
        if name.text in known.defines and name.text not in known.broken:
            return self._defined(name, arguments, scope)
        if name.text in f.FUNCTIONS and name.text not in known.broken:
            return self._function(name, arguments, scope)
        if name.text in geometry.BUILT_IN and (boxes := known.detections):
            return self._geometry(name, arguments, scope, boxes)
        if name.text in ("count", "sum"):
            raise scope.error(name, f"write {name.text}(... for p in DOMAIN), or add with '+'")
        raise self._not_a_concept(name, scope)

    def _arguments(
        self, name: s.Name, arguments: tuple[s.Node, ...], wanted: list[str], scope: Scope
    ) -> list[tuple[s.Node, Scope]]:
        """One for each of `wanted`, with the scope that it was written in."""
        given = [scope.follow(argument) for argument in arguments]
        if len(given) == 1 and not wanted:
            self.variables.input(*given.pop(), name)
        elif len(given) != len(wanted):
            takes = f"the arguments ({listing(wanted)})" if wanted else "no arguments"
            raise scope.error(name, f"'{name.text}' takes {takes}, but is given {len(given)}")
        return given

    def _atom(
        self, declared: Concept | Number, name: s.Name, arguments: tuple[s.Node, ...], scope: Scope
    ) -> Term:
        if isinstance(declared, Concept):
            self._count(declared.values, name, scope)
        if not declared.domains and not arguments:  # by far the commonest case
            return f.atom(declared)
        given = self._arguments(name, arguments, [each.name for each in declared.domains], scope)
        pairs = zip(given, declared.domains, strict=True)
        return f.atom(declared, *[self.variables.argument(*item, domain) for item, domain in pairs])

    def _defined(self, name: s.Name, arguments: tuple[s.Node, ...], scope: Scope) -> Term:
        source, line = self.vocabulary.defines[name.text]
        parameters = [parameter.text for parameter in line.parameters]
        given = self._arguments(name, arguments, parameters, scope)
        if name.text in scope.defines:
            cycle = " -> ".join([*scope.defines, name.text])
            raise scope.error(name, f"'{name.text}' is defined in terms of itself: {cycle}")
        inner = Scope(
            source, dict(zip(parameters, given, strict=True)), (*scope.defines, name.text)
        )
        body = self._term(line.body, inner)
        if scope.defines:  # only the outermost definition's name is the rule's own word
            return body
        defined = f.DefinedTruth(body) if self._is_truth(body) else f.DefinedTerm(body)
        defined.written = s.Call(name, arguments, name.at) if arguments else name
        return defined

    def _function(self, name: s.Name, arguments: tuple[s.Node, ...], scope: Scope) -> Term:
        if (name.text == "abs") != (len(arguments) == 1):
            takes = "one argument" if name.text == "abs" else "two or more arguments"
            raise scope.error(name, f"'{name.text}' takes {takes}, but is given {len(arguments)}")
        return f.FUNCTIONS[name.text](*(self._number(argument, scope) for argument in arguments))

    def _geometry(
        self, name: s.Name, arguments: tuple[s.Node, ...], scope: Scope, boxes: Domain
    ) -> Term:
        wanted = geometry.BUILT_IN[name.text]
        if len(arguments) != wanted:
            takes = "one box" if wanted == 1 else "two boxes"
            raise scope.error(name, f"'{name.text}' takes {takes}, but is given {len(arguments)}")
        given = [self.variables.argument(*scope.follow(each), boxes) for each in arguments]
        return geometry.built_in(name.text, given)

    def _lookup(self, name: s.Name, arguments: tuple[s.Node, ...], scope: Scope) -> Term:
        lookup = self.vocabulary.lookups[name.text]
        subject = self._key(arguments[0], scope) if len(arguments) == 1 else None
        if subject is None or self._is_computed(subject) or self._is_truth(subject):
            example = f"{s.show(name)}({s.quote(lookup.parameter)})"
            message = f"'{name.text}' takes one concept, variable or value, as in '{example}'"
            raise scope.error(name, message)

        def check() -> None:
            keys = self.variables.values_of(subject) or [f.value_in(f.written_out(subject))]
            if unlisted := [key for key in keys if key not in lookup.table]:
                raise scope.error(name, f"'{name.text}' gives no result for {listing(unlisted)}")

        self.variables.eventually(check, subject)
        term = f.Lookup(subject, f.constant(name.text))
        term.table = lookup.table
        return term

    def _key(self, node: s.Node, scope: Scope) -> Term:
        """A table's argument. There a flag stands for its name, and not for its truth."""
        term = self._term(node, scope)
        concept = self.vocabulary.concept_of(term)
        return f.constant(concept.name) if concept and concept.flags else term

    def _bind(
        self, binders: tuple[s.Binder, ...], scope: Scope
    ) -> tuple[tuple[Variable, ...], Scope]:
        check_variables(scope.source, (binder.name for binder in binders))
        variables = tuple(Variable(binder.name.text) for binder in binders)
        for variable, (_, choices) in zip(variables, binders, strict=True):
            if choices:
                variable.choices = choices
                variable.values = self._choices(choices, scope)
            if isinstance(choices, s.Name):
                variable.domain = self.vocabulary.domains.get(choices.text)
        return variables, scope._replace(names=scope.names | {v.name: v for v in variables})

    def _choices(self, choices: s.Choices, scope: Scope) -> tuple[Value, ...]:
        for item in choices.items if isinstance(choices, s.Listing) else ():
            if isinstance(item, s.Name) and not item.quoted and item.text in scope.names:
                message = f"'{item.text}' is a variable, and a list holds only values"
                raise scope.error(item, f"{message}; compare with '=' instead")
        values = self.vocabulary.choices(scope.source, choices)
        self._count(values, choices, scope)
        return values

    def _count(self, values: tuple[Value, ...], node: s.Choices, scope: Scope) -> None:
        self.values += len(values)
        if self.values > limits.ALL_VALUES:
            limit = f"the limit of {limits.ALL_VALUES:,}"
            raise scope.error(node, f"this formula reads more values than {limit}")

    def _names_flags(self, choices: s.Choices | None) -> TypeGuard[s.Name]:
        return isinstance(choices, s.Name) and choices.text in self.vocabulary.flags

    def _quantified(self, node: s.Quantified, scope: Scope) -> Term:
        for binder in node.binders:
            if self._names_flags(binder.choices):
                flags = self._choices(binder.choices, scope)
                return self._term(over_flags(node, binder, flags), scope)
        variables, inner = self._bind(node.binders, scope)
        if node.kind in _QUANTIFIERS:
            return _QUANTIFIERS[node.kind](self._formula(node.body, inner), *variables)
        if node.kind == "count":
            body = f.Indicator(self._formula(node.body, inner))
        else:
            body = self._number(node.body, inner)
        if node.condition:
            body = f.Mul(f.Indicator(self._formula(node.condition, inner)), body)
        for variable, binder in zip(variables, node.binders, strict=True):
            self.variables.ranged.setdefault(variable, (binder.name, scope))
        return f.Total(body, *variables)

    def _chain(self, node: s.Chain, scope: Scope) -> Term:
        operators, operands, _ = node
        level = s.PRECEDENCE[operators[0]]
        if level < s.PRECEDENCE["not"]:
            return _connect(operators[0], [self._formula(each, scope) for each in operands])
        if level == s.PRECEDENCE["="]:
            links = zip(operators, pairwise(operands), strict=True)
            return f.joined(f.And, [self._compare(sign, *pair, scope) for sign, pair in links])
        return self._arithmetic(node, scope)

    def _arithmetic(self, node: s.Chain, scope: Scope) -> Term:
        operators, operands, _ = node
        terms = [self._number(operands[0], scope)]
        for operator, operand in zip(operators, operands[1:], strict=True):
            term = self._number(operand, scope)
            if operator != "%":
                terms.append(_INVERSES[operator](term) if operator in _INVERSES else term)
                continue
            if any(map(self.vocabulary.is_real, terms)):
                raise scope.error(node, "'%' needs whole numbers, with no '/', abs, min or max")
            modulus = f.value_in(f.written_out(term))
            if type(modulus) is not int or modulus < 1 or operators.count("%") > 1:
                raise scope.error(operand, "'%' takes one whole number above 0 on its right")
            terms = [f.Mod(f.Mul(*terms) if len(terms) > 1 else terms[0], term)]
        if len(terms) == 1:
            return terms[0]
        return f.Add(*terms) if operators[0] in ("+", "-") else f.Mul(*terms)

    def _compare(self, operator: str, left: s.Node, right: s.Node, scope: Scope) -> Formula:
        if operator in ("=", "!="):
            sides = self._named_value(left, right, scope) or self._equated(left, right, scope)
        else:
            # Between truths, '>' or '>=' is a damaged arrow, and would mean its reverse.
            sides = [self._number(side, scope, "did you mean '->'?") for side in (left, right)]
        return f.COMPARISONS[operator](*sides)

    def _named_value(self, left: s.Node, right: s.Node, scope: Scope) -> list[Term] | None:
        """Beside a concept, a name is first of all one of that concept's values."""
        for subject, other in (left, right), (right, left):
            concept = self._concept(*scope.follow(subject))
            node, home = scope.follow(other)
            if concept and isinstance(node, s.Name | s.Number) and not home.bound(node):
                value = value_of(home.source, node)
                if value in concept.values:
                    return [self._term(subject, scope), f.constant(value)]
                if not self._means_more(node, home):
                    message = outside(value, f"a value of {concept.name}", concept.values)
                    raise home.error(node, message)
        return None

    def _equated(self, left: s.Node, right: s.Node, scope: Scope) -> list[Term]:
        first, second = self._term(left, scope), self._term(right, scope)
        if any(self._is_computed(side) or self._is_truth(side) for side in (first, second)):
            return [self._as_number(first, left, scope), self._as_number(second, right, scope)]
        plain = f.written_out(first), f.written_out(second)
        self.variables.equate(*plain, right, scope)
        return [first, second]

    def _concept(self, node: s.Node, scope: Scope) -> Concept | None:
        """The concept with values that `node` reads, if that is all it does. A table is one too."""
        name = node.name if isinstance(node, s.Call) else node
        if not isinstance(name, s.Name) or scope.bound(node):
            return None
        if lookup := self.vocabulary.lookups.get(name.text):
            return Concept(lookup.name, lookup.results)
        concept = self.vocabulary.concepts.get(name.text)
        return None if concept is None or concept.boolean else concept

    def _means_more(self, node: s.Name | s.Number, scope: Scope) -> bool:
        """Whether `node` can be something declared, or a variable over some domain."""
        if isinstance(node, s.Number):
            return False
        known = self.vocabulary
        if known.declares(node.text) or node.text in known.broken:
            return True
        return bool(known.domains and s.VARIABLE.fullmatch(node.text) and not scope.defines)

    def _member(self, node: s.Member, scope: Scope) -> Term:
        term = self._term(node.operand, scope)
        if self.vocabulary.is_real(term):
            advice = "compare it instead, as in '18 <= age <= 65'"
            raise scope.error(node, f"'in' cannot test a real number; {advice}")
        values = self._choices(node.choices, scope)

        if self._is_computed(term) and any(isinstance(value, str) for value in values):
            raise scope.error(node.choices, "a number can only be in a list of numbers")
        self.variables.member(term, node, values, scope)
        test = f.In(term, *map(f.constant, values))
        test.choices = node.choices
        return f.Not(test) if node.negated else test


def _minus(term: Term) -> Term:
    return f.Mul(f.constant(-1), term)


_INVERSES = {"-": _minus, "/": f.reciprocal}


def _connect(operator: str, operands: list[Formula]) -> Formula:
    """A long chain stays flat, so that its length costs no recursion."""
    if operator == "->":  # a -> (b -> c) is (a and b) -> c
        *premises, conclusion = operands
        return f.Implies(f.And(*premises) if len(premises) > 1 else premises[0], conclusion)
    if operator == "xor":
        return f.parity(operands)
    if operator != "<->":
        return f.And(*operands) if operator == "and" else f.Or(*operands)
    if len(operands) == 2:
        return f.Equivalent(*operands)
    links = len(operands) - 1  # each is an xor and a negation
    return f.Not(f.parity(operands)) if links % 2 else f.parity(operands)
