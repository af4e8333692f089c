"""Compiled rules against the plain interpreter, on random rules."""

import pickle
import random

import numpy as np
import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st
from reference import Reference, formulas, rule_texts, run, violations

from mlnood.errors import RuleError
from mlnood.logic import Rule, Rules
from mlnood.logic.formula import constant


def some_worlds(reference, most=24):
    worlds = reference.worlds()
    return random.Random(0).sample(worlds, min(most, len(worlds)))


@given(rule_texts(), st.sets(st.sampled_from(["person", "slot"])))
def test_diagrams_agree_with_the_interpreter(text, masked):
    rules = Rules.parse(text)
    masked = frozenset(masked) & {domain.name for domain in rules.domains}
    program, reference = rules.ground(masked), Reference(text, masked)
    assert [(atom.concept.name, atom.objects) for atom in program.atoms] == reference.atoms
    assert [g.rule for g in program.groundings] == [
        index for index, groundings in enumerate(reference.groundings) for _ in groundings
    ]
    for world in some_worlds(reference):
        assert violations(program, world) == reference.violations(world)


@given(rule_texts())
def test_diagrams_are_minimal(text):
    for grounding in Rules.parse(text).ground().groundings:
        assert len(set(grounding.atoms)) == len(grounding.atoms)
        layers = grounding.diagram.layers
        for layer, states in zip(layers, [*map(len, layers[1:]), 2], strict=False):
            assert len(np.unique(layer, axis=0)) == len(layer), "two states behave alike"
            assert set(layer.flat) == set(range(states)), "a state cannot be reached"
            assert (layer != layer[:, :1]).any(), "an atom does not matter"


@given(rule_texts(), st.data())
def test_a_query_is_all_of_its_groundings(text, data):
    formula = data.draw(formulas(text))
    query, reference = Rules.parse(text).query(formula), Reference(text)
    holds = reference.query(formula)
    assert all(run(query, world) == holds(world) for world in some_worlds(reference, 12))


@given(rule_texts(weights=("fixed", "learned")))
def test_printing_and_pickling_keep_the_meaning(text):
    rules = Rules.parse(text)
    for copy in Rules.parse(str(rules)), pickle.loads(pickle.dumps(rules)):
        assert copy == rules
        assert copy.ground().sizes == rules.ground().sizes
        for world in some_worlds(Reference(text), 12):
            assert violations(copy.ground(), world) == violations(rules.ground(), world)


@given(rule_texts())
def test_negation_flips_every_grounding(text):
    rules = Rules.parse(text)
    negated = rules.select([]).extend("\n".join(rule.negated() for rule in rules))
    pairs = list(zip(rules.ground().groundings, negated.ground().groundings, strict=True))
    for world in some_worlds(Reference(text), 12):
        assert all(a.binding == b.binding and run(a, world) != run(b, world) for a, b in pairs)


@given(rule_texts(), st.sets(st.sampled_from(["person", "slot"])))
def test_a_printed_formula_means_the_same(text, masked):
    rules = Rules.parse(text)
    masked = frozenset(masked) & {domain.name for domain in rules.domains}
    printed = Rules.parse(str(rules.with_rules(Rule(rule.formula) for rule in rules)))
    reference = Reference(text, masked)
    for world in some_worlds(reference, 12):
        assert violations(printed.ground(masked), world) == reference.violations(world)


def test_sympy_can_reason_about_a_formula():
    rules = Rules.parse(
        "concept a\nconcept b\nconcept color: {red, blue}\nconcept n: 0..3\n"
        "define both = a and b\n"
        "both -> (a xor b xor a)\n"
        "(a <-> b) and a and not b\n"
        "a -> color = red and 2 * n - 1 > 2"
    )
    a, b, color, n = sympy.symbols("a b color n")
    tautology, contradiction, mixed = (rule.formula for rule in rules)
    assert not sympy.satisfiable(~tautology)
    assert not sympy.satisfiable(contradiction)
    assert mixed.free_symbols == {a, color, n}
    assert mixed.subs({a: True, color: constant("red"), n: 2}) is sympy.true
    assert mixed.subs({a: True, color: constant("blue"), n: 2}) is sympy.false
    assert tautology.subs({a: True, b: True}) is sympy.true


def test_merged_rules_keep_their_meaning_under_both_sets_of_declarations():
    first = Rules.parse("concept a\nconcept b\na -> b")
    second = Rules.parse("concept c\nconcept a\ndefine either = a or c\nmine: either")
    merged = first.merge(second)
    assert merged == Rules.parse(f"{first}\n{second}")
    assert [g.atoms for g in merged.ground().groundings] == [(0, 1), (0, 2)]
    with pytest.raises(RuleError, match="already declared"):
        first.merge(Rules.parse("concept a: {x, y}"))
    with pytest.raises(RuleError, match="already named"):
        merged.merge(second)
