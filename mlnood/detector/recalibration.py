"""New p-values for a fitted detector, from new in-distribution rows."""

import warnings
from dataclasses import replace

from torch import Tensor

from mlnood.data import Table
from mlnood.detector.calibration import Calibration
from mlnood.detector.copies import given_again, times_given
from mlnood.detector.fitted import Fitted
from mlnood.detector.fitting import ROUNDING
from mlnood.detector.scorer import Ranks, Scorer


def calibrate(fitted: Fitted, table: Table) -> Fitted:
    """Calibrated on these rows instead, less any that base detectors learned from."""
    door, scorer = fitted.door, fitted.scorer
    prints = door.table_prints(table)
    learned = given_again(prints, fitted.seen)
    _warn_of_learned_rows(learned)
    if learned.all():
        return fitted
    if learned.any():
        table, prints = table.take(~learned), prints[~learned]
    raw = door.raw_scores(scorer.parts, table, "calibrating")
    scores, times = scorer.fusion(raw)[1], times_given(prints)
    recalibrated = Scorer(scorer.parts, scorer.fusion, Ranks.of(scores, ROUNDING, times))
    calibration = Calibration.of(door, table, raw, scores, [], times)
    return replace(fitted, scorer=recalibrated, calibration=calibration)


def _warn_of_learned_rows(learned: Tensor) -> None:
    count = int(learned.sum())
    if count > len(learned) / 100:  # more than the odd duplicate
        outcome = "; nothing has changed" if count == len(learned) else ""
        warnings.warn(
            f"left out {count:,} of {len(learned):,} rows, which the base detectors learned from "
            f"and would score too well{outcome}",
            stacklevel=5,
        )
