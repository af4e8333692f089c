"""The rules to try, under one numbering, and how often each is broken.

Ids count the kept rules first, then the other explicit rules, then the generated ones. Those are
rows of literals, and have no formula until one is asked for.
"""

import os
from collections.abc import Iterator, Sequence, Set
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from mlnood.data import Evidence, Output
from mlnood.errors import SettingError
from mlnood.logic import Rule, Rules
from mlnood.memory import CACHED, blocks, rows_at_once
from mlnood.mln import CompiledRules
from mlnood.search.generate import distinct_formulas, published_list
from mlnood.search.literals import Block, Literals, false_probability, value_of


def with_candidates(rules: Rules, candidates: Any) -> Rules:
    """`rules`, then the user's candidates: Rules, a .rules file, text, or a list of texts."""
    is_file_name = isinstance(candidates, str) and candidates.endswith(".rules")
    if isinstance(candidates, os.PathLike) or (is_file_name and "\n" not in candidates):
        both = rules.include(candidates)
    elif isinstance(candidates, Rules):
        both = rules.merge(candidates)
    elif isinstance(candidates, str):
        both = rules.extend(candidates)
    elif isinstance(candidates, list | tuple):
        both = rules.extend("\n".join(map(str, candidates)))
    else:
        raise SettingError("candidates must be Rules, a .rules file, text, or a list of texts")
    return both.with_weights([rule.weight for rule in rules] + [None] * (len(both) - len(rules)))


