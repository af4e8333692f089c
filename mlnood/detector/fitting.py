"""Fitting the parts so that p-values hold.

A conformal p-value holds if the calibration rows score as new rows would. Two things see to that.

- A base that has to learn from the calibration rows is fitted once for each fold, on equally many
  of the other rows, and scores that fold. The detector then keeps one of those fits. So a new row
  is scored just as the rows of that fold were, whatever the base is and however it behaves.
- Weights, tails and the fusion are a few numbers each, and are learned from all rows. Each row
  counts with the higher of two scores: under those, and under the ones learned without its fold.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mlnood.baselines import BASES, Base, Column, Layout, Own, Views, resolve
from mlnood.cores import one_core, without_blas_threads
from mlnood.data import Table
from mlnood.data.evidence import sample_rows
from mlnood.detector.calibration import Calibration
from mlnood.detector.choice import automatic_bases
from mlnood.detector.columns import columns_of
from mlnood.detector.copies import given_again, times_given
from mlnood.detector.door import Door
from mlnood.detector.firmness import FirmParts
from mlnood.detector.fitted import Fitted
from mlnood.detector.fusion import Fusion
from mlnood.detector.held_out import HeldRows
from mlnood.detector.scored import RULES, RawScores
from mlnood.detector.scorer import Parts, Ranks, Scorer
from mlnood.detector.silent_rules import weigh_silent_rules
from mlnood.detector.weighing import dropped_parts, fit_fusion
from mlnood.display import counted, listing
from mlnood.errors import SettingError, did_you_mean
from mlnood.memory import SAMPLE, rows_at_once
from mlnood.mln import MLN

MANY = 50_000  # rows: enough to learn from, and too many for one row to sway a tail or a weight
ROUNDING = 5e-3  # nats by which single precision can move a fused score
_ROWS_TO_SPLIT, _WIDE = 8000, 512  # rows, and features and logits together


@dataclass
class Fitting:
    """One run of `Detector.fit`. `bases` is None if they are to be chosen from the data."""

    door_type: type[Door]
    layout: Layout
    bases: dict[str, Base] | None
    mln: MLN | None
    reading: str
    method: str
    gaps: bool
    firmness: Tensor | None = None
    notes: list[str] = field(default_factory=list)

    def run(self, table: Table, train: Table | None, outliers: Mapping[str, Table]) -> Fitted:
        bases = self._choose_bases(table)
        is_small = table.rows <= MANY and not self._is_wide
        runs_own_code = any(isinstance(base, Own) for base in bases.values())
        if runs_own_code or not is_small:
            return self._fit(bases, table, train, outliers)
        # A small fit is many small steps, between which torch's threads and NumPy's would fight.
        with one_core(), without_blas_threads():
            return self._fit(bases, table, train, outliers)

    def _fit(
        self,
        bases: dict[str, Base],
        table: Table,
        train: Table | None,
        outliers: Mapping[str, Table],
    ) -> Fitted:
        mln = self._weigh_rules(table)
        parts = Parts.of(self.layout, bases, mln, self.reading)
        if self.firmness is not None:
            parts = FirmParts(parts, self.firmness)
        door = self.door_type(parts, self.gaps)

        # Bases learn from `train`, or else from a part of these rows, or else fold by fold.
        trained, seen = self._train_bases(door, bases, table, train)
        untrained = {
            name: base for name, base in bases.items() if base.learns and name not in trained
        }
        if untrained:
            table = self._sample(table)
        if untrained and self._repays_one_split(table):
            table, also_trained, also_seen = self._train_on_part(door, untrained, table)
            trained |= also_trained
            seen = torch.cat([seen, also_seen])
            untrained = {}
        parts = parts.with_bases(trained)

        rows = None
        if untrained or table.rows <= MANY:
            # The paper's few numbers, and given weights, cannot remember a row's near copies.
            near = bool(untrained) or (self._learns_weights and self.method != "paper")
            rows = HeldRows(door, table, untrained, near)
            parts, raw = rows.cross_fit(parts, untrained)
            door.check_scores(raw, table)
            if untrained:
                seen = torch.cat([seen, rows.prints])
                self.notes.append(f"Cross-fitted {', '.join(untrained)} on the calibration rows.")
        else:
            raw = door.raw_scores(parts, table, "calibrating")

        known = {name: door.raw_scores(parts, odd, "scoring") for name, odd in outliers.items()}
        fusion = fit_fusion(parts, self.method, raw, known)
        self._note_findings(parts, fusion, raw, known)

        scores, held_out, times = fusion(raw)[1], list(untrained), 1
        if rows is not None:
            raw, scores = self._without_optimism(rows, parts, fusion, raw, known)
            times = times_given(rows.prints)
            if self._learns_weights:
                held_out.append(RULES)
        calibration = Calibration.of(door, table, raw, scores, held_out, times)
        scorer = Scorer(parts, fusion, Ranks.of(scores, ROUNDING, times))
        columns = columns_of(door, table)
        return Fitted(scorer, mln, self.gaps, calibration, seen, self.notes, columns)

    @property
    def _learns_weights(self) -> bool:
        return self.mln is not None and not self.mln.weighted

    def _choose_bases(self, table: Table) -> dict[str, Base]:
        bases = resolve(self._automatic_names(table)) if self.bases is None else self.bases
        for name, base in bases.items():
            if isinstance(base, Column) and f"{base.column}_score" not in table:
                raise SettingError(
                    f"base '{name}' is not one of {', '.join(BASES)}, and the data has no column "
                    f"'{base.column}_score'{did_you_mean(name, BASES)}"
                )
        return {name: base.for_layout(self.layout) for name, base in bases.items()}

    def _automatic_names(self, table: Table) -> list[str]:
        layout = self.layout
        if layout.target is None and any(not concept.boolean for concept in layout.predicted):
            self.notes.append(
                "Concepts tie for the most values: name a target to add the bases that need one."
            )
        if "features" in table and layout.width is None:
            self.notes.append("No base reads 'features': they are not one vector for each image.")
        names = automatic_bases(layout, table, self.method)
        if names or self.mln is not None:
            return names
        if not layout.predicted:
            raise table.error(
                "with no rules, the data needs a column such as 'class_logits', 'class_probs' or "
                f"'features', but it has {listing(table)}"
            )
        return ["ensemble"]

    def _weigh_rules(self, table: Table) -> MLN | None:
        if self.mln is None:
            return None
        mln = self.mln.copy()
        if not mln.weighted:
            self.door_type.fit_weights(mln, table, self.gaps)
            if self.method != "paper" and (silent := weigh_silent_rules(mln, table)):
                self.notes.append(
                    "Weighed by how seldom they are broken, since the likelihood gave them no "
                    f"positive weight: {listing(silent)}."
                )
        return mln

    def _sample(self, table: Table) -> Table:
        """As many of its rows as bases can learn from."""
        most = min(MANY, rows_at_once(self.layout.width or 1, SAMPLE))
        return table if table.rows <= most else table.take(sample_rows(table.rows, most))

    def _train_bases(
        self, door: Door, bases: dict[str, Base], table: Table, train: Table | None
    ) -> tuple[dict[str, Base], Tensor]:
        """The bases that `train` can teach, and the fingerprints of the rows that taught them."""
        nothing: tuple[dict[str, Base], Tensor] = {}, torch.zeros(0, dtype=torch.int64)
        if train is None:
            return nothing
        learners = {name: base for name, base in bases.items() if base.learns}
        if self.bases is None:
            teachable = automatic_bases(self.layout, train, self.method)
            learners = {name: base for name, base in learners.items() if name in teachable}
        if not learners:
            return nothing

        train = self._sample(train)
        prints = door.table_prints(train)
        is_new = ~given_again(prints, door.table_prints(table))
        if 2 * is_new.sum() < len(is_new):  # it is the calibration data again
            return nothing
        evidence = door.read_to_learn(train, learners.values())
        views = Views(evidence if is_new.all() else evidence.take(is_new), self.layout)
        return {name: base.fitted_on(views) for name, base in learners.items()}, prints[is_new]

    def _repays_one_split(self, table: Table) -> bool:
        """Whether ten fits would take long, while a quarter of the rows is enough to calibrate."""
        return table.rows >= _ROWS_TO_SPLIT and self._is_wide

    @property
    def _is_wide(self) -> bool:
        logits = sum(len(concept.values) - 1 for concept in self.layout.plain)
        return (self.layout.width or 0) + logits >= _WIDE

    def _train_on_part(
        self, door: Door, learners: Mapping[str, Base], table: Table
    ) -> tuple[Table, dict[str, Base], Tensor]:
        """The rows left to calibrate on, the bases, and the prints of the rows that taught them."""
        rows = HeldRows(door, table, learners, near=True, folds=4)
        fold = rows.folds[0]
        views = Views(rows.evidence.take(fold.others), self.layout)
        trained = {name: base.fitted_on(views) for name, base in learners.items()}
        self.notes.append(f"Fitted {', '.join(learners)} on {len(fold.others):,} of the rows.")
        return table.take(fold.held_out.sort().values), trained, rows.prints[fold.others]

    def _without_optimism(
        self,
        rows: HeldRows,
        parts: Parts,
        fusion: Fusion,
        raw: RawScores,
        outliers: Mapping[str, RawScores],
    ) -> tuple[RawScores, Tensor]:
        """The highest scores that each calibration row gets, with or without its own fold's help.

        The scores that new rows get count too, since a refit would shake tied rows apart.
        """
        if not rows.folds:
            return raw, torch.full_like(raw.conflict, 1e30)
        highest_parts = raw.parts.maximum(rows.as_new.parts)
        scores = fusion(raw)[1].maximum(fusion(rows.as_new)[1])
        # One part's tail cannot change the order, and a GEV's three numbers hardly can.
        steady = len(parts.names) == 1 or (self.method == "paper" and len(scores) > 200)
        for fold, unseen in rows.under_refitted_weights(parts, raw, self._learns_weights):
            refitted = fusion
            if not steady:
                refitted = fit_fusion(parts, self.method, raw.take(fold.others), outliers)
            own = fold.held_out
            highest_parts[:, own] = highest_parts[:, own].maximum(unseen.parts)
            scores[own] = scores[own].maximum(refitted(unseen)[1])
        return raw._replace(parts=highest_parts), scores

    def _note_findings(
        self, parts: Parts, fusion: Fusion, raw: RawScores, outliers: Mapping[str, RawScores]
    ) -> None:
        if outliers and len(parts.names) == 1:
            self.notes.append("The outliers change nothing, since there is only one part to weigh.")
        elif outliers:
            examples = counted(sum(len(each.conflict) for each in outliers.values()), "outlier")
            self.notes.append(f"Weighed the parts on {examples} ({listing(outliers)}).")
        if dropped := dropped_parts(parts, fusion):
            self.notes.append(f"Dropped as no better than chance on those: {', '.join(dropped)}.")
        if forbidden := int(raw.forbidden.sum()):
            self.notes.append(
                f"{forbidden:,} of the calibration rows surely break a hard rule. Such rows score "
                f"above all others, so no other row can have a p-value under "
                f"{forbidden / len(raw.forbidden):.2g}. If they are ordinary, the rule is not hard."
            )
