"""The concepts that a table's columns imply, for a detector that has no rules to declare them."""

from collections.abc import Sequence
from math import prod

import numpy as np

from mlnood.data.arrays import BLANKS, text
from mlnood.data.layout import INTEGER, PREDICTED_NAME, case_fold, is_layout_name, loose_spelling
from mlnood.data.store import ColumnStore
from mlnood.errors import DataError
from mlnood.schema import BOOLEAN, Concept, Domain, Value

MOST_VALUES = 1000  # an observed column with more distinct values is an id or a measurement

_BOOLEAN_WORDS = ({"false", "true"}, {"no", "yes"})
_BOOLEAN_NUMBERS = ({"0", "1"}, {"-1", "1"})

Axes = list[tuple[Value, ...]]  # the names along each axis of an array, past its rows


def implied_concepts(store: ColumnStore) -> tuple[Concept, ...]:
    """One for each column of logits or probabilities; if there are none, for observed columns."""
    masked = _masked_domains(store)
    stems = _predicted_stems(store)
    if stems:
        return tuple(
            _predicted_concept(name, _axes(store, stem), masked) for name, stem in stems.items()
        )
    observed = (_observed_concept(store, name) for name in store)
    return tuple(concept for concept in observed if concept is not None)


def _masked_domains(store: ColumnStore) -> list[Domain]:
    """A domain for each array `<domain>_mask` that has one axis."""
    domains = []
    for name in dict.fromkeys(column.rpartition("_mask")[0] for column in store):
        axes = _axes(store, f"{name}_mask") if name else []
        if len(axes) == 1:
            domains.append(Domain(name, axes[0]))
    return domains


def _predicted_stems(store: ColumnStore) -> dict[str, str]:
    """For each concept's name, the stem of its logits or else of its probabilities."""
    stems = {}
    for match in filter(None, map(PREDICTED_NAME.fullmatch, store)):
        name, kind = match["concept"], match["kind"]
        if kind == "logits" or name not in stems:
            stems[name] = f"{name}_{kind}"
    return stems


def _axes(store: ColumnStore, stem: str) -> Axes:
    if stem in store.column_names:
        return _numbered_axes(store[stem].shape)
    endings = store.endings(stem)
    if not endings:
        return []
    # Names may hold underscores, so only leading numbers can be told apart as further axes.
    split = [ending.split("_") for ending in endings]
    equally_long = len(set(map(len, split))) == 1
    if equally_long and all(word.isdecimal() for words in split for word in words[:-1]):
        axes = [distinct_values(words) for words in zip(*split, strict=True)]
        if prod(map(len, axes)) == len(endings):
            return axes
    return [distinct_values(endings)]


def _numbered_axes(shape: Sequence[int]) -> Axes:
    return [tuple(range(size)) for size in shape[1:]]


def distinct_values(words: Sequence[str]) -> tuple[Value, ...]:
    """Sorted if they are all numbers, and otherwise in the order in which they come."""
    values = [int(loose_spelling(word)) if INTEGER.fullmatch(word) else word for word in words]
    distinct = list(dict.fromkeys(values))
    if all(isinstance(value, int) for value in distinct):
        distinct.sort()
    return tuple(distinct)


def _predicted_concept(name: str, axes: Axes, masked: list[Domain]) -> Concept:
    """The last axis holds the values, unless every axis holds the objects of one masked domain."""
    objects_only = not axes or any(set(axes) == {domain.objects} for domain in masked)
    if objects_only:
        return Concept(name, BOOLEAN, _domains(axes, masked))
    *arguments, values = axes
    if not values:
        raise DataError(f"the outputs for '{name}' have no values")
    if len(values) == 1 or set(values) in _BOOLEAN_WORDS:
        values = BOOLEAN
    return Concept(name, values, _domains(arguments, masked))


def _domains(axes: Axes, masked: list[Domain]) -> tuple[Domain, ...]:
    """Each axis is a masked domain with the same objects, or else one named for its size."""
    by_objects = {domain.objects: domain for domain in masked}
    return tuple(by_objects.get(axis, Domain(f"object{len(axis)}", axis)) for axis in axes)


def domains_of(store: ColumnStore, shape: Sequence[int]) -> tuple[Domain, ...]:
    """The arguments of an observed array of this shape."""
    return _domains(_numbered_axes(shape), _masked_domains(store)) if len(shape) > 1 else ()


def is_boolean(words: Sequence[str]) -> bool:
    spellings = set(map(loose_spelling, words))
    pairs = (*_BOOLEAN_WORDS, *_BOOLEAN_NUMBERS)
    return bool(spellings) and any(spellings <= pair for pair in pairs)


def _observed_concept(store: ColumnStore, name: str) -> Concept | None:
    """None for a column that looks like an id, a measurement or a constant."""
    if is_layout_name(name) or name in ("", "id"):
        return None
    column = store[name]
    if not isinstance(column, np.ndarray):
        column = column.cpu()
    cells = set(column.ravel().tolist())
    try:
        words = sorted({case_fold(text(cell)) for cell in cells} - BLANKS)
    except DataError:  # bytes that are no text, as of an image
        return None
    spellings = set(map(loose_spelling, words))
    domains = domains_of(store, column.shape)

    if is_boolean(words):
        return Concept(name, BOOLEAN, domains)
    is_measurement = any(map(_is_fraction, spellings))
    is_identifier = len(words) == store.rows and store.rows > 10
    if is_measurement or is_identifier or not 2 <= len(words) <= MOST_VALUES:
        return None
    return Concept(name, distinct_values(words), domains)


def _is_fraction(word: str) -> bool:
    digits = word.replace(".", "", 1).lstrip("-")
    return "." in word and digits.isdecimal()
