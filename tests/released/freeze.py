"""Save one object of every kind, with its outputs, for later versions to open.

    python tests/released/freeze.py FOLDER

Run it when a new format is released, and commit the folder beside the earlier ones. Never run it
over an old folder: those files stand for what users have stored.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from released.outputs import outputs_of
from signs import HEAD, RULES, signs

import mlnood
from mlnood import Detector, OnlineRTL, Rules, nn
from mlnood.baselines import BASES, GMM, IsolationForest
from mlnood.nn.checkpoints import Checkpoint

SLOTS = "domain slot: 0..2\nconcept digit(slot): 0..3\ndigit(s) > 0\ndigit(0) <= digit(1) @ 1"
ROADS = """
number speed
given weather: {dry, wet}
concept country: {de, fr, ...}
speed > 1 -> weather = dry
country = fr -> speed < 1.5
"""
SCENES = """
domain box: detections
concept kind(box): {person, helmet}
kind(b) = helmet -> exists p: kind(p) = person and overlaps(b, p)
"""


def detectors():
    rules, val, train = Rules.parse(RULES), signs(40, 0), signs(40, 1)
    hard = rules.with_weights([np.inf, None, None, 2])
    settings = {
        "default": {},
        "paper": {"method": "paper"},
        "strict": {"reading": "strict"},
        "expected": {"reading": "expected", "base": None},
        "hard-rule": {"rules": hard},
        "marginalise": {"missing": "marginalise"},
        "column": {"base": "mine"},
    }
    small = {"isolation_forest": IsolationForest(trees=3), "gmm": GMM(components=2)}
    for name in sorted(BASES.keys() - {"neighbours"}):  # which reads observed values
        settings[f"base-{name}"] = {"rules": None, "base": small.get(name, name)}
    val["mine_score"] = val["features"][:, 0]
    for name, given in settings.items():
        yield name, Detector(**{"rules": rules} | given).fit(val, train=train, head=HEAD)
    yield "cross-fitted", Detector(rules).fit(val)
    yield "masks", Detector(Rules.parse(SLOTS)).fit(slots(60, 0))
    yield "known-outliers", Detector(rules).fit(val, outliers={"painted": signs(9, 2, "painted")})
    yield "numbers", Detector(Rules.parse(ROADS)).fit(roads(60, 0))
    yield "neighbours", Detector(Rules.parse(ROADS), "neighbours").fit(roads(60, 0))
    yield "discovered", mlnood.discover(Rules.parse(ROADS)[:0], roads(100, 0)).detector
    yield "scenes", Detector(Rules.parse(SCENES)).fit(boxes(40, 0))


def roads(rows, seed):
    random = np.random.default_rng(seed)
    return {
        "speed": random.normal(size=rows),
        "weather": random.integers(2, size=rows),
        "country": random.integers(3, size=rows),
    }


def boxes(images, seed):
    random = np.random.default_rng(seed)
    x1, y1, score = random.random((3, 3 * images))
    return {
        "image": np.arange(images).repeat(3),
        "kind": random.integers(2, size=3 * images),
        "score": score,
    } | {"x1": x1, "y1": y1, "x2": x1 + 0.5, "y2": y1 + 0.5}


def monitors():
    """Of the detector that was saved as "default"."""
    monitor = Detector.load("detector-default.mlnood").monitor(run_length=1)
    monitor.update(signs(20, 5, "noise"))
    yield "default", monitor


def posteriors():
    rules, rows = Rules.parse(RULES), signs(200, 0)
    settings = {"chains": 2, "draws": 20, "warmup": 20}
    yield "horseshoe", mlnood.posterior(rules, rows, **settings)
    rows["site"] = ["north", "south"] * 100
    yield "groups", mlnood.posterior(rules, rows, group="site", **settings)


def slots(rows, seed):
    random = np.random.default_rng(seed)
    logits = random.normal(0, 3, (rows, 3, 4)).astype("f4")
    return {"digit_logits": logits, "slot_mask": random.random((rows, 3)) < 0.7}


def online_states():
    rows = signs(50, 0)
    for name, half_life in {"all": None, "fading": 20}.items():
        online = OnlineRTL(half_life)
        online.update_in_batches(rows["features"], rows["lit_logits"], 10)
        yield name, online
    yield "empty", OnlineRTL()


def tiny_vision_model(folder):
    import transformers

    sizes = {"hidden_size": 4, "intermediate_size": 4, "image_size": 8, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    # By a relative name, so that the file opens in any checkout.
    return nn.Pretrained(replace(Checkpoint.find(folder), name=folder))


def networks():
    rules = Rules.parse("concept class: {a, b, c}\nconcept red\nclass = a <-> red")
    data = torch.rand(12, 3, 8, 8), torch.arange(12) % 3
    backbones = {"convnet": nn.ConvNet((2, 4), size=8), "pretrained": tiny_vision_model("vit")}
    for name, backbone in backbones.items():
        yield f"frozen-{name}", nn.train(rules, backbone, data, frozen=True)
        yield f"trained-{name}", nn.train(rules, backbone, data, epochs=2, lr=0.01)


def inputs():
    kinds = [signs(3, 2), signs(2, 3, "painted"), signs(1, 4, "noise")]
    rows = {name: np.concatenate([kind[name] for kind in kinds]) for name in kinds[0]}
    rows |= slots(6, 1) | roads(6, 1) | {"mine_score": rows["features"][:, 0]}
    picture = np.random.default_rng(0).integers(256, size=300).tolist()
    return {"rows": rounded(rows), "boxes": rounded(boxes(4, 1)), "picture": picture}


def rounded(columns):
    return {name: column.astype(float).round(2).tolist() for name, column in columns.items()}


def freeze():
    torch.manual_seed(0)
    kinds = {
        "detector": detectors(),
        "monitor": monitors(),
        "posterior": posteriors(),
        "online": online_states(),
        "network": networks(),
    }
    given, expected = inputs(), {}
    for kind, objects in kinds.items():
        for name, saved in objects:
            path = Path(f"{kind}-{name}.mlnood")
            saved.save(path)
            expected[path.name] = outputs_of(path, given)
    Path("inputs.json").write_text(json.dumps(given) + "\n")
    lines = [f"{json.dumps(name)}: {json.dumps(found)}" for name, found in expected.items()]
    Path("outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    freeze()
