"""Scoring each calibration row by bases and weights that did not learn from it."""

import operator
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import torch

from mlnood.baselines import Base, Needs, Views
from mlnood.baselines.base import to_learn
from mlnood.data import Evidence, Table
from mlnood.detector.copies import fingerprints, groups_of_copies
from mlnood.detector.door import Door, in_chunks
from mlnood.detector.folds import FOLDS, Fold, deal, most_typical
from mlnood.detector.scored import RawScores
from mlnood.detector.scorer import Parts

_FEWEST = 4  # rows; fewer cannot be held out, or give a p-value that matters


class HeldRows:
    """Calibration rows that are few enough to hold in memory, dealt into folds.

    Copies share a fold, and with `near` so do near copies.
    """

    def __init__(
        self, door: Door, table: Table, learners: Mapping[str, Base], near: bool, folds: int = FOLDS
    ) -> None:
        layout = self.layout = door.layout
        also = to_learn(learners.values()) if learners else Needs.NOTHING
        if layout.width is not None:
            also |= Needs.FEATURES
        self.evidence = door.read(table, also)
        self.prints = fingerprints(door.appearance(self.evidence), layout)
        groups = groups_of_copies(self.evidence, layout, self.prints, near)
        self.folds = deal(groups, self.prints, folds) if table.rows >= _FEWEST else []

    def cross_fit(self, parts: Parts, learners: Mapping[str, Base]) -> tuple[Parts, RawScores]:
        """The parts to keep, and each row's raw scores from bases that did not learn from it."""
        if not learners or not self.folds:
            parts = parts.with_bases(self._fit(learners, self.evidence))
            self.as_new = in_chunks(parts, self.evidence)
            return parts, self.as_new

        fits = [self._fit(learners, self.evidence.take(fold.others)) for fold in self.folds]
        unseen = torch.empty(len(learners), self.evidence.rows, dtype=torch.float64)
        for fold, bases in zip(self.folds, fits, strict=True):
            alone = Parts.of(self.layout, bases, None, parts.reading)
            unseen[:, fold.held_out] = in_chunks(alone, self.evidence.take(fold.held_out)).parts

        parts = parts.with_bases(fits[most_typical(self.folds, unseen)])
        self.as_new = in_chunks(parts, self.evidence)
        raw = self.as_new._replace(parts=self.as_new.parts.clone())
        raw.parts[[parts.names.index(name) for name in learners]] = unseen
        return parts, raw

    def under_refitted_weights(
        self, parts: Parts, raw: RawScores, learned_weights: bool
    ) -> Iterator[tuple[Fold, RawScores]]:
        """Each fold, and its raw scores under rule weights that were learned without it."""
        compiled = parts.compiled
        # A weight turns on the few rows that break its rule, which among a thousand hardly matter.
        if not (compiled and learned_weights and self.evidence.rows < 1000 * len(compiled.rules)):
            yield from ((fold, raw.take(fold.held_out)) for fold in self.folds)
            return
        held_out = [self.evidence.take(fold.held_out) for fold in self.folds]
        counts: list[Any] = [compiled.count(evidence) for evidence in held_out]
        for index, fold in enumerate(self.folds):
            unseen = raw.take(fold.held_out)
            others = reduce(operator.add, counts[:index] + counts[index + 1 :])
            if others.rows:
                weights = torch.tensor(compiled.fit(others).weights, dtype=torch.float64)
                rules = Parts(self.layout, {}, compiled, weights, parts.reading)
                found = in_chunks(rules, held_out[index])
                unseen = found._replace(parts=torch.cat([unseen.parts[:-1], found.parts]))
            yield fold, unseen

    def _fit(self, learners: Mapping[str, Base], evidence: Evidence) -> dict[str, Base]:
        views = Views(evidence, self.layout)
        return {name: base.fitted_on(views) for name, base in learners.items()}
