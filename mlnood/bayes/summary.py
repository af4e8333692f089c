"""A posterior as a table of rules, with plain sentences on how far to trust it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from mlnood.bayes.diagnostics import MAX_DIVERGENT
from mlnood.bayes.intervals import tails
from mlnood.display import Records, Tabular

if TYPE_CHECKING:
    from mlnood.bayes.result import Posterior

_METHODS = {"nuts": "NUTS", "svi": "SVI (approximate)", "laplace": "the Laplace approximation"}


@dataclass(frozen=True, repr=False)
class Summary(Tabular):
    """`records`, frames and JSON hold every figure in full; what is printed is narrower."""

    posterior: "Posterior"
    level: float

    def __post_init__(self) -> None:
        tails(self.level)

    def records(self) -> Records:
        post = self.posterior
        low, high = post.interval(self.level)
        columns = {
            "mean": post.mean,
            "sd": post.sd,
            "low": low,
            "high": high,
            "p_positive": post.p_positive,
            "p_matters": post.p_matters,
        }
        if post.method == "nuts":
            columns |= {"r_hat": post.r_hat, "ess": post.ess.round()}
        records = []
        table = torch.stack(list(columns.values()), 1).tolist()
        for rule, row, supported in zip(post.rules, table, post.supported.tolist(), strict=True):
            record = {"rule": rule.label, **dict(zip(columns, row, strict=True))}
            if rule.weight is None:
                record["verdict"] = "supported" if supported else "unsupported"
            else:
                record |= dict.fromkeys(list(columns)[1:])
                record["verdict"] = "hard" if rule.hard else "fixed"
            records.append(record)
        return records

    def notes(self) -> list[str]:
        post = self.posterior
        chains, draws = post.diverged.shape
        run = f"{chains * draws:,} draws"
        if post.method == "nuts":
            run = f"{chains} × {draws:,} draws, {int(post.diverged.sum()):,} divergent"
            if 0 < post.diverged.double().mean() < MAX_DIVERGENT:
                run += f" (within the limit of {MAX_DIVERGENT:.0%})"
        likelihood = "exact likelihood" if post.exact else "pseudo-likelihood (approximate)"
        notes = [
            f"By {_METHODS[post.method]}: {run}; {post.prior} prior; "
            f"{likelihood} of {post.rows:,} rows.",
            f"Intervals hold {100 * self.level:g}%. A weight matters beyond ±{post.threshold:g}. "
            f"The data supports {int(post.supported[post.free].sum())} of the "
            f"{int(post.free.sum())} rules with a free weight.",
        ]
        if not post.supported.all():
            notes.append("An unsupported rule may still be true: other rules can imply it.")
        if post.excluded:
            notes.append(
                f"Left out {post.excluded:,} rows that break a hard rule or lack a concept."
            )
        if not post.exact:
            notes.append("Pseudo-likelihood reuses evidence, so intervals tend to be too narrow.")
        return notes + [f"This run CANNOT be trusted: {problem}." for problem in post.problems]

    def to_dict(self) -> dict[str, Any]:
        post = self.posterior
        names = ("method", "prior", "exact", "rows", "excluded", "threshold", "problems")
        return {name: getattr(post, name) for name in names} | {
            "chains": post.samples.shape[0],
            "draws": post.samples.shape[1],
            "divergences": int(post.diverged.sum()),
            "level": self.level,
            "trusted": not post.problems,
            **super().to_dict(),
        }

    def __repr__(self) -> str:
        return repr(_Narrow(self))

    def _repr_html_(self) -> str:
        return _Narrow(self)._repr_html_()


@dataclass(frozen=True, repr=False)
class _Narrow(Tabular):
    summary: Summary
    floats = ".2f"

    def records(self) -> Records:
        lines = []
        for record in self.summary.records():
            line = {name: record[name] for name in ("rule", "mean", "low", "high")}
            line |= {"P(>0)": record["p_positive"], "matters": record["p_matters"]}
            if record.get("r_hat") is not None:
                line |= {"R-hat": f"{record['r_hat']:.3f}", "ESS": int(record["ess"])}
            elif "r_hat" in record:
                line |= {"R-hat": None, "ESS": None}
            verdict = record["verdict"]
            lines.append(
                line | {"kept": {"supported": "yes", "unsupported": "no"}.get(verdict, verdict)}
            )
        return lines

    def notes(self) -> list[str]:
        return self.summary.notes()
