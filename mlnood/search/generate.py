"""Listing the candidates that a search tries when the user gives none."""

import math
from collections.abc import Sequence
from itertools import combinations, product

import numpy as np

from mlnood.data import Evidence
from mlnood.errors import SettingError
from mlnood.logic import formula as f
from mlnood.schema import Concept
from mlnood.search.literals import (
    Block,
    Literals,
    is_denial,
    negation,
    value_probabilities,
    ways_to_pick,
)

MAX_CANDIDATES = 2_000_000
_NEARLY_ALWAYS = 0.9

Choices = list[np.ndarray]  # for each concept, the literals that may stand for it


def distinct_formulas(literals: Literals, forms: Sequence[str], size: int) -> list[Block]:
    """Each formula over at most `size` different concepts, once up to negation.

    So implications, disjunctions and conjunctions are one family: the clauses.
    """
    either_sign = []
    for number, concept in enumerate(literals.concepts):
        own = literals.of_concept(number)
        # Of two values, the second only denies the first.
        either_sign.append(own[:2] if len(concept.values) == 2 else own)
    positive = [own[~is_denial(own)] for own in either_sign]

    families = [("or", positive, 1)]
    for length in range(2, min(size, len(either_sign)) + 1):
        if set(forms) - {"xor"}:
            families.append(("implies" if "implies" in forms else "or", either_sign, length))
        if "xor" in forms:
            families.append(("xor", positive, length))
    _check_count(sum(ways_to_pick(map(len, own), length)[-1] for _, own, length in families))
    return _filled([Block(form, _choose(choices, length)) for form, choices, length in families])


def published_list(literals: Literals, forms: Sequence[str], size: int) -> list[Block]:
    """The literals, positive ones first; then every tuple of them in every form, in order."""
    singles = np.r_[0 : literals.count : 2, 1 : literals.count : 2]
    lengths = range(2, min(size, 64) + 1)
    _check_count(len(singles) + len(forms) * sum(len(singles) ** length for length in lengths))
    blocks = [Block("or", singles[:, None])]
    for length, form in product(lengths, forms):
        tuples = singles[np.indices([len(singles)] * length).reshape(length, -1).T]
        if form == "implies":
            tuples[:, :-1] = negation(tuples[:, :-1])
        blocks.append(Block(form, tuples))
    return _filled(blocks)


def profiles(observed: Evidence, concepts: Sequence[Concept]) -> list[f.Formula]:
    """For each value of a categorical concept, one rule with all that nearly always goes with it.

    Such as `class = stop -> color = red and shape = octagon`.
    """
    one_hot = {each.name: value_probabilities(observed, each, np.float32) for each in concepts}
    formulas = []
    for premise in (concept for concept in concepts if not concept.boolean):
        cases = one_hot[premise.name]
        conclusions: list[list[f.Formula]] = [[] for _ in premise.values]
        for other in (concept for concept in concepts if concept is not premise):
            shares = cases @ one_hot[other.name].T / cases.sum(1, keepdims=True).clip(1)
            is_telling = one_hot[other.name].mean(1) < _NEARLY_ALWAYS
            for value, then in np.argwhere((shares >= _NEARLY_ALWAYS) & is_telling):
                conclusions[value].append(f.literal(other, then))
        for value, facts in enumerate(conclusions):
            if len(facts) > 1:
                formulas.append(f.Implies(f.literal(premise, value), f.And(*facts)))
    return formulas


def _filled(blocks: list[Block]) -> list[Block]:
    return [Block(form, rows.astype(np.int32)) for form, rows in blocks if len(rows)]


def _choose(choices: Choices, length: int) -> np.ndarray:
    groups = combinations([own.tolist() for own in choices], length)
    cells = (literal for group in groups for row in product(*group) for literal in row)
    return np.fromiter(cells, int).reshape(-1, length)


def _check_count(count: int) -> None:
    if count > MAX_CANDIDATES:
        figure = f"{count:,}" if count < 10**15 else f"about 1e{math.log10(count):.0f}"
        raise SettingError(
            f"that makes {figure} candidates, past the limit of {MAX_CANDIDATES:,}; "
            "lower size, exclude concepts, or list the candidates"
        )
