"""A fitted detector: its scorer, the door to it, and what it remembers of its calibration."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from mlnood import baselines
from mlnood.baselines import Layout
from mlnood.cores import in_threads, one_core
from mlnood.data import Evidence, Table
from mlnood.detector.calibration import Calibration
from mlnood.detector.columns import Columns, usual_columns
from mlnood.detector.door import Door
from mlnood.detector.firmness import FirmParts
from mlnood.detector.fusion import Fusion
from mlnood.detector.levels import Levels
from mlnood.detector.scene_door import SceneDoor, door_for
from mlnood.detector.scored import RawScores, ScoredRows
from mlnood.detector.scorer import Parts, Ranks, Scorer
from mlnood.devices import placed
from mlnood.errors import SettingError
from mlnood.memory import blocks
from mlnood.mln import MLN

T = TypeVar("T")

_MOST_PIECES = 16  # past which a chunk would take too much memory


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
        rules = None if self.mln is None else self.mln.rules
        return door_for(rules)(self.scorer.parts, self.gaps)

    @cached_property
    def input_columns(self) -> Columns:
        """What an exported graph takes."""
        if isinstance(self.door, SceneDoor):
            raise SettingError(
                "a detector over scenes cannot be exported: its boxes vary in number"
            )
        return self.columns or usual_columns(self.door)

    @cached_property
    def levels(self) -> Levels:
        return Levels.of(self.calibration, self.scorer.parts.names)

    def score_chunk(self, chunk: Table, evidence: Evidence | None = None) -> ScoredRows:
        """`evidence` is the chunk's, if it has been read already."""
        with self._sharing_out(chunk) as cores:
            if evidence is None:
                evidence = self.door.read(chunk)
            pieces = self._in_pieces(placed(self.scorer, chunk.device), evidence, cores)
            scored = pieces[0] if len(pieces) == 1 else ScoredRows.concat(pieces)
            self.door.check_scores(scored.raw, chunk)
        return scored

    def scored(self, table: Table) -> ScoredRows:
        """All that there is to say of each row, on the CPU."""
        chunks = table.map(lambda chunk: self.score_chunk(chunk).cpu(), self.chunk_rows, "scoring")
        return ScoredRows.concat(list(chunks))

    def scores(self, table: Table) -> Tensor:
        """The fused scores alone, which saves ranking them."""

        def of_chunk(chunk: Table) -> Tensor:
            scorer = placed(self.scorer, chunk.device)
            with self._sharing_out(chunk) as cores:
                pieces = self._in_pieces(scorer.unranked, self.door.read(chunk), cores)
                raw, scores = pieces[0]
                if len(pieces) > 1:
                    raw = RawScores.concat([raw for raw, _ in pieces])
                    scores = torch.cat([scores for _, scores in pieces])
                self.door.check_scores(raw, chunk)
            return scores

        return table.join(of_chunk, self.chunk_rows, "scoring")

    def by_row(self, table: Table, pick: Callable[[ScoredRows], Tensor]) -> Tensor:
        """Only what `pick` takes from each chunk, on the table's device."""
        rows = self.chunk_rows
        return table.join(lambda chunk: pick(self.score_chunk(chunk)), rows, "scoring", dim=-1)

    @property
    def chunk_rows(self) -> int:
        """Four pieces for each core, since the cores wait for each other after a chunk."""
        return self._piece_rows * min(4 * torch.get_num_threads(), _MOST_PIECES)

    @cached_property
    def _piece_rows(self) -> int:
        """Threads take turns at a piece's steps of Python, which more rows must repay.

        Each concept adds some such steps.
        """
        layout = self.door.layout
        return max(2 * layout.chunk_rows, min(4 * len(layout.concepts), 2048))

    def _sharing_out(self, chunk: Table) -> AbstractContextManager[int | None]:
        """Yields the number of cores among which to share out the rows.

        It is None on another device, and for a user's own base, which may not bear our threads.
        """
        if chunk.device.type != "cpu" or self.scorer.parts.runs_own_code:
            return nullcontext()
        return one_core()

    def _in_pieces(
        self, job: Callable[[Evidence], T], evidence: Evidence, cores: int | None
    ) -> list[T]:
        largest = self._piece_rows
        smallest = largest // 8
        if cores is None or evidence.rows <= smallest:
            return [job(evidence)]
        size = min(largest, max(math.ceil(evidence.rows / cores), smallest))
        return in_threads(job, [evidence.take(rows) for rows in blocks(evidence.rows, size)], cores)

    def state(self) -> dict[str, Any]:
        parts = self.scorer.parts
        mln = self.mln and self.mln.state() | {"weights": parts.weights}
        return {
            "layout": parts.layout.state(),
            "bases": [[name, base.state()] for name, base in parts.named_bases.items()],
            "mln": mln,
            "reading": parts.reading,
            "firmness": parts.firmness if isinstance(parts, FirmParts) else None,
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
        if state.get("firmness") is not None:
            parts = FirmParts(parts, state["firmness"])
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
