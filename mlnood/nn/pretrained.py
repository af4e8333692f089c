"""A published vision model as a backbone."""

import hashlib
from dataclasses import asdict
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor

from mlnood.checks import check_choice
from mlnood.errors import Error, FileError
from mlnood.files import PathLike
from mlnood.nn.backbones import Backbone
from mlnood.nn.checkpoints import TOWER, Checkpoint

PRECISIONS = ("auto", "float32")

_SMALL_MODEL = 10**7  # weights; with fewer, reduced precision saves next to nothing
_PICTURES_AT_ONCE = 4  # on a CPU, where larger batches fall out of the cache


class Pretrained(Backbone):
    """A Hugging Face vision model, by name or folder, with its own preprocessing.

    The features are the model's pooled output. If its checkpoint has none, they are the first
    token, or the mean of a feature map. With `precision="auto"` it runs in bfloat16 if the
    processor has that, and cannot be fine-tuned.
    """

    peak_lr = 5e-5

    def __init__(self, name: PathLike | Checkpoint, precision: str = "float32") -> None:
        super().__init__()
        check_choice("precision", precision, PRECISIONS)
        self.precision = precision
        self.checkpoint = name if isinstance(name, Checkpoint) else Checkpoint.find(name)
        self.name = self.checkpoint.name
        self._processor = self.checkpoint.processor()
        model, missing = self.checkpoint.model()
        # Weights that a checkpoint lacks are left random, as ViT's pooler often is.
        self._missing_weights = self._only_poolers(model, missing)
        self.reads_text = not missing and _is_image_text_model(model)
        self.model = _without_text_model(model)
        self._published_fingerprint = self._loaded_fingerprint = self._fingerprint()
        is_large = sum(each.numel() for each in self.parameters()) > _SMALL_MODEL
        if precision == "auto" and is_large and _has_bfloat16():
            _vision_model(self.model).bfloat16()
            self._loaded_fingerprint = self._fingerprint()

    def forward(self, images: Tensor) -> Tensor:
        images = images.to(next(_vision_model(self.model).parameters()).dtype)
        # Splitting would fix the size of the batch in an exported graph.
        if images.device.type != "cpu" or self.model.training or torch.compiler.is_compiling():
            return self._features(images).float()
        pieces = images.split(_PICTURES_AT_ONCE)
        return torch.cat([self._features(each) for each in pieces]).float()

    @property
    def projection(self) -> Tensor | None:
        """The matrix that leads from the features to the space of words, where there is one."""
        layer = getattr(self.model, "visual_projection", None)
        return layer.weight if layer is not None and self.reads_text else None

    def prepare(self, image: Image.Image) -> Tensor:
        return self._processor(images=image, return_tensors="pt")["pixel_values"][0]

    def state(self) -> dict[str, Any]:
        is_trained = self._fingerprint() != self._loaded_fingerprint
        return {
            "checkpoint": asdict(self.checkpoint),
            "precision": self.precision,
            "fingerprint": self._published_fingerprint,
            "weights": self.checkpoint.weights_of(self.model) if is_trained else None,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        saved = state["checkpoint"]  # the first format has only its name
        try:
            checkpoint = saved if isinstance(saved, str) else Checkpoint(**saved)
            backbone = cls(checkpoint, state["precision"])
        except Error as error:  # the saved file is not at fault
            raise FileError(str(error)) from error
        if state["weights"] is not None:
            trained, missing = backbone.checkpoint.model_with(state["weights"], backbone.model)
            backbone._only_poolers(trained, missing)
            _vision_model(backbone.model).load_state_dict(_vision_model(trained).state_dict())
        elif backbone._published_fingerprint != state["fingerprint"]:
            raise FileError(f"{backbone.name} has changed since heads were trained on it")
        return backbone

    def _features(self, images: Tensor) -> Tensor:
        output = _vision_model(self.model)(pixel_values=images, **self._patch_order(images))
        if not self._missing_weights and output.get("pooler_output") is not None:
            return output["pooler_output"].flatten(1)
        hidden = output["last_hidden_state"]
        return hidden[:, 0] if hidden.ndim == 3 else hidden.flatten(2).mean(2)

    def _patch_order(self, images: Tensor) -> dict[str, Tensor]:
        """ViT-MAE shuffles its patches by random noise, unless it is given some."""
        if self.model.config.model_type != "vit_mae":
            return {}
        patches = images.shape[2:].numel() // self.model.config.patch_size**2
        return {"noise": torch.arange(patches, device=images.device).expand(len(images), -1)}

    def _only_poolers(self, model: Any, missing: set[str]) -> set[str]:
        """The vision model's `missing` weights. It can do without a pooler, and nothing else."""
        if _vision_model(model) is not model:
            missing = {name.removeprefix(TOWER) for name in missing if name.startswith(TOWER)}
        if lacking := sorted(name for name in missing if "pooler" not in name):
            raise FileError(f"the checkpoint of {self.name} lacks weights, such as {lacking[0]}")
        return missing

    def _fingerprint(self) -> str:
        """Of the weights, whatever names and order this version of the library gives them."""
        weights = _vision_model(self.model).named_parameters()
        kept = (each for name, each in weights if name not in self._missing_weights)
        as_bytes = (each.detach().reshape(-1).view(torch.uint8).numpy(force=True) for each in kept)
        digests = sorted(hashlib.sha256(each).digest() for each in as_bytes)
        return hashlib.sha256(b"".join(digests)).hexdigest()


def _vision_model(model: Any) -> Any:
    return getattr(model, "vision_model", model)


def _is_image_text_model(model: Any) -> bool:
    return all(hasattr(model, name) for name in ("vision_model", "text_model", "logit_scale"))


def _without_text_model(model: Any) -> Any:
    """Words are turned into weights once, so pictures need not keep that half in memory."""
    if hasattr(model, "text_model"):
        model.text_model = None
    return model


def _has_bfloat16() -> bool:
    """Older versions of torch cannot say."""
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
