"""Each slip with the message that it gets; `§` marks where the caret must point."""

import gc

import pytest

from mlnood.errors import FileError, RuleError
from mlnood.logic import Rules, limits

DECLARATIONS = """\
concept a
concept b
concept color: {red, blue}
domain person: {anna, bob}
domain slot: 0..3
concept smokes(person)
concept digit(slot): 0..9
number speed
concept "marital-status": {single, "not-in-family"}
"""

SLIPS = {
    # Syntax
    "§(a or b": "never closed",
    "§(a or b @ 1": "never closed",
    "a or b§)": "never opened",
    "(a or b§]": "does not match the '('",
    'color = §"red': "quote is never closed",
    "a§; b": "one statement on each line",
    "a §// why": "comment starts with '#'",
    "§% why": "comment starts with '#'",
    r"a §\wedge b": "LaTeX",
    "a §$ b": "'$' means nothing",
    "§if a then b": "'a -> b'",
    "a §implies b": "did you mean '->'?",
    "a §v b": "did you mean 'or'?",
    "a §adn b": "did you mean 'and'?",
    "a §b": "operator is missing",
    "a§, b": "comma cannot join",
    "a and §or b": "missing before 'or'",
    "a ->§": "must follow '->'",
    "§1.5 a -> b": "'... @ 1.5'",
    "§1: a": "needs quotes",
    "a -> b§.": "'@ hard'",
    "a @§": "after '@' comes",
    "a @ §hrad": "did you mean 'hard'?",
    "a @ §inf": "after '@' comes",
    "a @ 1§,5": "with a point",
    "a @ 1.5 §hard": "one weight",
    "a @ hard @ §2": "not two",
    "a @ §1e999": "too large",
    "a @ normal(0, §0)": "above 0",
    "one: §two: a": "one name",
    "color = §{red, blue}": "'in' or 'not in'",
    "forall p q §smokes(p)": "separated by commas",
    "forall §: a": "name is missing",
    "color in {red} §= b": "cannot follow",
    "§cont(smokes(p) for p) = 1": "did you mean 'count'?",
    "§concpet c": "did you mean 'concept'?",
    "concept §in": "is a keyword",
    "concept §20": "needs quotes",
    'concept §""': "cannot be empty",
    "concept c§, d": "one name on each line",
    "concept no§-entry": "needs double quotes",
    "concept c §= {x, y}": "put ':' before",
    "concept c: x§, y": "list in braces",
    "concept c: {§}": "at least one value",
    "concept c: {no §entry}": "separated by commas",
    "domain d§": "lists its objects",
    "define d§": "'define NAME = FORMULA'",
    "include §signs.rules": "in quotes",
    # Declarations
    "concept §a: {x, y}": "already declared: concept a",
    "domain §slot: 0..4": "already declared",
    "concept c: {x, §X}": "listed twice",
    "concept c: §9..0": "did you mean 0..9?",
    "concept c: {§1.5, 2}": "whole numbers",
    "concept c: §bool": "no values is Boolean",
    "concept c(§persn)": "did you mean 'person'?",
    "concept §slot_mask(slot)": "which objects are present",
    "define d = not §d": "in terms of itself",
    "define d = smokes(§p)": "parameter of the definition",
    'define d(§"p") = a': "a plain name",
    "define d(p, §p) = a": "listed twice",
    'include §"nowhere.rules"': "no such file",
    "r: a\n§r: b": "already named 'r'",
    # Names and types
    "§colour = red": "did you mean 'color'?",
    "§c": "declare it with 'concept c'",
    "§color": "as in 'color = red'",
    "§red": "write 'color = red'",
    "color(§red)": "did you mean 'color = red'?",
    "color = §3": "not a value of color (red, blue)",
    "color in {red, §bleu}": "did you mean 'blue'?",
    "color in §person": "none of these",
    "§color < 2": "not a number",
    "color = §digit(0)": "no value in common",
    "digit(0) = §10": "not a value of digit",
    "§digit(0) + 1": "neither true nor false",
    "digit(§4) = 1": "not an object of slot",
    "digit(§s + 1) = 1": "'t = s + 1 -> ...'",
    "digit(0) % §digit(1) = 1": "whole number above 0",
    "§smokes": "takes the arguments (person)",
    "smokes(§someone)": "single letter",
    "smokes(p) and digit(§p) = 1": "ranges over person",
    "smokes(p) -> a(§p)": "takes no object",
    "a(x) -> b(§y)": "both stand for the one input",
    "smokes(p) and p != §q": "nothing says what it ranges over",
    "smokes(p) and p != §red": "other side's values",
    "smokes(p) and p in {§p}": "not a value of p",
    "exists p: smokes(p) and color in {§p}": "is a variable",
    "count(a for §p) = 1": "nothing says what it ranges over",
    "§count(a, b) = 1": "add with '+'",
    "each §c: color = c": "say what it ranges over",
    "each p in {anna, z}: smokes(§p)": "'z' is not an object",
    "domain side: {l, r}\n§l != r -> smokes(l) and smokes(r)": "both a declared value",
    "§marital-status = single": "needs double quotes",
    '"marital-status" = §not-in-family': "needs double quotes",
    # Numbers, open concepts, flags and tables
    "number n§: 0..9": "bound it with a rule",
    "given number no§-entry": "needs double quotes",
    "§nubmer n": "did you mean 'number'?",
    "given §concept c": "takes the place of 'concept'",
    "concept c: §real": "'number NAME'",
    "given §a": "already declared: concept a",
    "concept §speed": "already declared: number speed",
    "§speed": "neither true nor false",
    "§sped > 3": "did you mean 'speed'?",
    "speed = §red": "not a number",
    "§speed in 1..5": "'18 <= age <= 65'",
    "§speed % 2 = 0": "needs whole numbers",
    "§abs(speed, 1) > 2": "takes one argument",
    "§max(speed) > 2": "two or more",
    "§max(digit(s) for s in slot) > 2": "under forall or exists",
    "each t in §speed: a": "no list of values",
    "§speed * 1e300 * 1e300 > 1": "more than 300 digits",
    "§speed > 5 and speed < 3 @ hard": "can never hold",
    "concept c: {1, §..., 7}": "a range is written 1..7",
    "concept c: {§...}": "at least one value",
    "domain d: {§x, ...}": "only the values of a concept",
    "color in {§red, ...}": "only the values of a concept",
    "flags f§": "list their concepts",
    "flags f: {§x, a}": "the flag 'a' is already declared",
    "flags f: §1..3": "a flag needs a name",
    "define §t = {red: 1}": "has one parameter",
    "define t(c) = {red: 1, §red: 2}": "two results",
    "define t(c) = {red: 1}\n§t(color) = 1": "no result for blue",
    "define t(c) = {red: 1, blue: 2}\n§t(speed) = 1": "one concept, variable or value",
    "define t(c) = {red: hot, blue: cold}\nt(color) = §hott": "did you mean 'hot'?",
    'concept c: §"names.txt"': 'write: from "names.txt"',
    'concept c: from §"nowhere.txt"': "no such file",
    "speed > 1§,000": "thousands with no separator",
    "speed =§< 5": "is written '<='",
    "speed *§* 2 > 5": "there are no powers",
    "§sqrt(speed) > 5": "compute it in the data",
    "concept n: {1, 2, ...}\n§n > 1": "declare it as a number, or take the '...' out",
    "flags face: {bald, old}\n§face": "stands for several flags",
    "flags face: {bald, old}\nforall f in face: §f -> a": "write 'each f in face:'",
    # A damaged arrow must not be read as arithmetic.
    "§a > b": "did you mean '->'?",
    "§a >= b": "did you mean '->'?",
    "§a <- b": "not a number",
    "-§a or b": "negate it with 'not'",
    "§a and not a @ hard": "can never hold",
}


