"""The calls of an `MLN` on scenes: each reads its data in chunks, and joins their results."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlnood.checks import check_choice
from mlnood.data import Scenes, detections
from mlnood.data.scenes import Columns
from mlnood.errors import SettingError, TooWideError
from mlnood.logic import Rule, Rules
from mlnood.mln.fit import FitResult, maximise
from mlnood.mln.likelihood import Likelihood
from mlnood.mln.scenes import learning
from mlnood.mln.scenes.compiled import SceneRules
from mlnood.mln.scenes.facts import Facts
from mlnood.mln.scenes.results import InferredBoxes, Objects, SceneExplanations


class SceneCalls:
    def __init__(self, rules: Rules) -> None:
        self.rules, self._compiled = rules, SceneRules(rules)

    def score(self, data: Any, weights: np.ndarray, reading: str, missing: str) -> Tensor:
        scenes = _scenes(data, missing)
        return self._by_image(scenes, lambda facts: self._compiled.score(facts, weights, reading))

    def violations(
        self, data: Any, weights: np.ndarray | None, reading: str, missing: str
    ) -> Tensor:
        def count(facts: Facts) -> np.ndarray:
            return self._compiled.violations(facts, reading, weights)

        return self._by_image(_scenes(data, missing), count)

    def explain(
        self,
        data: Any,
        weights: np.ndarray,
        reading: str,
        missing: str,
        temperatures: Mapping[str, float],
    ) -> SceneExplanations:
        def explain(chunk: Scenes) -> SceneExplanations:
            return self._compiled.explain(Facts(self.rules, chunk), weights, reading, temperatures)

        chunks = _scenes(data, missing).map(explain, label="explaining")
        found = SceneExplanations(each for chunk in chunks for each in chunk)
        for row, each in enumerate(found):
            each.row = row
        return found

    def objects(self, data: Any, weights: np.ndarray, temperatures: Mapping[str, float]) -> Objects:
        def find(chunk: Scenes) -> Columns:
            return self._compiled.objects(Facts(self.rules, chunk), weights, temperatures)

        columns = detections(data).join_boxes(find, "inferring")
        return Objects(columns.pop("image").tolist(), **columns)

    def infer(
        self,
        data: Any,
        weights: np.ndarray,
        temperatures: Mapping[str, float],
        method: str,
        best: str,
        error_rate: float,
    ) -> InferredBoxes:
        def infer(chunk: Scenes) -> Columns:
            return self._compiled.infer(Facts(self.rules, chunk), weights, temperatures, best)

        check_choice("method", method, ("auto", "exact", "approximate"))
        check_choice("setting for best", best, ("world", "marginal"))
        if error_rate:
            raise SettingError("scenes take no error_rate; give a concept probabilities instead")
        columns = detections(data).join_boxes(infer, "inferring")
        image, box, is_exact = map(columns.pop, ["image", "box", "exact"])
        if method == "exact" and not is_exact.all():
            raise TooWideError(
                f"image {image[is_exact.argmin()]!r}: the rules link too many of its doubtful "
                "boxes for exact inference; use method='auto', or drop low scores"
            )
        concepts = [each for each in self.rules.concepts if f"{each.name}_probs" in columns]
        arrays = {name: torch.from_numpy(each) for name, each in columns.items()}
        return InferredBoxes(image.tolist(), box, is_exact, concepts, arrays)

    def _by_image(self, scenes: Scenes, job: Callable[[Facts], np.ndarray]) -> Tensor:
        def of_chunk(chunk: Any) -> Tensor:
            return torch.from_numpy(job(Facts(self.rules, chunk)))

        return scenes.join(of_chunk, label="scoring")

    def fit(self, data: Any, objective: str, method: str, missing: str) -> FitResult:
        scenes = detections(data)
        likelihood, features = self.likelihood(scenes, objective, method, missing)
        fit = maximise(features, likelihood)
        return learning.with_temperature(fit, scenes.rows) if objective == "labels" else fit

    def likelihood(
        self, data: Any, objective: str, method: str, missing: str
    ) -> tuple[Likelihood, list[Rule]]:
        """With what it weighs: the rules and then, for labels, the scores."""

        def labelled(chunk: Scenes) -> learning.Labelled:
            return self._compiled.labelled(Facts(self.rules, chunk))

        def counted(chunk: Scenes) -> tuple[np.ndarray, np.ndarray]:
            facts = Facts(self.rules, chunk)
            return self._compiled.violations(facts), learning.expected_groundings(self.rules, facts)

        scenes = _scenes(data, missing)
        if objective == "labels":
            if method == "exact":
                raise SettingError("scenes are fitted to labels by pseudo-likelihood only")
            return learning.of_labels(self.rules, scenes.map(labelled, label="counting"))
        false, groundings = zip(*scenes.map(counted, label="counting"), strict=True)
        return learning.OfGroundings(np.vstack(false), np.vstack(groundings)), list(self.rules)


def _scenes(data: Any, missing: str) -> Scenes:
    if missing != "error":
        raise SettingError("on scenes every box needs its concepts: missing must be 'error'")
    return detections(data)
