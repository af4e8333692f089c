"""The columns that a detector reads, each as one row of zeros with its shape and type.

A recorded graph has fixed inputs, so a fit notes in which form its data came. No value is kept.
"""

import torch
from torch import Tensor

from mlnood.data import Output, Table
from mlnood.data.concept_columns import SUFFIXES
from mlnood.detector.door import Door
from mlnood.schema import Concept

Columns = dict[str, Tensor]


def columns_of(door: Door, table: Table) -> Columns:
    """Flat columns become one array, and words the numbers that stand for them."""
    first_rows = next(table.chunks(64))
    evidence = door.read(first_rows)
    columns: Columns = {}
    for output in [*evidence.outputs.values(), *evidence.masks.values()]:
        if first_rows.has(output.concept):  # or else the head gives it, or it is missing
            name, row_shape = _stored_as(first_rows, output)
            columns[name] = torch.zeros(1, *row_shape, dtype=_dtype(output))
    for name, number in evidence.numbers.items():
        columns[name] = torch.zeros(1, *number.value.shape[1:], dtype=number.value.dtype)
        if number.std is not None:
            columns[f"{name}_std"] = columns[name].clone()
    layout = door.layout
    from_head = layout.head is not None and layout.target and not first_rows.has(layout.target)
    if evidence.features is not None or from_head:
        columns["features"] = torch.zeros(1, layout.width or 0)
    return columns | {f"{name}_score": torch.zeros(1) for name in evidence.scores}


def usual_columns(door: Door) -> Columns:
    """For a model that did not note its own: logits for all that its networks predict."""
    row, layout = door.blank_row(), door.layout
    columns: Columns = {}
    for concept in layout.concepts:
        if concept in layout.predicted:
            columns[f"{concept.name}_logits"] = row.outputs[concept.name].tensor
        else:
            columns[concept.name] = torch.zeros(1, *concept.shape, dtype=_observed_dtype(concept))
    columns |= {f"{name}_score": column for name, column in row.scores.items()}
    if layout.width:
        columns["features"] = torch.zeros(1, layout.width)
    return columns_of(door, Table(columns))


def _stored_as(table: Table, output: Output) -> tuple[str, tuple[int, ...]]:
    concept, row_shape = output.concept, tuple(output.tensor.shape[1:])
    for suffix in SUFFIXES.values():  # in the order in which the door prefers them
        name = concept.name + suffix
        if name in table.column_names:
            return name, tuple(table[name].shape[1:])
        if suffix == SUFFIXES[output.kind]:
            break
    if concept.flags and (matrix := concept.flags.name + suffix) in table:
        return matrix, (len(concept.flags.objects),)
    return name, row_shape


def _dtype(output: Output) -> torch.dtype:
    return _observed_dtype(output.concept) if output.kind == "values" else torch.float32


def _observed_dtype(concept: Concept) -> torch.dtype:
    return torch.bool if concept.boolean else torch.int64
