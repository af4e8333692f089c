"""How many consecutive rows say as much as one independent row.

The frames of a video come in runs that resemble each other. A test that took each frame for a new
observation would find drift in any short clip.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from mlnood.data import Evidence
from mlnood.detector.copies import content
from mlnood.detector.door import Door

LONGEST_RUN = 128  # rows; likeness that lasts longer is taken for a change in the stream
SKETCH_WIDTH = 16
_LAGS = np.array([1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96])
_FEWEST_RUNS = 6
_WEAKEST = 0.15  # correlation of neighbouring rows; a slow drift gives less than this


def sketch(evidence: Evidence, door: Door) -> Tensor:
    """Each row's content in a few numbers, on the CPU. Similar rows have similar sketches."""
    cells = content(door.appearance(evidence), door.layout)
    if cells is None:
        cells = torch.stack(list(evidence.scores.values()), dim=1).float()
    cells = cells.detach().nan_to_num(0, 0, 0).clamp(-1e9, 1e9).cpu()
    return cells @ _projection(cells.shape[1])


@lru_cache(maxsize=8)
def _projection(width: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).standard_normal((width, SKETCH_WIDTH), "f4"))


def run_length(sketches: Tensor) -> float:
    """Of rows in their order of arrival. It is 1 for independent rows."""
    points = sketches.numpy()
    one_run = float(min(len(points), LONGEST_RUN))
    if (points == points[0]).all():
        return one_run
    centred = points - points.mean(0)
    # At unit length, no single wild row can hide the likeness of the others.
    lengths = np.linalg.norm(centred, axis=1, keepdims=True)
    measured = correlation_time(centred / lengths.clip(1e-30))
    # Rows that hold only a few runs make them look shorter than they are.
    return one_run if measured > max(1, len(points) / _FEWEST_RUNS) else measured


def correlation_time(points: np.ndarray) -> float:
    """1 + 2 Σ of the autocorrelations of (rows, width) points, from their variogram.

    The variogram compares rows with each other and never with a mean. So rows that have all moved
    the same way, which is drift, do not pass for one long run.
    """
    farthest = min(LONGEST_RUN, len(points) // 2)
    if farthest < 2:
        return 1.0
    lags = np.append(_LAGS[farthest > _LAGS], farthest)
    variogram = np.array([np.square(points[lag:] - points[:-lag]).sum(1).mean() for lag in lags])
    if not variogram[-1] > 0:
        return 1.0
    correlations = (1 - variogram / variogram[-1]).clip(0)
    if correlations[0] < max(_WEAKEST, min(2 / len(points) ** 0.5, 0.5)):
        return 1.0
    return 1 + 2 * float(np.interp(np.arange(1, farthest), lags, correlations).sum())
