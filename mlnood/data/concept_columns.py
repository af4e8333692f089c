"""Finding the columns that hold a concept, and reading them as an `Output`."""

import torch
from torch import Tensor

from mlnood.data.array_checks import ArrayError
from mlnood.data.layout import Location, flat_columns
from mlnood.data.output import Kind, Output, observed, predicted
from mlnood.data.store import CPU, ColumnStore
from mlnood.display import listing
from mlnood.errors import DataError, did_you_mean
from mlnood.schema import Concept

# In order of preference, if a concept has several.
_SUFFIXES: dict[Kind, str] = {"logits": "_logits", "probs": "_probs", "values": ""}


def has_output(store: ColumnStore, concept: Concept) -> bool:
    for kind, suffix in _SUFFIXES.items():
        if _locate(store, concept.name + suffix, concept, kind) is not None:
            return True
    return False


def read_output(store: ColumnStore, concept: Concept, missing: bool) -> Output:
    for kind, suffix in _SUFFIXES.items():
        location = _locate(store, concept.name + suffix, concept, kind)
        if location is not None:
            return _checked(store, location, concept, kind, missing)
    if not missing:
        raise _no_column(store, concept.name)
    empty_cells = torch.full((store.rows, *concept.shape), torch.nan, device=store.device)
    return observed(concept, empty_cells, absent_cells(store, concept), missing)


def read_labels(store: ColumnStore, concept: Concept) -> Tensor | None:
    location = _locate(store, f"{concept.name}_labels", concept, "values")
    if location is None:
        return None
    return _checked(store, location, concept, "values", missing=False).values()


def absent_cells(store: ColumnStore, concept: Concept) -> Tensor | None:
    absent = None
    for axis, domain in enumerate(concept.domains):
        mask = domain.mask
        if concept == mask or not has_output(store, mask):
            continue
        left_out = read_output(store, mask, missing=False).values() == 0  # (n, objects)
        along_axis = [1] * len(concept.domains)
        along_axis[axis] = len(domain.objects)
        left_out = left_out.reshape(store.rows, *along_axis).expand(store.rows, *concept.shape)
        absent = left_out if absent is None else absent | left_out
    return absent


def _locate(store: ColumnStore, stem: str, concept: Concept, kind: Kind) -> Location | None:
    """The column named `stem`, or else the flat columns that start so."""
    if stem in store.column_names:
        return Location((stem,))
    if store.uneven:
        store.refuse_uneven(stem)
    endings = store.endings(stem)
    if not endings:
        return None
    if kind == "values" and not concept.domains:  # one value has no axis to flatten
        return None
    try:
        return flat_columns(stem, concept, kind != "values", tuple(endings))
    except DataError as error:
        raise store.error(str(error)) from None


def _checked(
    store: ColumnStore, location: Location, concept: Concept, kind: Kind, missing: bool
) -> Output:
    absent = absent_cells(store, concept) if concept.domains else None
    try:
        array = store.read(location)
        if kind == "values":
            output = observed(concept, array, absent, missing)
        else:
            output = predicted(concept, kind, array, absent, missing)
    except ArrayError as error:
        raise store.blame(error, location) from None
    if store.device is not CPU:  # text is decoded on the CPU
        output.tensor = output.tensor.to(store.device)
        if output.missing is not None:
            output.missing = output.missing.to(store.device)
    return output


def _no_column(store: ColumnStore, name: str) -> DataError:
    hint = did_you_mean(f"{name}_logits", store) or did_you_mean(name, store)
    return store.error(
        f"no column for concept '{name}': expected '{name}_logits', '{name}_probs' or "
        f"'{name}', but found {listing(store)}{hint}"
    )
