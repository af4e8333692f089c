import json

import pytest
import safetensors.torch
import torch
from torch.nn import functional

from mlnood.nn import resnet
from mlnood.nn.checkpoints import Checkpoint

transformers = pytest.importorskip("transformers")

PREFIX = "model.backbone.conv_encoder.model."
DETR = {"model_type": "detr", "backbone": "resnet50", "d_model": 32, "num_queries": 2}
DETR |= {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}


class TimmResNet:
    """One block a stage, written out. It makes up each weight, under timm's name, as it goes."""

    def __init__(self):
        self.weights = {}

    def layer(self, x, conv, norm, channels, size, stride=1):
        kernel = torch.randn(channels, x.shape[1], size, size) / (size * x.shape[1] ** 0.5)
        mean, variance, weight, bias = 0.5 + torch.rand(4, channels)
        of_norm = {"running_mean": mean, "running_var": variance, "weight": weight, "bias": bias}
        self.weights[f"{PREFIX}{conv}.weight"] = kernel
        self.weights |= {f"{PREFIX}{norm}.{name}": each.clone() for name, each in of_norm.items()}
        x = functional.conv2d(x, kernel, stride=stride, padding=size // 2)
        return functional.batch_norm(x, mean, variance, weight, bias)

    def __call__(self, x):
        x = functional.max_pool2d(self.layer(x, "conv1", "bn1", 64, 7, 2).relu(), 3, 2, 1)
        for stage, (width, stride) in enumerate([(64, 1), (128, 2), (256, 2), (512, 2)], 1):
            at = f"layer{stage}.0."
            shortcut = self.layer(x, f"{at}downsample.0", f"{at}downsample.1", 4 * width, 1, stride)
            x = self.layer(x, f"{at}conv1", f"{at}bn1", width, 1).relu()
            x = self.layer(x, f"{at}conv2", f"{at}bn2", width, 3, stride).relu()
            x = (self.layer(x, f"{at}conv3", f"{at}bn3", 4 * width, 1) + shortcut).relu()
        return x


def test_a_detr_that_was_made_for_timm_gives_the_same_features(tmp_path, monkeypatch):
    monkeypatch.setitem(resnet._DEPTHS, "resnet50", [1, 1, 1, 1])
    torch.manual_seed(0)
    picture, reference = torch.randn(1, 3, 40, 40), TimmResNet()
    expected = reference(picture)
    safetensors.torch.save_file(reference.weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(DETR))

    model, missing = Checkpoint(str(tmp_path), None, DETR, {}).model("AutoModelForObjectDetection")

    assert not [name for name in missing if "backbone" in name]
    [backbone] = [each for each in model.modules() if isinstance(each, transformers.ResNetBackbone)]
    torch.testing.assert_close(backbone(picture).feature_maps[-1], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        {"dilation": True},
        {"backbone": "efficientnet_b0"},
        {"model_type": "conditional_detr"},
        {"backbone": None, "backbone_config": {"model_type": "resnet"}},
    ],
)
def test_other_models_are_left_as_they_are(change):
    assert resnet.config_without_timm(DETR | change) is None
