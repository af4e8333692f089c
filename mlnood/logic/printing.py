"""Declarations, and formulas that were derived or discovered, as text in the rule language."""

from itertools import pairwise

from sympy import Integer, Symbol

from mlnood.logic import formula as f
from mlnood.logic import syntax as s
from mlnood.schema import OTHER, Concept, Domain, LookupTable, Number, Value

_NOWHERE = 0  # the place of a node that is in no text
_OPERATORS = {kind: sign for sign, kind in f.COMPARISONS.items()} | {
    f.And: "and",
    f.Or: "or",
    f.Xor: "xor",
    f.Implies: "->",
    f.Equivalent: "<->",
    f.Mod: "%",
}
_FUNCTION_NAMES = {kind: name for name, kind in f.FUNCTIONS.items()}


def show_declaration(declared: Domain | Concept | Number | LookupTable | s.DefineLine) -> str:
    """The line that declares it. For a flag, that is the line of all its flags."""
    match declared:
        case Domain(name, objects):
            listed = "detections" if declared.detections else show_values(objects)
            return f"domain {s.quote(name)}: {listed}"
        case Concept(flags=Domain(name, flags)):
            return f"flags {s.quote(name)}: {show_values(flags)}"
        case Concept():
            head = f"{'given' if declared.given else 'concept'} {_with_domains(declared)}"
            return head if declared.boolean else f"{head}: {_values_of(declared)}"
        case Number():
            return f"{'given number' if declared.given else 'number'} {_with_domains(declared)}"
        case LookupTable(name, parameter, table):
            pairs = ", ".join(f"{s.quote(key)}: {s.quote(table[key])}" for key in table)
            return f"define {s.quote(name)}({s.quote(parameter)}) = {{{pairs}}}"
    parameters = f"({', '.join(map(s.show, declared.parameters))})" if declared.parameters else ""
    return f"define {s.show(declared.name)}{parameters} = {s.show(declared.body)}"


def show_values(values: tuple[Value, ...]) -> str:
    steps = (type(a) is int and b == a + 1 for a, b in pairwise(values))
    if len(values) > 2 and all(steps):
        return f"{values[0]}..{values[-1]}"
    return "{" + ", ".join(map(s.quote, values)) + "}"


def _values_of(concept: Concept) -> str:
    if not concept.open:
        return show_values(concept.values)
    listed = concept.values
    if listed[-1] == OTHER and len(listed) > 1:  # where the dots put it by themselves
        listed = listed[:-1]
    return "{" + ", ".join(map(s.quote, listed)) + ", ...}"


def _with_domains(declared: Concept | Number) -> str:
    domains = ", ".join(s.quote(domain.name) for domain in declared.domains)
    return f"{s.quote(declared.name)}({domains})" if domains else s.quote(declared.name)


def show_formula(formula: f.Formula) -> str:
    """Text that parses to a formula with the same groundings and the same meaning."""
    variables, body = f.head_and_body(formula)
    if type(body) is f.ForAll:  # written first, it would be read as making groundings
        body = f.Not(f.opposite(body))
    tree = _Printer(formula).tree(body)
    bound = tuple(variable for variable in variables if not variable.free)
    if len({variable.name for variable in bound}) < len(bound):  # one hides another of its name
        for variable in reversed(bound):
            tree = _quantified("forall", (variable,), tree)
    elif bound:
        tree = _quantified("forall", bound, tree)
    return s.show(tree)


class _Printer:
    def __init__(self, formula: f.Formula) -> None:
        # Anything else with one of these names needs quotes, or it would be read as the variable.
        self._variables = {term.name for term in f.walk(formula) if type(term) is f.Variable}

    def tree(self, term: f.Term) -> s.Node:
        match term:
            case f.Definition():
                return term.written
            case f.Variable():
                return s.Name(term.name, _NOWHERE)
            case Symbol():  # a concept, a value or an object
                return s.Name(term.name, _NOWHERE, quoted=term.name in self._variables)
            case f.Call() | f.Measure() | f.Relation():
                return self._call(term.args[0].name, term.args[1:])
            case f.Not() if type(term.args[0]) is f.In:
                return self._membership(term.args[0], negated=True)
            case f.Not():
                return s.Unary("not", self.tree(term.args[0]), _NOWHERE)
            case f.In():
                return self._membership(term, negated=False)
            case f.Indicator():  # a sum or product reads a truth value as a number by itself
                return self.tree(term.args[0])
            case f.ForAll():
                return _quantified("forall", term.args[1:], self.tree(term.args[0]))
            case f.Exists():
                return _quantified("exists", term.args[1:], self.tree(term.args[0]))
            case f.Total():
                return self._total(term.args[0], term.args[1:])
            case f.Add():
                return self._sum(term.args)
            case f.Mul() if _is_minus(term):
                return s.Unary("-", self.tree(term.args[1]), _NOWHERE)
            case f.Mul():
                return self._product(term.args)
            case f.Lookup():
                return self._call(term.args[1].name, term.args[:1])
        if type(term) in _FUNCTION_NAMES:
            return self._call(_FUNCTION_NAMES[type(term)], term.args)
        if type(term) in _OPERATORS:
            operators = (_OPERATORS[type(term)],) * (len(term.args) - 1)
            return s.Chain(operators, tuple(map(self.tree, term.args)), _NOWHERE)
        value = f.value_in(term)
        if isinstance(value, bool):
            return s.Name(str(value).lower(), _NOWHERE)
        return s.Number(int(term) if isinstance(term, Integer) else float(term), _NOWHERE)

    def _call(self, name: str, arguments: tuple[f.Term, ...]) -> s.Node:
        return s.Call(s.Name(name, _NOWHERE), tuple(map(self.tree, arguments)), _NOWHERE)

    def _product(self, factors: tuple[f.Term, ...]) -> s.Node:
        operators, operands = [], [self.tree(factors[0])]
        for factor in factors[1:]:
            divides = type(factor) is f.Pow
            operators.append("/" if divides else "*")
            operands.append(self.tree(factor.args[0] if divides else factor))
        return s.Chain(tuple(operators), tuple(operands), _NOWHERE)

    def _sum(self, terms: tuple[f.Term, ...]) -> s.Node:
        operators, operands = [], [self.tree(terms[0])]
        for term in terms[1:]:
            operators.append("-" if _is_minus(term) else "+")
            operands.append(self.tree(term.args[1] if _is_minus(term) else term))
        return s.Chain(tuple(operators), tuple(operands), _NOWHERE)

    def _total(self, body: f.Term, variables: tuple[f.Variable, ...]) -> s.Node:
        kind = "count" if type(body) is f.Indicator else "sum"
        return _quantified(kind, variables, self.tree(body))

    def _membership(self, test: f.Formula, negated: bool) -> s.Node:
        return s.Member(self.tree(test.args[0]), test.choices, negated, _NOWHERE)


def _is_minus(term: f.Term) -> bool:
    if type(term) is not f.Mul or len(term.args) != 2:
        return False
    return f.value_in(term.args[0]) == -1 and type(term.args[1]) is not f.Pow


def _quantified(kind: str, variables: tuple[f.Variable, ...], body: s.Node) -> s.Node:
    binders = tuple(s.Binder(s.Name(each.name, _NOWHERE), each.choices) for each in variables)
    return s.Quantified(kind, binders, body, None, _NOWHERE)
