"""Which of the declared names a rule reads."""

from sympy import Symbol

from mlnood.logic.formula import walk
from mlnood.logic.rule import Rule


def names_read(rule: Rule) -> set[str]:
    """Of concepts, numbers and look-up tables. Values and variables are other kinds of symbol."""
    return {term.name for term in walk(rule.formula) if type(term) is Symbol}
