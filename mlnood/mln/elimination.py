"""Exact inference by variable elimination in logs: planned once, run on any weights.

Every table has a last axis of *columns*: separate problems that differ in their weights, their
evidence or both, solved together. An axis of length one serves them all.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from mlnood.errors import TooWideError
from mlnood.logic.program import Grounding
from mlnood.memory import working_blocks
from mlnood.mln.arrays import strides
from mlnood.mln.factors import Factors
from mlnood.mln.ordering import elimination_order, interaction_graph

MAX_CELLS = 1 << 24


class Step(NamedTuple):
    """Add the tables that mention `variable`, and reduce it away."""

    variable: int
    scope: tuple[int, ...]
    shape: tuple[int, ...]
    inputs: list[tuple[int, tuple[int, ...]]]  # (table, its shape when lined up with the scope)


class Elimination:
    """A plan for summing or maximising over the atoms in `free`, given all the others.

    Its methods take `weights` (groundings, columns); `world` (atoms, columns), which supplies the
    given atoms; and `unary`, a log-potential (values, columns) for each free atom in order.
    """

    def __init__(
        self, groundings: Sequence[Grounding], sizes: Sequence[int], free: Collection[int]
    ) -> None:
        self.free = sorted(free)
        self.factors = factors = Factors(groundings, sizes, set(free))
        self._atoms = len(sizes)
        # Tables are numbered: the factors, the unary potentials, then each step's result.
        scopes = [tuple(filter(factors.is_free, scope)) for scope in factors.scopes]
        scopes += [(atom,) for atom in self.free]
        variables = [*self.free, *range(len(sizes), len(factors.sizes))]
        order = elimination_order(interaction_graph(variables, scopes), factors.sizes, MAX_CELLS)
        self.too_wide = order is None or sum(factors.cells) > MAX_CELLS
        self.steps, self.totals = (
            _schedule(scopes, order, factors.sizes) if order is not None else ([], [])
        )
        self.cells = sum(prod(step.shape) for step in self.steps)
        self.widest = max((prod(step.shape) for step in self.steps), default=1)

    def require_exact(self, question: str) -> "Elimination":
        if self.too_wide:
            raise TooWideError(
                f"{question} cannot be computed exactly: the rules tie so many concepts together "
                f"that the tables would need more than {MAX_CELLS:,} cells"
            )
        return self

    def log_sum(
        self, weights: Tensor, world: Tensor | None = None, unary: Sequence[Tensor] | None = None
    ) -> Tensor:
        """log Σ exp(unary − Σ w v) over the free atoms, (columns,); differentiable."""
        return self._run(torch.logsumexp, weights, world, unary)

    def maximum(self, weights: Tensor, world: Tensor, unary: Sequence[Tensor]) -> Tensor:
        return self._run(torch.amax, weights, world, unary)

    def best_world(self, weights: Tensor, world: Tensor, unary: Sequence[Tensor]) -> Tensor:
        """`world` with the free atoms set to a maximiser."""
        joints: list[Tensor] = []
        self._run(torch.amax, weights, world, unary, joints)
        return self._backtrack(joints, world, lambda options: options.argmax(0))

    def sample(
        self,
        weights: Tensor,
        count: int,
        generator: torch.Generator,
        world: Tensor | None = None,
        unary: Sequence[Tensor] | None = None,
    ) -> Iterator[Tensor]:
        """Exact draws for one column, in batches, each (atoms, some)."""
        draw = partial(gumbel_choice, generator=generator)
        joints: list[Tensor] = []
        self._run(torch.logsumexp, weights, world, unary, joints)
        if world is None:
            world = torch.zeros(self._atoms, 1, dtype=torch.long)
        for part in working_blocks(count, len(self.factors.sizes) + max(self.factors.sizes)):
            yield self._backtrack(joints, world.expand(-1, part.stop - part.start), draw)

    def draw(
        self, weights: Tensor, world: Tensor, unary: Sequence[Tensor], generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """`log_sum`, and `world` with one exact draw of the free atoms in each column."""
        joints: list[Tensor] = []
        log_sum = self._run(torch.logsumexp, weights, world, unary, joints)
        with torch.no_grad():
            drawn = self._backtrack(joints, world, partial(gumbel_choice, generator=generator))
        return log_sum, drawn

    def _run(
        self,
        reduce: Callable[[Tensor, int], Tensor],
        weights: Tensor,
        world: Tensor | None,
        unary: Sequence[Tensor] | None,
        joints: list[Tensor] | None = None,
    ) -> Tensor:
        if unary is None:
            sizes = [self.factors.sizes[atom] for atom in self.free]
            unary = weights.new_zeros(sum(sizes), 1).split(sizes) if sizes else ()
        tables = dict(enumerate([*self._condition(weights, world), *unary]))
        for result, step in enumerate(self.steps, len(tables)):
            joint, *others = (tables.pop(table).reshape(*shape, -1) for table, shape in step.inputs)
            for other in others:
                joint = joint + other
            if joints is not None:
                joints.append(joint)
            tables[result] = reduce(joint, step.scope.index(step.variable))
        total = weights.new_zeros(weights.shape[1] if world is None else world.shape[1])
        for table in self.totals:
            total = total + tables[table].reshape(-1)
        return total

    def _condition(self, weights: Tensor, world: Tensor | None) -> list[Tensor]:
        """The factors' tables, cut down to the given atoms' values in each column."""
        factors = self.factors
        tables = list(factors.potentials(weights).split(factors.cells)) if factors.cells else []
        if world is None:
            return tables
        for index, scope in enumerate(factors.scopes):
            if given := [variable for variable in scope if not factors.is_free(variable)]:
                shape = factors.shapes[index][: len(given)]
                table = tables[index].view(prod(shape), -1, weights.shape[1])
                table = table.expand(-1, -1, world.shape[1])
                cell = _cell(world, given, strides(shape))
                tables[index] = table.gather(0, cell.expand(1, table.shape[1], -1))
        return tables

    def _backtrack(
        self, joints: list[Tensor], world: Tensor, choose: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Set the variables in reverse order, each from its table given those already set."""
        columns = world.shape[1]
        world = torch.cat([world, world.new_zeros(len(self.factors.sizes) - len(world), columns)])
        for step, joint in zip(self.steps[::-1], joints[::-1], strict=True):
            axis, steps = step.scope.index(step.variable), strides(step.shape)
            world[step.variable] = 0
            values = torch.arange(step.shape[axis], device=world.device)[:, None]
            cells = _cell(world, step.scope, steps) + values * steps[axis]
            joint = joint.reshape(prod(step.shape), -1).expand(-1, columns)
            world[step.variable] = choose(joint.gather(0, cells))
        return world[: self._atoms]


