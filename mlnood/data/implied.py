"""The declarations that a table's columns imply."""

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from mlnood.data.arrays import BLANKS, text
from mlnood.data.layout import INTEGER, PREDICTED, fold, is_ours, loose
from mlnood.errors import DataError
from mlnood.schema import BOOLEAN, Concept, Domain, Value

if TYPE_CHECKING:
    from mlnood.data.table import Table

MOST_VALUES = 1000  # an observed column with more distinct values is an id or a measurement

_BOOLEANS = ({"false", "true"}, {"no", "yes"})

Axes = list[tuple[Value, ...]]


def concepts(table: "Table") -> tuple[Concept, ...]:
    """One for each column of logits or probabilities; if there are none, for observed columns."""
    masks = [
        Domain(stem.removesuffix("_mask"), axes[0])
        for stem in dict.fromkeys(name.rpartition("_mask")[0] + "_mask" for name in table)
        if stem != "_mask" and len(axes := _axes(table, stem)) == 1
    ]
    stems: dict[str, str] = {}
    for match in filter(None, map(PREDICTED.fullmatch, table)):
        if match[2] == "logits" or match[1] not in stems:
            stems[match[1]] = f"{match[1]}_{match[2]}"
    found = [_predicted(name, _axes(table, stem), masks) for name, stem in stems.items()]
    return tuple(found or filter(None, (_observed(table, name, masks) for name in table)))


def _axes(table: "Table", stem: str) -> Axes:
    if stem in table._columns:
        return [tuple(range(size)) for size in table[stem].shape[1:]]
    ends = table._endings(stem)
    # Names may hold underscores, so only leading numbers can be told apart as further axes.
    parts = [end.split("_") for end in ends]
    if len(set(map(len, parts))) == 1 and all(p.isdecimal() for ps in parts for p in ps[:-1]):
        axes = [_values(axis) for axis in zip(*parts, strict=True)]
        if prod(map(len, axes)) == len(ends):
            return axes
    return [_values(ends)] if ends else []


def _values(words: Sequence[str]) -> tuple[Value, ...]:
    values = [int(loose(w)) if INTEGER.fullmatch(w) else w for w in words]
    distinct = list(dict.fromkeys(values))
    return tuple(distinct if str in map(type, distinct) else sorted(distinct))


def _predicted(name: str, axes: Axes, masks: list[Domain]) -> Concept:
    values: tuple[Value, ...] = BOOLEAN
    if axes and not any(mask.objects == axes[-1] for mask in masks if len(set(axes)) == 1):
        *axes, last = axes
        if not last:
            raise DataError(f"the outputs for '{name}' have no values")
        if len(last) > 1 and set(last) not in _BOOLEANS:
            values = last
    return Concept(name, values, _domains(axes, masks))


def _domains(axes: Axes, masks: list[Domain]) -> tuple[Domain, ...]:
    named = {mask.objects: mask for mask in masks}
    return tuple(named.get(axis, Domain(f"object{len(axis)}", axis)) for axis in axes)


def _observed(table: "Table", name: str, masks: list[Domain]) -> Concept | None:
    if is_ours(name) or name in ("", "id"):
        return None
    column = table[name]
    column = column if isinstance(column, np.ndarray) else column.cpu()
    words = sorted({fold(text(cell)) for cell in set(column.ravel().tolist())} - BLANKS)
    domains = _domains([tuple(range(size)) for size in column.shape[1:]], masks)
    spelt = set(map(loose, words))
    if spelt and any(spelt <= truths for truths in (*_BOOLEANS, {"0", "1"}, {"-1", "1"})):
        return Concept(name, BOOLEAN, domains)
    fractions = any(w.replace(".", "", 1).lstrip("-").isdecimal() and "." in w for w in spelt)
    identifier = len(words) == table.rows > 10
    if not 1 < len(words) <= MOST_VALUES or fractions or identifier:
        return None
    return Concept(name, _values(words), domains)
