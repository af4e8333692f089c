"""Plain words for syntax errors."""

from lark import Token


def diagnose(words: list[Token], culprit: Token, expected: set[str]) -> tuple[int, str]:
    """Where to point and what to say, when the parser stops at `culprit` among `words`."""
    if culprit.type == "$END":
        return words[-1].end_pos, "the statement is not finished"
    return culprit.start_pos, f"unexpected '{culprit}'"
