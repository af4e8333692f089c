"""Marginalising atoms that a row has no output for."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mlnood.memory import working_blocks
from mlnood.mln.arrays import constant, gradients, starts
from mlnood.mln.elimination import Elimination
from mlnood.mln.factors import IMPOSSIBLE
from mlnood.mln.network import GroundNetwork

_COSTLY = 1 << 16  # cells in a plan, past which rows with different gaps get their own plans
_MANY_RULES = 200  # from which a model that is too wide gets mean-field marginals
_SWEEPS = 12  # of the mean-field updates


class Conditional(NamedTuple):
    """The MLN's distribution of each row's missing atoms, given the rest of its world."""

    marginals: Tensor  # (values, rows); only those of missing atoms have a meaning
    false: Tensor  # (groundings, rows); only those that read a missing atom have one


def conditional(
    network: GroundNetwork, weights: Tensor, world: Tensor, missing: Tensor
) -> Conditional:
    device, row_count = world.device, world.shape[1]
    marginals = weights.new_zeros(int(network.first_value[-1]), row_count)
    false = weights.new_zeros(len(weights), row_count)
    with_gaps = missing.any(0).nonzero()[:, 0]
    if _is_dense(network):
        for block in working_blocks(len(with_gaps), 8 * network.circuit.cost, device):
            some = with_gaps[block]
            found = _mean_field(network, weights, world[:, some], missing[:, some])
            marginals[:, some], false[:, some] = found
        return Conditional(marginals, false)
    for rows, touched, plan in _plans(network, missing, with_gaps):
        sizes = [network.sizes[atom] for atom in plan.free]
        values = constant(
            [value for atom in plan.free for value in network.values_of(atom)], device
        )
        groundings = constant(touched, device).long()
        for block in working_blocks(len(rows), 4 * (plan.cells + plan.factors.cost), device):
            some = rows[block]
            # An atom that other rows lack and this one has is held at its value.
            is_open = missing[plan.free][:, some].repeat_interleave(constant(sizes, device), dim=0)
            allowed = is_open | network.one_hot(world[:, some])[values].bool()
            # Both answers are derivatives of log Z: by the potentials, and by the weights.
            with gradients():
                unary = (IMPOSSIBLE * (allowed.double() - 1)).requires_grad_()
                own_weights = (
                    weights[groundings.clone(), None].repeat(1, len(some)).requires_grad_()
                )
                log_z = plan.log_sum(own_weights, world[:, some].clone(), unary.split(sizes)).sum()
                slopes = torch.autograd.grad(log_z, (unary, own_weights), materialize_grads=True)
            marginals[values[:, None], some] = slopes[0].detach()
            false[groundings[:, None], some] = -slopes[1].detach()
    return Conditional(marginals, false)


def _is_dense(network: GroundNetwork) -> bool:
    """Whether hundreds of rules tie the atoms together, as discovered ones do a table's columns.

    Each pattern of gaps would then need a plan of its own, and many would be too wide.
    """
    return network.program.rules >= _MANY_RULES and network.elimination.too_wide


def _mean_field(
    network: GroundNetwork, weights: Tensor, world: Tensor, missing: Tensor
) -> Conditional:
    """Missing atoms count as independent, which is exact if no two of them share a rule."""
    sizes = constant(network.sizes, world.device)
    is_missing = missing.repeat_interleave(sizes, dim=0)
    known = network.one_hot(world).double()
    probs = known.where(~is_missing, 1 / sizes.repeat_interleave(sizes)[:, None])
    for sweep in range(_SWEEPS):
        by_value = network.value_energies(weights, probs)
        best = torch.cat([(-each).softmax(0) for each in by_value.split(list(network.sizes))])
        # Half steps keep atoms that change together from overshooting.
        probs = known.where(~is_missing, torch.lerp(probs, best, 0.5 if sweep else 1.0))
    return Conditional(probs, network.circuit([probs]))


def expected_false(
    network: GroundNetwork, weights: Tensor, probs: Tensor, world: Tensor, missing: Tensor
) -> Tensor:
    """P(false) of each grounding when missing atoms follow the MLN, given the rest of `world`.

    A missing atom's marginal stands in for its probabilities. Missing atoms depend on each other,
    so a grounding that reads several takes its probability from the MLN directly.
    """
    filled = conditional(network, weights, world, missing)
    is_missing = missing.repeat_interleave(constant(network.sizes, world.device), dim=0)
    false = network.circuit([torch.where(is_missing, filled.marginals, probs)])
    return torch.where(_missing_per_grounding(network, missing) > 1, filled.false, false)


def _missing_per_grounding(network: GroundNetwork, missing: Tensor) -> Tensor:
    groundings, device = network.program.groundings, missing.device
    read = constant([atom for grounding in groundings for atom in grounding.atoms], device).long()
    ends = constant(starts([len(grounding.atoms) for grounding in groundings]), device)
    running = torch.cat([missing.new_zeros(1, missing.shape[1]), missing[read]]).cumsum(0)
    return running[ends].diff(dim=0)


def _plans(
    network: GroundNetwork, missing: Tensor, rows: Tensor
) -> Iterator[tuple[Tensor, list[int], Elimination]]:
    """Groups of rows, each with the groundings and a plan for all atoms that any of them lacks."""
    free = set(missing[:, rows].any(1).nonzero()[:, 0].tolist())
    if not free:
        return
    touched, plan = network.plan_for(frozenset(free))
    costly = plan.too_wide or plan.cells > _COSTLY
    if costly and (missing[:, rows] != missing[:, rows[:1]]).any():
        for half in rows.chunk(2):
            yield from _plans(network, missing, half)
    else:
        yield rows, touched, plan.require_exact("the distribution of a row's missing concepts")
