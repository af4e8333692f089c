"""A sample of the calibration rows, kept as the yardstick for drift and for refinement."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from torch import Tensor

from mlnood.baselines import Needs
from mlnood.data import Table
from mlnood.data.evidence import sample_rows
from mlnood.detector.copies import groups_of_near_copies
from mlnood.detector.door import Door
from mlnood.detector.runs import correlation_time
from mlnood.detector.scored import RawScores
from mlnood.memory import LARGE, rows_at_once

_MOST_ROWS, _FEWEST_ROWS = 5000, 1000


@dataclass(frozen=True)
class Calibration:
    """Rows in their original order. Each was scored by parts that had not learned from it."""

    raw: RawScores
    scores: Tensor
    features: Tensor | None  # (rows, width)
    held_out: list[str]  # the parts whose scores came from other fits than the one in use
    times_given: int  # how often each row is there

    @classmethod
    def of(
        cls,
        door: Door,
        table: Table,
        raw: RawScores,
        scores: Tensor,
        held_out: list[str],
        times_given: int,
    ) -> Self:
        """`raw` and `scores` are those of all of the table's rows."""
        layout = door.layout
        fits_in_a_file = rows_at_once(layout.width or 1, LARGE, at_least=_FEWEST_ROWS)
        kept = sample_rows(len(scores), min(_MOST_ROWS, fits_in_a_file))
        features = None
        if layout.width is not None and "features" in table:
            features = layout.read(table.take(kept), Needs.FEATURES).features
            assert features is not None
            features = features.detach().float().cpu()
        return cls(raw.take(kept), scores[kept], features, held_out, times_given)

    def _ranks(self) -> np.ndarray:
        """(rows, parts + 1), about their mean."""
        from scipy.stats import rankdata

        all_scores = np.vstack([self.raw.parts.nan_to_num(0).numpy(), self.scores.numpy()])
        return rankdata(all_scores, axis=1).T - (len(self.scores) + 1) / 2

    def run_length(self) -> float:
        """How many consecutive rows are worth one."""
        return correlation_time(self._ranks())

    def independent_rows(self) -> float:
        """How many these rows are worth, given that some may be copies or frames of one video."""
        ranks = self._ranks()
        rows_per_observation = max(self.times_given, correlation_time(ranks))
        if self.features is not None and ranks.any():
            # Kish's design effect: how much more a sum of ranks varies than if they were apart.
            groups = groups_of_near_copies(self.features)
            sums = np.stack([np.bincount(groups, column) for column in ranks.T])
            design_effect = np.square(sums).sum() / np.square(ranks).sum()
            rows_per_observation = max(rows_per_observation, float(design_effect))
        return len(self.scores) / rows_per_observation

    def state(self) -> dict[str, Any]:
        return vars(self) | {"raw": self.raw._asdict()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        fields: dict[str, Any] = state | {"raw": RawScores(**state["raw"])}
        return cls(**fields)
