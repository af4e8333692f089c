"""Rules and base detectors as one score, with p-values, decisions and explanations."""

import copy
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from mlnood import storage
from mlnood.baselines import Base, Column, Layout, Own, resolve
from mlnood.checks import check_choice, check_count, check_rate
from mlnood.data import as_table, named_sets
from mlnood.detector import fitting
from mlnood.detector.calibration import Calibration, Drift, Ranks
from mlnood.detector.comparison import FUSION, REFINED, Comparison, contenders
from mlnood.detector.explanation import Explanations
from mlnood.detector.fitting import Fitted
from mlnood.detector.fusion import RULES, Fusion
from mlnood.display import prose
from mlnood.errors import DataError, SettingError
from mlnood.files import PathLike
from mlnood.logic import Rules
from mlnood.metrics import Evaluation, evaluate
from mlnood.mln import MLN, READINGS
from mlnood.mln.model import MISSING

METHODS = ("default", "paper")


class Verdict(NamedTuple):
    """One entry for each row. A row is an outlier if its p-value is at most `alpha`."""

    score: Tensor
    p_value: Tensor
    outlier: Tensor


class RefinedVerdict(NamedTuple):
    """The same after refinement. A method that can give no valid p-values gives None."""

    score: Tensor
    p_value: Tensor | None
    outlier: Tensor | None


