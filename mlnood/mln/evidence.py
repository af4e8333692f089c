"""What the networks say about some rows, in the forms that the readings need."""

from itertools import groupby
from math import prod

import torch
from torch import Tensor

from mlnood.data import Output, Table
from mlnood.logic.program import Program
from mlnood.mln.factors import IMPOSSIBLE
from mlnood.schema import Concept, Domain

_FEW = 4  # concepts, past which it pays to treat similar ones as one array


class Evidence:
    """Validated outputs for a program's concepts and masks. Results have rows last."""

    def __init__(self, program: Program, outputs: list[Output], masks: list[Output]) -> None:
        self.program, self.outputs, self.masks = program, outputs, masks
        self.rows, self.device = len(outputs[0].tensor), outputs[0].tensor.device

    @classmethod
    def read(cls, program: Program, table: Table, missing: bool = False) -> "Evidence":
        outputs = [table.output(concept, missing=missing) for concept in program.concepts]
        if len(outputs) > _FEW:
            outputs = [each for _, run in groupby(outputs, _form) for each in _merged(list(run))]
        return cls(program, outputs, [table.output(mask) for mask in program.masks])

    def __getitem__(self, rows: slice | Tensor) -> "Evidence":
        if isinstance(rows, slice) and rows == slice(0, self.rows):
            return self
        return Evidence(
            self.program, [o[rows] for o in self.outputs], [m[rows] for m in self.masks]
        )

    def world(self, dtype: torch.dtype = torch.long) -> Tensor:
        """Each atom's most probable value, (atoms, rows)."""
        world = torch.empty(len(self.program.sizes), self.rows, dtype=dtype, device=self.device)
        atom = 0
        for output in self.outputs + self.masks:
            values = output.values().reshape(self.rows, -1).T
            world[atom : atom + len(values)] = values
            atom += len(values)
        return world

    def missing(self) -> Tensor | None:
        """Which atoms have no output, (atoms, rows); None if all have one."""
        if all(output.missing is None for output in self.outputs):
            return None
        blocks = [
            torch.zeros(prod(output.concept.shape), self.rows, dtype=torch.bool, device=self.device)
            if output.missing is None
            else output.missing.reshape(self.rows, -1).T
            for output in self.outputs + self.masks
        ]
        return torch.cat(blocks)

    def probs(self) -> list[Tensor]:
        """One block (values of its atoms, rows) for each concept, as precise as the best."""
        blocks = []
        for output in self.outputs + self.masks:
            if output.kind == "logits" and output.concept.boolean:
                odds = output.floats().movedim(0, -1)
                block = torch.stack([-odds, odds], -2).sigmoid_()
            elif output.kind == "logits":  # a softmax vectorises over rows better than over values
                block = output.logits().movedim(0, -1).softmax(-2)
            else:
                block = output.probs().movedim(0, -1)
            blocks.append(block.reshape(-1, self.rows))
        if any(block.dtype == torch.float64 for block in blocks):
            return [block.double() for block in blocks]
        return blocks

    def doubt(self, world: Tensor) -> Tensor:
        """−log q of the most probable `world`, (rows,).

        It is summed from the other values, so that confident rows do not all round to zero.
        """
        total, atom = torch.zeros(self.rows, dtype=torch.float64, device=self.device), 0
        for output in self.outputs:
            atoms = prod(output.concept.shape)
            best, atom = world[atom : atom + atoms].T[..., None], atom + atoms
            if output.kind != "values":
                logits = self._logits(output)
                odds = (logits - logits.gather(2, best)).exp_().scatter_(2, best, 0).sum(2)
                total += self._known(output, odds.log1p_()).sum(1)
        return total

    def gaps(self) -> Tensor:
        """How far each value's log q is below the best of its atom, (values, rows)."""
        gaps = []
        for output in self.outputs:
            logits = self._logits(output).double()
            gap = (logits - logits.amax(2, keepdim=True)).clamp_min_(-IMPOSSIBLE)
            gaps.append(self._known(output, gap).flatten(1).T)
        return torch.cat(gaps)

    def _logits(self, output: Output) -> Tensor:
        return output.logits().detach().reshape(self.rows, -1, len(output.concept.values))

    def _known(self, output: Output, values: Tensor) -> Tensor:
        """`values` (rows, atoms, ...) with zero for atoms that are missing or of absent objects."""
        concept, unknown = output.concept, [] if output.missing is None else [output.missing]
        for mask in self.masks:
            for axis, domain in enumerate(concept.domains):
                if mask.concept.domains == (domain,):
                    shape = [-1 if each == axis else 1 for each in range(len(concept.domains))]
                    unknown.append((mask.values() == 0).view(self.rows, *shape))
        for where in unknown:
            values[where.expand(self.rows, *concept.shape).reshape(self.rows, -1)] = 0
        return values


def _form(output: Output) -> object:
    """Equal for outputs that can be stacked."""
    concept = output.concept
    if concept.domains or output.missing is not None:
        return concept.name
    return output.kind, output.tensor.dtype, concept.boolean, len(concept.values)


def _merged(run: list[Output]) -> list[Output]:
    """Similar concepts as one concept with an argument, whose atoms are in the same order."""
    if len(run) <= _FEW:
        return run
    concept = Concept("", run[0].concept.values, (Domain("", tuple(range(len(run)))),))
    return [Output(concept, run[0].kind, torch.stack([o.tensor for o in run]).transpose(0, 1))]
