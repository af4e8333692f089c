"""The priors on a row's shift γ, and the distribution that each gives its residual γ + ε."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

PRIORS = ("laplace", "horseshoe", "spike_slab")


@dataclass
class Mixture:
    """The distribution of one row's residual: γ is normal, with one of several variances."""

    noise: Tensor  # the deviation of ε
    scale: Tensor  # of the prior on γ
    logits: Tensor  # of the components
    variances: Tensor  # of γ in each component, from the narrowest to the widest

    @property
    def _residual_variances(self) -> Tensor:
        return self.variances + self.noise**2

    def around(self, line: Tensor) -> Any:
        """The distribution of the scores, where `line` is Zβ + b."""
        components = dist.Normal(line[..., None], self._residual_variances.sqrt())
        return dist.MixtureSameFamily(dist.Categorical(logits=self.logits), components)

    def responsibilities(self, residuals: Tensor) -> Tensor:
        """P(component | residual), (rows, components)."""
        variances = self._residual_variances
        misfit = (variances.log() + residuals[:, None] ** 2 / variances) / 2
        return (self.logits - misfit).softmax(1)

    def information(self) -> Tensor:
        """Fisher's information about the line in one row: the mean squared slope of log p."""
        # The grid widens as sinh does, to reach the tails. It covers one side, which counts twice.
        spacing = 0.1
        grid = torch.arange(spacing / 2, 20, spacing).to(self.noise)
        residuals = self.noise * grid.sinh()
        widths = 2 * spacing * self.noise * grid.cosh()
        slopes = residuals * (self.responsibilities(residuals) @ (1 / self._residual_variances))
        densities = self.around(0 * residuals).log_prob(residuals).exp()
        return (densities * slopes**2) @ widths

    def shifts(self, residuals: Tensor) -> tuple[Tensor, Tensor]:
        """Given each residual: the mean of γ, and the probability of the widest component."""
        responsibilities = self.responsibilities(residuals)
        shift_share = self.variances / self._residual_variances
        return residuals * (responsibilities @ shift_share), responsibilities[:, -1]


class ShiftPrior(NamedTuple):
    """A prior, with whichever of its scales the user has fixed.

    Where a method takes `like`, that is a tensor with the type and the device in which to work.
    """

    kind: str  # one of PRIORS
    noise: float | None = None
    scale: float | None = None

    def in_units_of(self, unit: float) -> "ShiftPrior":
        """The same prior, for scores that have been divided by `unit`."""
        noise = None if self.noise is None else self.noise / unit
        scale = None if self.scale is None else self.scale / unit
        return ShiftPrior(self.kind, noise, scale)

    def hyperpriors(self, like: Tensor) -> dict[str, Any]:
        """The distribution of each hyperparameter that is left to infer, by its site's name."""
        one = like.new_ones(())
        hyperpriors: dict[str, Any] = {}
        if self.noise is None:
            hyperpriors["noise"] = dist.HalfNormal(one)
        if self.scale is None and self.kind == "spike_slab":
            # A slab no wider than the noise could not be told from the spike.
            hyperpriors["ratio"] = dist.Pareto(3 * one, 0.5)
        elif self.scale is None:
            hyperpriors["ratio"] = dist.HalfCauchy(one)
        if self.kind == "spike_slab":
            hyperpriors["share"] = dist.Beta(one, 4)
        return hyperpriors

    def mixture(self, hyperparameters: dict[str, Tensor], like: Tensor) -> Mixture:
        """The residuals' distribution, given a value for each of the `hyperpriors`."""
        noise = hyperparameters["noise"] if self.noise is None else like.new_tensor(self.noise)
        if self.scale is None:
            scale = hyperparameters["ratio"] * noise
        else:
            scale = like.new_tensor(self.scale)

        # The continuous mixtures are integrated by the trapezoid rule in the log variance.
        if self.kind == "laplace":  # the variance is exponential, with mean 2 × scale²
            grid = torch.arange(-8, 4.1, 0.5).to(like)
            logits = grid - grid.exp()
            variances = 2 * grid.exp()
        elif self.kind == "horseshoe":  # the deviation is half-Cauchy
            grid = torch.arange(-12, 24.1, 1.0).to(like)
            logits = -(grid / 2).cosh().log()
            variances = grid.exp()
        else:
            share = hyperparameters["share"]
            logits = torch.stack([(-share).log1p(), share.log()])
            variances = like.new_tensor([0, 1])
        return Mixture(noise, scale, logits, variances * scale**2)
