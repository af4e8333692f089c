"""Synthetic outputs of concept networks on six kinds of sign."""

import numpy as np

RULES = """
concept class: {stop, give_way, limit, ahead, left, priority}
concept color: {red, blue, yellow}
concept lit
stop_is_red: class = stop -> color = red
class in {give_way, limit} -> color = red
class in {ahead, left} -> color = blue
class = priority -> color = yellow
"""
COLORS = np.array([0, 0, 0, 1, 1, 2])
MEANS = 2.0 * (np.arange(12) % 6 == np.arange(6)[:, None])
HEAD = {"weight": MEANS.astype("f4"), "bias": np.zeros(6, "f4")}


def signs(n, seed, kind="usual"):
    """Rows that are usual, of the wrong colour ("painted"), or of no class ("noise")."""
    random = np.random.default_rng(seed)
    labels = random.integers(6, size=n)
    features = random.normal(1, 0.5, (n, 12)) + MEANS[labels] * (kind != "noise")
    colors = (COLORS[labels] + (kind == "painted")) % 3
    columns = {
        "features": features,
        "class_logits": features @ MEANS.T,
        "color_logits": 5 * np.eye(3)[colors] + random.normal(0, 1.3, (n, 3)),
        "lit_logits": random.normal(1, 2, n),
    }
    return {key: array.astype("f4") for key, array in columns.items()} | {"class_labels": labels}
