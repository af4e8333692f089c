"""Run a plan's parts on their shares of a question, and put their answers together."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlnood.logic.bundle import distinct_rows
from mlnood.mln.inference.engine import RULED_OUT, Answer, Engine, ExactEngine
from mlnood.mln.inference.planner import ALL, Index, Part, Planner
from mlnood.mln.inference.question import Question


class Solution(NamedTuple):
    answer: Answer
    engines: list[Engine]


def solve(
    planner: Planner, question: Question, parts: list[Part], seed: int, needs_best: bool
) -> Solution:
    unary, world = question.unary, question.world
    found = [_solve_part(planner, part, question, seed, needs_best) for part in parts]
    engines = [engine for _, used in found for engine in used]
    if len(parts) == 1 and parts[0].atoms is ALL:
        return Solution(found[0][0], engines)
    rows = world.shape[1]
    whole = Answer(
        torch.empty_like(unary),
        world.clone(),
        torch.ones(rows, dtype=torch.bool),
        torch.zeros(rows),
    )
    for part, (answer, _) in zip(parts, found, strict=True):
        whole.marginals[_cells(part.values, part.rows)] = answer.marginals
        whole.best[_cells(part.atoms, part.rows)] = answer.best
        whole.consistent[part.rows] &= answer.consistent
        whole.error[part.rows] = torch.maximum(whole.error[part.rows], answer.error)
    return Solution(whole, engines)


def _solve_part(
    planner: Planner, part: Part, question: Question, seed: int, needs_best: bool
) -> tuple[Answer, list[Engine]]:
    unary, world = share(part, question.unary, question.world)
    answer, engines = part.engine.solve(unary, world, seed, needs_best), [part.engine]
    if part.engine.exact and not answer.consistent.all():
        # No world is possible there, so the next best breaks as few hard groundings as it can.
        rows = ~answer.consistent
        facts = question.facts()[_cells(part.atoms, part.rows)][:, rows.numpy()]
        engines.append(planner.relaxed(part.engine.model, np.flatnonzero((facts < 0).any(1))))
        relaxed = engines[-1].solve(unary[:, rows], world[:, rows], seed)
        answer.marginals[:, rows], answer.best[:, rows] = relaxed.marginals, relaxed.best
        answer.error[rows] = relaxed.error
    if part.settled_cost == np.inf:
        answer.consistent.fill_(False)
    return answer, engines


def share(part: Part, unary: Tensor, world: Tensor) -> tuple[Tensor, Tensor]:
    """The entries that concern a part."""
    return unary[_cells(part.values, part.rows)], world[_cells(part.atoms, part.rows)]


def log_sum(parts: list[Part], question: Question) -> Tensor:
    """log Σ exp(unary − Σ w v) for each row, by exact parts; minus infinity if no world is left."""
    total = torch.zeros(question.world.shape[1], dtype=torch.float64)
    for part in parts:
        assert isinstance(part.engine, ExactEngine)
        own = part.engine.log_sum(*share(part, question.unary, question.world))
        total[part.rows] += own - part.settled_cost
    return total.masked_fill(total < RULED_OUT, -torch.inf)


def log_mass(planner: Planner, facts: np.ndarray) -> Tensor:
    """log Σ exp(−Σ w v) over the worlds that agree with each column of facts."""
    first, number = distinct_rows(facts.T)
    distinct = facts[:, first]
    question = Question.of_facts(planner.grounds, distinct)
    return log_sum(list(planner.plan(distinct)), question)[number]


def _cells(lines: Index, rows: Index) -> tuple[Index, Index]:
    if isinstance(lines, slice) or isinstance(rows, slice):
        return lines, rows
    return lines[:, None], rows
