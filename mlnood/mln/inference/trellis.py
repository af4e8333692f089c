"""Exact inference on a trellis: the forward-backward algorithm, and Viterbi's.

It is the quickest engine for many rows, since a layer is one matrix product for all of them.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from mlnood.memory import working_blocks
from mlnood.mln.arrays import constant, gradients
from mlnood.mln.elimination import gumbel_choice
from mlnood.mln.factors import IMPOSSIBLE
from mlnood.mln.inference.engine import RULED_OUT, ExactEngine, first_best
from mlnood.mln.inference.ground_model import GroundModel
from mlnood.mln.inference.trellis_builder import Layer, Trellis

_DENSE = 1 / 48  # the share of entries from which a dense product is the quicker one


class _Matrix:
    """A constant matrix that multiplies columns in their own precision."""

    def __init__(
        self, rows: np.ndarray, columns: np.ndarray, entries: np.ndarray, shape: tuple[int, int]
    ) -> None:
        self._is_dense = len(entries) >= _DENSE * shape[0] * shape[1]
        if self._is_dense:
            stored = np.zeros(shape)
            stored[rows, columns] = entries
        else:
            order = rows.argsort(kind="stable")
            stored = entries[order]
            self._columns = constant(columns[order])
            self._offsets = constant(np.searchsorted(rows[order], np.arange(shape[0])))
        self._entries = {
            torch.float64: constant(stored),
            torch.float32: constant(stored.astype(np.float32)),
        }

    def __matmul__(self, other: Tensor) -> Tensor:
        entries = self._entries[other.dtype]
        if self._is_dense:
            return entries @ other
        offsets = self._offsets
        return embedding_bag(self._columns, other, offsets, mode="sum", per_sample_weights=entries)


class _Step:
    """A layer as tensors. An *arc* is a value together with a state of the next layer."""

    def __init__(self, layer: Layer, next_states: int, first_value: int) -> None:
        states, size = layer.costs.shape
        self.atom = layer.atom
        self.values = slice(first_value, first_value + size)
        self.arc_shape = size, next_states, -1
        self.following = constant(layer.following.T.copy())  # (values, states), as is the next
        self.potentials = constant(-layer.costs.T.clip(max=IMPOSSIBLE).copy())
        state, value = np.nonzero(np.isfinite(layer.costs))
        arc = value * next_states + layer.following[state, value]
        entries = np.exp(-layer.costs[state, value])
        self.to_arcs = _Matrix(arc, state, entries, (size * next_states, states))
        self.from_arcs = _Matrix(state, arc, entries, (states, size * next_states))


class TrellisEngine(ExactEngine):
    name = "decision diagram"

    def __init__(self, model: GroundModel, weights: np.ndarray, trellis: Trellis) -> None:
        super().__init__(model, weights)
        widths = [len(layer.costs) for layer in trellis.layers[1:]] + [1]
        self._steps = [
            _Step(layer, width, int(model.first_value[layer.atom]))
            for layer, width in zip(trellis.layers, widths, strict=True)
        ]
        self._least_cost = min(trellis.least_cost, IMPOSSIBLE)
        self.work = trellis.work
        # Masses are scaled back to 1 whenever the paths have multiplied by another 2⁸.
        bits = np.cumsum([0, *(np.log2(layer.costs.shape[1]) for layer in trellis.layers)])
        self._rescales = (np.diff(bits // 8) > 0).tolist()
        self._moves = sum(layer.costs.size for layer in trellis.layers)

    def marginals(self, unary: Tensor, world: Tensor) -> tuple[Tensor, Tensor]:
        marginals, overlap = torch.empty_like(unary), unary.new_empty(world.shape[1])
        for some in working_blocks(world.shape[1], self.work):
            overlap[some] = self._forward_backward(unary[:, some].exp(), marginals[:, some])
        consistent = torch.full((world.shape[1],), self._least_cost < IMPOSSIBLE)
        # Where evidence and rules clash so hard that products underflow, logarithms are needed.
        is_sound = overlap > torch.finfo(unary.dtype).tiny ** 0.5
        clashing = (~is_sound).nonzero()[:, 0]
        for block in working_blocks(len(clashing), 4 * self._moves):
            columns = clashing[block]
            with gradients():
                leaf = unary[:, columns].double().clone().requires_grad_()
                log_sum = self.log_sum(leaf, world[:, columns])
                slope = torch.autograd.grad(log_sum.sum(), leaf)[0]
            marginals[:, columns] = slope.to(unary.dtype)
            consistent[columns] = log_sum > RULED_OUT
        return marginals, consistent

    def _forward_backward(self, probs: Tensor, marginals: Tensor) -> Tensor:
        """Fill in `marginals`. Returns the least mass that the two passes had in common."""
        forward, arcs = probs.new_ones(1, probs.shape[1]), []
        for step, rescales in zip(self._steps, self._rescales, strict=True):
            arcs.append((step.to_arcs @ forward).view(step.arc_shape))
            forward = arcs[-1].mul_(probs[step.values, None]).sum(0)
            if rescales:
                forward /= forward.sum(0)
        backward, totals = torch.ones_like(forward), []
        for step, rescales in zip(self._steps[::-1], self._rescales[::-1], strict=True):
            through, ahead = arcs.pop(), probs[step.values]
            if len(backward) > 1:  # a single state's mass only scales what comes before it
                if rescales:
                    backward /= backward.sum(0)
                through = through.mul_(backward).sum(1, keepdim=True)
                ahead = (ahead[:, None] * backward).flatten(0, 1)
            totals.append(through[:, 0].sum(0))
            torch.div(through[:, 0], totals[-1], out=marginals[step.values])
            backward = step.from_arcs @ ahead
        return torch.stack(totals).amin(0)

    def log_sum(self, unary: Tensor, world: Tensor) -> Tensor:
        parts = [
            self._values_ahead(unary[:, some].double(), torch.logsumexp)[0][0]
            for some in working_blocks(world.shape[1], self._moves)
        ]
        return torch.cat(parts) - self._least_cost

    def best_world(self, unary: Tensor, world: Tensor) -> Tensor:
        best = torch.empty_like(world)
        for some in working_blocks(world.shape[1], self._moves):
            ahead = self._values_ahead(unary[:, some], torch.amax)
            self._walk(unary[:, some], ahead, best[:, some], first_best)
        return best

    def draw(self, unary: Tensor, world: Tensor, count: int, generator: torch.Generator) -> Tensor:
        ahead = self._values_ahead(unary.double(), torch.logsumexp)
        worlds = torch.empty(len(world), count, dtype=torch.int32)
        for some in working_blocks(count, 4 * int(self.model.sizes.max())):
            self._walk(unary, ahead, worlds[:, some], partial(gumbel_choice, generator=generator))
        return worlds

    def _values_ahead(self, unary: Tensor, reduce: Callable[[Tensor, int], Tensor]) -> list[Tensor]:
        """For each state of each layer, the log-potentials of the paths from it, reduced."""
        ahead = [unary.new_zeros(1, unary.shape[1])]
        for step in reversed(self._steps):
            moves = ahead[-1].index_select(0, step.following.view(-1))
            moves = moves.view(*step.following.shape, -1)
            moves += step.potentials[..., None].to(unary.dtype)
            moves += unary[step.values, None]
            ahead.append(reduce(moves, 0))
        return ahead[::-1]

    def _walk(
        self, unary: Tensor, ahead: list[Tensor], worlds: Tensor, choose: Callable[[Tensor], Tensor]
    ) -> None:
        """Fill in `worlds` from the first layer on, choosing each value by what lies ahead."""
        columns = worlds.shape[1]
        state = torch.zeros(columns, dtype=torch.long)
        for step, after in zip(self._steps, ahead[1:], strict=True):
            states = state.expand(len(step.following), -1)
            following = step.following.gather(1, states)
            options = after.expand(-1, columns).gather(0, following)
            options += step.potentials.to(options.dtype).gather(1, states)
            options += unary[step.values]
            value = worlds[step.atom] = choose(options)
            state = following.gather(0, value[None])
