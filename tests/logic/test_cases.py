"""The files in cases/ state their own answers, in comments.

`# holds:` lists every world where all rules hold, and `# broken:` every other one. A world is its
true atoms and `atom=value` pairs, or `-`. Each `# error:` is the start of one message.
"""

import re
from itertools import product
from pathlib import Path

import pytest
from reference import violations

from mlnood.errors import RuleError
from mlnood.logic import Rules

CASES = sorted(Path(__file__).with_name("cases").glob("*.rules"))


def describe(program, world):
    pairs = [(atom, atom.concept.values[i]) for atom, i in zip(program.atoms, world, strict=True)]
    words = [str(a) if a.concept.boolean else f"{a}={v}" for a, v in pairs if v is not False]
    return " ".join(words) or "-"


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path):
    stated = re.findall(r"^# (holds|broken|error): (.*)", path.read_text("utf-8"), re.MULTILINE)
    if stated[0][0] == "error":
        with pytest.raises(RuleError) as caught:
            Rules.load(path)
        messages = str(caught.value).splitlines()[::3]
        for message, (_, start) in zip(messages, stated, strict=True):
            assert message.startswith(f"{path}:{start}")
        return
    ((kind, expected),) = stated
    for rules in Rules.load(path), Rules.parse(str(Rules.load(path))):
        program = rules.ground()
        worlds = product(*map(range, program.sizes))
        found = [w for w in worlds if any(violations(program, w)) == (kind == "broken")]
        assert {describe(program, world) for world in found} == set(expected.split(" | "))
