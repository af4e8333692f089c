"""Explained scenes, each with its boxes laid out on its picture or on a blank one."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlnood.data import Scenes, carried
from mlnood.detector import ImageExplanation
from mlnood.files import PathLike
from mlnood.logic import Rules
from mlnood.mln.scenes.compiled import SceneRules
from mlnood.mln.scenes.wording import Wording
from mlnood.nn import read_image
from mlnood.nn.decoding import SUFFIXES
from mlnood.report.pictures import Thumbnail, thumbnail

_MOST_DRAWN = 100  # boxes of one image
_SIDE = 640  # pixels of a picture
_MARKED = 0.25  # of the image's highest blame; with doubtful boxes, nearly all have a little


class Box(NamedTuple):
    label: str
    about: str
    edges: list[float]  # left, top, right and bottom, as shares of the drawing
    is_blamed: bool
    is_doubtful: bool


class Drawing(NamedTuple):
    picture: Thumbnail | None
    aspect: float  # its width over its height
    boxes: list[Box]  # the most blamed come last, so that they lie on top
    left_out: int


def drawings(
    rules: Rules,
    scenes: Scenes,
    explanations: Sequence[ImageExplanation],
    column: str | None,
    root: PathLike,
) -> list[Drawing]:
    """Pictures are looked for under the images' names, unless a `column` holds their paths."""
    names = scenes.images if column is None else carried(scenes, [column])[column]
    return [
        _drawing(rules, scenes.take([row]), why, _picture_file(str(name), root))
        for row, (why, name) in enumerate(zip(explanations, names, strict=True))
    ]


def _drawing(rules: Rules, scene: Scenes, why: ImageExplanation, path: Path | None) -> Drawing:
    corners, score = scene.boxes.corners, scene.boxes.score
    picture = None if path is None else read_image(path)
    frame = _frame(scene, None if picture is None else picture.size)
    edges = (corners - np.tile(frame[0], 2)) / np.tile(frame[1], 2)

    blame = np.zeros(len(score))
    for term in why.causes:
        np.add.at(blame, term.boxes, term.contribution / max(len(term.boxes), 1))
    is_blamed = blame > _MARKED * blame.max(initial=0)
    drawn = np.lexsort([score, blame * is_blamed])[-_MOST_DRAWN:].tolist()
    words, boxes = Wording(SceneRules(rules).read(scene)), []
    for box in drawn:
        label = " ".join([str(box), *words.values(box)])
        is_doubtful = score[box] <= 0.5
        boxes.append(Box(label, words.box(box), edges[box].tolist(), is_blamed[box], is_doubtful))

    width, height = frame[1] if picture is None else picture.size
    small = None if picture is None else thumbnail(picture, side=_SIDE)
    return Drawing(small, float(width / height), boxes, len(blame) - len(drawn))


def _picture_file(name: str, root: PathLike) -> Path | None:
    """YOLO and Pascal VOC name an image without its suffix."""
    path = Path(root, name.replace("\\", "/"))
    candidates = [path] if path.suffix.lower() in SUFFIXES else []
    for suffix in sorted(SUFFIXES):
        candidates += [Path(f"{path}{suffix}"), Path(f"{path}{suffix.upper()}")]
    return next(filter(os.path.isfile, candidates), None)


def _frame(scene: Scenes, picture_size: tuple[int, int] | None) -> tuple[np.ndarray, np.ndarray]:
    """The drawing's top left corner and its size, in the units of the boxes."""
    origin, size = np.zeros(2), scene.boxes.size[0]
    are_shares = scene.boxes.corners.max(initial=0) < 2
    if are_shares or (size != 1).any():
        return origin, size
    if picture_size is not None:
        return origin, np.array(picture_size)
    points = scene.boxes.corners.reshape(-1, 2)
    margin = 0.1 * np.ptp(points, axis=0).max() or 1
    return points.min(0) - margin, np.ptp(points, axis=0) + 2 * margin
