"""Labels that follow from the rules: if a stop sign is red, its colour needs no label."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor

from mlnood.data import Table, as_table
from mlnood.errors import DataError
from mlnood.logic import Rules, quote
from mlnood.logic.program import Atom
from mlnood.mln import MLN
from mlnood.schema import Concept

UNKNOWN = -1

# Decisive, yet finite, so that labels which break a rule still leave some worlds.
_FIRM = 200.0
_CERTAIN = 1 - 1e-9


def derive_labels(rules: Rules, labels: Any) -> dict[str, Tensor]:
    """Every concept's value indices: as given, else as the rules determine them, else -1.

    `labels` has columns `color` or `color_labels`, in which cells may be empty. The rules are
    taken as facts, except those with a fixed weight of zero or less.
    """
    return Labeller(rules)(as_table(labels))


class Labeller:
    """Completes batches of labels, with one exact query for each distinct piece of evidence."""

    def __init__(self, rules: Rules) -> None:
        facts = rules.select(i for i, r in enumerate(rules) if r.weight is None or r.weight > 0)
        self.concepts = rules.concepts
        self._mln = MLN(facts.with_weights([_FIRM] * len(facts)))
        self._program = facts.ground()
        self._answers: dict[tuple[int, ...], Tensor] = {}

    def constants(self) -> dict[str, int]:
        """The Boolean concepts that the rules settle with no evidence, such as `is_sign`."""
        world = self._split(self._determined((UNKNOWN,) * len(self._program.atoms))[None])
        plain = (c.name for c in self.concepts if c.boolean and not c.domains)
        return {name: int(world[name]) for name in plain if world[name] != UNKNOWN}

    def __call__(self, table: Table) -> dict[str, Tensor]:
        given = torch.cat(
            [given_labels(table, c).reshape(table.rows, -1) for c in self.concepts], 1
        )
        unknown = given == UNKNOWN
        # Queries cover every object, so they would not hold for a row that lacks some.
        if not unknown.any() or table.masked(self._mln.rules.domains):
            return self._split(given)
        # Only atoms that share a rule with an unknown one bear on the answer.
        wanted = set(unknown.any(0).nonzero()[:, 0].tolist())
        linked = (g.atoms for g in self._program.groundings if not wanted.isdisjoint(g.atoms))
        bearing = sorted({atom for atoms in linked for atom in atoms})
        evidence = torch.full_like(given, UNKNOWN)
        evidence[:, bearing] = given[:, bearing]
        derived = torch.stack([self._determined(tuple(row)) for row in evidence.tolist()])
        return self._split(torch.where(unknown, derived.to(given.device), given))

    def _determined(self, evidence: tuple[int, ...]) -> Tensor:
        if evidence not in self._answers:
            known = zip(self._program.atoms, evidence, strict=True)
            given = " and ".join(_literal(*each) for each in known if each[1] != UNKNOWN)
            marginals, blocks = self._mln.marginals(given or None), []
            for concept in self.concepts:
                p = marginals[concept.name]
                best, value = (torch.stack([1 - p, p], -1) if concept.boolean else p).max(-1)
                blocks.append(value.where(best > _CERTAIN, UNKNOWN).flatten())
            self._answers[evidence] = torch.cat(blocks)
        return self._answers[evidence]

    def _split(self, worlds: Tensor) -> dict[str, Tensor]:
        blocks = worlds.split([prod(concept.shape) for concept in self.concepts], 1)
        return {
            concept.name: block.reshape(len(worlds), *concept.shape)
            for concept, block in zip(self.concepts, blocks, strict=True)
        }


def default_target(rules: Rules) -> Concept:
    """The first of the concepts with the most values."""
    return max(rules.concepts, key=lambda concept: len(concept.values))


def given_labels(table: Table, concept: Concept, stem: str | None = None) -> Tensor:
    """Value indices from the column `stem` or `<concept>_labels`, or else from `<concept>`."""
    labelled = Concept(stem or f"{concept.name}_labels", concept.values, concept.domains)
    column = labelled if table.has(labelled) else concept
    output = table.output(column, missing=True)
    values = output.values()
    for unknown in (output.missing, table.absent(concept)):
        values = values if unknown is None else values.masked_fill(unknown, UNKNOWN)
    return values


def _literal(atom: Atom, index: int) -> str:
    arguments = f"({', '.join(map(quote, atom.objects))})" if atom.objects else ""
    name = quote(atom.concept.name) + arguments
    if atom.concept.boolean:
        return name if index else f"not {name}"
    return f"{name} = {quote(atom.concept.values[index])}"


def accuracy(rules: Rules, outputs: Mapping[str, Any]) -> dict[str, float]:
    """How often each concept's most probable value is its label, given or derived."""
    table = as_table(outputs)
    names = [name for name in table if "_labels" in name or name.endswith("_mask")]
    if not names:
        raise DataError("there are no labels: collect from (inputs, labels)")
    shares = {}
    for name, labels in derive_labels(rules, {name: table[name] for name in names}).items():
        predicted = table.output(rules.concept(name)).values().to(labels.device)
        if (known := labels != UNKNOWN).any():
            shares[name] = (predicted == labels)[known].double().mean().item()
    return shares
