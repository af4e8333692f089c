"""Rules that repeat another, or follow from it.

Rules are compared through their *breaches*: the smallest sets of atoms' values that break them
whatever the other atoms are. Equal groundings have equal breaches, and a rule follows from another
if each of its breaches contains one of the other's. An index by breach avoids trying all pairs.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mlnood.logic import limits
from mlnood.logic.program import Diagram, Grounding

Breach = tuple[tuple[int, int], ...]  # (atom, value), sorted
Grounded = dict[int, list[Grounding]]  # each rule's groundings, by its index


class Redundancy(NamedTuple):
    kind: str  # "duplicate" or "subsumed"
    other: int  # the rule that it repeats or follows from


def redundant(rules: Grounded) -> dict[int, Redundancy]:
    """The rules that add nothing to some other one. None of the groundings may be constant."""
    small = _with_few_breaches(rules)
    large = {index: groundings for index, groundings in rules.items() if index not in small}
    duplicates, breaches = _duplicates(small)
    return duplicates | _subsumed(breaches) | _among_large(large)


def _with_few_breaches(rules: Grounded) -> Grounded:
    """The rules whose breaches can all be listed in good time."""
    diagrams = {grounding.diagram for groundings in rules.values() for grounding in groundings}
    counts = {diagram: _count_breaches(diagram) for diagram in diagrams}
    few, many, total_of_many = {}, {}, 0.0
    for index, groundings in rules.items():
        own = [counts[grounding.diagram] for grounding in groundings]
        if max(own) <= limits.FEW_BREACHES:
            few[index] = groundings
        elif max(own) < math.inf:
            many[index] = groundings
            total_of_many += sum(own)
    # Every further threshold on a number adds breaches to all of the rules that read it.
    if total_of_many > limits.MANY_BREACHES:
        return few
    return dict(sorted((few | many).items()))


def _duplicates(rules: Grounded) -> tuple[dict[int, Redundancy], dict[int, set[Breach]]]:
    """The rules that repeat an earlier one, and the breaches of all the others."""
    duplicates, breaches = {}, {}
    originals: dict[object, int] = {}
    for index, groundings in rules.items():
        by_grounding = [_breaches(grounding) for grounding in groundings]
        original = originals.setdefault(frozenset(Counter(by_grounding).items()), index)
        if original == index:
            breaches[index] = set[Breach]().union(*by_grounding)
        else:
            duplicates[index] = Redundancy("duplicate", original)
    return duplicates, breaches


def _subsumed(breaches: dict[int, set[Breach]]) -> dict[int, Redundancy]:
    broken_by = defaultdict(list)
    for index, own in breaches.items():
        for breach in own:
            broken_by[breach].append(index)

    def suspects(breach: Breach) -> list[int]:
        """The rules that this breach breaks."""
        return [other for part in _parts(breach) for other in broken_by.get(part, ())]

    def suspect_count(breach: Breach) -> int:
        return sum(len(broken_by.get(part, ())) for part in _parts(breach))

    def breaks(breach: Breach, other: int) -> bool:
        return any(part in breaches[other] for part in _parts(breach))

    found = {}
    for index, own in breaches.items():
        if any(suspect_count(breach) == 1 for breach in own):  # that breach breaks no other rule
            continue
        for other in suspects(min(own, key=suspect_count)):
            if other != index and all(breaks(breach, other) for breach in own):
                found[index] = Redundancy("subsumed", other)
                break
    return found


def _among_large(rules: Grounded) -> dict[int, Redundancy]:
    """Rules with too many breaches to list are compared with a few that read the same atoms."""
    by_atoms = defaultdict(list)
    for index, groundings in rules.items():
        by_atoms[tuple(grounding.atoms for grounding in groundings)].append(index)
    found = {}
    for group in by_atoms.values():
        for position, later in enumerate(group):
            for earlier in group[max(0, position - limits.NEIGHBOURS) : position]:
                later_follows, earlier_follows = _implications(rules[earlier], rules[later])
                if later_follows and earlier_follows:
                    found[later] = Redundancy("duplicate", earlier)
                    break
                if later_follows:
                    found.setdefault(later, Redundancy("subsumed", earlier))
                elif earlier_follows:
                    found.setdefault(earlier, Redundancy("subsumed", later))
    return found


def _implications(first: list[Grounding], second: list[Grounding]) -> tuple[bool, bool]:
    """Whether the first rule implies the second, and the second the first."""
    diagrams = {(one.diagram, other.diagram) for one, other in zip(first, second, strict=True)}
    outcomes = set[tuple[int, int]]().union(*(_outcomes(*pair) for pair in diagrams))
    return (1, 0) not in outcomes, (0, 1) not in outcomes


def _outcomes(first: Diagram, second: Diagram) -> set[tuple[int, int]]:
    """The pairs of truth values that two diagrams over the same atoms can take together."""
    mine = theirs = np.zeros(1, np.int64)
    for my_layer, their_layer in zip(first.layers, second.layers, strict=True):
        width = their_layer.max() + 1
        mine, theirs = np.divmod(np.unique(my_layer[mine] * width + their_layer[theirs]), width)
    return set(zip(mine.tolist(), theirs.tolist(), strict=True))


def _count_breaches(diagram: Diagram) -> float:
    """Infinity if there are too many worlds to tell."""
    worlds = math.prod(layer.shape[1] for layer in diagram.layers)
    if len(diagram.layers) > limits.SMALL_ATOMS or worlds > limits.SMALL_WORLDS:
        return math.inf
    return sum(int(table.sum()) for table in _breach_tables(diagram).values())


def _breaches(grounding: Grounding) -> frozenset[Breach]:
    return frozenset(
        tuple(sorted([(grounding.atoms[layer], value) for layer, value in breach]))
        for breach in _layer_breaches(grounding.diagram)
    )


@lru_cache(maxsize=1024)
def _layer_breaches(diagram: Diagram) -> list[Breach]:
    return [
        tuple(zip(layers, values, strict=True))
        for layers, table in _breach_tables(diagram).items()
        for values in np.argwhere(table).tolist()
    ]


@lru_cache(maxsize=1024)
def _breach_tables(diagram: Diagram) -> dict[tuple[int, ...], np.ndarray]:
    """For each set of layers that has breaches, which combinations of their values those are."""
    truth = np.array(0)
    for layer in diagram.layers:
        truth = layer[truth]  # adds an axis for this layer's atom
    axes = range(truth.ndim)
    tables = {}
    for size in range(1, truth.ndim + 1):
        for fixed in combinations(axes, size):
            others = tuple(axis for axis in axes if axis not in fixed)
            always_false = ~np.asarray(truth.any(others))
            if not always_false.any():
                continue
            smallest = always_false.copy()
            for axis in range(size):  # where this atom's value makes no difference, fewer will do
                smallest &= ~always_false.all(axis, keepdims=True)
            tables[fixed] = smallest
    return tables


def _parts(breach: Breach) -> Iterator[Breach]:
    return (part for size in range(len(breach)) for part in combinations(breach, size + 1))
