"""An elimination plan as a few sparse matrix products, for quick derivatives of log Z.

The *state* is one vector: the rules' weights, then every step's result. Each table of a step is
linear in the state, and steps that do not depend on each other form one level.
"""

from collections import defaultdict
from itertools import pairwise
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


Group = list[tuple[int, Step]]  # the steps of one level, each with the number of its result


class UnrolledPlan:
    def __init__(self, plan: Elimination, rule_of: np.ndarray, rules: int) -> None:
        factors, groups = plan.factors, _by_level(plan)
        results = sum(_result_cells(step) for group in groups for _, step in group)
        self.rules, self.size = rules, rules + results

        # All the factors' cells and then all the results', as `cells @ state + constant`.
        base, false_cells, false_groundings = factors.entries
        penalties = -np.ones(len(false_cells)), (false_cells, rule_of[false_groundings])
        of_weights = sparse.csr_array(penalties, shape=(len(base), rules))
        cells = sparse.block_diag([of_weights, sparse.eye_array(results)], "csr")
        constant = np.pad(base, (0, results))

        first_cell = dict(enumerate(starts(factors.cells)[:-1].tolist()))  # of each table
        self._levels: list[Level] = []
        done = 0
        for group in groups:
            adder = _adder(group, first_cell, len(constant))
            start = done
            for table, step in group:
                first_cell[table] = len(base) + done
                done += _result_cells(step)
            matrix = adder @ cells
            reads = np.unique(matrix.indices)
            matrix, writes = matrix[:, reads], slice(rules + start, rules + done)
            offset = (adder @ constant).reshape(-1, done - start)
            self._levels.append(Level(reads, writes, offset, matrix, matrix.T.tocsr()))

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


def _by_level(plan: Elimination) -> list[Group]:
    """Steps of equal depth whose variables have equally many values, the shallowest first."""
    first_result = len(plan.factors.cells) + len(plan.free)
    # The final sum is a step too, over a variable with one value.
    final = Step(-1, (-1,), (1,), [(table, (1,)) for table in plan.totals])
    depth = [0] * first_result
    groups: dict[tuple[int, int], Group] = defaultdict(list)
    for table, step in enumerate([*plan.steps, final], first_result):
        depth.append(1 + max((depth[source] for source, _ in step.inputs), default=0))
        groups[depth[table], _values(step)].append((table, step))
    return [groups[key] for key in sorted(groups)]


def _values(step: Step) -> int:
    return step.shape[step.scope.index(step.variable)]


def _result_cells(step: Step) -> int:
    return prod(step.shape) // _values(step)


def _adder(group: Group, first_cell: dict[int, int], all_cells: int) -> sparse.csr_array:
    """From the cells of all tables to the sums of each step's inputs, as (values, results)."""
    first_result = starts([_result_cells(step) for _, step in group])
    sums = np.arange(_values(group[0][1]) * first_result[-1]).reshape(-1, first_result[-1])
    rows, columns = [np.empty(0, int)], [np.empty(0, int)]
    for (_, step), (start, stop) in zip(group, pairwise(first_result), strict=True):
        axis = step.scope.index(step.variable)
        for source, shape in step.inputs:
            if source in first_cell:  # the others are unary potentials, which are all zero
                own = np.broadcast_to(np.arange(prod(shape)).reshape(shape), step.shape)
                columns.append(first_cell[source] + np.moveaxis(own, axis, 0).ravel())
                rows.append(sums[:, start:stop].ravel())
    entries = np.concatenate(rows), np.concatenate(columns)
    return sparse.csr_array((np.ones(len(entries[0])), entries), (sums.size, all_cells))
