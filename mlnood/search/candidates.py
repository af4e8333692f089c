"""The rules to try. Generated ones are rows of literal numbers, and have no text until asked.

Ids count the kept rules first, then the user's candidates, then the generated ones.
"""

import math
import os
from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from mlnood.errors import SettingError
from mlnood.logic import Rules, quote
from mlnood.mln import MLN
from mlnood.schema import Concept
from mlnood.search.sets import Sample

FORMS = ("implies", "or", "and", "xor")
IMPLIES, OR, AND, XOR = range(4)
MAX_CANDIDATES = 2_000_000
_NEARLY_ALWAYS = 0.9
_BLOCK = 1 << 19  # truth values at a time, which a core's cache holds


def extended(rules: Rules, candidates: Any) -> Rules:
    """`rules`, then the user's candidates: Rules, a .rules file, text, or a list of texts."""
    if isinstance(candidates, list | tuple):
        candidates = "\n".join(map(str, candidates))
    elif isinstance(candidates, os.PathLike) or (
        isinstance(candidates, str) and candidates.endswith(".rules") and "\n" not in candidates
    ):
        candidates = f"include {quote(os.path.join('.', candidates))}"  # noqa: PTH118 (keeps the ./)
    elif not isinstance(candidates, str | Rules):
        raise SettingError("candidates must be Rules, a .rules file, text, or a list of texts")
    both = rules.extend(str(candidates))
    return both.with_weights([r.weight for r in rules] + [None] * (len(both) - len(rules)))


