"""The approximate engine: blocked Gibbs sampling from starts that population annealing finds.

A population of worlds begins as draws from the evidence alone. The rules come in gradually, and
each step resamples the population by its energies (Hukushima and Iba, 2003). So regions that Gibbs
steps cannot travel between, as under hard rules, still get their right shares. Several populations
run independently, and how far they disagree is the error of the answer.

Sure evidence that conflicts with heavy rules could lead all populations into the same wrong region.
So in the first rounds each anneals under its own *tilt*, a random change of the evidence that is
then taken back. That spreads them over the regions, but blurs the shares. Later rounds therefore
have no tilt, and are believed only if they account for the peaks that the tilted ones found.
"""

import warnings
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import entr
from torch import Tensor

from mlnood.memory import blocks, rows_at_once
from mlnood.mln.inference.chains import GROUPS_EVERY, POPULATIONS, Chains, Peaks
from mlnood.mln.inference.engine import RULED_OUT, TOLERANCE, Answer, Engine
from mlnood.mln.inference.ground_model import GroundModel
from mlnood.mln.inference.moves import SUREST, Moves

BUDGET = 2e10  # multiplications for one row's last round: a few seconds

_NEGLIGIBLE = 7  # nats: a region with so much less mass than another changes no marginal
_THINNING = 10  # sweeps between the draws from one chain
_STEP_WORK = 300_000  # what the Python of one step costs, in multiplications
_SWEEPS = 2.4  # of annealing, measuring and quenching together, for each of an effort
_WORK_A_MINUTE = 3e11


class _Effort(NamedTuple):
    members: int  # of each population
    sweeps: int  # for annealing, and again for measuring
    tolerance: float = TOLERANCE  # the error up to which a row needs no further round


_EFFORTS = [_Effort(16, 60), _Effort(64, 90), _Effort(256, 120), _Effort(1024, 200)]
# Of many rows, most have evidence that leaves little doubt, and quick rounds settle those.
# The few chains of the first must agree more closely to be believed.
# Hard rules part the worlds into regions of which they would too often miss one.
_QUICK = [_Effort(2, 12, TOLERANCE / 2), _Effort(4, 30)]
_MANY_ROWS = 32
_MOST_OVERRULED = 0.2  # the share of a row's atoms past which it is in too much doubt for them


