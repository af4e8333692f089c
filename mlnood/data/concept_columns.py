"""Finding the columns that hold a concept, and reading them as an `Output`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mlnood.data.array_checks import ArrayError
from mlnood.data.layout import Location, flat_columns, loose_spelling
from mlnood.data.output import Kind, Output, observed, predicted, with_other
from mlnood.data.store import CPU, ColumnStore
from mlnood.display import listing
from mlnood.errors import DataError, did_you_mean
from mlnood.schema import OTHER, Concept, Domain

# In order of preference, if a concept has several.
SUFFIXES: dict[Kind, str] = {"logits": "_logits", "probs": "_probs", "values": ""}


def has_output(store: ColumnStore, concept: Concept) -> bool:
    return _has_own_column(store, concept) or _only_in_matrix(store, concept)


def read_output(store: ColumnStore, concept: Concept, missing: bool) -> Output:
    return read_outputs(store, [concept], missing)[concept.name]


def read_outputs(
    store: ColumnStore, concepts: Iterable[Concept], missing: bool
) -> dict[str, Output]:
    """A matrix that feeds many flags is read once. A given concept is never missing."""
    outputs: dict[str, Output] = {}
    flags: dict[str, Output] = {}
    for concept in concepts:
        if concept.flags and _only_in_matrix(store, concept):
            if concept.name not in flags:
                flags |= _columns_of(_read_own(store, _matrix(concept.flags), missing))
            outputs[concept.name] = replace(flags[concept.name], concept=concept)
        else:
            outputs[concept.name] = _read_own(store, concept, missing and not concept.given)
    return outputs


def read_labels(store: ColumnStore, concept: Concept) -> Tensor | None:
    location = locate(store, f"{concept.name}_labels", concept, "values")
    if location is not None:
        return _checked(store, location, concept, "values", missing=False).values()
    if concept.flags and (matrix := read_labels(store, _matrix(concept.flags))) is not None:
        return matrix[:, concept.flags.objects.index(concept.name)]
    return None


def _has_own_column(store: ColumnStore, concept: Concept) -> bool:
    for kind, suffix in SUFFIXES.items():
        if locate(store, concept.name + suffix, concept, kind) is not None:
            return True
    return False


def _read_own(store: ColumnStore, concept: Concept, missing: bool) -> Output:
    for kind, suffix in SUFFIXES.items():
        location = locate(store, concept.name + suffix, concept, kind)
        if location is not None:
            return _checked(store, location, concept, kind, missing)
    if not missing:
        raise _no_column(store, concept.flags.name if concept.flags else concept.name)
    empty_cells = torch.full((store.rows, *concept.shape), torch.nan, device=store.device)
    return observed(concept, empty_cells, absent_cells(store, concept), missing)


def _matrix(flags: Domain) -> Concept:
    """Flags are laid out as one Boolean concept whose objects are their names."""
    return Concept(flags.name, domains=(flags,))


def _only_in_matrix(store: ColumnStore, concept: Concept) -> bool:
    if concept.flags is None or _has_own_column(store, concept):
        return False
    stems = (concept.flags.name + suffix for suffix in SUFFIXES.values())
    return any(stem in store.column_names or store.endings(stem) for stem in stems)


def _columns_of(matrix: Output) -> dict[str, Output]:
    columns = {}
    for index, name in enumerate(matrix.concept.domains[0].objects):
        gaps = None if matrix.missing is None else matrix.missing[:, index]
        missing = gaps if gaps is not None and gaps.any() else None
        columns[str(name)] = Output(matrix.concept, matrix.kind, matrix.tensor[:, index], missing)
    return columns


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


def locate(store: ColumnStore, stem: str, concept: Concept, kind: Kind) -> Location | None:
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
    if concept.open and not concept.domains and (named := _listed_first(stem, concept, endings)):
        return named
    try:
        return flat_columns(stem, concept, kind != "values", tuple(endings))
    except DataError as error:
        raise store.error(str(error)) from None


def _listed_first(stem: str, concept: Concept, endings: Sequence[str]) -> Location | None:
    """An open concept's flat columns: one for each listed value, and then any others."""
    by_spelling = {loose_spelling(ending): ending for ending in endings}
    listed = [by_spelling.get(loose_spelling(value)) for value in concept.values if value != OTHER]
    if None in listed:
        return None
    in_order = dict.fromkeys([*listed, *endings])
    return Location(tuple(f"{stem}_{ending}" for ending in in_order), (len(in_order),), named=True)


def _checked(
    store: ColumnStore, location: Location, concept: Concept, kind: Kind, missing: bool
) -> Output:
    absent = absent_cells(store, concept) if concept.domains else None
    try:
        array = store.read(location)
        if kind == "values":
            output = observed(concept, array, absent, missing)
        else:
            if concept.open:
                array = with_other(concept, kind, array, location.named)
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
    for bare in "probs", "logits":
        if bare in store.column_names:
            hint = f"; rename '{bare}' to '{name}_{bare}'"
    return store.error(
        f"no column for concept '{name}': expected '{name}_logits', '{name}_probs' or "
        f"'{name}', but found {listing(store)}{hint}"
    )
