"""Detectors that read logits and learn nothing."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mlnood.baselines.base import Base, Fitted
from mlnood.baselines.batch import Batch
from mlnood.errors import DataError


def doubt(logits: Tensor) -> Tensor:
    """1 − the largest softmax, summed from the others so that confident rows do not tie at 0."""
    shifted = logits - logits.amax(-1, keepdim=True)
    top = shifted.sign().add_(1)  # 1 at each maximum, else 0
    others = shifted.exp_().sub_(top).sum(-1) + (top.sum(-1) - 1)
    return others / (1 + others)


def energy(logits: Tensor) -> Tensor:
    top = logits.amax(-1)  # which is finite, so logsumexp's passes for infinities are spared
    return -(logits - top.unsqueeze(-1)).exp_().sum(-1).log_().add_(top)


@dataclass(eq=False)
class MSP(Base):
    """1 − the maximum softmax probability (Hendrycks and Gimpel, 2017)."""

    name = "msp"

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        return batch.pool(batch.target, doubt(batch.logits))


@dataclass(eq=False)
class Ensemble(Base):
    """MSP averaged over the concepts (Kirchheim and Ortmeier, 2025), less any that are observed."""

    name = "ensemble"

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        if not batch.layout.predicted:
            raise DataError("'ensemble' needs a concept with a '_logits' or '_probs' column")
        scores = [batch.pool(c, doubt(batch.logits_of(c))) for c in batch.layout.predicted]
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
    temperature: float = 1000.0

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        # Every probability is near 1 / classes, and single precision would tie most rows.
        return batch.pool(batch.target, doubt(batch.logits.double() / self.temperature))


@dataclass(eq=False)
class Energy(Tempered):
    """−T log Σ exp(logit / T) (Liu et al., 2020)."""

    name = "energy"

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        logits = batch.raw_logits if self.temperature == 1 else batch.raw_logits / self.temperature
        return batch.pool(batch.target, self.temperature * energy(logits))


@dataclass(eq=False)
class MaxLogit(Base):
    """Minus the largest logit (Hendrycks et al., 2022)."""

    name = "max_logit"

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        return batch.pool(batch.target, -batch.raw_logits.amax(-1))


@dataclass(eq=False)
class Entropy(Base):
    """The entropy of the softmax."""

    name = "entropy"

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        return batch.pool(batch.target, torch.special.entr(batch.logits.softmax(-1)).sum(-1))


@dataclass(eq=False)
class KL(Tempered):
    """−KL(uniform ‖ softmax), the divergence whose gradient GradNorm measures."""

    name = "kl"

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        log_probs = (batch.logits / self.temperature).log_softmax(-1)
        log_probs = log_probs.nan_to_num(neginf=-104.0)  # log of the least single-precision number
        uniform = torch.tensor(log_probs.shape[-1]).log()
        return batch.pool(batch.target, log_probs.mean(-1) + uniform)


@dataclass(eq=False)
class GradNorm(Tempered):
    """Minus the L1 norm of that divergence's gradient in the last weights (Huang et al., 2021).

    The gradient is the outer product of softmax − uniform with the features, so its norm factors.
    """

    name = "gradnorm"

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        probs = (batch.logits / self.temperature).softmax(-1)
        error = batch.pool(batch.target, (probs - 1 / probs.shape[-1]).abs_().sum(-1))
        return -error * batch.features.abs().sum(1) / self.temperature
