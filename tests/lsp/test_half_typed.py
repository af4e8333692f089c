"""Whatever the text, every request is answered, and errors are those of `mlnood check`."""

import random
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

pytest.importorskip("pytest_lsp")

from lsp_client import started
from lsprotocol import types as t
from pygls.exceptions import JsonRpcException
from pygls.workspace import PositionCodec

from mlnood import Error, Rules
from mlnood.logic.parser import parse
from mlnood.logic.source import Mistakes, Source
from mlnood.lsp import blocks
from mlnood.lsp.document import Document
from mlnood.lsp.project import Project
from mlnood.lsp.rename import rename

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/language.md").read_text(encoding="utf-8")
TEXTS = [path.read_text("utf-8") for path in sorted(ROOT.glob("tests/logic/cases/*.rules"))]
TEXTS.append("\n".join(re.findall(r"^```rules\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[1:]))
SCRAPS = [*"()[]{}\"'“,:=@#-.∀⇒🌑\n\t\x0c\u2028\ufeff\0", "\r\n", '""', " in ", "include ", "each "]


def half_typed(rng):
    text = rng.choice(TEXTS + TEXTS[-1:] * 5)
    text = re.sub(r"(?m)^#.*\n", "", text)
    for _ in range(rng.randrange(3)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(SCRAPS) + text[at + rng.randrange(4) :]
    cursor = rng.randrange(len(text) + 1)
    line_end = text.find("\n", cursor) % (len(text) + 1)
    text = text[:cursor] + "‸" + text[rng.choice([cursor, line_end, len(text)]) :]
    return re.sub(r"\r(?!\n)", "", text)


def loads(text):
    try:
        Rules.parse(text, includes=False)
    except Error:
        return False
    return True


@pytest.mark.asyncio
async def test_the_server_survives_half_typed_files(tmp_path):
    editor, rng = await started(tmp_path), random.Random(0)
    try:
        for _ in range(100):
            text = half_typed(rng)
            await editor.type(text)  # which checks that each range is in the text
            severities = [each.severity for each in editor.client.diagnostics[editor.file.uri]]
            assert (t.DiagnosticSeverity.Error not in severities) == loads(text.replace("‸", ""))
            await editor.hover()
            await editor.formatted()
            await editor.completions()
            await editor.definitions()
            try:
                await editor.renamed("fresh")
            except JsonRpcException as error:
                assert error.code == t.LSPErrorCodes.RequestFailed, text
        assert editor.client.messages == []
    finally:
        await editor.quit()


def test_parsing_in_blocks_changes_nothing(monkeypatch):
    monkeypatch.setattr(blocks, "_LINES", 2)
    rng = random.Random(1)
    continued = ["a\n- 1 < b", "a\n# c\n- 1 < b", "a\nor b", "a ->\nb", "(a\n)", "a:\nb"]
    texts = [f"{text}{' ' * spaces}" for text in continued for spaces in range(6)]
    for text in [*texts, *TEXTS, *(half_typed(rng).replace("‸", "") for _ in range(200))]:
        source, whole, cut = Source(text), Mistakes(), Mistakes()
        assert blocks.parse_in_blocks(source, cut) == parse(source, whole)
        assert list(map(str, cut.found.values())) == list(map(str, whole.found.values()))


def compiled(text):
    groundings = Rules.parse(text).ground().groundings
    return [
        (each.rule, each.atoms, each.diagram.start, [x.tolist() for x in each.diagram.layers])
        for each in groundings
    ]


def test_no_rename_changes_what_rules_mean(tmp_path):
    project, renames = Project(PositionCodec()), 0
    for text in filter(loads, TEXTS):
        document = Document("file:///a.rules", tmp_path / "a.rules", text, project.codec)
        project.put(document)
        before = compiled(text)
        for at in {use.symbol: use.at for use in project.analysis(document).uses}.values():
            with suppress(Error):
                renamed = text
                for edit in reversed(rename(project, [], document, at, "z9")[document.uri]):
                    start, end = document.offset(edit.range.start), document.offset(edit.range.end)
                    renamed = renamed[:start] + edit.new_text + renamed[end:]
                assert compiled(renamed) == before, renamed
                renames += 1
    assert renames > 80


def test_checking_text_does_not_import_torch():
    script = """
import sys
from pathlib import Path
from pygls.workspace import PositionCodec
from mlnood.lsp import document, hover, project, server
text = 'include "rules/gtsrb.rules"\\ncolor = red @ hard'
opened = document.Document("", Path("a.rules"), text, PositionCodec())
analysis = project.Analysis(opened, {}, PositionCodec())
assert "color is red" in hover.describe(analysis, server.server.figures, opened, len(text))
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
