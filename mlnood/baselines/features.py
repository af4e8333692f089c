"""Detectors that learn where in-distribution features lie."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import linear, normalize

from mlnood.baselines.base import Base, Fitted
from mlnood.baselines.batch import Batch, in_blocks
from mlnood.baselines.logits import energy
from mlnood.errors import DataError
from mlnood.testtime.batch import product


def class_means(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Each class's mean and its number of rows. A class with no rows has mean 0."""
    counts = labels.bincount(minlength=classes)
    sums = features.new_zeros(classes, features.shape[1]).index_add_(0, labels, features)
    return sums / counts.clamp(min=1)[:, None], counts


def scatter(features: Tensor, centres: Tensor, labels: Tensor | None = None) -> Tensor:
    """The mean outer product of rows about one centre, or about their own class's."""
    total = features.new_zeros(features.shape[1], features.shape[1], dtype=torch.float64)
    for start in range(0, len(features), 4096):
        rows = slice(start, start + 4096)
        centred = features[rows] - (centres if labels is None else centres[labels[rows]])
        total += product(centred.T, centred)
    return total / len(features)


@dataclass(eq=False)
class Mahalanobis(Base):
    """Squared distance to the nearest class mean, under one covariance (Lee et al., 2018)."""

    name = "mahalanobis"
    learns = True

    def _points(self, batch: Batch) -> Tensor:
        return batch.features

    def _fit(self, batch: Batch) -> Fitted:
        points = self._points(batch)
        means, counts = class_means(points, batch.labels, batch.classes)
        covariance = scatter(points, means, batch.labels)
        # A ridge in proportion to the variance covers dead features and fewer rows than features.
        covariance.diagonal().add_(1e-4 * float(covariance.diagonal().mean()) or 1.0)
        root = torch.linalg.cholesky(covariance).float()
        identity = torch.eye(len(root), device=root.device)
        whiten = torch.linalg.solve_triangular(root, identity, upper=False)
        origin = means[counts > 0].mean(0)
        means = linear(means[counts > 0] - origin, whiten)
        return {
            "origin": origin,
            "whiten": whiten,
            "means": means,
            "squares": means.square().sum(1),
        }

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        white = linear(self._points(batch) - fitted["origin"], fitted["whiten"])
        nearest = torch.addmm(fitted["squares"], white, fitted["means"].T, alpha=-2).amin(1)
        return nearest + vector_norm(white, dim=1).square()


@dataclass(eq=False)
class UnitMahalanobis(Mahalanobis):
    """Mahalanobis on features of unit length (Müller and Hein, 2025)."""

    name = "mahalanobis_unit"

    def _points(self, batch: Batch) -> Tensor:
        return batch.unit


@dataclass(eq=False)
class Pattern(Mahalanobis):
    """Mahalanobis on the direction of all the concepts' logits, side by side.

    A hard inlier has a weak copy of its class's usual logits, and an outlier has unusual ones.
    Concepts with arguments are left out, since the order of objects may mean nothing.
    """

    name = "pattern"

    def _points(self, batch: Batch) -> Tensor:
        blocks = []
        for concept in (c for c in batch.layout.predicted if not c.domains):
            logits = batch.logits_of(concept).float()
            if not logits.sum().isfinite():  # a probability of 0
                logits = logits.maximum(logits.amax(1, keepdim=True) - 30)
            centred = logits - logits.mean(1, keepdim=True)
            blocks.append(2 * centred[:, 1:] if concept.boolean else centred)
        if not blocks:
            raise DataError("'pattern' needs a concept with a '_logits' or '_probs' column")
        return normalize(torch.cat(blocks, dim=1))

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        scores = super()._score(batch, fitted)
        for concept in (c for c in batch.layout.predicted if not c.domains):
            scores = batch.pool(concept, scores)  # NaN where the concept is missing
        return scores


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
        few = batch.sample(4096)
        residual = vector_norm(linear(few.features - origin, minor), dim=1).mean()
        largest = few.pool(few.target, few.raw_logits.amax(-1)).nanmean().abs()
        minor *= largest / residual if residual > 0 else 1
        return {"minor": minor, "offset": -minor @ origin}

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        virtual = vector_norm(linear(batch.features, fitted["minor"], fitted["offset"]), dim=1)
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
        return -fitted["patterns"].index_select(0, batch.predicted).mul_(batch.features).sum(1)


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
        bank = fitted["bank"]
        k = min(self.k, len(bank))

        def kth_cosine(unit: Tensor) -> Tensor:
            cosines = linear(unit, bank)
            if not cosines.is_cpu:
                return cosines.topk(k).values[:, -1]
            cosines.numpy().partition(-k)  # in place and vectorised: six times as fast as topk
            return cosines[:, -k].clone()

        return (2 - 2 * in_blocks(kth_cosine, batch.unit, width=len(bank))).clamp_(min=0).sqrt_()
