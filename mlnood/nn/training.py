"""Training concept heads from labels: on frozen features, or together with their backbones."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from tqdm import tqdm

from mlnood.baselines.live import evaluating
from mlnood.checks import check_count, check_number
from mlnood.data import Table
from mlnood.errors import DataError, SettingError
from mlnood.logic import Rules
from mlnood.mln import MLN
from mlnood.nn.batches import Batches, device_of, seeded
from mlnood.nn.labels import UNKNOWN, Labeller, default_target
from mlnood.nn.network import ConceptNetwork, assign
from mlnood.nn.pooling import Pool, pooled

Labels = dict[str, Tensor]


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
    backbones, reads = assign(rules, backbone)
    loss = _Loss(rules, rule_loss)
    inliers = Batches(data, batch_size, target, shuffle=not frozen)
    others = None if outliers is None else Batches(outliers, batch_size, shuffle=not frozen)
    if inliers.count is None and not frozen:
        raise SettingError("training end to end needs data with a length, to plan its steps")
    if others is not None and not loss.asserted:
        raise SettingError(
            "outliers train a concept that the rules assert: add the lines "
            "`concept is_known` and `is_known` to them"
        )
    with seeded(seed, device_of(backbones[0], torch.device("cpu"))), torch.enable_grad():
        if inliers.labels:  # all at hand, so that a mistake is found at once, with its row
            loss.labels(inliers.labels, torch.device("cpu"))
            loss.check_seen()
        stream = iter(inliers)
        first = next(stream)
        loss.check_start(first[1], others is not None)
        device = device_of(backbones[0], first[0].device)
        with torch.no_grad(), evaluating(nn.ModuleList(backbones)):
            widths = [pooled(each(first[0][:2].to(device)), pool).shape[1] for each in backbones]
        backbones = backbones if frozen else copy.deepcopy(backbones)
        network = ConceptNetwork(rules, backbones, reads, widths, target, pool).to(device)
        if frozen:
            _fit_heads(network, loss, chain([first], stream), inliers.count, others)
        else:
            # Pretrained weights are lost at the rate that suits a new network.
            peak = lr or min(getattr(each, "rate", 1e-3) for each in backbones)
            _fit_all(network, loss, inliers, others, augment or (lambda x: x), epochs, peak)
    return network


class RuleLoss:
    """The mean expected reading of a batch of outputs: a loss that needs no labels.

    Rules whose weights are still to be learned count once.
    """

    def __init__(self, rules: Rules) -> None:
        self._mln = MLN(rules.with_weights(1.0 if r.weight is None else r.weight for r in rules))

    def __call__(self, outputs: Mapping[str, Tensor]) -> Tensor:
        return self._mln.score(outputs, "expected").mean().float()


class _Loss:
    """Each concept's cross-entropy where its label is known, and the rules' loss."""

    def __init__(self, rules: Rules, weight: float) -> None:
        self._rules, self._weight = rules, weight
        self._labeller, self._rule_loss = Labeller(rules), RuleLoss(rules)
        self._known: Counter[str] = Counter()
        self.asserted = self._labeller.constants()

    def labels(self, columns: Mapping[str, Any], device: torch.device) -> Labels:
        labels = self._labeller(Table(columns))
        self._known.update(name for name, each in labels.items() if (each != UNKNOWN).any())
        return {name: each.to(device) for name, each in labels.items()}

    def check_start(self, columns: Mapping[str, Any], has_outliers: bool) -> None:
        if not columns:
            raise DataError("training needs labels: give (inputs, labels), or batches of those")
        for name in () if has_outliers else self.asserted:
            if not {name, f"{name}_labels"} & set(columns):
                raise SettingError(
                    f"the rules give '{name}' one value on every input, so there is nothing to "
                    "tell it from: pass outliers, or labels for it"
                )

    def check_seen(self) -> None:
        for concept in self._rules.concepts:
            if not self._known[concept.name] and not self._weight:
                raise DataError(
                    f"'{concept.name}' has no labels, and the rules determine none from the "
                    "others: label it, or add rules that give its value"
                )

    def __call__(self, logits: Mapping[str, Tensor], labels: Labels) -> Tensor:
        """Rows of `logits` past those of `labels` are outliers."""
        inliers, terms = {}, []
        for concept in self._rules.concepts:
            column, known = f"{concept.name}_logits", labels[concept.name]
            inliers[column], rest = logits[column][: len(known)], logits[column][len(known) :]
            scores = inliers[column]
            scores = torch.stack([0 * scores, scores], -1) if concept.boolean else scores
            each = cross_entropy(
                scores.flatten(0, -2), known.flatten(), ignore_index=UNKNOWN, reduction="sum"
            )
            terms.append(each / known.numel())
            if len(rest) and concept.name in self.asserted:
                opposite = torch.full_like(rest, 1 - self.asserted[concept.name])
                terms.append(binary_cross_entropy_with_logits(rest, opposite))
        if self._weight:
            terms.append(self._weight * self._rule_loss(inliers))
        return torch.stack(terms).sum()

    def sees_outliers(self, network: ConceptNetwork) -> set[int]:
        """The backbones under the asserted concepts."""
        pairs = zip(self._rules.concepts, network.reads, strict=True)
        return {read for concept, read in pairs if concept.name in self.asserted}


def _fit_all(
    network: ConceptNetwork,
    loss: _Loss,
    inliers: Batches,
    outliers: Batches | None,
    augment: Callable[[Tensor], Tensor],
    epochs: int,
    lr: float,
) -> None:
    device, steps = device_of(network, torch.device("cpu")), epochs * (inliers.count or 1)
    optimiser = torch.optim.AdamW(network.parameters(), lr, weight_decay=0.05, fused=True)
    warm = max(steps // 5, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / warm, (steps - step) / max(steps - warm, 1))
    )
    mixed = loss.sees_outliers(network)
    others = None if outliers is None else _endless(outliers)
    network.train()
    with tqdm(desc="training", total=steps, leave=False, disable=None) as progress:
        for _ in range(epochs):
            for x, columns in inliers:
                # In one batch, or batch normalisation would give the outliers away.
                both = x.to(device)
                both = augment(torch.cat([both, next(others).to(both)]) if others else both)
                features = [
                    network.embed(index, both if index in mixed else both[: len(x)])
                    for index in range(len(network.backbones))
                ]
                optimiser.zero_grad()
                value = loss(network.logits(features), loss.labels(columns, device))
                value.backward()
                optimiser.step()
                schedule.step()
                progress.update()
            loss.check_seen()
            if not value.isfinite():
                raise DataError("the loss is not finite: look for NaN in the inputs, or lower lr")
    optimiser.zero_grad()
    network.eval()


def _endless(batches: Batches) -> Iterator[Tensor]:
    while True:
        yield from (inputs for inputs, _ in batches)


def _fit_heads(
    network: ConceptNetwork,
    loss: _Loss,
    inliers: Iterator[tuple[Tensor, dict[str, Any]]],
    count: int | None,
    outliers: Batches | None,
) -> None:
    """Logistic regression, with a standard normal prior on the weights of scaled features."""
    device, mixed = device_of(network, torch.device("cpu")), loss.sees_outliers(network)
    blocks: list[list[Tensor]] = [[] for _ in network.backbones]
    batches = []
    with torch.no_grad(), evaluating(network):
        for x, columns in tqdm(inliers, "features", count, False, disable=None):
            batches.append(loss.labels(columns, device))
            for index, block in enumerate(blocks):
                block.append(network.embed(index, x.to(device)).clone())
        loss.check_seen()
        for x, _ in outliers.progress("outliers") if outliers else ():
            for index in mixed:
                blocks[index].append(network.embed(index, x.to(device)).clone())
    labels = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    rows = len(labels[network.target])
    features, centres, scales = zip(*(_standardised(block, rows) for block in blocks), strict=True)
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
        for head, read in zip(heads, network.reads, strict=True):
            head.weight /= scales[read]
            head.bias -= head.weight @ centres[read]


def _standardised(block: list[Tensor], inliers: int) -> tuple[Tensor, Tensor, Tensor]:
    """One scale for all features, so that nearly dead ones are not blown up."""
    features = torch.cat(block)
    block.clear()
    variance, centre = torch.var_mean(features[:inliers], 0, correction=0)
    scale = variance.mean().sqrt().clamp_min(1e-12)
    if not features.sum().isfinite():
        raise DataError("the backbone's features hold NaN or infinity")
    return features.sub_(centre).div_(scale), centre, scale
