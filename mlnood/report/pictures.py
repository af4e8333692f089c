"""Thumbnails of rows, from a column of pixels or of file paths."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from mlnood.data import Table
from mlnood.data.arrays import BLANKS, text
from mlnood.errors import DataError, FileError
from mlnood.files import PathLike
from mlnood.nn import read_image

_SIDE = 192  # pixels: twice the size on the page, for fine screens and print


class Thumbnail(NamedTuple):
    content: bytes  # a small image file
    format: str
    source: str = ""  # the path that it came from, if any


def thumbnails(rows: Table, column: str, root: PathLike) -> list[Thumbnail | None]:
    """One for each row; None where the cell of a path is empty."""
    cells = rows[column]
    if isinstance(cells, Tensor):
        return [thumbnail(Image.fromarray(each)) for each in _pixels(cells, column)]
    if np.ndim(cells) != 1:
        raise DataError(f"column '{column}' holds neither pixels nor one file path for each row")
    return [_from_file(rows, row, cell, root) for row, cell in enumerate(cells)]


def _from_file(rows: Table, row: int, cell: Any, root: PathLike) -> Thumbnail | None:
    name = text(cell)
    if name.casefold() in BLANKS:
        return None
    try:
        return thumbnail(read_image(Path(root, name.replace("\\", "/"))), source=name)
    except FileError as error:
        hint = "paths start from the current folder, or from --image-root (image_root=)"
        raise FileError(f"{rows.place(row)}: {error}; {hint}") from error


def _pixels(images: Tensor, column: str) -> np.ndarray:
    """Bytes, channels last. Values in neither 0..1 nor 0..255 are stretched to fill the range."""
    pixels = np.nan_to_num(images.float().numpy(force=True), posinf=0, neginf=0)
    if pixels.ndim == 4 and pixels.shape[3] not in (1, 3, 4):
        pixels = pixels.transpose(0, 2, 3, 1)
    if pixels.ndim == 3:
        pixels = pixels[..., None]
    if pixels.ndim != 4 or pixels.shape[3] not in (1, 3, 4) or not pixels.size:
        raise DataError(
            f"each row of column '{column}' has shape {tuple(images.shape[1:])}; an image is "
            "(height, width), with 1, 3 or 4 channels before or after, or the path of a file"
        )
    low, high = pixels.min(), pixels.max()
    if low >= 0 and high <= 255:
        low = 0
        high = 1 if high <= 1 else 255
    levels = ((pixels - low) * (255 / ((high - low) or 1))).round().astype(np.uint8)
    return levels[..., 0] if levels.shape[3] == 1 else levels


def thumbnail(image: Image.Image, source: str = "", side: int = _SIDE) -> Thumbnail:
    """Small images keep every pixel. Nothing else of the file, such as a location, is kept."""
    kind = "png" if max(image.size) <= 96 or image.mode == "RGBA" else "jpeg"
    image.thumbnail((side, side))
    image.info.clear()
    file = io.BytesIO()
    image.save(file, kind, quality=85)
    return Thumbnail(file.getvalue(), kind, source)
