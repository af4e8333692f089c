"""The last layers of a concept network: logits for a concept, and a value for a number."""

from math import prod

import torch
from torch import Tensor, nn

from mlnood.checks import check_choice
from mlnood.errors import SettingError
from mlnood.logic import Rules
from mlnood.schema import Concept, Number


class ConceptHead(nn.Linear):
    def __init__(self, width: int, concept: Concept) -> None:
        shape = concept.shape if concept.boolean else (*concept.shape, len(concept.values))
        super().__init__(width, prod(shape))
        self.name = concept.name
        self._shape = shape

    def columns(self, features: Tensor) -> dict[str, Tensor]:
        return {f"{self.name}_logits": self(features).view(-1, *self._shape)}


class NumberHead(nn.Linear):
    """The layer works in units of the labels' `scale` about their `centre`, to learn any range.

    `std` is its typical error in the labels' own units, the same for every input.
    """

    centre: Tensor
    scale: Tensor
    std: Tensor

    def __init__(self, width: int, number: Number) -> None:
        super().__init__(width, prod(number.shape))
        self.name = number.name
        self._shape = number.shape
        self.register_buffer("centre", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("std", torch.ones(()))

    def columns(self, features: Tensor) -> dict[str, Tensor]:
        value = self.centre + self.scale * self(features).view(-1, *self._shape)
        return {self.name: value, f"{self.name}_std": self.std.expand_as(value)}

    def adopt_units(self, labels: Tensor) -> None:
        """Until it is trained, it errs by as much as the labels vary. NaN is no label."""
        known = labels[~labels.isnan()].double()
        deviation, mean = torch.std_mean(known, correction=0)
        self.centre.copy_(mean)
        self.scale.copy_(deviation if deviation > 0 else torch.ones(()))
        self.std.copy_(self.scale)


def new_head(width: int, predicted: Concept | Number) -> ConceptHead | NumberHead:
    if isinstance(predicted, Number):
        return NumberHead(width, predicted)
    return ConceptHead(width, predicted)


def predicted_by(rules: Rules) -> list[Concept | Number]:
    """What a network has heads for: the concepts and then the numbers, unless they are given."""
    rules.refuse_scenes()
    declared: list[Concept | Number] = [*rules.concepts, *rules.numbers]
    return [each for each in declared if not each.given]


def given_names(rules: Rules) -> set[str]:
    """What the rules may read, but no network predicts."""
    declared: list[Concept | Number] = [*rules.concepts, *rules.numbers]
    return {each.name for each in declared if each.given}


def choose_target(rules: Rules, name: str | None) -> Concept | Number:
    """By default the first of the concepts with the most values; with none, the first number."""
    predicted = {each.name: each for each in predicted_by(rules)}
    if not predicted:
        raise SettingError("the rules declare no concept or number for a network to predict")
    if name is not None:
        check_choice("target", str(name).casefold(), predicted)
        return predicted[name.casefold()]
    return max(predicted.values(), key=lambda each: len(getattr(each, "values", ())))
