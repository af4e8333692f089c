"""Leave-one-out cross-validation, by ArviZ's Pareto-smoothed importance sampling.

Rows with the same world have the same figures, so each is worked on once and then counted.
"""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mlnood.bayes.comparison import check_comparable, verdict
from mlnood.bayes.contrast import untrusted_notes
from mlnood.bayes.draws import WeightDraws
from mlnood.bayes.export import from_groups
from mlnood.bayes.fitted import FittedRows, check_has_row_likelihoods, read_fitted
from mlnood.bayes.rows import log_likelihoods
from mlnood.bayes.summary import excluded_note
from mlnood.display import Records, Tabular, counted
from mlnood.errors import SettingError, import_extra
from mlnood.logic import Rules
from mlnood.memory import CHUNK, blocks, rows_at_once
from mlnood.mln import CompiledRules

_DRAWS = 4000  # each costs one log Z
MAX_PARETO_K = 0.7  # above it, a few draws carry a row's whole estimate (Vehtari et al., 2017)


@dataclass(frozen=True, eq=False, repr=False)
class LeaveOneOut(Tabular):
    """How well the rules predict a row that they have not seen. Tensors list the distinct rows."""

    rules: Rules
    worlds: list[bytes]  # each one's values
    first_row: Tensor  # where in the data each first occurs
    times: Tensor  # how often it does
    pointwise: Tensor  # log P(the row | all other rows)
    in_sample: Tensor  # log P(the row | all rows)
    pareto_k: Tensor
    excluded: int
    run_problems: list[str]
    floats = ".1f"

    @property
    def rows(self) -> int:
        return int(self.times.sum())

    @property
    def elpd(self) -> float:
        """The expected log predictive density, summed over the rows. Higher is better."""
        return float(self.times @ self.pointwise)

    @property
    def standard_error(self) -> float:
        return self._error_of_sum(self.pointwise)

    @property
    def p_loo(self) -> float:
        """The effective number of weights: how much better the rows fit for having been seen."""
        return float(self.times @ (self.in_sample - self.pointwise))

    @property
    def unreliable(self) -> int:
        """How many rows weigh so much that importance sampling cannot leave them out."""
        return int(self.times[self.pareto_k > MAX_PARETO_K].sum())

    def _error_of_sum(self, values: Tensor) -> float:
        deviations = values - self.times @ values / self.rows
        return math.sqrt(self.times @ deviations**2)

    def compare(self, other: Self) -> "LooComparison":
        """Which of two rule sets predicts the same rows better, with the paired standard error."""
        if not isinstance(other, LeaveOneOut):
            raise SettingError("compare takes the `loo` of another posterior")
        check_comparable(self.rules, other.rules)
        finer, coarser = sorted([self, other], key=lambda each: -len(each.times))
        differences = finer.pointwise - coarser.pointwise[finer.places_in(coarser)]
        return LooComparison(self, other, finer._error_of_sum(differences))

    def places_in(self, other: Self) -> np.ndarray:
        """Where each distinct row is among those of `other`, which has the same groups or none."""
        if self.first_row.equal(other.first_row) and self.times.equal(other.times):
            return np.arange(len(self.times))
        place_of = {world: place for place, world in enumerate(other.worlds)}
        places = np.array([place_of.get(world, len(other.worlds)) for world in self.worlds])
        if not np.array_equal(np.bincount(places, self.times), other.times):
            raise SettingError(
                "the two must have the same rows, and hard rules that exclude the same ones; "
                "to compare two groupings, use az.compare on each one's `to_arviz(data)`"
            )
        return places

    def records(self) -> Records:
        names = "elpd", "standard_error", "p_loo", "rows", "unreliable"
        return [{name: getattr(self, name) for name in names}]

    def notes(self) -> list[str]:
        notes = [f"Each of {self.rows:,} rows ({len(self.times):,} distinct) was left out in turn."]
        if self.unreliable:
            first = int(self.first_row[self.pareto_k > MAX_PARETO_K][0])
            notes.append(
                f"The estimate is too hopeful for {counted(self.unreliable, 'row')} with a Pareto "
                f"k above {MAX_PARETO_K}, from row {first:,}; a rule's only exception is one."
            )
        if self.excluded:
            notes.append(excluded_note(self.excluded))
        return notes + untrusted_notes(self.run_problems)


@dataclass(frozen=True, eq=False, repr=False)
class LooComparison(Tabular):
    """A positive `difference` favours the first."""

    first: LeaveOneOut
    second: LeaveOneOut
    standard_error: float
    floats = ".1f"

    @property
    def difference(self) -> float:
        return self.first.elpd - self.second.elpd

    def records(self) -> Records:
        both = {"first": self.first, "second": self.second}
        return [{"rule_set": name, **each.records()[0]} for name, each in both.items()]

    def notes(self) -> list[str]:
        problems = list(dict.fromkeys(self.first.run_problems + self.second.run_problems))
        sentence = verdict(self.difference, self.standard_error, self.first.rows)
        return [sentence, *untrusted_notes(problems)]

    def to_dict(self) -> dict[str, Any]:
        overall = {"difference": self.difference, "standard_error": self.standard_error}
        return overall | super().to_dict()


def loo(posterior: WeightDraws, data: Any, missing: str) -> LeaveOneOut:
    arviz = import_extra("arviz", "arviz")
    check_has_row_likelihoods(posterior)
    compiled = CompiledRules(posterior.rules)
    groups = read_fitted(posterior, compiled, data, missing, distinct=True)

    figures = []
    for name, (evidence, _, _) in groups.items():
        draws = posterior.of(name).thinned(_DRAWS)
        for block in blocks(evidence.rows, rows_at_once(len(draws), CHUNK)):
            by_draw = log_likelihoods(compiled, evidence.take(block), draws)
            figures.append(_smoothed(arviz, by_draw))
    distinct = FittedRows.concat(list(groups.values()))
    order = np.argsort(distinct.places)
    pointwise, in_sample, pareto_k = torch.cat(figures, 1)[:, order]
    return LeaveOneOut(
        rules=posterior.rules,
        worlds=distinct.worlds(compiled)[order].tolist(),
        first_row=torch.from_numpy(distinct.places[order]),
        times=torch.from_numpy(distinct.times[order]),
        pointwise=pointwise,
        in_sample=in_sample,
        pareto_k=pareto_k,
        excluded=posterior.excluded,
        run_problems=posterior.problems,
    )


def _smoothed(arviz: Any, by_draw: Tensor) -> Tensor:
    """From log-likelihoods (rows, draws): `pointwise`, `in_sample` and `pareto_k`, (3, rows)."""
    one_chain = {"log_likelihood": {"rows": by_draw.T[None].numpy()}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a high k, which the result reports in its own words
        found = arviz.loo(from_groups(arviz, one_chain), pointwise=True, reff=1.0)
    pointwise = found.loo_i if arviz.__version__.startswith("0.") else found.elpd_i
    in_sample = by_draw.logsumexp(1) - math.log(by_draw.shape[1])
    # A row whose likelihood is the same under every draw has no tail to fit.
    is_constant = by_draw.std(1).numpy() < 1e-9
    pareto_k = np.where(is_constant, 0, found.pareto_k)
    return torch.from_numpy(np.stack([np.asarray(pointwise), in_sample.numpy(), pareto_k]))
