"""The standard layout of a rule file.

It works on tokens, so that comments, line breaks and brackets stay where their writer put them.
"""

from itertools import groupby

from lark import Token

from mlnood.logic.hints import CLOSERS, OPENERS
from mlnood.logic.parser import RULES, SPELLING, parse, split
from mlnood.logic.source import Mistakes, Source

_ENDS_OPERAND = {"NAME", "STRING", "NUMBER", *CLOSERS}
_INDENT = "    "


def tidy(source: Source) -> str:
    """The text with ASCII operators, even spacing, and comments in line with their neighbours."""
    mistakes = Mistakes()
    parse(source, mistakes)
    mistakes.report()
    stream = RULES.tokens(source)
    code = [""] * (source.text.count("\n") + 1)
    inside: set[int] = set()  # lines in the middle of a statement
    for words in split(source, stream):
        first, last = (source.line(word.start_pos or 0) - 1 for word in (words[0], words[-1]))
        inside.update(range(first + 1, last + 1))
        for word, (space, text) in zip(words, _spell(words), strict=True):
            line = source.line(word.start_pos or 0) - 1
            closes_statement = word.type in CLOSERS and word is words[-1]
            indent = "" if line == first or closes_statement else _INDENT
            code[line] += (space if code[line] else indent) + text
    comments = [""] * len(code)
    for token in stream:
        if token.type == "COMMENT":
            comments[source.line(token.start_pos or 0) - 1] = token.rstrip()
    return "".join(f"{line}\n" for line in _with_comments(code, comments, inside))


def _with_comments(code: list[str], comments: list[str], inside: set[int]) -> list[str]:
    """Comments after code line up with their neighbours, and runs of blank lines become one."""
    lines = []
    for trailing, group in groupby(range(len(code)), lambda n: bool(code[n] and comments[n])):
        run = list(group)
        width = max(len(code[n]) for n in run)
        for n in run:
            if trailing:
                lines.append(f"{code[n]:{width}}  {comments[n]}")
            elif code[n]:
                lines.append(code[n])
            elif comments[n]:
                lines.append(_INDENT + comments[n] if n in inside else comments[n])
            elif lines and lines[-1]:
                lines.append("")
    if lines and not lines[-1]:
        lines.pop()
    return lines


def _spell(words: list[Token]) -> list[tuple[str, str]]:
    """For each token, the space before it and its text."""
    kinds = [word.type for word in words] + ["$END"] * 2
    heads = {_last_binder_word(kinds, i) for i, k in enumerate(kinds) if k in ("FORALL", "EXISTS")}
    spelt = []
    hugs = True  # whether the token before holds on to this one
    for index, word in enumerate(words):
        kind, text = word.type, SPELLING.get(word.type, word.value)
        after_operand = index > 0 and kinds[index - 1] in _ENDS_OPERAND and index - 1 not in heads
        if kind.startswith("_") or kind == "NUMBER":
            text = text.lower().replace("−", "-")
        elif kind == "STRING" and '"' not in word[1:-1] and not word[:-1].endswith("\\"):
            text = f'"{word[1:-1]}"'
        elif kind == "ELLIPSIS":
            text = "..."
        elif kind == "DOT":
            text = ":"
        is_call = kind in ("LPAR", "LSQB") and after_operand
        tight = hugs or is_call or kind in CLOSERS or text in (",", ":", "..")
        hugs = kind in OPENERS or text == ".." or (kind in ("PLUS", "MINUS") and not after_operand)
        if index in heads and kinds[index + 1] not in ("COLON", "DOT"):
            text += ":"
        spelt.append(("" if tight else " ", text))
    return spelt


def _last_binder_word(kinds: list[str], index: int) -> int:
    """Where the variables of the quantifier at `index` end, since a textbook puts no colon."""
    while True:
        index += 1  # the variable
        if kinds[index + 1] == "IN":
            index += 2
            if kinds[index] == "LBRACE":
                index = kinds.index("RBRACE", index)
            elif kinds[index] not in ("NAME", "STRING"):
                index = kinds.index("NUMBER", kinds.index("NUMBER", index) + 1)
        if kinds[index + 1] != "COMMA":
            return index
        index += 1
