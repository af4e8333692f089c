"""Two exact engines whose sums can also be differentiated in the weights."""

from abc import abstractmethod
from functools import cached_property
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from mlnood.memory import working_blocks
from mlnood.mln.arrays import constant, gradients
from mlnood.mln.elimination import Elimination, gumbel_choice
from mlnood.mln.factors import IMPOSSIBLE
from mlnood.mln.inference.engine import RULED_OUT, ExactEngine
from mlnood.mln.inference.ground_model import GroundModel


class DifferentiableEngine(ExactEngine):
    cost: int  # working memory for one column

    @abstractmethod
    def log_sum_under(self, weights: Tensor, unary: Tensor, world: Tensor) -> Tensor:
        """`log_sum` under other weights for the rules, with IMPOSSIBLE for the hard ones.

        It may leave out the cost of soft groundings that the facts settle.
        """

    def log_sum(self, unary: Tensor, world: Tensor) -> Tensor:
        parts = [
            self.log_sum_under(self._finite_weights, unary[:, some].double(), world[:, some])
            for some in working_blocks(world.shape[1], self.cost)
        ]
        return torch.cat(parts)

    @gradients()
    def marginals(self, unary: Tensor, world: Tensor) -> tuple[Tensor, Tensor]:
        marginals = torch.empty_like(unary)
        consistent = torch.empty(world.shape[1], dtype=torch.bool)
        for some in working_blocks(world.shape[1], self.cost):
            leaf = unary[:, some].to(torch.float64, copy=True).requires_grad_()
            log_sum = self.log_sum_under(self._finite_weights, leaf, world[:, some].clone())
            marginals[:, some] = torch.autograd.grad(log_sum.sum(), leaf)[0]
            consistent[some] = log_sum > RULED_OUT
        return marginals, consistent

    @property
    def _finite_weights(self) -> Tensor:
        return constant(self.weights.clip(max=IMPOSSIBLE))

    def _by_grounding(self, weights: Tensor) -> Tensor:
        return weights[constant(self.model.rule_of)] * constant(self.model.times)


class Independent(DifferentiableEngine):
    """For a model in which no grounding reads two atoms, so that each atom is a softmax."""

    name = "independent atoms"

    def __init__(self, model: GroundModel, weights: np.ndarray) -> None:
        super().__init__(model, weights)
        self.cost = 4 * int(model.first_value[-1])
        values, groundings, done = [np.empty(0, int)], [np.empty(0, int)], 0
        for bundle in model.bundles:
            false = np.flatnonzero(bundle.diagram.layers[0][0] == 0)
            values.append((model.first_value[bundle.atoms] + false).ravel())
            groundings.append(np.arange(done, done + len(bundle.atoms)).repeat(len(false)))
            done += len(bundle.atoms)
        self._false_values = constant(np.concatenate(values))
        self._false_groundings = constant(np.concatenate(groundings))
        self._by_size = []  # atoms of one size, and the places of their values, (size, atoms)
        for size in np.unique(model.sizes):
            atoms = np.flatnonzero(model.sizes == size)
            places = model.first_value[atoms] + np.arange(size)[:, None]
            self._by_size.append((constant(atoms), constant(places)))

    def log_sum_under(self, weights: Tensor, unary: Tensor, world: Tensor) -> Tensor:
        potentials = self._potentials(weights, unary)
        sums = [potentials[places].logsumexp(0).sum(0) for _, places in self._by_size]
        return torch.stack(sums).sum(0)

    def best_world(self, unary: Tensor, world: Tensor) -> Tensor:
        potentials = self._potentials(self._finite_weights, unary)
        best = torch.empty_like(world)
        for atoms, places in self._by_size:
            best[atoms] = potentials[places].max(0).indices
        return best

    def draw(self, unary: Tensor, world: Tensor, count: int, generator: torch.Generator) -> Tensor:
        potentials = self._potentials(self._finite_weights, unary)
        worlds = torch.empty(len(world), count, dtype=torch.int32)
        for some in working_blocks(count, self.cost):
            for atoms, places in self._by_size:
                options = potentials[places].expand(-1, -1, some.stop - some.start)
                worlds[atoms, some] = gumbel_choice(options, generator).int()
        return worlds

    def _potentials(self, weights: Tensor, unary: Tensor) -> Tensor:
        costs = self._by_grounding(weights)[self._false_groundings]
        energies = weights.new_zeros(len(unary)).index_add(0, self._false_values, costs)
        return unary - energies[:, None]


class Eliminating(DifferentiableEngine):
    """Variable elimination over the `free` atoms. The others are read from each column's world."""

    name = "variable elimination"

    def __init__(self, model: GroundModel, weights: np.ndarray, free: np.ndarray) -> None:
        super().__init__(model, weights)
        # A soft grounding that reads no free atom adds the same to all worlds, so it is set aside.
        free_atoms = set(free.tolist())
        is_open = np.array([not free_atoms.isdisjoint(g.atoms) for g in model.groundings], bool)
        self._is_planned = is_open | np.isinf(weights[model.rule_of])
        planned = list(compress(model.groundings, self._is_planned))
        self.plan = Elimination(planned, model.sizes.tolist(), free_atoms)
        self.cost = 4 * (self.plan.cells + int(model.first_value[-1]))
        self._free_values = constant(model.values_of(free))
        self._free_sizes = model.sizes[free].tolist()
        self._held = constant(np.setdiff1d(np.arange(len(model.sizes)), free))

    def log_sum(self, unary: Tensor, world: Tensor) -> Tensor:
        set_aside = self._set_aside.energy(self.weights, world.numpy())
        return super().log_sum(unary, world) - torch.from_numpy(set_aside)

    @cached_property
    def _set_aside(self) -> GroundModel:
        return self.model.take(~self._is_planned)

    def _by_grounding(self, weights: Tensor) -> Tensor:
        return super()._by_grounding(weights)[constant(self._is_planned)]

    def log_sum_under(self, weights: Tensor, unary: Tensor, world: Tensor) -> Tensor:
        first_held = constant(self.model.first_value)[self._held, None]
        of_held = unary.gather(0, first_held + world[self._held]).sum(0)
        by_grounding = self._by_grounding(weights)[:, None]
        return of_held + self.plan.log_sum(by_grounding, world, self._free_unary(unary))

    def best_world(self, unary: Tensor, world: Tensor) -> Tensor:
        weights = self._by_grounding(self._finite_weights)[:, None]
        parts = [
            self.plan.best_world(weights, world[:, some], self._free_unary(unary[:, some]))
            for some in working_blocks(world.shape[1], self.cost)
        ]
        return torch.cat(parts, 1)

    def draw(self, unary: Tensor, world: Tensor, count: int, generator: torch.Generator) -> Tensor:
        weights = self._by_grounding(self._finite_weights)[:, None]
        draws = self.plan.sample(weights, count, generator, world, self._free_unary(unary))
        return torch.cat([worlds.int() for worlds in draws], 1)

    def _free_unary(self, unary: Tensor) -> tuple[Tensor, ...]:
        if not self._free_sizes:
            return ()
        return unary[self._free_values].double().split(self._free_sizes)
