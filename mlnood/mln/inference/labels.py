"""The likelihood of true labels given the rest of their rows: a conditional random field.

Its parameters are the rules' weights, followed by one inverse temperature for each network's
output. That one multiplies log q, so it is the weight of one more feature.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from mlnood.memory import working_blocks
from mlnood.mln.arrays import constant, gradients, starts
from mlnood.mln.factors import IMPOSSIBLE
from mlnood.mln.flips import rule_changes
from mlnood.mln.inference.engine import RULED_OUT
from mlnood.mln.inference.exact import DifferentiableEngine
from mlnood.mln.inference.ground_model import GroundModel
from mlnood.mln.inference.planner import Part
from mlnood.mln.inference.question import LEAST_LOG_RATIO, Question, clamped, places
from mlnood.mln.inference.solving import share
from mlnood.mln.pseudo import Options


@dataclass
class Examples:
    """Some rows with their labels."""

    question: Question
    labelled: Tensor  # (atoms, rows); an observed atom needs no label, and has none here
    truth: Tensor  # (atoms, rows): the label, or else the most probable value
    output_of_value: np.ndarray  # the number of each value's output, or -1 if it has no temperature

    @classmethod
    def of_worlds(cls, seen: Question) -> "Examples":
        """Each row's most probable world as the label, with only its given facts as the row."""
        question = Question.of_facts(seen.grounds, seen.conditions())
        labelled = ~question.certain & ~seen.missing
        return cls(question, labelled, seen.world, np.full(len(question.unary), -1))

    @classmethod
    def of_labels(
        cls, question: Question, by_concept: Sequence[Tensor], tempered: list[str]
    ) -> "Examples":
        """From the labels of each modelled concept, with -1 for none."""
        labels = torch.full_like(question.world, -1)
        of_concepts = torch.cat([each.reshape(len(each), -1).T for each in by_concept])
        labels[: len(of_concepts)] = of_concepts
        labelled = (labels >= 0) & ~question.certain
        output_of_value = np.full(len(question.unary), -1)
        concepts = question.grounds.modelled_concepts
        for concept, (_, values) in zip(concepts, places(concepts), strict=True):
            if concept.name in tempered:
                output_of_value[values] = tempered.index(concept.name)
        return cls(question, labelled, labels.where(labelled, question.world), output_of_value)

    def models(self) -> Iterator[tuple[np.ndarray, GroundModel]]:
        """Groups of rows, each with a model that holds for them all."""
        return self.question.grounds.models(self.question.facts())

    def log_ratios(self) -> Tensor:
        """The question's `unary` in double precision, with the floor that temperatures bring."""
        unary, sizes = self.question.unary.double(), constant(self.question.grounds.sizes)
        is_tempered = constant(self.output_of_value[:, None] >= 0)
        is_tempered = is_tempered & ~self.question.certain.repeat_interleave(sizes, dim=0)
        return torch.where(is_tempered, unary.clamp(min=LEAST_LOG_RATIO), unary)


class Tally(NamedTuple):
    rows: int
    excluded: int  # rows with no label, or whose labels break a hard rule
    false: np.ndarray  # false groundings of each rule in the labelled worlds


class _Block(NamedTuple):
    """Some rows of one part."""

    engine: DifferentiableEngine
    outputs: Tensor  # as `Examples.output_of_value`
    ratios: Tensor
    barred: Tensor  # the values that the labels rule out
    world: Tensor


