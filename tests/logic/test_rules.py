import json
import math
import re
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import Reference, propositional_rules, violations

from mlnood.errors import RuleError, SettingError
from mlnood.files import shipped
from mlnood.logic import Prior, Rules, ground, quote, syntax

SMOKERS = """
domain person: {anna, bob}
concept smokes(person)
concept friends(person, person)
concept color: {red, blue}
peers: friends(p, q) -> (smokes(p) <-> smokes(q)) @ 1.1
smokes(anna) @ hard
hue: each c in color: color = c @ laplace(0, 2)
"""


def test_what_a_rule_shows():
    rules = Rules.parse(SMOKERS)
    assert [rule.label for rule in rules] == ["peers", "smokes(anna)", "hue[red]", "hue[blue]"]
    assert [rule.weight for rule in rules] == [1.1, math.inf, None, None]
    assert (rules[3].text, rules[3].prior) == ("color = blue", Prior("laplace", 0, 2))
    assert rules[1].where == "<text>:7"
    assert rules.ground().groundings[1].binding == (("p", "anna"), ("q", "bob"))
    assert "4 rules over 3 concepts (smokes, friends, color); worlds: 128" in repr(rules)
    assert "&lt;-&gt;" in rules._repr_html_()
    with pytest.raises(RuleError, match="did you mean 'color'"):
        rules.concept("colour")


@pytest.mark.parametrize("weight", ["1", "1.0", "1e0", "+1", "1.", ".1E+1", "10e−1"])
def test_weights_in_any_notation(weight):
    assert Rules.parse(f"concept heads\nheads @ {weight}")[0].weight == 1


def test_derived_rules_compile_nothing_again(monkeypatch):
    rules = Rules.parse(SMOKERS)
    monkeypatch.setattr(ground, "compile_shape", None)
    chosen = rules.select([3, 0]).with_weights(np.array([0.5, math.inf])).extend("# nothing")
    assert [g.rule for g in chosen.ground().groundings] == [0, 1, 1, 1, 1]
    assert [(rule.weight, rule.prior) for rule in chosen] == [(0.5, None), (math.inf, None)]
    assert rules[0].weight == 1.1
    for weights in [1.0], [math.nan] * 4, [-math.inf] * 4:
        with pytest.raises(SettingError):
            rules.with_weights(weights)


def test_a_new_concept_moves_the_masks():
    rules, masked = Rules.parse(SMOKERS), frozenset(["person"])
    rules.ground(masked)
    longer = rules.extend("concept rain\nrain")
    fresh = Rules.parse(str(longer))
    assert [g.atoms for g in longer.ground(masked).groundings] == [
        g.atoms for g in fresh.ground(masked).groundings
    ]
    assert len(rules.concepts) == 3


def test_with_no_object_present_forall_holds_and_exists_does_not():
    text = "domain d: 0..1\nconcept s(d)\ntrue and forall p: s(p)\nexists p: s(p)\ns(0)\ns(p)"
    program = Rules.parse(text).ground(frozenset(["d"]))
    assert violations(program, (0, 0, 0, 0)) == violations(program, (1, 1, 0, 0)) == [0, 1, 0, 0]


def test_equal_functions_share_a_diagram():
    rules = Rules.parse("concept a\nconcept b\nconcept c\na -> b\nnot (b and not c)\nnot c or a")
    assert len({grounding.diagram for grounding in rules.ground().groundings}) == 1


@pytest.mark.parametrize(
    ("formula", "layers", "width"),
    [
        ("count(s(p) for p in d) <= 1", 1200, 3),
        ("exists p: s(p)", 1200, 2),
        (" xor ".join(f"s({i})" for i in range(1200)), 1200, 2),
        ("sum(digit(i) for i in slot) = 90", 20, 91),
        ("sum(digit(i) for i in slot) % 10 = 0", 20, 10),
    ],
    ids=["count", "exists", "chain", "sum", "checksum"],
)
def test_large_formulas_stay_narrow(formula, layers, width):
    text = "domain d: 0..1199\ndomain slot: 0..19\nconcept s(d)\nconcept digit(slot): 0..9\n"
    (grounding,) = Rules.parse(text + formula).ground().groundings
    assert len(grounding.atoms) == layers
    assert max(map(len, grounding.diagram.layers)) == width


@pytest.mark.parametrize(
    ("formula", "negated"),
    [
        ("not a", "a"),
        ("a -> b", "a and not b"),
        ("a and not b", "a -> b"),
        ("not a and not b", "a or b"),
        ("a xor b", "a <-> b"),
        ("forall p: s(p) -> a", "forall p: s(p) and not a"),
        ("not forall p: s(p)", "not (exists p: not s(p))"),
    ],
)
def test_negations_read_well(formula, negated):
    rules = Rules.parse(f"concept a\nconcept b\ndomain d: 0..1\nconcept s(d)\n{formula}")
    assert rules[0].negated() == negated