class Detector:
    """Scores rows by how far they break the rules and how odd base detectors find them.

    rules: `Rules`; an `MLN`, whose weights are kept if it has them; or None for bases alone.
    base: "auto" for what the data offers; None for the rules alone; or names, objects and
        functions, as a list or a dictionary. An unknown name means the column `<name>_score`.
    reading: "expected", "map", "hard" or "strict", as for `MLN.score`; see `fit` for the default.
    target: the concept that bases read; by default the one with the most values.
    method: "default" adds calibrated surprisals; "paper" is the hard reading with a GEV tail.
    missing: "marginalise" accepts rows that lack a concept.
    """

    def __init__(
        self,
        rules: Rules | MLN | None = None,
        base: Any = "auto",
        *,
        reading: str | None = None,
        target: str | None = None,
        method: str = "default",
        missing: str = "error",
    ) -> None:
        check_choice("method", method, METHODS)
        check_choice("setting for missing", missing, MISSING)
        if reading is not None:
            check_choice("reading", reading, READINGS)
        self._mln = (
            None if rules is None else copy.copy(rules) if isinstance(rules, MLN) else MLN(rules)
        )
        self._bases = (
            None
            if isinstance(base, str) and base == "auto"
            else resolve([] if base is None else base)
        )
        if taken := {RULES, FUSION, REFINED} & set(self._bases or ()):
            raise SettingError(f"a base may not be called '{min(taken)}'")
        if self._bases == {} and not self.rules:
            raise SettingError("a detector needs at least one rule or one base")
        self.reading, self.target, self.method, self.missing = reading, target, method, missing
        self._fitted: Fitted | None = None

    def fit(self, data: Any, *, train: Any = None, head: Any = None) -> Self:
        """Learn the weights and calibrate, on in-distribution rows that the networks never saw.

        Feature detectors learn from `train`; without it they are cross-fitted on `data`. `head`
        is the last layer of the target's classifier. The default reading is `map` where that is
        exact and some predicted concept is categorical, and otherwise `expected`.
        """
        table, rules, mln = as_table(data), self.rules, self._mln if self.rules else None
        layout = Layout.of(table, None if rules is None else rules.concepts, self.target, head)
        reading = self.reading or fitting.default_reading(mln, layout, self.method)
        fusion = Fusion(layout, self._bases or {}, mln, reading, self.missing, self.method)
        source = None if train is None else as_table(train)
        self._fitted = fitting.fit(fusion, table, source, auto=self._bases is None)
        return self

    def calibrate(self, data: Any) -> Self:
        """Take p-values from these new in-distribution rows. Scores stay as they are."""
        self._fitted = fitting.calibrate(self._state, as_table(data))
        return self

    # What was fitted

    @property
    def _state(self) -> Fitted:
        if self._fitted is None:
            raise SettingError("this detector is not fitted: call fit(data) first")
        return self._fitted

    @property
    def rules(self) -> Rules | None:
        return None if self._mln is None else self._mln.rules

    @property
    def mln(self) -> MLN | None:
        """The weighted rules; `mln.fit_result` is the table of their weights."""
        return self._state.fusion.mln

    @property
    def bases(self) -> dict[str, Base]:
        return dict(self._state.fusion.bases)

    @property
    def layout(self) -> Layout:
        """The concepts, the target and the width of the features that it expects."""
        return self._state.fusion.layout

    def notes(self) -> list[str]:
        """How the fit went, in plain sentences."""
        fusion, rows = self._state.fusion, self._state.calibration.ranks.rows
        parts = [f"{RULES} ({fusion.reading} reading)" if n == RULES else n for n in fusion.names]
        notes = [f"Parts: {', '.join(parts)}.", *self._state.notes]
        if fusion.mln is not None:
            notes += fusion.mln.fit_result.notes() if fusion.mln.fit_result else []
            if fusion.reading == "map" and not fusion.mln.map_is_exact:
                notes.append(
                    "The rules are too wide for an exact map reading: it is a local search."
                )
        return [*notes, f"Calibrated on {rows:,} rows; the least p-value is {1 / (rows + 1):.2g}."]

    def __repr__(self) -> str:
        return prose(self.notes()) if self._fitted else "<Detector, not fitted>"

    # Scores, as tensors on the data's device

    def score(self, data: Any) -> Tensor:
        """The sum of the parts' surprisals, (n,): higher is more out of distribution."""
        return self._map(data, self._state.fusion.total)

    def p_value(self, data: Any) -> Tensor:
        """The conformal p-value: the chance that an in-distribution row scores as high."""
        state = self._state
        return self._map(data, lambda raw: state.calibration.ranks(state.fusion.total(raw)))

    def predict(self, data: Any, alpha: float = 0.05) -> Tensor:
        """True for outliers. At most `alpha` of rows like the calibration rows are flagged.

        The strict reading flags every row that breaks a rule as well, whatever `alpha` is.
        """
        return self.assess(data, alpha).outlier

    def assess(self, data: Any, alpha: float = 0.05) -> Verdict:
        """`score`, `p_value` and `predict` in one pass."""
        state = self._state
        _check_alpha(alpha, state.calibration.ranks.rows)
        scores = self._map(data, state.fusion.total)
        return Verdict(scores, *state.decide(scores, alpha))

    def refined(
        self, data: Any, method: str = "refine", alpha: float = 0.05, **options: Any
    ) -> RefinedVerdict:
        """`assess`, with the scores refined on this batch's features by a test-time method.

        A refined score depends on its batch, so calibration rows go through the same fit.
        """
        state, table = self._state, as_table(data)
        before, features = self.score(table), state.fusion.batch(table).features
        scores, ranks = state.calibration.refine(method, features, before, **options)
        if ranks is None:
            return RefinedVerdict(scores, None, None)
        _check_alpha(alpha, ranks.rows)
        p_values = ranks(scores)
        return RefinedVerdict(scores, p_values, (p_values <= alpha) | (before >= state.fusion.veto))

    def parts(self, data: Any, calibrated: bool = False) -> dict[str, Tensor]:
        """Each part's own score by name; if `calibrated`, its surprisal instead."""
        fusion = self._state.fusion
        found = self._map(data, fusion.surprisals if calibrated else lambda raw: raw)
        return dict(zip(fusion.names, found, strict=True))

    def _map(self, data: Any, finish: Callable[[Tensor], Tensor]) -> Tensor:
        fusion = self._state.fusion
        rows = fusion.layout.chunk_rows
        return as_table(data).join(lambda c: finish(fusion.raw(c)), rows, "scoring", dim=-1)

    # Results to read

    def explain(self, data: Any, rows: Any = None, top: int | None = None) -> Explanations:
        """Explain every row, or those numbered in `rows`, or the `top` highest scores."""
        table, state = as_table(data), self._state
        if top is not None:
            if rows is not None:
                raise SettingError("pass either rows or top, not both")
            check_count("top", top)
            scores = self.score(table)
            rows = scores.topk(min(top, len(scores))).indices.tolist()
        if rows is None:
            return Explanations(state.fusion, table, range(table.rows), state.calibration.ranks)
        picked = np.atleast_1d(rows.cpu() if isinstance(rows, Tensor) else rows)
        picked = np.flatnonzero(picked) if picked.dtype == bool else picked
        if (
            picked.dtype.kind not in "iu"
            or not picked.size
            or not 0 <= picked.min() <= picked.max() < table.rows
        ):
            raise DataError(f"choose rows by their numbers, from 0 to {table.rows - 1}")
        return Explanations(
            state.fusion, table.take(picked), picked.tolist(), state.calibration.ranks
        )

    def drift(self, data: Any, alpha: float = 0.05) -> Drift:
        """Has this batch left the calibration? The result is true if so, and names the parts."""
        return self._drift(self._state.fusion.raw_on_cpu(as_table(data), "scoring"), alpha)

    def _drift(self, raw: Tensor, alpha: float) -> Drift:
        state = self._state
        _check_alpha(alpha, state.calibration.ranks.rows)
        scores = state.fusion.total(raw)
        before, now = (state.decide(x, alpha)[1] for x in (state.calibration.scores, scores))
        return Drift.of(state.calibration, state.fusion.names, raw, scores, (before, now), alpha)

    def compare(
        self,
        inliers: Any,
        outliers: Any,
        alpha: float = 0.05,
        refine: str | None = None,
    ) -> Comparison:
        """Bases alone, rules alone and the fusion, on inliers against each named outlier set.

        With a method in `refine`, also the refined fusion: each set and the inliers are one batch.
        """
        outliers = named_sets(outliers)
        if not outliers:
            raise SettingError("a comparison needs outliers: a data set, or a dictionary of them")
        state, usual = self._state, as_table(inliers)
        raw = state.fusion.raw_on_cpu(usual, "scoring")
        low = contenders(state.fusion, raw)
        results: dict[str, dict[str, Evaluation]] = {name: {} for name in low}
        for where, data in outliers.items():
            odd = as_table(data)
            high = contenders(state.fusion, state.fusion.raw_on_cpu(odd, "scoring"))
            for name in low:
                results[name][str(where)] = evaluate(low[name], high[name])
            if refine is not None:
                features = torch.cat([state.fusion.batch(t).features.cpu() for t in (usual, odd)])
                scores = torch.cat([low[FUSION], high[FUSION]])
                scores, _ = state.calibration.refine(refine, features, scores)
                halves = scores.split([usual.rows, odd.rows])
                results.setdefault(REFINED, {})[str(where)] = evaluate(*halves)
        return Comparison(results, self._drift(raw, alpha))

    # Files

    def save(self, path: PathLike) -> None:
        """Write one file that holds the rules and all that was fitted, and no code."""
        storage.save(path, "detector", self.state())

    @classmethod
    def load(
        cls, path: PathLike, base: Mapping[str, Any] | None = None, missing: str | None = None
    ) -> Self:
        """Open a saved detector; `missing` replaces the setting that it was saved with.

        A base of your own is read from the column `<name>_score`, unless `base` gives it again
        by name, fitted as it was: `{"mine": detector.bases["mine"].detector}`.
        """
        with storage.opened(path, "detector") as state:
            loaded = cls.from_state(state)
            loaded._state.rehearse()
        fusion = loaded._state.fusion
        columns = [label for label, saved in fusion.bases.items() if isinstance(saved, Column)]
        for label in base or ():
            check_choice("base of your own", label, columns)
        own = {label: Own(label, detector) for label, detector in (base or {}).items()}
        loaded.missing = missing or fusion.missing
        check_choice("setting for missing", loaded.missing, MISSING)
        fusion = replace(fusion, bases=fusion.bases | own, missing=loaded.missing)
        loaded._bases, loaded._fitted = fusion.bases, replace(loaded._state, fusion=fusion)
        return loaded

    def state(self) -> dict[str, Any]:
        fitted = self._state
        return {
            "fusion": fitted.fusion.state(),
            "calibration": asdict(fitted.calibration),
            "seen": fitted.seen,
            "notes": fitted.notes,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        fusion, kept = Fusion.from_state(state["fusion"]), state["calibration"]
        target = fusion.layout.target.name if fusion.layout.target else None
        settings = {"reading": fusion.reading, "method": fusion.method, "missing": fusion.missing}
        detector = cls(fusion.mln, fusion.bases, target=target, **settings)
        calibration = Calibration(**kept | {"ranks": Ranks(**kept["ranks"])})
        detector._fitted = Fitted(fusion, calibration, state["seen"], state["notes"])
        return detector


def _check_alpha(alpha: float, rows: int) -> None:
    check_rate("the false-alarm rate alpha", alpha)
    if alpha * (rows + 1) < 1:
        warnings.warn(
            f"no p-value from {rows:,} calibration rows can reach alpha = {alpha:g}; "
            f"calibrate on at least {int(np.ceil(1 / alpha)) - 1:,}",
            stacklevel=3,
        )
