"""An elimination plan as a few sparse matrix products, for quick derivatives of log Z.

The *state* is one vector: the rules' weights, then every step's result. Each table of a step is
linear in the state, and steps that do not depend on each other form one level.
"""

from collections import defaultdict
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mlnood.memory import SMALL, rows_at_once
from mlnood.mln.arrays import starts
from mlnood.mln.elimination import Elimination, Step


class Level(NamedTuple):
    """state[writes] = logsumexp(base + matrix @ state[reads]) over the first axis of `base`."""

    reads: np.ndarray
    writes: slice
    base: np.ndarray  # (values of the eliminated variables, results)
    matrix: sparse.csr_array
    transposed: sparse.csr_array


class UnrolledPlan:
    def __init__(self, plan: Elimination, rule_of: np.ndarray, rules: int) -> None:
        factors, inputs = plan.factors, len(plan.factors.cells) + len(plan.free)
        # The final sum is a step too, over a variable with one value.
        steps = [*plan.steps, Step(-1, (-1,), (1,), [(table, (1,)) for table in plan.totals])]
        depth, groups = [0] * inputs, defaultdict(list)
        for table, step in enumerate(steps, inputs):
            depth.append(1 + max((depth[source] for source, _ in step.inputs), default=0))
            groups[depth[-1], step.shape[step.scope.index(step.variable)]].append((table, step))

        # `cells` turns the state into all the factors' and results' cells, end to end.
        base, false_cells, false_groundings = factors.entries
        results = sum(prod(s.shape) // k for (_, k), group in groups.items() for _, s in group)
        false = (-np.ones(len(false_cells)), (false_cells, rule_of[false_groundings]))
        blocks = sparse.csr_array(false, shape=(len(base), rules)), sparse.eye_array(results)
        cells, constant = sparse.block_diag(blocks, "csr"), np.pad(base, (0, results))
        first = dict(enumerate(starts(factors.cells)[:-1].tolist()))

        self.rules, self.size, self._levels, done = rules, rules + results, [], 0
        for (_, values), group in sorted(groups.items()):
            width = sum(prod(step.shape) for _, step in group) // values
            grid, at = np.arange(values * width).reshape(values, width), 0
            rows, columns = [np.empty(0, int)], [np.empty(0, int)]
            for table, step in group:
                axis, count = step.scope.index(step.variable), prod(step.shape) // values
                for source, shape in step.inputs:
                    if source in first:  # the unary potentials are all zero
                        own = np.broadcast_to(np.arange(prod(shape)).reshape(shape), step.shape)
                        columns.append(first[source] + np.moveaxis(own, axis, 0).ravel())
                        rows.append(grid[:, at : at + count].ravel())
                first[table], at = len(base) + done + at, at + count
            entries = np.concatenate(rows), np.concatenate(columns)
            adder = sparse.csr_array(
                (np.ones(len(entries[0])), entries), (grid.size, len(constant))
            )
            matrix = adder @ cells
            reads = np.unique(matrix.indices)
            matrix, writes = matrix[:, reads], slice(rules + done, rules + done + width)
            offset = (adder @ constant).reshape(grid.shape)
            self._levels.append(Level(reads, writes, offset, matrix, matrix.T.tocsr()))
            done += width

    def _passes(self, weights: np.ndarray) -> tuple[float, np.ndarray, list[np.ndarray]]:
        """log Z; its derivative by each entry of the state; each level's conditionals."""
        state, conditionals = np.empty(self.size), []
        state[: self.rules] = weights
        for reads, writes, base, matrix, _ in self._levels:
            joint = base + (matrix @ state[reads]).reshape(base.shape)
            state[writes] = result = np.logaddexp.reduce(joint)
            conditionals.append(np.exp(joint - result))
        slope = np.zeros(self.size)
        slope[-1] = 1
        for level, conditional in zip(self._levels[::-1], conditionals[::-1], strict=True):
            slope[level.reads] += level.transposed @ (conditional * slope[level.writes]).ravel()
        return state[-1], slope, conditionals

    def log_sum(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """log Σ exp(−Σ w v), and its gradient."""
        value, slope, _ = self._passes(weights)
        return value, slope[: self.rules]

    def hessian(self, weights: np.ndarray) -> np.ndarray:
        """Both passes again, differentiated along a few weights at a time."""
        _, slope, conditionals = self._passes(weights)
        levels = [
            (level, c[..., None]) for level, c in zip(self._levels, conditionals, strict=True)
        ]
        result, together = np.empty((self.rules, self.rules)), rows_at_once(self.size, SMALL)
        for start in range(0, self.rules, together):
            width = min(together, self.rules - start)
            tangent, surprises = np.eye(self.size, width, -start), []
            for (reads, writes, base, matrix, _), conditional in levels:
                joint = (matrix @ tangent[reads]).reshape(*base.shape, width)
                tangent[writes] = (conditional * joint).sum(0)
                surprises.append(slope[writes, None] * (joint - tangent[writes]))
            change = np.zeros_like(tangent)
            for (reads, writes, _, _, transposed), conditional in reversed(levels):
                joint = conditional * (change[writes] + surprises.pop())
                change[reads] += transposed @ joint.reshape(-1, width)
            result[:, start : start + width] = change[: self.rules]
        return result
