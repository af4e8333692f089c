"""The work of grounding, counted before any of it is done."""

import math
from collections.abc import Iterable

from mlnood.logic import formula as f
from mlnood.logic import limits
from mlnood.logic.formula import count_bindings, head_and_body
from mlnood.logic.rule import Rule
from mlnood.logic.vocabulary import Vocabulary

_UNCOUNTED = {f.Eq, f.Ne, f.Indicator, f.DefinedTruth, f.DefinedTerm}  # in the size of a formula
_REAL_TERM = 10  # exact arithmetic on a term takes as long as grounding so many others


def waits_for_evidence(rule: Rule, vocabulary: Vocabulary) -> bool:
    """Whether a rule is left ungrounded for now, since given facts may settle most of it."""
    if vocabulary.detections:
        return True
    if rule.grounding_count <= limits.EAGER_GROUNDINGS:
        return False
    has_relation = any(each.given and each.domains for each in vocabulary.concepts.values())
    return has_relation and rule.reads.isdisjoint(vocabulary.numbers)


def without_waiting(rules: Iterable[Rule], vocabulary: Vocabulary) -> list[Rule]:
    return [rule for rule in rules if not waits_for_evidence(rule, vocabulary)]


class Budget:
    """Adds up the rules that it admits."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.groundings = self.terms = 0

    def admit(self, rule: Rule, to_come: int = 0, waits: bool = False) -> None:
        """Refuse `rule` if it is too much, with the rest of its template still `to_come`."""
        groundings = 0 if waits else rule.grounding_count
        terms = count_terms(head_and_body(rule.formula)[1], self.vocabulary)
        ahead = groundings * (1 + to_come)
        for amount, limit, what in [
            (self.groundings + ahead, limits.GROUNDINGS, "the number of groundings"),
            (terms, limits.FORMULA_SIZE, "the number of terms in one grounding"),
            (self.terms + ahead * terms, limits.PROGRAM_SIZE, "the number of ground terms"),
        ]:
            if amount > limit:
                figure = f"{amount:,}" if amount < 10**18 else f"about 1e{math.log10(amount):.0f}"
                raise rule.error(f"takes {what} to {figure}, past the limit of {limit:,}")
        self.groundings += groundings
        self.terms += groundings * terms


def count_terms(term: f.Term, vocabulary: Vocabulary) -> int:
    """The size of one grounding with its quantifiers written out. Two values make a term."""
    kind, operands = type(term), term.args
    if kind in (f.Eq, f.Ne) and type(operands[1]) is f.Constant:  # by far the commonest case
        return count_terms(operands[0], vocabulary)
    if concept := vocabulary.concept_of(term):
        return (len(concept.values) + 1) // 2
    if kind in (f.ForAll, f.Exists, f.Total):
        return 1 + count_terms(operands[0], vocabulary) * count_bindings(operands[1:])
    if kind is f.In:
        return count_terms(operands[0], vocabulary) + (len(operands) - 1) // 2
    if kind in f.COMPARISONS.values() and any(map(vocabulary.is_real, operands)):
        return _REAL_TERM * (1 + sum([count_terms(operand, vocabulary) for operand in operands]))
    if kind in (f.Eq, f.Ne):  # a constant costs nothing beside the term that it is compared with
        operands = [operand for operand in operands if f.value_in(operand) is None]
    inside = sum([count_terms(operand, vocabulary) for operand in operands])
    return max(inside, 1) if kind in _UNCOUNTED else 1 + inside
