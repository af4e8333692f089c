"""The manual's code and examples run, its links lead somewhere, and its lists are complete."""

import os
import pkgutil
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from PIL import Image

import mlnood
from mlnood.baselines import BASES
from mlnood.cli import COMMANDS, main

ROOT = Path(__file__).parents[1]
README, TUTORIAL, API = ROOT / "README.md", ROOT / "docs/tutorial.md", ROOT / "docs/api.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"-?\d[\d.]*(e[-+]\d+)?")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    """Each fenced block's language and text."""
    return BLOCK.findall(page.read_text(encoding="utf-8"))


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def commands(page):
    """The words of each line in the page's shell blocks."""
    texts = [text.replace("\\\n", "") for language, text in blocks(page) if language == "sh"]
    return [shlex.split(line, comments=True) for text in texts for line in text.splitlines()]


def lines_of(text, with_numbers):
    """Without the spacing and rulers of tables, whose widths follow their numbers."""
    text = text if with_numbers else NUMBER.sub("#", text)
    return [" ".join(line.split()) for line in text.splitlines() if line.strip("- ")]


def follow(page, cli, capsys, with_numbers):
    """Do what the page tells its reader to. A text block is what the block before it prints."""
    printed, names = "", {"__name__": "__main__"}
    for language, text in blocks(page):
        if language == "rules":  # its first line is a comment with the file's name
            Path(text.splitlines()[0].removeprefix("# ")).write_text(text, encoding="utf-8")
        elif language == "sh":
            printed = "".join(run_command(line, cli) for line in text.splitlines())
        elif language == "python":
            exec(compile(text, page.name, "exec"), names)
            printed = capsys.readouterr().out
        else:
            assert language == "text"
            remaining = iter(lines_of(printed, with_numbers))
            for line in lines_of(text, with_numbers):
                assert line == "..." or line in remaining, f"{line!r} is not in:\n{printed}"


def run_command(line, cli):
    program, *words = shlex.split(line, comments=True)
    if program == "cd":
        os.chdir(*words)
        return ""
    if program == "pip":  # which has a test of its own
        return ""
    assert program == "mlnood"
    result = cli(*words)
    assert result.status == 0, result.err
    return result.out + result.err


def test_the_readme_as_a_reader_follows_it(cli, capsys):
    follow(README, cli, capsys, with_numbers=True)
    assert Path("scores.csv").read_text().startswith("score,p_value,outlier")


def test_the_tutorial_as_a_reader_follows_it(cli, capsys):
    """With the real model. Its numbers vary with the processor, so the words are compared."""
    try:
        mlnood.nn.from_words(mlnood.Rules.parse("concept stop"))
    except mlnood.Error as error:
        pytest.skip(str(error))
    follow(TUTORIAL, cli, capsys, with_numbers=False)
    for name in ("overview.jpg", "verdicts.jpg"):
        assert Image.open(name).size == Image.open(ROOT / "docs/pictures" / name).size


@pytest.mark.parametrize("page", [README, TUTORIAL], ids=name_of)
def test_the_command_that_installs_mlnood(page, tmp_path):
    """Into a folder, and without the dependencies, which `make wheel` installs."""
    [(_, install, wanted)] = [words for words in commands(page) if words[0] == "pip"]
    assert set(re.findall(r"\w+", wanted)) <= set(EXTRAS)
    pip = [sys.executable, "-m", "pip", install, wanted, "--no-deps", "--target", tmp_path]
    done = subprocess.run([*pip, "--retries", "0"], cwd=ROOT, capture_output=True, text=True)
    if "No matching distribution" in done.stderr or "No module named pip" in done.stderr:
        pytest.skip("pip cannot fetch the build backend here")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "mlnood/grammars/rules.lark").is_file()


@pytest.mark.skipif(not shutil.which("make"), reason="no make")
def test_the_readmes_make_targets_lead_to_the_demo_and_these_tests():
    targets = re.findall(r"`make (\w+)`", prose(README))
    plan = subprocess.check_output(["make", "--dry-run", *targets], cwd=ROOT, text=True)
    assert "mlnood demo" in plan and "pytest" in plan


@pytest.mark.parametrize("page", [p for p in PAGES if p not in (README, TUTORIAL)], ids=name_of)
def test_a_pages_python_runs(page):
    """Blocks marked `py` are sketches, which need the reader's own files."""
    names = {"__name__": "__main__"}
    for language, text in blocks(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), names)


def anchors(page):
    """Of its headings, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor, perhaps empty, of each link within the checkout."""
    text = re.sub(r"`[^`]*`", "", prose(page))
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text)
    return [((page.parent / (file or page.name)).resolve(), anchor) for file, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_links_lead_to_files_and_headings(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_index_lists_every_page_and_example():
    index = ROOT / "docs/README.md"
    wanted = {path.resolve() for path in [*PAGES, *ROOT.glob("examples/*.py")]}
    listed = {file for file, _ in links(index)} | {README.resolve(), index.resolve()}
    assert wanted - listed == set()


def first_cells(page, heading):
    """The code in the first column of the table under this heading."""
    section = prose(page).partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    return [code for cell in cells for code in re.findall(r"`(.*?)`", cell)]


def test_the_api_page_has_the_packages_names():
    listed = first_cells(API, "Python") + first_cells(API, "Errors")
    for name in listed:
        pkgutil.resolve_name(f"mlnood.{name}")
    assert set(mlnood.__all__) - {name.partition(".")[0] for name in listed} == {"Error"}


def test_the_manual_lists_every_command_extra_and_base():
    assert {line.split()[1] for line in first_cells(API, "Commands")} == set(COMMANDS)
    assert set(first_cells(API, "Extras")) == set(EXTRAS)
    assert set(first_cells(ROOT / "docs/bases.md", "All bases")) == set(BASES)


def test_the_commands_in_the_manual_have_the_options_shown(capsys):
    shown = [words for page in PAGES for words in commands(page) if words[:1] == ["mlnood"]]
    shown += [re.findall(r"[\w.-]+", line) for line in first_cells(API, "Commands")]
    for _, name, *words in shown:
        with pytest.raises(SystemExit):
            main([name, "--help"])
        options = set(re.findall(r"-[\w-]+", capsys.readouterr().out))
        assert {word for word in words if word.startswith("-")} <= options, name


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("write_rules", "color = red would satisfy the rules"),
        ("body_parts", "A box is missing: p with part_of(b, p), where b is box 0 (head)"),
        ("analyse_weights", "The data supports 3 of the 6 rules"),
        ("discover_rules", "day xor lamps_on"),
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