class ExactTerms:
    """log P(labels | row), summed over some examples. Atoms with no label are summed out."""

    def __init__(self, examples: Examples, parts: list[Part], hard: np.ndarray) -> None:
        self._hard = hard
        self._blocks: list[_Block] = []
        question, unary = examples.question, examples.log_ratios()
        barrier = clamped(question.grounds, 0 * unary, examples.truth, examples.labelled)
        self.usable = examples.labelled.any(0)
        for part in parts:
            engine, held = part.engine, share(part, barrier + unary, examples.truth)
            assert isinstance(engine, DifferentiableEngine)
            self.usable[part.rows] &= engine.log_sum(*held) - part.settled_cost > RULED_OUT
        for part in parts:
            assert isinstance(part.engine, DifferentiableEngine)
            ratios, world = share(part, unary, examples.truth)
            barred = share(part, barrier, examples.truth)[0] < RULED_OUT
            outputs = constant(examples.output_of_value[part.values])
            kept = (self.usable[part.rows] & barred.any(0)).nonzero()[:, 0]
            for block in working_blocks(len(kept), 2 * part.engine.cost):
                columns = [each[:, kept[block]] for each in (ratios, barred, world)]
                self._blocks.append(_Block(part.engine, outputs, *columns))

    @gradients()
    def evaluate(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient, rules = 0.0, np.zeros(len(parameters)), len(self._hard)
        for engine, outputs, ratios, barred, world in self._blocks:
            leaf = torch.tensor(parameters, requires_grad=True)
            weights = leaf[:rules].masked_fill(constant(self._hard), IMPOSSIBLE)
            scales = torch.cat([leaf[rules:], leaf.new_ones(1)])[outputs, None]
            unary = torch.where(ratios > RULED_OUT, scales * ratios, ratios)
            with_labels = engine.log_sum_under(
                weights, unary.masked_fill(barred, -IMPOSSIBLE), world
            )
            log_likelihood = (with_labels - engine.log_sum_under(weights, unary, world)).sum()
            value += log_likelihood.item()
            gradient += torch.autograd.grad(log_likelihood, leaf)[0].numpy()
        return value, gradient


class PseudoTerms(NamedTuple):
    """A term for each labelled atom of some rows that share a model."""

    options: Options
    atom: np.ndarray  # of each term
    row: np.ndarray
    model: GroundModel
    usable: np.ndarray  # for each row: whether it has a label, and keeps the hard rules


def pseudo_terms(
    examples: Examples, model: GroundModel, rows: np.ndarray, hard: np.ndarray, outputs: int
) -> PseudoTerms:
    """An atom with no label is taken at its most probable value.

    If it has none of those either, the atoms beside it are left out.
    """
    truth, labelled = examples.truth[:, rows].numpy(), examples.labelled[:, rows].numpy()
    unknown = examples.question.missing[:, rows].numpy() & ~labelled
    if unknown.any():
        labelled = labelled & ~(model.neighbours @ unknown)
    usable = np.any(labelled, axis=0)
    for bundle in model.bundles:
        own = bundle.take(hard[bundle.rules])
        is_surely_false = own.is_false(truth) & ~unknown[own.atoms].any(1)
        usable &= ~is_surely_false.any(0)

    atom, row = np.nonzero(labelled & usable)
    first_option = starts(model.sizes[atom])
    first_of = np.full(truth.shape, -1)
    first_of[atom, row] = first_option[:-1]
    shape = first_option[-1], len(hard) + outputs
    changes = rule_changes(model.bundles, truth, first_of, 1, shape)

    values, value_row = model.values_of(atom), row.repeat(model.sizes[atom])
    ratios = examples.log_ratios()[:, rows].numpy()
    own = ratios[model.first_value[atom] + truth[atom, row], row].repeat(model.sizes[atom])
    output = examples.output_of_value[values]
    tempered = np.flatnonzero(output >= 0)
    costs = (own - ratios[values, value_row])[tempered]
    changes += sparse.csr_array((costs, (tempered, len(hard) + output[tempered])), shape)
    barred = np.flatnonzero(changes @ np.pad(hard, (0, outputs)).astype(float))
    taken = (first_option[:-1] + truth[atom, row])[:, None]
    options = Options(changes, barred, taken, np.ones(1), first_option)
    return PseudoTerms(options, atom, row, model, usable)
