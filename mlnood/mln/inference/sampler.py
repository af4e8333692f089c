"""The approximate engine: blocked Gibbs sampling from starts that population annealing finds.

A population of worlds begins as draws from the evidence alone. The rules come in gradually, and
each step resamples the population by its energies (Hukushima and Iba, 2003). So regions that Gibbs
steps cannot travel between, as under hard rules, still get their right shares. Several populations
run independently, and how far they disagree is the error of the answer.
"""

import warnings
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlnood.logic.satisfy import Undecided, nearby_world
from mlnood.memory import blocks, rows_at_once
from mlnood.mln.inference.blocks import Blocks
from mlnood.mln.inference.conditionals import Conditionals, Energies
from mlnood.mln.inference.engine import RULED_OUT, TOLERANCE, Answer, Engine
from mlnood.mln.inference.ground_model import GroundModel

POPULATIONS = 16  # so that the spread between them is four standard errors of their mean
BUDGET = 2e10  # multiplications for one row's last round: a few seconds

_SUREST = 200  # nats: evidence that is firmer than this, yet not certain, is taken as this firm
_THINNING = 10  # sweeps between the draws from one chain
_STEP_WORK = 300_000  # what the Python of one step costs, in multiplications
_SWEEPS = 2.4  # of annealing, measuring and quenching together, for each of an effort
_WORK_A_MINUTE = 3e11


class _Effort(NamedTuple):
    members: int  # of each population
    sweeps: int  # for annealing, and again for measuring


_EFFORTS = [_Effort(16, 60), _Effort(64, 90), _Effort(256, 120), _Effort(1024, 200)]
# Of many rows, most have evidence that leaves little doubt, and a quick round settles those.
# Hard rules part the worlds into regions of which it would too often miss one.
_QUICK, _MANY_ROWS = _Effort(4, 30), 32


class _Step(NamedTuple):
    """Atoms of one size that share no grounding, and so can be drawn together."""

    atoms: np.ndarray
    values: np.ndarray
    energies: Energies


