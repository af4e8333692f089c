"""A posterior as a table of rules, with plain sentences on how far to trust it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

from torch import Tensor

from mlnood.bayes.contrast import differences, untrusted_notes
from mlnood.bayes.diagnostics import MAX_DIVERGENT
from mlnood.bayes.draws import WeightDraws, check_level
from mlnood.display import Records, Tabular, listing

_METHODS = {"nuts": "NUTS", "svi": "SVI (approximate)", "laplace": "the Laplace approximation"}
# How each verdict is printed, under the heading "kept".
_KEPT = {"supported": "yes", "unsupported": "no", "fixed": "fixed", "hard": "hard"}


def excluded_note(rows: int) -> str:
    return f"Left out {rows:,} rows that break a hard rule or lack a concept."


@dataclass(frozen=True, repr=False)
class Summary(Tabular):
    """A line for each rule. Records, frames and JSON hold every figure; fewer are printed."""

    posterior: WeightDraws
    level: float

    def __post_init__(self) -> None:
        check_level(self.level)

    def records(self) -> Records:
        columns = {name: values.tolist() for name, values in self._statistics().items()}
        supported = self.posterior.supported.tolist()
        records = []
        for index, rule in enumerate(self.posterior.rules):
            if rule.weight is None:
                figures = {name: values[index] for name, values in columns.items()}
                verdict = "supported" if supported[index] else "unsupported"
            else:
                figures = dict.fromkeys(columns)
                figures["mean"] = columns["mean"][index]
                verdict = "hard" if rule.hard else "fixed"
            records.append({"rule": rule.label, **figures, "verdict": verdict})
        return records

    def _statistics(self) -> dict[str, Tensor]:
        posterior = self.posterior
        low, high = posterior.interval(self.level)
        statistics = {
            "mean": posterior.mean,
            "sd": posterior.sd,
            "low": low,
            "high": high,
            "p_positive": posterior.p_positive,
            "p_matters": posterior.p_matters,
        }
        if posterior.method == "nuts":
            statistics |= {"r_hat": posterior.r_hat, "ess": posterior.ess.round()}
        if posterior.turns_on_prior is not None:
            statistics["turns_on_prior"] = posterior.turns_on_prior
        return statistics

    @cached_property
    def _differences(self) -> Records:
        return differences(self.posterior, self.level).records()

    def notes(self) -> list[str]:
        posterior = self.posterior
        notes = [self._method_note(), self._support_note()]
        if not posterior.supported.all():
            notes.append("An unsupported rule may still be true: other rules can imply it.")
        if posterior.excluded:
            notes.append(excluded_note(posterior.excluded))
        if posterior.inverse_temperatures:
            pairs = [f"{name} {value:.3g}" for name, value in posterior.mln().temperatures.items()]
            notes.append(f"Temperatures: {', '.join(pairs)}.")
        if posterior.turns_on_prior is not None:
            notes.append(self._prior_note(posterior.turns_on_prior))
        if posterior.groups:
            notes.append(self._group_note())
        return notes + untrusted_notes(posterior.problems)

    def _prior_note(self, turns: Tensor) -> str:
        rivals = "the default horseshoe or normal prior"
        if not turns.any():
            return f"No verdict turns on the prior: none clearly changes under {rivals}."
        labels = listing(compress(self.posterior.labels, turns))
        return f"These verdicts turn on the prior, and change under {rivals}: {labels}."

    def _group_note(self) -> str:
        note = f"The weights are those of the population of {len(self.posterior.groups)} groups."
        if not self._differences:
            return f"{note} The data shows no rule that differs between them."
        named = [
            f"{each['rule']} in {each['group']} ({each['mean']:+.2f})" for each in self._differences
        ]
        return f"{note} These differ from the typical group's: {listing(named)}."

    def _method_note(self) -> str:
        posterior = self.posterior
        likelihood = "exact likelihood" if posterior.exact else "pseudo-likelihood (approximate)"
        what = "the labels of " if posterior.objective == "labels" else ""
        return (
            f"By {_METHODS[posterior.method]}: {self._draws_in_words()}; {posterior.prior} prior; "
            f"{likelihood} of {what}{posterior.rows:,} rows."
        )

    def _draws_in_words(self) -> str:
        diverged = self.posterior.diverged
        chains, draws = diverged.shape
        if self.posterior.method != "nuts":
            return f"{chains * draws:,} draws"
        words = f"{chains} × {draws:,} draws, {int(diverged.sum()):,} divergent"
        if 0 < diverged.double().mean() < MAX_DIVERGENT:
            words += f" (within the limit of {MAX_DIVERGENT:.0%})"
        return words

    def _support_note(self) -> str:
        supported = self.posterior.supported[self.posterior.free]
        return (
            f"Intervals hold {100 * self.level:g}%. "
            f"A weight matters beyond ±{self.posterior.threshold:g}. "
            f"The data supports {int(supported.sum())} of the {len(supported)} rules "
            "with a free weight."
        )

    def to_dict(self) -> dict[str, Any]:
        posterior = self.posterior
        names = "method", "prior", "objective", "exact", "rows", "excluded", "threshold", "problems"
        return {
            **{name: getattr(posterior, name) for name in names},
            "chains": posterior.samples.shape[0],
            "draws": posterior.samples.shape[1],
            "divergences": int(posterior.diverged.sum()),
            "level": self.level,
            "trusted": not posterior.problems,
            "groups": {name: each.rows for name, each in posterior.groups.items()},
            "differences": list(self._differences) if posterior.groups else [],
            **super().to_dict(),
        }

    def __repr__(self) -> str:
        return repr(_PrintedSummary(self))

    def _repr_html_(self) -> str:
        return _PrintedSummary(self)._repr_html_()


@dataclass(frozen=True, repr=False)
class _PrintedSummary(Tabular):
    """A summary with fewer columns and shorter headings, so that it fits a terminal."""

    summary: Summary
    floats = ".2f"

    def records(self) -> Records:
        return [self._line(record) for record in self.summary.records()]

    def _line(self, record: Mapping[str, Any]) -> dict[str, Any]:
        line = {name: record[name] for name in ("rule", "mean", "low", "high")}
        line["P(>0)"] = record["p_positive"]
        line["matters"] = record["p_matters"]
        if "r_hat" in record:
            is_free = record["r_hat"] is not None
            line["R-hat"] = f"{record['r_hat']:.3f}" if is_free else None
            line["ESS"] = int(record["ess"]) if is_free else None
        line["kept"] = _KEPT[record["verdict"]]
        if record.get("turns_on_prior"):
            line["kept"] += " (by prior)"
        return line

    def notes(self) -> list[str]:
        return self.summary.notes()
