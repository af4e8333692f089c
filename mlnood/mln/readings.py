"""Scores of rows under fixed weights: Σ wᵢ vᵢ, with vᵢ the number of false groundings of rule i.

The readings differ in the world where vᵢ is counted: the networks' most probable one (`hard`),
all of them in expectation (`expected`), or the best trade of rules against evidence (`map`).
The sum for one world is its *energy*.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mlnood.data import Evidence
from mlnood.data.arrays import joined
from mlnood.mln import atoms
from mlnood.mln.arrays import constant
from mlnood.mln.energy import EnergyTables
from mlnood.mln.missing import expected_false
from mlnood.mln.network import GroundNetwork
from mlnood.mln.repairs import Repairer
from mlnood.recording import is_recording

READINGS = ("expected", "hard", "map", "strict")
_WITH_STD = ("expected", "map")
_BYTE_ROWS = 1 << 10  # from which a circuit is quicker on bytes
FIRMEST = 10  # nats of conflict from one grounding, so that no one rule counts without bound
_LARGEST_EXPONENT = 700  # whose exp double precision holds


def finite_weights(weights: np.ndarray, groundings_per_rule: np.ndarray) -> np.ndarray:
    """As scoring uses them: a hard rule costs more than the soft ones can differ by together."""
    hard = np.isinf(weights)
    heavy = 1 + np.abs(np.where(hard, 0, weights)) @ groundings_per_rule
    return np.where(hard, heavy[..., None], weights)


def _reads_one_world(evidence: Evidence, reading: str) -> bool:
    """Whether the score is the energy of the most probable world."""
    if reading not in ("hard", "expected"):
        return False
    is_expected = reading == "expected"
    for output in *evidence.outputs.values(), *evidence.masks.values():
        if output.missing is not None or (is_expected and output.kind != "values"):
            return False
    for number in evidence.numbers.values():
        if number.missing is not None or (is_expected and number.std is not None):
            return False
    return True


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
        firmness = stated.clip(-FIRMEST, FIRMEST)
        clipped = np.flatnonzero(firmness != by_grounding)
        self._clipped = constant(clipped, device)
        self._clipped_by = self.weights[self._clipped] - constant(firmness[clipped], device)
        self._lost_if_false = constant(np.expm1(-firmness)[:, None], device)
        self._product_fits = bool(np.abs(firmness).sum() < _LARGEST_EXPONENT)
        self._one = constant([1.0], device)
        self.repairer = Repairer(network, self.weights, self._hard)

    def blocks(self, evidence: Evidence, reading: str) -> Iterator[Evidence]:
        """Lined up for a reading. The hard ones take each number at its value."""
        return self.network.blocks(evidence, self.network.circuit.cost, reading in _WITH_STD)

    def scores(self, evidence: Evidence, reading: str) -> Iterator[Tensor]:
        """Block by block, each (rows,) and in float64."""
        if not _reads_one_world(evidence, reading):
            return (self._score(block, reading) for block in self.blocks(evidence, reading))
        network, tables = self.network, self._tables
        if tables is None:
            blocks = self.blocks(evidence, "hard")
            return (self._energy(atoms.most_probable_world(block)) for block in blocks)
        return map(
            tables.of_evidence, network.blocks(evidence, tables.cost(evidence), with_std=False)
        )

    def _score(self, block: Evidence, reading: str) -> Tensor:
        if reading == "map":
            return self._map_score(block)
        false = self.false_groundings(block, reading)
        if reading == "strict":  # a missing concept can leave a grounding only probably false
            return (false > 0.5).any(0).double()
        return self.weights @ false.double()

    def expected_with_conflict(
        self, evidence: Evidence, spreads: Mapping[str, float] | None
    ) -> Tensor:
        """The expected reading, the conflict and the top P(false) of a hard grounding, (3, rows).

        The conflict is −Σ log E[exp(−w v)] over the groundings. Like the expected reading it
        reaches a rule's weight where that is surely broken, but it gives little for mere doubt.
        Given the `spreads` of the quantities, it goes on rising as they overshoot their thresholds.
        """
        is_certain = _reads_one_world(evidence, "expected")
        cost = self.network.circuit.cost // 4 if is_certain else self.network.circuit.cost

        def of_rows(rows: Evidence) -> Tensor:
            blocks = self.network.blocks(rows, cost)
            found = (self._with_conflict(block, is_certain, spreads) for block in blocks)
            return joined(found, rows.rows, 1)

        broken = self._few_broken_rows(evidence) if is_certain else None
        if broken is None:
            return of_rows(evidence)
        all_rows = self.weights.new_zeros(3, evidence.rows)
        if len(broken):
            all_rows[:, broken] = of_rows(replace(evidence, features=None).take(broken))
        return all_rows

    def _few_broken_rows(self, evidence: Evidence) -> Tensor | None:
        """The observed rows that break a rule, if a lookup can tell and they are the fewer."""
        if is_recording() or evidence.rows < _BYTE_ROWS:
            return None
        if self._tables is None or not (self.weights > 0).all():
            return None
        broken = torch.cat(list(self.scores(evidence, "hard"))).nonzero()[:, 0]
        return broken if 2 * len(broken) < evidence.rows else None

    def _with_conflict(
        self, block: Evidence, is_certain: bool, spreads: Mapping[str, float] | None
    ) -> Tensor:
        network = self.network
        if is_certain:
            false, score, conflict = self._sure_conflict(block)
        else:
            # The conflict turns on 1 − P(false), which single precision would round away.
            false = self._probably_false(block, atoms.probabilities(block, in_doubles=True))
            score = self.weights @ false
            conflict = self._conflict(false)
        if spreads is not None and network.program.quantity_at:
            blame = -self._lost_if_false[:, 0].clamp(max=0)
            conflict += network.overshoots.total(false, blame, network.measure(block), spreads)
        hard_false = torch.zeros_like(score)
        if self._hard.numel():
            hard_false = false[self._hard].amax(0).double()
        return torch.stack([score, conflict, hard_false])

    def _conflict(self, false: Tensor) -> Tensor:
        lost = false * self._lost_if_false
        if self._product_fits:  # so one logarithm serves for all groundings
            return lost.add_(self._one).prod(0).log_().neg_()
        return lost.log1p_().sum(0).neg_()

    def _sure_conflict(self, block: Evidence) -> tuple[Tensor, Tensor, Tensor]:
        """The false groundings, the score and the conflict of rows that leave no doubt.

        Such a row's conflict is its score, but for what the firmest weights are clipped by.
        """
        world = atoms.most_probable_world(block, self.network.dtype)
        in_bytes = not is_recording() and block.rows >= _BYTE_ROWS
        false = self.network.false_in(world, in_bytes)
        score = self._tables.of_evidence(block) if self._tables else self.weights @ false.double()
        return false, score, score - self._clipped_by @ false[self._clipped].double()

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
        return self._probably_false(evidence, probs)

    def _probably_false(self, evidence: Evidence, probs: list[Tensor]) -> Tensor:
        network, missing = self.network, atoms.missing_atoms(evidence)
        if missing is None:
            return network.circuit(probs)
        world = atoms.most_probable_world(evidence)
        return expected_false(network, self.weights, torch.cat(probs).double(), world, missing)

    def repair(self, world: Tensor, log_ratios: Tensor) -> Tensor:
        """The worlds that minimise Σ w v − log q, given the most probable ones."""
        rows = self._improvable(self._energy(world))
        repaired = world.clone()
        repaired[:, rows] = self.repairer.best_world(world[:, rows], log_ratios[:, rows])
        return repaired

    def _map_score(self, evidence: Evidence) -> Tensor:
        world = atoms.most_probable_world(evidence)
        cost = self._energy(world)
        rows = self._improvable(cost)
        if len(rows):
            log_ratios = atoms.log_ratios(evidence.take(rows))
            cost[rows] = self.repairer.least_cost(world[:, rows], log_ratios)
        return cost + atoms.least_cost(evidence, world)

    def _improvable(self, energy: Tensor) -> Tensor:
        """The rows whose most probable world does not already have the least possible energy."""
        return (energy > self.weights.clamp_max(0).sum()).nonzero()[:, 0]

    def _energy(self, world: Tensor) -> Tensor:
        if self._tables:
            return self._tables(world)
        return self.weights @ self.network.false_in(world.long()).double()

    @cached_property
    def _tables(self) -> EnergyTables | None:
        factors = self.network.factors
        return EnergyTables(factors, self.weights) if EnergyTables.can_hold(factors) else None
