"""Detectors that learn where in-distribution features lie."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from mlnood.baselines.base import Base, Fitted
from mlnood.baselines.gaussian import class_means, scatter
from mlnood.baselines.layout import Needs
from mlnood.baselines.views import Views, energy
from mlnood.cores import in_threads
from mlnood.linalg import in_numpy, library, linear, native, top_k
from mlnood.memory import blocks, rows_at_once


@dataclass(eq=False)
class ViM(Base):
    """Energy plus the features' distance from their principal subspace (Wang et al., 2022).

    `dims` defaults to half the features, and to at most 1,000 or half the rows: a subspace that
    held every row would leave no distance to measure. Without a head the origin is the mean.
    """

    name = "vim"
    needs = Needs.LOGITS | Needs.FEATURES
    learns = True
    dims: int | None = None

    def _fit(self, views: Views) -> Fitted:
        features, width = views.features, views.features.shape[1]
        dims = min(width // 2, views.rows // 2, 1000) if self.dims is None else self.dims
        self._require(0 <= dims < width, f"fewer dims than the {width} features")
        if views.layout.head is None:
            origin = features.mean(0)
        else:
            weight, bias = views.head
            origin = -torch.linalg.pinv(weight) @ bias
        axes = torch.linalg.eigh(scatter(features, origin).float()).eigenvectors
        minor = axes[:, : width - dims].T.contiguous()
        # The scale is a ratio of two means, for which a few thousand rows are plenty.
        few = views.sample(2048)
        residual = vector_norm(linear(few.features - origin, minor), dim=1).mean()
        largest = few.pool(few.target, few.logits.amax(-1)).nanmean().abs()
        minor *= largest / residual if residual > 0 else 1
        return {"minor": minor, "offset": -minor @ origin}

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        residual = linear(views.features, fitted["minor"], fitted["offset"])
        return vector_norm(residual, dim=1).add_(views.energy)


@dataclass(eq=False)
class SHE(Base):
    """Minus the inner product with the predicted class's mean features (Zhang et al., 2023)."""

    name = "she"
    needs = Needs.CLASS | Needs.FEATURES
    learns = True

    def _fit(self, views: Views) -> Fitted:
        # Misclassified rows go to a spare class, which is dropped.
        correct = views.labels.where(views.labels == views.predicted_classes, views.class_count)
        return {"patterns": class_means(views.features, correct, views.class_count + 1)[0][:-1]}

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        patterns = fitted["patterns"].index_select(0, views.predicted_classes)
        return -patterns.mul_(views.features).sum(1)


@dataclass(eq=False)
class DICE(Base):
    """Energy under a head without its least useful weights (Sun and Li, 2022)."""

    name = "dice"
    needs = Needs.FEATURES
    learns = True
    pruned: float = 0.7

    def _fit(self, views: Views) -> Fitted:
        self._require(0 <= self.pruned < 1, "a pruned share from 0 to below 1")
        weight, bias = views.head
        use = weight * views.features.mean(0)
        return {"weight": weight * (use > _quantile(use, self.pruned)), "bias": bias}

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        return energy(linear(views.features, fitted["weight"], fitted["bias"]))


@dataclass(eq=False)
class ReAct(Base):
    """Energy with features clipped at a quantile of the training ones (Sun et al., 2021)."""

    name = "react"
    needs = Needs.FEATURES
    learns = True
    quantile: float = 0.9

    def _fit(self, views: Views) -> Fitted:
        self._require(0 < self.quantile <= 1, "a quantile above 0 and at most 1")
        weight, bias = views.head
        ceiling = torch.tensor(_quantile(views.features, self.quantile))
        return {"ceiling": ceiling, "weight": weight, "bias": bias}

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        clipped = views.features.minimum(fitted["ceiling"])
        return energy(linear(clipped, fitted["weight"], fitted["bias"]))


def _quantile(values: Tensor, share: float) -> float:
    return float(np.quantile(values.cpu().numpy(), share))  # torch's refuses large tensors


@dataclass(eq=False)
class KNN(Base):
    """Distance to the k-th nearest training row, at unit length (Sun et al., 2022).

    At most `rows` training rows are kept, which bounds the cost of scoring.
    """

    name = "knn"
    needs = Needs.FEATURES
    learns = True
    k: int = 50
    rows: int = 50_000

    def _fit(self, views: Views) -> Fitted:
        self._require(1 <= self.k <= self.rows, "k between 1 and rows")
        return {"bank": views.sample(self.rows).unit_features}

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        bank, unit = fitted["bank"], views.unit_features
        k = min(self.k, len(bank))
        columns = native(bank).T
        if in_numpy(unit) and len(unit) > 1024:  # products read this layout faster, which pays
            columns = np.ascontiguousarray(columns)

        def kth_cosine(rows: Tensor) -> Tensor:
            nearest, _ = top_k(native(rows) @ columns, k, group=32)
            return torch.as_tensor(library(nearest).amin(nearest, 1))

        # Wide rows come in larger blocks, which a product needs to run at full speed.
        fewest = max(unit.shape[1] // 4, 64)
        size = rows_at_once(len(bank), at_least=fewest, device=unit.device)
        parts = [unit[rows] for rows in blocks(views.rows, size)]
        cosines = torch.cat(in_threads(kth_cosine, parts))
        return (2 - 2 * cosines).clamp_(min=0).sqrt_()
