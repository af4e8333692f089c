"""Each row's best world, which minimises Σ w v − log q: for the `map` reading and for repairs.

Unlike `inference/`, this works on the rows' own device, and a hard rule has a finite weight.
"""

from contextlib import suppress
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mlnood.logic.bundle import bundled
from mlnood.logic.satisfy import Undecided, nearby_world
from mlnood.memory import working_blocks
from mlnood.mln.arrays import constant
from mlnood.mln.factors import IMPOSSIBLE
from mlnood.mln.inference import trellis_builder
from mlnood.mln.inference.engine import RULED_OUT
from mlnood.mln.inference.ground_model import GroundModel
from mlnood.mln.inference.trellis import TrellisEngine
from mlnood.mln.network import GroundNetwork


class Repairer:
    """By variable elimination, with a column for each row; past its limit, by local search.

    `weights` has one for each grounding, and `hard` lists the groundings of hard rules. The methods
    take `world` (atoms, rows), the networks' most probable one, and `log_ratios` (values, rows), as
    `atoms.log_ratios` gives them.
    """

    def __init__(self, network: GroundNetwork, weights: Tensor, hard: Tensor) -> None:
        self._network, self._weights, self._hard = network, weights, hard
        self._sizes = network.sizes[: network.modelled]

    def best_world(self, world: Tensor, log_ratios: Tensor) -> Tensor:
        """(atoms, rows)."""
        network = self._network
        if network.map_is_exact:
            find, cost = self._eliminate, network.elimination.cells
        else:
            find, cost = self._search, network.circuit.cost
        best = torch.empty_like(world)
        for rows in working_blocks(world.shape[1], cost, world.device):
            best[:, rows] = find(world[:, rows], log_ratios[:, rows])
        return best

    def least_cost(self, world: Tensor, log_ratios: Tensor) -> Tensor:
        """Σ w v − Σ log ratios in the best world, (rows,)."""
        if not self._network.map_is_exact:
            return self._cost(self.best_world(world, log_ratios), log_ratios)
        plan, costs = self._network.elimination, log_ratios.new_empty(world.shape[1])
        for rows in working_blocks(world.shape[1], 3 * plan.widest, world.device):
            unary = log_ratios[:, rows].split(self._sizes)
            costs[rows] = -plan.maximum(self._weights[:, None], world[:, rows], unary)
        return costs

    def breaks_hard_rule(self, world: Tensor) -> Tensor:
        """(rows,)."""
        return self._network.false_in(world)[self._hard].sum(0) > 0

    def _cost(self, world: Tensor, log_ratios: Tensor) -> Tensor:
        energy = self._weights @ self._network.false_in(world).double()
        return energy - self._network.total_in(world, log_ratios)

    def _eliminate(self, world: Tensor, log_ratios: Tensor) -> Tensor:
        # A nudge towards the most probable value, so that ties change nothing.
        seen = self._network.one_hot(world, log_ratios.dtype)[: len(log_ratios)]
        unary = (log_ratios + 1e-12 * seen).split(self._sizes)
        return self._network.elimination.best_world(self._weights[:, None], world, unary)

    # Local search

    def _search(self, world: Tensor, log_ratios: Tensor) -> Tensor:
        """Mending a hard rule may take several changes at once, which single ones never find.

        So a row that still breaks one starts again, from a world that keeps them all.
        """
        best = self._descend(world, log_ratios)
        has_choices = (log_ratios > RULED_OUT).sum(0) > self._network.modelled
        rows = (self.breaks_hard_rule(best) & has_choices).nonzero()[:, 0]
        if len(rows):
            first, log_ratios = best[:, rows], log_ratios[:, rows]
            start = self._keeping_hard_rules(first.cpu(), log_ratios.cpu())
            second = self._descend(start.to(world.device), log_ratios)
            is_better = self._cost(second, log_ratios) < self._cost(first, log_ratios)
            best[:, rows] = torch.where(is_better, second, first)
        return best

    def _descend(self, start: Tensor, log_ratios: Tensor) -> Tensor:
        """Make the best change of one atom, in each row, until none helps."""
        network, world, device = self._network, start.clone(), start.device
        atom_of = constant(np.arange(network.modelled).repeat(self._sizes), device)
        first_value = constant(network.first_value, device)
        moving = torch.arange(world.shape[1], device=device)
        while len(moving):
            energies = network.value_energies(self._weights, network.one_hot(world[:, moving]))
            costs = energies[: len(log_ratios)] - log_ratios[:, moving]
            present_costs = costs.gather(0, network.positions(world[: network.modelled, moving]))
            change, value = (costs - present_costs[atom_of]).min(0)
            helps = change < -1e-9
            moving, value = moving[helps], value[helps]
            world[atom_of[value], moving] = value - first_value[atom_of[value]]
        return world

    def _keeping_hard_rules(self, world: Tensor, log_ratios: Tensor) -> Tensor:
        """The most probable such worlds or, past the limits of a trellis, some near `world`."""
        network, model = self._network, self._hard_model
        unary = IMPOSSIBLE * (network.one_hot(world, torch.float64) - 1)
        unary[: len(log_ratios)] = log_ratios
        found = world.clone()
        if self._hard_engine is not None:
            best = self._hard_engine.best_world(unary, world)
            found[: network.modelled] = best[: network.modelled]
            return found
        for row, allowed in enumerate((unary.T > RULED_OUT).numpy()):
            by_atom = np.split(allowed, model.first_value[1:-1])
            with suppress(Undecided):
                nearby = nearby_world(model.bundles, world[:, row].numpy(), by_atom)
                if nearby is not None:
                    found[:, row] = torch.from_numpy(nearby)
        return found

    @cached_property
    def _hard_model(self) -> GroundModel:
        groundings = self._network.program.groundings
        hard = bundled(groundings[index] for index in self._hard.tolist())
        return GroundModel(np.array(self._network.sizes), hard)

    @cached_property
    def _hard_engine(self) -> TrellisEngine | None:
        weights = np.full(self._network.program.rules, np.inf)
        trellis = trellis_builder.build(self._hard_model, weights)
        return None if trellis is None else TrellisEngine(self._hard_model, weights, trellis)
