"""How long the language server takes, from an editor's message to the answer.

The server runs in its own process, behind a real client. `cpu_ms` is the processor time that it
used, which other work on the machine hardly changes. Each figure is the mean of several turns.
"""

import asyncio
import random
import sys
import tempfile
import time
from collections import defaultdict
from itertools import count
from pathlib import Path
from statistics import mean

import psutil
from common import show
from lsprotocol import types as t
from pytest_lsp import ClientServerConfig

from mlnood.files import shipped


def many_rules(rules):
    rng, values = random.Random(0), "abcdefgh"
    lines = [f"concept c{index}: {{{', '.join(values)}}}" for index in range(100)]
    for _ in range(rules):
        tests = [f"c{index} = {rng.choice(values)}" for index in rng.sample(range(100), 3)]
        lines.append("{} -> {} and {}".format(*tests))
    return "\n".join(lines) + "\n"


async def measure(client, server, path, text, turns):
    uri, file = path.as_uri(), t.TextDocumentIdentifier(path.as_uri())
    cursor = t.Position(text.count("\n") - 1, 1)  # in the last rule
    here = {"text_document": file, "position": cursor}

    versions = count(1)

    async def edit(addition):
        """At the top of the file, which moves every place in it."""
        version = next(versions)
        change = t.TextDocumentContentChangeWholeDocument(f"{addition}{' ' * version}\n{text}")
        edition = t.VersionedTextDocumentIdentifier(version, uri)
        client.text_document_did_change(t.DidChangeTextDocumentParams(edition, [change]))
        await client.wait_for_notification(t.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)

    jobs = {
        "diagnostics, with a mistake": lambda: edit("oops oops"),
        "diagnostics, with findings": lambda: edit(text.splitlines()[-1]),
        "completion": lambda: client.text_document_completion_async(t.CompletionParams(**here)),
        "hover": lambda: client.text_document_hover_async(t.HoverParams(**here)),
        "definition": lambda: client.text_document_definition_async(t.DefinitionParams(**here)),
        "formatting": lambda: client.text_document_formatting_async(
            t.DocumentFormattingParams(file, t.FormattingOptions(4, True))
        ),
        "rename": lambda: client.text_document_rename_async(t.RenameParams(file, cursor, "fresh")),
    }
    item = t.TextDocumentItem(uri, "mlnood", 0, text)

    async def opening():
        client.text_document_did_open(t.DidOpenTextDocumentParams(item))
        await client.wait_for_notification(t.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)

    cpu, wall = defaultdict(list), defaultdict(list)
    for name, job in [("opening, once", opening), *list(jobs.items()) * turns]:
        used, start = sum(server.cpu_times()[:2]), time.perf_counter()
        await job()
        wall[name].append(1000 * (time.perf_counter() - start))
        cpu[name].append(1000 * (sum(server.cpu_times()[:2]) - used))
    client.text_document_did_close(t.DidCloseTextDocumentParams(file))
    await client.wait_for_notification(t.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
    return [{"job": name, "cpu_ms": mean(cpu[name]), "wall_ms": mean(wall[name])} for name in cpu]


async def main(folder):
    client = await ClientServerConfig([sys.executable, "-m", "mlnood", "lsp"]).start()
    (server,) = psutil.Process().children()
    await client.initialize_session(t.InitializeParams(t.ClientCapabilities()))
    print(f"starting took {sum(server.cpu_times()[:2]):.2f} s of processor time")
    signs = (shipped("rules") / "gtsrb.rules").read_text(encoding="utf-8")
    for title, text, turns in ("gtsrb.rules", signs, 30), ("5,000 rules", many_rules(5000), 8):
        show(title, await measure(client, server, folder / "a.rules", text, turns), ".0f")
    await client.shutdown_session()
    await client.stop()


with tempfile.TemporaryDirectory() as temporary:
    asyncio.run(main(Path(temporary)))
