"""A ground program together with what is compiled from it, each part on first use."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mlnood.logic.program import Program
from mlnood.mln.arrays import constant, starts
from mlnood.mln.circuit import Circuit
from mlnood.mln.elimination import Elimination
from mlnood.mln.factors import Factors

MAX_CELLS_PER_ROW = 1 << 22  # the `map` reading runs a whole elimination for each row


class GroundNetwork:
    """Tensors here have rows last: a world is (atoms, rows), its one-hot form (values, rows)."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.sizes = program.sizes
        self.first_value = starts(self.sizes)  # of each atom's values, among those of all atoms
        self.rule_of = np.array([grounding.rule for grounding in program.groundings], np.int64)
        # Masks come last and are always observed; the atoms before them are the modelled ones.
        self.modelled = len(self.sizes) - sum(mask.shape[0] for mask in program.masks)

    @cached_property
    def circuit(self) -> Circuit:
        return Circuit(self.program.groundings, self.sizes)

    @cached_property
    def factors(self) -> Factors:
        return Factors(self.program.groundings, self.sizes, free=())

    @cached_property
    def elimination(self) -> Elimination:
        return Elimination(self.program.groundings, self.sizes, range(self.modelled))

    @property
    def map_is_exact(self) -> bool:
        return not self.elimination.too_wide and self.elimination.cells <= MAX_CELLS_PER_ROW

    def positions(self, world: Tensor) -> Tensor:
        """Where each atom's value stands among the values of all atoms."""
        return world + constant(self.first_value[: len(world), None], world.device)

    def values_of(self, atom: int) -> range:
        """Where an atom's values stand among those of all atoms."""
        return range(self.first_value[atom], self.first_value[atom + 1])

    def total_in(self, world: Tensor, amounts: Tensor) -> Tensor:
        """The sum of `amounts` (values, rows) over the values that the modelled atoms take."""
        return amounts.gather(0, self.positions(world[: self.modelled])).sum(0)

    def one_hot(self, world: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        zeros = torch.zeros(
            int(self.first_value[-1]), world.shape[1], dtype=dtype, device=world.device
        )
        return zeros.scatter_(0, self.positions(world), 1)

    def false_in(self, world: Tensor) -> Tensor:
        """1 where a grounding is false, (groundings, rows)."""
        return self.circuit([self.one_hot(world)])

    def by_rule(self, values: Tensor) -> Tensor:
        """Sum (groundings, rows) into (rules, rows)."""
        total = values.new_zeros(self.program.rules, values.shape[1])
        return total.index_add(0, constant(self.rule_of, values.device), values)
