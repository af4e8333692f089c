"""What training minimises: each head's misfit to its labels, and the rules' expected reading."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from mlnood.data import Table
from mlnood.errors import DataError, SettingError
from mlnood.logic import Rules
from mlnood.mln import MLN
from mlnood.nn.heads import given_names, predicted_by
from mlnood.nn.labels import UNKNOWN, Labeller, is_labelled
from mlnood.nn.network import ConceptNetwork
from mlnood.schema import Number

Labels = dict[str, Tensor]


class RuleLoss:
    """The mean expected reading of a batch of outputs: a loss that needs no labels.

    Rules whose weights are still to be learned count once.
    """

    def __init__(self, rules: Rules) -> None:
        self._mln = MLN(rules.with_weights(1.0 if r.weight is None else r.weight for r in rules))

    def __call__(self, outputs: Mapping[str, Tensor]) -> Tensor:
        return self._mln.score(outputs, "expected").mean().float()


class TrainingLoss:
    """Each head's misfit where its label is known, and `rule_weight` times `RuleLoss`.

    `names` are those that have a head, if not all do.
    """

    def __init__(
        self, rules: Rules, rule_weight: float, names: Collection[str] | None = None
    ) -> None:
        self._predicted = [e for e in predicted_by(rules) if names is None or e.name in names]
        if rule_weight and given_names(rules):
            raise SettingError(
                "rule_loss cannot read what is given; in a loop of your own, RuleLoss can"
            )
        self._rule_weight = rule_weight
        self._rule_loss = RuleLoss(rules) if rule_weight else None
        self._labeller = Labeller(rules)
        self._labelled: set[str] = set()  # the names for which some row has had a label
        constants = self._labeller.constants()
        # The value of each concept that the rules settle with no evidence.
        self.asserted = {e.name: constants[e.name] for e in self._predicted if e.name in constants}

    def labels(self, columns: Mapping[str, Any], device: torch.device) -> Labels:
        """A batch's labels, with those that the rules determine."""
        labels = self._labeller(Table(columns))
        self._labelled.update(name for name, each in labels.items() if is_labelled(each).any())
        return {name: each.to(device) for name, each in labels.items()}

    def check_first_batch(self, columns: Mapping[str, Any], has_outliers: bool) -> None:
        if not columns:
            raise DataError("training needs labels: give (inputs, labels), or batches of those")
        labelled = {name.removesuffix("_labels") for name in columns}
        check_asserted(self.asserted, has_outliers, judged_otherwise=labelled)

    def check_all_labelled(self) -> None:
        """Call it once `labels` has seen every row."""
        for each in self._predicted:
            if each.name in self._labelled:
                continue
            if isinstance(each, Number):
                raise DataError(f"the number '{each.name}' has no labels")
            if not self._rule_weight:
                raise DataError(
                    f"'{each.name}' has no labels, and the rules determine none from the "
                    "others: label it, or add rules that give its value"
                )

    def __call__(
        self, network: ConceptNetwork, outputs: Mapping[str, Tensor], labels: Labels
    ) -> Tensor:
        """Rows of `outputs` past those of `labels` are outliers."""
        rows = len(labels[network.target])
        of_inliers = {name: column[:rows] for name, column in outputs.items()}
        terms = []
        for each, head in zip(self._predicted, network.heads, strict=True):
            if isinstance(each, Number):
                errors = errors_of(of_inliers[each.name], labels[each.name]) / head.scale
                terms.append(errors.square().mean() / 2)
                continue
            column = f"{each.name}_logits"
            terms.append(_cross_entropy(of_inliers[column], labels[each.name], each.boolean))
            of_outliers = outputs[column][rows:]
            if len(of_outliers) and each.name in self.asserted:
                opposite = torch.full_like(of_outliers, 1 - self.asserted[each.name])
                terms.append(binary_cross_entropy_with_logits(of_outliers, opposite))
        if self._rule_loss is not None:
            terms.append(self._rule_weight * self._rule_loss(of_inliers))
        return torch.stack(terms).sum()


def check_asserted(
    asserted: Collection[str], has_outliers: bool, judged_otherwise: Collection[str]
) -> None:
    """Outliers serve only a concept that the rules assert, and such a concept needs them."""
    if has_outliers and not asserted:
        raise SettingError(
            "outliers train a concept that the rules assert: add the lines "
            "`concept is_known` and `is_known` to them"
        )
    for name in asserted:
        if not has_outliers and name not in judged_otherwise:
            raise SettingError(
                f"the rules give '{name}' one value on every input, so there is nothing to "
                "tell it from: pass outliers, or labels for it"
            )


def errors_of(values: Tensor, labels: Tensor) -> Tensor:
    """Of a number's predictions; zero where there is no label."""
    known = is_labelled(labels)
    return known * (values - labels.nan_to_num().to(values.dtype))


def joined_labels(batches: Sequence[Labels]) -> Labels:
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def _cross_entropy(logits: Tensor, labels: Tensor, boolean: bool) -> Tensor:
    """The mean over all cells, of which the unlabelled add nothing."""
    if boolean:
        logits = torch.stack([0 * logits, logits], -1)
    by_cell = logits.flatten(0, -2)
    total = cross_entropy(by_cell, labels.flatten(), ignore_index=UNKNOWN, reduction="sum")
    return total / labels.numel()