class Candidates:
    """Literal 2i says that a concept has the i-th of all values, and literal 2i + 1 denies it."""

    def __init__(self, rules: Rules, kept: int, exclude: Sequence[str] = ()) -> None:
        self.listed, self.kept = rules, kept
        self.excluded = {rules.concept(name).name for name in exclude}
        self.concepts = [c for c in rules.concepts if not c.domains and c.name not in self.excluded]
        # A Boolean's one value here is "true"; its denial is the other.
        self._values = [
            (concept, index)
            for concept in self.concepts
            for index in ([1] if concept.boolean else range(len(concept.values)))
        ]
        number = {concept.name: index for index, concept in enumerate(self.concepts)}
        self._concept_of = np.repeat([number[c.name] for c, _ in self._values], 2).astype(int)
        self._blocks: list[tuple[int, np.ndarray]] = []  # a form and its (candidates, literals)
        self._published = False
        self._truths: WeakKeyDictionary[Sample, np.ndarray] = WeakKeyDictionary()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_truths": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _truths=WeakKeyDictionary())

    # Generating

    def generate(self, forms: Sequence[str], size: int) -> None:
        """Each formula over at most `size` different concepts, once up to negation.

        So implications, disjunctions and conjunctions are one family: the clauses.
        """
        literals = [np.flatnonzero(self._concept_of == at) for at in range(len(self.concepts))]
        literals = [own[:2] if len(own) == 4 else own for own in literals]  # of two values
        values = [own[::2] for own in literals]
        clause = IMPLIES if "implies" in forms else OR
        families = [(OR, values, 1)]
        for length in range(2, min(size, len(literals)) + 1):
            families += [(clause, literals, length)] * bool(set(forms) - {"xor"})
            families += [(XOR, values, length)] * ("xor" in forms)
        _admit(sum(_count(choices, length) for _, choices, length in families))
        for form, choices, length in families:
            self._add(form, _choose(choices, length))

    def generate_published(self, forms: Sequence[str], size: int) -> None:
        """The literals, positive ones first; then every tuple of them in every form, in order."""
        literals = np.r_[0 : len(self._concept_of) : 2, 1 : len(self._concept_of) : 2]
        lengths = range(2, min(size, 64) + 1)
        _admit(len(literals) + len(forms) * sum(len(literals) ** length for length in lengths))
        self._published = True
        self._add(OR, literals[:, None])
        for length, form in product(lengths, forms):
            tuples = literals[np.indices([len(literals)] * length).reshape(length, -1).T]
            if form == "implies":  # stored as a clause, whose premises are denied
                tuples[:, :-1] ^= 1
            self._add(FORMS.index(form), tuples)

    def _add(self, form: int, literals: np.ndarray) -> None:
        if len(literals):
            self._blocks.append((form, literals.astype(np.int32)))

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def _starts(self) -> np.ndarray:
        return np.cumsum([len(self.listed), *(len(block) for _, block in self._blocks)])

    def allowed(self) -> np.ndarray:
        """The ids of all candidates that read no excluded concept."""
        barred = [i for i, read in enumerate(self.listed_reads()) if read & self.excluded]
        return np.setdiff1d(np.arange(self.kept, len(self)), barred)

    def distinct(self) -> np.ndarray:
        """`allowed`, less those that equal or negate a kept rule or an earlier candidate.

        Expected truth values are polynomials in the concepts' probabilities, so two formulas are
        equal if they agree at a few random points.
        """
        ids = np.r_[: self.kept, self.allowed()].astype(int)
        if not len(self.listed):
            return ids
        random = torch.Generator().manual_seed(0)
        columns = {
            f"{concept.name}_logits": torch.randn(
                (4, *concept.shape, *[len(concept.values)] * (not concept.boolean)),
                generator=random,
                dtype=torch.float64,
            )
            for concept in self.listed.concepts
        }
        points = self.broken(ids, Sample(self.listed, columns), np.float64)
        shifts = points[:, 1:] - points[:, :1]
        scale = np.abs(shifts).max(1)
        flat = scale <= 1e-6 * points.max(1)  # too near a constant to tell
        keys = np.c_[
            shifts * (np.sign(shifts[:, 0]) / np.where(flat, 1, scale))[:, None],
            np.log(np.where(flat, 1, scale)),
            flat * (1 + ids),
        ]
        first = np.sort(np.unique(keys.round(8) + 0, axis=0, return_index=True)[1])
        return ids[first[first >= self.kept]]

    # One candidate

    def _row(self, index: int) -> tuple[int, list[int]]:
        starts = self._starts
        block = starts.searchsorted(index, "right") - 1
        form, literals = self._blocks[block]
        return form, literals[index - starts[block]].tolist()

    def text(self, index: int) -> str:
        """An implication's premises are its negative literals, as people write it."""
        if index < len(self.listed):
            return self.listed[index].text
        form, literals = self._row(index)
        if form == IMPLIES:
            literals.sort(key=lambda literal: (not literal & 1, -self._width(literal)))
        split = min(sum(literal & 1 for literal in literals), len(literals) - 1)
        premises, rest = literals[:split], literals[split:]
        if form != IMPLIES or not premises:
            word = "or" if form == IMPLIES else FORMS[form]
            return f" {word} ".join(map(self._literal, literals))
        condition = " and ".join(self._literal(literal ^ 1) for literal in premises)
        return f"{condition} -> {' or '.join(map(self._literal, rest))}"

    def _width(self, literal: int) -> int:
        return len(self._values[literal // 2][0].values)

    def _literal(self, literal: int) -> str:
        concept, value = self._values[literal // 2]
        if literal & 1 and not concept.boolean and len(concept.values) == 2:
            return statement(concept, 1 - value)
        return statement(concept, value, denied=bool(literal & 1))

    def reads(self, index: int) -> set[str]:
        """The names of the concepts in a candidate."""
        if index < len(self.listed):
            return self.listed_reads([index])[0]
        return {self._values[literal // 2][0].name for literal in self._row(index)[1]}

    def listed_reads(self, ids: Sequence[int] | None = None) -> list[set[str]]:
        program = (self.listed if ids is None else self.listed.select(ids)).ground()
        found: list[set[str]] = [set() for _ in range(program.rules)]
        for grounding in program.groundings:
            found[grounding.rule].update(program.atoms[at].concept.name for at in grounding.atoms)
        return found

    # All of them

    def lengths(self) -> np.ndarray:
        """How many atoms each candidate reads; for a first-order one, in a grounding."""
        listed = np.ones(len(self.listed), int)
        for grounding in self.listed.ground().groundings:
            listed[grounding.rule] = max(listed[grounding.rule], len(grounding.atoms))
        if self._blocks:  # then the listed ones are profiles: a premise, and what it implies
            listed[self.kept :] = 2
        return np.concatenate([listed, *(np.full(len(b), b.shape[1]) for _, b in self._blocks)])

    def families(self) -> np.ndarray:
        """A number that generated candidates share if they are about the same values."""
        marks = np.random.default_rng(0).integers(1 << 56, size=len(self._values))
        return np.concatenate(
            [~np.arange(len(self.listed)), *(marks[b // 2].sum(1) for _, b in self._blocks)]
        )

    def on_frequencies(self) -> np.ndarray:
        """Which are generated literals or parities that read a concept of over two values."""
        wide = np.array([len(concept.values) > 2 for concept in self.concepts])[self._concept_of]
        blocks = [wide[b].any(1) & (form == XOR or b.shape[1] == 1) for form, b in self._blocks]
        return np.concatenate([np.zeros(len(self.listed), bool), *blocks])

    def groundings(self) -> np.ndarray:
        listed = self.listed.ground().groundings_per_rule
        return np.r_[listed, np.ones(len(self) - len(self.listed), int)]

    def broken(self, ids: np.ndarray, sample: Sample, dtype: Any = np.float32) -> np.ndarray:
        """Each candidate's false groundings under the sample's reading, (candidates, rows)."""
        result, starts = np.empty((len(ids), sample.rows), dtype), self._starts
        blocks = starts.searchsorted(ids, "right") - 1
        for block in np.unique(blocks):
            own = blocks == block
            if block < 0:
                mln = MLN(self.listed.select(ids[own].tolist()))
                result[own] = mln.violations(sample.table, sample.reading).numpy().T
                continue
            form, literals = self._blocks[block]
            truths, hard = self._literal_truths(sample, dtype), sample.reading == "hard"
            false = self._false(form, literals[ids[own] - starts[block]], truths, hard)
            if own.all():
                return false
            result[own] = false
        return result

    def batches(self, ids: np.ndarray, rows: int) -> Iterator[np.ndarray]:
        """`ids` in parts whose truth values are quick to hold. Compiled rules like larger parts."""
        step = max(1, _BLOCK // rows) * (16 if len(self) < 2 * len(self.listed) else 1)
        return (ids[start : start + step] for start in range(0, len(ids), step))

    def totals(self, ids: np.ndarray, sample: Sample) -> np.ndarray:
        """`broken`, summed over the rows."""
        parts = [self.broken(part, sample).sum(1) for part in self.batches(ids, sample.rows)]
        return np.concatenate([np.empty(0), *parts])

    def _false(self, form: int, literals: np.ndarray, truths: np.ndarray, hard: bool) -> np.ndarray:
        """Different concepts are independent. Nothing is subtracted, so nothing cancels."""
        first, *rest = literals.T
        false = truths[first ^ 1]
        true = truths[first] if form in (AND, XOR) else false
        for literal in rest:
            no = truths[literal ^ 1]
            if form == AND:
                false, true = false + true * no, true * truths[literal]
            elif form == XOR:
                yes = truths[literal]
                false, true = false * no + true * yes, false * yes + true * no
            else:
                false *= no
        if hard or not self._published:
            return false
        # That list may name a concept twice, and its values exclude each other: sum over them.
        concepts = np.append(self._concept_of, [-1, -1])[literals]
        ordered = np.sort(concepts, 1)
        twice = np.where(ordered[:, 1:] == ordered[:, :-1], ordered[:, 1:], -1).max(1, initial=-1)
        for concept in np.unique(twice[twice >= 0]):
            rows, own = twice == concept, np.flatnonzero(self._concept_of == concept)
            false[rows] = 0
            for value in own if self.concepts[concept].boolean else own[::2]:
                holds = (literals[rows] // 2 == value // 2) ^ (literals[rows] ^ value) & 1
                known = np.where(concepts[rows] == concept, len(truths) - 1 - holds, literals[rows])
                false[rows] += truths[value] * self._false(form, known, truths, hard)
        return false

    def _literal_truths(self, sample: Sample, dtype: Any) -> np.ndarray:
        """(literals, rows), followed by a literal that is true and one that is false."""
        if sample not in self._truths:
            blocks = []
            for concept in self.concepts:
                probs = sample.probs(concept, dtype)
                if concept.boolean:
                    blocks.append(probs[::-1])
                    continue
                others = np.zeros_like(probs)  # the values before each, plus those after it
                others[1:] += probs[:-1].cumsum(0)
                others[:-1] += probs[:0:-1].cumsum(0)[::-1]
                blocks.append(np.stack([probs, others], 1).reshape(-1, sample.rows))
            self._truths[sample] = np.concatenate(
                [*blocks, np.full((2, sample.rows), [[1], [0]], dtype)]
            )
        return self._truths[sample]


def statement(concept: Concept, value: int, denied: bool = False) -> str:
    """The literal that a concept has its `value`-th value, or has not."""
    if concept.boolean:
        return "not " * (denied == bool(value)) + quote(concept.name)
    return f"{quote(concept.name)} {'!=' if denied else '='} {quote(concept.values[value])}"


def profiles(train: Sample, exclude: Sequence[str]) -> list[str]:
    """For each value of a categorical concept, the rule that states all that nearly always goes
    with it, such as `class = stop -> color = red and shape = octagon`."""
    barred = {train.rules.concept(name) for name in exclude}
    concepts = [c for c in train.rules.concepts if not c.domains and c not in barred]
    hot, texts = {concept: train.probs(concept, np.float32) for concept in concepts}, []
    for premise in (concept for concept in concepts if not concept.boolean):
        conclusions: list[list[str]] = [[] for _ in premise.values]
        for other in concepts:
            shares = hot[premise] @ hot[other].T / hot[premise].sum(1, keepdims=True).clip(1)
            telling = (shares >= _NEARLY_ALWAYS) & (hot[other].mean(1) < _NEARLY_ALWAYS)
            for value, then in np.argwhere(telling) if other != premise else ():
                conclusions[value].append(statement(other, then))
        texts += [
            f"{statement(premise, value)} -> {' and '.join(then)}"
            for value, then in enumerate(conclusions)
            if len(then) > 1
        ]
    return texts


def _count(choices: list[np.ndarray], length: int) -> int:
    """The ways to take one member from each of `length` different groups."""
    ways = [1] + [0] * length
    for group in choices:
        ways = [1] + [ways[k] + ways[k - 1] * len(group) for k in range(1, length + 1)]
    return ways[length]


def _choose(choices: list[np.ndarray], length: int) -> np.ndarray:
    groups = combinations([group.tolist() for group in choices], length)
    return np.fromiter((x for g in groups for row in product(*g) for x in row), int).reshape(
        -1, length
    )


def _admit(count: int) -> None:
    if count > MAX_CANDIDATES:
        figure = f"{count:,}" if count < 10**15 else f"about 1e{math.log10(count):.0f}"
        raise SettingError(
            f"that makes {figure} candidates, past the limit of {MAX_CANDIDATES:,}; "
            "lower size, exclude concepts, or list the candidates"
        )
