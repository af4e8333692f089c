"""A detector over scenes: the rules' reading of each image, and its p-value."""

from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from mlnood import storage
from mlnood.checks import check_choice
from mlnood.data import detections
from mlnood.detector.decisions import Decision, Verdict
from mlnood.detector.rows import chosen_rows
from mlnood.detector.scorer import Ranks
from mlnood.devices import cpu_by_default
from mlnood.display import prose
from mlnood.errors import SettingError
from mlnood.files import PathLike
from mlnood.logic import Rules
from mlnood.mln import MLN, READINGS
from mlnood.mln.scenes import learning
from mlnood.mln.scenes.compiled import SceneRules, check_settings, reading_of
from mlnood.mln.scenes.results import Objects, SceneExplanations

_FOLDS = 10
_ROUNDING = 1e-9  # by which the order of the boxes can move a score


class NotForScenesError(SettingError, AttributeError):
    """A part of `Detector` that needs rows of a fixed size."""


@cpu_by_default
class SceneDetector:
    """What `Detector(rules)` gives for rules about detections. A row is an image."""

    def __init__(
        self,
        rules: Rules | MLN,
        base: Any = "auto",
        *,
        reading: str | None = None,
        target: str | None = None,
        method: str = "default",
        missing: str = "error",
    ) -> None:
        if base not in ("auto", None) or target is not None or method != "default":
            raise SettingError("a detector over scenes has only rules: no base, target or method")
        self.reading = reading or "expected"
        check_choice("reading", self.reading, READINGS)
        check_settings(self.reading, missing)
        self._given = rules.copy() if isinstance(rules, MLN) else MLN(rules)
        self.rules = self._given.rules
        if not self.rules:
            raise SettingError("a detector over scenes needs at least one rule")
        self._fitted: tuple[MLN, Ranks] | None = None

    def fit(self, data: Any, *, train: Any = None, head: Any = None, outliers: Any = None) -> Self:
        """Learn the open weights and calibrate, on ordinary scenes.

        Each image counts with the higher of its scores under the weights, and under those learned
        without its fold, since weights flatter the images that they were learned from.
        """
        if train is not None or head is not None or outliers is not None:
            raise SettingError("a detector over scenes takes no train, head or outliers")
        mln, compiled = self._given.copy(), SceneRules(self.rules)
        facts = compiled.read(data)
        false = compiled.violations(facts, self.reading)
        unseen = np.full(len(false), -np.inf)
        if not mln.weighted:
            expected = false if self.reading == "expected" else compiled.violations(facts)
            groundings = learning.expected_groundings(self.rules, facts)
            result = learning.from_ordinary(self.rules, expected, groundings)
            mln.weights = result.weights
            mln.fit_result = result
            for fold in np.array_split(np.arange(len(false)), _FOLDS):
                others = np.delete(expected, fold, 0), np.delete(groundings, fold, 0)
                weights = np.array(learning.from_ordinary(self.rules, *others).weights)
                unseen[fold] = reading_of(false[fold], weights, self.reading)
        scores = np.maximum(unseen, reading_of(false, mln.weights.numpy(), self.reading))
        self._fitted = mln, Ranks.of(torch.from_numpy(scores), _ROUNDING)
        return self

    def calibrate(self, data: Any) -> Self:
        """Take p-values from these new ordinary scenes. Scores stay as they are."""
        self._fitted = self.mln, Ranks.of(self.score(data), _ROUNDING)
        return self

    def _state(self) -> tuple[MLN, Ranks]:
        if self._fitted is None:
            raise SettingError("this detector is not fitted: call fit(data) first")
        return self._fitted

    @property
    def mln(self) -> MLN:
        return self._state()[0]

    def notes(self) -> list[str]:
        mln, ranks = self._state()
        return [
            f"Parts: rules about scenes ({self.reading} reading).",
            *(mln.fit_result.notes() if mln.fit_result else []),
            f"Calibrated on {ranks.rows:,} images; the least p-value is {ranks.least_p_value:.2g}.",
        ]

    def __repr__(self) -> str:
        return prose(self.notes()) if self._fitted else "<Detector over scenes, not fitted>"

    def score(self, data: Any) -> Tensor:
        """The reading of each image: higher is more out of distribution."""
        return self.mln.score(data, self.reading)

    def p_value(self, data: Any) -> Tensor:
        return self._state()[1](self.score(data))

    def predict(self, data: Any, alpha: float | None = None, *, fdr: float | None = None) -> Tensor:
        return self.assess(data, alpha, fdr=fdr).outlier

    def assess(self, data: Any, alpha: float | None = None, *, fdr: float | None = None) -> Verdict:
        _, ranks = self._state()
        decision, scores = Decision.of(alpha, fdr, ranks), self.score(data)
        p_values = ranks(scores)
        outliers = decision.flagged(p_values)
        if self.reading == "strict":
            outliers |= scores > 0
        return Verdict(scores, p_values, outliers)

    def objects(self, data: Any) -> Objects:
        return self.mln.objects(data)

    def explain(self, data: Any, rows: Any = None, top: int | None = None) -> SceneExplanations:
        """Explain every image, or those numbered in `rows`, or the `top` highest scores."""
        scenes = detections(data)
        chosen = chosen_rows(rows, top, scenes.rows, lambda: self.score(scenes))
        numbers = list(range(scenes.rows) if chosen is None else dict.fromkeys(chosen.tolist()))
        some = scenes.take(numbers)
        explanations: Any = self.mln.explain(some, self.reading)
        for each, row, p_value in zip(explanations, numbers, self.p_value(some), strict=True):
            each.row, each.p_value = row, float(p_value)
        return explanations

    def save(self, path: PathLike) -> None:
        storage.save(path, "detector", self.state())

    def state(self) -> dict[str, Any]:
        mln, ranks = self._state()
        return {
            "scenes": mln.state(),
            "reading": self.reading,
            "ranks": ranks.state(),
            "learns_weights": not self._given.weighted,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        mln = MLN.from_state(state["scenes"])
        detector = cls(mln.rules if state["learns_weights"] else mln, reading=state["reading"])
        detector._fitted = mln, Ranks(**state["ranks"])
        return detector

    def module(self, example: Any = None) -> NoReturn:
        raise SettingError("a detector over scenes cannot be exported: its boxes vary in number")

    def __getattr__(self, name: str) -> NoReturn:
        raise NotForScenesError(
            f"a detector over scenes has no '{name}'. It can fit, calibrate, score, assess, "
            "explain and save, and `objects` ranks the boxes"
        )
