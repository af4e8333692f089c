"""Pictures as people keep them: in folders by class, or listed in a table of labels."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from mlnood.data import Table, load
from mlnood.data.layout import index_of
from mlnood.display import listing
from mlnood.errors import DataError, FileError, did_you_mean
from mlnood.files import PathLike
from mlnood.logic import Rules
from mlnood.nn.heads import choose_target, predicted_by
from mlnood.nn.labels import concept_labels, is_labelled, read_labels
from mlnood.schema import Concept, Number

# Listed, since Pillow would hand some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "PPM", "BMP", "GIF", "TIFF", "WEBP")
_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".ppm", ".pgm", ".pbm", ".pnm", ".bmp", ".gif"}
_SUFFIXES |= {".tif", ".tiff", ".webp"}
_FILE_COLUMNS = ("file", "filename", "file_name", "path", "image")


def read_image(path: PathLike) -> Image.Image:
    """The picture as a viewer shows it: upright, in 8-bit RGB, and on white if transparent."""
    try:
        with Image.open(path, formats=_FORMATS) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith(("I", "F")):  # converting these would clip them at 255
            levels = np.asarray(image)
            white = 1 if image.mode == "F" else 65535
            if not 0 <= levels.min() <= levels.max() <= white:
                raise ValueError(f"its values are not all between 0 and {white}")
            image = Image.fromarray((levels * (255 / white)).round().astype(np.uint8))
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image.convert("RGB")
    except Image.UnidentifiedImageError:
        raise FileError(f"{path} is damaged, or not one of {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FileError(f"cannot read the image {path}: {cause}") from error


class ImageFiles:
    """Image files, indexed like an array and read only then. `train` and `collect` take them.

    `source` is files and folders. Folders are searched in name order, past hidden entries;
    what else they hold is listed in `skipped`. `prepare` turns a picture into one input.
    """

    def __init__(
        self, source: PathLike | Sequence[PathLike], prepare: Callable[[Image.Image], Tensor]
    ) -> None:
        self.prepare = prepare
        self.paths: list[Path] = []
        self.skipped: list[Path] = []
        sources = [source] if isinstance(source, str | os.PathLike) else source
        for path in map(Path, sources):
            if path.is_file():
                self.paths.append(path)
                continue
            before = len(self.paths)
            for file in _walk(path, ()):
                if file.suffix.lower() in _SUFFIXES:
                    self.paths.append(file)
                else:
                    self.skipped.append(file)
            if len(self.paths) == before:
                raise FileError(f"{path} holds no images ({', '.join(_FORMATS)})")

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Any) -> Tensor:
        """A batch, by a slice or indices."""
        paths = self.paths[rows] if isinstance(rows, slice) else [self.paths[row] for row in rows]
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            inputs = list(threads.map(lambda path: self.prepare(read_image(path)), paths))
        for path, each in zip(paths, inputs, strict=True):
            if each.shape != inputs[0].shape:
                raise DataError(f"{path} and {paths[0]} differ in size even once prepared")
        return torch.stack(inputs)

    def folder_labels(self, concept: Concept) -> dict[str, np.ndarray]:
        """Labels from the first folders in which the paths differ: value names, or numbers."""
        paths = [Path(os.path.abspath(path)) for path in self.paths]  # noqa: PTH100 (keeps links)
        root = Path(os.path.commonpath([path.parent for path in paths]))
        indices = []
        for path in paths:
            name, *inside = path.parts[len(root.parts) :]
            index = index_of(name, concept) if inside else None
            if index is None:
                values = [str(value) for value in concept.values]
                raise DataError(
                    f"{root / name} is not a folder named after a value of {concept.name} "
                    f"({listing(values)}); give one folder for each value, or a table of labels"
                    + did_you_mean(name.casefold(), values)
                )
            indices.append(index)
        return {f"{concept.name}_labels": _label_texts(concept, np.array(indices))}


def labelled_images(
    rules: Rules,
    folder: PathLike,
    prepare: Callable[[Image.Image], Tensor],
    labels: PathLike | None = None,
    target: str | None = None,
) -> tuple[ImageFiles, dict[str, np.ndarray]]:
    """The pair (images, labels): from sub-folders named after `target`'s values, or from a table.

    The table has a column `file`, relative to `folder`, and one for each labelled name.
    GTSRB's own columns, `Filename` and `ClassId`, are understood.
    """
    main = choose_target(rules, target)
    if labels is None:
        if isinstance(main, Number):
            raise DataError(
                f"folders cannot label the number '{main.name}': give a table of labels"
            )
        images = ImageFiles(folder, prepare)
        return images, images.folder_labels(main)
    table = load(labels)
    found = {}
    for each in predicted_by(rules):
        if isinstance(each, Concept) and each == main and "classid" in table:
            column = concept_labels(table, each, "classid")
        else:
            column = read_labels(table, each)
        if is_labelled(column).any():
            values = column.numpy()
            found[f"{each.name}_labels"] = (
                _label_texts(each, values) if isinstance(each, Concept) else values
            )
    if not found:
        names = listing(each.name for each in predicted_by(rules))
        raise DataError(f"{labels} labels none of the concepts ({names}); it has {listing(table)}")
    return ImageFiles(_paths_in(table, Path(folder), labels), prepare), found


def _paths_in(table: Table, folder: Path, table_path: PathLike) -> list[Path]:
    columns = [name for name in _FILE_COLUMNS if name in table]
    if not columns:
        raise DataError(
            f"{table_path} needs a column 'file' of image paths; it has {listing(table)}"
        )
    paths = []
    for row, cell in enumerate(table[columns[0]].tolist()):
        name = str(cell).strip().replace("\\", "/")
        # macOS stores an accent as a character of its own, where other systems do not.
        forms = folder / name, folder / normalize("NFC", name), folder / normalize("NFD", name)
        if (path := next(filter(os.path.isfile, forms), None)) is None:
            raise FileError(f"{table.place(row)}: there is no file {forms[0]}")
        paths.append(path)
    return paths


def _label_texts(concept: Concept, indices: np.ndarray) -> np.ndarray:
    """As text, the one form in which a value is never taken for an index. Unknown is empty."""
    return np.array([*map(str, concept.values), ""])[indices]


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Every visible file. Links to folders are followed, except back to one above."""
    try:
        real = folder.resolve()
        if real in above:
            return
        with os.scandir(folder) as scan:
            entries = sorted((entry.name, entry.is_dir()) for entry in scan)
    except OSError as error:
        raise FileError(f"cannot read {folder}: {error.strerror}") from error
    for name, is_folder in entries:
        if name.startswith((".", "__MACOSX")):
            continue
        if is_folder:
            yield from _walk(folder / name, (*above, real))
        else:
            yield folder / name
