"""Evidence lined up with a program's atoms: as `GroundNetwork.line_up` orders them.

Results have their rows last. q is the networks' distribution, in which atoms are independent.
"""

from dataclasses import replace
from itertools import groupby
from math import prod

import torch
from torch import Tensor

from mlnood.data import Evidence, Output
from mlnood.mln.factors import IMPOSSIBLE
from mlnood.schema import Concept, Domain

_FEW = 4  # concepts, past which it pays to treat similar ones as one array


def most_probable_values(evidence: Evidence) -> list[Tensor]:
    """A block (its atoms, rows) for each concept. Observed values keep their own type."""
    indices = (each.tensor if each.kind == "values" else each.values() for each in _all(evidence))
    return [block.reshape(evidence.rows, -1).T for block in indices]


def most_probable_world(evidence: Evidence, dtype: torch.dtype = torch.long) -> Tensor:
    """Each atom's most probable value, (atoms, rows)."""
    blocks = most_probable_values(evidence)
    world = torch.empty(sum(map(len, blocks)), evidence.rows, dtype=dtype, device=evidence.device)
    first = 0
    for block in blocks:
        world[first : first + len(block)] = block
        first += len(block)
    return world


def missing_atoms(evidence: Evidence) -> Tensor | None:
    """Which atoms have no output, (atoms, rows); None if all have one."""
    if all(output.missing is None for output in evidence.outputs.values()):
        return None
    blocks = []
    for output in _all(evidence):
        if output.missing is None:
            shape = prod(output.concept.shape), evidence.rows
            blocks.append(torch.zeros(shape, dtype=torch.bool, device=evidence.device))
        else:
            blocks.append(output.missing.reshape(evidence.rows, -1).T)
    return torch.cat(blocks)


def probabilities(evidence: Evidence, in_doubles: bool = False) -> list[Tensor]:
    """q, as one block (values of its atoms, rows) for each concept, as precise as the best."""
    outputs = _all(evidence)
    in_doubles |= any(o.kind != "values" and o.tensor.dtype == torch.float64 for o in outputs)
    dtype = torch.float64 if in_doubles else torch.float32
    return [_probabilities(output, dtype) for output in outputs]


def _probabilities(output: Output, dtype: torch.dtype) -> Tensor:
    concept, rows_last = output.concept, output.tensor.movedim(0, -1)
    if output.kind == "values":
        values = torch.arange(len(concept.values), device=rows_last.device)[:, None]
        block = (rows_last.unsqueeze(-2) == values).to(dtype)
    elif output.kind == "probs":
        block = replace(output, tensor=output.tensor.to(dtype)).probs().movedim(0, -1)
    elif concept.boolean:
        odds = rows_last.to(dtype)
        block = torch.stack([-odds, odds], -2).sigmoid_()
    else:  # a softmax vectorises over rows better than over values
        block = rows_last.softmax(-2, dtype=dtype)
    return block.flatten(0, -2) if concept.domains else block


def least_cost(evidence: Evidence, world: Tensor) -> Tensor:
    """−log q of the most probable `world`, (rows,).

    It is summed from the other values, so that confident rows do not all round to zero.
    """
    total = torch.zeros(evidence.rows, dtype=torch.float64, device=evidence.device)
    first = 0
    for output in _modelled(evidence):
        atoms = prod(output.concept.shape)
        if output.kind != "values":
            best = world[first : first + atoms].T[..., None]
            logits = _logits(output)
            odds = (logits - logits.gather(2, best)).exp_()
            others = odds.scatter_(2, best, 0).sum(2)
            total += _zero_where_unknown(evidence, output, others.log1p_()).sum(1)
        first += atoms
    return total


def log_ratios(evidence: Evidence) -> Tensor:
    """log q of each value, less that of the best value of its atom, (modelled values, rows)."""
    blocks = [torch.empty(0, evidence.rows, dtype=torch.float64, device=evidence.device)]
    for output in _modelled(evidence):
        logits = _logits(output).double()
        ratios = (logits - logits.amax(2, keepdim=True)).clamp_min_(-IMPOSSIBLE)
        blocks.append(_zero_where_unknown(evidence, output, ratios).flatten(1).T)
    return torch.cat(blocks)


def stacked(evidence: Evidence) -> Evidence:
    """The same atoms in fewer arrays: each run of similar concepts becomes one with an argument."""
    if len(evidence.outputs) <= _FEW:
        return evidence
    outputs = {}
    for _, group in groupby(evidence.outputs.values(), _form):
        run = list(group)
        for output in run if len(run) <= _FEW else [_stack(run)]:
            outputs[output.concept.name] = output
    return replace(evidence, outputs=outputs)


def _all(evidence: Evidence) -> list[Output]:
    return [*evidence.outputs.values(), *evidence.masks.values()]


def _modelled(evidence: Evidence) -> list[Output]:
    return [output for output in evidence.outputs.values() if not output.concept.given]


def _logits(output: Output) -> Tensor:
    return output.logits().detach().reshape(len(output), -1, len(output.concept.values))


def _zero_where_unknown(evidence: Evidence, output: Output, values: Tensor) -> Tensor:
    """`values` (rows, atoms, ...), with zero for atoms that are missing or of absent objects."""
    if output.missing is not None:
        values[output.missing.reshape(evidence.rows, -1)] = 0
    if (present := evidence.present(output.concept)) is not None:
        values[~present.reshape(evidence.rows, -1)] = 0
    return values


def _form(output: Output) -> object:
    """Equal for outputs that can be stacked."""
    concept = output.concept
    if concept.domains or output.missing is not None:
        return concept.name
    return output.kind, output.tensor.dtype, concept.boolean, len(concept.values), concept.given


def _stack(run: list[Output]) -> Output:
    first = run[0]
    places = Domain("", tuple(range(len(run))))
    concept = Concept(
        first.concept.name, first.concept.values, (places,), given=first.concept.given
    )
    return Output(concept, first.kind, torch.stack([each.tensor for each in run]).transpose(0, 1))
