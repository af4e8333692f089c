"""Mahalanobis distances to the classes, in five views of a row."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import logsigmoid, pad

from mlnood.baselines.base import Base, Fitted
from mlnood.baselines.layout import Needs
from mlnood.baselines.views import Views, unit_rows
from mlnood.cores import in_threads
from mlnood.linalg import library, linear, native, triangular_product
from mlnood.memory import blocks

# A covariance of more logits than this would take too long, and too many rows, to learn.
_FOLDED_WIDTH = 1024


def class_means(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Each class's mean and its number of rows. A class with no rows has mean 0."""
    counts = labels.bincount(minlength=classes)
    sums = features.new_zeros(classes, features.shape[1]).index_add_(0, labels, features)
    return sums / counts.clamp(min=1)[:, None], counts


def scatter(features: Tensor, centres: Tensor, labels: Tensor | None = None) -> Tensor:
    """The mean outer product of rows about one centre, or about their own class's."""
    rows, origins = native(features), native(centres)
    size = 4 * max(features.shape[1], 256)  # in cache, yet enough rows to pay for the sum

    def summed(share: slice) -> Any:
        total: Any = 0
        for block in blocks(share.stop - share.start, size):
            own = origins if labels is None else origins[native(labels)[share][block]]
            centred = rows[share][block] - own
            total += library(rows).asarray(centred.T @ centred, dtype=library(rows).float64)
        return total

    cores = torch.get_num_threads() if features.is_cpu else 1
    shares = blocks(len(rows), max(math.ceil(len(rows) / cores), size))
    return torch.as_tensor(sum(in_threads(summed, shares))) / len(rows)


@dataclass(eq=False)
class Mahalanobis(Base):
    """Squared distance to the nearest class mean, under one covariance (Lee et al., 2018)."""

    name = "mahalanobis"
    needs = Needs.FEATURES
    learns = True

    def _prepare(self, views: Views) -> Fitted:
        """What `_points` has to learn first."""
        return {}

    def _points(self, views: Views, fitted: Fitted) -> Tensor:
        return views.features

    def _ridge(self, rows: int, width: int) -> float:
        return 1e-4

    def _covariance(self, mean_scatter: Tensor, counts: Tensor) -> Tensor:
        return mean_scatter

    def _fit(self, views: Views) -> Fitted:
        fitted = self._prepare(views)
        points = self._points(views, fitted)
        means, counts = class_means(points, views.labels, views.class_count)
        covariance = self._covariance(scatter(points, means, views.labels), counts)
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

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        white = triangular_product(self._points(views, fitted) - fitted["origin"], fitted["whiten"])
        # ‖x − m‖² = ‖x‖² − 2 (m·x − ‖m‖² / 2)
        nearest = linear(white, fitted["means"], -fitted["halves"].view(-1)).amax(1)
        length = vector_norm(white, dim=1)
        return length.mul_(length).sub_(nearest, alpha=2)


@dataclass(eq=False)
class UnitMahalanobis(Mahalanobis):
    """Mahalanobis on features of unit length (Müller and Hein, 2025)."""

    name = "mahalanobis_unit"

    def _points(self, views: Views, fitted: Fitted) -> Tensor:
        return views.unit_features


@dataclass(eq=False)
class Pattern(Mahalanobis):
    """Mahalanobis on the direction of all the concepts' logits, side by side.

    A hard inlier has a weak copy of its class's usual logits; an outlier has unusual ones.
    """

    name = "pattern"
    needs = Needs.PLAIN

    def _prepare(self, views: Views) -> Fitted:
        width = views.all_logits.shape[1]
        if width <= _FOLDED_WIDTH:
            return {}
        signs = np.random.default_rng(0).choice(np.array([-1, 1], "f4"), width)
        return {"signs": torch.from_numpy(signs).to(views.evidence.device)}

    def _logits(self, views: Views, fitted: Fitted) -> Tensor:
        return self._folded(views.all_logits, fitted)

    def _folded(self, outputs: Tensor, fitted: Fitted) -> Tensor:
        """Many outputs are added up, with random signs, into fewer, which keeps their angles."""
        if "signs" not in fitted:
            return outputs
        signed = outputs * fitted["signs"]
        padded = pad(signed, (0, -signed.shape[1] % _FOLDED_WIDTH))
        return padded.unflatten(1, (-1, _FOLDED_WIDTH)).sum(1)

    def _points(self, views: Views, fitted: Fitted) -> Tensor:
        return unit_rows(self._logits(views, fitted))

    def _ridge(self, rows: int, width: int) -> float:
        """Few rows for their width give a noisy covariance, which shrinkage steadies."""
        return max(1e-4, min(width / rows, 1) ** 2)

    def _covariance(self, mean_scatter: Tensor, counts: Tensor) -> Tensor:
        """Unbiased, so that fits which saw different numbers of classes score on one scale."""
        rows, classes = int(counts.sum()), int(counts.count_nonzero())
        return mean_scatter * (rows / max(rows - classes, 1))

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        scores = super()._score(views, fitted)
        for concept in views.layout.plain:
            scores = views.pool(concept, scores)  # NaN where the concept is missing
        return scores


@dataclass(eq=False)
class Profile(Pattern):
    """Mahalanobis on the direction of the Boolean concepts' probabilities.

    A network calls nearly every attribute of a strange input absent, which breaks no rule. The
    direction shows that the little which it does see is an unusual mixture.
    """

    name = "profile"

    def _points(self, views: Views, fitted: Fitted) -> Tensor:
        # In logs, so that the direction survives where every probability is tiny.
        return unit_rows(self._folded(logsigmoid(views.all_logits).softmax(1), fitted))


@dataclass(eq=False)
class Joint(Pattern):
    """Mahalanobis on two directions from the mean at once: the features' and all the logits'.

    The covariance between them shows features that are too strong for the logits that they give.
    """

    name = "joint"
    needs = Needs.PLAIN | Needs.FEATURES

    def _prepare(self, views: Views) -> Fitted:
        fitted = super()._prepare(views)
        logits = self._logits(views, fitted)
        return fitted | {"features": views.features.mean(0), "logits": logits.mean(0)}

    def _points(self, views: Views, fitted: Fitted) -> Tensor:
        features = unit_rows(views.features - fitted["features"])
        logits = unit_rows(self._logits(views, fitted) - fitted["logits"])
        return torch.cat([features, logits], dim=1)
