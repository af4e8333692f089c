"""Draws of the rules' weights, and their statistics."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_rate
from mlnood.logic import Rules
from mlnood.mln import MLN

_SURE = 0.95  # the probability at which a rule counts as supported
_LEAST_CORRELATION = 0.2  # between two weights; a smaller one may well be noise


def check_level(level: Any) -> None:
    check_rate("an interval's level", level)


def central_quantiles(level: float) -> list[float]:
    """The quantiles at the ends of the central interval that holds `level` of the draws."""
    check_level(level)
    return [(1 - level) / 2, (1 + level) / 2]


@dataclass(frozen=True, eq=False, repr=False)
class WeightDraws:
    """What one run found. Summaries, score intervals and predictive checks are made from it.

    Tensors list the rules in the file's order. A figure that only a free weight has is NaN for
    the other rules.
    """

    rules: Rules
    samples: Tensor  # (chains, draws, rules); fixed weights are shown, and hard ones are infinite
    prior_scales: Tensor  # each prior's deviation, which under the horseshoe varies with the draw
    information: Tensor  # the likelihood's curvature in each weight, at the mode
    diverged: Tensor  # (chains, draws)
    r_hat: Tensor  # this and `ess` are NaN unless the method is NUTS
    ess: Tensor  # the effective sample size
    prior: str
    method: str
    exact: bool  # False for pseudo-likelihood
    rows: int
    excluded: int  # rows that break a hard rule or lack a concept
    threshold: float  # the size from which a weight matters
    problems: list[str]  # why the run cannot be trusted; empty if it can

    @property
    def labels(self) -> list[str]:
        return [rule.label for rule in self.rules]

    @property
    def free(self) -> Tensor:
        """Whether each rule leaves its weight to the data."""
        return torch.tensor([rule.weight is None for rule in self.rules])

    @property
    def mean(self) -> Tensor:
        return self._with_fixed_weights(self.samples.mean((0, 1)))

    @property
    def sd(self) -> Tensor:
        return torch.where(self.free, self.samples.std((0, 1)), 0)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of each weight's central credible interval."""
        finite = self.samples.nan_to_num(posinf=0).numpy()
        ends = np.quantile(finite, central_quantiles(level), axis=(0, 1))
        low, high = self._with_fixed_weights(torch.from_numpy(ends))
        return low, high

    def _with_fixed_weights(self, estimates: Tensor) -> Tensor:
        """Fixed and hard weights need no estimate: they are the same in every draw."""
        return torch.where(self.free, estimates, self.samples[0, 0])

    @property
    def p_positive(self) -> Tensor:
        """P(w > 0)."""
        return (self.samples > 0).double().mean((0, 1))

    @property
    def p_matters(self) -> Tensor:
        """P(|w| > threshold)."""
        return (self.samples.abs() > self.threshold).double().mean((0, 1))

    @property
    def shrinkage(self) -> Tensor:
        """κ for each draw and rule: 1 where the prior decides the weight, 0 where the data does."""
        return 1 / (1 + self.information * self.prior_scales**2)

    @cached_property
    def supported(self) -> Tensor:
        """True where a weight surely matters and its sign is known, and for fixed and hard rules.

        Two rules that stand in for each other both look needless, although one of them is needed.
        So rules are dropped one at a time, weakest first, and the rest are judged without them.
        """
        kept = self.free.nonzero()[:, 0]
        weights = self.samples[..., self.free].flatten(0, 1)
        while len(kept):
            least_support, weakest = _support(weights, self.threshold).min(0)
            if least_support >= _SURE:
                break
            others = kept != kept[weakest]
            kept = kept[others]
            weights = _given_zero_weight(weights, int(weakest))[:, others]
        return (~self.free).index_fill(0, kept, True)

    def thinned(self, most: int) -> np.ndarray:
        """At most so many draws, evenly spaced over all chains, (draws, rules)."""
        pooled = self.samples.flatten(0, 1).numpy()
        return pooled[:: math.ceil(len(pooled) / most)]

    def mln(self) -> MLN:
        """The Markov logic network with the mean weights."""
        return MLN(self.rules.with_weights(self.mean))


def _support(weights: Tensor, threshold: float) -> Tensor:
    """The share of draws in which each weight is beyond the threshold, on its likelier side."""
    above = (weights > threshold).sum(0)
    below = (weights < -threshold).sum(0)
    return torch.maximum(above, below) / len(weights)


def _given_zero_weight(weights: Tensor, rule: int) -> Tensor:
    """The draws as they would be if `rule` weighed 0, by regressing the other weights on its."""
    centred = weights - weights.mean(0)
    products = centred[:, rule] @ centred
    norms = centred.norm(dim=0)
    correlated = products.abs() > _LEAST_CORRELATION * norms * norms[rule]
    slopes = torch.where(correlated, products / products[rule], 0)
    return weights - weights[:, rule, None] * slopes
