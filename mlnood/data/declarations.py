"""What a rule file should declare for a table, and why it should leave the other columns out."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any
from unicodedata import normalize

import numpy as np
import torch
from torch import Tensor

from mlnood.data.arrays import BLANKS, text
from mlnood.data.boxes import CLASS, CORNERS
from mlnood.data.implied import MOST_VALUES, distinct_values, domains_of, is_boolean
from mlnood.data.layout import PREDICTED_NAME, case_fold, is_layout_name
from mlnood.data.scenes import Scenes
from mlnood.data.table import Table
from mlnood.errors import DataError
from mlnood.schema import ANY_BOX, BOOLEAN, OTHER, Concept, Domain, Number

CODES = range(-1, 11)  # whole numbers among these, if they repeat, are ratings or categories
MOST_CELLS = 100  # in a row of one column; a larger array is an image or an embedding
_NEARLY_ALL = 0.9
_MOST_PLACEHOLDERS = 3  # such as "?" among numbers; with more words, they are codes with slips
_FEWEST_ROWS = 10  # in fewer, it says nothing that all cells differ

_BOX = Domain("box", (ANY_BOX,))
_BUILT_IN_COLUMNS = {"image", *CORNERS, "score", "width", "height"}
_PREDICTED_CLASS = (f"{CLASS}_logits", f"{CLASS}_probs")

_ID_NAME = re.compile(r"(.*[ _.-])?id|index|unnamed: \d+|")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    rf"""\d{{4}}[-/]\d\d?[-/]\d\d?.*               # 2024-01-31
       | \d\d?[-./]\d\d?[-./]\d{{4}}.*             # 31.01.2024
       | \d\d?\.?[ -]{_MONTH}[ -]\d\d.*           # 31 Jan 2024
       | {_MONTH}\ \d\d?,?\ \d{{4}}.*              # January 31, 2024
       | \d\d?:\d\d(:\d\d.*)?                     # 14:30""",
    re.VERBOSE,
)
_DRESSED_NUMBER = re.compile(
    r"""[$€£]\ ?-?[\d,.]+ | -?[\d,.]+\ ?[%$€£]    # with a unit
      | -?\d+([,.]\d+)*,\d+(\.\d+)?               # with a comma
      | -?\d{1,3}(\s\d{3})+([,.]\d+)?             # with spaces between the thousands""",
    re.VERBOSE,
)


@dataclass
class Declarations:
    declared: list[Concept | Number] = field(default_factory=list)  # in the columns' order
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by reason
    with_gaps: list[str] = field(default_factory=list)  # declared, but some cells are empty
    domains: tuple[Domain, ...] = ()  # to declare even if nothing else takes them
    from_digits: list[str] = field(default_factory=list)  # Boolean, but perhaps a count of 0 or 1


class _LeftOut(Exception):
    """Its argument is the reason."""


def declarations_for(table: Table) -> Declarations:
    found = Declarations()
    if any(map(PREDICTED_NAME.fullmatch, table)):
        found.declared += table.concepts()
    predicted = {concept.name for concept in found.declared}
    for name in table:
        if PREDICTED_NAME.fullmatch(name):
            continue  # it is part of a declaration already
        try:
            _refuse_by_name(table, name, predicted)
            cells = _Cells(table, name)
            declared = cells.declaration()
            if predicted and not cells.has_fractions:
                raise _LeftOut("observed, beside a network's outputs; declare it if rules need it")
        except _LeftOut as reason:
            found.left_out[str(reason)].append(name)
            continue
        found.declared.append(declared)
        if cells.has_gaps:
            found.with_gaps.append(name)
        if isinstance(declared, Concept) and declared.boolean and cells.are_digits:
            found.from_digits.append(name)
    for name in table.uneven:
        found.left_out["not one entry for each row"].append(name)
    _leave_out_deviations(found)
    return found


def declarations_for_scenes(scenes: Scenes) -> Declarations:
    """A column describes the image if all lines of each image agree on it, and else the box."""
    if not len(scenes.boxes):
        raise scenes.error("no image has a box")
    lines, found = scenes.boxes.table, Declarations(domains=(_BOX,))
    names = [name for name in lines if name not in _BUILT_IN_COLUMNS]
    if CLASS in names and not any(name.startswith(_PREDICTED_CLASS) for name in names):
        names.remove(CLASS)  # a concept even if it holds numbers, or only one class
        found.declared.append(replace(_Cells(lines, CLASS).open_concept(), domains=(_BOX,)))
    of_images = [name for name in names if _describes_image(scenes, name)]
    of_boxes = [name for name in names if name not in of_images]
    for table, columns, domains in (lines, of_boxes, (_BOX,)), (scenes, of_images, ()):
        if not columns:
            continue
        part = declarations_for(Table({name: table[name] for name in columns}))
        for reason, left_out in part.left_out.items():
            found.left_out[reason] += left_out
        for each in part.declared:
            if each.domains or each.name in part.with_gaps:
                found.left_out["scenes take one value on each line"].append(each.name)
                continue
            found.declared.append(replace(each, domains=domains))
            if each.name in part.from_digits:
                found.from_digits.append(each.name)
    return found


def _describes_image(scenes: Scenes, name: str) -> bool:
    if is_layout_name(name) or len(scenes.boxes) <= scenes.rows:  # single boxes agree on everything
        return False
    try:
        scenes[name]
    except DataError:
        return False
    return True


