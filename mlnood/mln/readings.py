"""Scores of rows under fixed weights: Σ wᵢ vᵢ, with vᵢ the number of false groundings of rule i.

The readings differ in the world where vᵢ is counted: the networks' most probable one (`hard`),
all of them in expectation (`expected`), or the best trade of rules against evidence (`map`).
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from mlnood.mln.arrays import batches, constant, gradients, starts, strides
from mlnood.mln.elimination import MAX_CELLS
from mlnood.mln.evidence import Evidence
from mlnood.mln.missing import marginalise
from mlnood.mln.network import Network

READINGS = ("expected", "hard", "map", "strict")


class Scorer:
    """One network with one set of weights on one device. It never changes, so threads share it."""

    def __init__(self, network: Network, weights: np.ndarray, device: torch.device) -> None:
        self.network, self.device = network, device
        hard = np.isinf(weights)
        # Breaking a hard rule costs more than the soft rules can differ by, but not infinity.
        heavy = 1 + np.abs(weights[~hard]) @ network.program.groundings_per_rule[~hard]
        self.rule_weights = np.where(hard, heavy, weights)
        # On a grid this fine, every sum of weights is exact. So equal worlds tie to the last bit,
        # in whatever order a batch or a device adds.
        each = self.rule_weights[network.rule_of]
        grid = 2 * np.spacing(np.abs(each).sum() + 1)
        self.weights = constant(np.round(each / grid) * grid, device)

    def batches(self, evidence: Evidence, lookups: bool) -> Iterator[slice]:
        """Rows to take at a time. The `hard` reading's table lookups need the least memory."""
        cost = self.network.circuit.cost
        if lookups and self._lookup:
            cost = 4 * (len(self.network.sizes) + len(self.network.factors.scopes))
        return batches(evidence.rows, cost, self.device)

    def score(self, evidence: Evidence, reading: str) -> Tensor:
        """(rows,), in float64."""
        if reading == "map":
            return self._map_score(evidence)
        if reading == "hard" and evidence.missing() is None:
            return self._energy(evidence.world(torch.float32))
        false = self.false_groundings(evidence, reading)
        if reading == "strict":  # a missing concept can leave a grounding only probably false
            return (false > 0.5).any(0).double()
        return self.weights @ false.double()

    def false_groundings(self, evidence: Evidence, reading: str) -> Tensor:
        """How false each grounding is under the reading, (groundings, rows)."""
        network = self.network
        if reading == "map":
            return network.false_in(self.repair(evidence.world(), evidence.gaps()))
        probs = evidence.probs() if reading == "expected" else [network.one_hot(evidence.world())]
        if (missing := evidence.missing()) is None:
            return network.circuit(probs)
        known = torch.cat(probs).double()
        return marginalise(network, self.weights, known, evidence.world(), missing)

    def _energy(self, world: Tensor) -> Tensor:
        """Σ w v in each world: one lookup for each table, where tables can hold the rules."""
        if not self._lookup:
            return self.weights @ self.network.false_in(world.long()).double()
        atoms, segments, steps, first, energies = self._lookup
        cells = embedding_bag(atoms, world.float(), segments, mode="sum", per_sample_weights=steps)
        cells = cells.int().add_(first)
        found = energies.index_select(0, cells.view(-1))
        return found if len(cells) == 1 else found.view(cells.shape).sum(0)

    @cached_property
    def _lookup(self) -> list[Tensor] | None:
        factors = self.network.factors
        if factors.chained or not any(factors.scopes) or sum(factors.cells) > MAX_CELLS:
            return None
        arrays = [
            np.array([atom for scope in factors.scopes for atom in scope], np.int64),
            starts([len(scope) for scope in factors.scopes])[:-1],
            np.array([step for shape in factors.shapes for step in strides(shape)], np.float32),
            starts(factors.cells)[:-1, None].astype(np.int32),
        ]
        energies = 0 - factors.potentials(self.weights[:, None])[:, 0]
        return [*(constant(array, self.device) for array in arrays), energies]

    def _map_score(self, evidence: Evidence) -> Tensor:
        world = evidence.world()
        energy, doubt = self._energy(world), evidence.doubt(world)
        rows = self._improvable(energy)
        if not len(rows):
            return energy + doubt
        world, gaps, plan = world[:, rows], evidence[rows].gaps(), self.network.elimination
        if self.network.map_is_exact:
            for part in batches(len(rows), 3 * plan.widest, self.device):
                unary = gaps[:, part].split(self.network.sizes[: self.network.modelled])
                energy[rows[part]] = -plan.maximum(self.weights[:, None], world[:, part], unary)
        else:
            world = self._local_search(world, gaps)
            energy[rows] = self._energy(world) + self.price(world, gaps)
        return energy + doubt

    def _improvable(self, energy: Tensor) -> Tensor:
        """The rows whose most probable world does not already have the least possible energy."""
        return (energy > self.weights.clamp_max(0).sum()).nonzero()[:, 0]

    def price(self, world: Tensor, gaps: Tensor) -> Tensor:
        """How much less probable the networks find `world` than their best one, in nats."""
        return -gaps.gather(0, self.network.positions(world[: self.network.modelled])).sum(0)

    def repair(self, world: Tensor, gaps: Tensor) -> Tensor:
        """The worlds that minimise Σ w v − log q, given the most probable ones."""
        rows, plan = self._improvable(self._energy(world)), self.network.elimination
        world = world.clone()
        cost = plan.cells if self.network.map_is_exact else self.network.circuit.cost
        for part in batches(len(rows), cost, self.device):
            start, gap = world[:, rows[part]], gaps[:, rows[part]]
            if self.network.map_is_exact:
                # A nudge towards the most probable value, so that ties change nothing.
                gap = gap + 1e-12 * self.network.one_hot(start, gap.dtype)[: len(gap)]
                unary = gap.split(self.network.sizes[: self.network.modelled])
                world[:, rows[part]] = plan.best_world(self.weights[:, None], start, unary)
            else:
                world[:, rows[part]] = self._local_search(start, gap)
        return world

    def _local_search(self, world: Tensor, gaps: Tensor) -> Tensor:
        """Make the best change of one atom, in each row, until none helps.

        The energy is linear in each atom's one-hot vector, so one gradient prices every change.
        """
        network, world = self.network, world.clone()
        modelled = np.arange(network.modelled)
        atom_of = constant(modelled.repeat(network.sizes[: network.modelled]), self.device)
        first = constant(network.first, self.device)
        rows = torch.arange(world.shape[1], device=self.device)
        while len(rows):
            one_hot = network.one_hot(world[:, rows], torch.float64)
            with gradients():
                one_hot = one_hot.clone().requires_grad_()
                energy = (self.weights @ network.circuit([one_hot])).sum()
                (slope,) = torch.autograd.grad(energy, one_hot)
            cost = slope[: len(gaps)] - gaps[:, rows]
            now = cost.gather(0, network.positions(world[: network.modelled, rows]))
            change, value = (cost - now[atom_of]).min(0)
            rows, value = rows[change < -1e-9], value[change < -1e-9]
            world[atom_of[value], rows] = value - first[atom_of[value]]
        return world
