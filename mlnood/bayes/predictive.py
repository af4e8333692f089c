"""What a posterior predicts of data. This needs log Z, so rules that are too wide are refused."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from mlnood.bayes.intervals import tails
from mlnood.checks import check_seed
from mlnood.data import Table, as_table
from mlnood.display import Records, Tabular
from mlnood.errors import DataError, SettingError
from mlnood.mln import CompiledRules, Counts
from mlnood.mln.model import accepts_gaps

if TYPE_CHECKING:
    from mlnood.bayes.result import Posterior

_DRAWS = 400  # each costs one log Z
_REPLICAS = 25  # of the counts under each draw, which cost next to nothing


@dataclass(frozen=True, eq=False, repr=False)
class Check(Tabular):
    """Each rule's false groundings in the data, and in data sets replicated from the posterior."""

    labels: list[str]
    counts: Counts
    replicated: np.ndarray  # (replicas, rules)
    level: float

    @property
    def p_values(self) -> np.ndarray:
        """Two-sided: how often a replica is at least as extreme."""
        observed, replicas = self.counts.false, self.replicated
        rarer = np.minimum((replicas >= observed).sum(0), (replicas <= observed).sum(0))
        return np.minimum(1, 2 * (1 + rarer) / (1 + len(replicas)))

    def records(self) -> Records:
        low, high = np.quantile(self.replicated, tails(self.level), axis=0, method="nearest")
        columns = {
            "rule": self.labels,
            "broken": self.counts.false.astype(int).tolist(),
            "predicted": self.replicated.mean(0).tolist(),
            "low": low.astype(int).tolist(),
            "high": high.astype(int).tolist(),
            "p_value": self.p_values.tolist(),
        }
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def notes(self) -> list[str]:
        odd = int((self.p_values < 1 - self.level).sum())
        notes = [
            f"In {self.counts.rows:,} rows, {odd} of {len(self.labels)} rules fall outside their "
            f"{100 * self.level:g}% interval; chance alone would give up to about "
            f"{(1 - self.level) * len(self.labels):.1f}."
        ]
        if excluded := self.counts.excluded:
            notes.append(f"Left out {excluded:,} rows that break a hard rule or lack a concept.")
        return notes


def check(post: "Posterior", data: Any, level: float, seed: int, missing: str) -> Check:
    """Replicas are drawn as counts, not as rows, so their cost does not grow with the data.

    The count of a rule with one grounding is binomial. With more it is a binomial rescaled to the
    true mean and variance, since groundings in one row depend on each other.
    """
    tails(level)
    check_seed(seed)
    compiled, counts = CompiledRules(post.rules), data
    if not isinstance(counts, Counts):
        counts = compiled.count_table(as_table(data), "exact", accepts_gaps(missing))
    likelihood = compiled.likelihood(counts, "exact")
    trials = counts.rows * post.rules.ground().groundings_per_rule

    def share(weights: np.ndarray) -> np.ndarray:
        return ((likelihood.evaluate(weights)[1] + counts.false) / trials).clip(0, 1)

    typical = share(post.mean.numpy())
    binomial = trials * typical * (1 - typical)
    variance = np.diag(likelihood.curvature(post.mean.numpy()))
    dispersion = (variance.clip(min=0) + 1e-9) / (binomial + 1e-9)
    units = np.round(trials / dispersion.clip(min=1e-3)).astype(np.int64).clip(min=1)
    shares = np.repeat([share(weights) for weights in post.thinned(_DRAWS)], _REPLICAS, 0)
    replicated = np.random.default_rng(seed).binomial(units, shares) * (trials / units)
    return Check(post.labels, counts, replicated.round(), level)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Tabular):
    """Two rule sets on held-out rows. A positive `difference` favours the first."""

    sizes: tuple[int, int]
    trusted: tuple[bool, bool]
    log_density: Tensor  # (2, rows); -inf where a row breaks a hard rule

    @property
    def _shared(self) -> Tensor:
        return self.log_density[:, self.log_density.isfinite().all(0)]

    @property
    def difference(self) -> float:
        """In the total log predictive density of the rows that both allow."""
        return float((self._shared[0] - self._shared[1]).sum())

    @property
    def standard_error(self) -> float:
        first, second = self._shared
        return float((first - second).std()) * math.sqrt(len(first))

    def records(self) -> Records:
        return [
            {
                "rule_set": name,
                "rules": self.sizes[at],
                "log_density": float(self._shared[at].sum()),
                "per_row": float(self._shared[at].mean()),
                "impossible_rows": int(self.log_density[at].isinf().sum()),
                "run_trusted": self.trusted[at],
            }
            for at, name in enumerate(("first", "second"))
        ]

    def notes(self) -> list[str]:
        difference, error = self.difference, self.standard_error
        verdict = f"The {'first' if difference > 0 else 'second'} predicts better"
        if abs(difference) <= 2 * error:
            verdict = "Neither predicts clearly better"
        rows = self._shared.shape[1]
        notes = [
            f"{verdict}: first − second = {difference:.1f} ± {error:.1f} nats on {rows:,} rows."
        ]
        if impossible := self.log_density.shape[1] - rows:
            notes.append(
                f"That leaves out {impossible:,} rows that break a hard rule, each of which "
                "refutes the set that holds the rule."
            )
        return notes

    def to_dict(self) -> dict[str, Any]:
        return {
            "difference": self.difference,
            "standard_error": self.standard_error,
        } | super().to_dict()


def compare(first: "Posterior", second: "Posterior", data: Any) -> Comparison:
    if set(first.rules.concepts) != set(second.rules.concepts):
        raise SettingError(
            "the two rule sets must declare the same concepts, or they predict different things"
        )
    densities = _log_density(first), _log_density(second)

    def chunk(table: Table) -> Tensor:
        return torch.stack([density(table) for density in densities])

    log_density = torch.cat(list(as_table(data).map(chunk, rows=16384, label="comparing")), 1)
    if log_density.isfinite().all(0).sum() < 2:
        raise DataError("a comparison needs at least two rows that break no hard rule")
    return Comparison(
        (len(first.rules), len(second.rules)),
        (not first.problems, not second.problems),
        log_density,
    )


def _log_density(post: "Posterior") -> Callable[[Table], Tensor]:
    """A function that gives log E[P(row | w)] over the posterior, for each row of a chunk."""
    compiled, draws = CompiledRules(post.rules), post.thinned(_DRAWS)
    hard = torch.from_numpy(np.isinf(draws[0]))
    soft = torch.from_numpy(np.nan_to_num(draws, posinf=0))

    @torch.no_grad()
    def density(table: Table) -> Tensor:
        rows = compiled.read(table)
        false = compiled.violations(rows, "hard").cpu()
        by_draw = -false @ soft.T - compiled.log_normalisers(rows, draws)
        log_mean = by_draw.logsumexp(1) - math.log(len(draws))
        return log_mean.masked_fill(false[:, hard].any(1), -math.inf)

    return density
