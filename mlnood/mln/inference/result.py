"""What inference found, and how far it can be trusted."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.data import Table
from mlnood.display import Records, Tabular, counted, listing
from mlnood.logic.program import Atom
from mlnood.mln.fit import FitResult
from mlnood.mln.inference.engine import TOLERANCE, Engine, first_best
from mlnood.mln.inference.question import Question, places
from mlnood.mln.inference.solving import Solution
from mlnood.schema import Concept


@dataclass(frozen=True)
class Quality:
    """How some rows were solved. Qualities add, so chunks combine."""

    engines: frozenset[str]
    exact: bool
    rows: int
    inconsistent: int  # rows with no world that agrees with the evidence and the hard rules
    uncertain: int  # rows whose marginals may be off by more than the tolerance
    error: float  # the largest

    @classmethod
    def of(cls, engines: Sequence[Engine], consistent: Tensor, error: Tensor) -> "Quality":
        return cls(
            engines=frozenset(engine.name for engine in engines),
            exact=all(engine.exact for engine in engines),
            rows=len(error),
            inconsistent=int((~consistent).sum()),
            uncertain=int((error > TOLERANCE).sum()),
            error=float(error.max()),
        )

    def __add__(self, other: "Quality") -> "Quality":
        return Quality(
            self.engines | other.engines,
            self.exact and other.exact,
            self.rows + other.rows,
            self.inconsistent + other.inconsistent,
            self.uncertain + other.uncertain,
            max(self.error, other.error),
        )

    @property
    def engine(self) -> str:
        return ", ".join(sorted(self.engines))

    @property
    def trusted(self) -> bool:
        return not self.inconsistent and not self.uncertain

    def doubts(self) -> list[str]:
        doubts = []
        if self.uncertain:
            doubts.append(
                f"The probabilities of {counted(self.uncertain, 'row')} cannot be trusted: "
                f"sampling did not settle in its budget, and they may be off by {self.error:.2g}."
            )
        if self.inconsistent:
            doubts.append(
                f"For {counted(self.inconsistent, 'row')}, no world was found that agrees with "
                "the evidence and the hard rules, so those rules were only taken as very heavy."
            )
        return doubts

    def notes(self) -> list[str]:
        how = "exactly" if self.exact else "approximately"
        within = "" if self.exact or self.uncertain else f", to within about {self.error:.2g}"
        solved = f"Solved {counted(self.rows, 'row')} {how}{within} ({self.engine})."
        return [solved, *self.doubts()]

    def warn(self) -> None:
        for doubt in self.doubts():
            warnings.warn(doubt, stacklevel=4)  # past the method of `MLN`, and its wrapper


@dataclass(frozen=True, repr=False)
class LabelFit(FitResult):
    """A fit to labels. Inference divides each output's logits by its temperature."""

    temperatures: dict[str, float]

    def notes(self) -> list[str]:
        how = "exact likelihood" if self.method == "exact" else "pseudo-likelihood (approximate)"
        end = "converged in" if self.converged else "did NOT converge in"
        notes = [
            f"Fitted to the labels of {self.rows:,} rows by {how}; {end} {self.iterations} steps."
        ]
        if self.excluded:
            notes.append(f"Left out {self.excluded:,} rows with no label or with impossible ones.")
        if self.temperatures:
            pairs = [f"{name} {value:.3g}" for name, value in self.temperatures.items()]
            notes.append(f"Temperatures: {', '.join(pairs)}.")
        return notes

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"temperatures": self.temperatures}


class NamedArrays(Mapping[str, Tensor]):
    """A result that reads as a mapping of its `arrays`. Like a tensor, it is hashed by identity."""

    arrays: dict[str, Tensor]

    def __getitem__(self, name: str) -> Tensor:
        return self.arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    __eq__, __hash__ = object.__eq__, object.__hash__


class Qualified:
    """A result that says how it was computed."""

    quality: Quality

    @property
    def exact(self) -> bool:
        return self.quality.exact

    @property
    def engine(self) -> str:
        """The names of the engines that ran."""
        return self.quality.engine

    @property
    def trusted(self) -> bool:
        """Whether every row has a possible world, and marginals within 0.02."""
        return self.quality.trusted


