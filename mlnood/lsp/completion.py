"""What may be typed at a place. A half-typed line does not parse, so this looks at its words."""

from collections.abc import Iterable

from lsprotocol.types import CompletionItem, TextEdit
from lsprotocol.types import CompletionItemKind as Kind

from mlnood.logic import quote
from mlnood.logic.formula import FUNCTIONS
from mlnood.logic.geometry import BUILT_IN
from mlnood.logic.hints import CLOSERS, OPENERS
from mlnood.logic.reader import Reader
from mlnood.logic.syntax import RuleLine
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


def complete(reader: Reader, document: Document, cursor: int) -> list[CompletionItem]:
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
        for order, (text, kind, detail) in enumerate(_choices(reader, before))
    ]


def _choices(reader: Reader, before: list[Word]) -> list[Choice]:
    """What may follow these words of a statement."""
    known = reader.vocabulary
    if not before:
        return _names(known) + _keywords(_OPENING_WORDS + _PREFIXES)
    if before[0].kind in _DECLARING:
        return _in_declaration(known, before)
    if before[0].kind == "_EXAMPLE" and all(word.kind != "COLON" for word in before):
        return _in_head_of_example(reader, before)
    return _in_formula(known, before)


def _in_declaration(known: Vocabulary, before: list[Word]) -> list[Choice]:
    bracket, _ = _open_bracket(before)
    if bracket is not None and before[bracket].kind == "LPAR":
        return _named(known.domains, Kind.Enum, "domain")
    if before[-1].kind == "_GIVEN":
        return _keywords(["number"])
    if before[-1].kind != "COLON":
        return []
    words = ["detections", "from"] if before[0].kind == "_DOMAIN" else ["from"]
    return _lists(known) + _keywords(words)


def _in_head_of_example(reader: Reader, before: list[Word]) -> list[Choice]:
    if before[-1].kind == "_EXAMPLE":
        return _keywords(["keeps", "breaks"])
    if before[-1].kind not in ("_KEEPS", "_BREAKS"):
        return []
    rules = [line for _, line in reader.statements if isinstance(line, RuleLine)]
    return _named([rule.name.text for rule in rules if rule.name], Kind.Reference, "rule")


def _in_formula(known: Vocabulary, before: list[Word]) -> list[Choice]:
    last = before[-1].kind
    bracket, commas = _open_bracket(before)
    if last == "AT":
        return _keywords(["hard", "normal", "laplace"])
    if last in ("IN", "NOT_IN"):
        return _lists(known)
    if last in ("_INCLUDE", "_DEFINE", "_EACH", "_FOR", "FORALL", "EXISTS"):
        return []  # a new name comes next
    if last in ("EQ", "NE") and (found := _values(known, before[:-1])):
        return found
    if bracket and last in ("LBRACE", "LPAR", "COMMA"):
        if before[bracket].kind == "LBRACE":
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
