"""Training a network's heads together with its backbones."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from mlnood.errors import DataError
from mlnood.nn.batches import Batches, device_of
from mlnood.nn.heads import NumberHead
from mlnood.nn.labels import is_labelled
from mlnood.nn.losses import Labels, TrainingLoss, errors_of, joined_labels
from mlnood.nn.network import ConceptNetwork


def fit_end_to_end(
    network: ConceptNetwork,
    loss: TrainingLoss,
    inliers: Batches,
    outliers: Batches | None,
    augment: Callable[[Tensor], Tensor] | None,
    epochs: int,
    peak_lr: float,
) -> None:
    device = device_of(network)
    steps = epochs * (inliers.count or 1)
    optimiser = torch.optim.AdamW(network.parameters(), peak_lr, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, partial(_share_of_peak, steps=steps))
    sees_outliers = {network.backbone_of[name] for name in loss.asserted}
    outlier_inputs = None if outliers is None else _endless(outliers)

    def features_of(inputs: Tensor) -> list[Tensor]:
        rows = len(inputs)
        if outlier_inputs is not None:
            # In one batch, or batch normalisation would give the outliers away.
            inputs = torch.cat([inputs, next(outlier_inputs).to(inputs)])
        if augment is not None:
            inputs = augment(inputs)
        return [
            network.embed(backbone, inputs if backbone in sees_outliers else inputs[:rows])
            for backbone in range(len(network.backbones))
        ]

    _adopt_units(network, loss, inliers)
    network.train()
    with tqdm(desc="training", total=steps, leave=False, disable=None) as progress:
        for _ in range(epochs):
            errors = _Errors(network.number_heads)
            for inputs, columns in inliers:
                outputs = network.columns(features_of(inputs.to(device)))
                labels = loss.labels(columns, device)
                errors.add(outputs, labels)
                value = loss(network, outputs, labels)
                optimiser.zero_grad()
                value.backward()
                optimiser.step()
                schedule.step()
                progress.update()
            loss.check_all_labelled()
            if not value.isfinite():
                raise DataError("the loss is not finite: look for NaN in the inputs, or lower lr")
            errors.set_stds()
    optimiser.zero_grad()
    network.eval()


def _adopt_units(network: ConceptNetwork, loss: TrainingLoss, inliers: Batches) -> None:
    """Unless the labels are all at hand, this takes a pass over the data."""
    if not network.number_heads:
        return
    batches = [inliers.labels] if inliers.labels else (columns for _, columns in inliers)
    labels = joined_labels([loss.labels(columns, torch.device("cpu")) for columns in batches])
    loss.check_all_labelled()
    for head in network.number_heads:
        head.adopt_units(labels[head.name])


class _Errors:
    """The squared errors of the numbers in one epoch, each taken before its batch is learned."""

    def __init__(self, heads: list[NumberHead]) -> None:
        self._heads = heads
        self._squares = {head.name: torch.zeros_like(head.std) for head in heads}
        self._counts = {head.name: torch.zeros_like(head.std) for head in heads}

    @torch.no_grad()
    def add(self, outputs: Mapping[str, Tensor], labels: Labels) -> None:
        for name in self._squares:
            of_inliers = outputs[name][: len(labels[name])]
            self._squares[name] += errors_of(of_inliers, labels[name]).square().sum()
            self._counts[name] += is_labelled(labels[name]).sum()

    def set_stds(self) -> None:
        for head in self._heads:
            head.std.copy_((self._squares[head.name] / self._counts[head.name]).sqrt())


def _share_of_peak(step: int, steps: int) -> float:
    """The learning rate rises for a fifth of the steps, and then falls to zero."""
    warmup = max(steps // 5, 1)
    rising = (step + 1) / warmup
    falling = (steps - step) / max(steps - warmup, 1)
    return min(rising, falling)


def _endless(batches: Batches) -> Iterator[Tensor]:
    while True:
        yield from (inputs for inputs, _ in batches)
