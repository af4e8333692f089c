"""Find faults in box annotations, with rules about people and their heads, hands and feet.

The annotations here are drawn at random, and the two faults are planted. For your own, pass a
folder of Pascal VOC files, a COCO file or a table to `mlnood.detections`.
"""

from pathlib import Path

import numpy as np

import mlnood

# The corners of each part, as shares of its person's box.
PARTS = [
    ("person", (0, 0, 1, 1)),
    ("head", (0.3, 0, 0.7, 0.15)),
    ("hand", (0, 0.45, 0.2, 0.55)),
    ("hand", (0.8, 0.45, 1, 0.55)),
    ("foot", (0.2, 0.92, 0.45, 1)),
    ("foot", (0.55, 0.92, 0.8, 1)),
]
rng = np.random.default_rng(0)


def annotate(image):
    """One or two people, with those of their parts that can be seen."""
    lines = []
    for place in range(rng.integers(1, 3)):
        corner = np.array([200 * place, 0]) + rng.uniform(0, 50, 2)
        size = np.array([100, 300]) * rng.uniform(0.5, 1)
        for kind, shares in PARTS:
            if kind in ("person", "head") or rng.random() < 0.8:
                x1, y1, x2, y2 = np.tile(corner, 2) + np.tile(size, 2) * shares
                lines.append({"image": image, "kind": kind, "x1": x1, "y1": y1, "x2": x2, "y2": y2})
    return lines


ordinary = [line for image in range(300) for line in annotate(image)]
rules = mlnood.Rules.load(Path(__file__).with_suffix(".rules"))
detector = mlnood.Detector(rules).fit(mlnood.detections(ordinary))
print(detector.mln.fit_result, end="\n\n")

fine, no_person, low_head = annotate("fine"), annotate("no person"), annotate("low head")
del no_person[0]
low_head[1]["y1"] += 120
low_head[1]["y2"] += 120
print(detector.explain(mlnood.detections(fine + no_person + low_head)))
