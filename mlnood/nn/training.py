"""Training concept heads from labels: on frozen features, or together with their backbones."""

import copy
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from mlnood.baselines.live import evaluating
from mlnood.checks import check_count, check_number
from mlnood.errors import SettingError
from mlnood.logic import Rules
from mlnood.nn.batches import Batches, device_of, seeded
from mlnood.nn.end_to_end import fit_end_to_end
from mlnood.nn.frozen import fit_heads
from mlnood.nn.heads import choose_target
from mlnood.nn.losses import TrainingLoss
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
    """A network for the rules' concepts and numbers, on the backbone's device.

    backbone: one module that gives features, or one for each head. It is left as it is.
    data: a DataLoader or Dataset of (input, labels), or a pair of arrays. Labels are a dict by
        name, or those of `target` alone; the rules supply those that they determine.
    frozen: fit only the heads, by L-BFGS, after one pass; otherwise train a copy of the
        backbone too, for `epochs`, with AdamW at a peak rate `lr`, on `augment(inputs)`.
    outliers: inputs on which a concept that the rules assert, such as `is_sign`, is false.
    rule_loss: the weight in the loss of `RuleLoss`.
    """
    check_count("epochs", epochs)
    check_number("rule_loss", rule_loss, at_least=0)
    if lr is not None:
        check_number("lr", lr, above=0)
    target = choose_target(rules, target).name
    backbones, backbone_of = assign_backbones(rules, backbone)
    if not frozen and any(getattr(each, "precision", None) == "auto" for each in backbones):
        raise SettingError("small steps are lost in bfloat16: fine-tune with precision='float32'")
    loss = TrainingLoss(rules, rule_loss)
    inliers = Batches(data, batch_size, target, shuffle=not frozen)
    if outliers is not None:
        outliers = Batches(outliers, batch_size, shuffle=not frozen, bits=inliers.bits)
    if inliers.count is None and not frozen:
        raise SettingError("training end to end needs data with a length, to plan its steps")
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
        network.bits = inliers.bits
        if frozen:
            batches = chain([(first_inputs, first_labels)], stream)  # a stream has only one pass
            progress = tqdm(batches, "features", inliers.count, leave=False, disable=None)
            fit_heads(network, loss, progress, outliers)
        else:
            # Pretrained weights are lost at the rate that suits a new network.
            peak_lr = lr or min(getattr(each, "peak_lr", 1e-3) for each in backbones)
            fit_end_to_end(network, loss, inliers, outliers, augment, epochs, peak_lr)
    return network


def _feature_widths(backbones: list[nn.Module], inputs: Tensor, pool: Pool) -> list[int]:
    with torch.no_grad(), evaluating(nn.ModuleList(backbones)):
        return [pooled(backbone(inputs), pool).shape[1] for backbone in backbones]
