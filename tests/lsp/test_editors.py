"""The set-ups of docs/editors.md, in the editors' own programs where those are installed."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlnood.logic.parser import RULES, SPELLING, split
from mlnood.logic.source import Source

ROOT = Path(__file__).parents[2]
SPELLINGS = """
∀x "🌑"(x) ⇒ ¬b ∧ c ∨ d ⊕ e ⇔ f → g ↔ ∃y h(y) ⟹ i ⟶ j ⟺ k ⟷ l ⊻ ∼m  # "not" a name
a => b <=> c ==> d –> e <–> !f && g || ~h ^ i —> j
a ≠ 1 ≤ 2.5e-3 ⩽ .5 ≥ 3 ⩾ 4 == 1 × 2 · 3 ⋅ 4 ∗ 5 ÷ 6 ∕ 7 − 8 – 9 % 2 - 1e−3
5_o_clock_shadow ∈ {"a # b", 'if', “and”, 1..3} AND größe ∉ {notable, inner, format}
number -> given or flags
example -> keeps or breaks
Example BREAKS 'my rule'[1]: example, not keeps
given number 'top speed'
concept “open list”: {a, …}
domain box: detections  # any number
flags face: name from "names.csv"
define legs(class) = {cat: 4, "a hen": -2}
"""
EXPECTED = dict.fromkeys([*SPELLING, "_INCLUDE", "_EACH", "_FOR", "_IF", "_FROM", "AT"], "keyword")
EXPECTED |= dict.fromkeys(
    ["_CONCEPT", "_DOMAIN", "_DEFINE", "_GIVEN", "_REAL", "_FLAGS"], "storage"
)
EXPECTED |= dict.fromkeys(["_EXAMPLE", "_KEEPS", "_BREAKS"], "keyword")
EXPECTED |= {"COMMENT": "comment", "NUMBER": "constant.numeric", "STRING": ("string", "entity")}


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


def test_a_textmate_engine_colours_each_token_as_the_parser_reads_it():
    probe = ["node", "-e", "require('vscode-textmate'); require('vscode-oniguruma')"]
    if not shutil.which("node") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("no vscode-textmate and vscode-oniguruma; docs/editors.md says how to get them")
    shipped = "".join(path.read_text("utf-8") for path in ROOT.glob("rules/*.rules"))
    source = Source(shipped + blocks("language.md", "rules") + SPELLINGS)
    command = ["node", Path(__file__).parent / "scopes.js", ROOT / "grammars/rules.tmLanguage.json"]
    scopes = json.loads(subprocess.check_output(command, input=source.text.encode()))
    stream = RULES.tokens(source)
    tokens = [token for statement in split(source, stream) for token in statement]
    wrong = []
    for token in tokens + [token for token in stream if token.type == "COMMENT"]:
        own = scopes[token.start_pos : token.start_pos + len(token)]
        coloured = {scope for scope, char in zip(own, token, strict=True) if char != " "}
        if token.type == "NAME":
            allowed = ("entity", "support", "constant.language")
            coloured -= {""}
        else:
            allowed = EXPECTED.get(token.type, "")
        if not all(scope.startswith(allowed) for scope in coloured):
            wrong.append((str(token), coloured))
    assert len(tokens) > 1000
    assert wrong == []


def test_neovim_marks_and_fixes_a_mistake(tmp_path):
    pytest.importorskip("pygls")
    if not shutil.which("nvim"):
        pytest.skip("no nvim")
    (tmp_path / "a.rules").write_text('concept "🌑"\nconcept stop\n∀x "🌑" ⇒ stpo\n', "utf-8")
    steps = """
        vim.cmd.edit("a.rules")
        assert(vim.wait(60000, function() return #vim.diagnostic.get(0) > 0 end))
        local found = vim.diagnostic.get(0)[1]
        io.write(vim.fn.getline(found.lnum + 1):sub(found.col + 1, found.end_col))
        vim.api.nvim_win_set_cursor(0, { found.lnum + 1, found.col })
        vim.lsp.buf.code_action({ apply = true })
        assert(vim.wait(60000, function() return #vim.diagnostic.get(0) == 0 end))
        vim.lsp.buf.format({ timeout_ms = 60000 })
        vim.cmd.write()
    """
    (tmp_path / "steps.lua").write_text(blocks("editors.md", "lua") + steps)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["nvim", "--clean", "-l", "steps.lua"],
        cwd=tmp_path,
        env=os.environ | {"PATH": path, "XDG_STATE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "stpo"), done.stderr
    assert (tmp_path / "a.rules").read_text("utf-8").endswith('forall x: "🌑" -> stop\n')
