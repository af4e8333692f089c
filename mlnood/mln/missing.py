"""Marginalising atoms that a row has no output for."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mlnood.mln.arrays import batches, constant, gradients, starts
from mlnood.mln.elimination import Elimination
from mlnood.mln.factors import IMPOSSIBLE
from mlnood.mln.network import Network


def marginalise(
    network: Network, weights: Tensor, probs: Tensor, world: Tensor, missing: Tensor
) -> Tensor:
    """P(false) of each grounding when missing atoms follow the MLN, given the rest of `world`.

    A missing atom's marginal stands in for its probabilities. Missing atoms depend on each other,
    so a grounding that reads several takes its probability from the MLN directly.
    """
    device, groundings = world.device, network.program.groundings
    filled = torch.zeros_like(probs)
    joint = probs.new_zeros(len(groundings), world.shape[1])
    for rows, touched, plan in _plans(network, missing, missing.any(0).nonzero()[:, 0]):
        free, sizes = plan.free, [network.sizes[atom] for atom in plan.free]
        values = [v for atom in free for v in range(network.first[atom], network.first[atom + 1])]
        at, which = constant(values, device)[:, None], constant(touched, device).long()[:, None]
        for part in batches(len(rows), 4 * (plan.cells + plan.factors.cost), device):
            some = rows[part]
            unknown = missing[free][:, some].repeat_interleave(constant(sizes, device), dim=0)
            allowed = unknown | network.one_hot(world[:, some])[values].bool()
            with gradients():
                unary = (IMPOSSIBLE * (allowed.double() - 1)).requires_grad_()
                each = weights[which.clone()].repeat(1, len(some)).requires_grad_()
                total = plan.log_sum(each, world[:, some].clone(), unary.split(sizes)).sum()
                marginal, slope = torch.autograd.grad(total, (unary, each), materialize_grads=True)
            filled[at, some], joint[which, some] = marginal, -slope

    unknown = missing.repeat_interleave(constant(network.sizes, device), dim=0)
    false = network.circuit([torch.where(unknown, filled, probs)])
    read = constant([atom for grounding in groundings for atom in grounding.atoms], device).long()
    ends = constant(starts([len(grounding.atoms) for grounding in groundings]), device)
    running = torch.cat([missing.new_zeros(1, missing.shape[1]), missing[read]]).cumsum(0)
    return torch.where(running[ends].diff(dim=0) > 1, joint, false)


def _plans(
    network: Network, missing: Tensor, rows: Tensor
) -> Iterator[tuple[Tensor, list[int], Elimination]]:
    """Groups of rows, each with the groundings and a plan for all atoms that any of them lacks."""
    free = set(missing[:, rows].any(1).nonzero()[:, 0].tolist())
    if not free:
        return
    groundings = network.program.groundings
    touched = [index for index, each in enumerate(groundings) if not free.isdisjoint(each.atoms)]
    plan = Elimination([groundings[index] for index in touched], network.sizes, free)
    costly = plan.too_wide or plan.cells > 1 << 16
    if costly and (missing[:, rows] != missing[:, rows[:1]]).any():
        for half in rows.chunk(2):
            yield from _plans(network, missing, half)
    else:
        yield rows, touched, plan.require_exact("the distribution of a row's missing concepts")
