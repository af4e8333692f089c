"""Refining a detector's scores on a batch, with p-values that still hold.

The kept calibration rows join the batch and go through every step with it. A step that is blind to
which rows are which leaves them exchangeable with the batch's inliers, and so a rank among them is
still a p-value. They also show whether a step has found anything: if it has, the batch's own rows
crowd them out of the highest places.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlnood import testtime
from mlnood.baselines import Needs
from mlnood.data import Table
from mlnood.data.evidence import sample_rows
from mlnood.detector.fitted import Fitted
from mlnood.detector.fitting import ROUNDING
from mlnood.detector.scored import RawScores, ScoredRows
from mlnood.detector.scorer import Ranks
from mlnood.detector.weighing import NEW, fit_fusion
from mlnood.errors import DataError

CLEAR = 0.01  # an unrefined p-value up to this
MOST_GROWTH = 5  # is at most so many times as large afterwards
_CONVINCING = math.log(1000)  # the log likelihood ratio by which a step must beat leaving it out
_TEACHING_SHARE = 1 / 3  # of the calibration rows


class _Scores(NamedTuple):
    batch: Tensor
    calibration: Tensor


def features_of(fitted: Fitted, table: Table) -> Tensor:
    if fitted.calibration.features is None:
        raise DataError("refinement needs a detector that was calibrated on rows with features")
    features = fitted.door.layout.read(table, Needs.FEATURES).features
    assert features is not None
    return features.detach().float()


def refine(
    fitted: Fitted, method: str, features: Tensor, scored: ScoredRows, **options: Any
) -> tuple[Tensor, Ranks | None]:
    """A batch's refined scores, and the ranks that give their p-values if there are any."""
    calibration = fitted.calibration
    assert calibration.features is not None
    is_recommended = method == "refine"
    kept = torch.arange(len(calibration.scores))
    scores = _Scores(scored.scores, calibration.scores)
    if is_recommended and (reweighed := _reweighed(fitted, scored)):
        scores, kept = reweighed
    # A repeated row must not outrank its copies among the calibration rows by rounding.
    scores = scores._replace(calibration=scores.calibration + ROUNDING)

    # They all join the batch unlabelled. If some were its reference instead, their near copies
    # among the rest, such as frames of one video, would score too low and multiply alarms.
    joining = calibration.features[kept], scores.calibration
    found = testtime.apply(method, features, scores.batch, calibration=joining, **options)
    if found.calibration is None:
        return found.scores, None
    refined = _Scores(found.scores.cpu(), found.calibration.cpu())

    if is_recommended and not _finds_more(fitted, refined, than=scores):
        if len(kept) == len(calibration.scores):
            return scored.scores.to(features.device), fitted.scorer.ranks
        refined = scores
    unrefined = fitted.scorer.ranks
    # Each calibration row's p-value among the others, so without counting itself.
    calibration_p_values = unrefined(calibration.scores[kept]) - unrefined.least_p_value
    lifted = _Scores(
        _keeping_clear_rows(refined.batch, scored.p_values, refined.calibration),
        _keeping_clear_rows(refined.calibration, calibration_p_values, refined.calibration),
    )
    ranks = Ranks.of(lifted.calibration, times_given=calibration.times_given)
    return lifted.batch.to(features.device), ranks


def _reweighed(fitted: Fitted, scored: ScoredRows) -> tuple[_Scores, Tensor] | None:
    """Scores from parts that are weighed on this batch, and the calibration rows left to rank by.

    This is AdaDetect (Marandon, Lei, Mary and Roquain). Some calibration rows teach
    what is usual. The others pass as rows of the batch, and all those stand in for outliers.
    """
    calibration, scorer = fitted.calibration, fitted.scorer
    rows = len(calibration.scores)
    if scorer.fusion.hypotheses[0].name != NEW or rows < 30:  # a plain sum stays as it is
        return None
    teaches = torch.zeros(rows, dtype=torch.bool)
    teaches[sample_rows(rows, int(_TEACHING_SHARE * rows))] = True
    kept = (~teaches).nonzero()[:, 0]

    usual = calibration.raw.take(teaches)
    mixed = RawScores.concat([scored.raw, calibration.raw.take(kept)])
    fusion = fit_fusion(scorer.parts, "default", usual, {"this batch": mixed})
    learned = _Scores(fusion(mixed)[1], fusion(usual)[1] + ROUNDING)
    mixed_scores = torch.cat([scored.scores, calibration.scores[kept]])
    unrefined = _Scores(mixed_scores, calibration.scores[teaches])
    if not _finds_more(fitted, learned, than=unrefined):
        return None
    return _Scores(*learned.batch.split([scored.rows, len(kept)])), kept


def _finds_more(fitted: Fitted, scores: _Scores, than: _Scores) -> bool:
    """Where rows come in runs, a few hard objects can crowd the top by themselves."""
    rows_per_observation = max(fitted.calibration.run_length(), fitted.calibration.times_given)
    return _crowding(scores) - _crowding(than) > _CONVINCING * rows_per_observation


def _crowding(scores: _Scores) -> float:
    """How surely the batch holds more than its share of the highest places.

    It is the largest log likelihood ratio of a two-by-two table, over every cut in the upper half.
    """
    from scipy.special import rel_entr

    pooled = torch.cat(scores).numpy()
    order = np.argsort(-pooled, kind="stable")
    rows, batch_rows = len(pooled), len(scores.batch)
    above = 1 + np.flatnonzero(np.diff(pooled[order])[: rows // 2])  # no cut may split a tie
    batch_above = np.cumsum(order < batch_rows)[above - 1]
    share, below, batch_below = batch_rows / rows, rows - above, batch_rows - batch_above
    log_ratios = (
        rel_entr(batch_above, share * above)
        + rel_entr(above - batch_above, (1 - share) * above)
        + rel_entr(batch_below, share * below)
        + rel_entr(below - batch_below, (1 - share) * below)
    )
    return float(log_ratios[batch_above > share * above].max(initial=0))


def _keeping_clear_rows(refined: Tensor, p_values: Tensor, calibration: Tensor) -> Tensor:
    """Lifts a row with the unrefined p-value p above all but 4p of the calibration rows.

    A further p of those may be lifted above it in the same way, which makes 5p.
    """
    falling = calibration.sort(descending=True).values
    places = ((MOST_GROWTH - 1) * p_values * len(falling)).long() - 1
    floors = falling[places.clamp(0, len(falling) - 1)]
    floors = floors + 1e-9 * floors.abs() + 1e-300
    return torch.where(p_values <= CLEAR, refined.maximum(floors), refined)
