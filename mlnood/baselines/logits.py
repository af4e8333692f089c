"""Detectors that read logits and learn nothing."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mlnood.baselines.base import Base, Fitted
from mlnood.baselines.layout import Needs
from mlnood.baselines.views import Views, energy


def one_minus_msp(logits: Tensor) -> Tensor:
    """1 − the largest softmax, summed from the others so that confident rows do not tie at 0."""
    shifted = logits - logits.amax(-1, keepdim=True)
    top = shifted.sign().add_(1)  # 1 at each maximum, else 0
    others = shifted.exp_().sub_(top).sum(-1) + (top.sum(-1) - 1)
    return others / (1 + others)


@dataclass(eq=False)
class MSP(Base):
    """1 − the maximum softmax probability (Hendrycks and Gimpel, 2017)."""

    name = "msp"
    needs = Needs.CONFIDENCE

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        return views.pool(views.target, one_minus_msp(views.logits))


@dataclass(eq=False)
class Ensemble(Base):
    """MSP averaged over the concepts (Kirchheim and Ortmeier, 2025), less any that are observed."""

    name = "ensemble"
    needs = Needs.PREDICTED

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        scores = [views.pool(c, one_minus_msp(views.logits_of(c))) for c in views.layout.predicted]
        return torch.stack(scores).nanmean(0)


@dataclass(eq=False)
class Tempered(Base):
    temperature: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.temperature > 0, "a temperature above 0")


@dataclass(eq=False)
class ODIN(Tempered):
    """MSP at a high temperature (Liang et al., 2018). `Live` adds the input perturbation."""

    name = "odin"
    needs = Needs.CONFIDENCE
    temperature: float = 1000.0

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        # Every probability is near 1 / classes, and single precision would tie most rows.
        return views.pool(views.target, one_minus_msp(views.logits.double() / self.temperature))


@dataclass(eq=False)
class Energy(Tempered):
    """−T log Σ exp(logit / T) (Liu et al., 2020)."""

    name = "energy"
    needs = Needs.LOGITS

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        if self.temperature == 1:
            return views.energy
        logits = views.logits / self.temperature
        return views.pool(views.target, self.temperature * energy(logits))


@dataclass(eq=False)
class MaxLogit(Base):
    """Minus the largest logit (Hendrycks et al., 2022)."""

    name = "max_logit"
    needs = Needs.LOGITS

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        return views.pool(views.target, -views.logits.amax(-1))


@dataclass(eq=False)
class Entropy(Base):
    """The entropy of the softmax."""

    name = "entropy"
    needs = Needs.CONFIDENCE

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        return views.pool(views.target, torch.special.entr(views.logits.softmax(-1)).sum(-1))


@dataclass(eq=False)
class KL(Tempered):
    """−KL(uniform ‖ softmax), the divergence whose gradient GradNorm measures."""

    name = "kl"
    needs = Needs.CONFIDENCE

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        log_probs = (views.logits / self.temperature).log_softmax(-1)
        log_probs = log_probs.nan_to_num(neginf=-104.0)  # log of the least single-precision number
        uniform = torch.tensor(log_probs.shape[-1]).log()
        return views.pool(views.target, log_probs.mean(-1) + uniform)


@dataclass(eq=False)
class GradNorm(Tempered):
    """Minus the L1 norm of that divergence's gradient in the last weights (Huang et al., 2021).

    The gradient is the outer product of softmax − uniform with the features, so its norm factors.
    """

    name = "gradnorm"
    needs = Needs.CONFIDENCE | Needs.FEATURES

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        probs = (views.logits / self.temperature).softmax(-1)
        error = views.pool(views.target, (probs - 1 / probs.shape[-1]).abs_().sum(-1))
        return -error * views.features.abs().sum(1) / self.temperature
