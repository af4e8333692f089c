"""Labels that follow from the rules: if a stop sign is red, its colour needs no label."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.data import Evidence, Output, Table, as_table
from mlnood.errors import DataError
from mlnood.logic import Rules
from mlnood.mln import CompiledRules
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
        self._compiled = CompiledRules(facts.with_weights([_FIRM] * len(facts)))
        self._program = facts.ground()
        self._answers: dict[tuple[int, ...], Tensor] = {}

    def constants(self) -> dict[str, int]:
        """The Boolean concepts that the rules settle with no evidence, such as `is_sign`."""
        world = self._by_concept(
            self._determined(torch.full((1, len(self._program.atoms)), UNKNOWN))
        )
        plain = (c.name for c in self.concepts if c.boolean and not c.domains)
        return {name: int(world[name]) for name in plain if world[name] != UNKNOWN}

    def __call__(self, table: Table) -> dict[str, Tensor]:
        given = torch.cat(
            [given_labels(table, c).reshape(table.rows, -1) for c in self.concepts], 1
        )
        unknown = given == UNKNOWN
        # Queries cover every object, so they would not hold for a row that lacks some.
        if not unknown.any() or table.masked(self._compiled.rules.domains):
            return self._by_concept(given)
        cases = [tuple(row) for row in self._without_irrelevant(given).tolist()]
        new_cases = [case for case in dict.fromkeys(cases) if case not in self._answers]
        if new_cases:
            answers = self._determined(torch.tensor(new_cases))
            self._answers.update(zip(new_cases, answers, strict=True))
        derived = torch.stack([self._answers[case] for case in cases])
        return self._by_concept(torch.where(unknown, derived.to(given.device), given))

    def _without_irrelevant(self, given: Tensor) -> Tensor:
        """Labels that share no rule with an unknown one become 0, so that fewer rows differ."""
        unknown = given == UNKNOWN
        wanted = set(unknown.any(0).nonzero()[:, 0].tolist())
        linked = (g.atoms for g in self._program.groundings if not wanted.isdisjoint(g.atoms))
        relevant = sorted({atom for atoms in linked for atom in atoms})
        simplified = given.where(unknown, 0)
        simplified[:, relevant] = given[:, relevant]
        return simplified

    def _determined(self, worlds: Tensor) -> Tensor:
        """The values that the rules make certain, of the atoms that are unknown in `worlds`."""
        outputs = [
            Output(concept, "values", labels.clamp(min=0), missing=labels == UNKNOWN)
            for concept, labels in zip(
                self.concepts, self._by_concept(worlds).values(), strict=True
            )
        ]
        weights = np.full(self._program.rules, _FIRM)
        marginals = self._compiled.marginals(Evidence.of(outputs), weights)
        best = [of_atom.max(0) for of_atom in marginals.split(self._program.sizes)]
        return torch.stack([value.where(p > _CERTAIN, UNKNOWN) for p, value in best], 1)

    def _by_concept(self, worlds: Tensor) -> dict[str, Tensor]:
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
