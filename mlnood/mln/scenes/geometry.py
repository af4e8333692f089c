"""The built-in numbers and relations of boxes. y grows downwards, as in an image."""

from collections.abc import Callable, Mapping

import numpy as np

Measures = Mapping[str, np.ndarray]

INSIDE = 0.9  # the share of a box that another must cover; neither is drawn to the pixel
_AXES = ("left", "right", "width"), ("top", "bottom", "height")


def measures(corners: np.ndarray, sizes: np.ndarray) -> dict[str, np.ndarray]:
    """Of each box, as shares of its image's size."""
    x1, y1, x2, y2 = corners.T
    across, down = sizes.T
    return {
        "left": x1 / across,
        "right": x2 / across,
        "top": y1 / down,
        "bottom": y2 / down,
        "x": (x1 + x2) / (2 * across),
        "y": (y1 + y2) / (2 * down),
        "width": (x2 - x1) / across,
        "height": (y2 - y1) / down,
        "area": (x2 - x1) * (y2 - y1) / (across * down),
    }


def in_pixels(corners: np.ndarray) -> dict[str, np.ndarray]:
    """For pairs, which need no shares. Whole pixels then meet a threshold such as 0.5 exactly."""
    return measures(corners, np.ones((1, 2)))


def _shared(of: Measures, low: str, high: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The length that two boxes share along one axis; below zero if they lie apart."""
    start, end = of[low].take(a), of[high].take(a)
    np.maximum(start, of[low].take(b), out=start)
    np.minimum(end, of[high].take(b), out=end)
    return np.subtract(end, start, out=end)


def _intersection(of: Measures, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    across, down = (_shared(of, low, high, a, b).clip(min=0) for low, high, _ in _AXES)
    return across * down


def _overlaps(of: Measures, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    across, down = (_shared(of, low, high, a, b) > 0 for low, high, _ in _AXES)
    return across & down


def _iou(of: Measures, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    both = _intersection(of, a, b)
    either = of["area"].take(a) + of["area"].take(b) - both
    return np.divide(both, either, out=np.zeros_like(both), where=either > 0)


def _covered(of: Measures, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The share of `a` that lies in `b`. A side of no length lies in it wholly or not at all."""
    share = np.ones(len(a))
    for low, high, side in _AXES:
        shared, length = _shared(of, low, high, a, b), of[side].take(a)
        touches = (shared >= 0).astype(float)
        share *= np.divide(shared.clip(min=0), length, out=touches, where=length > 0)
    return share


OF_PAIRS: dict[str, Callable[[Measures, np.ndarray, np.ndarray], np.ndarray]] = {
    "iou": _iou,
    "covered": _covered,
    "inside": lambda of, a, b: _covered(of, a, b) >= INSIDE,
    "overlaps": _overlaps,
    "above": lambda of, a, b: of["y"][a] < of["y"][b],
    "below": lambda of, a, b: of["y"][a] > of["y"][b],
    "left_of": lambda of, a, b: of["x"][a] < of["x"][b],
    "right_of": lambda of, a, b: of["x"][a] > of["x"][b],
}
