"""Plain words for syntax errors: what the writer probably meant, and how to write it."""

import re
from collections.abc import Collection
from itertools import takewhile

from lark import Token

from mlnood.errors import did_you_mean
from mlnood.logic.source import Mistake
from mlnood.logic.syntax import KEYWORDS

OPENERS = {"LPAR": "RPAR", "LSQB": "RSQB", "LBRACE": "RBRACE"}
CLOSERS = set(OPENERS.values())
_WORDS = {"NAME", "STRING", "NUMBER"}
_STATEMENTS = ["concept", "domain", "define", "include", "each", "forall", "exists", "not"]
_STATEMENTS += ["number", "given", "flags", "example"]
AFTER_AT = "after '@' comes a number, hard, normal(mean, scale) or laplace(mean, scale)"
_EXAMPLE = "an example reads 'example keeps RULE: FACTS' or 'example breaks RULE: FACTS'"
_OTHER_SPELLINGS = {"implies": "->", "then": "->", "iff": "<->", "v": "or", "is": "=", "mod": "%"}
_OTHER_SIGNS = {
    "=<": "'at most' is written '<='",
    "<>": "'is not' is written '!='",
    "**": "there are no powers; multiply instead, as in 'x * x'",
}
# Quoted text and comments come first, so that nothing inside them is taken for a bare name.
_BARE_NAME = re.compile(r"""'[^']*'|"[^"]*"|#.*|(?P<name>\w+(?:[-/.]\w+)+)""")
_DECIMAL = re.compile(r"\d+\.\d+")
_STRAYS = dict.fromkeys("\"'“”„‘’", "this quote is never closed") | {
    ";": "write one statement on each line, and commas between the values of a list",
    "/": "a comment starts with '#'",
    "\\": "LaTeX is not read; write ->, and, or, not, forall, or the symbols themselves",
}


def diagnose(words: list[Token], culprit: Token, expected: Collection[str]) -> tuple[int, str]:
    """Where to point and what to say, when the parser stops at `culprit` among `words`."""
    before = words_before(words, culprit)
    if found := bracket(before, culprit) or _opening(words, len(before)):
        return found[0].start_pos or 0, found[1]
    if culprit.type == "$END":
        return words[-1].end_pos or 0, _unfinished(words)
    return culprit.start_pos or 0, _unexpected(words, len(before), expected)


def words_before(words: list[Token], culprit: Token) -> list[Token]:
    """All of them, if the parser stopped at the end."""
    return list(takewhile(lambda word: word is not culprit, words))


def bracket(before: list[Token], culprit: Token) -> tuple[Token, str] | None:
    """The bracket to blame, if any, and what to say of it."""
    opened = []
    for word in before:
        if word.type in OPENERS:
            opened.append(word)
        elif word.type in CLOSERS:
            opened.pop()
    if culprit.type in CLOSERS and not opened:
        return culprit, "this bracket was never opened"
    if culprit.type in CLOSERS and culprit.type != OPENERS[opened[-1].type]:
        return culprit, f"this bracket does not match the '{opened[-1]}' before it"
    if opened and culprit.type in ("$END", "AT"):
        return opened[-1], "this bracket is never closed"
    return None


def _opening(words: list[Token], index: int) -> tuple[Token, str] | None:
    """A mistake at the start of a line, which the parser may only notice later."""
    first, second = words[0], words[1].type if words[1:] else None
    if first.type == "_IF":
        return first, "write 'if a then b' as 'a -> b'"
    for word in words[: index + 1]:
        if word.type == "MODULO" and word.column == 1:
            return word, "a comment starts with '#'"
    if first.lower() == "given" and second == "_CONCEPT":
        return words[1], "'given' takes the place of 'concept', as in 'given weather: {dry, wet}'"
    if index == 1 and first.type == "NUMBER" and second == "COLON":
        return first, "a name that reads as a number needs quotes"
    if index == 1 and first.type == "NUMBER" and second:
        return first, f"a weight goes after its rule, as in '... @ {first}'"
    is_word_pair = index == 1 and first.type == "NAME" and second in _WORDS
    if is_word_pair and (hint := did_you_mean(first.lower(), _STATEMENTS)):
        return first, f"'{first}' is not a keyword{hint}"
    return None


def _unfinished(words: list[Token]) -> str:
    kinds = [word.type for word in words]
    if kinds[-1] == "AT":
        return AFTER_AT
    if kinds[0] == "_EXAMPLE" and "COLON" not in kinds:
        return _EXAMPLE
    if kinds[0] == "_DOMAIN":
        return "a domain lists its objects, as in 'domain person: {anna, bob}'"
    if kinds[0] == "_FLAGS":
        return "flags list their concepts, as in 'flags attributes: {young, smiling}'"
    if kinds[0] == "_DEFINE" and "EQ" not in kinds:
        return "a definition reads 'define NAME = FORMULA'"
    return f"something must follow '{words[-1]}'"


