"""Training concept heads from labels: on frozen features, or together with their backbones."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from mlnood.baselines.live import evaluating
from mlnood.checks import check_count, check_number
from mlnood.errors import DataError, SettingError
from mlnood.logic import Rules
from mlnood.nn.batches import Batch, Batches, device_of, seeded
from mlnood.nn.labels import default_target
from mlnood.nn.losses import Labels, TrainingLoss
from mlnood.nn.network import ConceptNetwork, assign_backbones
from mlnood.nn.pooling import Pool, pooled


def train(
    rules: Rules,
    backbone: nn.Module | Mapping[str, nn.Module],
    data: Any,
    *,
    frozen: bool = False,
    outliers: Any = None,
    rule_loss: float = 0.0,
    target: str | None = None,
    pool: Pool = None,
    augment: Callable[[Tensor], Tensor] | None = None,
    epochs: int = 10,
    lr: float | None = None,
    batch_size: int = 64,
    seed: int = 0,
) -> ConceptNetwork:
    """A network for the rules' concepts, on the backbone's device. `backbone` is left as it is.

    backbone: one module that gives features, or one for each concept.
    data: a DataLoader or Dataset of (input, labels), or a pair of arrays. Labels are a dict by
        concept, or those of `target` alone; the rules supply those that they determine.
    frozen: fit only the heads, by L-BFGS, after one pass; otherwise train a copy of the
        backbone too, for `epochs`, with AdamW at a peak rate `lr`, on `augment(inputs)`.
    outliers: inputs on which a concept that the rules assert, such as `is_sign`, is false.
    rule_loss: the weight in the loss of `RuleLoss`.
    """
    check_count("epochs", epochs)
    check_number("rule_loss", rule_loss, at_least=0)
    if lr is not None:
        check_number("lr", lr, above=0)
    target = (default_target(rules) if target is None else rules.concept(target)).name
    backbones, backbone_of = assign_backbones(rules, backbone)
    loss = TrainingLoss(rules, rule_loss)
    inliers = Batches(data, batch_size, target, shuffle=not frozen)
    if outliers is not None:
        outliers = Batches(outliers, batch_size, shuffle=not frozen)
    if inliers.count is None and not frozen:
        raise SettingError("training end to end needs data with a length, to plan its steps")
    if outliers is not None and not loss.asserted:
        raise SettingError(
            "outliers train a concept that the rules assert: add the lines "
            "`concept is_known` and `is_known` to them"
        )
    with seeded(seed, device_of(backbones[0])), torch.enable_grad():
        if inliers.labels:  # all at hand, so that a mistake is found at once, with its row
            loss.labels(inliers.labels, torch.device("cpu"))
            loss.check_all_labelled()
        stream = iter(inliers)
        first_inputs, first_labels = next(stream)
        loss.check_first_batch(first_labels, has_outliers=outliers is not None)
        device = device_of(backbones[0], first_inputs.device)
        widths = _feature_widths(backbones, first_inputs[:2].to(device), pool)
        if not frozen:
            backbones = copy.deepcopy(backbones)
        network = ConceptNetwork(rules, backbones, backbone_of, widths, target, pool).to(device)
        if frozen:
            batches = chain([(first_inputs, first_labels)], stream)  # a stream has only one pass
            progress = tqdm(batches, "features", inliers.count, leave=False, disable=None)
            _fit_heads(network, loss, progress, outliers)
        else:
            # Pretrained weights are lost at the rate that suits a new network.
            peak_lr = lr or min(getattr(each, "peak_lr", 1e-3) for each in backbones)
            _fit_end_to_end(network, loss, inliers, outliers, augment, epochs, peak_lr)
    return network


def _feature_widths(backbones: list[nn.Module], inputs: Tensor, pool: Pool) -> list[int]:
    with torch.no_grad(), evaluating(nn.ModuleList(backbones)):
        return [pooled(backbone(inputs), pool).shape[1] for backbone in backbones]


def _fit_end_to_end(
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
    sees_outliers = network.backbones_under(loss.asserted)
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

    network.train()
    with tqdm(desc="training", total=steps, leave=False, disable=None) as progress:
        for _ in range(epochs):
            for inputs, columns in inliers:
                outputs = network.logits(features_of(inputs.to(device)))
                value = loss(outputs, loss.labels(columns, device))
                optimiser.zero_grad()
                value.backward()
                optimiser.step()
                schedule.step()
                progress.update()
            loss.check_all_labelled()
            if not value.isfinite():
                raise DataError("the loss is not finite: look for NaN in the inputs, or lower lr")
    optimiser.zero_grad()
    network.eval()


def _share_of_peak(step: int, steps: int) -> float:
    """The learning rate rises for a fifth of the steps, and then falls to zero."""
    warmup = max(steps // 5, 1)
    rising = (step + 1) / warmup
    falling = (steps - step) / max(steps - warmup, 1)
    return min(rising, falling)


def _endless(batches: Batches) -> Iterator[Tensor]:
    while True:
        yield from (inputs for inputs, _ in batches)


def _fit_heads(
    network: ConceptNetwork, loss: TrainingLoss, inliers: Iterable[Batch], outliers: Batches | None
) -> None:
    """Logistic regression, with a standard normal prior on the weights of scaled features."""
    pieces, labels = _features_and_labels(network, loss, inliers, outliers)
    rows = len(labels[network.target])
    standardised = [_standardised(of_backbone, rows) for of_backbone in pieces]
    features = [each.features for each in standardised]
    heads: Sequence[Any] = list(network.heads)
    optimiser = torch.optim.LBFGS(
        network.heads.parameters(),
        max_iter=500,
        tolerance_grad=1e-4,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def objective() -> Tensor:
        optimiser.zero_grad()
        prior = sum(head.weight.square().sum() for head in heads) / (2 * rows)
        value = loss(network.logits(features), labels) + prior
        value.backward()
        return value

    optimiser.step(objective)
    optimiser.zero_grad()
    with torch.no_grad():  # the heads absorb the standardisation
        for head, backbone in zip(heads, network.backbone_of, strict=True):
            head.weight /= standardised[backbone].scale
            head.bias -= head.weight @ standardised[backbone].centre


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
                for backbone in network.backbones_under(loss.asserted):
                    pieces[backbone].append(network.embed(backbone, inputs.to(device)).clone())
    return pieces, {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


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
