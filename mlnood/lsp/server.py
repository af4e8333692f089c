"""The protocol: each request is turned into offsets, answered, and turned back."""

import asyncio
import gc
import os
import sys
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from zlib import crc32

from lsprotocol import types as t
from pygls.exceptions import JsonRpcException
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from mlnood.errors import Error
from mlnood.logic import Rules, limits
from mlnood.logic.layout import tidy
from mlnood.lsp.completion import complete
from mlnood.lsp.diagnostics import Problem, problems
from mlnood.lsp.document import Document
from mlnood.lsp.figures import Figures
from mlnood.lsp.hover import describe
from mlnood.lsp.project import Analysis, Project
from mlnood.lsp.rename import rename

_PAUSE = 0.01  # seconds in which edits that have queued up arrive, so that only the last is read
_NEW_OBJECTS = 1_000_000  # between collections; an analysis makes many, and nearly all of them last


class Server(LanguageServer):
    def __init__(self) -> None:
        # Whole texts are sent, because pygls would apply a partial edit by lines that editors do
        # not count: it also ends one at a form feed or U+2028.
        super().__init__("mlnood", version("mlnood"), t.TextDocumentSyncKind.Full)
        self.figures = Figures()
        self.planned: asyncio.TimerHandle | None = None  # the next diagnostics
        self.counting: set[asyncio.Task[None]] = set()

    @cached_property
    def project(self) -> Project:
        return Project(self.workspace.position_codec)

    def path(self, uri: str) -> Path:
        path = Path(self.workspace.get_text_document(uri).path)
        if uri.startswith("file:"):
            return path
        # Such as a diff view's old version, which has the path of the file and must not replace it.
        return path.parent / f"{path.name}~{crc32(uri.encode()):08x}"

    def document(self, uri: str) -> Document:
        path = self.path(uri).resolve()
        if path not in self.project.open:
            raise JsonRpcException(f"{uri} is not open", t.ErrorCodes.InvalidParams)
        return self.project.open[path]

    def place(self, uri: str, position: t.Position) -> tuple[Analysis, Document, int]:
        document = self.document(uri)
        if len(document.text) > limits.FILE_BYTES:
            raise JsonRpcException(f"{uri} is too large", t.LSPErrorCodes.RequestFailed)
        return self.project.analysis(document), document, document.offset(position)

    def problems(self, document: Document) -> list[Problem]:
        return problems(self.project.analysis(document), document, self.project.open)

    def take(self, uri: str) -> None:
        text = self.workspace.get_text_document(uri).source
        self.project.put(Document(uri, self.path(uri), text, self.project.codec))

    def publish(self) -> None:
        """For every open document, since an edit to one may matter to those that include it."""
        for document in self.project.open.values():
            found = [problem.diagnostic for problem in self.problems(document)]
            edition = self.workspace.get_text_document(document.uri).version
            self.text_document_publish_diagnostics(
                t.PublishDiagnosticsParams(document.uri, found, edition)
            )

    def count_on_data(self, uri: str) -> None:
        analysis = self.project.analysis(self.document(uri))
        if self.figures.data and analysis.root.path.is_file() and not analysis.mistakes:
            task = asyncio.create_task(self.count_or_warn(analysis.root.path))
            self.counting.add(task)  # asyncio itself does not keep a task alive
            task.add_done_callback(self.counting.discard)

    async def count_or_warn(self, path: Path) -> None:
        try:
            await self.figures.count(path)
        except Error as error:
            message = f"mlnood could not count the rules on the data: {error}"
            self.window_show_message(t.ShowMessageParams(t.MessageType.Warning, message))


server = Server()


def serve(figures: Figures) -> None:
    """Speak over standard input and output until the editor leaves."""
    Rules.parse("")  # builds the parser while the editor is still starting
    gc.freeze()
    gc.set_threshold(_NEW_OBJECTS)
    server.figures = figures
    # pygls closes the stream that it is given, and Python still needs its own at exit.
    server.start_io(stdout=os.fdopen(os.dup(sys.stdout.fileno()), "wb"))


@server.feature(t.TEXT_DOCUMENT_DID_OPEN)
def opened(params: t.DidOpenTextDocumentParams) -> None:
    server.take(params.text_document.uri)
    server.publish()
    server.count_on_data(params.text_document.uri)