def _unexpected(words: list[Token], index: int, expected: Collection[str]) -> str:
    culprit, kinds = words[index], [word.type for word in words]
    kind, last = culprit.type, kinds[index - 1] if index else None
    if kind == "STRAY":
        return _STRAYS.get(
            culprit[0], f"'{culprit}' means nothing here; a name with it needs quotes"
        )
    if index and (hint := _two_words(words[index - 1], culprit, words[index + 1 : index + 2])):
        return hint
    if kinds[0] == "_EXAMPLE" and ("COLON" not in kinds[:index] or kind == "AT"):
        return _EXAMPLE
    if kinds[0] == "_INCLUDE":
        return 'include takes one file name in quotes, as in: include "signs.rules"'
    if kind == "DOT" and index == len(words) - 1:
        return "a rule ends without a full stop; write '@ hard' to make it hard"
    if "AT" in kinds[:index] and last in ("NUMBER", "RPAR", "NAME"):
        return "a rule ends with one weight: a number, hard, or a prior such as normal(0, 1)"
    starts_over = index and culprit.line != words[index - 1].line and kind.startswith("_")
    if starts_over:
        return f"the statement above this line is not finished, or '{culprit}' needs quotes"
    if culprit.lower() in KEYWORDS and "NAME" in expected and "LPAR" not in expected:
        return f"'{culprit}' is a keyword; as a name it needs quotes: \"{culprit}\""
    if last == "LBRACE" and kind == "RBRACE":
        return "a list needs at least one value"
    if "RBRACE" in expected and kinds[:index].count("LBRACE") > kinds[:index].count("RBRACE"):
        return "values are separated by commas, and one with spaces or signs needs double quotes"
    if "_REAL" in kinds and kind in ("COLON", "EQ", "IN"):
        return "a number takes any value; bound it with a rule, such as '0 <= speed <= 130'"
    if kinds[0] in ("_CONCEPT", "_DOMAIN", "_GIVEN", "_REAL", "_FLAGS"):
        return _declaration(words, index)
    if kind == "LBRACE" and last in ("EQ", "NE"):
        return "test for one of several values with 'in' or 'not in'"
    if kind in _WORDS and last in _WORDS | CLOSERS:
        if spelling := _OTHER_SPELLINGS.get(culprit.lower()):
            return f"'{culprit}' is not an operator; did you mean '{spelling}'?"
        if index >= 3 and kinds[index - 3] in ("FORALL", "EXISTS") and kinds[index - 2] == "NAME":
            return "the variables of a quantifier are separated by commas"
        hint = did_you_mean(culprit.lower(), ["and", "or", "xor", "in", "for"])
        return f"an operator is missing before '{culprit}'{hint or ', or a name needs quotes'}"
    if kind == "COMMA":
        return "a comma cannot join formulas; write 'and', or put each rule on its own line"
    if last in _WORDS | CLOSERS:
        return f"'{culprit}' cannot follow '{words[index - 1]}'"
    if "LPAR" in expected:
        quoted = ", which as a name needs quotes" if culprit.lower() in KEYWORDS else ""
        return f"a formula or value is missing before '{culprit}'{quoted}"
    return f"{'a name' if 'NAME' in expected else 'a number'} is missing before '{culprit}'"


def _two_words(last: Token, culprit: Token, following: list[Token]) -> str | None:
    """Arithmetic as other languages write it, which the parser sees as two words."""
    if last.end_pos != culprit.start_pos:
        return None
    if last.type == "NUMBER" and culprit == "," and following and following[0].isdigit():
        return "write decimals with a point, as in 1.5, and thousands with no separator"
    return _OTHER_SIGNS.get(last + culprit)


def _declaration(words: list[Token], index: int) -> str:
    if words[1].type == "_REAL":  # after `given`
        words, index = words[1:], index - 1
    kind, kinds = words[index].type, [word.type for word in words[:index]]
    if index == 1 and kind == "NUMBER":
        return "a name that reads as a number needs quotes"
    if index == 2 and kind == "COMMA":
        return "declare one name on each line"
    if index == 2 and kind in ("NAME", "MINUS", "DIVIDE", "DOT"):
        return "a name with spaces or signs in it needs double quotes"
    if "COLON" not in kinds and kind in ("EQ", "LBRACE", "NUMBER", "IN"):
        return "put ':' before the values, as in 'concept color: {red, blue}'"
    return "values are a list in braces, such as {red, blue}, or a range, such as 0..9"


def unquoted_name(mistake: Mistake, known: Collection[object]) -> Mistake:
    """If a known name such as `marital-status` stands unquoted on its line, that is the mistake."""
    source = mistake.source
    for match in _BARE_NAME.finditer(source.text, *source.line_span(mistake.at)):
        if (name := match["name"]) and name.casefold() in known and not _DECIMAL.fullmatch(name):
            message = f'this name needs double quotes, or it is read as arithmetic: "{name}"'
            return Mistake(source, match.start(), message)
    return mistake
