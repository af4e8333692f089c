"""Which of two rule sets better predicts held-out rows, by their log predictive density.

It needs an exact log Z, so rules that are too wide are refused.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.bayes.draws import WeightDraws
from mlnood.bayes.rows import check_models_rows, log_likelihoods, map_parts
from mlnood.data import Table
from mlnood.display import Records, Tabular
from mlnood.errors import DataError, SettingError
from mlnood.logic import Rules
from mlnood.memory import CHUNK, rows_at_once
from mlnood.mln import CompiledRules
from mlnood.schema import Concept

_DRAWS = 400  # each costs one log Z


@dataclass(frozen=True, eq=False, repr=False)
class RuleSetComparison(Tabular):
    """Two rule sets on held-out rows. A positive `difference` favours the first."""

    sizes: tuple[int, int]  # how many rules each set has
    trusted: tuple[bool, bool]
    log_density: Tensor  # (2, rows); -inf where a row breaks a hard rule

    @property
    def _comparable(self) -> Tensor:
        """The log densities of the rows that both sets allow."""
        return self.log_density[:, self.log_density.isfinite().all(0)]

    @property
    def difference(self) -> float:
        """First less second, in the total log density of the rows that both sets allow."""
        first, second = self._comparable
        return float((first - second).sum())

    @property
    def standard_error(self) -> float:
        first, second = self._comparable
        return float((first - second).std()) * math.sqrt(len(first))

    def records(self) -> Records:
        return [
            {
                "rule_set": name,
                "rules": self.sizes[index],
                "log_density": float(self._comparable[index].sum()),
                "per_row": float(self._comparable[index].mean()),
                "impossible_rows": int(self.log_density[index].isinf().sum()),
                "run_trusted": self.trusted[index],
            }
            for index, name in enumerate(("first", "second"))
        ]

    def notes(self) -> list[str]:
        rows = self._comparable.shape[1]
        notes = [verdict(self.difference, self.standard_error, rows)]
        impossible = self.log_density.shape[1] - rows
        if impossible:
            notes.append(
                f"That leaves out {impossible:,} rows that break a hard rule, each of which "
                "refutes the set that holds the rule."
            )
        return notes

    def to_dict(self) -> dict[str, Any]:
        overall = {"difference": self.difference, "standard_error": self.standard_error}
        return overall | super().to_dict()


def verdict(difference: float, standard_error: float, rows: int) -> str:
    winner = "The first predicts better" if difference > 0 else "The second predicts better"
    if abs(difference) <= 2 * standard_error:
        winner = "Neither predicts clearly better"
    return (
        f"{winner}: first − second = {difference:.1f} ± {standard_error:.1f} nats on {rows:,} rows."
    )


def compare(first: WeightDraws, second: WeightDraws, data: Any) -> RuleSetComparison:
    check_comparable(first.rules, second.rules)
    log_density = torch.stack([_log_density(each, data) for each in (first, second)])
    if log_density.isfinite().all(0).sum() < 2:
        raise DataError("a comparison needs at least two rows that break no hard rule")
    trusted = not first.problems, not second.problems
    return RuleSetComparison((len(first.rules), len(second.rules)), trusted, log_density)


def check_comparable(first: Rules, second: Rules) -> None:
    if set(first.concepts) != set(second.concepts):
        raise SettingError(
            "the two rule sets must declare the same concepts, or they predict different things"
        )
    if _intervals(first) != _intervals(second):
        raise SettingError(
            "the two rule sets must put the same thresholds on their numbers, or they predict "
            "different things; add the other's comparisons to each, with the weight `@ 0`"
        )


def _intervals(rules: Rules) -> set[Concept]:
    """What the rules predict of their numbers: in which interval each quantity lies."""
    return {quantity.concept for quantity in rules.ground().quantities}


def _log_density(posterior: WeightDraws, data: Any) -> Tensor:
    """For each row, the log of P(row | w) averaged over draws of its group's weights w."""
    check_models_rows(posterior)
    compiled = CompiledRules(posterior.rules)

    def log_mean(group: str, rows: Table) -> Tensor:
        draws = posterior.of(group).thinned(_DRAWS)
        by_draw = log_likelihoods(compiled, compiled.read(rows), draws)
        return by_draw.logsumexp(1) - math.log(len(draws))

    chunk_rows = rows_at_once(_DRAWS + len(posterior.rules), CHUNK)
    parts = list(map_parts(posterior, data, log_mean, lambda _: chunk_rows, "comparing"))
    order = np.argsort(np.concatenate([part.rows for part in parts]))
    return torch.cat([part.result for part in parts])[order]
