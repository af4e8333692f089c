"""An editor for the tests: a real client, and a server in its own process.

A `‸` in a text is the cursor. Columns are counted here in UTF-16, apart from the server's code.
"""

import asyncio
import re
import sys
from contextlib import suppress
from itertools import count

import pytest_lsp
from lsprotocol import types as t
from pygls.exceptions import JsonRpcException


async def started(folder, *options, client="visual-studio-code", encoding="utf-16"):
    config = pytest_lsp.ClientServerConfig([sys.executable, "-m", "mlnood", "lsp", *options])
    capabilities = pytest_lsp.client_capabilities(client)
    capabilities.general = t.GeneralClientCapabilities(position_encodings=[encoding])
    editor = Editor(await config.start(), folder, encoding)
    params = t.InitializeParams(capabilities, root_uri=folder.as_uri())
    await editor.client.initialize_session(params)
    return editor


class Editor:
    def __init__(self, client, folder, encoding):
        self.client, self.folder = client, folder
        self.codec, self.unit = {"utf-16": ("utf-16-le", 2), "utf-8": ("utf-8", 1)}[encoding]
        self.texts, self.versions = {}, count()

    async def quit(self):
        await self.client.shutdown_session()
        await self.client.stop()

    def uri(self, name):
        return (self.folder / name).as_uri()

    async def type(self, text, name="a.rules"):
        """Make this the text of a file, opening it if need be, and wait for its diagnostics."""
        uri, version = self.uri(name), next(self.versions)
        *above, last = text.partition("‸")[0].split("\n")
        position = t.Position(len(above), len(last.encode(self.codec)) // self.unit)
        self.file = t.TextDocumentIdentifier(uri)
        self.cursor = {"text_document": self.file, "position": position}
        is_open, self.texts[uri] = uri in self.texts, text.replace("‸", "")
        self.client.diagnostics.pop(uri, None)
        if is_open:
            change = t.TextDocumentContentChangeWholeDocument(self.texts[uri])
            edition = t.VersionedTextDocumentIdentifier(version, uri)
            self.client.text_document_did_change(t.DidChangeTextDocumentParams(edition, [change]))
        else:
            item = t.TextDocumentItem(uri, "mlnood", version, self.texts[uri])
            self.client.text_document_did_open(t.DidOpenTextDocumentParams(item))
        async with asyncio.timeout(60):
            while uri not in self.client.diagnostics:
                await asyncio.sleep(0.002)
        await self.fixed()  # once this is answered, the other files' diagnostics have come too
        return self.marked(name)

    async def close_all(self):
        for uri in self.texts:
            file = t.TextDocumentIdentifier(uri)
            self.client.text_document_did_close(t.DidCloseTextDocumentParams(file))
        self.texts.clear()
        with suppress(JsonRpcException):  # the refusal comes after the last diagnostics
            await self.hover()

    def marked(self, name="a.rules"):
        """The text under each diagnostic, and its message."""
        uri = self.uri(name)
        return [(self.under(uri, d.range), d.message) for d in self.client.diagnostics[uri]]

    def text(self, uri):
        if uri in self.texts:
            return self.texts[uri]
        (path,) = (path for path in self.folder.rglob("*.*") if path.as_uri() == uri)
        return path.read_bytes().decode("utf-8-sig")

    def offset(self, text, position):
        lines = re.split(r"(?<=\n)", text)
        units = lines[position.line].rstrip("\r\n").encode(self.codec)
        assert position.character * self.unit <= len(units)
        before = units[: position.character * self.unit].decode(self.codec)
        return len("".join(lines[: position.line]) + before)

    def under(self, uri, place):
        text = self.text(uri)
        return text[self.offset(text, place.start) : self.offset(text, place.end)]

    def edited(self, uri, edits):
        text = self.text(uri)
        for edit in reversed(edits):
            start, end = (self.offset(text, each) for each in (edit.range.start, edit.range.end))
            text = text[:start] + edit.new_text + text[end:]
        return text

    async def fixed(self):
        """The text after each quick fix that is offered."""
        everything = t.Range(t.Position(0, 0), t.Position(10_000, 0))
        params = t.CodeActionParams(self.file, everything, t.CodeActionContext([]))
        actions, uri = await self.client.text_document_code_action_async(params), self.file.uri
        return [self.edited(uri, action.edit.changes[uri]) for action in actions]

    async def formatted(self):
        params = t.DocumentFormattingParams(self.file, t.FormattingOptions(4, True))
        return self.edited(self.file.uri, await self.client.text_document_formatting_async(params))

    async def completions(self):
        return await self.client.text_document_completion_async(t.CompletionParams(**self.cursor))

    async def hover(self):
        found = await self.client.text_document_hover_async(t.HoverParams(**self.cursor))
        return found and found.contents.value

    async def definitions(self):
        found = await self.client.text_document_definition_async(t.DefinitionParams(**self.cursor))
        return [
            (x.uri.rpartition("/")[2], x.range.start.line, self.under(x.uri, x.range))
            for x in found
        ]

    async def renamed(self, name):
        """The new text of each file that changes."""
        params = t.RenameParams(**self.cursor, new_name=name)
        changes = (await self.client.text_document_rename_async(params)).changes
        return {uri.rpartition("/")[2]: self.edited(uri, edits) for uri, edits in changes.items()}
