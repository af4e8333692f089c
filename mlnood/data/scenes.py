"""Scenes: images with any number of boxes, checked, from a table with a line for each box."""

import copy
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from torch import Tensor

from mlnood.data.arrays import as_numbers
from mlnood.data.table import Table
from mlnood.data.writing import carried
from mlnood.display import counted, listing
from mlnood.errors import DataError
from mlnood.schema import Concept, Number

CORNERS = ("x1", "y1", "x2", "y2")
CLASS = "kind"  # the column in which the readers of other formats put a box's class
MOST_BOXES = 10_000  # in one image

# How such a format gave its classes: by name, counted from 0, or by ids that say nothing.
Classes = Literal["names", "indices", "ids"]


class Scenes:
    """A row for each image, in the order of their first lines. Boxes keep the order of the input.

    images: their names. image_of: each box's row. corners: (boxes, 4), as given.
    score: the probability that each box is real. size: (rows, 2), or ones if it is not known.
    """

    def __init__(self, table: Table, classes: Classes | None = None) -> None:
        _check_columns(table)
        self.paths, self._table, self._classes = table.paths, table, classes
        self.images, row_of_line = _images(table)
        self._first_lines = np.unique(row_of_line, return_index=True)[1]

        corners = np.column_stack([_numbers(table, name) for name in CORNERS])
        has_score = "score" in table
        score = _numbers(table, "score") if has_score else np.ones(table.rows)
        is_blank = np.isnan(corners).all(1)  # the line of an image with no box
        if has_score:
            is_blank &= ~(score > 0)
        self._lines = np.flatnonzero(~is_blank)
        self.image_of = row_of_line[self._lines]
        self.corners, self.score = corners[self._lines], score[self._lines]
        self._check_boxes()
        self.size = self._sizes()

    @property
    def rows(self) -> int:
        return len(self.images)

    def __len__(self) -> int:
        return self.rows

    def __repr__(self) -> str:
        return f"<Scenes: {counted(self.rows, 'image')}, {len(self.score):,} boxes>"

    def take(self, rows: Any) -> Self:
        """Some of the images, by a slice, their row numbers or a Boolean mask."""
        if not isinstance(rows, slice):
            rows = np.atleast_1d(rows.cpu() if isinstance(rows, Tensor) else rows)
        try:
            chosen = np.arange(self.rows)[rows]
        except IndexError as error:
            raise DataError(f"cannot take these rows of {self.rows}: {error}") from None
        if not 0 < len(chosen) == len(np.unique(chosen)):
            raise DataError("take at least one image, and each at most once")
        new_row = np.full(self.rows, -1)
        new_row[chosen] = np.arange(len(chosen))
        boxes = new_row[self.image_of] >= 0

        part = copy.copy(self)
        part.images = [self.images[row] for row in chosen]
        part.size, part._first_lines = self.size[chosen], self._first_lines[chosen]
        part.image_of, part._lines = new_row[self.image_of[boxes]], self._lines[boxes]
        part.corners, part.score = self.corners[boxes], self.score[boxes]
        return part

    def box_numbers(self) -> np.ndarray:
        """Each box's place among those of its image, from 0."""
        order = np.argsort(self.image_of, kind="stable")
        rows = self.image_of[order]
        numbers = np.empty_like(order)
        numbers[order] = np.arange(len(rows)) - np.searchsorted(rows, rows)
        return numbers

    # The columns that rules read: a value for each box, or for each image if it takes no argument

    def indices(self, concept: Concept, may_be_class: bool = False) -> np.ndarray:
        """Of a concept's observed values. If it `may_be_class`, a format's class feeds it."""
        name = concept.name
        if may_be_class and self._classes:
            name = CLASS
            self._check_classes(concept)
        if name not in self._table:
            self._refuse_probabilities(name)
        column = replace(concept, name=name, domains=())

        def read(lines: Table) -> np.ndarray:
            self._require(name)
            return _Column(lines, name).output(column).values().numpy(force=True)

        return self._of_boxes_or_images(concept, read).astype(np.int64)

    def numbers(self, number: Number) -> np.ndarray:
        if f"{number.name}_std" in self._table:
            raise self._table.error(f"scenes take numbers as they are: drop '{number.name}_std'")

        def read(lines: Table) -> np.ndarray:
            values = _numbers(lines, number.name)
            for line in np.flatnonzero(~np.isfinite(values))[:1]:
                raise DataError(f"{lines.place(line)}: '{number.name}' is not a finite number")
            return values

        return self._of_boxes_or_images(number, read)

    def real_labels(self) -> np.ndarray:
        """For each box 1, 0, or NaN where the label is empty."""
        self._require("real_labels")
        column = _Column(self._table.take(self._lines), "real_labels")
        output = column.output(Concept("real_labels"), missing=True)
        labels = output.values().double().numpy(force=True)
        if output.missing is None:
            return labels
        return np.where(output.missing.numpy(force=True), np.nan, labels)

    def _of_boxes_or_images(self, declared: Concept | Number, read: Any) -> np.ndarray:
        of_boxes = read(self._table.take(self._lines)) if len(self._lines) else np.zeros(0)
        if declared.domains:
            return of_boxes
        of_images = read(self._table.take(self._first_lines))
        complaint = f"'{declared.name}' is declared for the whole image, but its lines differ"
        self._refuse(of_boxes != of_images[self.image_of], complaint)
        return of_images

    def _require(self, name: str) -> None:
        if name not in self._table:
            raise self._table.error(f"no column '{name}'; found {listing(self._table)}")

    def _refuse_probabilities(self, name: str) -> None:
        if any(each.startswith((f"{name}_probs", f"{name}_logits")) for each in self._table):
            raise self._table.error(
                f"on scenes a concept needs one value for each box, in the column '{name}', and "
                "not probabilities. Give each likely value a line and a score of its own"
            )

    def _check_classes(self, concept: Concept) -> None:
        """A number is a place in the concept's list only if that lists all classes in order."""
        is_named = isinstance(concept.values[0], str)
        is_unclear = self._classes == "ids" or (self._classes == "indices" and concept.open)
        if is_named and is_unclear and len(self._lines):
            raise DataError(
                f"the classes of these boxes are numbers, and '{concept.name}' lists names: "
                "pass names=, or for COCO results annotations=, to mlnood.detections"
            )

    # Checks

    def _refuse(self, is_bad: np.ndarray | np.bool_, complaint: str) -> None:
        for box in np.flatnonzero(is_bad)[:1]:
            image, corners = self.images[self.image_of[box]], self.corners[box]
            shown = ", ".join(f"{corner:g}" for corner in corners)
            raise self._table.error(f"image {image!r}, box ({shown}): {complaint}")

    def _check_boxes(self) -> None:
        x1, y1, x2, y2 = self.corners.T
        self._refuse(~np.isfinite(self.corners).all(1), "a corner is empty or not finite")
        self._refuse(
            (x2 < x1) | (y2 < y1),
            "it is inverted. x1, y1 is the top left corner and x2, y2 the bottom right one; "
            "a width and a height have to be added to the first",
        )
        is_probability = (self.score >= 0) & (self.score <= 1)
        self._refuse(~is_probability, "its score is not a probability from 0 to 1")
        is_crowded = np.bincount(self.image_of)[self.image_of] > MOST_BOXES
        self._refuse(is_crowded, f"the image has more boxes than the limit of {MOST_BOXES:,}")

    def _sizes(self) -> np.ndarray:
        if "width" not in self._table:
            return np.ones((self.rows, 2))
        by_line = np.column_stack([_numbers(self._table, name) for name in ("width", "height")])
        of_boxes = by_line[self._lines]
        is_size = np.isfinite(of_boxes) & (of_boxes > 0)
        self._refuse(~is_size.all(1), "the image's width and height must be above 0")
        sizes = np.ones((self.rows, 2))
        sizes[self.image_of] = of_boxes
        differs = (of_boxes != sizes[self.image_of]).any(1)
        self._refuse(differs, "'width' and 'height' are the image's size, but its lines differ")
        if self.corners.max(initial=0) < 2:
            self._refuse(
                (of_boxes > 10).all(1),
                "the corners look like shares, but the size is in pixels; drop 'width' and "
                "'height', or give the corners in pixels",
            )
        return sizes