class Candidates:
    """`explicit` holds the `kept` rules, and then the user's candidates or the profiles."""

    def __init__(self, explicit: Rules, kept: int, exclude: Sequence[str] = ()) -> None:
        self.explicit, self.kept = explicit, kept
        self._numbers = {number.name for number in explicit.numbers}
        self.excluded = self.checked_names(explicit, exclude)
        plain = [concept for concept in explicit.concepts if not concept.domains]
        self.literals = Literals([each for each in plain if each.name not in self.excluded])
        self._blocks: list[Block] = []
        self._may_repeat_concepts = False
        self._probabilities: WeakKeyDictionary[Evidence, np.ndarray] = WeakKeyDictionary()

    @staticmethod
    def checked_names(rules: Rules, names: Sequence[str]) -> set[str]:
        """Of concepts and numbers, as they are declared."""
        numbers = {number.name for number in rules.numbers}
        return {
            name.casefold() if name.casefold() in numbers else rules.concept(name).name
            for name in names
        }

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_probabilities": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _probabilities=WeakKeyDictionary())

    def generate(self, forms: Sequence[str], size: int) -> None:
        self._blocks = distinct_formulas(self.literals, forms, size)

    def generate_published(self, forms: Sequence[str], size: int) -> None:
        self._blocks = published_list(self.literals, forms, size)
        self._may_repeat_concepts = True

    def __len__(self) -> int:
        return int(self._first_ids[-1])

    @property
    def _first_ids(self) -> np.ndarray:
        """Of each block, and then the end."""
        return np.cumsum([len(self.explicit), *(len(block.literals) for block in self._blocks)])

    # Which to try

    def allowed(self) -> np.ndarray:
        """The ids of all candidates that read nothing that is excluded."""
        return self.kept + np.flatnonzero(~self.read_any(self.excluded)[self.kept :])

    def distinct(self) -> np.ndarray:
        """`allowed`, less those that equal or negate a kept rule or an earlier candidate.

        Expected truth values are polynomials in the concepts' probabilities, so two formulas are
        equal if they agree at a few random points. Such points may all lie on one side of a
        threshold, so candidates that read numbers are all kept.
        """
        ids = np.concatenate([np.arange(self.kept), self.allowed()]).astype(int)
        if not len(self.explicit):
            return ids
        reads_numbers = self.read_any(self._numbers)[ids]
        ids, numeric_ids = ids[~reads_numbers], ids[reads_numbers]
        points = self.violations(ids, self._random_rows(4), np.float64)
        # Negation only changes the sign of the differences between points.
        differences = points[:, 1:] - points[:, :1]
        size = np.abs(differences).max(1)
        too_flat_to_tell = size <= 1e-6 * points.max(1)
        size[too_flat_to_tell] = 1
        direction = differences * (np.sign(differences[:, 0]) / size)[:, None]
        kept_apart = np.where(too_flat_to_tell, 1 + ids, 0)
        keys = np.column_stack([direction, np.log(size), kept_apart])
        keys = keys.round(8) + 0.0  # adding zero turns -0.0 into 0.0
        _, first = np.unique(keys, axis=0, return_index=True)
        distinct_ids = np.union1d(ids[first], numeric_ids)
        return distinct_ids[distinct_ids >= self.kept]

    def _random_rows(self, rows: int) -> Evidence:
        generator = torch.Generator().manual_seed(0)
        outputs = []
        for concept in self.explicit.concepts:
            values = () if concept.boolean else (len(concept.values),)
            shape = rows, *concept.shape, *values
            logits = torch.randn(shape, generator=generator, dtype=torch.float64)
            outputs.append(Output(concept, "logits", logits))
        return Evidence(rows, torch.device("cpu"), {each.concept.name: each for each in outputs})

    # One candidate

    def rule(self, index: int) -> Rule:
        if index < len(self.explicit):
            return self.explicit[index]
        return Rule(self.literals.formula(*self._generated(index)))

    def reads(self, index: int) -> Set[str]:
        """The names of the concepts and numbers in a candidate."""
        if index < len(self.explicit):
            return self.explicit[index].reads
        return {self.literals.concept(literal).name for literal in self._generated(index)[1]}

    def _generated(self, index: int) -> tuple[str, list[int]]:
        first_ids = self._first_ids
        block = first_ids.searchsorted(index, "right") - 1
        form, literals = self._blocks[block]
        return form, literals[index - first_ids[block]].tolist()

    # All of them, by id

    def read_any(self, names: set[str]) -> np.ndarray:
        """Which candidates read one of these names."""
        explicit = np.array([bool(rule.reads & names) for rule in self.explicit], bool)
        is_named = np.array([concept.name in names for concept in self.literals.concepts], bool)
        generated = [is_named[self.literals.concept_of[rows]].any(1) for _, rows in self._blocks]
        return np.concatenate([explicit, *generated])

    def lengths(self) -> np.ndarray:
        """How many atoms each candidate reads; for a first-order one, in a grounding."""
        explicit = np.ones(len(self.explicit), int)
        for grounding in self.explicit.ground().groundings:
            explicit[grounding.rule] = max(explicit[grounding.rule], len(grounding.atoms))
        if self._blocks:  # then the explicit ones are profiles: a premise, and what it implies
            explicit[self.kept :] = 2
        generated = [np.full(len(rows), rows.shape[1]) for _, rows in self._blocks]
        return np.concatenate([explicit, *generated])

    def families(self) -> np.ndarray:
        """A number that generated candidates share if they are about the same values."""
        marks = np.random.default_rng(0).integers(1 << 56, size=len(self.literals.values))
        generated = [marks[value_of(rows)].sum(1) for _, rows in self._blocks]
        return np.concatenate([-1 - np.arange(len(self.explicit)), *generated])

    def groundings(self) -> np.ndarray:
        explicit = self.explicit.ground().groundings_per_rule
        return np.r_[explicit, np.ones(len(self) - len(self.explicit), int)]

    # Violations

    def violations(
        self, ids: np.ndarray, evidence: Evidence, dtype: Any = np.float32
    ) -> np.ndarray:
        """Each candidate's expected number of false groundings, (candidates, rows)."""
        block_of = self._first_ids.searchsorted(ids, "right") - 1
        used_blocks = np.unique(block_of)
        if len(used_blocks) == 1:
            return self._violations_in_block(used_blocks[0], ids, evidence, dtype)
        found = np.empty((len(ids), evidence.rows), dtype)
        for block in used_blocks:
            own = block_of == block
            found[own] = self._violations_in_block(block, ids[own], evidence, dtype)
        return found

    def batches(self, ids: np.ndarray, rows: int) -> Iterator[np.ndarray]:
        """`ids` in parts whose truth values are quick to hold. Compiled rules like larger parts."""
        mostly_compiled = len(self) < 2 * len(self.explicit)
        size = rows_at_once(rows, 2 * CACHED)
        if mostly_compiled:
            size *= 16
        return (ids[block] for block in blocks(len(ids), size))

    def totals(self, ids: np.ndarray, evidence: Evidence) -> np.ndarray:
        """`violations`, summed over the rows."""
        parts = [
            self.violations(part, evidence).sum(1) for part in self.batches(ids, evidence.rows)
        ]
        return np.concatenate([np.empty(0), *parts])

    def _violations_in_block(
        self, block: int, ids: np.ndarray, evidence: Evidence, dtype: Any
    ) -> np.ndarray:
        if block < 0:  # the explicit rules, which come before every block
            compiled = CompiledRules(self.explicit.select(ids.tolist()))
            return compiled.violations(evidence, "expected").numpy().T.astype(dtype, order="C")
        form, literals = self._blocks[block]
        chosen = Block(form, literals[ids - self._first_ids[block]])
        if evidence not in self._probabilities:
            self._probabilities[evidence] = self.literals.probabilities(evidence, dtype)
        probs = self._probabilities[evidence]
        observed = all(output.kind == "values" for output in evidence.outputs.values())
        if self._may_repeat_concepts and not observed:
            return self.literals.false_with_repeats(chosen, probs)
        return false_probability(chosen, probs)
