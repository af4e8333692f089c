"""The documents that an editor has open, and the analysis of each."""

from bisect import bisect_right
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from pygls.workspace import PositionCodec

from mlnood.errors import Error
from mlnood.logic import Rules
from mlnood.logic import syntax as s
from mlnood.logic.lint import Finding, failed_examples, lint
from mlnood.logic.reader import Reader
from mlnood.logic.source import Mistake, Source, read_rules
from mlnood.lsp.blocks import parse_in_blocks
from mlnood.lsp.document import Document, statements
from mlnood.lsp.symbols import Use, uses


class Analysis:
    """What a document and its includes say. Those in `unsaved` are not read from disk."""

    def __init__(self, root: Document, unsaved: dict[Path, Document], codec: PositionCodec) -> None:
        documents = {root.path: root}

        # As a method it would close a circle of references, and slow collections would free it.
        def open_file(path: Path) -> Source:
            document = unsaved.get(path.resolve()) or from_disk(path, codec)
            documents[document.path] = document
            return document.source

        self.root, self.documents = root, documents
        self.reader = Reader(open_file=open_file, parse=parse_in_blocks)
        self.findings: list[Finding] = []
        self.mistakes: list[Mistake] = []
        try:
            rules = Rules(*self.reader.read(root.source, root.folder))
            self.findings = lint(rules) + failed_examples(self.reader)
        except Mistake as mistake:
            self.mistakes = [mistake]
        except Error as error:  # the report of all mistakes, or else one that has no place
            found = list(self.reader.mistakes.found.values())
            self.mistakes = found or [Mistake(Source("", str(root.path)), 0, str(error))]

    @cached_property
    def _by_name(self) -> dict[str, Document]:
        return {str(path): document for path, document in self.documents.items()}

    def document_of(self, source: Source) -> Document:
        return self._by_name[source.name]

    @cached_property
    def uses(self) -> list[Use]:
        return list(uses(self.reader))

    def use_at(self, document: Document, cursor: int) -> Use | None:
        word = document.name_at(cursor)
        if word is None:
            return None
        here = (use for use in self.uses if use.at == word.start and use.symbol.name == word.name)
        return next((use for use in here if use.source is document.source), None)

    def rule_span(self, document: Document, at: int) -> tuple[int, int]:
        """Where the last rule or example that begins at or before `at` starts and ends."""
        starts = self._rule_starts[document.source]
        index = bisect_right(starts, at)
        if not index:
            return at, at
        start = starts[index - 1]
        end = starts[index] if index < len(starts) else len(document.text)
        found = statements(document.text[start:end], start)
        return (found[0][0].start, found[0][-1].end) if found else (at, at)

    @cached_property
    def _rule_starts(self) -> dict[Source, list[int]]:
        starts: dict[Source, list[int]] = defaultdict(list)
        for source, line in self.reader.statements:
            if isinstance(line, s.RuleLine):
                parts = [line.name, *(binder.name for binder in line.each), line.formula]
                first = min(part.at for part in parts if part)
                starts[source].append(self.document_of(source).line_start(first))
            elif isinstance(line, s.ExampleLine):
                starts[source].append(self.document_of(source).line_start(line.at))
        return starts


def from_disk(path: Path, codec: PositionCodec) -> Document:
    return Document(path.resolve().as_uri(), path, read_rules(path), codec)


class Project:
    def __init__(self, codec: PositionCodec) -> None:
        self.codec = codec
        self.open: dict[Path, Document] = {}
        self._analyses: dict[Path, Analysis] = {}

    def put(self, document: Document) -> None:
        self.open[document.path] = document
        for root, analysis in list(self._analyses.items()):
            if document.path in analysis.documents:
                del self._analyses[root]

    def close(self, path: Path) -> None:
        self.open.pop(path, None)
        self.forget()

    def forget(self) -> None:
        """Files on disk may have changed."""
        self._analyses.clear()

    def analysis(self, document: Document) -> Analysis:
        """A file that an open file includes is read as a part of it, and may use its names."""
        for root in self.open.values():
            if root.path not in self._analyses:
                self._analyses[root.path] = Analysis(root, self.open, self.codec)
        wholes = [each for each in self._analyses.values() if document.path in each.documents]
        return max(wholes, key=lambda each: (len(each.documents), each.root is document))
