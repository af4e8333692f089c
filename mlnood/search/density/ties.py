"""The balance between the two sides of a *tie*: tests that nearly always hold or fail together.

Under `status = returned <-> refund > 0`, neither cell can change alone. Pseudo-likelihood looks at
one cell at a time, so it hardly sees how common returns are, and may make the model all but sure
of them. Here the tied columns change together, and their base rates move until the model, given
the rest of each row, expects the tests to hold as often as they do.
"""

import networkx
import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit, log_expit

from mlnood.data import Evidence
from mlnood.logic import Rule, Rules
from mlnood.memory import SAMPLE, rows_at_once, working_blocks
from mlnood.mln import CompiledRules
from mlnood.mln.elimination import Elimination
from mlnood.mln.network import GroundNetwork
from mlnood.mln.readings import finite_weights
from mlnood.search.density.columns import UNKNOWN, RowCounter, Test, cells_of, columns_of
from mlnood.search.density.design import Design
from mlnood.search.density.determined import Determination
from mlnood.search.density.model import Model

Tie = list[Test]

_TIGHT = 6.0  # the weight of a pair, from which its columns seldom change one at a time
_EXCEPTIONS = 0.1  # the most rows that break a tie, for each row on its rarer side
_LEAST_SHIFT, _LEAST_GAIN = 2.0, 50.0  # nats: a balance moves only if it is far off, and surely so
_FORCED = 200.0  # a weight that leaves a test no choice
_SWEEPS = 2  # since ties that share a column move each other's balance


def ties_among(model: Model, design: Design, cells: np.ndarray) -> list[Tie]:
    """A network's outputs and given facts are in no tie."""
    graph, counter = networkx.Graph(), RowCounter(cells)
    for feature, weight in model.weights.items():
        if isinstance(feature, int) or len(feature) > 2 or abs(weight) < _TIGHT:
            continue
        one, other = design.tests_in(feature)
        if any(test.column.predicted or test.column.declared.given for test in (one, other)):
            continue
        if weight > 0:  # a weight is the cost of both holding
            other = other.opposite()
        sides = [(one, other), (one.opposite(), other.opposite())]
        exceptions = counter.count([one, other.opposite()]) + counter.count([one.opposite(), other])
        if exceptions <= _EXCEPTIONS * min(map(counter.count, sides)):
            graph.add_edges_from(sides)
    groups = networkx.connected_components(graph)
    ties = [sorted(group, key=_place) for group in groups]
    return [tie for tie in ties if not tie[0].denied]  # each is also there with every test denied


def _place(test: Test) -> tuple[int, int, bool]:
    return test.column.atom, test.first, test.denied


def balancing_energies(
    ties: list[Tie], rules: Rules, determined: list[Determination], rows: Evidence
) -> dict[Test, float]:
    """What each test of a tie should cost where it holds, on top of the weighted `rules`."""
    if not ties:
        return {}
    names = [_changing_together(tie, determined) for tie in ties]
    read = set().union(*names)
    relevant = [rule for rule in rules if rule.reads & read]
    tests = [test for tie in ties for test in tie]
    against_tests = [Rule(test.opposite().formula(), weight=0.0) for test in tests]
    rules = rules.with_rules([*against_tests, *relevant])

    network = CompiledRules(rules).network(rows.masked)
    cells = cells_of(network, rows)
    modelled = [each for each in columns_of(rules, network, rows) if not each.declared.given]
    stated = np.array([rule.weight for rule in rules])
    weights = finite_weights(stated, network.program.groundings_per_rule)
    blocks = [_Block(network, cells, {c.atom for c in modelled if c.name in own}) for own in names]
    for _ in range(_SWEEPS):
        for tie, block in zip(ties, blocks, strict=True):
            own = [tests.index(test) for test in tie]
            weights[own] += block.excess_log_odds(weights, own[0]) / len(tie)
    return dict(zip(tests, weights.tolist(), strict=False))


def _changing_together(tie: Tie, determined: list[Determination]) -> set[str]:
    """The tie's columns, and those that determine them or that they determine."""
    graph = networkx.Graph((each.parent.name, each.child.name) for each in determined)
    networkx.add_path(graph, [test.column.name for test in tie])
    return networkx.node_connected_component(graph, tie[0].column.name)


class _Block:
    """The distribution of some atoms, given the rest of each row in which they are known."""

    def __init__(self, network: GroundNetwork, cells: np.ndarray, atoms: set[int]) -> None:
        touched = [each for each in network.program.groundings if atoms.intersection(each.atoms)]
        self._network = network
        self._plan = Elimination(touched, network.sizes, atoms)
        self._rule_of = np.array([each.rule for each in touched])
        self._cost = self._plan.cells + sum(self._plan.factors.cells)
        cells = cells[:, (cells[sorted(atoms)] != UNKNOWN).all(0)]
        cells = cells[:, : rows_at_once(self._cost, SAMPLE)]
        self._world = torch.from_numpy(cells.clip(0)).long()
        # A grounding says nothing in a row where it would read an empty cell.
        self._applies = np.array([(cells[list(each.atoms)] != UNKNOWN).all(0) for each in touched])

    def excess_log_odds(self, weights: np.ndarray, rule: int) -> float:
        """By how much the odds that a rule is false must fall, to match the rows."""
        rows = self._world.shape[1]
        if self._plan.too_wide or not rows:
            return 0.0
        forced = _FORCED * (np.arange(len(weights)) == rule)
        log_odds = self._log_sum(weights - forced) - _FORCED - self._log_sum(weights + forced)
        is_false = self._network.false_in(self._world)[rule].numpy()
        share = (is_false.sum() + 0.5) / (rows + 1)
        reach = np.abs(log_odds).max() + np.log(4 * rows)
        shift = brentq(lambda shift: expit(log_odds - shift).mean() - share, -reach, reach)
        signs = 2.0 * is_false - 1
        gain = (log_expit(signs * (log_odds - shift)) - log_expit(signs * log_odds)).sum()
        return shift if abs(shift) > _LEAST_SHIFT and gain > _LEAST_GAIN else 0.0

    def _log_sum(self, weights: np.ndarray) -> np.ndarray:
        by_row = torch.from_numpy(weights[self._rule_of, None] * self._applies)
        parts = [
            self._plan.log_sum(by_row[:, some], self._world[:, some])
            for some in working_blocks(self._world.shape[1], self._cost)
        ]
        return torch.cat(parts).numpy()
