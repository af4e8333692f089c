"""Backbones that read pictures and can be saved: a small one to train, or a pretrained one."""

import hashlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from mlnood.errors import DataError, Error, FileError, import_extra
from mlnood.files import PathLike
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


class Pretrained(Backbone):
    """A Hugging Face vision model, by name or folder, with its own preprocessing.

    The features are the model's pooled output. If its checkpoint has none, they are the first
    token, or the mean of a feature map. Only safetensors are read, and no remote code is run.
    """

    peak_lr = 5e-5

    def __init__(self, name: PathLike) -> None:
        super().__init__()
        transformers = import_extra("transformers", "transformers")
        self.name = str(Path(name).resolve() if Path(name).is_dir() else name)
        if Path(self.name).is_absolute() and not Path(self.name).is_dir():
            raise FileError(f"the vision model {name} is not a folder")
        try:
            with seeded(0), _quiet(transformers.logging):
                self._processor = transformers.AutoImageProcessor.from_pretrained(
                    self.name, trust_remote_code=False
                )
                model, report = transformers.AutoModel.from_pretrained(
                    self.name,
                    trust_remote_code=False,
                    use_safetensors=True,
                    output_loading_info=True,
                )
        except Exception as error:  # the hub client, parsers and readers share no base class
            cause = str(error).strip().partition("\n")[0]
            raise FileError(f"cannot load the vision model {name}: {cause}") from error
        # Weights that a checkpoint lacks are left random, as ViT's pooler often is.
        self._missing_weights = set(report["missing_keys"])
        if lacking := sorted(key for key in self._missing_weights if "pooler" not in key):
            raise FileError(f"the checkpoint of {name} lacks weights, such as {lacking[0]}")
        self.model = getattr(model, "vision_model", model).float()
        self._loaded_fingerprint = self._fingerprint()

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images)
        if not self._missing_weights and output.get("pooler_output") is not None:
            return output["pooler_output"].flatten(1)
        hidden = output["last_hidden_state"]
        return hidden[:, 0] if hidden.ndim == 3 else hidden.flatten(2).mean(2)

    def prepare(self, image: Image.Image) -> Tensor:
        return self._processor(images=image, return_tensors="pt")["pixel_values"][0]

    def state(self) -> dict[str, Any]:
        weights = None if self._fingerprint() == self._loaded_fingerprint else self.state_dict()
        return {"name": self.name, "fingerprint": self._loaded_fingerprint, "weights": weights}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        try:
            backbone = cls(state["name"])
        except Error as error:  # the saved file is not at fault
            raise FileError(str(error)) from error
        if state["weights"] is not None:
            backbone.load_state_dict(state["weights"])
        elif backbone._loaded_fingerprint != state["fingerprint"]:
            raise FileError(f"{backbone.name} has changed since heads were trained on it")
        return backbone

    def _fingerprint(self) -> str:
        """Of the weights, whatever names and order this version of the library gives them."""
        kept = (p for name, p in self.model.named_parameters() if name not in self._missing_weights)
        digests = sorted(hashlib.sha256(p.numpy(force=True).ravel()).digest() for p in kept)
        return hashlib.sha256(b"".join(digests)).hexdigest()


@contextmanager
def _quiet(logging: ModuleType) -> Iterator[None]:
    """Hide the library's report on the classifier that we leave out, and its bars from logs."""
    level = logging.get_verbosity()
    hide_bars = logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    logging.set_verbosity_error()
    if hide_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if hide_bars:
            logging.enable_progress_bar()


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


BACKBONES: dict[str, type[Backbone]] = {"ConvNet": ConvNet, "Pretrained": Pretrained}
