"""The door of a detector whose rows are images. Bases read what is given for a whole image."""

from collections.abc import Mapping
from contextlib import suppress
from math import nan
from typing import Any

import numpy as np
import torch

from mlnood.baselines import Base, Layout, Needs
from mlnood.data import Evidence, Scenes, Table, detections
from mlnood.data.boxes import CORNERS
from mlnood.data.sets import by_name
from mlnood.detector.door import Door
from mlnood.detector.scene_rules import SceneEvidence
from mlnood.detector.scorer import Parts
from mlnood.errors import DataError, SettingError
from mlnood.logic import Rules
from mlnood.mln import MLN

_OF_AN_IMAGE = Needs.FEATURES | Needs.TABLE | Needs.CLASS | Needs.LABELS
# Boxes that lie a tenth of the image apart are out of step on these.
_WAVES = np.random.default_rng(0).normal(scale=10, size=(16, len(CORNERS)))


def door_for(rules: Rules | None) -> type[Door]:
    return SceneDoor if rules is not None and rules.detections else Door


class SceneDoor(Door):
    """The rules read the boxes themselves, so the layout has no concepts."""

    def __init__(self, parts: Parts, gaps: bool) -> None:
        super().__init__(parts, gaps)
        assert parts.compiled is not None
        self._rules, self.domains, self.numbers = parts.compiled.rules, None, ()

    @staticmethod
    def open(data: Any) -> Scenes:
        return detections(data)

    @staticmethod
    def open_sets(data: Any, alone: str = "outliers") -> dict[str, Table]:
        sets = {alone: data} if _is_one_set(data) else by_name(data, alone)
        return {name: detections(each) for name, each in sets.items()}

    @staticmethod
    def check_settings(
        rules: Rules | None, bases: Mapping[str, Base], target: str | None, gaps: bool
    ) -> None:
        if not rules:
            raise SettingError("a detector over scenes needs at least one rule")
        if gaps:
            raise SettingError("on scenes every box needs its concepts: missing must be 'error'")
        if target is not None:
            raise SettingError("scenes have no target: their concepts are observed values")
        for name, base in bases.items():
            if base.needs & ~_OF_AN_IMAGE:
                raise SettingError(
                    f"the base '{name}' cannot read scenes. Those that can read an image's "
                    "'features', as 'knn' does, or a column '<name>_score' of your own"
                )

    @staticmethod
    def layout_for(
        table: Table, mln: MLN | None, target: str | None, head: Any, gaps: bool
    ) -> Layout:
        """Features that differ from box to box are not the image's, and are passed over."""
        if head is not None:
            raise SettingError("a detector over scenes takes no head")
        width = None
        with suppress(DataError):
            width = next(table.chunks(64)).features().shape[1]
        return Layout((), (), None, width, None)

    @staticmethod
    def fit_weights(mln: MLN, table: Table, gaps: bool) -> None:
        mln.fit(table)

    def read(self, table: Table, also: Needs = Needs.NOTHING) -> SceneEvidence:
        return SceneEvidence(**vars(super().read(table, also | Needs.TABLE)))

    def appearance(self, evidence: Evidence) -> Evidence:
        """An image's features or, without those, the arrangement of its boxes."""
        assert isinstance(evidence, SceneEvidence)
        if evidence.features is not None:
            return evidence
        return self._appearance_without_features(evidence.scenes)

    def _appearance_without_features(self, chunk: Table) -> Evidence:
        """Random Fourier features of the corners, summed over an image's boxes by their scores.

        Frames of one video get similar sums, and other images unrelated ones.
        """
        boxes = self.open(chunk).boxes
        extent = np.full(chunk.rows, 1e-30)
        np.maximum.at(extent, boxes.image_of, np.abs(boxes.corners).max(1))
        shares = boxes.corners / extent[boxes.image_of, None]
        sums = []
        for wave in _WAVES:
            heights = np.cos((shares @ wave).astype(np.float32))
            sums.append(np.bincount(boxes.image_of, boxes.score * heights, chunk.rows))
        return Evidence(chunk.rows, chunk.device, {}, features=torch.tensor(np.column_stack(sums)))

    def blank_row(self) -> SceneEvidence:
        line: dict[str, Any] = {each.name: [each.values[0]] for each in self._rules.concepts}
        line |= {number.name: [1.0] for number in self._rules.numbers}
        line |= {f"{name}_score": [0.0] for name in self.score_columns}
        line |= {"features": torch.ones(1, self.layout.width or 1)}
        return self.read(detections(line | {"image": [0]} | dict.fromkeys(CORNERS, (nan,))))


def _is_one_set(data: Any) -> bool:
    """Whether a dictionary or a list of them is in one of the formats that `detections` reads."""
    if isinstance(data, dict):
        return "annotations" in data
    if not (isinstance(data, list | tuple) and data and isinstance(data[0], dict)):
        return False
    first = data[0]
    return "bbox" in first or "boxes" in first or ("x1" in first and np.ndim(first["x1"]) == 0)
