"""DETR's ResNet as transformers builds it, from a checkpoint that was made for timm's.

The two are the same network under other names. timm would bring in torchvision, which stops
transformers from loading any model unless it matches the very build of torch that is installed.
"""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}
_BACKBONE = "model.backbone.conv_encoder.model."  # how its weights' names begin
_BLOCK = re.compile(r"layer(\d)\.(\d+)\.(.+)")
_STEM = {"conv1": "convolution", "bn1": "normalization"}
_IN_BLOCK = {
    "conv1": "layer.0.convolution",
    "bn1": "layer.0.normalization",
    "conv2": "layer.1.convolution",
    "bn2": "layer.1.normalization",
    "conv3": "layer.2.convolution",
    "bn3": "layer.2.normalization",
    "downsample.0": "shortcut.convolution",
    "downsample.1": "shortcut.normalization",
}


def config_without_timm(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """The same DETR on transformers' ResNet. None for any other model, and for dilated ones."""
    if config.get("model_type") != "detr" or config.get("dilation"):
        return None
    of_backbone = config.get("backbone_config") or config  # older versions have no such part
    depths = _DEPTHS.get(of_backbone.get("backbone", "resnet50"))
    if depths is None or of_backbone.get("model_type") not in ("detr", "timm_backbone"):
        return None
    resnet = {"model_type": "resnet", "depths": depths, "out_indices": [1, 2, 3, 4]}
    return {
        **config,
        "backbone": None,
        "backbone_config": resnet,
        "backbone_kwargs": None,
        "use_pretrained_backbone": False,
        "use_timm_backbone": False,
    }


def weights_without_timm(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {_renamed(name): tensor for name, tensor in weights.items()}


def _renamed(name: str) -> str:
    if not name.startswith(_BACKBONE):
        return name
    layer, _, parameter = name.removeprefix(_BACKBONE).rpartition(".")
    in_block = _BLOCK.fullmatch(layer)
    if in_block is None:
        return f"{_BACKBONE}embedder.embedder.{_STEM[layer]}.{parameter}"
    stage, block, part = in_block.groups()
    place = f"encoder.stages.{int(stage) - 1}.layers.{block}"
    return f"{_BACKBONE}{place}.{_IN_BLOCK[part]}.{parameter}"
