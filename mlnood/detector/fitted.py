"""A fitted detector: its scorer, the door to it, and what it remembers of its calibration."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from mlnood import baselines
from mlnood.baselines import Layout
from mlnood.data import Evidence, Table
from mlnood.detector.calibration import Calibration
from mlnood.detector.columns import Columns, usual_columns
from mlnood.detector.door import Door
from mlnood.detector.fusion import Fusion
from mlnood.detector.levels import Levels
from mlnood.detector.scored import ScoredRows
from mlnood.detector.scorer import Parts, Ranks, Scorer
from mlnood.devices import placed
from mlnood.mln import MLN


@dataclass(frozen=True)
class Fitted:
    scorer: Scorer
    mln: MLN | None  # for the user to read; the scorer has its own copy of the weights
    gaps: bool  # whether a row may lack a concept
    calibration: Calibration
    seen: Tensor  # fingerprints of the rows that base detectors learned from
    notes: list[str]
    columns: Columns  # as the fit's data had them; empty if it is not known

    @cached_property
    def door(self) -> Door:
        return Door(self.scorer.parts, self.gaps)

    @cached_property
    def input_columns(self) -> Columns:
        return self.columns or usual_columns(self.door)

    @cached_property
    def levels(self) -> Levels:
        return Levels.of(self.calibration, self.scorer.parts.names)

    def score_chunk(self, chunk: Table) -> ScoredRows:
        return self.score_evidence(self.door.read(chunk), chunk)

    def score_evidence(self, evidence: Evidence, chunk: Table) -> ScoredRows:
        """`chunk` is where the evidence was read, so that a message can name the row."""
        scored = placed(self.scorer, chunk.device)(evidence)
        self.door.check_scores(scored.raw, chunk)
        return scored

    def scored(self, table: Table) -> ScoredRows:
        """All that there is to say of each row, on the CPU."""
        rows = self.door.layout.chunk_rows
        chunks = table.map(lambda chunk: self.score_chunk(chunk).cpu(), rows, "scoring")
        return ScoredRows.concat(list(chunks))

    def scores(self, table: Table) -> Tensor:
        """The fused scores alone, which saves ranking them."""

        def of_chunk(chunk: Table) -> Tensor:
            scorer = placed(self.scorer, chunk.device)
            raw = scorer.parts(self.door.read(chunk), scorer.reads_conflict)
            self.door.check_scores(raw, chunk)
            return scorer.fusion(raw)[1]

        return table.join(of_chunk, self.door.layout.chunk_rows, "scoring")

    def by_row(self, table: Table, pick: Callable[[ScoredRows], Tensor]) -> Tensor:
        """Only what `pick` takes from each chunk, on the table's device."""
        rows = self.door.layout.chunk_rows
        return table.join(lambda chunk: pick(self.score_chunk(chunk)), rows, "scoring", dim=-1)

    def state(self) -> dict[str, Any]:
        parts = self.scorer.parts
        mln = self.mln and self.mln.state() | {"weights": parts.weights}
        return {
            "layout": parts.layout.state(),
            "bases": [[name, base.state()] for name, base in parts.named_bases.items()],
            "mln": mln,
            "reading": parts.reading,
            "fusion": self.scorer.fusion.state(),
            "ranks": self.scorer.ranks.state(),
            "calibration": self.calibration.state(),
            "seen": self.seen,
            "notes": self.notes,
            "columns": self.columns,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], gaps: bool) -> Self:
        layout = Layout.from_state(state["layout"])
        bases = {name: baselines.from_state(base) for name, base in state["bases"]}
        for base in bases.values():
            base.layout = layout
        mln = state["mln"] and MLN.from_state(state["mln"])
        parts = Parts.of(layout, bases, mln, state["reading"])
        scorer = Scorer(parts, Fusion.from_state(state["fusion"]), Ranks(**state["ranks"]))
        calibration = Calibration.from_state(state["calibration"])
        seen, notes, columns = (state[key] for key in ("seen", "notes", "columns"))
        fitted = cls(scorer, mln, gaps, calibration, seen, notes, columns)
        fitted._use_everything_once()
        return fitted

    def _use_everything_once(self) -> None:
        """So that a misshapen saved state fails while it is being opened, and not later."""
        layout, kept = self.door.layout, self.calibration
        self.scorer(self.door.blank_row()).flagged(0.5)

        rows = len(kept.scores)
        (self.scorer.fuse(kept.raw).scores + kept.scores + kept.times_given).view(rows)
        if kept.features is not None:
            kept.features.view(rows, layout.width or 0)
        torch.isin(self.seen, self.seen[:1])
        " ".join([*self.notes, *kept.held_out])
