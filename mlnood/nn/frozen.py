"""Fitting a network's heads to the features of backbones that stay as they are."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from mlnood.baselines.live import evaluating
from mlnood.errors import DataError
from mlnood.nn.batches import Batch, Batches, device_of
from mlnood.nn.heads import NumberHead
from mlnood.nn.labels import is_labelled
from mlnood.nn.losses import Labels, TrainingLoss, errors_of, joined_labels
from mlnood.nn.network import ConceptNetwork


def fit_heads(
    network: ConceptNetwork, loss: TrainingLoss, inliers: Iterable[Batch], outliers: Batches | None
) -> None:
    """Regression, logistic or linear, with a standard normal prior for the scaled features."""
    pieces, labels = _features_and_labels(network, loss, inliers, outliers)
    rows = len(labels[network.target])
    standardised = [_standardised(of_backbone, rows) for of_backbone in pieces]
    features = [each.features for each in standardised]
    for head in network.number_heads:
        head.adopt_units(labels[head.name])
    optimiser = torch.optim.LBFGS(
        network.heads.parameters(),
        max_iter=500,
        tolerance_grad=1e-4,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def objective() -> Tensor:
        optimiser.zero_grad()
        prior = sum(head.weight.square().sum() for head in network.heads) / (2 * rows)
        value = loss(network, network.columns(features), labels) + prior
        value.backward()
        return value

    optimiser.step(objective)
    optimiser.zero_grad()
    with torch.no_grad():
        for head in network.number_heads:
            of_inliers = features[network.backbone_of[head.name]][:rows]
            head.std.copy_(_error_on_new_rows(head, of_inliers, labels[head.name]))
        for head in network.heads:  # they absorb the standardisation
            _, centre, scale = standardised[network.backbone_of[head.name]]
            head.weight /= scale
            head.bias -= head.weight @ centre


def _error_on_new_rows(head: NumberHead, features: Tensor, labels: Tensor) -> Tensor:
    """The root mean square, by generalised cross-validation (Golub, Heath and Wahba, 1979).

    The error on the fitted rows is too small by the share of them that the fit uses up.
    """
    known = is_labelled(labels)
    errors = errors_of(head.columns(features)[head.name], labels)[known]
    features = features[known.reshape(len(known), -1).any(1)]
    eigenvalues = torch.linalg.eigvalsh((features.T @ features).cpu().double()).clamp(min=0)
    ridge = head.out_features  # the loss is a mean over the cells, and the prior a sum
    parameters = 1 + (eigenvalues / (eigenvalues + ridge)).sum().item()
    rows_to_spare = max(len(features) - parameters, 0.5)
    return errors.square().mean().sqrt() * len(features) / rows_to_spare


@torch.no_grad()
def _features_and_labels(
    network: ConceptNetwork, loss: TrainingLoss, inliers: Iterable[Batch], outliers: Batches | None
) -> tuple[list[list[Tensor]], Labels]:
    """Each backbone's features, batch by batch. Those of outliers come last, and have no labels."""
    device = device_of(network)
    pieces: list[list[Tensor]] = [[] for _ in network.backbones]
    batches = []
    with evaluating(network):
        for inputs, columns in inliers:
            batches.append(loss.labels(columns, device))
            for backbone, of_backbone in enumerate(pieces):
                of_backbone.append(network.embed(backbone, inputs.to(device)).clone())
        loss.check_all_labelled()
        if outliers is not None:
            for inputs, _ in outliers.progress("outliers"):
                for backbone in {network.backbone_of[name] for name in loss.asserted}:
                    pieces[backbone].append(network.embed(backbone, inputs.to(device)).clone())
    return pieces, joined_labels(batches)


class _Standardised(NamedTuple):
    features: Tensor
    centre: Tensor
    scale: Tensor  # one for all features, so that nearly dead ones are not blown up


def _standardised(pieces: list[Tensor], inliers: int) -> _Standardised:
    """By the first `inliers` rows. It empties `pieces`, to free their memory."""
    features = torch.cat(pieces)
    pieces.clear()
    if not features.sum().isfinite():
        raise DataError("the backbone's features hold NaN or infinity")
    variance, centre = torch.var_mean(features[:inliers], 0, correction=0)
    scale = variance.mean().sqrt().clamp_min(1e-12)
    return _Standardised(features.sub_(centre).div_(scale), centre, scale)
