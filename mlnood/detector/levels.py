"""The yardstick of `drift` and `monitor`: a few levels of each score, and how often the calibration
rows crossed them.

Whether a row crosses a level is a coin toss whatever the scores' law is, ties included. So tests of
these counts need no assumption, and those at the far ends see a few outliers that leave the bulk of
the scores where it was.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from mlnood.detector.calibration import Calibration
from mlnood.detector.scored import RULES, ScoredRows
from mlnood.detector.tails import rounding_error

SCORE = "score"  # the name under which the fused score stands beside the parts
_SHARES = np.array([0.5, 0.2, 0.05, 0.01, 0.0])  # of the calibration rows beyond each level
# Cross-fitted scores depend on each other, and come from ten fits of which only one is in use.
# In simulation, counting a third of the rows covers that.
_CROSS_FITTED_WORTH = 1 / 3


@dataclass(frozen=True)
class Levels:
    """Each array has an entry for each level."""

    names: list[str]  # of the parts, and last the fused score
    part: np.ndarray  # an index into `names`
    sign: np.ndarray  # 1 if it is crossed upwards, and −1 if downwards
    height: np.ndarray  # times the sign
    share: np.ndarray  # of the calibration rows that cross it
    rows: np.ndarray  # how many independent rows that share is worth
    independent_rows: float  # the same for a part that learned nothing from the calibration rows
    run_length: float  # how many consecutive calibration rows are worth one

    @classmethod
    def of(cls, calibration: Calibration, part_names: list[str]) -> Self:
        names = [*part_names, SCORE]
        all_scores = torch.cat([calibration.raw.parts, calibration.scores[None]]).numpy()
        independent_rows = calibration.independent_rows()
        cross_fitted = set(calibration.held_out) - {RULES}
        if cross_fitted:
            cross_fitted.add(SCORE)
        levels = []
        for part, (name, scores) in enumerate(zip(names, all_scores, strict=True)):
            rows = independent_rows * (_CROSS_FITTED_WORTH if name in cross_fitted else 1)
            # Held-out scores err on the high side, so new rows may well score lower than those.
            rises_only = name == SCORE or name in calibration.held_out
            for sign in (1,) if rises_only else (1, -1):
                for height in _heights(sign * scores):
                    levels.append((part, sign, height, np.mean(sign * scores > height), rows))
        parts, signs, heights, shares, worths = map(np.array, zip(*levels, strict=True))
        run_length = calibration.run_length()
        return cls(names, parts, signs, heights, shares, worths, independent_rows, run_length)

    def crossed(self, scored: ScoredRows) -> np.ndarray:
        """(levels, rows). A part with nothing to read crosses none."""
        all_scores = torch.cat([scored.raw.parts, scored.scores[None]]).numpy()
        levels = zip(self.part, self.sign, self.height, strict=True)
        return np.stack([sign * all_scores[part] > height for part, sign, height in levels])

    def by_part(self) -> dict[str, np.ndarray]:
        """The numbers of each part's levels."""
        parts = np.unique(self.part)
        return {self.names[part]: np.flatnonzero(self.part == part) for part in parts}


def _heights(scores: np.ndarray) -> np.ndarray:
    """Just above some of the scores, so that a repeated row never crosses by rounding."""
    known = np.sort(scores[~np.isnan(scores)])
    if not len(known):
        return known
    picked = np.unique(known[len(known) - 1 - (_SHARES * len(known)).astype(int)])
    return picked + rounding_error(picked, known)
