"""Where a table's rows are checked, once, on their way to a detector's parts."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mlnood.baselines import Base, Layout, Needs
from mlnood.baselines.base import to_learn, to_score
from mlnood.data import Evidence, Output, Table, as_table, named_sets
from mlnood.data.array_checks import surely_finite
from mlnood.data.evidence import sample_rows
from mlnood.data.numbers import Measurement
from mlnood.detector.copies import fingerprints
from mlnood.detector.scored import RawScores
from mlnood.detector.scorer import Parts
from mlnood.devices import placed
from mlnood.errors import DataError
from mlnood.logic import Rules
from mlnood.memory import blocks
from mlnood.mln import MLN

_SPREAD_ROWS = 10_000  # enough to tell how widely a quantity varies


class Door:
    """Reads just what these parts need. With `gaps`, rows may lack a concept.

    This one is for rows of a fixed size. All that differs for images with boxes is in `SceneDoor`.
    """

    def __init__(self, parts: Parts, gaps: bool) -> None:
        bases = parts.named_bases.values()
        self.layout: Layout = parts.layout
        self.gaps, self.names = gaps, parts.names
        self.needs = to_score(bases)
        self.domains = parts.compiled.rules.domains if parts.compiled else None
        self.numbers = parts.compiled.rules.numbers if parts.compiled else ()
        self.score_columns = [name for base in bases for name in base.score_columns]

    # Before there are parts

    open = staticmethod(as_table)
    open_sets = staticmethod(named_sets)

    @staticmethod
    def check_settings(
        rules: Rules | None, bases: Mapping[str, Base], target: str | None, gaps: bool
    ) -> None:
        """Refuses what such rows cannot have. These can have all."""

    @staticmethod
    def layout_for(
        table: Table, mln: MLN | None, target: str | None, head: Any, gaps: bool
    ) -> Layout:
        """What a table's columns mean under the rules, and how widely their quantities vary."""
        if mln is None:
            return Layout.of(table, None, target, head)
        rules = mln.rules
        layout = Layout.of(table, rules.concepts, target, head)
        layout = replace(layout, plain_numbers=tuple(n for n in rules.numbers if not n.domains))
        if not rules.numbers or not len(rules):
            return layout
        if table.rows > _SPREAD_ROWS:
            table = table.take(sample_rows(table.rows, _SPREAD_ROWS))
        evidence = layout.read(
            table, Needs.NOTHING, domains=rules.domains, numbers=rules.numbers, missing=gaps
        )
        return replace(layout, spreads=mln.compiled.spreads(evidence))

    @staticmethod
    def fit_weights(mln: MLN, table: Table, gaps: bool) -> None:
        mln.fit(mln.compiled.count_table(table, missing=gaps))

    # Reading

    def read(self, table: Table, also: Needs = Needs.NOTHING) -> Evidence:
        return self.layout.read(
            table,
            self.needs | also,
            domains=self.domains,
            numbers=self.numbers,
            scores=self.score_columns,
            missing=self.gaps,
        )

    def read_to_learn(self, table: Table, bases: Iterable[Base]) -> Evidence:
        """Only what these bases learn from: training rows need not have the rules' concepts."""
        return self.layout.read(table, to_learn(bases), missing=self.gaps)

    def blank_row(self) -> Evidence:
        """A row of the right shapes that says nothing."""
        layout = self.layout
        outputs = {}
        for concept in layout.concepts:
            values = () if concept.boolean else (len(concept.values),)
            logits = torch.zeros(1, *concept.shape, *values)
            outputs[concept.name] = Output(concept, "logits", logits)
        return Evidence(
            1,
            torch.device("cpu"),
            outputs,
            features=torch.ones(1, layout.width or 1),
            scores={name: torch.zeros(1) for name in self.score_columns},
            numbers={n.name: Measurement(n, torch.zeros(1, *n.shape)) for n in self.numbers},
        )

    def check_scores(self, raw: RawScores, table: Table) -> None:
        """Without gaps in the rows, only a fault in a user's own detector can give NaN."""
        if not (self.gaps or surely_finite(raw.parts)) and raw.parts.isnan().any():
            part, row = raw.parts.isnan().nonzero()[0].tolist()
            raise DataError(f"{table.place(row)}: the score of '{self.names[part]}' is NaN")

    def raw_scores(self, parts: Parts, table: Table, label: str) -> RawScores:
        """Of a whole table, streamed, and on the CPU."""

        def of_chunk(chunk: Table) -> RawScores:
            raw = placed(parts, chunk.device)(self.read(chunk))
            self.check_scores(raw, chunk)
            return raw.cpu()

        return RawScores.concat(list(table.map(of_chunk, self.layout.chunk_rows, label)))

    # Telling rows apart

    def appearance(self, evidence: Evidence) -> Evidence:
        """That by which a row's copies, and runs of similar rows, are recognised."""
        return evidence

    def table_prints(self, table: Table) -> Tensor:
        """A fingerprint of each row."""
        layout = self.layout

        def of_chunk(chunk: Table) -> Tensor:
            if layout.width and "features" in chunk:
                return fingerprints(layout.read(chunk, Needs.FEATURES), layout)
            return fingerprints(self._appearance_without_features(chunk), layout)

        return table.join(of_chunk, layout.chunk_rows)

    def _appearance_without_features(self, chunk: Table) -> Evidence:
        concepts, numbers = self.layout.predicted, []
        if not concepts and (self.domains is not None or Needs.OBSERVED in self.needs):
            concepts = self.layout.concepts  # a table of observed values
            numbers = [number for number in self.numbers if number.name in chunk]
        present = [concept for concept in concepts if chunk.has(concept)]
        return Evidence.read(chunk, present, (), self.gaps, numbers)


def in_chunks(parts: Parts, evidence: Evidence) -> RawScores:
    """The raw scores of rows that are already checked and in memory, on the CPU."""
    module = placed(parts, torch.device(evidence.device))
    chunks = blocks(evidence.rows, parts.layout.chunk_rows)
    return RawScores.concat([module(evidence.take(rows)).cpu() for rows in chunks])
