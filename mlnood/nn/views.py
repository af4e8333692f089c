"""What a concept looks at: the whole picture or a region, in colour or in grey."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from mlnood.nn.backbones import Backbone
from mlnood.nn.pretrained import Pretrained

Region = tuple[float, float, float, float]  # left, top, right, bottom, as shares of the picture
WHOLE: Region = (0, 0, 1, 1)


class View(NamedTuple):
    region: Region = WHOLE
    grey: bool = False

    def of(self, image: Image.Image) -> Image.Image:
        if self.region != WHOLE:
            left, right = _pixel_range(self.region[0], self.region[2], image.width)
            top, bottom = _pixel_range(self.region[1], self.region[3], image.height)
            image = image.crop((left, top, right, bottom))
        return image.convert("L").convert("RGB") if self.grey else image


def _pixel_range(start: float, end: float, size: int) -> tuple[int, int]:
    """At least one pixel."""
    first = min(round(start * size), size - 1)
    return first, max(round(end * size), first + 1)


class Viewer(Backbone):
    """A vision model that sees each of several views once. Their features stand side by side.

    An image-text model's features are unit vectors in the space that it shares with words.
    `projection` leads there, if the model has such a last layer.
    """

    def __init__(self, encoder: Pretrained, views: Sequence[View], projection: Tensor | None):
        super().__init__()
        self.peak_lr = encoder.peak_lr
        self.encoder = encoder
        self.views = list(views)
        self.projection = None if projection is None else nn.Parameter(projection.detach().clone())

    def forward(self, inputs: Tensor) -> Tensor:
        """From (n, views, 3, height, width)."""
        features = self.encoder(inputs.flatten(0, 1))
        if self.projection is not None:
            features = functional.linear(features, self.projection)
        if self.encoder.reads_text:
            features = functional.normalize(features, dim=1)
        return features.unflatten(0, (-1, len(self.views))).flatten(1)

    def prepare(self, image: Image.Image) -> Tensor:
        return torch.stack([self.encoder.prepare(view.of(image)) for view in self.views])

    def columns_of(self, view: View, width: int) -> slice:
        """Where a view's features are, among all `width` of them."""
        each, place = width // len(self.views), self.views.index(view)
        return slice(place * each, (place + 1) * each)

    def state(self) -> dict[str, Any]:
        return {"encoder": self.encoder.state(), "views": self.views, "projection": self.projection}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        views = [View(tuple(region), grey) for region, grey in state["views"]]
        return cls(Pretrained.from_state(state["encoder"]), views, state["projection"])
