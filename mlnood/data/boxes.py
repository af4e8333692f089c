"""The boxes of some images as checked arrays, from a table with a line for each box."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from mlnood.data.arrays import as_numbers
from mlnood.data.output import Output
from mlnood.data.table import Table
from mlnood.display import listing
from mlnood.errors import DataError
from mlnood.schema import Concept

CORNERS = ("x1", "y1", "x2", "y2")
CLASS = "kind"  # the column in which the readers of other formats put a box's class
MOST_BOXES = 10_000  # in one image

# How such a format gave its classes: by name, counted from 0, or by ids that say nothing.
Classes = Literal["names", "indices", "ids"]


class Boxes:
    """In the order of the input.

    line: each box's place in the table. image_of: its image's row. corners: (boxes, 4), as given.
    score: the probability that it is real. size: (images, 2), or ones if that is not known.
    """

    def __init__(
        self, lines: Table, images: list[Any], row_of_line: np.ndarray, classes: Classes | None
    ) -> None:
        self._lines, self._images, self._classes = lines, images, classes
        corners = np.stack([_numbers(lines, name) for name in CORNERS])
        has_score = "score" in lines
        score = _numbers(lines, "score") if has_score else np.ones(lines.rows)
        is_blank = np.isnan(corners).all(0)  # the line of an image with no box
        if has_score:
            is_blank &= ~(score > 0)
        self.line = np.flatnonzero(~is_blank)
        self._kept = self.line if is_blank.any() else slice(None)  # a slice copies nothing
        self.image_of, self.score = row_of_line[self._kept], score[self._kept]
        self.corners = corners[:, self._kept].T
        self._check()
        self.size = self._sizes()

    def __len__(self) -> int:
        return len(self.score)

    @cached_property
    def table(self) -> Table:
        """A line for each box."""
        return self._lines.take(self._kept)

    def output(self, concept: Concept, may_be_class: bool = False) -> Output:
        """A concept of a box. If it `may_be_class`, a format's class feeds it."""
        column = replace(concept, domains=())
        if may_be_class and self._classes:
            self._check_classes(concept)
            column = replace(column, name=CLASS)
        if distinct := _distinct_words(self.table, column.name):
            firsts, place_among_firsts = distinct
            output = self.table.take(firsts).output(column)
            if output.kind == "values":
                return output[place_among_firsts]
        return self.table.output(column)

    def real_labels(self) -> np.ndarray:
        """For each box 1, 0, or NaN where the label is empty."""
        if "real_labels" not in self._lines:
            raise self._lines.error(f"no column 'real_labels'; found {listing(self._lines)}")
        if not len(self):
            return np.zeros(0)
        output = self.table.output(Concept("real_labels"), missing=True)
        labels = output.values().double().numpy(force=True)
        if output.missing is None:
            return labels
        return np.where(output.missing.numpy(force=True), np.nan, labels)

    def _check_classes(self, concept: Concept) -> None:
        """A number is a place in the concept's list only if that lists all classes in order."""
        is_named = isinstance(concept.values[0], str)
        is_unclear = self._classes == "ids" or (self._classes == "indices" and concept.open)
        if is_named and is_unclear:
            raise DataError(
                f"the classes of these boxes are numbers, and '{concept.name}' lists names: "
                "pass names=, or for COCO results annotations=, to mlnood.detections"
            )

    def _refuse(self, is_bad: np.ndarray | np.bool_, complaint: str) -> None:
        if is_bad.any():
            box = is_bad.argmax()
            image = self._images[self.image_of[box]]
            shown = ", ".join(f"{corner:g}" for corner in self.corners[box])
            raise self._lines.error(f"image {image!r}, box ({shown}): {complaint}")

    def _check(self) -> None:
        x1, y1, x2, y2 = self.corners.T
        self._refuse(~np.isfinite(self.corners.T).all(0), "a corner is empty or not finite")
        self._refuse(
            (x2 < x1) | (y2 < y1),
            "it is inverted. x1, y1 is the top left corner and x2, y2 the bottom right one; "
            "a width and a height have to be added to the first",
        )
        is_probability = (self.score >= 0) & (self.score <= 1)
        self._refuse(~is_probability, "its score is not a probability from 0 to 1")
        is_crowded = (np.bincount(self.image_of) > MOST_BOXES)[self.image_of]
        self._refuse(is_crowded, f"the image has more boxes than the limit of {MOST_BOXES:,}")

    def _sizes(self) -> np.ndarray:
        sizes = np.ones((2, len(self._images)))
        if "width" not in self._lines:
            return sizes.T
        for name, of_images in zip(("width", "height"), sizes, strict=True):
            of_boxes = _numbers(self._lines, name)[self._kept]
            is_length = np.isfinite(of_boxes) & (of_boxes > 0)
            self._refuse(~is_length, "the image's width and height must be above 0")
            of_images[self.image_of] = of_boxes
            differs = of_boxes != of_images[self.image_of]
            self._refuse(differs, "'width' and 'height' are the image's size, but its lines differ")
        if self.corners.max(initial=0) < 2:
            self._refuse(
                (sizes[:, self.image_of] > 10).all(0),
                "the corners look like shares, but the size is in pixels; drop 'width' and "
                "'height', or give the corners in pixels",
            )
        return sizes.T


def check_columns(table: Table) -> None:
    if absent := [name for name in ("image", *CORNERS) if name not in table.column_names]:
        message = f"boxes need the columns image, x1, y1, x2 and y2, but lack {listing(absent)}"
        if absent != ["image"] and {"x", "bbox", "box", "boxes"} & set(table):
            message += ". Boxes in another form are ambiguous: corners or sizes, centre or edge"
        raise table.error(f"{message}; found {listing(table)}")
    if ("width" in table) != ("height" in table):
        raise table.error("an image's size needs both 'width' and 'height'")


def finite_numbers(table: Table, name: str) -> np.ndarray:
    """A column that rules declare as a number."""
    if f"{name}_std" in table:
        raise table.error(f"scenes take numbers as they are: drop '{name}_std'")
    values = _numbers(table, name)
    is_finite = np.isfinite(values)
    if not is_finite.all():
        raise DataError(
            f"{table.place(int(is_finite.argmin()))}: '{name}' is not a finite number; scenes take "
            "no gaps, so write any number, such as 0, where the rules do not read it"
        )
    return values


def _distinct_words(table: Table, name: str) -> tuple[np.ndarray, np.ndarray] | None:
    """The line on which each word first stands, and each line's place among those.

    This is only for polars' text, which is slow to hand over line by line.
    """
    if name not in table.column_names:
        return None
    [column] = table.parsed([name])
    if str(getattr(column, "dtype", "")) != "String":
        return None
    import polars as pl

    column = column.fill_null("")
    firsts = column.arg_unique()
    places = column.cast(pl.Enum(column.gather(firsts))).to_physical()
    return firsts.to_numpy(), places.to_numpy().astype(np.int64)


def _numbers(table: Table, name: str) -> np.ndarray:
    values = table.read_named(name, as_numbers)
    if values.ndim != 1:
        raise table.error(f"'{name}' must hold one number on each line")
    return values.double().numpy(force=True)
