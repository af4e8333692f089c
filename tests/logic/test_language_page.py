import re
from pathlib import Path

from mlnood.logic import Rules, limits

PAGE = (Path(__file__).parents[2] / "docs/language.md").read_text("utf-8")


def test_the_rule_examples_form_one_file_with_the_stated_groundings():
    text = "".join(re.findall(r"```rules\n(.*?)```", PAGE, re.DOTALL))
    rules = Rules.parse(text)
    found = {
        rule.where: row["groundings"] for rule, row in zip(rules, rules.records(), strict=True)
    }
    stated = {
        f"<text>:{number}": int(match[1])
        for number, line in enumerate(text.splitlines(), 1)
        if (match := re.search(r"(\d+) grounding", line))
    }
    assert len(stated) == 4
    assert stated.items() <= found.items()
    assert "by_person[anna, 1]" in [rule.name for rule in rules]


def test_the_stated_limits_are_the_real_ones():
    names = "INCLUDE_DEPTH NESTING DIGITS VALUES ALL_VALUES ATOMS RULES GROUNDINGS DEFINED_TERMS"
    names += " FORMULA_SIZE PROGRAM_SIZE DIAGRAM_STEPS QUANTITIES THRESHOLDS CASES RULE_CASES"
    real = [f"{limits.FILE_BYTES >> 20} MiB", *(f"{getattr(limits, n):,}" for n in names.split())]
    assert re.findall(r"\| (\d[^|]*) \|\n", PAGE.partition("## Limits")[2]) == real
