"""A ground program together with what is compiled from it, each part on first use."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mlnood.data import Evidence
from mlnood.logic.program import Program
from mlnood.memory import CHUNK, blocks, rows_at_once, working_blocks
from mlnood.mln.arrays import constant, gradients, starts
from mlnood.mln.atoms import stacked
from mlnood.mln.circuit import Circuit
from mlnood.mln.elimination import Elimination
from mlnood.mln.factors import Factors
from mlnood.mln.intervals import Family, Measured, families
from mlnood.mln.overshoot import Overshoots

MAX_CELLS_PER_ROW = 1 << 22  # the `map` reading runs a whole elimination for each row
_KEPT_PLANS = 16


class GroundNetwork:
    """Tensors here have rows last: a world is (atoms, rows), its one-hot form (values, rows)."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.sizes = program.sizes
        self.first_value = starts(self.sizes)  # of each atom's values, among those of all atoms
        self.rule_of = np.array([grounding.rule for grounding in program.groundings], np.int64)
        self.modelled = program.modelled  # the atoms after these are always observed
        self.dtype = torch.uint8 if max(self.sizes) <= 256 else torch.int64  # that holds a world
        self.has_given = program.unmasked > program.modelled
        self._plans: dict[frozenset[int], tuple[list[int], Elimination]] = {}

    def plan_for(self, free: frozenset[int]) -> tuple[list[int], Elimination]:
        """The groundings that read any of these atoms, and a plan to eliminate just those atoms."""
        found = self._plans.get(free)
        if found is None:
            if len(self._plans) >= _KEPT_PLANS:
                self._plans.clear()
            groundings = self.program.groundings
            touched = [at for at, each in enumerate(groundings) if not free.isdisjoint(each.atoms)]
            plan = Elimination([groundings[at] for at in touched], self.sizes, free)
            found = self._plans[free] = touched, plan
        return found

    def line_up(self, evidence: Evidence, with_std: bool = True) -> Evidence:
        """The same rows with outputs in the order of the atoms, the quantities' among them.

        Unless `with_std`, each number is taken at its value, whatever its `_std` is.
        """
        program = self.program
        if not self.has_given and not program.quantities:
            return evidence
        intervals = [family.output(evidence, with_std) for family in self._families]
        outputs = [evidence.outputs[concept.name] for concept in program.concepts]
        outputs += [output for output in intervals if not output.concept.given]
        outputs += [evidence.outputs[concept.name] for concept in program.given]
        outputs += [output for output in intervals if output.concept.given]
        return replace(evidence, outputs={output.concept.name: output for output in outputs})

    def blocks(self, evidence: Evidence, cost: int, with_std: bool = True) -> Iterator[Evidence]:
        """Lined up, as many rows at a time as are quick to work on at `cost` numbers a row."""
        chunks = [evidence]
        if self._families:  # their intervals may take far more room than the numbers do
            at_once = rows_at_once(max(cost, len(self.sizes)), CHUNK, device=evidence.device)
            chunks = [evidence.take(rows) for rows in blocks(evidence.rows, at_once)]
        for chunk in chunks:
            lined_up = stacked(self.line_up(chunk, with_std))
            for rows in working_blocks(lined_up.rows, cost, evidence.device):
                yield lined_up.take(rows)

    def deviations(self, evidence: Evidence) -> Tensor:
        """The standard deviation of every quantity, in the same order as `measure`."""
        return torch.cat([family.deviations(evidence).T for family in self._families])

    def measure(self, evidence: Evidence) -> Measured:
        """Every quantity, in the order of `program.quantity_at`: (quantities, rows)."""
        by_family = [family.measure(evidence) for family in self._families]
        return Measured(*(torch.cat([x.T for x in part]) for part in zip(*by_family, strict=True)))

    @cached_property
    def _families(self) -> list[Family]:
        return families(list(self.program.quantity_at.values()))

    @cached_property
    def overshoots(self) -> Overshoots:
        return Overshoots(self.program)

    @cached_property
    def given_rules(self) -> np.ndarray:
        """For each rule, whether it reads something that is given and nothing that is modelled."""
        reads_given, reads_modelled = np.zeros((2, self.program.rules), bool)
        if not self.has_given:
            return reads_given
        for rule, _, atoms, _ in self.program.groundings:
            if atoms:
                reads_modelled[rule] |= min(atoms) < self.modelled
                reads_given[rule] |= min(atoms) < self.program.unmasked
        return reads_given & ~reads_modelled

    @cached_property
    def conditions(self) -> np.ndarray:
        """The atoms that Z depends on: the masks, and what other than `given_rules` read."""
        groundings = self.program.groundings if self.has_given else ()
        read = {a for each in groundings if not self.given_rules[each.rule] for a in each.atoms}
        given = [atom for atom in range(self.modelled, self.program.unmasked) if atom in read]
        return np.array([*given, *range(self.program.unmasked, len(self.sizes))], np.int64)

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

    @cached_property
    def _each_value(self) -> tuple[np.ndarray, np.ndarray]:
        """For the values of all atoms: the atom, and as a column the index within it."""
        atom_of = np.arange(len(self.sizes)).repeat(self.sizes)
        within = np.arange(len(atom_of)) - self.first_value[atom_of]
        return atom_of, within.astype(np.min_scalar_type(max(self.sizes) - 1))[:, None]

    def false_in(self, world: Tensor, in_bytes: bool = False) -> Tensor:
        """1 where a grounding is false, (groundings, rows). Bytes are for the CPU alone."""
        if not (in_bytes and world.is_cpu):
            return self.circuit([self.one_hot(world)])
        atom_of, value = self._each_value
        one_hot = world.numpy()[atom_of] == value
        return self.circuit([torch.from_numpy(one_hot.view(np.uint8))])

    @gradients()
    def value_energies(self, weights: Tensor, probs: Tensor) -> Tensor:
        """Σ w v if one atom alone took each value, up to a constant for that atom, (values, rows).

        The energy is linear in each atom's probabilities, so one gradient prices every change.
        """
        leaf = probs.to(torch.float64, copy=True).requires_grad_()
        energy = (weights.clone() @ self.circuit([leaf])).sum()
        return torch.autograd.grad(energy, leaf)[0]

    def by_rule(self, values: Tensor) -> Tensor:
        """Sum (groundings, rows) into (rules, rows)."""
        total = values.new_zeros(self.program.rules, values.shape[1])
        return total.index_add(0, constant(self.rule_of, values.device), values)