@given(st.text(min_size=1).filter(str.strip) | st.sampled_from(["in", "OR", "1e5", "ıf", "12"]))
def test_any_name_can_be_quoted(name):
    rules = Rules.parse(f"concept {quote(name)}\n{quote(name)}")
    assert rules.concepts[0].name == name.casefold()
    assert Rules.parse(str(rules)) == rules


@given(propositional_rules(weights=("learned",), most=5))
def test_a_conflict_is_found_and_has_no_spare_rule(text):
    rules, reference = Rules.parse(text), Reference(text)
    broken = [reference.violations(world) for world in reference.worlds()]
    hard = rules.with_weights([math.inf] * len(rules))
    conflict = [[rule.where for rule in hard].index(rule.where) for rule in hard.conflict()]

    def can_hold(indices):
        return any(not any(counts[i] for i in indices) for counts in broken)

    assert bool(conflict) != can_hold(range(len(rules)))
    if conflict:
        assert not can_hold(conflict)
        assert all(map(can_hold, combinations(conflict, len(conflict) - 1)))


def test_a_query_is_one_formula():
    rules = Rules.parse(SMOKERS)
    for text in "", "smokes(anna) @ 1", "concept x", "smokes(anna)\nsmokes(bob)":
        with pytest.raises(RuleError, match="one formula"):
            rules.query(text)


def test_includes_are_relative_and_read_once(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/base.rules").write_text("concept a\na")
    (tmp_path / "parts/more.rules").write_text('include "base.rules"\nconcept b\na -> b')
    (tmp_path / "all.rules").write_text('include "parts\\more.rules"\ninclude "parts/base.rules"')
    rules = Rules.load(tmp_path / "all.rules")
    assert [rule.text for rule in rules] == ["a", "a -> b"]
    assert [path.name for path in rules.files] == ["all.rules", "base.rules", "more.rules"]
    assert rules[1].where == f"{tmp_path / 'parts/more.rules'}:3"
    with pytest.raises(RuleError, match="must stand alone"):
        Rules.parse(f'include "{tmp_path / "all.rules"}"', includes=False)


def test_shipped_files_are_found_unless_a_local_one_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["gtsrb", "gtsrb_supervised", "celeba"]
    assert [len(Rules.load(f"rules/{name}.rules")) for name in names] == [43, 44, 5]
    (tmp_path / "rules").mkdir()
    (tmp_path / "rules/gtsrb.rules").write_text("concept mine")
    assert (len(Rules.load("rules/gtsrb.rules")), len(Rules.shipped("gtsrb"))) == (0, 43)


def test_traffic_sign_rules_state_the_data_sets_facts(shared_data):
    facts = json.loads((shared_data / "gtsrb/concepts.json").read_text())
    rules = Rules.shipped("gtsrb")
    assert all(
        list(concept.values) == facts["concepts"][concept.name] for concept in rules.concepts
    )
    assert [rule.text for rule in rules] == [
        f"class = {name} -> color = {fact['color']} and shape = {fact['shape']}"
        for name, fact in facts["knowledge"].items()
    ]


CLEAN = 'concept sign: {"no entry", stop}\nconcept fine\nsign = "no entry" -> not fine @ -1.5\n'


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace('"no entry"', "“no entry”"),
        CLEAN.replace('"no entry"', "‘no\u00a0entry’", 1),
        CLEAN.replace(" ", "\u00a0"),
        CLEAN.replace(" ", "\t").replace("no\tentry", "no entry"),
        CLEAN.replace("-", "−"),
        CLEAN.replace("-", "–"),
        CLEAN.replace("fine", "ﬁne\u200b"),
        CLEAN.upper(),
    ],
)
def test_text_as_typed_on_windows_or_pasted_from_a_paper(typed, tmp_path):
    (tmp_path / "typed.rules").write_bytes(typed.encode())
    assert Rules.load(tmp_path / "typed.rules") == Rules.parse(typed) == Rules.parse(CLEAN)


def test_the_editor_grammar_knows_every_keyword():
    grammar = json.loads((shipped("grammars") / "rules.tmLanguage.json").read_text("utf-8"))
    patterns = [re.compile(pattern["match"]) for pattern in grammar["patterns"]]
    for word in [*syntax.KEYWORDS, *syntax.PRECEDENCE, *"∀∃¬∧∨⊕⇒⇔"]:
        assert any(pattern.match(f"{word} a") for pattern in patterns), word
    assert not any(pattern.search("5_o_clock_shadow") for pattern in patterns)


def test_a_declaration_that_another_names_cannot_be_left_out():
    text = """
        concept color: {red, blue}
        concept hair: color
        number age
        number "top speed"
        number speed
        define fast = "top speed" > 9
    """
    smaller = Rules.parse(text).without(["color", "age", "top speed", "speed"])
    assert smaller.names == {"color", "hair", "top speed", "fast"}
