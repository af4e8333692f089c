"""What rules about detections may say: the built-in geometry, and the forms that are refused."""

import math

from mlnood.logic import formula as f
from mlnood.schema import ANY_BOX

# Each name with the number of boxes that it takes. `mln/scenes/geometry.py` computes them.
MEASURES = dict.fromkeys(["left", "right", "top", "bottom", "x", "y", "width", "height"], 1)
MEASURES |= {"area": 1, "score": 1, "iou": 2, "covered": 2}
RELATIONS = dict.fromkeys(["inside", "overlaps", "above", "below", "left_of", "right_of"], 2)
BUILT_IN = MEASURES | RELATIONS

INSIDE = 0.9  # the share of a box that another must cover; neither is drawn to the pixel
# The relations of two centres: along which axis, and whether the first is the lesser.
BY_CENTRES = {
    "above": ("y", True),
    "below": ("y", False),
    "left_of": ("x", True),
    "right_of": ("x", False),
}
RANGES = dict.fromkeys(["width", "height", "area"], (0.0, math.inf))
RANGES |= dict.fromkeys(["score", "iou", "covered"], (0.0, 1.0))


def built_in(name: str, boxes: list[f.Term]) -> f.Term:
    kind = f.Measure if name in MEASURES else f.Relation
    return kind(f.constant(name), *boxes)


def is_box(variable: f.Term) -> bool:
    domain = variable.domain if type(variable) is f.Variable else None
    return domain is not None and domain.detections


def names_a_box(formula: f.Formula) -> bool:
    """Whether a template or a list has put the stand-in for all boxes where one box belongs."""
    return any(f.value_in(term) == ANY_BOX for term in f.walk(formula))
