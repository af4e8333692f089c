"""The log-likelihood of rule weights, from counts, with exact first and second derivatives."""

from abc import ABC, abstractmethod
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.memory import working_blocks
from mlnood.mln.arrays import constant, gradients
from mlnood.mln.counts import Counts, distinct
from mlnood.mln.factors import IMPOSSIBLE
from mlnood.mln.network import GroundNetwork

_ENUMERATED = 1 << 20  # worlds × circuit size, up to which every world is listed
_UNROLLED = 1 << 22  # additions in a plan, up to which each gets an entry in a sparse matrix


class Likelihood(ABC):
    """A function of all the rules' weights, in the file's order. Hard rules' entries are ignored.

    Calling it gives a tensor that autograd can differentiate once. `evaluate` and `curvature` are
    the same mathematics on float64 arrays, for optimisers and samplers that need no graph.
    """

    exact = True  # False for pseudo-likelihood
    hessian_cost = 0  # roughly, in multiplications

    def __init__(self, counts: Counts, hard: np.ndarray) -> None:
        self.counts, self.hard = counts, hard

    def soft(self, weights: np.ndarray) -> np.ndarray:
        """The weights with zero for the hard rules, which no counted row breaks."""
        return np.where(self.hard, 0, weights)

    @abstractmethod
    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """The log-likelihood and its gradient."""

    @abstractmethod
    def curvature(self, weights: np.ndarray) -> np.ndarray:
        """Minus the Hessian: the covariance of the counts that the model expects."""

    def __call__(self, weights: Tensor) -> Tensor:
        return _Differentiable.apply(torch.as_tensor(weights), self)

    def gradient(self, weights: Tensor) -> Tensor:
        return torch.from_numpy(self.evaluate(_array(weights))[1])

    def hessian(self, weights: Tensor) -> Tensor:
        return torch.from_numpy(-self.curvature(_array(weights)))


def _array(weights: Tensor) -> np.ndarray:
    return torch.as_tensor(weights, dtype=torch.float64).numpy(force=True)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, likelihood: Likelihood) -> Tensor:
        value, gradient = likelihood.evaluate(_array(weights))
        ctx.gradient = torch.from_numpy(gradient).to(weights)
        return torch.tensor(value, dtype=torch.float64, device=weights.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream * ctx.gradient, None


def exact_likelihood(network: GroundNetwork, counts: Counts, hard: np.ndarray) -> Likelihood:
    if not counts.masked and prod(network.sizes) * network.circuit.cost <= _ENUMERATED:
        return _Enumerated(network, counts, hard)
    plan = network.elimination.require_exact("the likelihood")
    additions = sum(prod(step.shape) * len(step.inputs) for step in plan.steps)
    if not counts.masked and additions <= _UNROLLED:
        return _Unrolled(network, counts, hard)
    return _Eliminated(network, counts, hard)


class _Enumerated(Likelihood):
    """With few worlds, one matrix product is far quicker than any plan."""

    def __init__(self, network: GroundNetwork, counts: Counts, hard: np.ndarray) -> None:
        super().__init__(counts, hard)
        worlds = torch.from_numpy(np.indices(network.sizes).reshape(len(network.sizes), -1))
        false = network.by_rule(network.false_in(worlds)).T.double().numpy()
        allowed = ~false[:, hard].any(1)
        # Relative to the data's mean, the linear term drops out and large terms do not cancel.
        self._excess = false[allowed] - counts.false / counts.rows

    def _distribution(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        potential = self._excess @ -self.soft(weights)
        top = potential.max()
        mass = np.exp(potential - top)
        total = mass.sum()
        return top + np.log(total), mass / total

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_z, probs = self._distribution(weights)
        return -self.counts.rows * log_z, self.counts.rows * (probs @ self._excess)

    def curvature(self, weights: np.ndarray) -> np.ndarray:
        _, probs = self._distribution(weights)
        spread = (self._excess - probs @ self._excess) * np.sqrt(probs)[:, None]
        return self.counts.rows * (spread.T @ spread)


class _Unrolled(Likelihood):
    """A plan of many small tables, on which torch would spend its time between operations."""

    def __init__(self, network: GroundNetwork, counts: Counts, hard: np.ndarray) -> None:
        from mlnood.mln.unrolled import UnrolledPlan

        super().__init__(counts, hard)
        self._plan = UnrolledPlan(network.elimination, network.rule_of, len(hard))
        self.hessian_cost = network.elimination.cells * len(hard)

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_z, slope = self._plan.log_sum(np.where(self.hard, IMPOSSIBLE, weights))
        rows, false = self.counts.rows, self.counts.false
        return -self.soft(weights) @ false - rows * log_z, -false - rows * slope

    def curvature(self, weights: np.ndarray) -> np.ndarray:
        return self.counts.rows * self._plan.hessian(np.where(self.hard, IMPOSSIBLE, weights))


class _Eliminated(Likelihood):
    """The general case: autograd through the plan, once for each pattern of present objects.

    An absent object's atoms are read by nothing, which shifts the value by a constant.
    """

    def __init__(self, network: GroundNetwork, counts: Counts, hard: np.ndarray) -> None:
        super().__init__(counts, hard)
        self._plan = network.elimination
        masks, times = distinct(network, counts.masks)
        self._worlds = constant(np.pad(masks.astype(np.int64), [(network.modelled, 0), (0, 0)]))
        self._times, self._rule_of = constant(times), constant(network.rule_of)
        self._cost = 4 * (self._plan.cells + self._plan.factors.cost)
        self.hessian_cost = self._cost * len(times) * len(hard)

    def _log_z(self, weights: Tensor, patterns: Tensor) -> Tensor:
        """Σ over columns of (rows with the column's pattern) × log Z."""
        worlds = self._worlds[:, patterns] if self.counts.masked else None
        return self._times[patterns] @ self._plan.log_sum(weights[self._rule_of], worlds)

    def _leaf(self, weights: np.ndarray, columns: int) -> Tensor:
        column = torch.from_numpy(np.where(self.hard, IMPOSSIBLE, weights))[:, None]
        return column.repeat(1, columns).requires_grad_()

    @gradients()
    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        value = -self.soft(weights) @ self.counts.false
        gradient = -self.counts.false
        for part in working_blocks(len(self._times), self._cost):
            leaf = self._leaf(weights, 1)
            log_z = self._log_z(leaf, torch.arange(part.start, part.stop))
            value -= log_z.item()
            gradient = gradient - _slope(log_z, leaf)[:, 0].numpy()
        return value, gradient

    @gradients()
    def curvature(self, weights: np.ndarray) -> np.ndarray:
        # Each column holds a copy of the weights and yields one row of the Hessian.
        rules = len(weights)
        total = torch.zeros(rules, rules, dtype=torch.float64)
        for part in working_blocks(len(self._times) * rules, self._cost):
            columns = torch.arange(part.start, part.stop)
            leaf = self._leaf(weights, len(columns))
            slope = _slope(self._log_z(leaf, columns // rules), leaf, create_graph=True)
            own = slope[columns % rules, columns - part.start].sum()
            total.index_add_(1, columns % rules, _slope(own, leaf))
        return total.numpy()


def _slope(value: Tensor, leaf: Tensor, create_graph: bool = False) -> Tensor:
    if not value.requires_grad:  # every rule is a tautology
        return torch.zeros_like(leaf)
    return torch.autograd.grad(value, leaf, create_graph=create_graph)[0]
