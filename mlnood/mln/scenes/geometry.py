"""The built-in numbers and relations of boxes. y grows downwards, as in an image."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from mlnood.logic.geometry import BY_CENTRES, INSIDE

ZERO_IF_APART = frozenset(["iou", "covered", "inside", "overlaps"])

# Each from the corners and from the image's width and height.
_OF_BOXES: dict[str, Callable[..., np.ndarray]] = {
    "left": lambda x1, y1, x2, y2, across, down: x1 / across,
    "right": lambda x1, y1, x2, y2, across, down: x2 / across,
    "top": lambda x1, y1, x2, y2, across, down: y1 / down,
    "bottom": lambda x1, y1, x2, y2, across, down: y2 / down,
    "x": lambda x1, y1, x2, y2, across, down: (x1 + x2) / (2 * across),
    "y": lambda x1, y1, x2, y2, across, down: (y1 + y2) / (2 * down),
    "width": lambda x1, y1, x2, y2, across, down: (x2 - x1) / across,
    "height": lambda x1, y1, x2, y2, across, down: (y2 - y1) / down,
    "area": lambda x1, y1, x2, y2, across, down: (x2 - x1) * (y2 - y1) / (across * down),
}


class Measures(dict[str, np.ndarray]):
    """Of each box, as shares of its image's size. Each is worked out when it is first read."""

    def __init__(self, corners: np.ndarray, sizes: np.ndarray | tuple[int, int] = (1, 1)) -> None:
        """`corners` is (4, boxes), and `sizes` is (2, boxes)."""
        self._arguments = *corners, *sizes

    def __missing__(self, name: str) -> np.ndarray:
        self[name] = _OF_BOXES[name](*self._arguments)
        return self[name]


class Pairs:
    """Each box of `a` with the one of `b`. What several measures need is worked out once."""

    def __init__(self, of: Measures, a: np.ndarray, b: np.ndarray) -> None:
        self.of, self.a, self.b = of, a, b

    def measure(self, name: str, swapped: bool = False) -> np.ndarray:
        """Such as `inside(a, b)`, or if `swapped` then `inside(b, a)`."""
        if name in BY_CENTRES:
            axis, is_less = BY_CENTRES[name]
            of_a, of_b = self.of[axis].take(self.a), self.of[axis].take(self.b)
            return of_a < of_b if is_less != swapped else of_a > of_b
        if name == "overlaps":
            return (self._across > 0) & (self._down > 0)
        if name == "iou":
            return self._iou
        covered = self._b_covered if swapped else self._a_covered
        return covered if name == "covered" else covered >= INSIDE

    @cached_property
    def _across(self) -> np.ndarray:
        return self._shared("left", "right")

    @cached_property
    def _down(self) -> np.ndarray:
        return self._shared("top", "bottom")

    def _shared(self, low: str, high: str) -> np.ndarray:
        """The length that two boxes share along one axis; below zero if they lie apart."""
        start, end = self.of[low].take(self.a), self.of[high].take(self.a)
        np.maximum(start, self.of[low].take(self.b), out=start)
        np.minimum(end, self.of[high].take(self.b), out=end)
        return np.subtract(end, start, out=end)

    @cached_property
    def _intersection(self) -> np.ndarray:
        return self._across.clip(min=0) * self._down.clip(min=0)

    @cached_property
    def _areas(self) -> tuple[np.ndarray, np.ndarray]:
        return self.of["area"].take(self.a), self.of["area"].take(self.b)

    @cached_property
    def _iou(self) -> np.ndarray:
        union = np.add(*self._areas) - self._intersection
        union[union == 0] = 1
        return self._intersection / union

    @cached_property
    def _a_covered(self) -> np.ndarray:
        return self._covered(self.a, self._areas[0])

    @cached_property
    def _b_covered(self) -> np.ndarray:
        return self._covered(self.b, self._areas[1])

    def _covered(self, boxes: np.ndarray, areas: np.ndarray) -> np.ndarray:
        """A side of no length lies in the other box wholly or not at all."""
        with np.errstate(invalid="ignore"):
            share = self._intersection / areas
        flat = np.flatnonzero(areas == 0)
        share[flat] = 1
        for shared, side in (self._across[flat], "width"), (self._down[flat], "height"):
            length, touches = self.of[side][boxes[flat]], (shared >= 0).astype(float)
            share[flat] *= np.divide(shared.clip(min=0), length, out=touches, where=length > 0)
        return share
