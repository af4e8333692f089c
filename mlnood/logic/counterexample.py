"""A smallest world that breaks a rule: a cheapest path to "false" in a grounding's diagram."""

from functools import cache
from typing import NamedTuple

import numpy as np

from mlnood.errors import RuleError, did_you_mean
from mlnood.logic.examples import rules_by_name, show_binding
from mlnood.logic.program import Diagram, Grounding, Program
from mlnood.logic.rule import Rule
from mlnood.logic.rules import Rules
from mlnood.logic.source import Source
from mlnood.logic.syntax import quote


class Counterexample(NamedTuple):
    where: str
    rule: str
    facts: list[str] | None  # None if no world breaks the rule
    message: str


def chosen_rules(rules: Rules, source: Source, wanted: str) -> list[Rule]:
    """Those with this name or text, or whose formula starts on this line of `source`."""
    named = rules_by_name(rules)
    if wanted.casefold() in named:
        return list(named[wanted.casefold()].values())
    place = f"{source.name}:{wanted}"
    if found := [rule for rule in rules if wanted == rule.text or place == rule.where]:
        return found
    hint = did_you_mean(wanted, named) or "; give a rule's name, its text or its line number"
    raise RuleError(f"{source.name} has no rule '{wanted}'{hint}")


def counterexample(rules: Rules) -> Counterexample:
    """A world that breaks one of `rules`, and has as few true Boolean atoms as any that does."""
    if rules.detections:
        raise RuleError("a counterexample is not available for rules about scenes of detections")
    program, cheapest = rules.ground(), cache(_cheapest_path)

    def path_of(grounding: Grounding) -> _Path:
        is_boolean = tuple(program.atoms[atom].concept.boolean for atom in grounding.atoms)
        return cheapest(grounding.diagram, is_boolean)

    grounding = min(program.groundings, key=lambda each: path_of(each).cost)
    path, rule = path_of(grounding), rules[grounding.rule]
    if path.cost == np.inf:
        return Counterexample(rule.where, rule.label, None, f"no world breaks '{rule.label}'")
    facts = [_fact(program, grounding.atoms[depth], value) for depth, value in path.values.items()]
    world = f"by: {', '.join(facts)}" if facts else "by every world"
    message = f"'{rule.label}' is broken{show_binding(grounding)} {world}"
    return Counterexample(rule.where, rule.label, facts, message)


class _Path(NamedTuple):
    cost: float  # how many Boolean atoms are true; infinite if nothing leads to "false"
    values: dict[int, int]  # for each layer at which the value makes a difference


def _cheapest_path(diagram: Diagram, is_boolean: tuple[bool, ...]) -> _Path:
    cost_from = np.array([0, np.inf])  # each state, starting with "false" and "true" at the end
    best_values = []
    for layer, boolean in zip(reversed(diagram.layers), reversed(is_boolean), strict=True):
        costs = cost_from[layer]
        if boolean:
            costs[:, 1] += 1
        best_values.append(costs.argmin(1))
        cost_from = costs.min(1)
    state, values = diagram.start, {}
    for depth, (layer, best) in enumerate(zip(diagram.layers, reversed(best_values), strict=True)):
        if np.ptp(layer[state]):
            values[depth] = int(best[state])
        state = layer[state, best[state]]
    return _Path(float(cost_from[diagram.start]), values)


def _fact(program: Program, atom: int, value: int) -> str:
    """As an example writes it. A quantity's value is an interval, such as `speed > 5`."""
    concept, objects = program.atoms[atom]
    if atom in program.quantity_at:
        return str(concept.values[value])
    arguments = f"({', '.join(map(quote, objects))})" if objects else ""
    subject = quote(concept.name) + arguments
    if concept.boolean:
        return subject if value else f"not {subject}"
    return f"{subject} = {quote(concept.values[value])}"
