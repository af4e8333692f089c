"""General outlier detectors on the features, fitted by scikit-learn and scored from its arrays.

Scoring in torch keeps them on the data's device, and a saved model free of pickle.
"""

import math
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mlnood.baselines.base import Base, Fitted
from mlnood.baselines.layout import Needs
from mlnood.baselines.views import Views, in_blocks
from mlnood.errors import DataError


def _training_rows(views: Views, name: str) -> np.ndarray:
    if views.rows < 2:
        raise DataError(f"'{name}' needs at least two rows to learn from")
    return views.features.cpu().numpy()


def _search_length(rows: np.ndarray) -> np.ndarray:
    """How deep an unbuilt tree over so many rows would be, on average."""
    many = np.maximum(rows, 3)
    depth = 2 * (np.log(many - 1) + np.euler_gamma) - 2 * (many - 1) / many
    return np.where(rows > 2, depth, rows - 1)


@dataclass(eq=False)
class IsolationForest(Base):
    """How few random splits set a row apart (Liu et al., 2008)."""

    name = "isolation_forest"
    needs = Needs.FEATURES
    learns = True
    trees: int = 100
    seed: int = 0

    def _fit(self, views: Views) -> Fitted:
        from sklearn import ensemble

        self._require(self.trees > 0, "at least one tree")
        forest = ensemble.IsolationForest(n_estimators=self.trees, random_state=self.seed)
        forest.fit(_training_rows(views, self.name))
        typical = _search_length(np.array(forest.max_samples_))
        tables = []
        for tree in (estimator.tree_ for estimator in forest.estimators_):
            # A leaf is its own child, so that every row can take the same number of steps.
            nodes, leaf = np.arange(tree.node_count), tree.children_left < 0
            left, right = np.where(leaf, nodes, [tree.children_left, tree.children_right])
            length = (
                tree.compute_node_depths() - 1 + _search_length(tree.n_node_samples)
            ) / typical
            columns = [left, right, tree.feature.clip(0), tree.threshold, length]
            tables.append(torch.from_numpy(np.stack(columns, axis=1)))
        left, right, feature, threshold, length = pad_sequence(tables, batch_first=True).unbind(2)
        roots = torch.arange(self.trees) * left.shape[1]
        return {
            "roots": roots,
            "children": torch.stack([left, right], 2).long().add(roots[:, None, None]).flatten(),
            "feature": feature.long().flatten(),
            "threshold": threshold.flatten(),
            "length": length.flatten(),
        }

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        def mean_length(features: Tensor) -> Tensor:
            node = fitted["roots"].expand(features.shape[0], -1)
            for _ in range(8):  # the deepest tree over scikit-learn's 256 rows
                tested = features.gather(1, fitted["feature"].take(node))
                right = tested > fitted["threshold"].take(node)
                node = fitted["children"].take(2 * node + right)
            return fitted["length"].take(node).mean(1)

        return 2 ** -in_blocks(mean_length, views.features, width=16 * self.trees)


@dataclass(eq=False)
class LOF(Base):
    """The local outlier factor: its neighbours' density over a row's own (Breunig et al., 2000)."""

    name = "lof"
    needs = Needs.FEATURES
    learns = True
    k: int = 20
    rows: int = 20_000

    def _fit(self, views: Views) -> Fitted:
        from sklearn.neighbors import NearestNeighbors

        self._require(1 <= self.k < self.rows, "k between 1 and rows")
        bank = _training_rows(views.sample(self.rows), self.name)
        origin = bank.mean(0)  # distances come from inner products, which are exact near 0
        bank = bank - origin
        distances, near = (
            NearestNeighbors(n_neighbors=min(self.k, len(bank) - 1)).fit(bank).kneighbors()
        )
        radius = distances[:, -1]
        floor = 1e-6 * radius.mean() or 1e-10  # repeated rows would have infinite density
        reach = np.maximum(distances, radius[near]).mean(1)
        arrays = {"origin": origin, "bank": bank, "radius": radius, "density": 1 / (reach + floor)}
        return {key: torch.from_numpy(array) for key, array in arrays.items()}

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        bank = fitted["bank"]

        def factor(features: Tensor) -> Tensor:
            distances = torch.cdist(features - fitted["origin"], bank)
            nearest, near = distances.topk(min(self.k, len(bank) - 1), largest=False)
            return nearest.maximum(fitted["radius"][near]).mean(1) * fitted["density"][near].mean(1)

        return in_blocks(factor, views.features, width=len(bank))


@dataclass(eq=False)
class GMM(Base):
    """−log density under a mixture of Gaussians with full covariances."""

    name = "gmm"
    needs = Needs.FEATURES
    learns = True
    components: int = 10
    seed: int = 0

    def _fit(self, views: Views) -> Fitted:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.mixture import GaussianMixture

        self._require(self.components > 0, "at least one component")
        rows = _training_rows(views, self.name).astype(np.float64)
        mixture = GaussianMixture(
            min(self.components, len(rows)),
            reg_covar=1e-4 * rows.var(0).mean() or 1.0,
            random_state=self.seed,
        )
        # Any mixture gives a valid score, since scores are calibrated afterwards.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            mixture.fit(rows)
        whiten = torch.from_numpy(mixture.precisions_cholesky_)
        log_peak = whiten.diagonal(0, 1, 2).log().sum(1) - rows.shape[1] / 2 * math.log(math.tau)
        return {
            "means": torch.from_numpy(mixture.means_).float(),
            "whiten": whiten.float(),
            "log_peak": log_peak + torch.from_numpy(mixture.weights_).log(),
        }

    def _score(self, views: Views, fitted: Fitted) -> Tensor:
        squares = [
            ((views.features - mean) @ whiten).square_().sum(1)
            for mean, whiten in zip(fitted["means"], fitted["whiten"], strict=True)
        ]
        return -(fitted["log_peak"] - torch.stack(squares, 1) / 2).logsumexp(1)
