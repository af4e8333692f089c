"""Made-up rows on which an exported file is compared with its detector, which stores no data."""

import numpy as np
import torch
from torch import Tensor

from mlnood.detector import ScoreModule
from mlnood.schema import Concept

ROWS = 256


def probe_rows(module: ScoreModule) -> dict[str, Tensor]:
    """Valid rows, from unsure to sure ones, with the features of calibration rows if it has any."""
    random, fitted = np.random.default_rng(0), module.fitted
    concepts = {concept.name: concept for concept in fitted.door.layout.concepts}
    rows = {}
    for name, blank in fitted.input_columns.items():
        shape = ROWS, *blank.shape[1:]
        scale = np.geomspace(0.1, 30, ROWS).reshape(-1, *[1] * (blank.ndim - 1))
        values = torch.from_numpy(scale * random.standard_normal(shape))
        concept = concepts.get(name.removesuffix("_probs"))
        if name == "features" and (known := fitted.calibration.features) is not None:
            values = known[random.integers(len(known), size=ROWS)]
        elif name.endswith("_probs"):
            has_value_axis = concept is not None and blank.ndim > 1 + len(concept.shape)
            values = values.softmax(-1) if has_value_axis else values.sigmoid()
        elif name.endswith("_std"):
            values = values.abs()
        elif blank.dtype == torch.bool:
            values = values > 0
        elif concept is not None:
            values = torch.from_numpy(random.choice(_codes(concept), shape))
        rows[name] = values.to(blank.dtype)
    return rows


def _codes(concept: Concept) -> list[int]:
    """The numbers that stand for its values: themselves if any are numbers, or their indices."""
    numbers = [value for value in concept.values if type(value) is int]
    return numbers or list(range(len(concept.values)))
