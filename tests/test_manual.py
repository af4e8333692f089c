"""The code in the manual and the examples runs, and the manual's links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_its_links_exist(page):
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(block, page.name, "exec"), names)
    prose = re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("write_rules", "color = red would satisfy the rules"),
        ("body_parts", "A box is missing: p with part_of(b, p), where b is box 0 (head)"),
        ("friends_and_smokers", "for p = a, q = b"),
    ],
)
def test_an_example_explains_itself(name, words, capsys):
    runpy.run_path(ROOT / f"examples/{name}.py")
    assert words in capsys.readouterr().out


def test_the_sum_rule_finds_what_msp_cannot():
    example = runpy.run_path(str(ROOT / "examples/digit_sum.py"))
    inliers = example["groups"](example["test"], right=True)
    result = example["detector"].compare(inliers, {"wrong": example["wrong"]})
    assert result.mean("rules") > 0.95
    assert 0.4 < result.mean("msp") < 0.6
