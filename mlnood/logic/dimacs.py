"""Import clauses in DIMACS form, plain or weighted, as rules over one Boolean `x(variable)`."""

import math
import re
from collections.abc import Iterator

from mlnood.errors import RuleError
from mlnood.logic import syntax as s
from mlnood.logic.rules import Rules
from mlnood.logic.source import Mistake, Source

SUFFIXES = (".cnf", ".wcnf", ".dimacs")

_HEADER = re.compile(r"^\s*p\s+(w?cnf)\s+([0-9]{1,18})\s+([0-9]{1,18})(?: +([0-9]{1,18}))?", re.M)
_LITERAL = re.compile(r"-?[0-9]{1,18}")
_WEIGHT = re.compile(r"h|[0-9]{1,18}(\.[0-9]+)?")


def convert(source: Source, *, learn: bool = False) -> str:
    """The text of a rule file. Plain clauses are hard, unless their weights are to be learned."""
    header = _HEADER.search(source.text)
    if header is None and not source.name.lower().endswith(".wcnf"):  # which may do without
        raise RuleError(f"{source.name} has no line such as 'p cnf 41 243', so it is not DIMACS")
    is_weighted = header is None or header[1] == "wcnf"
    hard_from = float(header[4]) if header and header[4] else math.inf
    variables = int(header[2]) if header else None
    clauses = list(_clauses(source, is_weighted, variables))
    if header and len(clauses) != int(header[3]):
        message = f"this promises {header[3]} clauses, but the file has {len(clauses)}"
        raise Mistake(source, header.start(3), message)
    if not variables and not clauses:
        raise RuleError(f"{source.name} holds no clause")
    variables = variables or max(abs(x) for _, literals in clauses for x in literals)
    lines = [f"domain variable: 1..{variables}", "concept x(variable)", ""]
    for weight, literals in clauses:
        text = " or ".join(f"x({x})" if x > 0 else f"not x({-x})" for x in literals)
        is_hard = weight >= hard_from
        if learn and not (is_weighted and is_hard):
            lines.append(text)
        else:
            lines.append(f"{text} @ {s.show_weight(math.inf if is_hard else weight, None)}")
    text = "\n".join(lines) + "\n"
    Rules.of(Source(text, f"{source.name} (converted)"), None)
    return text


def _clauses(
    source: Source, is_weighted: bool, variables: int | None
) -> Iterator[tuple[float, list[int]]]:
    """Each clause's weight and literals. A clause ends at 0, whatever the lines are."""
    weight, literals, at = None, [], 0
    for at, word in _words(source):
        if is_weighted and weight is None:
            if not _WEIGHT.fullmatch(word):
                raise Mistake(source, at, "a weighted clause starts with a number or with h")
            weight = math.inf if word == "h" else float(word)
        elif not _LITERAL.fullmatch(word):
            raise Mistake(source, at, "a literal is a whole number")
        elif variables is not None and abs(int(word)) > variables:
            raise Mistake(source, at, f"the header declares only {variables} variables")
        elif int(word):
            literals.append(int(word))
        elif not literals:
            raise Mistake(source, at, "this clause is empty, so it can never hold")
        else:
            yield math.inf if weight is None else weight, literals
            weight, literals = None, []
    if literals or weight is not None:
        raise Mistake(source, at, "the last clause does not end in 0; the file may be cut short")


def _words(source: Source) -> Iterator[tuple[int, str]]:
    for line in re.finditer(r"\S.*", source.text):
        if line[0].startswith("%"):  # SATLIB's files end so
            return
        if not line[0].startswith(("c", "p")):
            for word in re.finditer(r"\S+", line[0]):
                yield line.start() + word.start(), word[0]
