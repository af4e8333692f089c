"""Rules that are legal but probably not meant."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from mlnood.logic.examples import failure
from mlnood.logic.reader import Reader
from mlnood.logic.redundancy import Grounded, redundant
from mlnood.logic.rules import Rules, conflict_message
from mlnood.logic.stand_ins import stand_ins


class Finding(NamedTuple):
    where: str
    kind: str  # example, conflict, contradiction, tautology, duplicate, subsumed or unused
    message: str


def lint(rules: Rules) -> list[Finding]:
    parts = stand_ins(rules) if rules.detections else [rules]
    conflicts = [finding for part in parts for finding in _conflicts(part)]
    pointless = [finding for part in parts for finding in _pointless_rules(part)]
    return [*conflicts, *pointless, *_unused_concepts(rules)]


def failed_examples(reader: Reader) -> list[Finding]:
    return [
        Finding(example.source.where(example.line.at), "example", message)
        for example in reader.examples
        if (message := failure(example, reader.vocabulary))
    ]


def _conflicts(rules: Rules) -> Iterator[Finding]:
    if conflict := rules.conflict():
        yield Finding(conflict[-1].where, "conflict", conflict_message(conflict))


def _pointless_rules(rules: Rules) -> Iterator[Finding]:
    rules = rules.without_waiting()
    varying: Grounded = defaultdict(list)  # the groundings whose truth depends on the world
    never_true: Counter[int] = Counter()
    for grounding in rules.ground().groundings:
        if grounding.atoms:
            varying[grounding.rule].append(grounding)
        elif not grounding.diagram.start:
            never_true[grounding.rule] += 1
    repeats = redundant({index: own for index, own in varying.items() if not never_true[index]})
    for index, rule in enumerate(rules):
        if never_true[index]:
            some = f" in {never_true[index]:,} of its groundings" if index in varying else ""
            kind, message = "contradiction", f"can never hold{some}"
        elif index not in varying:
            kind, message = "tautology", "always holds, so it says nothing"
        elif index in repeats:
            kind, other = repeats[index]
            verb = "says the same as" if kind == "duplicate" else "follows from"
            message = f"{verb} '{rules[other].label}' ({rules[other].where})"
        else:
            continue
        yield Finding(rule.where, kind, f"'{rule.label}' {message}")


def _unused_concepts(rules: Rules) -> Iterator[Finding]:
    if not len(rules):  # declarations alone are a start, not a mistake
        return
    used = {name for rule in rules for name in rule.reads}
    # Flags are declared because a matrix has their columns, so most of them go unread.
    declared = {concept.name: "concept" for concept in rules.concepts if not concept.flags}
    declared |= {number.name: "number" for number in rules.numbers}
    for name, kind in declared.items():
        if name not in used:
            yield Finding(rules.declared_at(name), "unused", f"no rule reads the {kind} '{name}'")
