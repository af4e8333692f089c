"""Checked rows: what every part behind the door reads, in place of the user's data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from mlnood.data.concept_columns import read_outputs
from mlnood.data.numbers import Measurement, read_number
from mlnood.data.output import Output
from mlnood.data.table import Table
from mlnood.errors import DataError
from mlnood.schema import Concept, Domain, Number


@dataclass(eq=False)
class Evidence:
    """Tensors on one device, each with a row for each input. Nothing changes them afterwards."""

    rows: int
    device: torch.device
    outputs: dict[str, Output]  # by concept, in the order of their declarations
    masks: dict[str, Output] = field(default_factory=dict)  # by domain, where objects may be absent
    features: Tensor | None = None
    labels: Tensor | None = None  # the target's true values
    scores: dict[str, Tensor] = field(default_factory=dict)  # of the user's own detectors
    table: Table | None = None  # the rows as they came, if the user's own code is to read them
    numbers: dict[str, Measurement] = field(default_factory=dict)

    @classmethod
    def read(
        cls,
        table: Table,
        concepts: Iterable[Concept],
        domains: Iterable[Domain],
        missing: bool = False,
        numbers: Iterable[Number] = (),
    ) -> "Evidence":
        """Check a table's outputs, masks and numbers. With `missing`, cells may be empty."""
        outputs = read_outputs(table, concepts, missing)
        masks = {each.name: table.output(each.mask) for each in domains if table.has(each.mask)}
        measured = {number.name: read_number(table, number, missing) for number in numbers}
        return cls(table.rows, table.device, outputs, masks, numbers=measured)

    @classmethod
    def of(cls, outputs: Sequence[Output]) -> "Evidence":
        """From outputs that the package has computed itself, and that need no check."""
        first = outputs[0].tensor
        return cls(len(first), first.device, {output.concept.name: output for output in outputs})

    @property
    def masked(self) -> frozenset[str]:
        """The domains whose objects may be absent."""
        return frozenset(self.masks)

    def present(self, concept: Concept) -> Tensor | None:
        """Which of a concept's cells have all of their objects present; None if that is all."""
        present = None
        for axis, domain in enumerate(concept.domains):
            if domain.name in self.masks:
                shape = [1] * len(concept.domains)
                shape[axis] = -1
                along_axis = self.masks[domain.name].values().bool().view(self.rows, *shape)
                present = along_axis if present is None else present & along_axis
        return None if present is None else present.expand(self.rows, *concept.shape)

    def most_probable(self) -> "Evidence":
        """The same rows, as if each concept's most probable value had been observed."""
        outputs = {
            name: Output(output.concept, "values", output.values(), output.missing)
            for name, output in self.outputs.items()
        }
        numbers = {name: replace(each, std=None) for name, each in self.numbers.items()}
        return replace(self, outputs=outputs, numbers=numbers)

    def take(self, rows: slice | Tensor | np.ndarray) -> "Evidence":
        """Some rows, by a slice, indices or a Boolean mask."""
        if isinstance(rows, slice):
            if rows == slice(None):
                return self
            count = len(range(self.rows)[rows])
            if count == self.rows:
                return self
        else:
            rows = torch.as_tensor(rows, device=self.device)
            rows = rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows
            count = len(rows)
        return Evidence(
            count,
            self.device,
            {name: output[rows] for name, output in self.outputs.items()},
            {name: mask[rows] for name, mask in self.masks.items()},
            None if self.features is None else self.features[rows],
            None if self.labels is None else self.labels[rows],
            {name: column[rows] for name, column in self.scores.items()},
            None if self.table is None else self.table.take(rows),
            {name: each[rows] for name, each in self.numbers.items()},
        )

    def sample(self, rows: int) -> "Evidence":
        """At most so many rows, the same ones each time."""
        return self if self.rows <= rows else self.take(sample_rows(self.rows, rows))

    def cpu(self) -> "Evidence":
        """A copy on the CPU, which keeps no gradient and no link to the user's table."""

        def moved(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.detach().cpu()

        def moved_output(output: Output) -> Output:
            tensor = output.tensor.detach().cpu()
            return Output(output.concept, output.kind, tensor, moved(output.missing))

        return Evidence(
            self.rows,
            torch.device("cpu"),
            {name: moved_output(output) for name, output in self.outputs.items()},
            {name: moved_output(mask) for name, mask in self.masks.items()},
            moved(self.features),
            moved(self.labels),
            {name: column.cpu() for name, column in self.scores.items()},
            numbers={name: each.cpu() for name, each in self.numbers.items()},
        )

    @staticmethod
    def concat(parts: Sequence["Evidence"]) -> "Evidence":
        """The rows of all the parts, which must have been read for the same concepts."""
        first = parts[0]
        if len(parts) == 1:
            return first
        for part in parts:
            check_same_masks(first.masked, part.masked)
        return Evidence(
            sum(part.rows for part in parts),
            first.device,
            {name: _concat([part.outputs[name] for part in parts]) for name in first.outputs},
            {name: _concat([part.masks[name] for part in parts]) for name in first.masks},
            _concat_if_all([part.features for part in parts]),
            _concat_if_all([part.labels for part in parts]),
            {name: torch.cat([part.scores[name] for part in parts]) for name in first.scores},
            numbers={
                name: Measurement.concat([part.numbers[name] for part in parts])
                for name in first.numbers
            },
        )


def sample_rows(total: int, rows: int) -> Tensor:
    """The sorted indices of a seeded sample."""
    chosen = np.random.default_rng(0).choice(total, min(rows, total), replace=False)
    return torch.from_numpy(np.sort(chosen))


def check_same_masks(first: frozenset[str], second: frozenset[str]) -> None:
    if first != second:
        name = min(first ^ second)
        raise DataError(f"some of the data has the column '{name}_mask' and some has not")


def _concat(outputs: list[Output]) -> Output:
    concept, kind = outputs[0].concept, outputs[0].kind
    if all(output.kind == kind for output in outputs):
        tensor = torch.cat([output.tensor for output in outputs])
    else:  # logits can stand for any kind
        kind, tensor = "logits", torch.cat([_stored_logits(output) for output in outputs])
    if all(output.missing is None for output in outputs):
        return Output(concept, kind, tensor)
    return Output(concept, kind, tensor, torch.cat([_missing_cells(each) for each in outputs]))


def _stored_logits(output: Output) -> Tensor:
    logits = output.logits()
    if output.concept.boolean:
        return (logits[..., 1] - logits[..., 0]).clamp(max=1e30)  # +inf is no logit
    return logits


def _missing_cells(output: Output) -> Tensor:
    if output.missing is not None:
        return output.missing
    return output.tensor.new_zeros(len(output), *output.concept.shape, dtype=torch.bool)


def _concat_if_all(tensors: list[Tensor | None]) -> Tensor | None:
    present = [tensor for tensor in tensors if tensor is not None]
    return torch.cat(present) if len(present) == len(tensors) else None
