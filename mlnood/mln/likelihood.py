"""The log-likelihood of rule weights, from counts, with exact first and second derivatives."""

from abc import ABC, abstractmethod
from functools import reduce
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.memory import working_blocks
from mlnood.mln.arrays import constant, gradients
from mlnood.mln.conditions import Normaliser, normalisers, trials, with_conditions
from mlnood.mln.counts import Counts, distinct
from mlnood.mln.factors import IMPOSSIBLE
from mlnood.mln.network import GroundNetwork
from mlnood.mln.newton import Curvature

_ENUMERATED = 1 << 20  # worlds × patterns × circuit size, up to which every world is listed
_UNROLLED = 1 << 22  # additions in a plan, up to which each gets an entry in a sparse matrix


class Likelihood(ABC):
    """A function of all the rules' weights, in the file's order. Hard rules' entries are ignored.

    Calling it gives a tensor that autograd can differentiate twice. `evaluate` and `curvature` are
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

    def score_variance(self, weights: np.ndarray) -> np.ndarray:
        """How the gradient varies between data sets. For a true likelihood, as the curvature."""
        return self.curvature(weights)

    def condensed(self) -> "Likelihood":
        """The same function, in a form that repays its making over thousands of evaluations."""
        return self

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
        ctx.save_for_backward(weights)
        ctx.gradient, ctx.likelihood = torch.from_numpy(gradient).to(weights), likelihood
        return torch.tensor(value, dtype=torch.float64, device=weights.device)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        gradient = ctx.gradient
        if torch.is_grad_enabled():  # the caller means to differentiate again
            (weights,) = ctx.saved_tensors
            finite = weights.nan_to_num(posinf=0)
            # This term is zero, but its derivative is the Hessian.
            hessian = ctx.likelihood.hessian(weights).to(weights)
            gradient = gradient + hessian @ (finite - finite.detach())
        return upstream * gradient, None


def exact_likelihood(network: GroundNetwork, counts: Counts, hard: np.ndarray) -> Likelihood:
    patterns, times = distinct(network, counts.patterns)
    worlds = prod(network.sizes[: network.modelled])
    if worlds * len(times) * network.circuit.cost <= _ENUMERATED:
        return _Enumerated(network, counts, hard)
    parts = normalisers(network, patterns)
    steps = [step for part in parts for step in part.plan.steps]
    additions = sum(prod(step.shape) * len(step.inputs) for step in steps)
    if additions <= _UNROLLED and all(part.worlds is None for part in parts):
        return _Unrolled(parts, times, counts, hard)
    return _Eliminated(parts, times, counts, hard)


class WithGivenRules(Likelihood):
    """Adds the rules that read only given facts, of which a conditional likelihood says nothing.

    Each of their groundings counts as a coin that holds with the weight as its log-odds.
    """

    def __init__(self, modelled: Likelihood, network: GroundNetwork, hard: np.ndarray) -> None:
        super().__init__(modelled.counts, hard)
        self.exact, self.hessian_cost = modelled.exact, modelled.hessian_cost
        self._modelled, self._network, self._is_given = modelled, network, network.given_rules
        patterns, times = distinct(network, self.counts.patterns)
        self._trials = np.where(hard, 0, trials(network, patterns) @ times)

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self._modelled.evaluate(np.where(self._is_given, 0, weights))
        own, false = np.where(self._is_given, self.soft(weights), 0), self.counts.false
        value -= own @ false + self._trials @ np.logaddexp(0, -own)
        expected_false = self._trials * np.exp(-np.logaddexp(0, own))
        return value, np.where(self._is_given, expected_false - false, gradient)

    def curvature(self, weights: np.ndarray) -> np.ndarray:
        return self._with_coins(self._modelled.curvature, weights)

    def score_variance(self, weights: np.ndarray) -> np.ndarray:
        return self._with_coins(self._modelled.score_variance, weights)

    def condensed(self) -> Likelihood:
        return WithGivenRules(self._modelled.condensed(), self._network, self.hard)

    def _with_coins(self, matrix: Curvature, weights: np.ndarray) -> np.ndarray:
        of_modelled = matrix(np.where(self._is_given, 0, weights))
        own = self.soft(weights)
        variance = self._trials * np.exp(-np.logaddexp(0, own) - np.logaddexp(0, -own))
        return of_modelled * np.outer(~self._is_given, ~self._is_given) + np.diag(variance)


class _Enumerated(Likelihood):
    """With few worlds, one matrix product is far quicker than any plan."""

    def __init__(self, network: GroundNetwork, counts: Counts, hard: np.ndarray) -> None:
        super().__init__(counts, hard)
        patterns, self._times = distinct(network, counts.patterns)
        sizes = network.sizes[: network.modelled]
        worlds = with_conditions(network, patterns)[..., None].repeat(prod(sizes), axis=2)
        worlds[: len(sizes)] = np.indices(sizes).reshape(len(sizes), 1, prod(sizes))
        false = network.by_rule(network.false_in(torch.from_numpy(worlds).flatten(1)))
        by_pattern = false.T.double().numpy().reshape(*worlds.shape[1:], len(hard))
        allowed = by_pattern[..., hard].sum(2) == 0
        possible = allowed.any(0)
        self._barrier = np.where(allowed[:, possible], 0, -np.inf)  # (patterns, worlds)
        # Relative to the data's mean, the linear term drops out and large terms do not cancel.
        excess = by_pattern[:, possible] - counts.false / counts.rows
        self._excess = excess.reshape(self._barrier.size, len(hard))

    def _distribution(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """log Z, (patterns,), and the probability of each world under each pattern."""
        potential = self._barrier - (self._excess @ self.soft(weights)).reshape(self._barrier.shape)
        top = potential.max(1, keepdims=True)
        mass = np.exp(potential - top)
        total = mass.sum(1, keepdims=True)
        return (top + np.log(total))[:, 0], mass / total

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_z, probs = self._distribution(weights)
        return -self._times @ log_z, (probs * self._times[:, None]).ravel() @ self._excess

    def curvature(self, weights: np.ndarray) -> np.ndarray:
        _, probs = self._distribution(weights)
        excess = self._excess.reshape(*probs.shape, len(weights))
        rows = probs * self._times[:, None]
        spread = excess - probs[:, None] @ excess
        spread *= np.sqrt(rows)[..., None]
        spread = spread.reshape(self._excess.shape)
        return spread.T @ spread


class _Unrolled(Likelihood):
    """Plans of many small tables, on which torch would spend its time between operations."""

    def __init__(
        self, parts: list[Normaliser], times: np.ndarray, counts: Counts, hard: np.ndarray
    ) -> None:
        from mlnood.mln.unrolled import UnrolledPlan

        super().__init__(counts, hard)
        self._plans = [
            (times[part.patterns].sum(), UnrolledPlan(part.plan, part.rule_of, len(hard)))
            for part in parts
        ]
        self.hessian_cost = sum(part.plan.cells for part in parts) * len(hard)

    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = -self.soft(weights) @ self.counts.false, -self.counts.false
        for rows, plan in self._plans:
            log_z, slope = plan.log_sum(np.where(self.hard, IMPOSSIBLE, weights))
            value, gradient = value - rows * log_z, gradient - rows * slope
        return value, gradient

    def curvature(self, weights: np.ndarray) -> np.ndarray:
        finite = np.where(self.hard, IMPOSSIBLE, weights)
        return reduce(np.add, (rows * plan.hessian(finite) for rows, plan in self._plans))


class _Eliminated(Likelihood):
    """The general case: autograd through the plans, with a column for each pattern.

    An absent object's atoms are read by nothing, which shifts the value by a constant.
    """

    def __init__(
        self, parts: list[Normaliser], times: np.ndarray, counts: Counts, hard: np.ndarray
    ) -> None:
        super().__init__(counts, hard)
        self._parts = [(part, constant(times[part.patterns])) for part in parts]
        self.hessian_cost = sum(_cost(part) * len(rows) for part, rows in self._parts) * len(hard)

    def _leaf(self, weights: np.ndarray, columns: int) -> Tensor:
        column = torch.from_numpy(np.where(self.hard, IMPOSSIBLE, weights))[:, None]
        return column.repeat(1, columns).requires_grad_()

    @gradients()
    def evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        value = -self.soft(weights) @ self.counts.false
        gradient = -self.counts.false
        for part, rows in self._parts:
            for block in working_blocks(len(rows), _cost(part)):
                leaf = self._leaf(weights, 1)
                log_z = _total_log_z(part, rows, leaf, torch.arange(block.start, block.stop))
                value -= log_z.item()
                gradient = gradient - _slope(log_z, leaf)[:, 0].numpy()
        return value, gradient

    @gradients()
    def curvature(self, weights: np.ndarray) -> np.ndarray:
        # Each column holds a copy of the weights and yields one row of the Hessian.
        rules = len(weights)
        total = torch.zeros(rules, rules, dtype=torch.float64)
        for part, rows in self._parts:
            for block in working_blocks(len(rows) * rules, _cost(part)):
                columns = torch.arange(block.start, block.stop)
                leaf = self._leaf(weights, len(columns))
                log_z = _total_log_z(part, rows, leaf, columns // rules)
                slope = _slope(log_z, leaf, create_graph=True)
                own = slope[columns % rules, columns - block.start].sum()
                total.index_add_(1, columns % rules, _slope(own, leaf))
        return total.numpy()


def _cost(part: Normaliser) -> int:
    return 4 * (part.plan.cells + part.plan.factors.cost)


def _total_log_z(part: Normaliser, rows: Tensor, weights: Tensor, patterns: Tensor) -> Tensor:
    """Σ over columns of (rows with the column's pattern) × log Z."""
    worlds = None if part.worlds is None else part.worlds[:, patterns]
    return rows[patterns] @ part.plan.log_sum(weights[constant(part.rule_of)], worlds)


def _slope(value: Tensor, leaf: Tensor, create_graph: bool = False) -> Tensor:
    if not value.requires_grad:  # every rule is a tautology
        return torch.zeros_like(leaf)
    return torch.autograd.grad(value, leaf, create_graph=create_graph)[0]
