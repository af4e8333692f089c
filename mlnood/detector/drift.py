"""Whether a batch has left the calibration rows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mlnood.data import Table
from mlnood.detector import runs
from mlnood.detector.fitted import Fitted
from mlnood.detector.levels import Levels
from mlnood.detector.scored import ScoredRows
from mlnood.display import Records, Tabular

DRIFT_LEVEL = 0.01  # how often a batch like the calibration rows is said to have drifted
_TOO_SHORT = 50  # rows, which may all be one run: so assume runs as long as the calibration had
_MEASURED_ROWS = 4096  # at the start of a batch, from which the length of its runs is measured


@dataclass(frozen=True, repr=False)
class Drift(Tabular):
    """Whether a batch has left the calibration; true if it has. Outliers in it count as drift."""

    p_value: float
    flagged: float  # the share of the batch that is flagged at `alpha`
    alpha: float
    parts: list[dict[str, str | float]]
    notes_on_runs: list[str]

    @classmethod
    def of(cls, fitted: Fitted, table: Table, scored: ScoredRows, alpha: float) -> Self:
        """A test at each level of each part, with Bonferroni's correction for their number."""
        levels, door = fitted.levels, fitted.door
        first_rows = door.read(table.take(slice(_MEASURED_ROWS)))
        run_length = runs.run_length(runs.sketch(first_rows, door))
        if scored.rows < _TOO_SHORT:
            run_length = max(run_length, levels.run_length)
        shares = levels.crossed(scored).mean(1)
        p_values = _fisher_p_values(levels, shares, scored.rows / run_length)

        parts: list[dict[str, str | float]] = []
        gaps = (shares - levels.share) * levels.sign
        for name, own in levels.by_part().items():
            shift = float(max(gaps[own], key=abs))
            parts.append({"part": name, "shift": shift, "p_value": _bonferroni(p_values[own])})
        flagged = float(scored.flagged(alpha).double().mean())
        return cls(_bonferroni(p_values), flagged, alpha, parts, _on_runs(fitted, run_length))

    @property
    def drifted(self) -> bool:
        return self.p_value < DRIFT_LEVEL

    def __bool__(self) -> bool:
        return self.drifted

    def records(self) -> Records:
        """`shift` is the largest change in the share beyond a level; positive if scores rose."""
        return self.parts

    def notes(self) -> list[str]:
        flagged = f"{self.flagged:.1%} of these rows are flagged at alpha = {self.alpha:g}"
        verdict = f"{flagged}; there is no sign of drift from the calibration rows."
        if self.drifted:
            verdict = (
                f"{flagged}; they have drifted from the calibration rows (p = {self.p_value:.1g}). "
                "If they are in distribution, calibrate on rows like them."
            )
        return [verdict, *self.notes_on_runs]

    def to_dict(self) -> dict[str, Any]:
        names = ("drifted", "p_value", "flagged", "alpha")
        return {name: getattr(self, name) for name in names} | super().to_dict()


def _on_runs(fitted: Fitted, run_length: float) -> list[str]:
    """Why a visible difference may not count as drift."""
    notes = []
    kept, independent = len(fitted.calibration.scores), fitted.levels.independent_rows
    if kept >= 2 * independent:
        notes.append(
            f"The calibration rows include near copies: {kept:,} of them are worth about "
            f"{independent:,.0f}, so a small drift cannot be told from their own luck."
        )
    if run_length >= 2:
        notes.append(f"These rows come in runs: about {run_length:.0f} count as one.")
    return notes


def _fisher_p_values(levels: Levels, shares: np.ndarray, independent_rows: float) -> np.ndarray:
    """For each level, the chance that the batch would hold so many of all the crossings."""
    from scipy.stats import hypergeom

    old_rows, new_rows = levels.rows.round().clip(1), max(1, round(independent_rows))
    old = np.ceil(levels.share * old_rows - 1e-6)
    new = np.floor(shares * new_rows + 1e-6)
    return hypergeom.sf(new - 1, old_rows + new_rows, old + new, new_rows)


def _bonferroni(p_values: np.ndarray) -> float:
    return min(1.0, float(p_values.min()) * len(p_values))
