"""Ordinary rules that stand in for rules about scenes, so that `lint` can compare those.

A stand-in says what one grounding says. All that this reads becomes a concept or a number of its
own: a box's value, a measure, a count. They then vary freely, in more ways than any scene allows.
So what holds in all of their worlds holds in every scene, though not the other way round.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import sympy
from sympy import Symbol

from mlnood.logic import formula as f
from mlnood.logic.formula import Formula, Term, Variable
from mlnood.logic.geometry import BY_CENTRES, INSIDE, RANGES, built_in, is_box
from mlnood.logic.printing import show_declaration
from mlnood.logic.rule import Rule
from mlnood.logic.rules import Rules
from mlnood.schema import BOOLEAN, Concept, Number, Value

_CONNECTIVES = (f.Not, f.And, f.Or, f.Xor, f.Implies, f.Equivalent)
_QUANTIFIERS = (f.ForAll, f.Exists, f.Total)
_MIRRORED = {f.Eq: f.Eq, f.Ne: f.Ne, f.Lt: f.Gt, f.Gt: f.Lt, f.Le: f.Ge, f.Ge: f.Le}

Names = dict[Variable, int]  # the variables in scope, numbered from the outside in


def stand_ins(rules: Rules) -> list[Rules]:
    """A rule set for each kind of head, since only rules with the same groundings compare."""
    by_head: dict[Hashable, list[Rule]] = defaultdict(list)
    for rule in rules:
        variables, body = f.head_and_body(rule.formula)
        if not variables or body is not sympy.false:  # that one is meant: it shifts all scores
            by_head[tuple(each.values for each in variables)].append(rule)
    return [_Translator(rules).translated(alike) for alike in by_head.values()]


class _Translator:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._concepts = {concept.name: concept for concept in rules.concepts}
        self._declared: dict[Hashable, Concept | Number] = {}

    def translated(self, rules: list[Rule]) -> Rules:
        found = []
        for rule in rules:
            variables, body = f.head_and_body(rule.formula)
            formula = self._formula(body, _with({}, variables))
            found.append(Rule(formula, rule.label, rule.weight, written=rule.written))
        return self._declared_with(found)

    def _declared_with(self, rules: list[Rule]) -> Rules:
        declarations = "\n".join(map(show_declaration, self._declared.values()))
        return Rules.parse(declarations).with_rules(rules)

    def _concept(self, key: Hashable, values: tuple[Value, ...] = BOOLEAN) -> Term:
        return f.atom(self._declared.setdefault(key, Concept(self._new_name(), values)))

    def _number(self, key: Hashable) -> Term:
        return f.atom(self._declared.setdefault(("number", key), Number(self._new_name())))

    def _new_name(self) -> str:
        return f"stand_in_{len(self._declared)}"

    def _formula(self, formula: Formula, names: Names) -> Formula:
        formula = f.written_out(formula)
        kind, operands = type(formula), formula.args
        if f.value_in(formula) is not None:
            return formula
        if kind in _CONNECTIVES:
            inner = [self._formula(each, names) for each in operands]
            return f.parity(inner) if kind is f.Xor else kind(*inner)
        if kind is f.Relation:
            return self._formula(_as_comparison(formula), names)
        if kind in (f.Exists, f.ForAll):
            counted = operands[0] if kind is f.Exists else f.opposite(operands[0])
            count = f.Total(f.Indicator(counted), *operands[1:])
            return self._counted(f.Gt if kind is f.Exists else f.Le, count, sympy.S.Zero, names)
        if kind is f.In:
            choices = [f.Eq(operands[0], each) for each in operands[1:]]
            return self._formula(f.joined(f.Or, choices), names)
        if kind in _MIRRORED:
            left, right = map(f.written_out, operands)
            return self._comparison(kind, left, right, names)
        return self._concept(_key(formula, names))

    def _comparison(self, kind: Any, left: Term, right: Term, names: Names) -> Formula:
        listed = [self._listed(each, names) for each in (left, right)]
        if None not in listed:
            return kind(*listed)
        if left.is_Number or (not right.is_Number and _key(left, names) > _key(right, names)):
            kind, left, right = _MIRRORED[kind], right, left
        if any(type(each) is f.Pow for side in (left, right) for each in f.walk(side)):
            return self._concept(_key(kind(left, right), names))  # 0 / 0 is neither more nor less
        if _key(left, names) == _key(right, names):
            return f.constant(kind in (f.Eq, f.Le, f.Ge))
        if not right.is_Number:
            difference = self._number((_key(left, names), _key(right, names)))
            return kind(difference, sympy.S.Zero)
        if type(left) is f.Total and type(left.args[0]) is f.Indicator:
            return self._counted(kind, left, right, names)
        if type(left) is f.Measure and left.args[0].name in RANGES:
            name, *boxes = left.args
            low, high = RANGES[name.name]
            if name.name == "covered" and names[boxes[0]] == names[boxes[1]]:
                low = high
            return _within(kind, self._number(_key(left, names)), right, low, high)
        return kind(self._number(_key(left, names)), right)

    def _listed(self, term: Term, names: Names) -> Term | None:
        """What stands in for a term that has a list of values, if it is one."""
        if f.value_in(term) is not None:
            return term
        if type(term) is Variable and not is_box(term):
            return self._concept(_key(term, names), term.values)
        symbol = term.args[0] if type(term) is f.Call else term
        if type(symbol) is Symbol and symbol.name in self._concepts:
            return self._concept(_key(term, names), self._concepts[symbol.name].values)
        return None

    def _counted(self, kind: Any, count: Term, bound: Term, names: Names) -> Formula:
        """A count is a whole number from 0, and is 0 if nothing can be what it counts."""
        [counted], variables = count.args[0].args, count.args[1:]
        is_zero = self._is_never_true(counted, _with(names, variables))
        number, witnesses = self._number(_key(count, names)), []
        if len(variables) == 1 and is_box(variables[0]):  # it may bind a box that is bound already
            for place in sorted({names[each] for each in names if is_box(each)}):
                witnesses.append(self._formula(counted, names | {variables[0]: place}))

        def at_least(whole: int) -> Formula:
            if whole <= 0 or is_zero:
                return f.constant(whole <= 0)
            enough = f.Ge(number, f.constant(whole))
            return f.joined(f.Or, [enough, *witnesses]) if whole == 1 else enough

        exact = f.fraction_in(bound)
        return _from_halves(kind, at_least(math.ceil(exact)), at_least(math.floor(exact) + 1))

    def _is_never_true(self, formula: Formula, names: Names) -> bool:
        alone = _Translator(self._rules)
        rules = alone._declared_with([Rule(alone._formula(formula, names), "alone")])
        [grounding] = rules.ground().groundings
        return not grounding.atoms and not grounding.diagram.start


def _within(kind: Any, number: Term, bound: Term, low: float, high: float) -> Formula:
    """A comparison of a number that lies from `low` to `high`."""
    at_least, above = f.Ge(number, bound), f.Gt(number, bound)
    if not low < bound <= high:
        at_least = f.constant(bool(bound <= low))
    if not low <= bound < high:
        above = f.constant(bool(bound < low))
    return _from_halves(kind, at_least, above)


def _from_halves(kind: Any, at_least: Formula, above: Formula) -> Formula:
    """Any comparison with a bound, from `>=` and `>` with the same bound."""
    equal = f.And(at_least, f.Not(above))
    by_kind = {f.Ge: at_least, f.Gt: above, f.Lt: f.Not(at_least), f.Le: f.Not(above)}
    return (by_kind | {f.Eq: equal, f.Ne: f.Not(equal)})[kind]


def _as_comparison(relation: Formula) -> Formula:
    name, boxes = relation.args[0].name, list(relation.args[1:])
    if name == "inside":
        return f.Ge(built_in("covered", boxes), f.decimal(INSIDE))
    if name == "overlaps":
        return f.Gt(built_in("iou", boxes), sympy.S.Zero)
    axis, is_less = BY_CENTRES[name]
    first, second = (built_in(axis, [box]) for box in boxes)
    return f.Lt(first, second) if is_less else f.Gt(first, second)


def _with(names: Names, variables: tuple[Variable, ...]) -> Names:
    first = max(names.values(), default=-1) + 1
    return names | {variable: first + place for place, variable in enumerate(variables)}


def _key(term: Term, names: Names) -> str:
    """The same for terms that differ only in their variables' names or their operands' order."""
    term = f.written_out(term)
    kind = type(term)
    if kind is Variable:
        return f"{names[term]} in {term.values}"
    if not term.args:
        return f"{kind.__name__} {str(term)!r}"
    if kind in _QUANTIFIERS:
        names = _with(names, term.args[1:])
    keys = [_key(each, names) for each in term.args]
    is_iou = kind is f.Measure and term.args[0].name == "iou"
    if is_iou or kind in (f.And, f.Or, f.Eq, f.Ne):
        keys.sort()
    return f"{kind.__name__}({', '.join(keys)})"
