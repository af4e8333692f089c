"""What the data says: a likelihood for each group, as one function of the coefficients."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from mlnood.bayes.grouping import WHOLE, data_sets, in_order, map_groups, tables_by_group
from mlnood.bayes.sandwich import Adjusted
from mlnood.checks import check_choice
from mlnood.data import Table, detections
from mlnood.display import listing
from mlnood.errors import DataError, SettingError
from mlnood.logic import Rule, Rules
from mlnood.mln import MLN, CompiledRules, Counts, Likelihood
from mlnood.mln.compiled import METHODS
from mlnood.mln.model import OBJECTIVES, accepts_gaps
from mlnood.mln.pseudo import ROWS_PER_RULE
from mlnood.mln.scenes.calls import SceneCalls

# Multiplications in one evaluation, about 10 ms. A fit needs dozens of those, a posterior 10,000.
_COSTLY_PASS = 1 << 20


class Fit(NamedTuple):
    """The log-likelihood at some coefficients."""

    coefficients: np.ndarray
    value: float
    gradient: np.ndarray


class Observed:
    """The coefficients are the free weights and then, with groups, each one's departures.

    The likelihood of labels also weighs each network's output, by its inverse temperature. So
    `rules` goes on after the first `written` with a stand-in for each output.
    """

    def __init__(
        self, rules: Sequence[Rule], written: int, likelihoods: dict[str, Likelihood]
    ) -> None:
        self.rules, self.written = list(rules), written
        self.groups = [name for name in likelihoods if name != WHOLE]
        if len(self.groups) == 1:
            raise DataError(f"pooling needs two groups or more, but has only '{self.groups[0]}'")
        self.likelihoods = [
            each.condensed() if each.exact else Adjusted(each, rules)
            for each in likelihoods.values()
        ]
        self.free = np.flatnonzero([rule.weight is None for rule in rules])
        self.fixed_weights = np.array([rule.weight or 0.0 for rule in rules], np.float64)

    @classmethod
    def read(
        cls, rules: Rules, data: Any, group: str | None, objective: str, method: str, missing: str
    ) -> Self:
        """`objective`, `method` and `missing` are those of `MLN.fit`."""
        check_choice("objective", objective, OBJECTIVES)
        check_choice("likelihood", method, METHODS)
        mln, gaps = MLN(rules), accepts_gaps(missing)
        if mln.weighted:
            raise SettingError(
                "no weight is free, so there is nothing to infer: "
                "leave '@ weight' off the rules whose weights the data should decide"
            )
        features = list(rules)
        if rules.detections:
            features, likelihoods = _of_scenes(rules, data, group, objective, method, missing)
        elif objective == "labels":
            features, likelihoods = _of_labels(mln, tables_by_group(data, group), method)
        elif mln.inference.needs_evidence:
            likelihoods = {
                name: mln.inference.evidence_likelihood(table, method, gaps)
                for name, table in tables_by_group(data, group).items()
            }
        else:
            likelihoods = _of_counts(mln.compiled, data, group, method, missing)
        return cls(features, len(rules), likelihoods)

    def all_weights(self, free_weights: np.ndarray) -> np.ndarray:
        """Every rule's weight, (..., rules), given the free ones."""
        if len(self.free) == len(self.rules):
            return free_weights
        weights = np.empty((*free_weights.shape[:-1], len(self.rules)))
        weights[...] = self.fixed_weights
        weights[..., self.free] = free_weights
        return weights

    def by_group(self, coefficients: np.ndarray) -> np.ndarray:
        """The free weights at which each likelihood is taken, (..., likelihoods, free rules)."""
        table = coefficients.reshape(*coefficients.shape[:-1], -1, len(self.free))
        return table[..., :1, :] + table[..., 1:, :] if self.groups else table

    def reported(self, coefficients: np.ndarray) -> np.ndarray:
        """The coefficients with each group's weights in place of its departures."""
        if not self.groups:
            return coefficients
        of_groups = self.by_group(coefficients).reshape(*coefficients.shape[:-1], -1)
        return np.concatenate([coefficients[..., : len(self.free)], of_groups], -1)

    def evaluate(self, coefficients: np.ndarray) -> Fit:
        if not self.groups:
            value, gradient = self.likelihoods[0].evaluate(self.all_weights(coefficients))
            return Fit(coefficients, value, gradient[self.free])
        weights = self.all_weights(self.by_group(coefficients))
        total, gradients = 0.0, np.empty((1 + len(weights), len(self.rules)))
        for index, likelihood in enumerate(self.likelihoods):
            value, gradients[1 + index] = likelihood.evaluate(weights[index])
            total += value
        gradients[0] = gradients[1:].sum(0)  # the population's weight is part of every group's
        return Fit(coefficients, total, gradients[:, self.free].ravel())


