"""What rules read of some scenes, as arrays in which the boxes are sorted by image."""

from collections.abc import Iterable, Iterator

import numpy as np

from mlnood.data.boxes import finite_numbers
from mlnood.data.ranges import runs
from mlnood.data.scenes import Scenes
from mlnood.logic import Rules
from mlnood.memory import MEDIUM
from mlnood.mln.scenes import geometry
from mlnood.schema import Value

_FIRST_NAME = -1e15  # names stand as numbers from here down, where no listed number is


class Facts:
    def __init__(self, rules: Rules, scenes: Scenes) -> None:
        self.rules, self.scenes = rules, scenes
        boxes = scenes.boxes
        self.order = order = np.argsort(boxes.image_of, kind="stable")  # places in the input
        self.image_of, self.score = boxes.image_of[order], boxes.score[order]
        self.first_box = np.searchsorted(self.image_of, np.arange(scenes.rows + 1))
        corners = boxes.corners[order]
        self.measures = geometry.measures(corners, boxes.size[self.image_of])
        self.measures["score"] = self.score
        self.pixels = geometry.in_pixels(corners)
        self._names: dict[Value, float] = {}
        self.indices: dict[str, np.ndarray] = {}  # into the values of each concept of a box
        self.values: dict[str, np.ndarray] = {}  # by box, or by image if it takes no argument

        read = {name for rule in rules for name in rule.reads}
        classes = [each for each in rules.concepts if each.domains and not each.boolean]
        for concept in rules.concepts:
            if concept.name in read:
                if not concept.domains:
                    indices = scenes.output(concept).values().numpy(force=True)
                elif len(boxes):
                    indices = boxes.output(concept, classes == [concept]).values().numpy(force=True)
                else:
                    indices = np.zeros(0, np.int64)
                if concept.domains:
                    indices = self.indices[concept.name] = indices[order]
                values = np.array([False, True]) if concept.boolean else self.codes(concept.values)
                self.values[concept.name] = values[indices]
        for number in rules.numbers:
            if number.name in read:
                values = finite_numbers(boxes.table if number.domains else scenes, number.name)
                self.values[number.name] = values[order] if number.domains else values

    def code(self, value: Value) -> float:
        """A value as a number, so that values match by name across concepts."""
        if not isinstance(value, str):
            return float(value)
        return self._names.setdefault(value, _FIRST_NAME - len(self._names))

    def codes(self, values: Iterable[Value]) -> np.ndarray:
        return np.array([self.code(value) for value in values])

    def in_input_order(self, by_box: np.ndarray) -> np.ndarray:
        restored = np.empty_like(by_box)
        restored[self.order] = by_box
        return restored

    def chunks(self) -> Iterator[range]:
        """Runs of images whose pairs of boxes fit in memory together."""
        for start, stop in runs((1 + np.diff(self.first_box)) ** 2, MEDIUM):
            yield range(start, stop)
