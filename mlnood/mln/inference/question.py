"""Rows of evidence in the form that planners and engines take."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import log, prod
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mlnood.data import Evidence, Output, Table
from mlnood.mln.arrays import constant
from mlnood.mln.factors import IMPOSSIBLE
from mlnood.mln.inference.grounds import Grounds
from mlnood.schema import Concept

# Under a learned temperature, a value that a network rules out is only this many nats less likely.
# Otherwise one such label would have no likelihood under any weights.
LEAST_LOG_RATIO = -50.0


@dataclass
class Question:
    """Tensors on the CPU, with a column for each row."""

    grounds: Grounds
    unary: Tensor  # (values, rows): log q, less that of the atom's most probable value
    world: Tensor  # (atoms, rows): each atom's most probable value; any, if it is missing
    certain: Tensor  # (atoms, rows): whether the atom is observed
    missing: Tensor  # (atoms, rows)
    absent: Tensor  # (atoms, rows): whether one of the atom's objects is not there

    @classmethod
    def of(
        cls,
        grounds: Grounds,
        evidence: Evidence,
        temperatures: Mapping[str, float] | None = None,
        error_rate: float = 0.0,
        with_std: bool = True,
    ) -> Self:
        """`error_rate` is the chance that an observed value of a modelled concept is wrong.

        Unless `with_std`, each number is taken at its value, as in the hard reading.
        """
        evidence = grounds.network.line_up(evidence.cpu(), with_std)
        outputs = [*evidence.outputs.values(), *evidence.masks.values()]
        types = {output.tensor.dtype for output in outputs if output.kind != "values"}
        dtype = torch.float32 if types and torch.float64 not in types else torch.float64
        shape = len(grounds.sizes), evidence.rows
        question = cls(
            grounds,
            torch.empty(int(grounds.first_value[-1]), evidence.rows, dtype=dtype),
            torch.empty(shape, dtype=torch.long),
            *(torch.zeros(shape, dtype=torch.bool) for _ in range(3)),
        )
        concepts = [output.concept for output in outputs]
        for output, (atoms, values) in zip(outputs, places(concepts), strict=True):
            question.world[atoms] = _by_atom(output.values())
            if output.missing is not None:
                question.missing[atoms] = _by_atom(output.missing)
            if atoms.start >= grounds.modelled:
                question.certain[atoms] = True
                question._observe(atoms, values, 0.0)
                continue
            if output.kind == "values":
                question.certain[atoms] = not error_rate
                question._observe(atoms, values, error_rate)
            else:
                temperature = (temperatures or {}).get(output.concept.name)
                _fill_log_ratios(question._block(atoms, values), output, temperature)
            if (present := evidence.present(output.concept)) is not None:
                question.absent[atoms] = ~_by_atom(present)
        question._settle_gaps()
        return question

    @classmethod
    def of_facts(cls, grounds: Grounds, facts: np.ndarray) -> Self:
        """From each atom's value, (atoms, rows), or -1 where nothing is known of it."""
        known = torch.from_numpy(facts >= 0)
        world = torch.from_numpy(facts.clip(0)).long()
        unary = torch.zeros(int(grounds.first_value[-1]), facts.shape[1], dtype=torch.float64)
        unary = clamped(grounds, unary, world, known)
        return cls(grounds, unary, world, known, ~known, torch.zeros_like(known))

    def facts(self) -> np.ndarray:
        """The observed atoms' values, and -1 for the others."""
        return torch.where(self.certain, self.world, -1).int().numpy()

    def seen(self) -> np.ndarray:
        """Facts that take every most probable value as observed."""
        return torch.where(self.missing, -1, self.world).int().numpy()

    def conditions(self) -> np.ndarray:
        """Only the facts that the model conditions on: given ones, and which objects are there."""
        is_condition = self.absent.clone()
        is_condition[self.grounds.modelled :] = True
        return torch.where(is_condition, self.world, -1).int().numpy()

    def _block(self, atoms: slice, values: slice) -> Tensor:
        return self.unary[values].view(atoms.stop - atoms.start, -1, self.unary.shape[1])

    def _observe(self, atoms: slice, values: slice, error_rate: float) -> None:
        block = self._block(atoms, values)
        others = max(block.shape[1] - 1, 1)
        block.fill_(log(error_rate / others / (1 - error_rate)) if error_rate else -IMPOSSIBLE)
        block.scatter_(1, self.world[atoms, None], 0)

    def _settle_gaps(self) -> None:
        """Nothing is known of a missing atom. That of an absent object is held at one value."""
        if self.missing.any():
            self.certain &= ~self.missing
            self.unary.masked_fill_(_by_value(self.grounds, self.missing), 0)
        if self.absent.any():
            self.certain |= self.absent
            self.world.masked_fill_(self.absent, 0)
            self.unary.masked_fill_(_by_value(self.grounds, self.absent), 0)
            self.unary = clamped(self.grounds, self.unary, self.world, self.absent)


def has_labels(table: Table, concept: Concept) -> bool:
    return table.has(_labels_of(concept))


def read_labels(table: Table, concept: Concept) -> Tensor:
    """(rows, *shape): the index of each true value, or -1 where the label is empty."""
    output = table.output(_labels_of(concept), missing=True)
    labels = output.values().cpu()
    for unlabelled in output.missing, table.absent(concept):
        if unlabelled is not None:
            labels = labels.masked_fill(unlabelled.cpu(), -1)
    return labels


def _labels_of(concept: Concept) -> Concept:
    return replace(concept, name=f"{concept.name}_labels", flags=None)


def places(concepts: list[Concept]) -> Iterator[tuple[slice, slice]]:
    """The atoms and the values of each of consecutive concepts."""
    atom = value = 0
    for concept in concepts:
        atoms = prod(concept.shape)
        values = atoms * len(concept.values)
        yield slice(atom, atom + atoms), slice(value, value + values)
        atom, value = atom + atoms, value + values


def clamped(grounds: Grounds, unary: Tensor, world: Tensor, held: Tensor) -> Tensor:
    """`unary` with all values ruled out but that in `world`, for the atoms that are `held`."""
    positions = world + constant(grounds.first_value[:-1, None])
    return unary.masked_fill(_by_value(grounds, held).scatter(0, positions, False), -IMPOSSIBLE)


def _by_atom(cells: Tensor) -> Tensor:
    return cells.reshape(len(cells), -1).T


def _by_value(grounds: Grounds, by_atom: Tensor) -> Tensor:
    return by_atom.repeat_interleave(constant(grounds.sizes), dim=0)


def _fill_log_ratios(block: Tensor, output: Output, temperature: float | None) -> None:
    """Into `block`, (atoms, values, rows)."""
    if output.concept.boolean and output.kind == "logits":
        odds = _by_atom(output.tensor)
        block[:, 0], block[:, 1] = -odds, odds
        block.clamp_(-IMPOSSIBLE, 0)
    else:
        block.copy_(output.logits().reshape(len(output), *block.shape[:2]).permute(1, 2, 0))
        block.sub_(block.amax(1, keepdim=True)).clamp_(min=-IMPOSSIBLE)
    if temperature is not None:
        block.clamp_(min=LEAST_LOG_RATIO).div_(temperature)
