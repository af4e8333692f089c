"""The user's own measurements: a function from a picture to numbers, as part of a network.

It needs the picture at full size, so it runs in `prepare`. The network's input is then one flat
vector: the backbone's input, and after it the numbers.
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mlnood.display import listing
from mlnood.errors import DataError, did_you_mean
from mlnood.schema import Number

Measure = Callable[[Image.Image], Mapping[str, Any]]


class Measurements:
    """`function` gives a value for each of `numbers`. `shape` is that of the backbone's input."""

    def __init__(self, function: Measure, numbers: Sequence[Number], shape: Sequence[int]) -> None:
        self.function = function
        self.numbers = list(numbers)
        self.shape = list(shape)

    def appended(self, prepared: Tensor, image: Image.Image) -> Tensor:
        found = self.function(image)
        if not isinstance(found, Mapping):
            raise DataError(
                f"the measuring function must return numbers by name, such as "
                f"{{'{self.numbers[0].name}': 0.5}}, and not a {type(found).__name__}"
            )
        by_name = {str(name).casefold(): value for name, value in found.items()}
        values = [_value(number, by_name) for number in self.numbers]
        return torch.cat([prepared.flatten(), *values])

    def split(self, inputs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """A batch as the backbone's inputs, and the numbers' columns."""
        sizes = [prod(number.shape) for number in self.numbers]
        pictures, *blocks = inputs.split([prod(self.shape), *sizes], dim=1)
        columns = {
            number.name: block.reshape(-1, *number.shape)
            for number, block in zip(self.numbers, blocks, strict=True)
        }
        return pictures.unflatten(1, self.shape), columns


def _value(number: Number, found: dict[str, Any]) -> Tensor:
    if number.name not in found:
        raise DataError(
            f"the measuring function gave no '{number.name}', only {listing(found) or 'nothing'}"
            + did_you_mean(number.name, found)
        )
    value = np.asarray(found[number.name])
    is_finite = value.dtype.kind in "biuf" and np.isfinite(value).all()
    if not is_finite or value.shape != number.shape:
        wanted = f"finite numbers of shape {number.shape}" if number.shape else "a finite number"
        raise DataError(
            f"the measuring function gave {found[number.name]!r} for '{number.name}', not {wanted}"
        )
    return torch.tensor(value.ravel().tolist(), dtype=torch.float32)
