"""Writes the networks in this folder. Run it here, under the lowest supported transformers.

Under mlnood 0.1.0 it writes those that that version could.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from tiny_models import tiny_model

from mlnood import Rules, nn

RULES = Rules.parse("concept class: {stop, parking}")
IS_FIRST_VERSION = not hasattr(nn, "from_words")


def with_relative_name(network, name):
    for module in network.modules():
        if isinstance(module, nn.Pretrained):
            module.name = name
            if not IS_FIRST_VERSION:
                module.checkpoint = replace(module.checkpoint, name=name)
    return network


def networks():
    torch.manual_seed(0)
    data = torch.randn(8, 3, 16, 16), torch.arange(8) % 2
    for kind in ("vit", "dinov2", "clip"):
        shutil.rmtree(kind, ignore_errors=True)
        backbone = nn.Pretrained(tiny_model(Path(kind), kind))
        yield "tuned", kind, nn.train(RULES, backbone, data, epochs=2, lr=0.01)
    if not IS_FIRST_VERSION:
        yield "words", "clip", nn.from_words(RULES, model="clip")


def freeze():
    listed = Path("logits.json")
    logits = json.loads(listed.read_text()) if listed.exists() else {}
    picture = Image.radial_gradient("L").convert("RGB")
    for use, kind, network in networks():
        name = f"{'format1' if IS_FIRST_VERSION else 'format2'}-{use}-{kind}.network"
        with_relative_name(network, kind).save(name)
        logits[name] = network.eval()(network.prepare(picture)[None])["class_logits"][0].tolist()
    listed.write_text(json.dumps(logits, indent=1) + "\n")


if __name__ == "__main__":
    freeze()