class Sampler(Engine):
    name = "annealed Gibbs sampling"
    exact = False

    def __init__(self, model: GroundModel, weights: np.ndarray) -> None:
        self._blocks = Blocks(model, weights)
        model = self._blocks.model
        super().__init__(model, weights)
        self.hard = np.isinf(weights)
        self.has_hard = bool(self.hard[model.rule_of].any())
        soft = np.where(self.hard, 0, weights)
        # No change of one atom can gain as much as breaking a hard rule costs.
        heavy = 30 + _SUREST * self._blocks.largest + _strongest_pull(model, soft)
        self.finite_weights = np.where(self.hard, heavy, weights)
        self.conditionals = Conditionals(model, self.finite_weights, np.float32)
        groups = _colours(model) * (model.sizes.max() + 1) + model.sizes
        members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
        self.steps = [_Step(a, model.values_of(a), self.conditionals.of(a)) for a in members]
        self.heaviest = np.abs(self.finite_weights[model.rule_of] * model.times).max(initial=1)

    def solve(self, unary: Tensor, world: Tensor, seed: int, needs_best: bool = True) -> Answer:
        return self._solve(unary.numpy(), np.random.default_rng(seed))[0]

    def sample(self, unary: Tensor, world: Tensor, count: int, seed: int) -> tuple[Tensor, float]:
        random = np.random.default_rng(seed)
        answer, effort = self._solve(unary.numpy(), random)
        chains = _Chains(self, self._joint(unary.numpy()), effort.members, random)
        chains.anneal(effort.sweeps)
        draws = []
        for _ in range(0, count, chains.world.shape[1]):
            for _ in range(_THINNING):
                chains.sweep()
            draws.append(self._blocks.atoms_of(chains.world))
        shuffled = random.permutation(np.hstack(draws), 1)
        return torch.from_numpy(shuffled[:, :count]), answer.error.item()

    def _solve(self, unary: np.ndarray, random: np.random.Generator) -> tuple[Answer, _Effort]:
        """Rounds of growing effort, each for the rows that the last left too uncertain."""
        rows = unary.shape[1]
        marginals, best = np.empty_like(unary), np.empty((self._blocks.atoms, rows), np.int64)
        consistent, error = np.empty(rows, bool), np.empty(rows, np.float32)
        waiting = np.arange(rows)
        efforts = self._efforts
        if rows >= _MANY_ROWS and efforts[0] in _EFFORTS and not self.has_hard:
            efforts = [_QUICK, *efforts]
        if (minutes := rows * self._work(efforts[0]) / _WORK_A_MINUTE) > 1:
            warnings.warn(
                f"These rules are too wide for exact inference, and sampling {rows:,} rows may "
                f"take {minutes:.0f} minutes or more.",
                stacklevel=2,
            )
        for effort in efforts:
            per_row = 4 * self.model.first_value[-1] * POPULATIONS * effort.members
            for block in blocks(len(waiting), rows_at_once(per_row)):
                some = waiting[block]
                chains = _Chains(self, self._joint(unary[:, some]), effort.members, random)
                restarted = chains.anneal(effort.sweeps)
                estimates = self._blocks.marginals_of(chains.measure(effort.sweeps))
                marginals[:, some] = estimates.mean(2)
                # Populations that a solver had to start may agree only because they started alike.
                error[some] = np.where(restarted, 1, estimates.std(2, ddof=1).max(0))
                peaks, consistent[some] = chains.quench(effort.sweeps // 3)
                best[:, some] = self._blocks.atoms_of(peaks)
            # The few chains of a quick round must agree more closely to be believed.
            tolerance = TOLERANCE / 2 if effort is _QUICK else TOLERANCE
            waiting = waiting[(error[waiting] > tolerance) & consistent[waiting]]
            if not len(waiting):
                break
        return Answer(*map(torch.from_numpy, (marginals, best, consistent, error))), effort

    def _joint(self, unary: np.ndarray) -> np.ndarray:
        softened = np.where(unary > RULED_OUT, unary.clip(-_SUREST), unary)
        return self._blocks.potentials_of(softened).astype(np.float32)

    @cached_property
    def _efforts(self) -> list[_Effort]:
        """Those within the budget; a model too large for any gets single chains, as long as fit."""

        def work(members: int, sweeps: int) -> float:
            return self._work(_Effort(members, sweeps)) + _SWEEPS * sweeps * self._python_work

        if affordable := [effort for effort in _EFFORTS if work(*effort) <= BUDGET]:
            return affordable
        members = 4 if work(4, 60) <= BUDGET else 1
        return [_Effort(members, max(30, int(BUDGET / work(members, 1))))]

    def _work(self, effort: _Effort) -> float:
        """For one row."""
        per_chain = sum(step.energies.work + 60 * len(step.values) for step in self.steps)
        return _SWEEPS * effort.sweeps * POPULATIONS * effort.members * per_chain

    @property
    def _python_work(self) -> int:
        """Of one sweep, however many rows it serves."""
        walks = [bundle for step in self.steps for bundle, *_ in step.energies.walks]
        return _STEP_WORK * (len(self.steps) + sum(bundle.atoms.shape[1] for bundle in walks) // 2)


class _Chains:
    """Worlds in columns: row by row, then population by population, then member by member."""

    def __init__(
        self, sampler: Sampler, unary: np.ndarray, members: int, random: np.random.Generator
    ) -> None:
        self.sampler, self.model, self.random = sampler, sampler.model, random
        self.layout = unary.shape[1], POPULATIONS, members
        self.unary = unary.repeat(POPULATIONS * members, 1)
        self._set(np.zeros((len(self.model.sizes), self.unary.shape[1]), np.int32))
        self.sweep(strength=0)

    def _set(self, world: np.ndarray) -> None:
        self.world, self.one_hot = world, self.sampler.conditionals.one_hot(world)
        # Up to a constant for each column's row, which is all that comparisons need.
        self.energy = np.zeros(world.shape[1])
        if (world != world[:, :1]).any():
            self.energy = self.model.energy(self.sampler.finite_weights, world)

    def sweep(
        self, strength: float = 1, sharpness: float = 1, totals: np.ndarray | None = None
    ) -> None:
        """Draw each atom from exp(sharpness × (unary − strength × energy)), given the others."""
        for atoms, values, energies_of in self.sampler.steps:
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
            change = one_hot - self.one_hot[values].reshape(shape)
            self.energy += np.einsum("avc,avc->c", change, energies)
            self.world[atoms] = drawn
            self.one_hot[values] = one_hot.reshape(len(values), -1)
            if totals is not None:  # probabilities vary less than the draws from them
                totals[values] += probs.reshape(len(values), -1)

    def anneal(self, sweeps: int) -> np.ndarray:
        """Bring the rules in. Returns the rows in which a solver had to start a population."""
        previous = 0.0
        for strength in np.geomspace(0.05 / self.sampler.heaviest, 1, sweeps):
            self._resample((previous - strength) * self.energy)
            self.sweep(strength)
            previous = strength
        if not self.sampler.has_hard:
            return np.zeros(self.layout[0], bool)
        broken = self.model.breaks(self.sampler.hard, self.world)
        self._resample(-1000.0 * broken)
        lost = np.all(broken.reshape(self.layout), axis=2)
        if lost.any():
            self._restart(lost)
        return np.any(lost, axis=1)

    def _resample(self, log_weights: np.ndarray) -> None:
        """Systematic resampling within each population."""
        members = self.layout[2]
        if members == 1:
            return
        by_population = log_weights.reshape(-1, members)
        shares = np.exp(by_population - by_population.max(1, keepdims=True)).cumsum(1)
        offsets = self.random.random((len(shares), 1))
        ends = np.floor(shares / shares[:, -1:] * members + offsets).clip(max=members).astype(int)
        chosen = np.arange(len(log_weights)).repeat(np.diff(ends, prepend=0).ravel())
        self.world, self.one_hot = self.world.take(chosen, 1), self.one_hot.take(chosen, 1)
        self.energy = self.energy[chosen]

    def _restart(self, lost: np.ndarray) -> None:
        """Give each lost population a world that keeps the hard rules, if its row has one."""
        is_hard = self.sampler.hard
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
        totals = np.zeros_like(self.unary)
        for _ in range(sweeps):
            self.sweep(totals=totals)
        return totals.reshape(-1, *self.layout).mean(3) / sweeps

    def quench(self, sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        """Cool each chain to a peak. Each row's best, and whether it keeps the hard rules."""
        for sharpness in [*np.geomspace(1, 20, sweeps), 1e4, 1e4, 1e4]:
            self.sweep(sharpness=sharpness)
        positions = self.world + self.model.first_value[:-1, None]
        costs = self.energy - np.take_along_axis(self.unary, positions, 0).sum(0, np.float64)
        broken = self.model.breaks(self.sampler.hard, self.world)
        rows = self.layout[0]
        ranked = np.lexsort((costs.reshape(rows, -1), broken.reshape(rows, -1)))
        chosen = ranked[:, 0] + np.arange(rows) * ranked.shape[1]
        return self.world[:, chosen], ~broken[chosen]


def _draw(probs: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """(atoms, columns), from (atoms, values, columns). A value of probability 0 is never drawn."""
    uniform = random.random(probs[:, 0].shape, np.float32)
    if probs.shape[1] == 2:
        return uniform < probs[:, 1]
    running = probs.cumsum(1)
    return (running <= (uniform * running[:, -1])[:, None]).sum(1)


def _colours(model: GroundModel) -> np.ndarray:
    """A greedy colouring, in which atoms that share a grounding differ."""
    graph = model.neighbours
    degrees = np.diff(graph.indptr)
    colours = np.full(len(degrees), -1)
    for atom in np.argsort(-degrees, kind="stable").tolist():
        neighbours = graph.indices[graph.indptr[atom] : graph.indptr[atom + 1]]
        taken = np.bincount(colours[neighbours] + 1, minlength=len(neighbours) + 2)
        colours[atom] = taken[1:].argmin()
    return colours


def _strongest_pull(model: GroundModel, weights: np.ndarray) -> float:
    """The most that a change of one atom could gain under these weights."""
    pulls = np.zeros(len(model.sizes))
    for bundle in model.bundles:
        np.add.at(pulls, bundle.atoms, np.abs(weights[bundle.rules] * bundle.times)[:, None])
    return float(pulls.max())
