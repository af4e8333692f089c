"""Rules and base detectors as one score, with p-values, decisions and explanations."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from mlnood import storage
from mlnood.baselines import Base, Column, Layout, Own, resolve
from mlnood.checks import check_choice
from mlnood.detector import fitting, recalibration, refinement
from mlnood.detector.columns import columns_of
from mlnood.detector.comparison import FUSION, REFINED, Comparison
from mlnood.detector.decisions import Decision, RefinedVerdict, Verdict
from mlnood.detector.drift import Drift
from mlnood.detector.explaining import Explanations
from mlnood.detector.fitted import Fitted
from mlnood.detector.module import ScoreModule
from mlnood.detector.monitor import Monitor
from mlnood.detector.rows import chosen_rows
from mlnood.detector.scene_door import door_for
from mlnood.detector.scored import RULES, ScoredRows
from mlnood.detector.scorer import Scorer
from mlnood.devices import cpu_by_default, placed
from mlnood.display import prose
from mlnood.errors import SettingError
from mlnood.files import PathLike
from mlnood.logic import Rules
from mlnood.mln import MLN, READINGS
from mlnood.mln.model import accepts_gaps
from mlnood.mln.scenes.results import Objects

METHODS = ("default", "paper")


@cpu_by_default
class Detector:
    """Scores rows by how far they break the rules and how odd base detectors find them.

    rules: `Rules`; an `MLN`, whose weights are kept if it has them; or None for bases alone.
    base: "auto" for what the data offers; None for the rules alone; or names, objects and
        functions, as a list or a dictionary. An unknown name means the column `<name>_score`.
    reading: "expected", "map", "hard" or "strict", as for `MLN.score`; by default "expected".
    target: the concept that bases read; by default the predicted one with the most values.
    method: "default", or "paper" for the hard reading added to the bases' GEV surprisals.
    missing: "marginalise" accepts rows that lack a concept.

    Under rules about detections a row is an image, and data is whatever `detections` reads.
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
        if reading is not None:
            check_choice("reading", reading, READINGS)
        self._mln = _own_mln(rules)
        self._bases = _named_bases(base)
        if taken := {RULES, FUSION, REFINED} & set(self._bases or ()):
            raise SettingError(f"a base may not be called '{min(taken)}'")
        if self._bases == {} and not self.rules:
            raise SettingError("a detector needs at least one rule or one base")
        self._door_type = door_for(self.rules)
        self._door_type.check_settings(self.rules, self._bases or {}, target, accepts_gaps(missing))
        self._open = self._door_type.open
        self.reading, self.target, self.method, self.missing = reading, target, method, missing
        self.firmness: Tensor | None = None  # for each rule; a search without outliers sets it
        self._fitted: Fitted | None = None

    def fit(self, data: Any, *, train: Any = None, head: Any = None, outliers: Any = None) -> Self:
        """Learn the weights and calibrate, on in-distribution rows that the networks never saw.

        train: other in-distribution rows, for the bases that learn; without it they use `data`.
        head: the last layer of the target's classifier.
        outliers: a few known ones, or a dictionary of them by kind, from which to weigh the parts.
        """
        table, known = self._open(data), self._door_type.open_sets(outliers)
        if known and (self.method == "paper" or self.reading == "strict"):
            raise SettingError("the paper's method and the strict reading take no outliers")
        gaps = accepts_gaps(self.missing)
        job = fitting.Fitting(
            door_type=self._door_type,
            layout=self._door_type.layout_for(table, self._mln, self.target, head, gaps),
            bases=self._bases,
            mln=self._mln if self.rules else None,
            reading=self.reading or ("hard" if self.method == "paper" else "expected"),
            method=self.method,
            gaps=gaps,
            firmness=self.firmness,
        )
        self._fitted = job.run(table, None if train is None else self._open(train), known)
        return self

    def calibrate(self, data: Any) -> Self:
        """Take p-values from these new in-distribution rows. Scores stay as they are."""
        self._fitted = recalibration.calibrate(self._state, self._open(data))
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
        return self._state.mln

    @property
    def bases(self) -> dict[str, Base]:
        return self.scorer.parts.named_bases

    @property
    def layout(self) -> Layout:
        """The concepts, the target and the width of the features that it expects."""
        return self.scorer.parts.layout

    @property
    def scorer(self) -> Scorer:
        """The torch module that turns checked evidence into parts, scores and p-values."""
        return self._state.scorer

    def notes(self) -> list[str]:
        """How the fit went, in plain sentences."""
        parts, ranks, mln = self.scorer.parts, self.scorer.ranks, self.mln
        names = list(parts.named_bases)
        if parts.has_rules:
            names.append(f"{RULES} ({parts.reading} reading)")
        notes = [f"Parts: {', '.join(names)}.", *self._state.notes]
        if mln is not None and mln.fit_result is not None:
            notes += mln.fit_result.notes()
        if mln is not None and parts.reading == "map" and not mln.map_is_exact:
            notes.append("The rules are too wide for an exact map reading: it is a local search.")
        least = ranks.least_p_value
        return [*notes, f"Calibrated on {ranks.rows:,} rows; the least p-value is {least:.2g}."]

    def __repr__(self) -> str:
        return prose(self.notes()) if self._fitted else "<Detector, not fitted>"

    # Scores, as tensors on the data's device

    def score(self, data: Any) -> Tensor:
        """The fused score, (n,): higher is more out of distribution."""
        return self._state.scores(self._open(data))

    def p_value(self, data: Any) -> Tensor:
        """The conformal p-value: the chance that an in-distribution row scores as high."""
        return self._state.by_row(self._open(data), lambda scored: scored.p_values)

    def predict(self, data: Any, alpha: float | None = None, *, fdr: float | None = None) -> Tensor:
        """True for outliers. Give one of two rates; the default is `alpha=0.05`.

        alpha: the share of rows like the calibration rows that may be flagged.
        fdr: the share of this batch's alarms that may be false, on average.

        The strict reading flags every row that breaks a rule as well, whatever the rate is.
        """
        return self.assess(data, alpha, fdr=fdr).outlier

    def assess(self, data: Any, alpha: float | None = None, *, fdr: float | None = None) -> Verdict:
        """`score`, `p_value` and `predict` in one pass."""
        decision = Decision.of(alpha, fdr, self.scorer.ranks)
        scores, p_values = self._state.by_row(
            self._open(data), lambda scored: torch.stack([scored.scores, scored.p_values])
        )
        outliers = decision.flagged(p_values) | (scores >= self.scorer.fusion.always_flag)
        return Verdict(scores, p_values, outliers)

    def refined(
        self,
        data: Any,
        method: str = "refine",
        alpha: float | None = None,
        *,
        fdr: float | None = None,
        **options: Any,
    ) -> RefinedVerdict:
        """`assess`, with the scores refined on this batch's features by a test-time method.

        A refined score depends on its batch, so calibration rows go through the same fit.
        """
        table = self._open(data)
        scored = self.scored(table)
        features = refinement.features_of(self._state, table)
        scores, ranks = refinement.refine(self._state, method, features, scored, **options)
        if ranks is None:
            return RefinedVerdict(scores, None, None)
        p_values = placed(ranks, scores.device)(scores)
        outliers = Decision.of(alpha, fdr, ranks).flagged(p_values)
        outliers |= scored.always_flagged.to(scores.device)
        return RefinedVerdict(scores, p_values, outliers)

    def parts(self, data: Any, calibrated: bool = False) -> dict[str, Tensor]:
        """Each part's own score by name; if `calibrated`, its surprisal instead."""
        found = self._state.by_row(
            self._open(data), lambda scored: scored.surprisals if calibrated else scored.raw.parts
        )
        return dict(zip(self.scorer.parts.names, found, strict=True))

    def scored(self, data: Any) -> ScoredRows:
        """The parts, scores and p-values together, from one pass, and on the CPU."""
        return self._state.scored(self._open(data))

    # Results to read

    def explain(self, data: Any, rows: Any = None, top: int | None = None) -> Explanations:
        """Explain every row, or those numbered in `rows`, or the `top` highest scores."""
        table = self._open(data)
        numbers = chosen_rows(rows, top, table.rows, lambda: self.score(table))
        if numbers is None:
            return Explanations(self._state, table, range(table.rows))
        return Explanations(self._state, table.take(numbers), numbers.tolist())

    def objects(self, data: Any) -> Objects:
        """For each box of some scenes: P(it is real | its scene), and its part of the blame."""
        if self.mln is None:
            raise SettingError("objects needs rules that declare 'domain box: detections'")
        return self.mln.objects(data)

    def drift(self, data: Any, alpha: float = 0.05, *, scored: ScoredRows | None = None) -> Drift:
        """Has this batch left the calibration? The result is true if so, and names the parts.

        scored: the result of `scored(data)`, if you have it already.
        """
        alpha = Decision.of(alpha, None, self.scorer.ranks).rate
        table = self._open(data)
        return Drift.of(self._state, table, scored or self.scored(table), alpha)

    def monitor(self, alpha: float = 0.01, run_length: float | None = None) -> Monitor:
        """A watch on a stream, whose `update(batch)` is true once it has left the calibration.

        alpha: the chance that it ever raises a false alarm, however long the stream runs.
        run_length: how many consecutive rows count as one observation; by default it is measured.
        """
        return Monitor(self._state, alpha, run_length)

    def resume_monitor(self, path: PathLike) -> Monitor:
        """A monitor of this detector's, as its `save` left it."""
        return Monitor.resumed(self._state, path)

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
        sets = self._door_type.open_sets(outliers)
        if not sets:
            raise SettingError("a comparison needs outliers: a data set, or a dictionary of them")
        alpha = Decision.of(alpha, None, self.scorer.ranks).rate
        return Comparison.of(self._state, self._open(inliers), sets, alpha, refine)

    # Files and export

    def module(self, example: Any = None) -> ScoreModule:
        """A torch module from {column: tensor} to (score, p_value), which exports and compiles.

        It reads its columns in the form that the fit's data had, or else in that of `example`.
        """
        fitted = self._state
        if example is not None:
            fitted = replace(fitted, columns=columns_of(fitted.door, self._open(example)))
        return ScoreModule(fitted)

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
        columns = [name for name, saved in loaded.bases.items() if isinstance(saved, Column)]
        for name in base or ():
            check_choice("base of your own", name, columns)
        own = {
            name: Own(name, each).for_layout(loaded.layout) for name, each in (base or {}).items()
        }
        if loaded._bases is not None:
            loaded._bases |= own
        loaded.missing = missing or loaded.missing
        gaps = accepts_gaps(loaded.missing)
        loaded._door_type.check_settings(loaded.rules, own, loaded.target, gaps)
        saved = loaded.scorer
        scorer = Scorer(saved.parts.with_bases(own), saved.fusion, saved.ranks)
        loaded._fitted = replace(loaded._state, scorer=scorer, gaps=gaps)
        return loaded

    def state(self) -> dict[str, Any]:
        """What was fitted, and what was asked for, so that a loaded detector refits alike."""
        settings = {
            "reading": self.reading,
            "target": self.target,
            "method": self.method,
            "missing": self.missing,
        }
        return self._state.state() | {
            "settings": settings,
            "chooses_bases": self._bases is None,
            "learns_weights": self._mln is not None and not self._mln.weighted,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        fitted = Fitted.from_state(state, accepts_gaps(state["settings"]["missing"]))
        bases = "auto" if state["chooses_bases"] else fitted.scorer.parts.named_bases
        mln = fitted.mln
        rules = mln.rules if mln is not None and state["learns_weights"] else mln
        detector = cls(rules, bases, **state["settings"])
        detector.firmness = state.get("firmness")
        detector._fitted = fitted
        return detector


def _own_mln(rules: Rules | MLN | None) -> MLN | None:
    if rules is None:
        return None
    return rules.copy() if isinstance(rules, MLN) else MLN(rules)


def _named_bases(base: Any) -> dict[str, Base] | None:
    """None if they are to be chosen from the data."""
    if isinstance(base, str) and base == "auto":
        return None
    return {} if base is None else resolve(base)