class _Column(Table):
    """One column of a table, so that no `_probs` beside it is read in its place."""

    def __init__(self, table: Table, name: str) -> None:
        super().__init__({name: table.parsed([name])[0]})
        self._whole = table

    def place(self, row: int) -> str:
        return self._whole.place(row)


def _check_columns(table: Table) -> None:
    if absent := [name for name in ("image", *CORNERS) if name not in table.column_names]:
        message = f"boxes need the columns image, x1, y1, x2 and y2, but lack {listing(absent)}"
        if absent != ["image"] and {"x", "bbox", "box", "boxes"} & set(table):
            message += ". Boxes in another form are ambiguous: corners or sizes, centre or edge"
        raise table.error(f"{message}; found {listing(table)}")
    if ("width" in table) != ("height" in table):
        raise table.error("an image's size needs both 'width' and 'height'")


def _numbers(table: Table, name: str) -> np.ndarray:
    values = table.read_named(name, as_numbers)
    if values.ndim != 1:
        raise table.error(f"'{name}' must hold one number on each line")
    return values.double().numpy(force=True)


def _as_list(column: Any) -> list[Any]:
    if hasattr(column, "to_list"):
        return column.to_list()
    return column.tolist() if hasattr(column, "tolist") else list(column)


def _images(table: Table) -> tuple[list[Any], np.ndarray]:
    """Their names as they were stored, and each line's place among them."""
    column = carried(table, ["image"])["image"]
    repeats = 1
    if str(getattr(column, "dtype", "")) == "String":  # polars' text, slow to hand over by the line
        repeats, column = column.rle().struct.unnest().get_columns()
    names = _as_list(column)
    try:
        rows = {name: row for row, name in enumerate(dict.fromkeys(names))}
    except TypeError:
        raise table.error("'image' must hold one name or number on each line") from None
    row_of_name = np.fromiter(map(rows.__getitem__, names), np.int64, len(names))
    row_of_line = np.repeat(row_of_name, np.asarray(repeats, np.int64))
    for name, row in rows.items():
        if str(name) in ("", "None", "nan", "<NA>"):
            raise DataError(f"{table.place(int((row_of_line == row).argmax()))}: 'image' is empty")
    return list(rows), row_of_line
