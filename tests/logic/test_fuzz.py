"""Damaged input raises `mlnood.Error` and nothing else; what still loads survives every tool."""

import random
import re
from contextlib import suppress
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from reference import FIRST_ORDER, PROPOSITIONAL, WITH_NUMBERS, Writer

from mlnood import Error
from mlnood.logic import Rules
from mlnood.logic.alchemy import convert
from mlnood.logic.formula import does_not_apply
from mlnood.logic.layout import tidy
from mlnood.logic.lint import lint
from mlnood.logic.printing import show_formula
from mlnood.logic.source import Source

CASES = [path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("cases/*.rules"))]
MLN = """t = {A, B}\nday = {1, ..., 3}\nP(t)\nR(t, t)\nOn(img, day!) // note
1.5 P(x) => EXIST y R(x, y) ^ x != y\n!P(A) v R(A, B).\n0 On(i, +d) <=> [P(who)]"""
DB = "P(A)\n!R(A, C)\n?P(B)\nOn(I1, 2)"
JUNK = [*"()[]{},:.@#\"'\\\n\0-+*%=<!?∀∉½²", "..", "in", "each", "true", "1e5", "-0", '"1"', "x"]
JUNK += ["/", "/ 0", "...", "given", "number", "flags", "from", "abs", "1e300", "1e-300", "0.5"]


def damaged(text, rng):
    words = re.findall(r"\w+|\s+|.", re.sub("#.*", "", text))
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(words))
        similar = [word for word in words if word.isalnum() == words[at].isalnum()]
        new = rng.choice([rng.choice(JUNK), rng.choice(similar), rng.choice(similar), ""])
        words[at] = rng.choice([new, new, f"{new} {words[at]}"])
    return "".join(words)


def survives(text):
    """Whether `text` loads. If it does, printing, formatting and checking must all work."""
    try:
        rules = Rules.parse(text)
    except Error as error:
        assert str(error).startswith("<text>:")
        return False
    assert Rules.parse(str(rules)) == rules == Rules.parse(tidied := tidy(Source(text)))
    assert tidy(Source(tidied)) == tidied
    rules.ground(frozenset(domain.name for domain in rules.domains))
    rules.extend(
        "".join(
            f"{rule.negated()}\n{show_formula(does_not_apply(rule.formula))}\n" for rule in rules
        )
    )
    lint(rules)
    return True


def test_damaged_rules(rounds=600):
    rng = random.Random(0)
    loaded = 0
    for _ in range(rounds):
        writer = Writer(rng, rng.choice([PROPOSITIONAL, *FIRST_ORDER, *WITH_NUMBERS]))
        text = rng.choice([rng.choice(CASES), writer.text(["fixed", "hard", "learned"], 1)])
        loaded += survives(damaged(text, rng))
    assert 0.05 < loaded / rounds < 0.95


@given(st.text(max_size=40))
def test_any_text(text):
    survives(text)
    with suppress(Error):
        convert(Source(text), [Source(text)])


def test_damaged_alchemy_files(rounds=600):
    rng = random.Random(0)
    loaded = 0
    for _ in range(rounds):
        mln, db = rng.choice([(damaged(MLN, rng), DB), (MLN, damaged(DB, rng))])
        with suppress(Error):
            convert(Source(mln), [Source(db)], rows=rng.choice([None, "img", "img", "t"]))
            loaded += 1
    assert 0.05 < loaded / rounds < 0.95
