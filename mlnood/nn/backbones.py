"""Backbones read pictures and can be saved. Here is a small one to train from scratch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from mlnood.errors import DataError
from mlnood.nn.batches import seeded


class Backbone(nn.Module, ABC):
    peak_lr: float  # the learning rate that suits it

    @abstractmethod
    def prepare(self, image: Image.Image) -> Tensor:
        """An RGB picture as one input."""

    @abstractmethod
    def state(self) -> dict[str, Any]: ...

    @classmethod
    @abstractmethod
    def from_state(cls, state: dict[str, Any]) -> Self: ...


class ConvNet(Backbone):
    """A small convolutional network for images (n, 1 or 3, height, width), in any units.

    Each 3 × 3 layer that widens the channels halves the resolution. The features are the last
    layer's means. With `grey` it is blind to colour. `size` is what `prepare` resizes to.
    """

    peak_lr = 1e-2

    def __init__(
        self,
        channels: Sequence[int] = (16, 32, 32, 64, 64, 128),
        *,
        grey: bool = False,
        size: int = 32,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.channels = list(channels)
        self.grey = grey
        self.size = size
        self.layers = nn.Sequential()
        with seeded(seed):
            for before, after in pairwise([1 if grey else 3, *channels]):
                stride = 2 if after > before and len(self.layers) else 1
                self.layers.append(nn.Conv2d(before, after, 3, stride, 1, bias=False))
                self.layers.extend([nn.BatchNorm2d(after), nn.ReLU(inplace=True)])
        self.layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        x = _as_image_batch(images).float()
        x = x.mean(1, keepdim=True) if self.grey else x.expand(-1, 3, -1, -1)
        # Standardising each image takes out exposure and contrast.
        x = functional.layer_norm(x, x.shape[1:])
        return self.layers(x.contiguous(memory_format=torch.channels_last)).mean((2, 3))

    def prepare(self, image: Image.Image) -> Tensor:
        small = image.resize((self.size, self.size), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(small)).permute(2, 0, 1)

    def state(self) -> dict[str, Any]:
        settings = {"channels": self.channels, "grey": self.grey, "size": self.size}
        return {"settings": settings, "weights": self.state_dict()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        backbone = cls(**state["settings"])
        backbone.load_state_dict(state["weights"])
        return backbone


def jitter(images: Tensor, amount: float = 0.1) -> Tensor:
    """Images turned, scaled and shifted at random, by up to about `amount`. Never mirrored."""
    angle, zoom, x, y = torch.empty(4, len(images), device=images.device).uniform_(-amount, amount)
    cos = (1 + zoom) * (2 * angle).cos()
    sin = (1 + zoom) * (2 * angle).sin()
    moves = torch.stack([cos, -sin, x, sin, cos, y], 1).view(-1, 2, 3)
    shape = _as_image_batch(images, channels=None).shape
    grid = functional.affine_grid(moves, list(shape), align_corners=False)
    return functional.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)


def _as_image_batch(images: Tensor, channels: tuple[int, ...] | None = (1, 3)) -> Tensor:
    if images.ndim != 4 or (channels and images.shape[1] not in channels):
        fix = "images[:, None]" if images.ndim == 3 else "images.permute(0, 3, 1, 2)"
        raise DataError(
            f"images have shape {tuple(images.shape)}, not (n, 1 or 3, height, width); try {fix}"
        )
    return images
