"""Rules that are legal but probably not meant.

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
from mlnood.logic import syntax as s
from mlnood.logic.program import Diagram, Grounding
from mlnood.logic.rule import Rule
from mlnood.logic.rules import Rules, conflict_message
from mlnood.logic.terms import reads

Breach = tuple[tuple[int, int], ...]  # (atom, value), sorted


class Finding(NamedTuple):
    where: str
    kind: str  # conflict, contradiction, tautology, duplicate, subsumed or unused
    message: str


def lint(rules: Rules) -> list[Finding]:
    findings = []
    if conflict := rules.conflict():
        findings.append(Finding(conflict[-1].where, "conflict", conflict_message(conflict)))
    varying: list[list[Grounding]] = [[] for _ in rules]
    never: Counter[int] = Counter()
    for grounding in rules.ground().groundings:
        if grounding.atoms:
            varying[grounding.rule].append(grounding)
        elif not grounding.diagram.start:
            never[grounding.rule] += 1
    related = _related({i: found for i, found in enumerate(varying) if found and not never[i]})
    for index, rule in enumerate(rules):
        if never[index]:
            some = f" in {never[index]:,} of its groundings" if varying[index] else ""
            kind, message = "contradiction", f"can never hold{some}"
        elif not varying[index]:
            kind, message = "tautology", "always holds, so it says nothing"
        elif index in related:
            kind, other = related[index]
            verb = "says the same as" if kind == "duplicate" else "follows from"
            message = f"{verb} '{rules[other].label}' ({rules[other].where})"
        else:
            continue
        findings.append(Finding(rule.where, kind, f"'{rule.label}' {message}"))
    used = {concept for rule in rules for concept in reads(rule.formula.body)}
    for concept in rules.concepts if len(rules) else ():
        if concept.name not in used:
            message = f"no rule reads the concept '{concept.name}'"
            findings.append(Finding(rules.declared_at(concept.name), "unused", message))
    return findings


def _related(rules: dict[int, list[Grounding]]) -> dict[int, tuple[str, int]]:
    """For each rule that repeats or follows from another: which of the two, and the other."""
    related = {}
    first: dict[object, int] = {}
    breaches: dict[int, set[Breach]] = {}
    holders = defaultdict(list)
    wide = defaultdict(list)  # rules with too many breaches to list, by the atoms that they read
    for index, groundings in rules.items():
        if not _is_small(groundings):
            wide[tuple(grounding.atoms for grounding in groundings)].append(index)
            continue
        each = [_breaches(grounding) for grounding in groundings]
        if (original := first.setdefault(frozenset(Counter(each).items()), index)) != index:
            related[index] = "duplicate", original
            continue
        breaches[index] = set().union(*each)
        for breach in breaches[index]:
            holders[breach].append(index)

    def covers(other: int, breach: Breach) -> bool:
        return any(part in breaches[other] for part in _parts(breach))

    for index, mine in breaches.items():
        rarest = min(mine, key=lambda b: sum(len(holders.get(part, ())) for part in _parts(b)))
        for other in (other for part in _parts(rarest) for other in holders.get(part, ())):
            if other != index and all(covers(other, breach) for breach in mine):
                related[index] = "subsumed", other
                break
    for group in wide.values():
        for position, later in enumerate(group):
            for earlier in group[max(0, position - limits.NEIGHBOURS) : position]:
                pairs = zip(rules[earlier], rules[later], strict=True)
                outcomes = [_outcomes(*pair) for pair in {(g.diagram, h.diagram) for g, h in pairs}]
                forward = all((1, 0) not in found for found in outcomes)
                backward = all((0, 1) not in found for found in outcomes)
                if forward and backward:
                    related[later] = "duplicate", earlier
                    break
                if forward:
                    related.setdefault(later, ("subsumed", earlier))
                elif backward:
                    related.setdefault(earlier, ("subsumed", later))
    return related


def _outcomes(first: Diagram, second: Diagram) -> set[tuple[int, int]]:
    """The pairs of truth values that two diagrams over the same atoms can take together."""
    mine = theirs = np.zeros(1, np.int64)
    for my_layer, their_layer in zip(first.layers, second.layers, strict=True):
        width = their_layer.max() + 1
        mine, theirs = np.divmod(np.unique(my_layer[mine] * width + their_layer[theirs]), width)
    return set(zip(mine.tolist(), theirs.tolist(), strict=True))


def _is_small(groundings: list[Grounding]) -> bool:
    return all(
        len(diagram.layers) <= limits.SMALL_ATOMS
        and math.prod(layer.shape[1] for layer in diagram.layers) <= limits.SMALL_WORLDS
        for diagram in {grounding.diagram for grounding in groundings}
    )


def _breaches(grounding: Grounding) -> frozenset[Breach]:
    return frozenset(
        tuple(sorted([(grounding.atoms[layer], value) for layer, value in breach]))
        for breach in _layer_breaches(grounding.diagram)
    )


@lru_cache(maxsize=1024)
def _layer_breaches(diagram: Diagram) -> list[Breach]:
    truth = np.array(0)
    for layer in diagram.layers:
        truth = layer[truth]  # adds an axis for this layer's atom
    axes = range(truth.ndim)
    found = []
    for size in axes:
        for kept in combinations(axes, size + 1):
            breaks = ~np.asarray(truth.any(tuple(set(axes) - set(kept))))
            needless = [breaks.all(axis, keepdims=True) for axis in range(size + 1)]
            for smaller in needless:
                breaks = breaks & ~smaller
            found += [tuple(zip(kept, v, strict=True)) for v in np.argwhere(breaks).tolist()]
    return found


def _parts(breach: Breach) -> Iterator[Breach]:
    return (part for size in range(len(breach)) for part in combinations(breach, size + 1))


def idle(rule: Rule) -> str:
    """A formula with the rule's groundings, which holds where the rule does not apply.

    An implication applies where its premises hold, and any other rule wherever it has a grounding.
    """
    never = s.Chain(("=",), (s.Number(0, 0), s.Number(1, 0)), 0)

    def doomed(node: s.Node) -> s.Node:
        match node:
            case s.Quantified("forall"):
                return node._replace(body=doomed(node.body))
            case s.Chain(("->", *_), (*premises, conclusion)):
                return node._replace(operands=(*premises, doomed_as_it_is(conclusion)))
        return doomed_as_it_is(node)

    def doomed_as_it_is(node: s.Node) -> s.Node:
        return s.Chain(("and",), (never, node), 0)  # keeps the variables that only `node` has

    return s.show(doomed(rule.tree))
