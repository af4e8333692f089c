"""Correcting a concept's words by labelled pictures, with too little freedom to learn shortcuts.

Where every stop sign is red, a layer that is fitted freely to colour labels learns "red if it looks
like a stop sign". A temperature, a bias for each value and a small move of the weights cannot.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

# The standard deviations of normal priors that are centred on the words as they are.
_LOG_TEMPERATURE = 1.0
_BIAS = 3.0
# The weights' penalty stands against the mean loss, and not against the sum. So a thousand labels
# can pull them no further from the words than ten examples can.
_RIDGE = 1e-3

_USEFUL = 0.25  # the share of the labels' entropy that words must take away


class Layer(NamedTuple):
    """A row for each value, also for a Boolean concept."""

    weight: Tensor
    bias: Tensor

    def logits(self, features: Tensor) -> Tensor:
        return features @ self.weight.T + self.bias


def sharpened(words: Layer, features: Tensor, labels: Tensor, moves: bool = True) -> Layer:
    """With a fitted temperature and biases and, if it `moves`, slightly different weights."""
    words = Layer(words.weight.double(), words.bias.double())
    features = features.double()
    centre, rows = features.mean(0), len(labels)
    # Each is in units in which its penalty is half its square.
    log_temperature = torch.zeros((), dtype=torch.float64, requires_grad=True)
    bias = torch.zeros_like(words.bias, requires_grad=True)
    weight = torch.zeros_like(words.weight, requires_grad=moves)
    free = [log_temperature, bias, weight] if moves else [log_temperature, bias]

    def current() -> Layer:
        sharpness = (-_LOG_TEMPERATURE * log_temperature).exp()
        move = weight / (_RIDGE * rows) ** 0.5
        shift = _BIAS * bias - move @ centre
        return Layer(sharpness * words.weight + move, sharpness * words.bias + shift)

    optimiser = torch.optim.LBFGS(free, max_iter=200, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimiser.zero_grad()
        penalty = sum(each.square().sum() for each in free) / 2
        value = cross_entropy(current().logits(features), labels) + penalty / rows
        value.backward()
        return value

    with torch.enable_grad():
        optimiser.step(objective)
    return Layer(*(each.detach().float() for each in current()))


def are_useful(words: Layer, features: Tensor, labels: Tensor) -> bool:
    """By McFadden's R², with the weights as they are. Labels of one value cannot say no."""
    if len(labels.unique()) < 2:
        return True
    logits = sharpened(words, features, labels, moves=False).logits(features)
    return cross_entropy(logits, labels).item() <= (1 - _USEFUL) * entropy(labels)


def entropy(labels: Tensor) -> float:
    """Of one column of labels, or of several together."""
    counts = labels.unique(dim=0, return_counts=True)[1]
    return torch.special.entr(counts / len(labels)).sum().item()
