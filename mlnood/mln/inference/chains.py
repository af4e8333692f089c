"""The sampler's populations of worlds, and how they anneal, are measured and cool."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from mlnood.logic.satisfy import Undecided, nearby_world
from mlnood.mln.inference.engine import RULED_OUT
from mlnood.mln.inference.moves import Moves

POPULATIONS = 16  # for each row
GROUPS_EVERY = 6  # sweeps

# Sure evidence can bar the way to the best mode however it is scaled. So a few populations anneal
# without any, if they are large enough to hold several modes until it comes back.
_RULES_FIRST, _ENOUGH_MEMBERS = 3, 16


class Peaks(NamedTuple):
    worlds: np.ndarray  # (atoms, rows, populations, members)
    costs: np.ndarray  # (rows, populations, members): the energy, less the evidence's potential
    broken: np.ndarray  # whether each world breaks a hard rule

    def best(self, avoided: np.ndarray | None = None) -> "Peaks":
        """Along the last axis: the cheapest that is not `avoided`, or by default not broken."""
        ranked = np.lexsort((self.costs, self.broken if avoided is None else avoided))
        chosen = (..., *np.indices(ranked.shape[:-1]), ranked[..., 0])
        return Peaks(*(array[chosen] for array in self))


class Chains:
    """Worlds in columns: row by row, then population by population, then member by member."""

    def __init__(
        self, moves: Moves, unary: np.ndarray, members: int, random: np.random.Generator
    ) -> None:
        self.moves, self.model, self.random = moves, moves.model, random
        self.generator = torch.Generator().manual_seed(int(random.integers(2**63)))
        self.layout = unary.shape[1], POPULATIONS, members
        self.unary = unary.repeat(POPULATIONS * members, 1)
        self._set(np.zeros((len(self.model.sizes), self.unary.shape[1]), np.int32))

    def _set(self, world: np.ndarray) -> None:
        self.world, self.one_hot = world, self.moves.conditionals.one_hot(world)

    def sweep(
        self,
        strength: float = 1,
        sharpness: float = 1,
        energy: np.ndarray | None = None,
        totals: np.ndarray | None = None,
    ) -> None:
        """Draw each atom from exp(sharpness × (unary − strength × energy)), given the others.

        Each column's change of energy is added to `energy`, and the probabilities to `totals`.
        """
        for atoms, values, energies_of in self.moves.steps:
            shape = len(atoms), -1, self.world.shape[1]
            energies = energies_of(self.one_hot, self.world).reshape(shape)
            probs = self.unary[values].reshape(shape) - np.float32(strength) * energies
            probs -= probs.max(1, keepdims=True)
            probs *= np.float32(sharpness)
            probs[probs < -60] = -np.inf  # or else denormal numbers would slow everything down
            np.exp(probs, out=probs)
            probs /= probs.sum(1, keepdims=True)
            drawn = _draw(probs, self.random)
            one_hot = (drawn[:, None] == np.arange(probs.shape[1])[:, None]).astype(np.float32)
            if energy is not None:
                change = one_hot - self.one_hot[values].reshape(shape)
                energy += np.einsum("avc,avc->c", change, energies)
            self.world[atoms] = drawn
            self.one_hot[values] = one_hot.reshape(len(values), -1)
            if totals is not None:  # probabilities vary less than the draws from them
                totals[values] += probs.reshape(len(values), -1)

    def draw_groups(self, totals: np.ndarray | None = None) -> None:
        """Draw each group as a whole, given the other atoms."""
        for group in self.moves.groups:
            atoms, values = group.atoms, group.values
            energies = group.from_outside(self.one_hot, self.world)
            drawn, marginals = group.draw(self.unary[values] - energies, self.world, self.generator)
            self.one_hot[values] = 0
            self.world[atoms] = drawn
            np.put_along_axis(self.one_hot, drawn + self.model.first_value[atoms, None], 1, 0)
            if totals is not None:
                totals[values] += marginals

    def anneal(self, sweeps: int, tilted: bool) -> np.ndarray:
        """Bring the rules in; if `tilted`, under changed evidence that is then put right.

        Returns whether a solver had to start each population, (rows, populations).
        """
        evidence = self.unary
        tilt = self._tilt() if tilted else np.zeros_like(evidence)
        fading = sweeps // 4 if tilted else 0
        self.unary = evidence + tilt
        energy = np.zeros(self.world.shape[1])  # up to a constant, as all chains start alike
        self.sweep(0, energy=energy)
        previous = 0.0
        for strength in np.geomspace(0.05 / self.moves.heaviest, 1, sweeps - fading):
            energy = energy[self._resample((previous - strength) * energy)]
            self.sweep(strength, energy=energy)
            previous = strength
        for left in reversed(range(fading)):
            self._resample(-self._of_world(tilt) / fading)
            self.unary = evidence + tilt * (left / fading)
            self.sweep()
        self.draw_groups()
        if not self.moves.has_hard:
            return np.zeros(self.layout[:2], bool)
        broken = self.model.breaks(self.moves.hard, self.world)
        self._resample(-1000.0 * broken)
        lost = np.all(broken.reshape(self.layout), axis=2)
        if lost.any():
            self._restart(lost)
        return lost

    def _tilt(self) -> np.ndarray:
        """A random change of the evidence for each population, (values, columns)."""
        rows, populations, members = self.layout
        sizes, evidence = self.model.sizes, self.unary[:, ::members]
        factors = self.random.lognormal(size=(len(sizes), rows, populations))
        if members >= _ENOUGH_MEMBERS:
            factors[..., :_RULES_FIRST] = 0
        factors = factors.reshape(len(sizes), -1).repeat(sizes, 0)
        tilt = np.where(evidence > RULED_OUT, (factors - 1) * evidence, 0)
        tilt += self.random.normal(size=tilt.shape)  # for modes that weak evidence makes rare
        return tilt.astype(np.float32).repeat(members, 1)

    def _of_world(self, potentials: np.ndarray) -> np.ndarray:
        """The sum of each column's potentials at its world's values."""
        positions = self.world + self.model.first_value[:-1, None]
        return np.take_along_axis(potentials, positions, 0).sum(0, np.float64)

    def _resample(self, log_weights: np.ndarray) -> np.ndarray:
        """Systematic resampling within each population. Returns the columns that it chose."""
        members = self.layout[2]
        if members == 1:
            return np.arange(len(log_weights))
        by_population = log_weights.reshape(-1, members)
        shares = np.exp(by_population - by_population.max(1, keepdims=True)).cumsum(1)
        offsets = self.random.random((len(shares), 1))
        ends = np.floor(shares / shares[:, -1:] * members + offsets).clip(max=members).astype(int)
        chosen = np.arange(len(log_weights)).repeat(np.diff(ends, prepend=0).ravel())
        self.world, self.one_hot = self.world.take(chosen, 1), self.one_hot.take(chosen, 1)
        return chosen

    def _restart(self, lost: np.ndarray) -> None:
        """Give each lost population a world that keeps the hard rules, if its row has one."""
        is_hard = self.moves.hard
        bundles = [bundle.take(is_hard[bundle.rules]) for bundle in self.model.bundles]
        worlds = self.world.reshape(-1, *self.layout)
        allowed = (self.unary > RULED_OUT).reshape(-1, *self.layout)[..., 0, 0]
        for row in np.flatnonzero(lost.any(1)):
            by_atom = np.split(allowed[:, row], self.model.first_value[1:-1])
            with suppress(Undecided):
                found = nearby_world(bundles, worlds[:, row, lost[row].argmax(), 0], by_atom)
                if found is not None:
                    worlds[:, row, lost[row]] = found[:, None, None]
        self._set(worlds.reshape(self.world.shape))

    def measure(self, sweeps: int) -> np.ndarray:
        """Each population's marginals, (values, rows, populations)."""
        totals, of_groups = np.zeros_like(self.unary), np.zeros_like(self.unary)
        for _ in range(sweeps // GROUPS_EVERY):
            self.draw_groups(of_groups)
            for _ in range(GROUPS_EVERY):
                self.sweep(totals=totals)
        totals /= GROUPS_EVERY
        for group in self.moves.groups:  # whose own marginals vary far less
            totals[group.values] = of_groups[group.values]
        return totals.reshape(-1, *self.layout).mean(3) / (sweeps // GROUPS_EVERY)

    def quench(self, sweeps: int) -> Peaks:
        """Cool each chain to a peak."""
        for sharpness in [*np.geomspace(1, 20, sweeps), 1e4, 1e4, 1e4]:
            self.sweep(sharpness=sharpness)
        energy = self.model.energy(self.moves.finite_weights, self.world)
        costs = energy - self._of_world(self.unary)
        broken = self.model.breaks(self.moves.hard, self.world)
        worlds = self.world.reshape(-1, *self.layout)
        return Peaks(worlds, costs.reshape(self.layout), broken.reshape(self.layout))


def _draw(probs: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """(atoms, columns), from (atoms, values, columns). A value of probability 0 is never drawn."""
    uniform = random.random(probs[:, 0].shape, np.float32)
    if probs.shape[1] == 2:
        return uniform < probs[:, 1]
    running = probs.copy()
    for value in range(1, probs.shape[1]):  # several times as fast as `cumsum` on this axis
        running[:, value] += running[:, value - 1]
    return (running <= (uniform * running[:, -1])[:, None]).sum(1)
