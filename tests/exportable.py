"""Detectors of every shape that must export, each with a function that draws its rows."""

import numpy as np
from signs import HEAD, RULES, signs

from mlnood import Detector, Rules

SCENE = """
domain slot: 0..2
concept digit(slot): 0..3
concept size: {1, 2, 5}
flags looks: {bright, sharp}
given weather: {dry, wet}
number speed
number level(slot)
digit(s) > 0 or bright
size = 5 -> sharp @ hard
speed > 1.5 -> weather = dry
abs(level(s) - speed) < 2
"""


def scenes(rows, seed):
    random = np.random.default_rng(seed)
    mask = random.random((rows, 3)) < 0.7
    size = random.choice([1, 2, 5], rows)
    return {
        "digit_logits": np.where(mask[..., None], random.normal(0, 3, (rows, 3, 4)), np.nan),
        "slot_mask": mask,
        "size": size,
        "looks_logits": random.normal(4, 3, (rows, 2)),
        "weather": random.integers(2, size=rows),
        "speed": random.normal(size=rows),
        "speed_std": random.random(rows),
        "level": random.normal(size=(rows, 3)).astype("f4"),
    }


def probabilities(rows, seed):
    data = signs(rows, seed)
    weights = {name: np.exp(data[f"{name}_logits"]) for name in ("class", "color")}
    probs = {f"{name}_probs": each / each.sum(1, keepdims=True) for name, each in weights.items()}
    return probs | {"lit": data["lit_logits"] > 0}


def observed(rows, seed):
    data = signs(rows, seed)
    values = {name: data[f"{name}_logits"].argmax(1) for name in ("class", "color")}
    return values | {"lit": data["lit_logits"] > 0}


def from_features(rows, seed):
    return {"features": signs(rows, seed)["features"]}


CASES = {
    "default": (RULES, signs, {}),
    "paper": (RULES, signs, {"method": "paper"}),
    "strict": (RULES, signs, {"reading": "strict"}),
    "probabilities": (RULES, probabilities, {}),
    "observed": (RULES, observed, {}),
    "from the head": (None, from_features, {"base": "energy"}),
    "numbers and masks": (SCENE, scenes, {}),
    "bases of a search": (SCENE, scenes, {"base": ["neighbours", "profile"]}),
    "other bases": (RULES, signs, {"base": ["knn", "lof", "isolation_forest", "gmm", "she", "kl"]}),
}


def fitted(name):
    rules, draw, settings = CASES[name]
    head = HEAD if draw is from_features else None
    return Detector(rules and Rules.parse(rules), **settings).fit(draw(200, 0), head=head), draw
