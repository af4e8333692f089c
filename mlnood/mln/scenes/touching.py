"""The pairs of boxes that touch, found by a sweep and shared by all rules."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from mlnood.data.ranges import runs, spread
from mlnood.memory import CACHED, LARGE
from mlnood.mln.scenes.facts import Facts
from mlnood.mln.scenes.geometry import Pairs

_AXES = ("left", "right"), ("top", "bottom")
_FEW_FOR_EACH_BOX = 32  # candidates; with more, the other axis is worth a try
_BLOCK = CACHED // 8  # candidates, each of which takes several numbers


class Touching:
    """Among some boxes, which are sorted by image. Each box also touches itself.

    Sorted by their left edges, the boxes that can touch one are those that start before it ends.
    `cost` is the number of such candidates.
    """

    def __init__(self, facts: Facts, boxes: np.ndarray) -> None:
        self._facts, self._boxes = facts, boxes
        self._order, self._counts = self._sweep(*_AXES[0])
        self._other_axis = _AXES[1]
        if self._counts.sum() > _FEW_FOR_EACH_BOX * len(boxes):
            order, counts = self._sweep(*_AXES[1])
            if counts.sum() < self._counts.sum():
                self._order, self._counts, self._other_axis = order, counts, _AXES[0]
        self.cost = int(self._counts.sum())
        self._agreeing: dict[str, Pairs] = {}

    def _sweep(self, low: str, high: str) -> tuple[np.ndarray, np.ndarray]:
        """The boxes in order, and how many of those after each start before it ends."""
        facts, boxes = self._facts, self._boxes
        starts, ends = facts.pixels[low].take(boxes), facts.pixels[high].take(boxes)
        # Each image gets a stretch of one line. Rounding can only add candidates within it.
        images, scale = facts.image_of.take(boxes), 4 * max(ends.max(), -starts.min(), 1)
        starts, ends = images + starts / scale, images + ends / scale
        order = np.argsort(starts)
        last = np.searchsorted(starts[order], ends[order], "right")
        return boxes[order], last - np.arange(1, len(boxes) + 1)

    @cached_property
    def pairs(self) -> Pairs | None:
        """First each box with itself, then each other pair once. None if they are too many."""
        facts, order = self._facts, self._order
        low, high = (facts.pixels[edge].take(order) for edge in self._other_axis)
        firsts, seconds, found = [self._boxes], [self._boxes], 0
        for start, stop in runs(self._counts, _BLOCK):
            one, other = spread(np.arange(start, stop) + 1, self._counts[start:stop])
            one += start
            touch = (low.take(other) <= high.take(one)) & (low.take(one) <= high.take(other))
            kept = np.flatnonzero(touch)
            firsts.append(order.take(one.take(kept)))
            seconds.append(order.take(other.take(kept)))
            found += len(kept)
            if found > LARGE:
                return None
        return Pairs(facts.pixels, np.concatenate(firsts), np.concatenate(seconds))

    def where(
        self, test: Callable[[Pairs, bool], np.ndarray], concept: str | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ordered pairs that agree in the concept, if there is one, and pass the test.

        The test is asked of the pairs as they are, and of them swapped.
        """
        pairs = self.pairs
        assert pairs is not None
        if concept is not None:
            if concept not in self._agreeing:
                values = self._facts.indices[concept]
                kept = np.flatnonzero(values.take(pairs.a) == values.take(pairs.b))
                self._agreeing[concept] = Pairs(pairs.of, pairs.a.take(kept), pairs.b.take(kept))
            pairs = self._agreeing[concept]
        forward, backward = np.flatnonzero(test(pairs, False)), np.flatnonzero(test(pairs, True))
        backward = backward[np.searchsorted(backward, len(self._boxes)) :]
        first = np.concatenate([pairs.a.take(forward), pairs.b.take(backward)])
        return first, np.concatenate([pairs.b.take(forward), pairs.a.take(backward)])
