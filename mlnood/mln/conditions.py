"""What the likelihood is conditioned on: masks, given concepts and given numbers.

A *pattern* is the values that those atoms have in a row. Each pattern has its own Z.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlnood.logic.conditioning import conditioned
from mlnood.memory import working_blocks
from mlnood.mln.arrays import constant
from mlnood.mln.elimination import Elimination
from mlnood.mln.factors import IMPOSSIBLE
from mlnood.mln.network import GroundNetwork

_FEW_PATTERNS = 8  # up to which a plan for each is no slower than one for all
_MOST_PATTERNS, _MOST_GROUNDINGS = 256, 500_000  # for which plans are made unasked


class Normaliser(NamedTuple):
    """A plan for log Z under some of the patterns."""

    plan: Elimination
    rule_of: np.ndarray  # of each of its groundings
    patterns: slice
    worlds: Tensor | None  # (atoms, its patterns); None if the plan reads no observed atom


def normalisers(network: GroundNetwork, patterns: np.ndarray) -> list[Normaliser]:
    """Plans that cover `patterns`, (conditions, patterns), in order.

    One plan can serve them all. But given facts settle many groundings, and a plan without those
    may be far narrower: friends who influence each other are a sparse graph, and not a clique.
    """
    count = patterns.shape[1]
    if network.has_given and (count <= _FEW_PATTERNS or network.elimination.too_wide):
        return [_without_settled(network, patterns, index) for index in range(count)]
    plan = network.elimination.require_exact("the likelihood")
    observes = network.modelled < len(network.sizes)
    worlds = constant(with_conditions(network, patterns)) if observes else None
    return [Normaliser(plan, network.rule_of, slice(0, count), worlds)]


def log_normalisers(network: GroundNetwork, patterns: np.ndarray, draws: np.ndarray) -> Tensor:
    """log Z under each pattern and each draw of the weights, (patterns, draws)."""
    weights = draws.clip(max=IMPOSSIBLE).T
    of_modelled = np.where(network.given_rules[:, None], 0, weights)
    log_z = torch.empty(patterns.shape[1], len(draws), dtype=torch.float64)
    for plan, rule_of, own, worlds in normalisers(network, patterns):
        by_grounding = constant(of_modelled[rule_of])
        for some in working_blocks(len(draws), plan.cells + plan.factors.cost):
            for column, pattern in enumerate(range(own.start, own.stop)):
                world = None
                if worlds is not None:
                    world = worlds[:, [column]].expand(-1, some.stop - some.start)
                log_z[pattern, some] = plan.log_sum(by_grounding[:, some], world)
    return log_z + torch.from_numpy(trials(network, patterns).T @ np.logaddexp(0, -weights))


def worth_planning(network: GroundNetwork, patterns: int) -> bool:
    """Whether to try a plan for each pattern, where one for all of them is too wide."""
    groundings = patterns * len(network.rule_of)
    return network.has_given and patterns <= _MOST_PATTERNS and groundings <= _MOST_GROUNDINGS


def with_conditions(network: GroundNetwork, patterns: np.ndarray) -> np.ndarray:
    """A world for each pattern, in which every other atom has its first value."""
    worlds = np.zeros((len(network.sizes), patterns.shape[1]), np.int64)
    worlds[network.conditions] = patterns
    return worlds


def _without_settled(network: GroundNetwork, patterns: np.ndarray, index: int) -> Normaliser:
    world = with_conditions(network, patterns[:, [index]])[:, 0].tolist()
    known = dict(enumerate(world[network.modelled :], network.modelled))
    groundings = conditioned(network.program.groundings, known)
    plan = Elimination(groundings, network.sizes, range(network.modelled))
    rule_of = np.array([grounding.rule for grounding in groundings], np.int64)
    return Normaliser(plan.require_exact("the likelihood"), rule_of, slice(index, index + 1), None)


def trials(network: GroundNetwork, patterns: np.ndarray) -> np.ndarray:
    """For each rule that reads only given atoms, its groundings that could be false, under each
    pattern, (rules, patterns). Those of absent objects could not. Other rules have none.
    """
    program, worlds = network.program, with_conditions(network, patterns)
    by_objects: Counter[tuple[int, tuple[int, ...]]] = Counter()
    for grounding in program.groundings:
        always_holds = not grounding.atoms and grounding.diagram.start
        if network.given_rules[grounding.rule] and not always_holds:
            masks = [atom for atom in grounding.atoms if atom >= program.unmasked]
            needed = [mask for mask in masks if not conditioned([grounding], {mask: 0})]
            by_objects[grounding.rule, tuple(needed)] += 1

    counts = np.zeros((program.rules, patterns.shape[1]))
    for (rule, objects), groundings in by_objects.items():
        counts[rule] += groundings * worlds[list(objects)].all(0)
    return counts