@pytest.mark.parametrize(("slip", "hint"), SLIPS.items())
def test_slip(slip, hint):
    text = DECLARATIONS + slip
    before = text[: text.index("§")].split("\n")
    with pytest.raises(RuleError) as caught:
        Rules.parse(text.replace("§", ""))
    message, line, caret = str(caught.value).splitlines()
    assert hint in message
    assert message.startswith(f"<text>:{len(before)}:{len(before[-1]) + 1}: ")
    assert line.startswith("    " + before[-1])
    assert caret == " " * (4 + len(before[-1])) + "^"


BIG = "domain d: 1..1000\nconcept s(d)\nconcept t(d)\n"
DOUBLING = "".join(f"define d{i + 1} = d{i} and d{i}\n" for i in range(40))
PAST_A_LIMIT = {
    "file": ("#" * (limits.FILE_BYTES + 1), "larger than the limit of 8 MiB"),
    "nesting": ("concept a\n" + "not " * 5000 + "a", "nests deeper"),
    "definitions deep": (
        "concept d0\n" + "".join(f"define d{i + 1} = not d{i}\n" for i in range(500)),
        "nests deeper",
    ),
    "definitions wide": ("concept d0\n" + DOUBLING, "the definition 'd.*' is past the limit"),
    "domain": ("domain d: 0..999999999999999999", "more values than the limit"),
    "atoms": (BIG + "concept r(d, d, d)", "'r' a world has more atoms"),
    "groundings": (BIG + "wide: s(p) and s(q) -> s(r)", "'wide' takes the number of groundings"),
    "quantifiers": (BIG + "deep: exists p, q, r: s(p) and s(q) and s(r)", "'deep' takes the num"),
    "template": (BIG + "each p in d, q in d: s(p) -> s(q)", "more rules than the limit"),
    "diagram": (
        BIG + "tangled: (exists p: s(p)) and (exists p: s(p) and t(p))",
        "'tangled' needs a decision diagram past the limit",
    ),
    "thresholds": ("number x\neach t in 1..30: x > t", "'x > 21' takes the thresholds on one"),
    "thresholds at once": ("number x\nexists t in 1..30: x = t", "thresholds on one quantity"),
    "quantities": (BIG + "number x(d)\nx(p) > 0", "the number of quantities to 1,000"),
    "cases": (BIG + "number x(d)\nsum(x(p) for p if s(p)) > 1", "4,096 combinations"),
    "cases of a rule": (BIG + "number x\nconcept n: 1..9\nx > n or s(p)", "more cases than"),
    "open quotes": ("„" * 200_000, "quote is never closed"),
    "errors": ("a b\n" * 1000, "stopped after 50 errors"),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_past_a_limit(limit, monkeypatch):
    monkeypatch.setattr(limits, "DIAGRAM_STEPS", 20_000)
    monkeypatch.setattr(limits, "DEFINED_TERMS", 2_000)
    monkeypatch.setattr(limits, "THRESHOLDS", 20)
    monkeypatch.setattr(limits, "QUANTITIES", 500)
    monkeypatch.setattr(limits, "RULE_CASES", 500)
    text, message = PAST_A_LIMIT[limit]
    with pytest.raises(RuleError, match=message):
        Rules.parse(text)
    assert gc.isenabled()


def test_the_deepest_nesting_fits_the_stack():
    formula = "a0"
    for i in range(1, limits.NESTING + 1):
        formula = f"({formula}) {['->', 'xor', 'and'][i % 3]} a{i}"
    rules = Rules.parse("".join(f"concept a{i}\n" for i in range(99)) + formula)
    assert len(rules.ground().groundings[0].atoms) == limits.NESTING + 1
    assert Rules.parse(str(rules)) == rules


def test_a_message_cannot_drive_the_terminal():
    with pytest.raises(RuleError) as caught:
        Rules.parse('"\x1b[2J"')
    assert "\x1b" not in str(caught.value)


def test_files_that_cannot_be_read(tmp_path):
    (tmp_path / "wide.rules").write_text("concept a", encoding="utf-16")
    for name, cause in [("wide.rules", "save it as UTF-8"), ("no.rules", "No such"), ("", "direc")]:
        with pytest.raises(FileError, match=cause):
            Rules.load(tmp_path / name)
