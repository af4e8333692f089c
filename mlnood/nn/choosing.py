"""Choosing how each concept is judged, so that concepts can disagree, and fitting it so.

A layer that is fitted to labels is the most accurate judge. But if those labels follow from the
target's, it learns to echo the target, and then no rule is ever broken. Such a concept is judged by
words, which the labels only sharpen.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mlnood.data import Table
from mlnood.nn.batches import Batches, seeded
from mlnood.nn.frozen import fit_heads
from mlnood.nn.labels import Labeller, is_labelled, read_labels
from mlnood.nn.losses import TrainingLoss, check_asserted
from mlnood.nn.network import ConceptNetwork
from mlnood.nn.sharpening import Layer, are_useful, entropy, sharpened
from mlnood.nn.words import Words
from mlnood.schema import Concept, Number

WORDS, SHARPENED_WORDS, LABELS = "words", "sharpened words", "labels"

_FOLLOWS = 0.1  # labels follow from the target's if those leave less than this share of entropy


class Judged(NamedTuple):
    network: ConceptNetwork
    by: dict[str, str]  # for each head: WORDS, SHARPENED_WORDS or LABELS


class Chooser:
    """Holds the labels, given and derived. It finds mistakes in them before any picture is read."""

    def __init__(
        self, words: Words, columns: Mapping[str, Any], rows: int, has_outliers: bool
    ) -> None:
        self._words = words
        # With no labels at all, a column of gaps still says how many rows there are.
        self.columns = dict(columns) or {f"{words.target.name}_labels": np.full(rows, "")}
        table = Table(self.columns)
        labeller = Labeller(words.rules)
        self.labels = labeller(table)
        self._is_given = {
            each.name: bool(is_labelled(read_labels(table, each)).any()) for each in words.judged
        }
        asserted = labeller.constants()
        self._against_outliers = asserted if has_outliers else {}
        have_words_or_labels = [
            each.name
            for each in words.judged
            if not words.why_not(each) or self._is_given[each.name]
        ]
        check_asserted(asserted, has_outliers, judged_otherwise=have_words_or_labels)
        for each in words.judged:
            if not is_labelled(self.labels[each.name]).any():
                words.check_can_judge(each)
        self._layers = {
            each.name: words.layer(each) for each in words.judged if self._asks_words(each)
        }

    @property
    def learns_from_labels(self) -> bool:
        """If so, the pictures that it is fitted to are too familiar to calibrate a detector."""
        return any(self._has_labels_to_tell_apart(each) for each in self._words.judged)

    def fit(self, features: Tensor, rows: Tensor, of_outliers: Tensor | None) -> Judged:
        """To the `rows` of the pictures' features."""
        words, features = self._words, features[rows]
        network = words.blank_network()
        by = dict.fromkeys((each.name for each in words.judged), LABELS)
        for name, layer in self._layers.items():
            labels = self.labels[name][rows]
            known = is_labelled(labels)
            seen, labels = features[known, words.columns_of(name)], labels[known]
            if not len(labels):
                words.set_head(network, name, layer)
                by[name] = WORDS
            elif words.questions[name].has_own_words or are_useful(layer, seen, labels):
                words.set_head(network, name, sharpened(layer, seen, labels))
                by[name] = SHARPENED_WORDS
        if names := [name for name in by if by[name] == LABELS]:
            columns = dict(Table(self.columns).take(rows))
            self._fit_to_labels(network, names, features, columns, of_outliers)
        return Judged(network, by)

    def _has_labels_to_tell_apart(self, judged: Concept | Number) -> bool:
        labels = self.labels[judged.name]
        distinct = labels[is_labelled(labels)].unique()
        return len(distinct) > 1 or judged.name in self._against_outliers

    def _asks_words(self, judged: Concept | Number) -> bool:
        name, target = judged.name, self._words.target
        if self._words.why_not(judged) or name in self._against_outliers:
            return False
        if not (self._is_given[name] and self._has_labels_to_tell_apart(judged)):
            return True
        if judged == target or isinstance(target, Number) or target.domains:
            return False
        return _are_determined(self.labels[name], self.labels[target.name])

    def _fit_to_labels(
        self,
        network: ConceptNetwork,
        names: list[str],
        features: Tensor,
        columns: dict[str, Any],
        of_outliers: Tensor | None,
    ) -> None:
        words = self._words
        views = [_Columns(words.columns_of(name)) for name in names]
        widths = [view(features).shape[1] for view in views]
        view_of = {name: place for place, name in enumerate(names)}
        probes = ConceptNetwork(words.rules, views, view_of, widths, words.target.name)
        loss = TrainingLoss(words.rules, rule_weight=0, names=names)
        outliers = None if of_outliers is None else Batches(of_outliers, len(of_outliers))
        with seeded(0), torch.enable_grad():
            fit_heads(probes, loss, [(features, columns)], outliers)
        for probe in probes.heads:
            words.set_head(network, probe.name, Layer(probe.weight, probe.bias))
            for name, units in probe.named_buffers():  # of a number
                network.head(probe.name).get_buffer(name).copy_(units)


class _Columns(nn.Module):
    def __init__(self, columns: slice) -> None:
        super().__init__()
        self.columns = columns

    def forward(self, features: Tensor) -> Tensor:
        return features[:, self.columns]


def _are_determined(labels: Tensor, of_target: Tensor) -> bool:
    """Whether the target's labels all but determine these."""
    known = is_labelled(labels) & is_labelled(of_target)
    if not known.any():
        return False
    labels, of_target = labels[known], of_target[known]
    left = entropy(torch.stack([labels, of_target], 1)) - entropy(of_target)
    return left <= _FOLLOWS * entropy(labels)
