"""Column names: what a suffix means, and which flat columns make up which array.

An array such as `color_probs` is one column with several axes, or else several *flat* columns with
one number in each cell. In the flat column `color_probs_red`, the *stem* `color_probs` names the
array, and the *ending* `red` names a place in it.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mlnood.display import listing
from mlnood.errors import DataError
from mlnood.schema import Concept, Value

T = TypeVar("T")

PREDICTED_NAME = re.compile(r"(?P<concept>.+?)_(?P<kind>logits|probs)(?:_.+)?", re.DOTALL)
NUMERIC_NAME = re.compile(r".+_(logits|probs)(_.+)?|features(_\d+)?|.+_score", re.DOTALL)
_ANNOTATION_NAME = re.compile(r".+_(labels|mask)(_.+)?", re.DOTALL)
INTEGER = re.compile(r"[+-]?\d{1,18}(?:\.0*)?")

_BOOLEAN_SPELLINGS = {
    **dict.fromkeys(["false", "f", "no", "n", "off", "0"], 0),
    **dict.fromkeys(["true", "t", "yes", "y", "on", "1"], 1),
}
# Word processors and spreadsheets replace quotation marks and hyphens as they are typed, and
# exports of fixed width pad a cell with NULs.
_PLAIN_PUNCTUATION = str.maketrans("‘’“”‐–—−", "''\"\"----", "\0")

Axis = Sequence[Value]  # the words by which endings name the places along it


class Location(NamedTuple):
    """The columns that hold one array."""

    names: tuple[str, ...]
    flat_shape: tuple[int, ...] | None = None  # of each row, if the columns are flat
    named: bool = False  # for an open concept: the listed values' columns, and then all others

    def describe(self, cell: Sequence[int]) -> str:
        """For a message, the columns that hold this index into a row. It may leave axes out."""
        if self.flat_shape is None:
            within = f" at {list(cell)}" if cell else ""
            return f"column '{self.names[0]}'{within}"
        names = np.array(self.names).reshape(self.flat_shape)[tuple(cell)].ravel()
        if len(names) == 1:
            return f"column '{names[0]}'"
        return f"columns '{names[0]}' to '{names[-1]}'"


def case_fold(name: Any) -> str:
    return str(name).strip().casefold()


def column_name(key: Any) -> str:
    """Case-folded; a heading in words, such as `Color Logits Red`, gets its underscores."""
    name = case_fold(key)
    if " " in name and not is_layout_name(name):
        underscored = name.replace(" ", "_")
        if is_layout_name(underscored):
            return underscored
    return name


def by_column_name(entries: Mapping[Any, T]) -> dict[str, T]:
    """The same entries under their column names, which must differ."""
    renamed = {}
    for key, value in entries.items():
        name = column_name(key)
        if name in renamed:
            raise DataError(repeated_name_message(name))
        renamed[name] = value
    return renamed


def repeated_name_message(name: str) -> str:
    return f"two columns are named '{name}', if case and spaces are ignored"


def is_layout_name(name: str) -> bool:
    """Whether the name says what the column is, as `features` and a suffix like `_logits` do."""
    return bool(NUMERIC_NAME.fullmatch(name) or _ANNOTATION_NAME.fullmatch(name))


def loose_spelling(name: Any) -> str:
    """A spelling under which `No entry`, `no-entry` and `no_entry` agree, as do 7, 07 and 7.0."""
    word = unicodedata.normalize("NFKC", case_fold(name)).translate(_PLAIN_PUNCTUATION)
    if INTEGER.fullmatch(word):
        return str(int(word.partition(".")[0]))
    return re.sub(r"(?<=\S)[\s_-]+", "_", word)


def index_of(word: str, concept: Concept) -> int | None:
    """Which value a word means: its name or, if no value is a number, its index."""
    spellings = _BOOLEAN_SPELLINGS if concept.boolean else _spellings(concept.values)
    return spellings.get(case_fold(word), spellings.get(loose_spelling(word)))


@lru_cache(maxsize=4096)
def _spellings(values: tuple[Value, ...]) -> dict[str, int]:
    """The index that each spelling means. An exact name beats a loose one, and that an index."""
    spellings = {}
    if not any(isinstance(value, int) for value in values):
        spellings = {str(index): index for index in range(len(values))}
    loose = list(map(loose_spelling, values))
    meanings = Counter(loose)
    spellings |= {word: index for index, word in enumerate(loose) if meanings[word] == 1}
    return spellings | {case_fold(value): index for index, value in enumerate(values)}


@lru_cache(maxsize=16)  # every chunk of a file has the same names
def endings_by_stem(names: tuple[str, ...]) -> dict[str, list[str]]:
    """Every way to split the names at an underscore."""
    endings: dict[str, list[str]] = {}
    for name in names:
        underscore = name.find("_")
        while underscore >= 0:
            endings.setdefault(name[:underscore], []).append(name[underscore + 1 :])
            underscore = name.find("_", underscore + 1)
    return endings


def numbered_columns(stem: str, endings: Iterable[str]) -> Location | None:
    """`features_0`, `features_1`, ... in the order of their numbers, which may start at 1."""
    numbered = sorted((int(ending), f"{stem}_{ending}") for ending in endings if ending.isdecimal())
    if not numbered:
        return None
    numbers, names = zip(*numbered, strict=True)
    start = 0 if numbers[0] == 0 else 1
    for expected, number in enumerate(numbers, start):
        if number != expected:
            raise DataError(f"column '{stem}_{expected}' is missing, but there is one for {number}")
    return Location(names, (len(names),))


class _Mismatch(NamedTuple):
    """The endings in which some flat columns differ from those that a concept needs."""

    missing: list[str]
    undeclared: list[str]

    def describe(self, stem: str) -> str:
        problems = []
        for problem, endings in (("missing", self.missing), ("not declared", self.undeclared)):
            if endings:
                names = [f"{stem}_{ending}" for ending in endings]
                problems.append(f"{problem}: {listing(names, 4)}")
        return "; ".join(problems)


@lru_cache(maxsize=4096)
def flat_columns(
    stem: str, concept: Concept, predicted: bool, endings: tuple[str, ...]
) -> Location | None:
    """The flat columns of a concept's array `stem`, in the order of its declaration.

    Columns that match only in part are an error, which describes the closest match.
    """
    mismatches = []
    for spell in (case_fold, loose_spelling):
        by_spelling = {spell(ending): ending for ending in endings}
        for axes in _possible_axes(concept, predicted):
            wanted = ["_".join(map(spell, words)) for words in product(*axes)]
            missing = [spelling for spelling in wanted if spelling not in by_spelling]
            matched = {by_spelling[spelling] for spelling in wanted if spelling in by_spelling}
            # Beside observed values, a name like `digit_labels_0` is another array's.
            undeclared = [ending for ending in endings if predicted and ending not in matched]
            if len(matched) == len(wanted) and not undeclared:
                names = tuple(f"{stem}_{by_spelling[spelling]}" for spelling in wanted)
                return Location(names, tuple(map(len, axes)))
            if matched or predicted:
                mismatches.append(_Mismatch(missing, undeclared))
    if not mismatches:
        return None
    closest = min(mismatches, key=lambda mismatch: len(mismatch.missing))
    raise DataError(f"the {stem}_* columns do not match {concept.name}; {closest.describe(stem)}")


def _possible_axes(concept: Concept, predicted: bool) -> Iterator[tuple[Axis, ...]]:
    """Each way to name the array's axes: one for each argument, and perhaps one for the values."""
    arguments = [_axis_namings(domain.objects) for domain in concept.domains]
    if arguments and (concept.boolean or not predicted):
        yield from product(*arguments)
    if predicted and concept.boolean:
        yield from product(*arguments, [("false", "true"), ("no", "yes"), (0, 1)])
    elif predicted:
        yield from product(*arguments, _axis_namings(concept.values))


def _axis_namings(values: Axis) -> list[Axis]:
    """An axis goes by its names or, unless those are numbers themselves, by its indices."""
    if any(INTEGER.fullmatch(str(value)) for value in values):
        return [values]
    return [values, range(len(values))]
