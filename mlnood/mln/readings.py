"""Scores of rows under fixed weights: Σ wᵢ vᵢ, with vᵢ the number of false groundings of rule i.

The readings differ in the world where vᵢ is counted: the networks' most probable one (`hard`),
all of them in expectation (`expected`), or the best trade of rules against evidence (`map`).
The sum for one world is its *energy*.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from mlnood.data import Evidence
from mlnood.mln import atoms
from mlnood.mln.arrays import constant, starts, strides
from mlnood.mln.elimination import MAX_CELLS
from mlnood.mln.engines import Engine, choose_engine
from mlnood.mln.missing import expected_false
from mlnood.mln.network import GroundNetwork

READINGS = ("expected", "hard", "map", "strict")
_WITH_DOUBT = ("expected", "map")
_FIRMEST = 10  # nats of conflict from one grounding; single precision could not tell more


def finite_weights(weights: np.ndarray, groundings_per_rule: np.ndarray) -> np.ndarray:
    """As scoring uses them: a hard rule costs more than the soft ones can differ by together."""
    hard = np.isinf(weights)
    heavy = 1 + np.abs(np.where(hard, 0, weights)) @ groundings_per_rule
    return np.where(hard, heavy[..., None], weights)


def _reads_one_world(evidence: Evidence, reading: str) -> bool:
    """Whether the score is the energy of the most probable world."""
    outputs = [*evidence.outputs.values(), *evidence.masks.values()]
    numbers = evidence.numbers.values()
    if any(output.missing is not None for output in outputs):
        return False
    if any(number.missing is not None for number in numbers):
        return False
    if reading != "expected":
        return reading == "hard"
    is_observed = all(output.kind == "values" for output in outputs)
    return is_observed and all(number.std is None for number in numbers)


class _EnergyTables(NamedTuple):
    """The energy of each cell of each table of potentials, and how a world picks its cells."""

    atoms: Tensor  # that each table reads, end to end
    first_atom: Tensor  # where each table's start among those
    strides: Tensor  # one for each of `atoms`
    first_cell: Tensor
    energies: Tensor

    def __call__(self, world: Tensor) -> Tensor:
        within_table = embedding_bag(
            self.atoms, world.float(), self.first_atom, mode="sum", per_sample_weights=self.strides
        )
        cells = within_table.int().add_(self.first_cell)
        found = self.energies.index_select(0, cells.view(-1))
        return found if len(cells) == 1 else found.view(cells.shape).sum(0)


class WeightedNetwork:
    """One network with one set of weights on one device. It never changes, so threads share it."""

    def __init__(self, network: GroundNetwork, weights: np.ndarray, device: torch.device) -> None:
        self.network, self.device = network, device
        self.rule_weights = finite_weights(weights, network.program.groundings_per_rule)
        # On a grid this fine, every sum of weights is exact. So equal worlds tie to the last bit,
        # in whatever order a batch or a device adds.
        by_grounding = self.rule_weights[network.rule_of]
        grid = 2 * np.spacing(np.abs(by_grounding).sum() + 1)
        self.weights = constant(np.round(by_grounding / grid) * grid, device)
        stated = weights[network.rule_of]
        self._hard = constant(np.flatnonzero(np.isinf(stated)), device)
        self._lost_if_false = constant(np.expm1(-stated.clip(-_FIRMEST, _FIRMEST))[:, None], device)

    @property
    def engine(self) -> Engine:
        return choose_engine(self.network)

    def blocks(self, evidence: Evidence, reading: str) -> Iterator[Evidence]:
        """Lined up for a reading. The hard ones take each number at its value."""
        return self.network.blocks(evidence, self.network.circuit.cost, reading in _WITH_DOUBT)

    def scores(self, evidence: Evidence, reading: str) -> Iterator[Tensor]:
        """Block by block, each (rows,) and in float64."""
        if not _reads_one_world(evidence, reading):
            return (self._score(block, reading) for block in self.blocks(evidence, reading))
        network = self.network
        if self._tables:  # which need the least room
            cost = 4 * (len(network.sizes) + len(network.factors.scopes))
        else:
            cost = network.circuit.cost
        blocks = network.blocks(evidence, cost, doubt=False)
        return (self._energy(atoms.most_probable_world(each, torch.float32)) for each in blocks)

    def _score(self, block: Evidence, reading: str) -> Tensor:
        if reading == "map":
            return self._map_score(block)
        false = self.false_groundings(block, reading)
        if reading == "strict":  # a missing concept can leave a grounding only probably false
            return (false > 0.5).any(0).double()
        return self.weights @ false.double()

    def expected_with_conflict(
        self, block: Evidence, spreads: Mapping[str, float] | None
    ) -> Tensor:
        """(3, rows): the expected reading, the conflict, and the top P(false) of a hard grounding.

        The conflict is −Σ log E[exp(−w v)] over the groundings. Like the expected reading it
        reaches a rule's weight where that is surely broken, but it gives little for mere doubt.
        Given the `spreads` of the quantities, it goes on rising as they overshoot their thresholds.
        """
        false = self.false_groundings(block, "expected")
        score = self.weights @ false.double()
        hard_false = false[self._hard].amax(0) if len(self._hard) else torch.zeros_like(score)
        lost = false * self._lost_if_false.to(false.dtype)
        conflict = -lost.log1p().sum(0).double()
        if spreads is not None and self.network.program.quantity_at:
            conflict += self.network.overshoots.total(-lost, self.network.measure(block), spreads)
        return torch.stack([score, conflict, hard_false.double()])

    def false_groundings(self, evidence: Evidence, reading: str) -> Tensor:
        """How false each grounding is under the reading, (groundings, rows)."""
        network = self.network
        if reading == "map":
            world = atoms.most_probable_world(evidence)
            return network.false_in(self.repair(world, atoms.log_ratios(evidence)))
        if reading == "expected":
            probs = atoms.probabilities(evidence)
        else:
            probs = [network.one_hot(atoms.most_probable_world(evidence))]
        missing = atoms.missing_atoms(evidence)
        if missing is None:
            return network.circuit(probs)
        world = atoms.most_probable_world(evidence)
        return expected_false(network, self.weights, torch.cat(probs).double(), world, missing)

    def repair(self, world: Tensor, log_ratios: Tensor) -> Tensor:
        """The worlds that minimise Σ w v − log q, given the most probable ones."""
        rows = self._improvable(self._energy(world))
        repaired = world.clone()
        repaired[:, rows] = self.engine.best_world(
            self.weights, world[:, rows], log_ratios[:, rows]
        )
        return repaired

    def _map_score(self, evidence: Evidence) -> Tensor:
        world = atoms.most_probable_world(evidence)
        cost = self._energy(world)
        rows = self._improvable(cost)
        if len(rows):
            log_ratios = atoms.log_ratios(evidence.take(rows))
            cost[rows] = self.engine.least_cost(self.weights, world[:, rows], log_ratios)
        return cost + atoms.least_cost(evidence, world)

    def _improvable(self, energy: Tensor) -> Tensor:
        """The rows whose most probable world does not already have the least possible energy."""
        return (energy > self.weights.clamp_max(0).sum()).nonzero()[:, 0]

    def _energy(self, world: Tensor) -> Tensor:
        if self._tables:
            return self._tables(world)
        return self.weights @ self.network.false_in(world.long()).double()

    @cached_property
    def _tables(self) -> _EnergyTables | None:
        """One lookup for each table is the quickest way, where tables can hold the rules."""
        factors = self.network.factors
        if factors.chained or not any(factors.scopes) or sum(factors.cells) > MAX_CELLS:
            return None
        read = np.array([atom for scope in factors.scopes for atom in scope], np.int64)
        steps = np.array([step for shape in factors.shapes for step in strides(shape)], np.float32)
        first_atom = starts([len(scope) for scope in factors.scopes])[:-1]
        first_cell = starts(factors.cells)[:-1, None].astype(np.int32)
        indices = [constant(each, self.device) for each in (read, first_atom, steps, first_cell)]
        energies = 0 - factors.potentials(self.weights[:, None])[:, 0]  # negating would give -0.0
        return _EnergyTables._make([*indices, energies])
