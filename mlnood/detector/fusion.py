"""The fitted score: each part's raw score becomes a surprisal, and the surprisals add."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mlnood import baselines
from mlnood.baselines import Base, Batch, Layout
from mlnood.data import Table
from mlnood.detector.tails import GEV, LARGEST, TAILS, Empirical, Scaled, Tail
from mlnood.errors import DataError
from mlnood.mln import MLN

RULES = "rules"  # the name of the rules' part


@dataclass(frozen=True)
class Fusion:
    """It never changes, so threads and workers share it. Arrays of parts are (parts, rows)."""

    layout: Layout
    bases: dict[str, Base]
    mln: MLN | None
    reading: str
    missing: str
    method: str
    tails: tuple[Tail, ...] = ()

    @property
    def names(self) -> list[str]:
        return [*self.bases] + [RULES] * (self.mln is not None)

    @property
    def veto(self) -> float:
        """What a broken rule adds under the strict reading: more than the bases ever can."""
        strict = self.mln is not None and self.reading == "strict"
        return (1e6 * len(self.bases) or 1.0) if strict else np.inf

    def batch(self, table: Table) -> Batch:
        return Batch(table, self.layout, self.missing != "error")

    def raw(self, table: Table) -> Tensor:
        """Each part's own score for one chunk; NaN where all that a part reads is missing."""
        batch = self.batch(table)
        with torch.no_grad(), torch.autocast(table.device.type, enabled=False):
            parts = [base(batch).double() for base in self.bases.values()]
            if self.mln is not None:
                parts.append(self.mln.score(table, self.reading, self.missing))
        raw = torch.stack(parts)
        if not batch.missing and raw.isnan().any():
            part, row = raw.isnan().nonzero()[0].tolist()
            raise DataError(f"{table.place(row)}: the score of '{self.names[part]}' is NaN")
        return raw.clamp_(-LARGEST, LARGEST)

    def raw_on_cpu(self, table: Table, label: str) -> Tensor:
        return table.join(lambda chunk: self.raw(chunk).cpu(), self.layout.chunk_rows, label, dim=1)

    def surprisals(self, raw: Tensor) -> Tensor:
        """A part with nothing to read gives 1, the mean surprisal of an in-distribution row."""
        found = torch.stack([tail(part) for tail, part in zip(self.tails, raw, strict=True)])
        return found if self.missing == "error" else found.masked_fill_(raw.isnan(), 1)

    def total(self, raw: Tensor) -> Tensor:
        if raw.shape[1] > 2**16:
            return torch.cat([self.total(block) for block in raw.split(2**16, dim=1)])
        return self.surprisals(raw).sum(0)

    def with_tails(self, raw: Tensor) -> Self:
        """With each part calibrated on these in-distribution scores."""
        return replace(self, tails=tuple(map(self._tail, self.names, raw.numpy())))

    def _tail(self, name: str, scores: np.ndarray) -> Tail:
        if name == RULES and self.reading == "strict":
            return Scaled(self.veto)
        if name == RULES and self.method == "paper":
            return Scaled()
        known = scores[~np.isnan(scores)]
        if not len(known):
            return Scaled(0.0)
        return GEV.fit(known) if self.method == "paper" else Empirical.fit(known)

    def state(self) -> dict[str, Any]:
        return {
            "layout": self.layout.state(),
            "bases": [[label, base.state()] for label, base in self.bases.items()],
            "mln": self.mln and self.mln.state(),
            "settings": [self.reading, self.missing, self.method],
            "tails": [[type(tail).__name__, asdict(tail)] for tail in self.tails],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        reading, missing, method = state["settings"]
        return cls(
            Layout.from_state(state["layout"]),
            {label: baselines.from_state(base) for label, base in state["bases"]},
            state["mln"] and MLN.from_state(state["mln"]),
            reading,
            missing,
            method,
            tuple(TAILS[kind](**fields) for kind, fields in state["tails"]),
        )
