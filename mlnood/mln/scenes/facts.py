"""What rules read of some scenes, as arrays in which the boxes are sorted by image.

A box whose concepts come as probabilities stands in these arrays several times, once for each
combination of values. Those are its *variants*, of which at most one is real. Other boxes have just
one. Where the difference plays no part, the files beside this one say "box" for a variant.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from mlnood.data import Output, Scenes
from mlnood.data.boxes import finite_numbers
from mlnood.data.ranges import first_largest, runs
from mlnood.errors import TooWideError
from mlnood.logic import Rules
from mlnood.memory import SMALL
from mlnood.mln.scenes.geometry import Measures
from mlnood.schema import Concept, Value

MOST_VARIANTS = 100_000  # in one image

_FIRST_NAME = -1e15  # names stand as numbers from here down, where no listed number is
_NEARLY_SURE = np.nextafter(1, 0)


class Facts:
    """By box: `order`, its place in the input, `box_score` and `image_of_box`.

    By variant: `box_of`, `image_of`, its box's `score`, the `share` of that which is its own, and
    their product, `chance`. `first_box` gives where each image's variants start.
    """

    def __init__(self, rules: Rules, scenes: Scenes) -> None:
        self.rules, self.scenes, boxes = rules, scenes, scenes.boxes
        self.order = np.argsort(boxes.image_of, kind="stable")
        self.box_score, self.image_of_box = boxes.score[self.order], boxes.image_of[self.order]
        self.box_of, self.share = np.arange(len(boxes)), np.ones(len(boxes))
        self.indices: dict[str, np.ndarray] = {}  # into the values of each concept of a box
        self.values: dict[str, np.ndarray] = {}  # by variant, or by image if it takes no argument
        self.uncertain: list[Concept] = []  # those that come as probabilities
        self._names: dict[Value, float] = {}

        read = {name for rule in rules for name in rule.reads}
        concepts = [concept for concept in rules.concepts if concept.name in read]
        for concept in concepts:
            if concept.domains:
                self._read_of_boxes(concept)
        self.has_variants = len(self.box_of) > len(boxes)

        places = self.order[self.box_of]
        self.image_of, self.score = boxes.image_of[places], boxes.score[places]
        self.first_box = np.searchsorted(self.image_of, np.arange(scenes.rows + 1))
        self.chance = self.score * self.share
        if self.has_variants:  # rounding must not make a variant sure while it has rivals
            has_rivals = np.bincount(self.box_of)[self.box_of] > 1
            np.minimum(self.chance, _NEARLY_SURE, out=self.chance, where=has_rivals)
        corners = boxes.corners.T.take(places, axis=1)
        self.measures = Measures(corners, boxes.size.T.take(self.image_of, axis=1))
        self.measures["score"] = self.score
        # Pairs need no shares, and whole pixels meet a threshold such as 0.5 exactly.
        self.pixels = Measures(corners)

        for concept in concepts:
            indices = self.indices[concept.name] if concept.domains else self._of_images(concept)
            values = np.array([False, True]) if concept.boolean else self.codes(concept.values)
            self.values[concept.name] = values[indices]
        for number in rules.numbers:
            if number.name not in read:
                continue
            if not number.domains:
                self.values[number.name] = finite_numbers(scenes, number.name)
            elif len(boxes):
                self.values[number.name] = finite_numbers(boxes.table, number.name)[places]
            else:
                self.values[number.name] = np.zeros(0)

    def _read_of_boxes(self, concept: Concept) -> None:
        boxes = self.scenes.boxes
        if not len(boxes):
            self.indices[concept.name] = np.zeros(0, np.int64)
            return
        classes = [each for each in self.rules.concepts if each.domains and not each.boolean]
        output = boxes.output(concept, may_be_class=classes == [concept])
        places = self.order[self.box_of]
        if not _is_uncertain(output):
            self.indices[concept.name] = output.values().numpy(force=True)[places]
            return
        probs = replace(output, tensor=output.tensor.double()).probs().numpy(force=True)
        variants = np.bincount(boxes.image_of[places], np.count_nonzero(probs, axis=1)[places])
        if variants.max() > MOST_VARIANTS:
            image = self.scenes.place(int(variants.argmax()))
            raise TooWideError(
                f"{image}: its boxes have {variants.max():,.0f} "
                f"combinations of possible values, and the limit is {MOST_VARIANTS:,}; list only "
                "the values that the rules name, and end the list with '...'"
            )
        old, value = np.nonzero((probs > 0)[places])
        self.box_of, self.share = self.box_of[old], self.share[old] * probs[places[old], value]
        self.indices = {name: each[old] for name, each in self.indices.items()}
        self.indices[concept.name] = value
        self.uncertain.append(concept)

    def _of_images(self, concept: Concept) -> np.ndarray:
        output = self.scenes.output(concept)
        if _is_uncertain(output):
            raise self.scenes.error(
                f"'{concept.name}' describes a whole image, and so needs a value and not "
                "probabilities; declare it 'given' to take the most probable one"
            )
        return output.values().numpy(force=True)

    def code(self, value: Value) -> float:
        """A value as a number, so that values match by name across concepts."""
        if not isinstance(value, str):
            return float(value)
        return self._names.setdefault(value, _FIRST_NAME - len(self._names))

    def codes(self, values: Iterable[Value]) -> np.ndarray:
        return np.array([self.code(value) for value in values])

    def likeliest(self, chance: np.ndarray | None = None) -> np.ndarray:
        """The variant of each box whose share, or else whose `chance`, is the largest."""
        if not self.has_variants:
            return self.box_of
        return first_largest(self.share if chance is None else chance, self.box_of)

    @property
    def is_likeliest(self) -> np.ndarray:
        """The world of the `hard` reading: the likeliest variant of each box that is likely."""
        is_real = np.zeros(len(self.box_of), bool)
        is_real[self.likeliest()] = self.box_score > 0.5
        return is_real

    def by_box(self, of_variants: np.ndarray) -> np.ndarray:
        """The sum over each box's variants."""
        return np.bincount(self.box_of, of_variants, len(self.order))

    def real(self, chance: np.ndarray) -> np.ndarray:
        """From the probability of each variant, that of each box. Sums may round past 1."""
        return np.where(self.box_score == 1, 1, self.by_box(chance).clip(0, 1))

    def in_input_order(self, by_box: np.ndarray) -> np.ndarray:
        restored = np.empty_like(by_box)
        restored[self.order] = by_box
        return restored

    def places_in_images(self, variants: np.ndarray) -> np.ndarray:
        """The number of each one's box within its image, from 0."""
        return self.box_of[variants] - self.box_of[self.first_box[self.image_of[variants]]]

    def chunks(self) -> Iterator[range]:
        """Runs of images whose pairs of boxes are few enough to stay near the cache."""
        for start, stop in runs((1 + np.diff(self.first_box)) ** 2, SMALL):
            yield range(start, stop)


def _is_uncertain(output: Output) -> bool:
    return output.kind != "values" and not output.concept.given
