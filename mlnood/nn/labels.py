"""Labels that follow from the rules: if a stop sign is red, its colour needs no label."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.data import Evidence, Output, Table, as_table
from mlnood.data.numbers import Measurement, read_number, read_number_labels
from mlnood.errors import DataError
from mlnood.logic import Rules
from mlnood.mln import CompiledRules
from mlnood.mln.atoms import missing_atoms, most_probable_world
from mlnood.nn.heads import given_names, predicted_by
from mlnood.schema import Concept, Number

UNKNOWN = -1

# Decisive, yet finite, so that labels which break a rule still leave some worlds.
_FIRM = 200.0
_CERTAIN = 1 - 1e-9


def derive_labels(rules: Rules, labels: Any) -> dict[str, Tensor]:
    """Each predicted concept's value indices: as labelled, else as the rules determine, else -1.

    `labels` has columns `color` or `color_labels`, in which cells may be empty. A number's labels
    come back as they are, with NaN for an empty cell. The rules are taken as facts, except those
    with a fixed weight of zero or less, and those that read something given.
    """
    return Labeller(rules)(as_table(labels))


class Labeller:
    """Completes batches of labels, with one exact query for each distinct piece of evidence."""

    def __init__(self, rules: Rules) -> None:
        self._predicted = predicted_by(rules)
        given = given_names(rules)
        facts = rules.select(
            index
            for index, rule in enumerate(rules)
            if (rule.weight is None or rule.weight > 0) and not rule.reads & given
        )
        self._facts = facts.with_weights([_FIRM] * len(facts))
        self._program = facts.ground()
        self._concepts = self._program.concepts
        self._concept_atoms = sum(prod(concept.shape) for concept in self._concepts)
        self._answers: dict[tuple[int, ...], Tensor] = {}

    @cached_property
    def _compiled(self) -> CompiledRules:
        return CompiledRules(self._facts)

    def constants(self) -> dict[str, int]:
        """The Boolean concepts that the rules settle with no evidence, such as `is_sign`."""
        names = [each.name for each in self._concepts if each.boolean and not each.domains]
        if not names:
            return {}
        unlabelled = {each.name: _no_labels(each, rows=1) for each in self._predicted}
        settled = self._by_concept(self._determined(self._evidence(unlabelled)))
        return {name: int(settled[name]) for name in names if settled[name] != UNKNOWN}

    def __call__(self, table: Table) -> dict[str, Tensor]:
        labels = {each.name: read_labels(table, each) for each in self._predicted}
        is_complete = not any((labels[each.name] == UNKNOWN).any() for each in self._concepts)
        # Queries cover every object, so they would not hold for a row that lacks some.
        if is_complete or table.masked(self._facts.domains):
            return labels

        evidence = self._evidence(labels)
        known = self._known_atoms(evidence)
        cases = [tuple(row) for row in self._without_irrelevant(known).tolist()]
        row_of_new = {case: row for row, case in enumerate(cases) if case not in self._answers}
        if row_of_new:
            answers = self._determined(evidence.take(torch.tensor(list(row_of_new.values()))))
            self._answers.update(zip(row_of_new, answers, strict=True))
        derived = torch.stack([self._answers[case] for case in cases]).to(table.device)
        known = known[:, : self._concept_atoms].to(table.device)
        return labels | self._by_concept(torch.where(known == UNKNOWN, derived, known))

    def _evidence(self, labels: dict[str, Tensor]) -> Evidence:
        """On the CPU. What is given gets zeros, since no fact reads it."""
        rows = len(next(iter(labels.values())))
        evidence = Evidence(rows, torch.device("cpu"), outputs={})
        for concept in self._facts.concepts:
            values = labels.get(concept.name, torch.zeros(rows, *concept.shape, dtype=torch.long))
            values = values.cpu()
            missing = None if concept.given else values == UNKNOWN
            evidence.outputs[concept.name] = Output(concept, "values", values.clamp(min=0), missing)
        for number in self._facts.numbers:
            if not number.given:
                values = labels[number.name].cpu()
                missing = values.isnan()
                evidence.numbers[number.name] = Measurement(
                    number, values.masked_fill(missing, 0), missing=missing
                )
        return evidence

    def _known_atoms(self, evidence: Evidence) -> Tensor:
        """(rows, atoms): the concepts' values and then the numbers' intervals, or UNKNOWN."""
        lined_up = self._compiled.network().line_up(evidence, with_std=False)
        world = most_probable_world(lined_up)
        missing = missing_atoms(lined_up)
        return (world if missing is None else world.masked_fill(missing, UNKNOWN)).T

    def _without_irrelevant(self, known: Tensor) -> Tensor:
        """Labels that share no rule with an unknown one become 0, so that fewer rows differ."""
        unknown = known == UNKNOWN
        wanted = set(unknown.any(0).nonzero()[:, 0].tolist())
        linked = (g.atoms for g in self._program.groundings if not wanted.isdisjoint(g.atoms))
        relevant = sorted({atom for atoms in linked for atom in atoms})
        simplified = known.where(unknown, 0)
        simplified[:, relevant] = known[:, relevant]
        return simplified

    def _determined(self, evidence: Evidence) -> Tensor:
        """(rows, atoms of concepts): the values that the rules make certain, of those missing."""
        marginals = self._compiled.marginals(evidence, np.full(self._program.rules, _FIRM))
        by_atom = marginals.split(self._program.sizes)[: self._concept_atoms]
        best = [of_atom.max(0) for of_atom in by_atom]
        return torch.stack([value.where(p > _CERTAIN, UNKNOWN) for p, value in best], 1)

    def _by_concept(self, worlds: Tensor) -> dict[str, Tensor]:
        blocks = worlds.split([prod(concept.shape) for concept in self._concepts], 1)
        return {
            concept.name: block.reshape(len(worlds), *concept.shape)
            for concept, block in zip(self._concepts, blocks, strict=True)
        }


def read_labels(table: Table, predicted: Concept | Number) -> Tensor:
    """From the column `<name>_labels`, or else from `<name>`. See `is_labelled` for the gaps."""
    if isinstance(predicted, Concept):
        return concept_labels(table, predicted)
    labels = read_number_labels(table, predicted)
    if labels is None:
        found = read_number(table, predicted, missing=True)
        labels = found.value
        if found.missing is not None:
            labels = labels.masked_fill(found.missing, torch.nan)
    absent = table.absent(Concept(predicted.name, domains=predicted.domains))
    if absent is not None:
        labels = labels.masked_fill(absent, torch.nan)
    if labels.isinf().any():
        row = int(labels.isinf().nonzero()[0, 0])
        raise DataError(f"{table.place(row)}: the label of '{predicted.name}' is infinite")
    return labels


def concept_labels(table: Table, concept: Concept, stem: str | None = None) -> Tensor:
    """Value indices, from the column `stem` if that is named."""
    own_column = replace(concept, name=stem or f"{concept.name}_labels", flags=None)
    if table.has(own_column):
        return _indices(table, own_column)
    if concept.flags:  # one matrix may label all the flags
        matrix = Concept(f"{concept.flags.name}_labels", domains=(concept.flags,))
        if table.has(matrix):
            return _indices(table, matrix)[:, concept.flags.objects.index(concept.name)]
    return _indices(table, concept)


def _indices(table: Table, concept: Concept) -> Tensor:
    output = table.output(concept, missing=True)
    values = output.values()
    for unknown in (output.missing, table.absent(concept)):
        if unknown is not None:
            values = values.masked_fill(unknown, UNKNOWN)
    return values


def is_labelled(labels: Tensor) -> Tensor:
    """A concept's gaps are UNKNOWN, and a number's NaN."""
    return ~labels.isnan() if labels.is_floating_point() else labels != UNKNOWN


def _no_labels(predicted: Concept | Number, rows: int) -> Tensor:
    gap = torch.nan if isinstance(predicted, Number) else UNKNOWN
    return torch.full((rows, *predicted.shape), gap)


def accuracy(rules: Rules, outputs: Mapping[str, Any]) -> dict[str, float]:
    """How often each concept's most probable value is its label, given or derived."""
    table = as_table(outputs)
    names = [name for name in table if "_labels" in name or name.endswith("_mask")]
    if not names:
        raise DataError("there are no labels: collect from (inputs, labels)")
    labels = derive_labels(rules, {name: table[name] for name in names})
    shares = {}
    for concept in rules.ground().concepts:
        truth = labels[concept.name]
        predicted = _indices(table, concept).to(truth.device)
        known = is_labelled(truth) & is_labelled(predicted)
        if known.any():
            shares[concept.name] = (predicted == truth)[known].double().mean().item()
    return shares
