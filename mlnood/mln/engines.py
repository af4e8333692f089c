"""Ways to find each row's best world: the one that minimises Σ w v − log q.

An engine takes `weights` (groundings,); `world` (atoms, rows), the networks' most probable one;
and `log_ratios` (values, rows), as `atoms.log_ratios` gives them.
"""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from mlnood.memory import working_blocks
from mlnood.mln.arrays import constant, gradients
from mlnood.mln.network import GroundNetwork


class Engine(Protocol):
    exact: bool

    def best_world(self, weights: Tensor, world: Tensor, log_ratios: Tensor) -> Tensor:
        """(atoms, rows)."""

    def least_cost(self, weights: Tensor, world: Tensor, log_ratios: Tensor) -> Tensor:
        """Σ w v − Σ log ratios in the best world, (rows,)."""


def choose_engine(network: GroundNetwork) -> Engine:
    return ExactEngine(network) if network.map_is_exact else LocalSearch(network)


class ExactEngine:
    """Variable elimination, with a column for each row."""

    exact = True

    def __init__(self, network: GroundNetwork) -> None:
        self._network, self._plan = network, network.elimination
        self._sizes = network.sizes[: network.modelled]

    def best_world(self, weights: Tensor, world: Tensor, log_ratios: Tensor) -> Tensor:
        best = torch.empty_like(world)
        for rows in working_blocks(world.shape[1], self._plan.cells, world.device):
            # A nudge towards the most probable value, so that ties change nothing.
            seen = self._network.one_hot(world[:, rows], log_ratios.dtype)[: len(log_ratios)]
            unary = (log_ratios[:, rows] + 1e-12 * seen).split(self._sizes)
            best[:, rows] = self._plan.best_world(weights[:, None], world[:, rows], unary)
        return best

    def least_cost(self, weights: Tensor, world: Tensor, log_ratios: Tensor) -> Tensor:
        costs = log_ratios.new_empty(world.shape[1])
        for rows in working_blocks(world.shape[1], 3 * self._plan.widest, world.device):
            unary = log_ratios[:, rows].split(self._sizes)
            costs[rows] = -self._plan.maximum(weights[:, None], world[:, rows], unary)
        return costs


class LocalSearch:
    """Makes the best change of one atom, in each row, until none helps."""

    exact = False

    def __init__(self, network: GroundNetwork) -> None:
        self._network = network

    def best_world(self, weights: Tensor, world: Tensor, log_ratios: Tensor) -> Tensor:
        best = world.clone()
        for rows in working_blocks(world.shape[1], self._network.circuit.cost, world.device):
            self._descend(weights, best[:, rows], log_ratios[:, rows])
        return best

    def least_cost(self, weights: Tensor, world: Tensor, log_ratios: Tensor) -> Tensor:
        best = self.best_world(weights, world, log_ratios)
        energy = weights @ self._network.false_in(best).double()
        return energy - self._network.total_in(best, log_ratios)

    def _descend(self, weights: Tensor, world: Tensor, log_ratios: Tensor) -> None:
        """Improve `world` in place."""
        network, device = self._network, world.device
        modelled = np.arange(network.modelled)
        atom_of = constant(modelled.repeat(network.sizes[: network.modelled]), device)
        first_value = constant(network.first_value, device)
        moving = torch.arange(world.shape[1], device=device)
        while len(moving):
            energies = self._energies(weights, world[:, moving])[: len(log_ratios)]
            costs = energies - log_ratios[:, moving]
            present_costs = costs.gather(0, network.positions(world[: network.modelled, moving]))
            change, value = (costs - present_costs[atom_of]).min(0)
            helps = change < -1e-9
            moving, value = moving[helps], value[helps]
            world[atom_of[value], moving] = value - first_value[atom_of[value]]

    def _energies(self, weights: Tensor, world: Tensor) -> Tensor:
        """Σ w v if one atom alone took each value, up to a constant for that atom.

        The energy is linear in each atom's one-hot vector, so one gradient prices every change.
        """
        one_hot = self._network.one_hot(world, torch.float64)
        with gradients():
            one_hot = one_hot.clone().requires_grad_()
            energy = (weights @ self._network.circuit([one_hot])).sum()
            return torch.autograd.grad(energy, one_hot)[0]
