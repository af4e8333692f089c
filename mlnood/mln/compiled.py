"""Compiled rules: all that other parts ask of rules, on checked evidence and plain weights."""

import operator
from functools import cached_property, reduce
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_choice
from mlnood.data import Evidence, Table
from mlnood.data.arrays import joined
from mlnood.errors import DataError, RuleError, SettingError
from mlnood.logic import Rules
from mlnood.memory import CHUNK, rows_at_once, working_blocks
from mlnood.mln import atoms
from mlnood.mln.arrays import constant
from mlnood.mln.counts import Counts, Subject, count
from mlnood.mln.explain import RuleExplanation, explain
from mlnood.mln.factors import IMPOSSIBLE
from mlnood.mln.fit import FitResult, maximise
from mlnood.mln.likelihood import Likelihood, exact_likelihood
from mlnood.mln.missing import conditional
from mlnood.mln.network import GroundNetwork
from mlnood.mln.readings import WeightedNetwork

METHODS = ("auto", "exact", "pseudo")
_FEW_WORLDS = 1 << 12  # so few that no plan is needed to see that they are within reach


class CompiledRules:
    """Rules in their tensor forms, each of which is built when it is first needed.

    It holds no weights. Those come as an array with one for each rule, infinite for a hard one.
    """

    def __init__(self, rules: Rules) -> None:
        if not isinstance(rules, Rules):
            raise SettingError("rules must come from Rules.load(path) or Rules.parse(text)")
        if not rules.concepts:
            raise RuleError("the rules declare no concept")
        self.rules = rules
        self.hard = np.array([rule.hard for rule in rules], bool)
        self._networks: dict[frozenset[str], GroundNetwork] = {}
        self._weighted: dict[tuple[GroundNetwork, torch.device], tuple[bytes, WeightedNetwork]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledRules, (self.rules,)  # the rest may sit on a device, and is quick to build

    def network(self, masked: frozenset[str] = frozenset()) -> GroundNetwork:
        """For data in which the objects of the `masked` domains may be absent."""
        if masked not in self._networks:
            self._networks[masked] = GroundNetwork(self.rules.ground(masked))
        return self._networks[masked]

    # The door

    def read(self, table: Table, missing: bool = False) -> Evidence:
        return Evidence.read(table, self.rules.concepts, self.rules.domains, missing)

    def chunk_rows(self, table: Table) -> int:
        """How many of a table's rows to read at a time."""
        values = max(int(self.network().first_value[-1]), 64)
        return rows_at_once(values, CHUNK, at_least=1024, device=table.device)

    def count_table(self, table: Table, method: str = "auto", missing: bool = False) -> Counts:
        """`count`, streamed."""

        def count_chunk(chunk: Table) -> Counts:
            return self.count(self.read(chunk, missing), method)

        return reduce(operator.add, table.map(count_chunk, self.chunk_rows(table), "counting"))

    # Readings

    def score(self, evidence: Evidence, weights: np.ndarray, reading: str) -> Tensor:
        """(rows,), in float64."""
        weighted = self._with_weights(evidence, weights)
        only_energies = reading == "hard" and atoms.missing_atoms(evidence) is None
        blocks = weighted.blocks(evidence, only_energies)
        return joined((weighted.score(block, reading) for block in blocks), evidence.rows, 0)

    def score_with_conflict(self, evidence: Evidence, weights: np.ndarray, reading: str) -> Tensor:
        """(3, rows): the score, the conflict, and the largest P(false) of a hard grounding."""
        weighted = self._with_weights(evidence, weights)
        found = (weighted.score_with_conflict(each, reading) for each in weighted.blocks(evidence))
        return joined(found, evidence.rows, 1)

    def violations(
        self, evidence: Evidence, reading: str, weights: np.ndarray | None = None
    ) -> Tensor:
        """Each rule's false groundings, (rows, rules). Only `map` and gaps need the weights."""
        weighted = self._with_weights(evidence, weights)

        def by_rule(block: Evidence) -> Tensor:
            return weighted.network.by_rule(weighted.false_groundings(block, reading)).T.double()

        return joined(map(by_rule, weighted.blocks(evidence)), evidence.rows, 0)

    def explain(
        self, evidence: Evidence, weights: np.ndarray, reading: str
    ) -> list[RuleExplanation]:
        weighted = self._with_weights(evidence, weights)
        blocks = weighted.blocks(evidence)
        return [row for block in blocks for row in explain(self.rules, weighted, block, reading)]

    # Inference

    @property
    def map_is_exact(self) -> bool:
        return self.network().map_is_exact

    def marginals(self, evidence: Evidence, weights: np.ndarray) -> Tensor:
        """P(value | the row's other atoms) for each missing atom, (values of all atoms, rows)."""
        weighted = self._with_weights(evidence, weights)
        world, missing = atoms.most_probable_world(evidence), atoms.missing_atoms(evidence)
        if missing is None:
            missing = torch.zeros_like(world, dtype=torch.bool)
        return conditional(weighted.network, weighted.weights, world, missing).marginals

    def log_normalisers(self, evidence: Evidence, draws: np.ndarray) -> Tensor:
        """log Σ exp(−Σ w v) over the worlds with each row's objects, (rows, draws), on the CPU."""
        network = self.network(evidence.masked)
        plan = network.elimination.require_exact("the likelihood")
        weights = constant(draws.clip(max=IMPOSSIBLE).T[network.rule_of])

        def log_sums(world: Tensor | None) -> Tensor:
            found = []
            for some in working_blocks(len(draws), plan.cells + plan.factors.cost):
                columns = None if world is None else world.expand(-1, some.stop - some.start)
                found.append(plan.log_sum(weights[:, some], columns))
            return torch.cat(found)

        if not evidence.masks:
            return log_sums(None).expand(evidence.rows, -1)
        worlds = atoms.most_probable_world(evidence).cpu()
        worlds[: network.modelled] = 0  # only the masks are read
        patterns, pattern_of = worlds.unique(dim=1, return_inverse=True)
        return torch.stack([log_sums(pattern) for pattern in patterns.split(1, 1)])[pattern_of]

    # Learning

    def count(self, evidence: Evidence, method: str = "auto") -> Counts:
        network = self.network(evidence.masked)
        keep_worlds = self._uses_pseudo_likelihood(network, method)
        return count(network, self._subject, atoms.stacked(evidence), self.hard, keep_worlds)

    def likelihood(self, counts: Counts, method: str = "auto") -> Likelihood:
        counts.check_made_for(self._subject)
        if not counts.rows:
            raise DataError("nothing to fit: every row breaks a hard rule or lacks a concept")
        network = self.network(counts.masked)
        if not self._uses_pseudo_likelihood(network, method):
            return exact_likelihood(network, counts, self.hard)
        if counts.worlds is None:
            raise SettingError("pseudo-likelihood needs counts from count(data, method='pseudo')")
        from mlnood.mln.pseudo import PseudoLikelihood  # which loads scipy.sparse

        return PseudoLikelihood(network, counts, self.hard)

    def fit(self, counts: Counts, method: str = "auto") -> FitResult:
        return maximise(self.rules, self.likelihood(counts, method))

    @cached_property
    def _subject(self) -> Subject:
        declarations = str(self.rules[:0])
        return declarations, tuple((rule.text, rule.hard) for rule in self.rules)

    def _uses_pseudo_likelihood(self, network: GroundNetwork, method: str) -> bool:
        check_choice("method", method, METHODS)
        if method != "auto":
            return method == "pseudo"
        return prod(network.sizes) > _FEW_WORLDS and network.elimination.too_wide

    def _with_weights(self, evidence: Evidence, weights: np.ndarray | None) -> WeightedNetwork:
        """The last weights are kept, and compared by value, since callers may change theirs."""
        if weights is None:
            weights = np.ones(len(self.rules))
        place, key = (self.network(evidence.masked), evidence.device), weights.tobytes()
        kept = self._weighted.get(place)
        if kept is None or kept[0] != key:
            kept = self._weighted[place] = key, WeightedNetwork(place[0], weights, evidence.device)
        return kept[1]