def _refuse_by_name(table: Table, name: str, predicted: set[str]) -> None:
    if name in predicted:
        raise _LeftOut("the network's outputs of the same name come first")
    if _ID_NAME.fullmatch(name):
        raise _LeftOut("an id")
    if name.endswith("_score"):  # in a plain table, such as credit_score, it is just a number
        if predicted:
            raise _LeftOut("a detector's score, for --base")
    elif name.endswith("_mask") and np.ndim(table[name]) == 1:
        return  # such as face_mask: a mask of objects would have an axis for them
    elif is_layout_name(name):
        raise _LeftOut("labels, features or a mask, which need no declaration")


def _leave_out_deviations(found: Declarations) -> None:
    deviations = {f"{each.name}_std" for each in found.declared if isinstance(each, Number)}
    for each in [each for each in found.declared if each.name in deviations]:
        found.declared.remove(each)
        found.left_out["a number's standard deviation, which is read with it"].append(each.name)


class _Cells:
    """One column's distinct cells: the numbers, and the words with how often each occurs."""

    def __init__(self, table: Table, name: str) -> None:
        self._name = name
        self._rows = table.rows
        column = table[name]
        if not isinstance(column, Tensor | np.ndarray) or _holds_times(column):
            raise _LeftOut("dates, or other cells that are neither numbers nor text")
        if prod(column.shape[1:]) > MOST_CELLS:
            raise _LeftOut(f"more than {MOST_CELLS} entries in each row, as of an image")
        self._domains: tuple[Domain, ...] = domains_of(table, column.shape)
        self._size = prod(column.shape)
        if isinstance(column, Tensor):
            numbers = column.double().numpy(force=True).ravel()
            self._words: Counter[str] = Counter()
        else:
            numbers, self._words = _numbers_and_words(column)
        self._is_boolean_type = column.dtype is torch.bool
        self._in_order = numbers[~np.isnan(numbers)]
        self._numbers = np.unique(self._in_order)
        self.has_gaps = len(self._in_order) + self._words.total() < self._size

    @property
    def has_fractions(self) -> bool:
        return not self._words and bool((self._numbers != self._numbers.round()).any())

    @property
    def are_digits(self) -> bool:
        """Whether the cells are numbers, and neither words nor Booleans by their type."""
        return not self._words and not self._is_boolean_type

    def declaration(self) -> Concept | Number:
        if not self._words and not len(self._numbers):
            raise _LeftOut("empty")
        if self.are_digits and self._numbers.tolist() in ([0], [1], [-1]):
            return self._number()  # all zeros may be a flag or a count, and a number takes either
        if not self._words:
            return self._concept() if self._holds_codes else self._number()
        are_few = self._words.total() <= (1 - _NEARLY_ALL) * self._size
        if are_few and len(self._words) <= _MOST_PLACEHOLDERS and not self._holds_codes:
            example = next(iter(self._words))[:30]
            raise _LeftOut(f"numbers, but for cells such as {example!r}; empty those")
        return self._concept()

    @property
    def _holds_codes(self) -> bool:
        if not np.isin(self._numbers, CODES).all():
            return False
        they_repeat = 2 * len(self._numbers) <= len(self._in_order)
        return they_repeat or is_boolean([str(number) for number in self._numbers])

    def _number(self) -> Number:
        steps = np.diff(self._in_order)
        if self._rows > _FEWEST_ROWS and not self._domains and (steps == 1).all():
            raise _LeftOut("an id")  # it counts the rows
        return Number(self._name, self._domains)

    def _all_words(self) -> list[str]:
        numerals = [str(number).removesuffix(".0") for number in self._numbers]
        return sorted([*self._words, *numerals])

    def _concept(self) -> Concept:
        words = self._all_words()
        if is_boolean(words):
            return Concept(self._name, BOOLEAN, self._domains)
        if len(words) == 1:
            raise _LeftOut("it never varies")
        if _nearly_all_match(_DATE, self._words):
            raise _LeftOut("dates, or other cells that are neither numbers nor text")
        if _nearly_all_match(_DRESSED_NUMBER, self._words):
            raise _LeftOut("numbers with a unit or a thousands separator; remove those")
        if self._rows > _FEWEST_ROWS and len(words) > _NEARLY_ALL * self._size:
            raise _LeftOut("an id or free text: nearly every row has another value")
        if len(words) > MOST_VALUES:
            raise _LeftOut(f"an id or free text: it has more than {MOST_VALUES:,} values")
        return self.open_concept()

    def open_concept(self) -> Concept:
        values = [value for value in distinct_values(self._all_words()) if value != OTHER]
        return Concept(self._name, (*values, OTHER), self._domains, open=True)


def _holds_times(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.dtype.kind in "mM"


def _numbers_and_words(column: np.ndarray) -> tuple[np.ndarray, Counter[str]]:
    """Each cell as a number, or else NaN; and the words among the cells, case-folded."""
    # "None" as text is the name of a value, as in a column of options; Python's None is a gap.
    try:
        cells = ["" if cell is None else case_fold(text(cell)) for cell in column.ravel().tolist()]
    except DataError:
        raise _LeftOut("bytes that are not UTF-8 text, as of an image") from None
    numbers = {}
    words: Counter[str] = Counter()
    for cell, count in Counter(cells).items():
        if cell in BLANKS and cell != "none":
            continue
        if _is_number(cell):
            numbers[cell] = float(cell)
        else:
            words[normalize("NFC", cell)] += count  # an accent has two encodings
    return np.array([numbers.get(cell, np.nan) for cell in cells]), words


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return not re.match(r"0\d", cell)  # a code, such as 007


def _nearly_all_match(pattern: re.Pattern[str], words: Counter[str]) -> bool:
    matching = sum(count for word, count in words.items() if pattern.fullmatch(word))
    return bool(words) and matching >= _NEARLY_ALL * words.total()
