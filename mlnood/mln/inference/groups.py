"""*Groups* of atoms that heavy rules tie together, and that variable elimination draws exactly.

A block lists its joint values, so it must be small. A group may be a long chain or a pair of
concepts with many values, but a draw of it costs more, so a sampler makes one only now and then.
"""

from math import prod

import numpy as np
import torch

from mlnood.logic.bundle import equal_rows
from mlnood.memory import working_blocks
from mlnood.mln.arrays import constant, gradients
from mlnood.mln.elimination import Elimination
from mlnood.mln.inference.blocks import HEAVY, MOST_VALUES
from mlnood.mln.inference.conditionals import Conditionals
from mlnood.mln.inference.ground_model import GroundModel

MOST_ATOMS = 200  # of all groups together, since each atom takes its own steps in Python
_MOST_GROUNDINGS, _MOST_INSIDE = 100_000, 5_000  # of the model, and within a group
_LEAST_COSTS = HEAVY, 4, 6, 10, 20, np.inf  # of a tie, in successive tries
_CELLS_PER_VALUE = 12  # of a group's tables, for each value of its atoms


class Group:
    def __init__(self, model: GroundModel, weights: np.ndarray, atoms: np.ndarray) -> None:
        """The weights are finite, and the atoms are in increasing order."""
        self.atoms, self.values = atoms, model.values_of(atoms)
        self._sizes = model.sizes[atoms].tolist()
        read = _atoms_read(model, atoms)
        self.from_outside = Conditionals(model.take(read == 1), weights, np.float32).of(atoms)
        inside = model.take(read > 1)
        self.plan = _plan(inside, atoms)
        self._costs = constant(weights[inside.rule_of] * inside.times)[:, None]

    @gradients()
    def draw(
        self, potentials: np.ndarray, world: np.ndarray, generator: torch.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Given the other atoms: new values, (atoms, columns), and marginals, (values, columns)."""
        drawn, marginals = world[self.atoms], np.empty_like(potentials)
        for some in working_blocks(world.shape[1], 4 * self.plan.cells + len(world)):
            leaf = torch.tensor(potentials[:, some], dtype=torch.float64, requires_grad=True)
            given = torch.tensor(world[:, some], dtype=torch.long)
            log_sum, new = self.plan.draw(self._costs, given, leaf.split(self._sizes), generator)
            drawn[:, some] = new.numpy()[self.atoms]
            marginals[:, some] = torch.autograd.grad(log_sum.sum(), leaf)[0].numpy()
        return drawn, marginals


def tied_groups(model: GroundModel, weights: np.ndarray) -> list[np.ndarray]:
    """The atoms of each group. One that costs too much loses its lighter ties, and so splits."""
    if model.grounding_count > _MOST_GROUNDINGS:
        return []
    costs = np.abs(weights[model.rule_of] * model.times)
    groups, is_taken, room = [], np.zeros(len(model.sizes), bool), MOST_ATOMS
    for least_cost in _LEAST_COSTS:
        component = model.take(costs >= least_cost).components()
        for atoms in equal_rows(component[:, None]):
            is_candidate = 1 < len(atoms) <= room and not is_taken[atoms].any()
            if is_candidate and _is_worth_a_group(model, atoms):
                groups.append(atoms)
                is_taken[atoms] = True
                room -= len(atoms)
    return groups


def _is_worth_a_group(model: GroundModel, atoms: np.ndarray) -> bool:
    sizes = model.sizes[atoms].tolist()
    if prod(sizes) <= MOST_VALUES:  # a block will do
        return False
    inside = model.take(_atoms_read(model, atoms) > 1)
    if inside.grounding_count > _MOST_INSIDE:
        return False
    plan = _plan(inside, atoms)
    return not plan.too_wide and plan.cells <= _CELLS_PER_VALUE * sum(sizes)


def _atoms_read(model: GroundModel, atoms: np.ndarray) -> np.ndarray:
    """How many of these atoms each grounding reads."""
    is_member = np.isin(np.arange(len(model.sizes)), atoms)
    return np.concatenate([is_member[bundle.atoms].sum(1) for bundle in model.bundles])


def _plan(inside: GroundModel, atoms: np.ndarray) -> Elimination:
    return Elimination(inside.groundings, inside.sizes.tolist(), atoms.tolist())
