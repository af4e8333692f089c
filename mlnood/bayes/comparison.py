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
from mlnood.data import Table, as_table
from mlnood.display import Records, Tabular
from mlnood.errors import DataError, SettingError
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
        notes = [
            f"{self._verdict()}: first − second = {self.difference:.1f} ± "
            f"{self.standard_error:.1f} nats on {rows:,} rows."
        ]
        impossible = self.log_density.shape[1] - rows
        if impossible:
            notes.append(
                f"That leaves out {impossible:,} rows that break a hard rule, each of which "
                "refutes the set that holds the rule."
            )
        return notes

    def _verdict(self) -> str:
        if abs(self.difference) <= 2 * self.standard_error:
            return "Neither predicts clearly better"
        winner = "first" if self.difference > 0 else "second"
        return f"The {winner} predicts better"

    def to_dict(self) -> dict[str, Any]:
        overall = {"difference": self.difference, "standard_error": self.standard_error}
        return overall | super().to_dict()


def compare(first: WeightDraws, second: WeightDraws, data: Any) -> RuleSetComparison:
    if set(first.rules.concepts) != set(second.rules.concepts):
        raise SettingError(
            "the two rule sets must declare the same concepts, or they predict different things"
        )
    if _intervals(first) != _intervals(second):
        raise SettingError(
            "the two rule sets must put the same thresholds on their numbers, or they predict "
            "different things; add the other's comparisons to each, with the weight `@ 0`"
        )
    densities = _PredictiveDensity(first), _PredictiveDensity(second)

    def compare_chunk(chunk: Table) -> Tensor:
        return torch.stack([density.log_prob(chunk) for density in densities])

    sizes = len(first.rules), len(second.rules)
    chunk_rows = rows_at_once(_DRAWS + max(sizes), CHUNK)
    log_density = as_table(data).join(compare_chunk, chunk_rows, "comparing", dim=1)
    if log_density.isfinite().all(0).sum() < 2:
        raise DataError("a comparison needs at least two rows that break no hard rule")
    trusted = not first.problems, not second.problems
    return RuleSetComparison(sizes, trusted, log_density)


def _intervals(posterior: WeightDraws) -> set[Concept]:
    """What the rules predict of their numbers: in which interval each quantity lies."""
    return {quantity.concept for quantity in posterior.rules.ground().quantities}


class _PredictiveDensity:
    """P(row | w), averaged over draws of the weights w."""

    def __init__(self, posterior: WeightDraws) -> None:
        self._compiled = CompiledRules(posterior.rules)
        self._draws = posterior.thinned(_DRAWS)
        self._is_hard = torch.from_numpy(np.isinf(self._draws[0]))
        self._soft_weights = torch.from_numpy(np.nan_to_num(self._draws, posinf=0))

    @torch.no_grad()
    def log_prob(self, chunk: Table) -> Tensor:
        evidence = self._compiled.read(chunk)
        violations = self._compiled.violations(evidence, "hard").cpu()
        log_z = self._compiled.log_normalisers(evidence, self._draws)
        by_draw = -violations @ self._soft_weights.T - log_z
        log_mean = by_draw.logsumexp(1) - math.log(len(self._draws))
        is_impossible = violations[:, self._is_hard].any(1)
        return log_mean.masked_fill(is_impossible, -math.inf)
