"""A posterior predictive check: is each rule broken as often as the posterior expects?

It needs an exact log Z, so rules that are too wide are refused.
"""

import operator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from mlnood.bayes.draws import WeightDraws, central_quantiles, check_level
from mlnood.bayes.observed import count_groups
from mlnood.bayes.rows import check_models_rows, group_column
from mlnood.bayes.summary import excluded_note
from mlnood.checks import check_seed
from mlnood.display import Records, Tabular
from mlnood.errors import DataError
from mlnood.mln import CompiledRules, Counts
from mlnood.mln.likelihood import Likelihood

_DRAWS = 400  # each costs one log Z
_REPLICAS_PER_DRAW = 25  # these cost next to nothing


@dataclass(frozen=True, eq=False, repr=False)
class PredictiveCheck(Tabular):
    """Each rule's false groundings in the data, and in data sets replicated from the posterior."""

    labels: list[str]
    counts: Counts
    replicated: np.ndarray  # (replicas, rules)
    level: float

    @property
    def p_values(self) -> np.ndarray:
        """For each rule, how often a replica is at least as extreme as the data, on either side."""
        as_high = (self.replicated >= self.counts.false).sum(0)
        as_low = (self.replicated <= self.counts.false).sum(0)
        rarer = np.minimum(as_high, as_low)
        return np.minimum(1, 2 * (1 + rarer) / (1 + len(self.replicated)))

    def records(self) -> Records:
        quantiles = central_quantiles(self.level)
        low, high = np.quantile(self.replicated, quantiles, axis=0, method="nearest")
        predicted = self.replicated.mean(0)
        p_values = self.p_values
        return [
            {
                "rule": label,
                "broken": int(self.counts.false[rule]),
                "predicted": float(predicted[rule]),
                "low": int(low[rule]),
                "high": int(high[rule]),
                "p_value": float(p_values[rule]),
            }
            for rule, label in enumerate(self.labels)
        ]

    def notes(self) -> list[str]:
        outside = int((self.p_values < 1 - self.level).sum())
        by_chance = (1 - self.level) * len(self.labels)
        notes = [
            f"In {self.counts.rows:,} rows, {outside} of {len(self.labels)} rules fall outside "
            f"their {100 * self.level:g}% interval; chance alone would give up to about "
            f"{by_chance:.1f}."
        ]
        if self.counts.excluded:
            notes.append(excluded_note(self.counts.excluded))
        return notes


def check(
    posterior: WeightDraws, data: Any, level: float, seed: int, missing: str
) -> PredictiveCheck:
    check_level(level)
    check_seed(seed)
    check_models_rows(posterior)
    compiled, rng = CompiledRules(posterior.rules), np.random.default_rng(seed)
    by_group = count_groups(compiled, data, group_column(posterior, data), "exact", missing)
    total = reduce(operator.add, by_group.values())
    if not total.rows:
        raise DataError("nothing to check: every row breaks a hard rule or lacks a concept")
    replicas = [
        _replicate_counts(posterior.of(name), compiled.likelihood(counts, "exact"), rng)
        for name, counts in by_group.items()
        if counts.rows
    ]
    return PredictiveCheck(posterior.labels, total, np.sum(replicas, 0), level)


def _replicate_counts(
    posterior: WeightDraws, likelihood: Likelihood, rng: np.random.Generator
) -> np.ndarray:
    """Each rule's false groundings in new data sets of the same size, (replicas, rules).

    Replicas are drawn as counts, not as rows, so their cost does not grow with the data. The count
    of a rule with one grounding is binomial. Several groundings in one row depend on each other,
    so their count is a binomial that is rescaled to the true mean and variance.
    """
    counts = likelihood.counts
    groundings = counts.rows * posterior.rules.ground().groundings_per_rule

    def chance_of_false(weights: np.ndarray) -> np.ndarray:
        _, gradient = likelihood.evaluate(weights)  # the expected counts less the observed ones
        return ((gradient + counts.false) / groundings).clip(0, 1)

    # Find how many independent trials would vary as much as the groundings do.
    mean_weights = posterior.mean.numpy()
    chance = chance_of_false(mean_weights)
    binomial_variance = groundings * chance * (1 - chance)
    true_variance = np.diag(likelihood.curvature(mean_weights)).clip(min=0)
    dispersion = (true_variance + 1e-9) / (binomial_variance + 1e-9)
    trials = np.round(groundings / dispersion.clip(min=1e-3)).astype(np.int64).clip(min=1)

    chances = [chance_of_false(weights) for weights in posterior.thinned(_DRAWS)]
    false_trials = rng.binomial(trials, np.repeat(chances, _REPLICAS_PER_DRAW, 0))
    return (false_trials * (groundings / trials)).round()
