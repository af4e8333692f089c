"""The language server, through a real client."""

import asyncio
import shutil

import numpy as np
import pytest

pytest.importorskip("pytest_lsp")

import pytest_asyncio
from lsp_client import started
from lsprotocol import types as t
from pygls.exceptions import JsonRpcException

from mlnood import Detector

pytestmark = pytest.mark.asyncio(loop_scope="module")

NAMES = """\
concept color: {red, blue, "dark 🌑"}
concept stop
domain person: {anna, bob}
domain slot: 0..1
concept wears(person, slot): color
number speed
define warm = color = red
"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(tmp_path_factory):
    editor = await started(tmp_path_factory.mktemp("rule files é"))
    yield editor
    await editor.quit()


@pytest_asyncio.fixture(loop_scope="module")
async def editor(running):
    yield running
    await running.close_all()
    shutil.rmtree(running.folder)
    running.folder.mkdir()
    assert running.client.messages == []


@pytest.mark.parametrize(
    ("line", "marked", "fixed"),
    [
        ("color = rde", "rde", "color = red"),
        ('∀x color = "dark 🌑" ⇒ Stpo(x)', "Stpo", '∀x color = "dark 🌑" ⇒ stop(x)'),
        ('color = "drak 🌑"  # 🌑', '"drak 🌑"', 'color = "dark 🌑"  # 🌑'),
        ("wears(ana, 0) = red", "ana", "wears(anna, 0) = red"),
        ("concept tall(persn)", "persn", "concept tall(person)"),
        ("concpet tall", "concpet", "concept tall"),
        ("stop implies warm", "implies", "stop -> warm"),
        ("stop adn warm", "adn", "stop and warm"),
        ("stop @ hrad", "hrad", "stop @ hard"),
        ("stop > warm", "stop", "stop -> warm"),
        ("color(blue) or stop", "blue", "color = blue or stop"),
        ("concept digit: 9..0", "9..0", "concept digit: 0..9"),
        ('concept "a-b"\nA-b -> stop', "A-b", 'concept "a-b"\n"A-b" -> stop'),
        ("go: stop\nexample keeps go: stpo", "stpo", "go: stop\nexample keeps go: stop"),
        ("halt: stop\nexample keeps hatl: stop", "hatl", "halt: stop\nexample keeps halt: stop"),
        ("speed + 1 -> stop", "speed + 1", None),
        ("(stop or warm", "(", None),
        ("stop ->  # to do", "->", None),
        ("each c in {rde}: color = c", "c", None),
    ],
)
async def test_a_mistake_is_marked_and_fixed(editor, line, marked, fixed):
    assert [text for text, _ in await editor.type(NAMES + line)] == [marked]
    assert await editor.fixed() == ([NAMES + fixed] if fixed else [])


async def test_lines_are_the_editors_own(editor):
    text = "concept a\r\n# a page ends\x0c\r\n# so does a line\u2028\r\na -> bb\r\n"
    assert [text for text, _ in await editor.type(text)] == ["bb"]


async def test_findings_cover_their_rule_or_name(editor):
    text = "concept a\nconcept b\nconcept idle\na -> b\n\nagain: (not b) ->\n  not a @ 2  # c\n"
    assert await editor.type(text) == [
        ("again: (not b) ->\n  not a @ 2", "'again' says the same as 'a -> b' (a.rules:4)"),
        ("idle", "no rule reads the concept 'idle'"),
    ]
    await editor.type("concept a\na @ hard\nnot a @ hard")
    (conflict,) = editor.client.diagnostics[editor.file.uri]
    assert (conflict.code, conflict.severity) == ("conflict", t.DiagnosticSeverity.Error)
    assert await editor.type("concept a\na @ hard") == []


async def test_a_text_past_the_limit_gets_one_message(editor):
    assert await editor.type("‸" + "#" * 2**23 + "#") == [
        ("", "a.rules is larger than the limit of 8 MiB")
    ]


async def test_includes_are_read_as_they_stand_in_the_editor(editor):
    (editor.folder / "names.rules").write_text('include "deep.rules"\nconcept a')
    (editor.folder / "deep.rules").write_text("\nconcept")
    [(marked, message)] = await editor.type('include "names.rules"\na')
    assert (marked, message[:14]) == ('"names.rules"', "deep.rules:2: ")
    assert await editor.type("not a", "deep.rules") == []  # it may use its includer's names
    assert editor.marked() == []
    await editor.type("concept b", "names.rules")
    assert [text for text, _ in editor.marked()] == ["a"]


async def test_formatting_is_that_of_the_command(editor):
    await editor.type("concept  a # 🌑\r\n¬a⇒a")
    assert await editor.formatted() == "concept a  # 🌑\nnot a -> a\n"
    await editor.type("concept  a\na ->")
    assert await editor.formatted() == "concept  a\na ->"


async def test_an_old_version_in_a_diff_view_does_not_replace_the_file(editor):
    await editor.type("concept  new")
    old = t.TextDocumentItem(editor.file.uri.replace("file:", "git:"), "mlnood", 0, "concept  old")
    editor.client.text_document_did_open(t.DidOpenTextDocumentParams(old))
    editor.texts[old.uri] = old.text
    assert await editor.formatted() == "concept new\n"


COLORS = ["red", "blue", '"dark 🌑"']
READ = ["color", "stop", "wears", "speed", "warm"]


@pytest.mark.parametrize(
    ("line", "first"),
    [
        ("‸", [*READ, "concept"]),
        ("stop ⇒ co‸", [*READ, "not"]),
        ("stop ‸", ["and", "or"]),
        ("color = ‸", [*COLORS, "wears"]),
        ("stop ->\n  wears(anna, 0) ≠ b‸", [*COLORS, "color", "wears"]),
        ("color not in {red, ‸", COLORS),
        ("wears(‸", ["anna", "bob"]),
        ("wears(p, ‸) = red", ["0", "1"]),
        ("forall p in ‸", ["person", "slot", "color"]),
        ("concept tall(‸", ["person", "slot"]),
        ("stop @ ‸", ["hard", "normal", "laplace"]),
        ("stop  # color = ‸", []),
        ("concept ‸", []),
        ("given ‸", ["number"]),
        ("domain part: ‸", ["person", "slot", "color", "wears", "detections", "from"]),
        ("example ‸", ["keeps", "breaks"]),
        ("halts: stop\nexample keeps ‸", ["halts"]),
        ("halts: stop\nexample keeps halts: stop, color = ‸", COLORS),
    ],
)
async def test_completion_offers_what_fits(editor, line, first):
    await editor.type(NAMES + line)
    assert [item.label for item in await editor.completions()][: len(first) or None] == first


async def test_rules_about_detections(editor):
    names = "domain box: detections\nconcept kind(box): {person, helmet}\n"
    assert await editor.type(names + "kind(‸b) = helmet -> exists p: above(b, p)") == []
    assert await editor.completions() == []  # boxes have no names
    assert "then (for some p, above(b, p) holds)" in await editor.hover()
    await editor.type(names + "insde‸(a, b)")
    assert "inside" in [item.label for item in await editor.completions()]
    assert await editor.fixed() == [names + "inside(a, b)"]


async def test_a_completion_replaces_the_half_typed_word(editor):
    await editor.type(NAMES + 'color = "da‸')
    edit = (await editor.completions())[2].text_edit
    assert editor.edited(editor.file.uri, [edit]) == NAMES + 'color = "dark 🌑"'


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (
            "stop -> color = red and speed <= 5",
            "if stop holds, then color is red and speed is at most 5",
        ),
        ("stop -> warm -> not stop", "if stop holds and warm holds, then stop does not hold"),
        ("(stop -> warm) -> stop", "if (if stop holds, then warm holds), then stop holds"),
        ("stop and (warm or stop)", "stop holds and (warm holds or stop holds)"),
        ("not (stop and warm)", "it is false that (stop holds and warm holds)"),
        ("stop xor warm", "either stop holds or warm holds, but not both"),
        ("stop <-> color not in {red}", "stop holds exactly when color is none of {red}"),
        ("1 < speed < 2", "1 is less than speed and speed is less than 2"),
        ("∀p ∃s wears(p, s) ≠ red", "for every p, for some s, wears(p, s) is not red"),
        ("each c in color: color = c", "one rule for each c in color: color is c"),
        (
            "count(wears(p, 0) = red for p) >= 1",
            "the number of p for which wears(p, 0) is red is at least 1",
        ),
    ],
)
async def test_hover_says_a_rule_in_words(editor, rule, words):
    await editor.type(f"{NAMES}‸{rule}")
    assert f"In words: {words}." in (await editor.hover()).splitlines()


async def test_hover_says_what_a_name_is(editor):
    await editor.type(NAMES + "we‸ars(p, 0) = red @ 1.5")
    assert (await editor.hover()).split("\n\n") == [
        'concept wears(person, slot): {red, blue, "dark 🌑"}',
        "In words: wears(p, 0) is red.",
        "Its weight is fixed at 1.5.\nIt has 2 groundings, one for each choice of objects.",
    ]
    await editor.type(NAMES.replace("blue", "bl‸ue"))
    assert await editor.hover() == "blue is a value of color, wears."
    await editor.type(NAMES + "stop  # a com‸ment")
    assert await editor.hover() is None


@pytest.mark.parametrize(
    ("line", "place"),
    [
        ("CO‸LOR = red", ("names.rules", 0, "color")),
        ('color = "dark 🌑‸"', ("names.rules", 0, '"dark 🌑"')),
        ("wears(bob‸, 0) = red", ("names.rules", 2, "bob")),
        ("broken ->\nconcept b\n‸warm", ("names.rules", 6, "warm")),
        ("forall stop in person:\n wears(st‸op, 0) = red", ("a.rules", 1, "stop")),
        ("concept red\ncolor = r‸ed -> red", ("names.rules", 0, "red")),
        ("concept red\ncolor = red -> r‸ed", ("a.rules", 1, "red")),
        ('include "na‸mes.rules"', ("names.rules", 0, "")),
    ],
)
async def test_definitions_are_found_across_includes(editor, line, place):
    (editor.folder / "names.rules").write_text(NAMES, "utf-8-sig", newline="\r\n")
    await editor.type(f'include "names.rules"\n{line}')
    assert await editor.definitions() == [place]


async def test_rename_reaches_every_file_that_shares_the_name(editor):
    (editor.folder / "more").mkdir()
    files = {
        "names.rules": NAMES,
        "part.rules": "color != blue",
        "more/b.rules": 'include "../names.rules"\ninclude "../part.rules"\n¬(COLOR = red)',
        "apart.rules": "# nothing to include\nconcept color\ncolor",
    }
    for name, text in files.items():
        (editor.folder / name).write_text(text, "utf-8")
    await editor.type('include "names.rules"\ncolor = "dark 🌑" ⇒ col‸or ≠ red  # color')
    assert await editor.renamed("the hue") == {
        "a.rules": 'include "names.rules"\n"the hue" = "dark 🌑" ⇒ "the hue" ≠ red  # color',
        "names.rules": NAMES.replace("color", '"the hue"'),
        "part.rules": '"the hue" != blue',
        "b.rules": files["more/b.rules"].replace("COLOR", '"the hue"'),
    }


async def test_a_failing_example_is_an_error(editor):
    text = "concept a\nfirst: a\nexample keeps first: a\nexample keeps first:\n  not a  # c\n"
    assert await editor.type(text) == [
        ("example keeps first:\n  not a", "this row should keep 'first', but breaks it")
    ]
    (failure,) = editor.client.diagnostics[editor.file.uri]
    assert (failure.code, failure.severity) == ("example", t.DiagnosticSeverity.Error)


@pytest.mark.parametrize("old", ["dress", "anna", "blue", "wears", "speed", "stop"])
async def test_rename_reaches_examples(editor, old):
    text = NAMES + "dress: each p in person: wears(p, 0) = blue or stop or speed > 1\n"
    text += "example keeps dress[anna]: wears(anna, 0) = blue, not stop, speed = 0\n"
    cursor = text.rindex(old) + 1
    await editor.type(f"{text[:cursor]}‸{text[cursor:]}")
    assert await editor.renamed("fresh") == {"a.rules": text.replace(old, "fresh")}


async def test_rename_keeps_apart_what_is_only_spelt_alike(editor):
    await editor.type(NAMES + "wears(p‸, 0) = wears(p, 1)\nwears(p, 0) = wears(q, 0)")
    expected = NAMES + "wears(q, 0) = wears(q, 1)\nwears(p, 0) = wears(q, 0)"
    assert await editor.renamed("q") == {"a.rules": expected}
    await editor.type(NAMES + "concept red\ncolor = red -> r‸ed")
    assert await editor.renamed("hot") == {"a.rules": NAMES + "concept hot\ncolor = red -> hot"}


@pytest.mark.parametrize(
    ("line", "name", "reason"),
    [
        ("st‸op", "Warm", "already in use"),
        ("st‸op", " ", "cannot be empty"),
        ('"\\u00‸20"', "halt", "no declared name"),
        ("define ga‸p(a) = a + 1\ngap(speed) > abs(speed)", "abs", "built-in"),
        ("st‸op", "true", "truth value"),
        ("st‸op\nwarm and (stop", "halt", "first correct the mistake"),
        ("wears(p‸, 0) = wears(q, 0)", "q", "already in use"),
        ("wears(p‸, 0) = red", "someone", "would cause a mistake"),
        ('concept pet: from "pets.txt"\npet = c‸at', "lion", "file of names"),
        ("concept land: {de, ...}\nland = oth‸er", "rest", "open concept"),
        ("stop ->‸ warm", "halt", "no declared name"),
    ],
)
async def test_an_unsafe_rename_is_refused(editor, line, name, reason):
    (editor.folder / "pets.txt").write_text("cat\ndog")
    await editor.type(NAMES + line)
    with pytest.raises(JsonRpcException, match=reason):
        await editor.renamed(name)


async def test_rename_leaves_the_shipped_files_alone(editor):
    await editor.type('include "rules/gtsrb.rules"\nsha‸pe != square')
    with pytest.raises(JsonRpcException, match="shipped"):
        await editor.renamed("form")


async def test_hover_has_a_models_weights_and_counts_on_data(tmp_path, cli):
    text = "concept a\nconcept b\n‸a -> b\n"
    rules, data, model = (str(tmp_path / name) for name in ("a.rules", "d.npz", "m.mlnood"))
    (tmp_path / "a.rules").write_text(text.replace("‸", ""))
    np.savez(data, a=np.arange(200) < 100, b=np.arange(200) >= 5)
    assert cli("fit", rules, data, "-o", model, "--base", "none").status == 0
    weight = Detector.load(model).mln.weights.item()
    editor = await started(
        tmp_path, "--model", model, "--data", data, client="neovim", encoding="utf-8"
    )
    try:
        await editor.type(text)
        async with asyncio.timeout(120):
            while "not counted" in await editor.hover():
                await asyncio.sleep(0.2)
        assert (await editor.hover()).splitlines()[-2:] == [
            f"Its weight in the model is {weight:.3g}.",
            "It applies in 100 rows (50%), and is broken in 5 (5% of those).",
        ]
        await editor.type(text.replace("->", "or"))
        assert "does not have this rule.\nIt is not counted" in await editor.hover()
        assert [text for text, _ in await editor.type('concept "🌑"\n∀x "🌑" ⇒ bb')] == ["bb"]
    finally:
        await editor.quit()