class QueryResult(dict[str, Any], Qualified):
    """Marginals or samples, by concept."""

    def __init__(self, by_concept: Mapping[str, Any], quality: Quality) -> None:
        super().__init__(by_concept)
        self.quality = quality

    @property
    def error(self) -> float:
        """How far any marginal may be from the truth; 0 if the result is exact."""
        return self.quality.error


@dataclass(frozen=True, eq=False, repr=False)
class Inferred(Qualified, Tabular, NamedArrays):
    """For each modelled concept, `NAME_probs` holds its marginals and `NAME` its best value."""

    concepts: Sequence[Concept]
    arrays: dict[str, Tensor]
    wrong: dict[str, Tensor]  # P(the value that the row gave is not the true one); NaN if missing
    predicted: dict[str, Tensor]  # the index of that value; -1 if missing or absent
    consistent: Tensor  # (rows,): whether a world agrees with the evidence and the hard rules
    error: Tensor  # (rows,): how far any marginal may be from the truth; 0 if exact
    quality: Quality

    @classmethod
    def of(cls, question: Question, solution: Solution, by_marginals: bool) -> "Inferred":
        marginals, best, consistent, error = solution.answer
        concepts = list(question.grounds.network.program.concepts)
        predicted = question.world.masked_fill(question.missing | question.absent, -1)
        quality = Quality.of(solution.engines, consistent, error)
        found = cls(concepts, {}, {}, {}, consistent, error, quality)
        for concept, (atoms, values) in zip(concepts, places(concepts), strict=True):
            name, shape = concept.name, (len(error), *concept.shape)
            probs = marginals[values].view(-1, len(concept.values), len(error))
            wrong = _others(probs, question.world[atoms, None])
            chosen = _largest(probs, question.world[atoms], wrong) if by_marginals else best[atoms]
            found.wrong[name] = wrong.masked_fill_(question.missing[atoms], torch.nan).T.view(shape)
            found.predicted[name] = predicted[atoms].T.view(shape)
            by_row = probs.permute(2, 0, 1).view(*shape, -1)
            found.arrays[f"{name}_probs"] = by_row[..., 1] if concept.boolean else by_row
            found.arrays[name] = chosen.T.reshape(shape)
        return found

    @classmethod
    def joined(cls, parts: Iterator["Inferred"], table: Table) -> "Inferred":
        """The results for the chunks of a table as one, on the table's device."""
        first = next(parts)
        qualities = []

        def tensors_of(part: Inferred) -> dict[Any, Tensor]:
            qualities.append(part.quality)
            tensors: dict[Any, Tensor] = {"consistent": part.consistent, "error": part.error}
            for field in "arrays", "wrong", "predicted":
                tensors |= {(field, name): x for name, x in getattr(part, field).items()}
            return tensors

        whole = joined_by_key(map(tensors_of, chain([first], parts)), table)
        return cls(
            concepts=first.concepts,
            arrays={name: whole["arrays", name] for name in first.arrays},
            wrong={name: whole["wrong", name] for name in first.wrong},
            predicted={name: whole["predicted", name] for name in first.predicted},
            consistent=whole["consistent"],
            error=whole["error"],
            quality=sum(qualities[1:], qualities[0]),
        )

    def to_columns(self, flat: bool = False) -> dict[str, Any]:
        """A data set to write: best values by name, marginals, and `NAME_wrong`.

        With `flat`, each object and value has a column of its own, under its name.
        """
        columns: dict[str, Any] = {}
        for concept in self.concepts:
            name, objects = concept.name, [domain.objects for domain in concept.domains]
            by_value = objects if concept.boolean else [*objects, concept.values]
            best = np.array(concept.values)[self.arrays[name].numpy(force=True)]
            for stem, array, axes in [
                (name, best, objects),
                (f"{name}_probs", self.arrays[f"{name}_probs"].numpy(force=True), by_value),
                (f"{name}_wrong", self.wrong[name].numpy(force=True), objects),
            ]:
                if flat:
                    names = ["_".join(map(str, (stem, *words))) for words in product(*axes)]
                    columns |= zip(names, array.reshape(len(array), -1).T, strict=True)
                else:
                    columns[stem] = array
        return columns

    def by_atom(
        self, asked: Sequence[tuple[str, np.ndarray]], first_row: int = 0
    ) -> dict[str, Any]:
        """A line for each row and each cell, (*objects, values), that is `asked` for."""
        concepts = {concept.name: concept for concept in self.concepts}
        lines: dict[str, list[np.ndarray]] = {"row": [], "atom": [], "probability": [], "best": []}
        for name, cells in asked:
            concept = concepts[name]
            is_there = (self.predicted[name] >= 0) | self.wrong[name].isnan()
            row, *objects, value = np.nonzero(is_there.numpy(force=True)[..., None] & cells)
            probs = self.arrays[f"{name}_probs"].numpy(force=True)[row, *objects]
            lines["row"].append(first_row + row)
            lines["atom"].append(_atom_names(concept, objects, value))
            lines["probability"].append(
                probs if concept.boolean else probs[np.arange(len(row)), value]
            )
            lines["best"].append(self.arrays[name].numpy(force=True)[row, *objects] == value)
        order = np.concatenate(lines["row"]).argsort(kind="stable")
        return {column: np.concatenate(parts)[order] for column, parts in lines.items()}

    def changes(self) -> dict[str, Counter[str]]:
        """For each concept: how many cells had a value, how many change, and how many had none."""
        counts = {}
        for name, predicted in self.predicted.items():
            has_value = predicted >= 0
            cells = {
                "predicted": has_value,
                "corrected": has_value & (predicted != self.arrays[name]),
                "filled in": self.wrong[name].isnan(),
            }
            counts[name] = Counter({kind: int(each.sum()) for kind, each in cells.items()})
        return counts

    def records(self) -> Records:
        return change_records(self.changes())

    def notes(self) -> list[str]:
        return [*self.quality.notes(), f"Holds {listing(self.arrays)}."]

    def to_frame(self) -> Any:
        """A line for each row."""
        import polars

        return polars.DataFrame(self.to_columns(flat=True))


