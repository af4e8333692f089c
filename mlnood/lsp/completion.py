"""What may be typed at a place. A half-typed line does not parse, so this looks at its words."""

from collections.abc import Iterable

from lsprotocol.types import CompletionItem, TextEdit
from lsprotocol.types import CompletionItemKind as Kind

from mlnood.logic import quote
from mlnood.logic.formula import FUNCTIONS
from mlnood.logic.geometry import BUILT_IN
from mlnood.logic.hints import CLOSERS, OPENERS
from mlnood.logic.vocabulary import Vocabulary
from mlnood.lsp.document import Document, Word, statements
from mlnood.lsp.symbols import objects, values
from mlnood.schema import ANY_BOX, Value

Choice = tuple[str, Kind, str]  # the text, its icon, and what it is

_LINES_ABOVE = 40  # in which the start of the statement is looked for
_DECLARING = {"_CONCEPT", "_DOMAIN", "_GIVEN", "_REAL", "_FLAGS"}
_OPENING_WORDS = ["concept", "number", "given", "flags", "domain", "define", "include", "each"]
_OPENING_WORDS += ["example"]
_PREFIXES = ["not", "forall", "exists", "count", "sum", *FUNCTIONS]
_INFIXES = ["and", "or", "xor", "in", "not in", "for", "if"]


def complete(known: Vocabulary, document: Document, cursor: int) -> list[CompletionItem]:
    start = end = cursor
    for word in document.words_on_line(cursor):
        if word.start < cursor <= word.end:
            if word.kind == "COMMENT":
                return []
            if word.kind == "STRAY":  # an open quote, which takes the rest of its line
                start = word.start
            elif word.kind == "STRING" or word.text[-1].isalnum() or word.text[-1] == "_":
                start, end = word.start, word.end
    # The stand-in for the word to come lets the parser say which statement it would belong to.
    above = document.text[document.line_start(start, _LINES_ABOVE) : start]
    before = statements(f"{above} x")[-1][:-1]
    place, is_quoted = document.range(start, end), document.text[start:cursor].startswith('"')
    return [
        CompletionItem(
            text,
            kind=kind,
            detail=detail,
            sort_text=f"{order:06}",
            filter_text=text if is_quoted else text.strip('"'),
            text_edit=TextEdit(place, text),
        )
        for order, (text, kind, detail) in enumerate(_choices(known, before))
    ]


def _choices(known: Vocabulary, before: list[Word]) -> list[Choice]:
    if not before:
        return _names(known) + _keywords(_OPENING_WORDS + _PREFIXES)
    last = before[-1].kind
    bracket, commas = _open_bracket(before)
    opener = before[bracket].kind if bracket is not None else None
    if before[0].kind in _DECLARING:
        if opener == "LPAR":
            return _named(known.domains, Kind.Enum, "domain")
        if last != "COLON":
            return []
        return _lists(known) + _keywords(["detections"] if before[0].kind == "_DOMAIN" else [])
    if before[0].kind == "_EXAMPLE" and all(word.kind != "COLON" for word in before):
        return _keywords(["keeps", "breaks"] if last == "_EXAMPLE" else [])
    if last == "AT":
        return _keywords(["hard", "normal", "laplace"])
    if last in ("IN", "NOT_IN"):
        return _lists(known)
    if last in ("_INCLUDE", "_DEFINE", "_EACH", "_FOR", "FORALL", "EXISTS"):
        return []  # a new name comes next
    if last in ("EQ", "NE") and (found := _values(known, before[:-1])):
        return found
    if bracket and last in ("LBRACE", "LPAR", "COMMA"):
        if opener == "LBRACE":
            everything = sorted(known.constants, key=str)
            found = _values(known, before[: bracket - 1])
            return found or _names(known) + _named(everything, Kind.EnumMember, "value")
        if arguments := objects(known, before[bracket - 1].name or "", commas):
            return _named(arguments, Kind.EnumMember, "object")
    is_binding = any(word.kind in ("FORALL", "EXISTS") for word in before)  # may lack its colon
    if last in ("NAME", "STRING", "NUMBER", *CLOSERS):
        return _keywords(_INFIXES) + (_names(known) if is_binding else [])
    return _names(known) + _keywords(_PREFIXES)


def _open_bracket(words: list[Word]) -> tuple[int | None, int]:
    """The index of the innermost bracket that is still open, and the commas directly in it."""
    depth = commas = 0
    for index in reversed(range(len(words))):
        kind = words[index].kind
        if kind in OPENERS and not depth:
            return index, commas
        depth += (kind in CLOSERS) - (kind in OPENERS)
        commas += kind == "COMMA" and not depth
    return None, 0


def _values(known: Vocabulary, subject: list[Word]) -> list[Choice]:
    """What the concept that these words end with can equal: its values, then other concepts."""
    if subject and subject[-1].kind == "RPAR":
        subject = subject[: _open_bracket(subject[:-1])[0] or 0]
    name = (subject[-1].name if subject else None) or ""
    if name in known.concepts and known.concepts[name].boolean:
        return _keywords(["true", "false"]) + _names(known)
    own = dict.fromkeys(values(known, name))
    others = [other for other in known.names() if not own.keys().isdisjoint(values(known, other))]
    if own and not objects(known, name, 0):  # with arguments it may be compared with itself
        others.remove(name)
    listed = _named(own, Kind.EnumMember, f"value of {name}")
    return listed + _named(others, Kind.Field, "concept")


def _names(known: Vocabulary) -> list[Choice]:
    return [
        *_named(known.concepts, Kind.Field, "concept"),
        *_named(known.numbers, Kind.Field, "number"),
        *_named([*known.defines, *known.lookups], Kind.Function, "definition"),
        *_named(BUILT_IN if known.detections else (), Kind.Function, "geometry"),
    ]


def _lists(known: Vocabulary) -> list[Choice]:
    with_values = [name for name in known.names() if values(known, name)]
    return [
        *_named(known.domains, Kind.Enum, "domain"),
        *_named(known.flags, Kind.Enum, "flags"),
        *_named(with_values, Kind.Field, "its values"),
    ]


def _named(names: Iterable[Value], kind: Kind, detail: str) -> list[Choice]:
    return [(quote(name), kind, detail) for name in names if name != ANY_BOX]


def _keywords(words: list[str]) -> list[Choice]:
    return [(word, Kind.Keyword, "keyword") for word in words]
