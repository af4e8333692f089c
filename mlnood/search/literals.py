"""Literals over the concepts without arguments, and generated candidates as rows of them.

Literal 2i says that a concept has the i-th of all values, and literal 2i + 1 denies it. A Boolean
has one value here, "true". Generated candidates are too many to compile, so their violations are
computed as products of their literals' probabilities.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlnood.data import Evidence
from mlnood.logic import formula as f
from mlnood.schema import Concept

FORMS = ("implies", "or", "and", "xor")
_CONNECTIVES = {"implies": f.Or, "or": f.Or, "and": f.And, "xor": f.Xor}


class Block(NamedTuple):
    """Candidates of one form and length. An implication is stored as the clause that it means."""

    form: str
    literals: np.ndarray  # (candidates, length)


def negation(literals: Any) -> Any:
    return literals ^ 1


def is_denial(literals: Any) -> Any:
    return literals % 2 == 1


def value_of(literals: Any) -> Any:
    return literals // 2


class Literals:
    def __init__(self, concepts: Sequence[Concept]) -> None:
        self.concepts = list(concepts)
        self.values = [
            (concept, index)
            for concept in concepts
            for index in ([1] if concept.boolean else range(len(concept.values)))
        ]
        number = {concept.name: index for index, concept in enumerate(concepts)}
        owners = [number[concept.name] for concept, _ in self.values]
        self.concept_of = np.repeat(owners, 2).astype(int)
        self.count = len(self.concept_of)
        self.true, self.false = self.count, self.count + 1  # two more, which are constant

    def of_concept(self, number: int) -> np.ndarray:
        return np.flatnonzero(self.concept_of == number)

    def concept(self, literal: int) -> Concept:
        return self.values[value_of(literal)][0]

    def formula(self, form: str, literals: list[int]) -> f.Formula:
        """An implication's premises are its denials, as people write it."""
        premises: list[int] = []
        if form == "implies":
            literals = sorted(literals, key=self._place_in_implication)
            premise_count = min(sum(map(is_denial, literals)), len(literals) - 1)
            premises, literals = literals[:premise_count], literals[premise_count:]
        operands = [self._formula_of(literal) for literal in literals]
        body = f.parity(operands) if form == "xor" else f.joined(_CONNECTIVES[form], operands)
        if not premises:
            return body
        condition = f.joined(f.And, [self._formula_of(negation(each)) for each in premises])
        return f.Implies(condition, body)

    def _place_in_implication(self, literal: int) -> tuple[bool, int]:
        """Denials first, and of those the concept with more values, such as a class."""
        return not is_denial(literal), -len(self.concept(literal).values)

    def _formula_of(self, literal: int) -> f.Formula:
        concept, index = self.values[value_of(literal)]
        if not is_denial(literal):
            return f.literal(concept, index)
        if len(concept.values) == 2:
            return f.literal(concept, 1 - index)
        return f.opposite(f.literal(concept, index))

    def probabilities(self, evidence: Evidence, dtype: Any) -> np.ndarray:
        """Of each literal, the two constant ones too, (literals, rows)."""
        blocks = []
        for concept in self.concepts:
            probs = value_probabilities(evidence, concept, dtype)
            if concept.boolean:
                blocks.append(probs[::-1])
                continue
            # The values before each plus those after it, since 1 − p would round small ones away.
            others = np.zeros_like(probs)
            others[1:] += probs[:-1].cumsum(0)
            others[:-1] += probs[:0:-1].cumsum(0)[::-1]
            blocks.append(np.stack([probs, others], 1).reshape(-1, evidence.rows))
        constants = np.full((2, evidence.rows), [[1], [0]], dtype)
        return np.concatenate([*blocks, constants])

    def false_with_repeats(self, block: Block, probs: np.ndarray) -> np.ndarray:
        """`false_probability` where a candidate may name a concept twice.

        Its values exclude each other, so such a candidate is summed over them.
        """
        false = false_probability(block, probs)
        concepts = np.append(self.concept_of, [-1, -1])[block.literals]
        ordered = np.sort(concepts, 1)
        is_repeat = ordered[:, 1:] == ordered[:, :-1]
        repeated = np.where(is_repeat, ordered[:, 1:], -1).max(1, initial=-1)
        for concept in np.unique(repeated[repeated >= 0]):
            rows = repeated == concept
            literals, is_about_concept = block.literals[rows], concepts[rows] == concept
            cases = self.of_concept(concept)
            if not self.concepts[concept].boolean:
                cases = cases[~is_denial(cases)]
            false[rows] = 0
            for case in cases:
                constants = np.where(_holds_given(literals, case), self.true, self.false)
                settled = Block(block.form, np.where(is_about_concept, constants, literals))
                false[rows] += probs[case] * self.false_with_repeats(settled, probs)
        return false


def _holds_given(literals: np.ndarray, case: int) -> np.ndarray:
    """Whether literals of one concept hold, when `case` says which value it has."""
    same_value = value_of(literals) == value_of(case)
    return np.where(same_value, literals == case, is_denial(literals))


def false_probability(block: Block, probs: np.ndarray) -> np.ndarray:
    """(candidates, rows), for literals of different concepts. Nothing is subtracted, or cancels."""
    first, *rest = block.literals.T
    false = probs[negation(first)]
    if block.form in ("implies", "or"):
        for literal in rest:
            false *= probs[negation(literal)]
        return false
    true = probs[first]
    for literal in rest:
        yes, no = probs[literal], probs[negation(literal)]
        if block.form == "and":
            false, true = false + true * no, true * yes
        else:
            false, true = false * no + true * yes, false * yes + true * no
    return false


def value_probabilities(evidence: Evidence, concept: Concept, dtype: Any) -> np.ndarray:
    """(values, rows), of a concept with no arguments."""
    return evidence.outputs[concept.name].probs().numpy().T.astype(dtype, order="C")


def ways_to_pick(choices: Iterable[int], longest: int) -> list[int]:
    """For each k: the ways to take one choice from each of k different concepts."""
    ways = [1] + [0] * longest
    for count in choices:
        ways = [1] + [ways[k] + count * ways[k - 1] for k in range(1, longest + 1)]
    return ways
