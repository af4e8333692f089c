"""A sample of the calibration rows, kept as the yardstick for drift and for refinement."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from mlnood.baselines import Needs
from mlnood.data import Table
from mlnood.data.evidence import sample_rows
from mlnood.detector.copies import fingerprints, groups_of_copies
from mlnood.detector.door import Door
from mlnood.detector.scored import RawScores
from mlnood.memory import LARGE, rows_at_once

_MOST_ROWS, _FEWEST_ROWS = 5000, 1000


@dataclass(frozen=True)
class Calibration:
    """Rows in their original order. Each was scored by parts that had not learned from it."""

    raw: RawScores
    scores: Tensor
    features: Tensor | None  # (rows, width)
    groups: Tensor  # equal for rows that are copies or near copies of each other
    cross_fitted: list[str]  # the bases whose scores came from other fits than the one in use

    @classmethod
    def of(
        cls,
        door: Door,
        table: Table,
        raw: RawScores,
        scores: Tensor,
        groups: Tensor | None = None,
        cross_fitted: list[str] | None = None,
    ) -> Self:
        """`raw`, `scores` and any `groups` are those of all of the table's rows."""
        layout = door.layout
        has_features = layout.width is not None and "features" in table
        fits_in_a_file = rows_at_once(layout.width or 1, LARGE, at_least=_FEWEST_ROWS)
        kept = sample_rows(len(scores), min(_MOST_ROWS, fits_in_a_file))
        evidence = door.read(table.take(kept), Needs.FEATURES if has_features else Needs.NOTHING)
        if groups is None:
            prints = fingerprints(evidence, layout)
            groups = torch.from_numpy(groups_of_copies(evidence, layout, prints))
        else:
            groups = groups[kept]
        features = None if evidence.features is None else evidence.features.detach().float().cpu()
        return cls(raw.take(kept), scores[kept], features, groups, cross_fitted or [])

    def state(self) -> dict[str, Any]:
        return vars(self) | {"raw": self.raw._asdict()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        fields: dict[str, Any] = state | {"raw": RawScores(**state["raw"])}
        return cls(**fields)
