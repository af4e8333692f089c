"""Compiled rules: all that other parts ask of rules, on checked evidence and plain weights."""

import operator
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, reduce
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_choice
from mlnood.data import Evidence, Table
from mlnood.data.arrays import joined
from mlnood.errors import DataError, RuleError, SettingError, TooWideError
from mlnood.logic import Rules
from mlnood.memory import CHUNK, rows_at_once
from mlnood.mln import atoms
from mlnood.mln.conditions import log_normalisers, worth_planning
from mlnood.mln.counts import Counts, Subject, count
from mlnood.mln.explain import RuleExplanation, explain
from mlnood.mln.fit import FitResult, maximise
from mlnood.mln.likelihood import Likelihood, WithGivenRules, exact_likelihood
from mlnood.mln.missing import conditional
from mlnood.mln.network import GroundNetwork
from mlnood.mln.readings import WeightedNetwork

METHODS = ("auto", "exact", "pseudo")
_FEW_WORLDS = 1 << 12  # so few that no plan is needed to see that they are within reach
_COSTLY_PASS = 1 << 24  # multiplications in one evaluation; a fit takes dozens of those


class CompiledRules:
    """Rules in their tensor forms, each of which is built when it is first needed.

    It holds no weights. Those come as an array with one for each rule, infinite for a hard one.
    """

    def __init__(self, rules: Rules) -> None:
        if not isinstance(rules, Rules):
            raise SettingError("rules must come from Rules.load(path) or Rules.parse(text)")
        rules.refuse_scenes()
        if not rules.concepts and not (rules.numbers and rules.ground().atoms):
            raise RuleError("the rules declare no concept, and compare no number")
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
        rules = self.rules
        return Evidence.read(table, rules.concepts, rules.domains, missing, rules.numbers)

    def chunk_rows(self, table: Table) -> int:
        """How many of a table's rows to read at a time."""
        return rows_at_once(self._cells_per_row, CHUNK, at_least=1024, device=table.device)

    @cached_property
    def _cells_per_row(self) -> int:
        rules = self.rules
        cells = sum(prod(concept.shape) * len(concept.values) for concept in rules.concepts)
        cells += sum(2 * prod(number.shape) for number in rules.numbers)  # with their `_std`
        return max(cells, 64)

    def count_table(self, table: Table, method: str = "auto", missing: bool = False) -> Counts:
        """`count`, streamed."""

        def count_chunk(chunk: Table) -> Counts:
            return self.count(self.read(chunk, missing), method)

        return reduce(operator.add, table.map(count_chunk, self.chunk_rows(table), "counting"))

    # Readings

    def score(self, evidence: Evidence, weights: np.ndarray, reading: str) -> Tensor:
        """(rows,), in float64."""
        scores = self._with_weights(evidence, weights).scores(evidence, reading)
        return joined(scores, evidence.rows, 0)

    def score_with_conflict(
        self,
        evidence: Evidence,
        weights: np.ndarray,
        reading: str,
        spreads: Mapping[str, float] | None = None,
    ) -> Tensor:
        """(3, rows): the score, the conflict, and the largest P(false) of a hard grounding.

        With the `spreads` of the quantities, the conflict grows with the distance past a threshold.
        """
        weighted = self._with_weights(evidence, weights)
        all_rows = weighted.expected_with_conflict(evidence, spreads)
        if reading != "expected":
            all_rows[0] = self.score(evidence, weights, reading)
        return all_rows

    def spreads(self, evidence: Evidence) -> dict[str, float]:
        """For each quantity, the median distance from its median of the values that differ."""
        network = self.network(evidence.masked)
        quantities = network.program.quantity_at.values()
        if not quantities:
            return {}
        sample = evidence.sample(rows_at_once(len(quantities), CHUNK))
        values = network.measure(sample).value.cpu().nan_to_num(torch.nan, torch.nan, torch.nan)
        distances = (values - values.nanmedian(1, keepdim=True).values).abs()
        distances[(distances == 0) | distances.isinf()] = torch.nan
        spreads = distances.nanmedian(1).values.nan_to_num(1).tolist()
        return {each.name: spread for each, spread in zip(quantities, spreads, strict=True)}

    def violations(
        self, evidence: Evidence, reading: str, weights: np.ndarray | None = None
    ) -> Tensor:
        """Each rule's false groundings, (rows, rules). Only `map` and gaps need the weights."""
        weighted = self._with_weights(evidence, weights)

        def by_rule(block: Evidence) -> Tensor:
            return weighted.network.by_rule(weighted.false_groundings(block, reading)).T.double()

        return joined(map(by_rule, weighted.blocks(evidence, reading)), evidence.rows, 0)

    def explain(
        self, evidence: Evidence, weights: np.ndarray, reading: str
    ) -> list[RuleExplanation]:
        weighted = self._with_weights(evidence, weights)
        blocks = weighted.blocks(evidence, reading)
        return [row for block in blocks for row in explain(self.rules, weighted, block, reading)]

    # Inference

    @property
    def map_is_exact(self) -> bool:
        return self.network().map_is_exact

    def marginals(self, evidence: Evidence, weights: np.ndarray) -> Tensor:
        """P(value | the row's other atoms) for each missing atom, (values of all atoms, rows)."""
        weighted = self._with_weights(evidence, weights)
        evidence = weighted.network.line_up(evidence, with_std=False)
        world, missing = atoms.most_probable_world(evidence), atoms.missing_atoms(evidence)
        if missing is None:
            missing = torch.zeros_like(world, dtype=torch.bool)
        return conditional(weighted.network, weighted.weights, world, missing).marginals

    def log_normalisers(self, evidence: Evidence, draws: np.ndarray) -> Tensor:
        """What each row's log-likelihood has less than −Σ w v, (rows, draws), on the CPU.

        That is log Σ exp(−Σ w v) over the worlds with the row's given facts and objects.
        """
        network = self.network(evidence.masked)
        patterns, pattern_of = np.empty((0, 1), np.int64), np.zeros(evidence.rows, np.int64)
        if len(network.conditions):
            blocks = network.blocks(evidence, len(network.sizes), with_std=False)
            worlds = [atoms.most_probable_world(each).cpu()[network.conditions] for each in blocks]
            patterns, pattern_of = np.unique(torch.cat(worlds, 1), axis=1, return_inverse=True)
        return log_normalisers(network, patterns, draws)[pattern_of.ravel()]

    # Learning

    def count(self, evidence: Evidence, method: str = "auto") -> Counts:
        network = self.network(evidence.masked)
        keep_worlds = self._may_use_pseudo_likelihood(network, method)
        return count(network, self._subject, evidence, self.hard, keep_worlds)

    def likelihood(self, counts: Counts, method: str = "auto") -> Likelihood:
        counts.check_made_for(self._subject)
        if not counts.rows:
            raise DataError("nothing to fit: every row breaks a hard rule or lacks a concept")
        network = self.network(counts.masked)
        inner = self._modelled_likelihood(network, counts, method)
        if network.given_rules.any():
            return WithGivenRules(inner, network, self.hard)
        return inner

    def _modelled_likelihood(
        self, network: GroundNetwork, counts: Counts, method: str
    ) -> Likelihood:
        hard = self.hard & ~network.given_rules
        if not self._may_use_pseudo_likelihood(network, method):
            return exact_likelihood(network, counts, hard)
        patterns = len(counts.patterns)
        if method == "auto" and (
            not network.elimination.too_wide or worth_planning(network, patterns)
        ):
            with suppress(TooWideError):
                exact = exact_likelihood(network, counts, hard)
                cost_of_pass = exact.hessian_cost / max(len(hard), 1)
                if patterns == 1 or cost_of_pass <= _COSTLY_PASS or counts.worlds is None:
                    return exact
        if counts.worlds is None:
            raise SettingError("pseudo-likelihood needs counts from count(data, method='pseudo')")
        from mlnood.mln.pseudo import PseudoLikelihood  # which loads scipy.sparse

        return PseudoLikelihood(network, counts, hard)

    def fit(self, counts: Counts, method: str = "auto") -> FitResult:
        return maximise(self.rules, self.likelihood(counts, method))

    @cached_property
    def _subject(self) -> Subject:
        declarations = str(self.rules[:0])
        return declarations, tuple((rule.text, rule.hard) for rule in self.rules)

    def _may_use_pseudo_likelihood(self, network: GroundNetwork, method: str) -> bool:
        """The exact likelihood runs its plan once for each pattern of masks and given facts.

        How many those are is only known after counting, which must then have kept the worlds.
        """
        check_choice("method", method, METHODS)
        if method != "auto":
            return method == "pseudo"
        if prod(network.sizes) <= _FEW_WORLDS:
            return False
        plan = network.elimination
        return plan.too_wide or (len(network.conditions) > 0 and plan.cells > _FEW_WORLDS)

    def _with_weights(self, evidence: Evidence, weights: np.ndarray | None) -> WeightedNetwork:
        """The last weights are kept, and compared by value, since callers may change theirs."""
        if weights is None:
            weights = np.ones(len(self.rules))
        place, key = (self.network(evidence.masked), evidence.device), weights.tobytes()
        kept = self._weighted.get(place)
        if kept is None or kept[0] != key:
            kept = self._weighted[place] = key, WeightedNetwork(place[0], weights, evidence.device)
        return kept[1]
