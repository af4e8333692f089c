"""Mahalanobis distances to the classes, in four views of a row."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import linear, normalize

from mlnood.baselines.base import Base, Fitted
from mlnood.baselines.batch import Batch
from mlnood.linalg import in_threads, library, native, product


def class_means(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Each class's mean and its number of rows. A class with no rows has mean 0."""
    counts = labels.bincount(minlength=classes)
    sums = features.new_zeros(classes, features.shape[1]).index_add_(0, labels, features)
    return sums / counts.clamp(min=1)[:, None], counts


def scatter(features: Tensor, centres: Tensor, labels: Tensor | None = None) -> Tensor:
    """The mean outer product of rows about one centre, or about their own class's."""
    rows, origins = native(features), native(centres)
    size = 4 * max(features.shape[1], 256)  # in cache, yet enough rows to pay for the sum

    def summed(span: range) -> Any:
        total: Any = 0
        for start in span[::size]:
            block = slice(start, min(start + size, span.stop))
            centred = rows[block] - (origins if labels is None else origins[native(labels)[block]])
            total += library(rows).asarray(centred.T @ centred, dtype=library(rows).float64)
        return total

    cores = torch.get_num_threads() if features.is_cpu else 1
    share = max(math.ceil(len(rows) / cores), size)
    spans = [range(len(rows))[start : start + share] for start in range(0, len(rows), share)]
    return torch.as_tensor(sum(in_threads(summed, spans))) / len(rows)


@dataclass(eq=False)
class Mahalanobis(Base):
    """Squared distance to the nearest class mean, under one covariance (Lee et al., 2018)."""

    name = "mahalanobis"
    learns = True

    def _view(self, batch: Batch) -> Fitted:
        """What `_points` has to learn first."""
        return {}

    def _points(self, batch: Batch, fitted: Fitted) -> Tensor:
        return batch.features

    def _ridge(self, rows: int, width: int) -> float:
        return 1e-4

    def _fit(self, batch: Batch) -> Fitted:
        fitted = self._view(batch)
        points = self._points(batch, fitted)
        means, counts = class_means(points, batch.labels, batch.classes)
        covariance = scatter(points, means, batch.labels)
        # A ridge in proportion to the variance covers dead features and fewer rows than features.
        covariance.diagonal().add_(
            self._ridge(*points.shape) * float(covariance.diagonal().mean()) or 1.0
        )
        root = torch.linalg.cholesky(covariance).float()
        identity = torch.eye(len(root), device=root.device)
        whiten = torch.linalg.solve_triangular(root, identity, upper=False)
        origin = means[counts > 0].mean(0)
        means = linear(means[counts > 0] - origin, whiten)
        halves = means.square().sum(1, keepdim=True) / 2
        return fitted | {"origin": origin, "whiten": whiten, "means": means, "halves": halves}

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        white = product(self._points(batch, fitted) - fitted["origin"], fitted["whiten"].T)
        # ‖x − m‖² = ‖x‖² − 2 (m·x − ‖m‖² / 2), with the classes down the rows for a fast maximum
        nearest = product(fitted["means"], white.T).sub_(fitted["halves"]).amax(0)
        return vector_norm(white, dim=1).square_().sub_(nearest, alpha=2)


@dataclass(eq=False)
class UnitMahalanobis(Mahalanobis):
    """Mahalanobis on features of unit length (Müller and Hein, 2025)."""

    name = "mahalanobis_unit"

    def _points(self, batch: Batch, fitted: Fitted) -> Tensor:
        return batch.unit


@dataclass(eq=False)
class Pattern(Mahalanobis):
    """Mahalanobis on the direction of all the concepts' logits, side by side.

    A hard inlier has a weak copy of its class's usual logits; an outlier has unusual ones.
    """

    name = "pattern"

    def _points(self, batch: Batch, fitted: Fitted) -> Tensor:
        return normalize(batch.all_logits)

    def _ridge(self, rows: int, width: int) -> float:
        """Few rows for their width give a noisy covariance, which shrinkage steadies."""
        return max(1e-4, min(width / rows, 1) ** 2)

    def _score(self, batch: Batch, fitted: Fitted) -> Tensor:
        scores = super()._score(batch, fitted)
        for concept in batch.layout.plain:
            scores = batch.pool(concept, scores)  # NaN where the concept is missing
        return scores


@dataclass(eq=False)
class Joint(Pattern):
    """Mahalanobis on two directions from the mean at once: the features' and all the logits'.

    The covariance between them shows features that are too strong for the logits that they give.
    """

    name = "joint"

    def _view(self, batch: Batch) -> Fitted:
        return {"features": batch.features.mean(0), "logits": batch.all_logits.mean(0)}

    def _points(self, batch: Batch, fitted: Fitted) -> Tensor:
        views = batch.features - fitted["features"], batch.all_logits - fitted["logits"]
        return torch.cat([normalize(view) for view in views], dim=1)
