"""The rules' part of a detector whose rows are images, with the calls of `CompiledRules`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.data import Evidence, Scenes
from mlnood.mln import MLN
from mlnood.mln.fit import FitResult
from mlnood.mln.readings import FIRMEST
from mlnood.mln.scenes import learning
from mlnood.mln.scenes.compiled import SceneRules, reading_of
from mlnood.mln.scenes.results import SceneExplanations

_MARGINS = "margins"  # kept beside the readings


@dataclass(eq=False)
class SceneEvidence(Evidence):
    """What is given for each whole image. Its `table` is the scenes, which hold the boxes."""

    # By reading, (images, rules). They are kept, since a fit scores the same images several times.
    violations: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def scenes(self) -> Scenes:
        assert isinstance(self.table, Scenes)
        return self.table

    def take(self, rows: slice | Tensor | np.ndarray) -> "SceneEvidence":
        some = super().take(rows)
        if some is self:
            return self
        chosen = rows.numpy() if isinstance(rows, Tensor) else rows
        violations = {reading: each[chosen] for reading, each in self.violations.items()}
        return SceneEvidence(**vars(some), violations=violations)


@dataclass(frozen=True)
class SceneCounts:
    """The expected numbers of false groundings, and of all, (images, rules)."""

    false: np.ndarray
    groundings: np.ndarray

    @property
    def rows(self) -> int:
        return len(self.false)

    def __add__(self, other: "SceneCounts") -> "SceneCounts":
        false = np.concatenate([self.false, other.false])
        return SceneCounts(false, np.concatenate([self.groundings, other.groundings]))


class CompiledScenes:
    """Every `evidence` here is `SceneEvidence`."""

    def __init__(self, mln: MLN) -> None:
        self.rules, self._temperatures = mln.rules, mln.temperatures
        self._engine = SceneRules(mln.rules)

    def score(self, evidence: Any, weights: np.ndarray, reading: str) -> Tensor:
        if reading == "map":  # whose violations depend on the weights
            scores = self._engine.score(self._engine.read(evidence.scenes), weights, reading)
        else:
            scores = reading_of(self._violations(evidence, reading), weights, reading)
        return torch.from_numpy(scores)

    def score_with_conflict(
        self, evidence: Any, weights: np.ndarray, reading: str, spreads: Mapping[str, float]
    ) -> Tensor:
        """(3, rows): the score, the conflict, and how surely a hard rule is broken.

        The expected reading adds up the doubt about every box, which in a full scene drowns one
        sure breach. So its conflict counts only margins. The other readings have no doubt in them,
        and stand for the conflict too.
        """
        scores, is_hard = self.score(evidence, weights, reading), np.isinf(weights)
        conflict = scores
        if reading == "expected":
            margins = self._violations(evidence, _MARGINS)
            conflict = torch.from_numpy(margins @ weights.clip(-FIRMEST, FIRMEST))
        hard_broken = np.zeros(evidence.rows)
        if is_hard.any():
            # Many unlikely breaches must not add up to a sure one, so the likely boxes must agree.
            expected = self._violations(evidence, "expected")
            hard_broken = expected.clip(max=self._violations(evidence, "hard"))[:, is_hard].max(1)
        return torch.stack([scores, conflict, torch.from_numpy(hard_broken)])

    def explain(self, evidence: Any, weights: np.ndarray, reading: str) -> SceneExplanations:
        facts = self._engine.read(evidence.scenes)
        return self._engine.explain(facts, weights, reading, self._temperatures)

    def count(self, evidence: Any) -> SceneCounts:
        groundings = learning.expected_groundings(self.rules, self._engine.read(evidence.scenes))
        return SceneCounts(self._violations(evidence, "expected"), groundings)

    def fit(self, counts: Any) -> FitResult:
        return learning.from_ordinary(self.rules, counts.false, counts.groundings)

    def _violations(self, evidence: SceneEvidence, reading: str) -> np.ndarray:
        kept = evidence.violations
        if reading not in kept:
            facts = self._engine.read(evidence.scenes)
            if reading in ("expected", _MARGINS):
                kept["expected"], kept[_MARGINS] = self._engine.expected_and_margins(facts)
            else:
                kept[reading] = self._engine.violations(facts, reading)
        return kept[reading]
