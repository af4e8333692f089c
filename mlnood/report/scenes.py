"""What the page says of a detector over scenes, for `scenes.html`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mlnood.data import Scenes, detections
from mlnood.data.sets import by_name
from mlnood.detector import SceneDetector
from mlnood.files import PathLike
from mlnood.mln.scenes.compiled import SceneRules
from mlnood.report.drawings import Drawing, drawing
from mlnood.report.measures import mean_metrics
from mlnood.report.plots import detection


def named_scenes(data: Any) -> dict[str, Scenes]:
    """As `named_sets`, except that some formats give one data set as a list of dictionaries."""
    is_coco = isinstance(data, dict) and "annotations" in data
    is_list = isinstance(data, list | tuple) and data and isinstance(data[0], Mapping)
    if is_coco or (is_list and _is_box_or_image(data[0])):
        return {"outliers": detections(data)}
    if isinstance(data, dict) and any(isinstance(each, Scenes) for each in data.values()):
        return {str(name): detections(each) for name, each in data.items()}
    return {name: detections(each) for name, each in by_name(data, "outliers").items()}


def _is_box_or_image(first: Mapping[str, Any]) -> bool:
    return "bbox" in first or "boxes" in first or ("x1" in first and np.ndim(first["x1"]) == 0)


class SceneSet:
    """One data set on the page."""

    def __init__(self, detector: SceneDetector, scenes: Scenes, alpha: float) -> None:
        self.detector, self.scenes = detector, scenes
        self.scores, _, self.is_flagged = detector.assess(scenes, alpha)
        self.flagged = self.is_flagged.double().mean().item()
        compiled = SceneRules(detector.rules)
        self.broken = (compiled.violations(compiled.read(scenes), "hard") > 0).mean(0).tolist()

    def highest(self, top: int, root: PathLike) -> list[tuple[Drawing, bool]]:
        """The drawings, each with whether its image is flagged."""
        rows = self.scores.argsort(descending=True, stable=True)[:top].tolist()
        return [
            (drawing(self.detector, self.scenes, row, root), bool(self.is_flagged[row]))
            for row in rows
        ]


def context(
    detector: SceneDetector, inliers: Any, sets: Mapping[str, Scenes], alpha: float
) -> dict[str, Any]:
    usual = SceneSet(detector, detections(inliers), alpha)
    unusual = {name: SceneSet(detector, scenes, alpha) for name, scenes in sets.items()}
    scores = {name: data.scores for name, data in unusual.items()}
    flagged = torch.cat([data.scores[data.is_flagged] for data in (usual, *unusual.values())])
    plots = [detection.scores(usual.scores, scores, float(flagged.min()) if len(flagged) else None)]
    if sets:
        plots.append(detection.roc(usual.scores, scores))
    return {
        "detector": detector,
        "alpha": alpha,
        "inliers": usual,
        "sets": unusual,
        "by_set": {name: mean_metrics(usual.scores, [each]) for name, each in scores.items()},
        "plots": plots,
        "rules": list(zip(detector.rules, detector.mln.weights.tolist(), strict=True)),
    }
