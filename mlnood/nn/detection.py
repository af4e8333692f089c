"""A published object detector, from pictures to a table of boxes."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from mlnood.data.boxes import CLASS, CORNERS
from mlnood.errors import FileError, SettingError
from mlnood.files import PathLike
from mlnood.nn.checkpoints import Checkpoint
from mlnood.nn.decoding import read_image
from mlnood.nn.images import ImageFiles

MIN_SCORE = 0.1  # low, since rules can confirm a doubtful box but not one that was dropped

_NUMBERS = ("score", *CORNERS)


class ObjectDetector:
    """A Hugging Face detector such as DETR, by name or folder, with its own preprocessing.

    It keeps the boxes whose score is above `min_score`.
    """

    def __init__(self, name: PathLike, min_score: float = MIN_SCORE) -> None:
        if not 0 <= min_score < 1:
            raise SettingError(f"the least score must be from 0 to below 1, not {min_score}")
        self.min_score = min_score
        checkpoint = Checkpoint.find(name)
        self._processor = checkpoint.processor()
        if not hasattr(self._processor, "post_process_object_detection"):
            raise FileError(f"{name} is not an object detector, as facebook/detr-resnet-50 is")
        self._model, missing = checkpoint.model("AutoModelForObjectDetection")
        if missing:
            raise FileError(f"the checkpoint of {name} lacks weights, such as {min(missing)}")

    def to(self, device: torch.device | str) -> Self:
        self._model.to(device)
        return self

    def prepare(self, image: Image.Image) -> torch.Tensor:
        return self._processor(images=image, return_tensors="pt")["pixel_values"][0]

    def table(self, images: ImageFiles, names: Sequence[str]) -> dict[str, Any]:
        """A line for each box, in pixels of the upright picture, as `detections` reads it."""
        lines = []
        for path, name in zip(images.paths, names, strict=True):
            picture = read_image(path, images.bits)
            about = {"image": name, "width": picture.width, "height": picture.height}
            no_box = {CLASS: "", **dict.fromkeys(_NUMBERS, np.nan)}
            lines += [about | box for box in self._boxes(picture) or [no_box]]
        columns = ("image", CLASS, *_NUMBERS, "width", "height")
        return {name: np.array([line[name] for line in lines]) for name in columns}

    @torch.inference_mode()
    def _boxes(self, picture: Image.Image) -> list[dict[str, Any]]:
        """One picture at a time: in a batch, padding would make its boxes depend on the others."""
        outputs = self._model(pixel_values=self.prepare(picture)[None].to(self._model.device))
        [found] = self._processor.post_process_object_detection(
            outputs, threshold=self.min_score, target_sizes=[(picture.height, picture.width)]
        )
        corners = found["boxes"].double().numpy(force=True).clip(0, np.tile(picture.size, 2))
        numbers = np.column_stack([found["scores"].numpy(force=True), corners])
        kinds = [self._model.config.id2label[label] for label in found["labels"].tolist()]
        return [
            {CLASS: kinds[box], **dict(zip(_NUMBERS, numbers[box], strict=True))}
            for box in np.argsort(-numbers[:, 0], kind="stable")
        ]