@server.feature(t.TEXT_DOCUMENT_DID_CHANGE)
def changed(params: t.DidChangeTextDocumentParams) -> None:
    server.take(params.text_document.uri)
    if server.planned:
        server.planned.cancel()
    server.planned = asyncio.get_running_loop().call_later(_PAUSE, server.publish)


@server.feature(t.TEXT_DOCUMENT_DID_SAVE)
def saved(params: t.DidSaveTextDocumentParams) -> None:
    server.project.forget()
    server.publish()
    server.count_on_data(params.text_document.uri)


@server.feature(t.TEXT_DOCUMENT_DID_CLOSE)
def closed(params: t.DidCloseTextDocumentParams) -> None:
    uri = params.text_document.uri
    server.project.close(server.path(uri).resolve())
    server.text_document_publish_diagnostics(t.PublishDiagnosticsParams(uri, []))
    server.publish()


@server.feature(t.TEXT_DOCUMENT_CODE_ACTION, t.CodeActionOptions([t.CodeActionKind.QuickFix]))
def quick_fixes(params: t.CodeActionParams) -> list[t.CodeAction]:
    document, actions = server.document(params.text_document.uri), []
    for diagnostic, fix in server.problems(document):
        if fix and params.range.start.line <= diagnostic.range.start.line <= params.range.end.line:
            edit = t.TextEdit(document.range(fix.start, fix.end), fix.text)
            action = t.CodeAction(
                f"Change to {fix.text}",
                kind=t.CodeActionKind.QuickFix,
                diagnostics=[diagnostic],
                is_preferred=True,
                edit=t.WorkspaceEdit({document.uri: [edit]}),
            )
            actions.append(action)
    return actions


@server.feature(t.TEXT_DOCUMENT_FORMATTING)
def formatting(params: t.DocumentFormattingParams) -> list[t.TextEdit]:
    document = server.document(params.text_document.uri)
    try:
        text = tidy(document.source)
    except Error:  # the diagnostics already say why
        return []
    whole = document.range(0, len(document.text))
    return [] if text == document.text else [t.TextEdit(whole, text)]


@server.feature(t.TEXT_DOCUMENT_COMPLETION, t.CompletionOptions(["(", "{"]))
def completion(params: t.CompletionParams) -> list[t.CompletionItem]:
    analysis, document, cursor = server.place(params.text_document.uri, params.position)
    return complete(analysis.reader, document, cursor)


@server.feature(t.TEXT_DOCUMENT_HOVER)
def hover(params: t.HoverParams) -> t.Hover | None:
    analysis, document, cursor = server.place(params.text_document.uri, params.position)
    text = describe(analysis, server.figures, document, cursor)
    # Plain text, so that no name in quotes is taken for markup.
    return t.Hover(t.MarkupContent(t.MarkupKind.PlainText, text)) if text else None


@server.feature(t.TEXT_DOCUMENT_DEFINITION)
def definition(params: t.DefinitionParams) -> list[t.Location]:
    analysis, document, cursor = server.place(params.text_document.uri, params.position)
    word = document.name_at(cursor)
    for source, line, path in analysis.reader.includes:
        if word and source is document.source and line.at == word.start:
            return [t.Location(path.resolve().as_uri(), document.range(0, 0))]
    here, places = analysis.use_at(document, cursor), []
    for use in analysis.uses:
        if here and use.symbol == here.symbol and use.declares:
            home = analysis.document_of(use.source)
            place = t.Location(home.uri, home.range(*home.word_span(use.at)))
            if place not in places:
                places.append(place)
    return places


@server.feature(t.TEXT_DOCUMENT_PREPARE_RENAME)
def prepare_rename(params: t.PrepareRenameParams) -> t.Range | None:
    analysis, document, cursor = server.place(params.text_document.uri, params.position)
    use = analysis.use_at(document, cursor)
    return document.range(*document.word_span(use.at)) if use else None


@server.feature(t.TEXT_DOCUMENT_RENAME)
def renaming(params: t.RenameParams) -> t.WorkspaceEdit:
    _, document, cursor = server.place(params.text_document.uri, params.position)
    roots = [server.workspace.root_path, *map(to_fs_path, server.workspace.folders)]
    folders = {Path(root) for root in roots if root} or {document.folder}
    try:
        return t.WorkspaceEdit(rename(server.project, folders, document, cursor, params.new_name))
    except Error as error:
        raise JsonRpcException(str(error), t.LSPErrorCodes.RequestFailed) from None