class Sampler(Engine):
    name = "annealed Gibbs sampling"
    exact = False

    def __init__(self, model: GroundModel, weights: np.ndarray) -> None:
        self._moves = Moves(model, weights)
        self._blocks = self._moves.blocks
        super().__init__(self._moves.model, weights)

    def solve(self, unary: Tensor, world: Tensor, seed: int, needs_best: bool = True) -> Answer:
        return self._solve(unary.numpy(), world.numpy(), np.random.default_rng(seed))[0]

    def sample(self, unary: Tensor, world: Tensor, count: int, seed: int) -> tuple[Tensor, float]:
        random = np.random.default_rng(seed)
        answer, effort = self._solve(unary.numpy(), world.numpy(), random)
        chains = Chains(self._moves, self._joint(unary.numpy()), effort.members, random)
        chains.anneal(effort.sweeps, tilted=effort == self._efforts[0])
        draws = []
        for _ in range(0, count, chains.world.shape[1]):
            chains.draw_groups()
            for _ in range(_THINNING):
                chains.sweep()
            draws.append(self._blocks.atoms_of(chains.world))
        shuffled = random.permutation(np.hstack(draws), 1)
        return torch.from_numpy(shuffled[:, :count]), answer.error.item()

    def _solve(
        self, unary: np.ndarray, world: np.ndarray, random: np.random.Generator
    ) -> tuple[Answer, _Effort]:
        """Rounds of growing effort, each for the rows that the last left too uncertain."""
        rows = unary.shape[1]
        marginals, best = np.empty_like(unary), np.empty((self._blocks.atoms, rows), np.int64)
        consistent, error = np.empty(rows, bool), np.empty(rows, np.float32)
        waiting = np.arange(rows)
        efforts = self._efforts
        if rows >= _MANY_ROWS and efforts[0] in _EFFORTS and not self._moves.has_hard:
            efforts = [*_QUICK, *efforts]
        if (minutes := rows * self._work(efforts[0]) / _WORK_A_MINUTE) > 1:
            warnings.warn(
                f"These rules are too wide for exact inference, and sampling {rows:,} rows may "
                f"take {minutes:.0f} minutes or more.",
                stacklevel=2,
            )
        # From a tilted round: its top peak, and the best other peak of each population but one.
        rivals = np.empty((len(self.model.sizes), rows, POPULATIONS), np.int32)
        rival_costs = np.empty((rows, POPULATIONS))
        for effort in efforts:
            tilted = effort in _QUICK or effort == self._efforts[0]
            per_row = 4 * self.model.first_value[-1] * POPULATIONS * effort.members
            for block in blocks(len(waiting), rows_at_once(per_row)):
                some = waiting[block]
                chains = Chains(self._moves, self._joint(unary[:, some]), effort.members, random)
                restarted = chains.anneal(effort.sweeps, tilted)
                estimates = chains.measure(effort.sweeps)
                peaks = chains.quench(effort.sweeps // 3)
                top = peaks.best().best()
                best[:, some], consistent[some] = self._blocks.atoms_of(top.worlds), ~top.broken
                counts = _populations_that_count(estimates, peaks.costs.min(2))
                marginals[:, some], spread = _pooled(self._blocks.marginals_of(estimates), counts)
                if tilted:
                    is_top = (peaks.worlds == top.worlds[..., None, None]).all(0)
                    rivals[:, some], rival_costs[some], _ = peaks.best(avoided=is_top)
                    rivals[:, some, -1], rival_costs[some, -1] = top.worlds, top.costs
                else:
                    pooled = estimates.mean(2)
                    missed = self._missed(pooled, top, rivals[:, some], rival_costs[some])
                    spread = np.maximum(spread, missed)
                # Populations that a solver had to start may agree only because they started alike.
                error[some] = np.where((restarted & counts).any(1), 1, spread)
            is_unsettled = error[waiting] > effort.tolerance
            if effort in _QUICK:
                is_unsettled |= (best != world)[:, waiting].mean(0) > _MOST_OVERRULED
            waiting = waiting[is_unsettled & consistent[waiting]]
            if not len(waiting):
                break
        return Answer(*map(torch.from_numpy, (marginals, best, consistent, error))), effort

    def _missed(
        self, marginals: np.ndarray, top: Peaks, worlds: np.ndarray, costs: np.ndarray
    ) -> np.ndarray:
        """For each row, the mass that is due to the region of one of these worlds and is absent.

        A region holds at most the least marginal of its peak's values. What is due to it follows
        from that of the `top` peak and their costs, but only roughly, so only a wide gap counts.
        """
        first, rows = self.model.first_value[:-1, None], np.arange(len(costs))
        of_top = marginals[first + top.worlds, rows].min(0)
        held = marginals[first[..., None] + worlds, rows[:, None]].min(0)
        due = of_top[:, None] * np.exp((top.costs[:, None] - costs).clip(max=50))
        return np.where(due > 4 * held, due.clip(max=1) - held, 0).max(1)

    def _joint(self, unary: np.ndarray) -> np.ndarray:
        softened = np.where(unary > RULED_OUT, unary.clip(-SUREST), unary)
        return self._blocks.potentials_of(softened).astype(np.float32)

    @cached_property
    def _efforts(self) -> list[_Effort]:
        """Those within the budget; a model too large for any gets single chains, as long as fit."""

        def work(effort: _Effort) -> float:
            return self._work(effort) + _SWEEPS * effort.sweeps * self._python_work

        if affordable := [effort for effort in _EFFORTS if work(effort) <= BUDGET]:
            return affordable
        members = 4 if work(_Effort(4, 60)) <= BUDGET else 1
        return [_Effort(members, max(30, int(BUDGET / work(_Effort(members, 1)))))]

    def _work(self, effort: _Effort) -> float:
        """For one row."""
        per_chain = sum(step.energies.work + 60 * len(step.values) for step in self._moves.steps)
        per_chain += sum(60 * group.plan.cells for group in self._moves.groups) // GROUPS_EVERY
        return _SWEEPS * effort.sweeps * POPULATIONS * effort.members * per_chain

    @property
    def _python_work(self) -> int:
        """Of one sweep, however many rows it serves."""
        steps = self._moves.steps
        walks = [bundle for step in steps for bundle, *_ in step.energies.walks]
        return _STEP_WORK * (len(steps) + sum(bundle.atoms.shape[1] for bundle in walks) // 2)


def _populations_that_count(estimates: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """(rows, populations): all but a minority that is stuck in regions of next to no mass.

    A region's log mass is at most the entropy of its marginals, less the cost of its best world.
    """
    most_mass = entr(estimates).sum(0) - costs
    counts = most_mass > -costs.min(1, keepdims=True) - _NEGLIGIBLE
    return counts | (counts.mean(1, keepdims=True) < 0.5)


def _pooled(estimates: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the populations that count, and each row's largest four standard errors."""
    spread = estimates.std(2, ddof=1, where=counts).max(0)
    return estimates.mean(2, where=counts), 4 * spread / np.sqrt(counts.sum(1))
