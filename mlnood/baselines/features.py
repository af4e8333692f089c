"""Detectors that learn where in-distribution features lie."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import linear

from mlnood.baselines.base import Base, Fitted
from mlnood.baselines.batch import Batch
from mlnood.baselines.gaussian import class_means, scatter
from mlnood.baselines.logits import energy
from mlnood.linalg import in_threads, library, native, product, top_k
from mlnood.memory import rows_at_once


@dataclass(eq=False)
class ViM(Base):
    """Energy plus the features' distance from their principal subspace (Wang et al., 2022).

    `dims` defaults to half the features, at most 1,000. Without a head the origin is the mean.
    """

    name = "vim"
    learns = True
    dims: int | None = None

    def _fit(self, batch: Batch) -> Fitted:
        features, width = batch.features, batch.features.shape[1]
        dims = min(width // 2, 1000) if self.dims is None else self.dims
        self._require(0 <= dims < width, f"fewer dims than the {width} features")
        if batch.layout.head is None:
            origin = features.mean(0)
        else:
            weight, bias = batch.head
            origin = -torch.linalg.pinv(weight) @ bias
        axes = torch.linalg.eigh(scatter(features, origin).float()).eigenvectors
        minor = axes[:, : width - dims].T.contiguous()
        # The scale is a ratio of two means, for which a few thousand rows are plenty.
        few = batch.sample(2048)
        residual = vector_norm(product(few.features - origin, minor.T), dim=1).mean()
        largest = few.pool(few.target, few.raw_logits.amax(-1)).nanmean().abs()
        minor *= largest / residual if residual > 0 else 1
        return {"minor": minor, "offset": -minor @ origin}

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        virtual = vector_norm(
            product(batch.features, fitted["minor"].T).add_(fitted["offset"]), dim=1
        )
        return virtual + batch.pool(batch.target, energy(batch.raw_logits))


@dataclass(eq=False)
class SHE(Base):
    """Minus the inner product with the predicted class's mean features (Zhang et al., 2023)."""

    name = "she"
    learns = True

    def _fit(self, batch: Batch) -> Fitted:
        # Misclassified rows go to a spare class, which is dropped.
        correct = batch.labels.where(batch.labels == batch.predicted, batch.classes)
        return {"patterns": class_means(batch.features, correct, batch.classes + 1)[0][:-1]}

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        patterns = fitted["patterns"].index_select(0, batch.predicted)
        return -patterns.mul_(batch.features).sum(1)


@dataclass(eq=False)
class DICE(Base):
    """Energy under a head without its least useful weights (Sun and Li, 2022)."""

    name = "dice"
    learns = True
    pruned: float = 0.7

    def _fit(self, batch: Batch) -> Fitted:
        self._require(0 <= self.pruned < 1, "a pruned share from 0 to below 1")
        weight, bias = batch.head
        use = weight * batch.features.mean(0)
        return {"weight": weight * (use > _quantile(use, self.pruned)), "bias": bias}

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        return energy(linear(batch.features, fitted["weight"], fitted["bias"]))


@dataclass(eq=False)
class ReAct(Base):
    """Energy with features clipped at a quantile of the training ones (Sun et al., 2021)."""

    name = "react"
    learns = True
    quantile: float = 0.9

    def _fit(self, batch: Batch) -> Fitted:
        self._require(0 < self.quantile <= 1, "a quantile above 0 and at most 1")
        weight, bias = batch.head
        ceiling = torch.tensor(_quantile(batch.features, self.quantile))
        return {"ceiling": ceiling, "weight": weight, "bias": bias}

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        clipped = batch.features.minimum(fitted["ceiling"])
        return energy(linear(clipped, fitted["weight"], fitted["bias"]))


def _quantile(values: Tensor, share: float) -> float:
    return float(np.quantile(values.cpu().numpy(), share))  # torch's refuses large tensors


@dataclass(eq=False)
class KNN(Base):
    """Distance to the k-th nearest training row, at unit length (Sun et al., 2022).

    At most `rows` training rows are kept, which bounds the cost of scoring.
    """

    name = "knn"
    learns = True
    k: int = 50
    rows: int = 50_000

    def _fit(self, batch: Batch) -> Fitted:
        self._require(1 <= self.k <= self.rows, "k between 1 and rows")
        return {"bank": batch.sample(self.rows).unit}

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        bank, unit = fitted["bank"], batch.unit
        k = min(self.k, len(bank))
        columns = native(bank).T
        if unit.is_cpu and len(unit) > 1024:  # products read this layout faster, which pays
            columns = np.ascontiguousarray(columns)

        def kth_cosine(rows: Tensor) -> Tensor:
            nearest, _ = top_k(native(rows) @ columns, k, group=32)
            return torch.as_tensor(library(nearest).amin(nearest, 1))

        # Wide rows come in larger blocks, which a product needs to run at full speed.
        fewest = max(unit.shape[1] // 4, 64)
        parts = unit.split(rows_at_once(len(bank), at_least=fewest, device=unit.device))
        cosines = torch.cat(in_threads(kth_cosine, parts))
        return (2 - 2 * cosines).clamp_(min=0).sqrt_()
