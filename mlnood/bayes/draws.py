"""Draws of the rules' weights, and their statistics."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.bayes.grouping import group_name
from mlnood.bayes.support import surely_matter
from mlnood.checks import check_rate
from mlnood.display import listing
from mlnood.errors import SettingError, did_you_mean
from mlnood.logic import Rules
from mlnood.mln import MLN, FitResult
from mlnood.mln.inference.result import LabelFit


def check_level(level: Any) -> None:
    check_rate("an interval's level", level)


def central_quantiles(level: float) -> list[float]:
    """The quantiles at the ends of the central interval that holds `level` of the draws."""
    check_level(level)
    return [(1 - level) / 2, (1 + level) / 2]


class Groups(dict[str, Any]):
    """Each group's posterior. Names are text, but a number finds its group too."""

    def __missing__(self, given: object) -> Any:
        return self[self.name_of(given)]

    def name_of(self, given: object) -> str:
        self.check_any()
        name = group_name(given)
        if name not in self:
            hint = did_you_mean(name, self)
            raise SettingError(f"there is no group '{name}' among {listing(self)}{hint}")
        return name

    def check_any(self) -> None:
        if not self:
            raise SettingError("this posterior has no groups: pass group= to mlnood.posterior")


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
    broken: Tensor | None = None  # each rule's false groundings in those rows
    energy: Tensor | None = None  # (chains, draws): the Hamiltonian, if the method is NUTS
    turns_on_prior: Tensor | None = None  # True where another prior gives the other verdict
    group: str | None = None  # the column that held the groups
    groups: Groups = field(default_factory=Groups)  # with these, `samples` is the population's
    sites: dict[str, Tensor] = field(default_factory=dict)  # the latent draws of a user's model
    objective: str = "likelihood"  # or "labels", which also gives each output its draws of 1 / T
    inverse_temperatures: dict[str, Tensor] = field(default_factory=dict)
    run: str = ""  # the same for posteriors that were drawn together, such as two groups'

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
        """True where a weight surely matters, with a known sign; and for fixed and hard rules."""
        supported = ~self.free
        of_free = surely_matter(self.samples[..., self.free].numpy(), self.threshold)
        supported[self.free] = torch.from_numpy(of_free)
        return supported

    def of(self, group: str) -> "WeightDraws":
        """The weights for rows of that group; for rows of no known group, the population's."""
        return self.groups.get(group, self)

    def thinned(self, most: int) -> np.ndarray:
        """At most so many draws, evenly spaced over all chains, (draws, rules)."""
        pooled = self.samples.flatten(0, 1).numpy()
        return pooled[:: math.ceil(len(pooled) / most)]

    def mln(self) -> MLN:
        """The Markov logic network with the mean weights, and any temperatures."""
        mln = MLN(self.rules.with_weights(self.mean))
        if self.objective == "labels":
            mln.fit_result = self._as_label_fit()
        return mln

    def _as_label_fit(self) -> LabelFit:
        """The form in which an MLN keeps its temperatures."""
        from mlnood.mln.inference.learning import with_temperatures  # which loads scipy.sparse

        assert self.broken is not None
        scales = {name: float(draws.mean()) for name, draws in self.inverse_temperatures.items()}
        fit = FitResult(
            method="exact" if self.exact else "pseudo",
            converged=not self.problems,
            iterations=self.diverged.numel(),
            log_likelihood=math.nan,
            rows=self.rows,
            excluded=self.excluded,
            labels=[*self.labels, *scales],
            weights=[*self.mean.tolist(), *scales.values()],
            broken=self.broken.long().tolist(),
        )
        return with_temperatures(fit, len(self.rules))
