"""What the networks say about some rows, in the forms that the readings need."""

from math import prod

import torch
from torch import Tensor

from mlnood.data import Output, Table
from mlnood.logic.program import Program
from mlnood.mln.factors import IMPOSSIBLE


class Evidence:
    """Validated outputs for a program's concepts and masks. Results have rows last."""

    def __init__(self, program: Program, outputs: list[Output]) -> None:
        self.program, self.outputs = program, outputs
        self.rows, self.device = len(outputs[0].tensor), outputs[0].tensor.device

    @classmethod
    def read(cls, program: Program, table: Table, missing: bool = False) -> "Evidence":
        outputs = [table.output(concept, missing=missing) for concept in program.concepts]
        return cls(program, outputs + [table.output(mask) for mask in program.masks])

    def __getitem__(self, rows: slice) -> "Evidence":
        if rows == slice(0, self.rows):
            return self
        return Evidence(self.program, [output[rows] for output in self.outputs])

    def world(self, dtype: torch.dtype = torch.long) -> Tensor:
        """Each atom's most probable value, (atoms, rows)."""
        world = torch.empty(len(self.program.sizes), self.rows, dtype=dtype, device=self.device)
        atom = 0
        for output in self.outputs:
            values = output.values().reshape(self.rows, -1).T
            world[atom : atom + len(values)] = values
            atom += len(values)
        return world

    def missing(self) -> Tensor | None:
        """Which atoms have no output, (atoms, rows); None if all have one."""
        if all(output.missing is None for output in self.outputs):
            return None
        blocks = [
            torch.zeros(prod(concept.shape), self.rows, dtype=torch.bool, device=self.device)
            if output.missing is None
            else output.missing.reshape(self.rows, -1).T
            for concept, output in zip(
                self.program.concepts + self.program.masks, self.outputs, strict=True
            )
        ]
        return torch.cat(blocks)

    def probs(self) -> list[Tensor]:
        """One block (values of its atoms, rows) for each concept, as precise as the best."""
        blocks = []
        for output in self.outputs:
            if output.kind == "logits":  # a softmax vectorises over rows better than over values
                block = output.logits().movedim(0, -1).softmax(-2)
            else:
                block = output.probs().movedim(0, -1)
            blocks.append(block.reshape(-1, self.rows))
        if any(block.dtype == torch.float64 for block in blocks):
            return [block.double() for block in blocks]
        return blocks

    def log_probs(self) -> tuple[Tensor, Tensor]:
        """log q in two parts, so that confident rows do not all round to zero.

        They are each value's gap below the best of its atom, (values, rows), and the best world's
        own log q, (rows,). A missing atom or one of an absent object adds to neither.
        """
        gaps, best = [], torch.zeros(self.rows, dtype=torch.float64, device=self.device)
        concepts = self.program.concepts
        masks = zip(self.program.masks, self.outputs[len(concepts) :], strict=True)
        absent = {mask.domains[0]: output.values() == 0 for mask, output in masks}
        for concept, output in zip(concepts, self.outputs, strict=False):
            logits = output.logits().detach().double()
            top, at = logits.max(-1, keepdim=True)
            gap = (logits - top).clamp_min_(-IMPOSSIBLE)
            rest = gap.exp().scatter_(-1, at, 0).sum(-1).log1p_()
            unknown = [] if output.missing is None else [output.missing]
            for axis, domain in enumerate(concept.domains):
                if domain in absent:
                    shape = [1] * len(concept.domains)
                    shape[axis] = -1
                    unknown.append(absent[domain].view(self.rows, *shape))
            for where in unknown:
                gap, rest = gap.masked_fill(where[..., None], 0), rest.masked_fill(where, 0)
            best -= rest.reshape(self.rows, -1).sum(1)
            gaps.append(gap.reshape(self.rows, -1).T)
        return torch.cat(gaps), best
