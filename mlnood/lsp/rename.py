"""Give a name another spelling in every file that shares it, or say why that is not safe."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lsprotocol.types import TextEdit

from mlnood.errors import Error, RuleError
from mlnood.files import shipped
from mlnood.logic import quote
from mlnood.logic.formula import FUNCTIONS
from mlnood.logic.geometry import BUILT_IN
from mlnood.lsp.document import Document, Word, statements
from mlnood.lsp.project import Analysis, Project, from_disk
from mlnood.lsp.symbols import Symbol
from mlnood.schema import OTHER


def rename(
    project: Project, folders: Iterable[Path], document: Document, cursor: int, wanted: str
) -> dict[str, list[TextEdit]]:
    """The edits for each file's URI. Files that include this one are looked for in `folders`."""
    project.forget()
    analysis = project.analysis(document)
    use = analysis.use_at(document, cursor)
    if use is None:
        raise RuleError("there is no declared name or variable here")
    symbol, new = use.symbol, _spelt(wanted)
    others = [] if symbol.kind == "variable" else _analyses(project, folders)
    sharing = _sharing(analysis, others, symbol)
    documents: dict[Path, Document] = {}
    spans: dict[Path, set[tuple[int, int]]] = defaultdict(set)
    for each in sharing:
        _check_before(each, symbol, new)
        for use in each.uses:
            if use.symbol == symbol:
                home = each.document_of(use.source)
                word = home.word_at(use.at)
                if word is None or word.name != symbol.name:
                    raise RuleError(f"'{symbol.name}' comes from a file of names; change it there")
                if home.path.parent == shipped("rules").resolve() and home.path not in project.open:
                    raise RuleError(f"'{symbol.name}' belongs to the shipped {home.path.name}")
                documents[home.path] = home
                spans[home.path].add((word.start, word.end))
    edited = {path: _edited(project, documents[path], spans[path], new.text) for path in spans}
    for each in sharing:
        root = edited.get(each.root.path, each.root)
        for mistake in Analysis(root, project.open | edited, project.codec).mistakes:
            raise RuleError(f"that name would cause a mistake: {mistake.message}")
    return {
        home.uri: [TextEdit(home.range(*span), new.text) for span in sorted(spans[path])]
        for path, home in documents.items()
    }


def _spelt(wanted: str) -> Word:
    """The new name as a word, in quotes if it needs them and has none yet."""
    for text in wanted.strip(), quote(wanted.strip()):
        words = [word for statement in statements(text) for word in statement]
        if len(words) == 1 and words[0].name and words[0].text == text:
            return words[0]
    raise RuleError("a name cannot be empty")


def _analyses(project: Project, folders: Iterable[Path]) -> list[Analysis]:
    """Of the open files and those under `folders` that include another."""
    documents = dict(project.open)
    for folder in folders:
        for path in sorted(folder.rglob("*.rules")):
            if path.is_file() and path.resolve() not in documents:
                with suppress(Error):  # what cannot be read includes nothing
                    documents[path.resolve()] = from_disk(path, project.codec)
    including = [each for each in documents.values() if re.search("(?i)include", each.text)]
    return [Analysis(each, project.open, project.codec) for each in including]


def _sharing(first: Analysis, others: list[Analysis], symbol: Symbol) -> list[Analysis]:
    """The analyses that have a file with this symbol in common, directly or through another."""
    sharing = [first]
    for analysis in sharing:  # it grows meanwhile
        files = {Path(use.source.name) for use in analysis.uses if use.symbol == symbol}
        sharing += [x for x in others if x not in sharing and not files.isdisjoint(x.documents)]
    # A file that another includes is judged there, since it may use the names of that one.
    return [a for a in sharing if not any(a.documents.keys() < b.documents.keys() for b in sharing)]


def _check_before(analysis: Analysis, symbol: Symbol, new: Word) -> None:
    for mistake in analysis.mistakes:  # a line that cannot be read may hide a use
        raise RuleError(f"first correct the mistake at {mistake.source.where(mistake.at)}")
    concepts = analysis.reader.vocabulary.concepts.values()
    is_other = symbol.kind == "value" and OTHER in (symbol.name, new.name)
    if is_other and any(concept.open for concept in concepts):
        raise RuleError(f"'{OTHER}' is what an open concept calls its unlisted values")
    if new.name in ("true", "false"):
        raise RuleError(f"'{new.name}' is a truth value")
    geometry = BUILT_IN if analysis.reader.vocabulary.detections else ()
    if symbol.kind == "name" and new.name in (*FUNCTIONS, *geometry):
        raise RuleError(f"that name would hide the built-in '{new.name}'")
    for other in {use.symbol for use in analysis.uses} - {symbol}:
        are_apart = symbol.statement and other.statement and symbol.statement != other.statement
        if other.name == new.name and not are_apart:
            raise RuleError(f"the name '{new.name}' is already in use")


def _edited(project: Project, old: Document, spans: set[tuple[int, int]], name: str) -> Document:
    pieces, done = [], 0
    for start, end in sorted(spans):
        pieces += [old.text[done:start], name]
        done = end
    text = "".join(pieces) + old.text[done:]
    return Document(old.uri, old.folder / old.path.name, text, project.codec)