def change_records(changes: Mapping[str, Counter[str]]) -> Records:
    return [{"concept": concept, **counts} for concept, counts in changes.items()]


def _atom_names(concept: Concept, objects: list[np.ndarray], values: np.ndarray) -> np.ndarray:
    """Such as `friends(anna, bob)` or `hat(anna) = red`."""
    names = []
    for value, *places_in_domains in zip(values.tolist(), *objects, strict=True):
        pairs = zip(concept.domains, places_in_domains, strict=True)
        atom = Atom(concept, tuple(domain.objects[place] for domain, place in pairs))
        names.append(str(atom) if concept.boolean else f"{atom} = {concept.values[value]}")
    return np.array(names, str)


def joined_by_key(parts: Iterator[dict[Any, Tensor]], table: Table) -> dict[Any, Tensor]:
    """Each key's tensors end to end. Where the rows are known, they are copied as they come."""
    if table.known_rows is None:
        held = list(parts)
        return {key: torch.cat([part[key] for part in held]).to(table.device) for key in held[0]}
    whole: dict[Any, Tensor] = {}
    start = 0
    for part in parts:
        for key, tensor in part.items():
            if key not in whole:
                shape = table.known_rows, *tensor.shape[1:]
                whole[key] = _allocated(shape, like=tensor)
            whole[key][start : start + len(tensor)] = tensor
        start += len(tensor)
    return {key: tensor.to(table.device) for key, tensor in whole.items()}


def _allocated(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """NumPy asks for huge pages, which a large result fills several times as fast."""
    return torch.from_numpy(np.empty(shape, like.numpy().dtype))


def _largest(probs: Tensor, predicted: Tensor, wrong: Tensor) -> Tensor:
    """Each atom's most probable value. Mostly that is the predicted one, which saves a search."""
    if probs.shape[1] == 2:
        return first_best(probs.transpose(0, 1))
    largest, is_unsure = predicted.clone(), wrong >= 0.5
    largest[is_unsure] = probs.transpose(1, 2)[is_unsure].argmax(1)
    return largest


def _others(probs: Tensor, value: Tensor) -> Tensor:
    """The mass of all values but one. As a sum, it stays precise where 1 − p would round to 0."""
    if probs.shape[1] == 2:
        return probs.gather(1, 1 - value)[:, 0]
    own = probs.gather(1, value)
    others = probs.scatter_(1, value, 0).sum(1)
    probs.scatter_(1, value, own)
    return others