def gumbel_choice(options: Tensor, generator: torch.Generator) -> Tensor:
    """A draw along the first axis, in proportion to exp(options)."""
    noise = torch.empty_like(options).exponential_(generator=generator)
    return (options - noise.log()).max(0).indices


def _cell(world: Tensor, variables: Sequence[int], steps: Sequence[int]) -> Tensor:
    cell = world[variables[0]] * steps[0]
    for variable, step in zip(variables[1:], steps[1:], strict=True):
        cell.add_(world[variable], alpha=step)
    return cell


def _schedule(
    scopes: list[tuple[int, ...]], order: list[int], sizes: Sequence[int]
) -> tuple[list[Step], list[int]]:
    """Bucket elimination: the steps, and the tables with no variable left, to add up at the end."""
    rank = {variable: place for place, variable in enumerate(order)}
    buckets: list[list[int]] = [[] for _ in range(len(order) + 1)]

    def file(table: int) -> None:
        buckets[min(map(rank.__getitem__, scopes[table]), default=-1)].append(table)

    for table in range(len(scopes)):
        file(table)
    steps = []
    for variable, bucket in zip(order, buckets, strict=False):
        scope = tuple(sorted({v for table in bucket for v in scopes[table]}))
        inputs = [
            (table, tuple(sizes[v] if v in scopes[table] else 1 for v in scope)) for table in bucket
        ]
        inputs.sort(key=lambda item: prod(item[1]))  # small tables first: fewer large additions
        steps.append(Step(variable, scope, tuple(sizes[v] for v in scope), inputs))
        scopes.append(tuple(v for v in scope if v != variable))
        file(len(scopes) - 1)
    return steps, buckets[-1]
