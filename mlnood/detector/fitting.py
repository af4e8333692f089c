"""Fitting the parts so that p-values stay honest.

A conformal p-value holds if the calibration rows score as new rows would. So whatever learns from
those rows (feature detectors, rule weights, tails) scores each of them from a fit without it.
"""

import operator
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from mlnood.baselines import BASES, Base, Batch, Column, Layout, Own, resolve
from mlnood.baselines.batch import sample
from mlnood.data import Table
from mlnood.detector.calibration import Calibration
from mlnood.detector.fusion import Fusion
from mlnood.errors import DataError, SettingError, did_you_mean
from mlnood.mln import MLN

FOLDS = 10
MANY = 50_000  # rows: enough to learn from, and too many for one row to sway a tail or a weight

Folds = list[tuple[Tensor, Tensor]]  # each is (the other rows, the fold's rows)


@dataclass(frozen=True)
class Fitted:
    fusion: Fusion
    calibration: Calibration
    seen: Tensor  # fingerprints of the rows that base detectors learned from
    notes: list[str]

    def decide(self, scores: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
        """The p-values of fused scores, and which rows are outliers."""
        p_values = self.calibration.ranks(scores)
        return p_values, (p_values <= alpha) | (scores >= self.fusion.veto)

    def rehearse(self) -> None:
        """Use everything once, so that a misshapen saved state fails while it is being opened."""
        fusion, kept, layout = self.fusion, self.calibration, self.fusion.layout
        row = {f"{c.name}_logits": torch.zeros(1, *c.shape, len(c.values)) for c in layout.concepts}
        row |= {"features": torch.ones(1, layout.width or 1)}
        row |= {
            f"{b.column}_score": torch.zeros(1)
            for b in fusion.bases.values()
            if isinstance(b, Column)
        }
        scores = fusion.total(torch.cat([fusion.raw(Table(row)), kept.raw], dim=1))
        self.decide(scores[1:] + kept.scores.view(-1), 1 / (1 + kept.ranks.rows))
        kept.ranks.p_values.view(len(kept.ranks.scores) + 1)
        if kept.features is not None:
            kept.features.view(len(kept.scores), layout.width or 0)
        torch.isin(self.seen, self.seen[:1])
        " ".join(self.notes)


def default_reading(mln: MLN | None, layout: Layout, method: str) -> str:
    """`map` adds the networks' own doubt, which marks outliers when one class must be chosen."""
    if method == "paper":
        return "hard"
    categorical = any(not concept.boolean for concept in layout.predicted)
    return "map" if mln is not None and categorical and mln.map_is_exact else "expected"


def automatic(batch: Batch, method: str) -> list[str]:
    """The default bases for what these rows offer."""
    layout, table = batch.layout, batch.table
    kind = batch.kind if layout.target is not None and not layout.target.boolean else None
    names = {"logits": ["energy"], "probs": ["msp"]}.get(kind or "", [])
    if method == "paper":
        return names or ["ensemble"] * bool(layout.predicted)
    # A direction says little in fewer than three dimensions.
    if sum(len(c.values) - 1 for c in layout.plain) >= 3 and all(map(table.has, layout.plain)):
        names.append("pattern")
    if "features" in table:
        names += ["vim"] * (kind == "logits")
        names += ["joint" if "pattern" in names else "mahalanobis_unit"]
    return names


def fit(fusion: Fusion, table: Table, train: Table | None, auto: bool) -> Fitted:
    """Fit a fusion's parts and tails. If `auto`, choose its bases too."""
    notes: list[str] = []
    if auto:
        fusion, notes = _with_automatic_bases(fusion, table)
    for label, base in fusion.bases.items():
        if isinstance(base, Column) and f"{base.column}_score" not in table:
            raise SettingError(
                f"base '{label}' is not one of {', '.join(BASES)}, and the data has no column "
                f"'{base.column}_score'{did_you_mean(label, BASES)}"
            )
    learn_weights = fusion.mln is not None and not fusion.mln.weighted
    if fusion.mln is not None and learn_weights:
        fusion = replace(fusion, mln=MLN(fusion.mln.rules).fit(table, missing=fusion.missing))

    whole = fusion.batch(table)
    rows = sample(table.rows, _learned_rows(fusion))
    held = whole.sample(len(rows))
    trained, seen = _trained(fusion, whole, train, auto)
    untrained = {k: base for k, base in fusion.bases.items() if base.learns and k not in trained}
    # Under four rows are too few to hold any out, or to give a p-value that matters.
    folds = _folds(held, by_class=bool(untrained)) if table.rows >= 4 else []
    if untrained:
        # The scale of a user's detector may depend on its rows, so it gets as many as in a fold.
        most = held.take(folds[0][0]) if folds else held
        trained |= {
            k: b.fitted_on(most if isinstance(b, Own) else held) for k, b in untrained.items()
        }
        seen = torch.cat([seen, _fingerprints(held)])
        notes.append(f"Cross-fitted {', '.join(untrained)} on the calibration rows.")
    fusion = replace(fusion, bases=fusion.bases | trained)

    raw = fusion.raw_on_cpu(table, "calibrating")
    if not folds:
        fusion, scores = fusion.with_tails(raw), torch.full_like(raw[0], 1e30)
    else:
        parts = torch.tensor([fusion.names.index(label) for label in untrained])
        for rest, fold in folds if untrained else ():
            known = held.take(rest)
            bases = {label: base.fitted_on(known) for label, base in untrained.items()}
            apart = replace(fusion, bases=bases, mln=None)
            raw[parts[:, None], rows[fold]] = apart.raw_on_cpu(held.table.take(fold), "")
        fusion = fusion.with_tails(raw)
        scores = fusion.total(raw)
        if len(rows) == table.rows:
            for fold, unseen in _held_out(fusion, table, raw, folds, learn_weights):
                # The larger of the two keeps tied scores tied, which a refit would shake apart.
                scores[fold] = scores[fold].maximum(unseen)
    return Fitted(fusion, Calibration.of(whole, raw, scores, bool(untrained)), seen, notes)


def calibrate(fitted: Fitted, table: Table) -> Fitted:
    """Calibrated on these rows instead, less any that base detectors learned from."""
    fusion = fitted.fusion
    batch, raw = fusion.batch(table), fusion.raw_on_cpu(table, "calibrating")
    if len(fitted.seen) and not (new := ~torch.isin(_fingerprints(batch), fitted.seen)).all():
        if (left := int((~new).sum())) > len(new) / 100:  # more than the odd duplicate
            warnings.warn(
                f"left out {left:,} of {len(new):,} rows, which the base detectors learned from "
                "and would score too well" + "; nothing has changed" * (left == len(new)),
                stacklevel=3,
            )
        if not new.any():
            return fitted
        batch, raw = batch.take(new), raw[:, new]
    return replace(fitted, calibration=Calibration.of(batch, raw, fusion.total(raw), False))


def _with_automatic_bases(fusion: Fusion, table: Table) -> tuple[Fusion, list[str]]:
    layout = fusion.layout
    names = automatic(fusion.batch(next(table.chunks(64))), fusion.method)
    if not names and fusion.mln is None:
        if not layout.predicted:
            raise DataError("with no rules, the data needs logits, probabilities or features")
        names = ["ensemble"]
    notes = []
    if layout.target is None and any(not concept.boolean for concept in layout.predicted):
        notes = ["Concepts tie for the most values: name a target to add the bases that need one."]
    return replace(fusion, bases=resolve(names)), notes


def _learned_rows(fusion: Fusion) -> int:
    return min(MANY, 2**26 // (fusion.layout.width or 1))


def _trained(
    fusion: Fusion, data: Batch, train: Table | None, auto: bool
) -> tuple[dict[str, Base], Tensor]:
    """The bases that `train` can teach, fitted on its rows that are not calibration rows."""
    learners = {label: base for label, base in fusion.bases.items() if base.learns}
    if learners and train is not None:
        source = fusion.batch(train).sample(_learned_rows(fusion))
        prints = _fingerprints(source)
        new = ~torch.isin(prints, _fingerprints(data))
        if 2 * new.sum() >= len(new):  # otherwise it is the calibration data again
            source = source if new.all() else source.take(new)
            able = automatic(source, fusion.method) if auto else learners
            return {k: b.fitted_on(source) for k, b in learners.items() if k in able}, prints[new]
    return {}, torch.zeros(0, dtype=torch.int64)


def _held_out(
    fusion: Fusion, table: Table, raw: Tensor, folds: Folds, learn_weights: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each fold's scores under weights and tails that were fitted without it."""
    mln, counts = fusion.mln, []
    # A weight turns on the few rows that break its rule, which among a thousand hardly matter.
    if mln is not None and learn_weights and table.rows < 1000 * len(mln.rules):
        counts = [mln.count(table.take(fold), missing=fusion.missing) for _, fold in folds]
        mln = MLN(mln.rules)
    for index, (rest, fold) in enumerate(folds):
        unseen = raw[:, fold]
        if mln is not None and counts:
            others = reduce(operator.add, counts[:index] + counts[index + 1 :])
            if others.rows:
                refit = replace(fusion, bases={}, mln=mln.fit(others))
                unseen[-1] = refit.raw_on_cpu(table.take(fold), "")[0]
        # One part's tail cannot change the order, and a GEV's three numbers hardly can.
        steady = len(raw) == 1 or (fusion.method == "paper" and table.rows > 200)
        yield fold, (fusion if steady else fusion.with_tails(raw[:, rest])).total(unseen)


def _folds(batch: Batch, by_class: bool) -> Folds:
    """Each class is cut into runs of consecutive rows, since files are often sorted by class.

    Neighbouring rows may be near copies, such as frames of a video, and then every cut lets a fit
    see its fold. So if they are much closer than rows far apart, each class is cut only once.
    """
    rows, layout, folds = batch.table.rows, batch.layout, FOLDS
    labels = batch.labels.cpu() if by_class else torch.zeros(rows, dtype=torch.int64)
    order, counts, place = labels.argsort(stable=True), labels.bincount(), torch.arange(rows)
    size = counts.repeat_interleave(counts)
    within = place - (counts.cumsum(0) - counts).repeat_interleave(counts)
    if by_class and (layout.width or layout.plain):
        points, some = batch.features if layout.width else batch.all_logits, sample(rows, 2000)
        near, far = (
            points[order[(place - within + (within + step) % size)[some]]] - points[order[some]]
            for step in (1, size // 2)
        )
        folds = 2 if near.norm(dim=1).median() < 0.8 * far.norm(dim=1).median() else FOLDS
    fold = torch.where(size >= folds, within * folds // size, place % folds)
    return [(order[fold != k].sort()[0], order[fold == k].sort()[0]) for k in fold.unique()]


def _fingerprints(batch: Batch) -> Tensor:
    """A hash of each row's features or, with none, of its outputs. With neither, no two match."""
    layout, missing = batch.layout, batch.missing

    def hashed(chunk: Table) -> np.ndarray:
        if layout.width and "features" in chunk:
            arrays = [chunk.features()]
        else:
            arrays = [chunk.output(c, missing).tensor for c in layout.predicted if chunk.has(c)]
        if not arrays:
            return np.random.default_rng().integers(2**62, size=chunk.rows)
        cells = torch.cat([array.reshape(chunk.rows, -1).float() for array in arrays], dim=1)
        odd = np.full(cells.shape[1], 0x2545F4914F6CDD1D).cumprod()  # wraps around
        return np.einsum("nd,d->n", cells.numpy(force=True).view(np.int32), odd)

    return torch.from_numpy(np.concatenate(list(batch.table.map(hashed, layout.chunk_rows))))