def count_groups(
    compiled: CompiledRules, data: Any, group: str | None, method: str, missing: str
) -> dict[str, Counts]:
    """Each group's counts, in one pass. Data with no groups comes under the name `WHOLE`."""
    gaps, sets = accepts_gaps(missing), data_sets(data)
    if all(isinstance(each, Counts) for each in sets.values()):
        if group is not None and WHOLE in sets:
            raise SettingError("counts have no columns: pass a dictionary of each group's counts")
        return sets

    def count(_: str, rows: Table) -> Counts:
        return compiled.count(compiled.read(rows, gaps), method)

    counts: dict[str, Counts] = {}
    for name, _, more in map_groups(data, group, count, compiled.chunk_rows, "counting"):
        counts[name] = counts[name] + more if name in counts else more
    return {name: counts[name] for name in (in_order(counts) if WHOLE in sets else counts)}


def _of_counts(
    compiled: CompiledRules, data: Any, group: str | None, method: str, missing: str
) -> dict[str, Likelihood]:
    counts = count_groups(compiled, data, group, method, missing)
    empty = [name for name, each in counts.items() if name != WHOLE and not each.rows]
    if empty:
        raise DataError(
            f"in these groups, every row breaks a hard rule or lacks a concept: {listing(empty)}"
        )
    likelihoods = {name: compiled.likelihood(each, method) for name, each in counts.items()}
    has_rows = not any(isinstance(each, Counts) for each in data_sets(data).values())
    if method == "auto" and has_rows and all(map(_is_too_slow, likelihoods.values())):
        return _of_counts(compiled, data, group, "pseudo", missing)
    return likelihoods


def _of_labels(
    mln: MLN, tables: dict[str, Table], method: str
) -> tuple[list[Rule], dict[str, Likelihood]]:
    found = {name: mln.inference.label_likelihood(rows, method) for name, rows in tables.items()}
    features = [each for _, each in found.values()]
    if len({tuple(rule.label for rule in each) for each in features}) > 1:
        raise DataError("every group must have logits or probabilities for the same concepts")
    return features[0], {name: likelihood for name, (likelihood, _) in found.items()}


def _of_scenes(
    rules: Rules, data: Any, group: str | None, objective: str, method: str, missing: str
) -> tuple[list[Rule], dict[str, Likelihood]]:
    sets, scenes, likelihoods = data_sets(data), SceneCalls(rules), {}
    if group is not None and WHOLE in sets:
        sets = tables_by_group(detections(data), group)
    for name, each in sets.items():
        likelihoods[name], features = scenes.likelihood(each, objective, method, missing)
        likelihoods[name].exact = False  # it takes an image's groundings to be independent
    return features, likelihoods


def _is_too_slow(likelihood: Likelihood) -> bool:
    """Whether sampling would take minutes, and the rows suffice for a pseudo-likelihood."""
    rules = len(likelihood.hard)
    is_costly = likelihood.exact and likelihood.hessian_cost > _COSTLY_PASS * rules
    return is_costly and likelihood.counts.rows >= ROWS_PER_RULE * rules
