"""Pictures as people keep them: in folders by class, or listed in a table of labels."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mlnood.data import Table, load
from mlnood.data.layout import index_of
from mlnood.display import listing
from mlnood.errors import DataError, FileError, did_you_mean
from mlnood.files import PathLike
from mlnood.logic import Rules
from mlnood.nn.decoding import (
    FORMATS,
    SUFFIXES,
    bits_filled,
    check_bits,
    is_16_bit_file,
    read_image,
)
from mlnood.nn.heads import choose_target, given_names, predicted_by
from mlnood.nn.labels import concept_labels, is_labelled, read_labels
from mlnood.schema import Concept, Number

_FILE_COLUMNS = ("file", "filename", "file_name", "path", "image")


class ImageFiles:
    """Image files, indexed like an array and read only then. `train` and `collect` take them.

    `source` is files and folders. Folders are searched in name order, past hidden entries;
    what else they hold is listed in `skipped`. `prepare` turns a picture into one input.
    `bits` is as for `read_image`, and by default holds the brightest value in any of the files.
    """

    def __init__(
        self,
        source: PathLike | Sequence[PathLike],
        prepare: Callable[[Image.Image], Tensor],
        bits: int | None = None,
    ) -> None:
        check_bits(bits)
        self._stated_bits = bits
        self.prepare = prepare
        self.paths: list[Path] = []
        self.skipped: list[Path] = []
        sources = [source] if isinstance(source, str | os.PathLike) else source
        for path in map(Path, sources):
            if path.is_file():
                self.paths.append(path)
                continue
            files = list(_walk(path, ()))
            images = [file for file in files if file.suffix.lower() in SUFFIXES]
            if not images:
                others = f", only files such as {files[0].name}" if files else ""
                raise FileError(f"{path} holds no images ({', '.join(FORMATS)}){others}")
            self.paths += images
            self.skipped += [file for file in files if file.suffix.lower() not in SUFFIXES]

    def __len__(self) -> int:
        return len(self.paths)

    @cached_property
    def bits(self) -> int | None:
        """The one scale of all the 16-bit files; None if there are none."""
        if self._stated_bits is not None:
            return self._stated_bits
        most = None
        for path in filter(is_16_bit_file, self.paths):
            most = max(most or 0, bits_filled(path))
            if most == 16:
                break
        return most

    def on_scale(self, bits: int | None) -> "ImageFiles":
        """The same files on the scale that a network learned from, unless another was stated."""
        if bits is None or self._stated_bits is not None:
            return self
        same = copy.copy(self)
        same.bits = bits
        return same

    def __getitem__(self, rows: Any) -> Tensor:
        """A batch, by a slice or indices."""
        paths = self.paths[rows] if isinstance(rows, slice) else [self.paths[row] for row in rows]
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            inputs = list(threads.map(self._input, paths, repeat(self.bits)))
        for path, each in zip(paths, inputs, strict=True):
            if each.shape != inputs[0].shape:
                raise DataError(f"{path} and {paths[0]} differ in size even once prepared")
        return torch.stack(inputs)

    def _input(self, path: Path, bits: int | None) -> Tensor:
        image = read_image(path, bits)
        try:
            return self.prepare(image)
        except DataError as error:  # from a measurement
            raise DataError(f"{path}: {error}") from error
        except Exception as error:  # in the user's own code, whose traceback they will want
            error.add_note(f"The picture was {path}.")
            raise

    def has_folders_for(self, concept: Concept) -> bool:
        """Whether the folders that `folder_labels` reads are meant as the concept's labels.

        One that is named after a value shows it. Mere numbers, which may as well be days or
        batches, show it only if every one is a value's index.
        """
        _, places = self._places()
        folders = {parts[0] for parts in places if len(parts) > 1}
        known = {name for name in folders if index_of(name, concept) is not None}
        numbers = set(filter(str.isdecimal, folders))
        if known - numbers:
            return True
        return bool(numbers) and numbers == known

    def _places(self) -> tuple[Path, list[tuple[str, ...]]]:
        """The deepest folder that holds all the files, and each one's path from there."""
        paths = [Path(os.path.abspath(path)) for path in self.paths]  # noqa: PTH100 (keeps links)
        root = Path(os.path.commonpath([path.parent for path in paths]))
        return root, [path.parts[len(root.parts) :] for path in paths]

    def folder_labels(self, concept: Concept) -> dict[str, np.ndarray]:
        """Labels from the first folders in which the paths differ: value names, or numbers."""
        root, places = self._places()
        values = [str(value) for value in concept.values]
        remedy = (
            f"a value of {concept.name} ({listing(values)}); "
            "give one folder for each value, or a table of labels"
        )
        indices = []
        for name, *inside in places:
            if not inside:
                raise DataError(f"{name} lies in {root}, not in a sub-folder named after {remedy}")
            index = index_of(name, concept)
            if index is None:
                hint = did_you_mean(name.casefold(), values)
                raise DataError(f"{root / name} is not a folder named after {remedy}{hint}")
            indices.append(index)
        return {f"{concept.name}_labels": _label_texts(concept, np.array(indices))}


def labelled_images(
    rules: Rules,
    folder: PathLike,
    prepare: Callable[[Image.Image], Tensor],
    labels: PathLike | None = None,
    target: str | None = None,
    bits: int | None = None,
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
        images = ImageFiles(folder, prepare, bits)
        return images, images.folder_labels(main)
    paths, found, _ = read_listing(rules, folder, labels, target)
    if not found:
        raise DataError(f"{labels} holds only given facts, and labels none of the concepts")
    return ImageFiles(paths, prepare, bits), found


def read_listing(
    rules: Rules, folder: PathLike, labels: PathLike, target: str | None
) -> tuple[list[Path], dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The pictures that a table of labels lists, their labels, and their given facts."""
    main, table = choose_target(rules, target), load(labels)
    facts = {name: np.asarray(table[name]) for name in sorted(given_names(rules)) if name in table}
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
    if not (found or facts):
        names = listing(each.name for each in predicted_by(rules))
        raise DataError(f"{labels} labels none of the concepts ({names}); it has {listing(table)}")
    return _paths_in(table, Path(folder), labels), found, facts


def images_and_any_labels(
    rules: Rules,
    folder: PathLike,
    prepare: Callable[[Image.Image], Tensor],
    labels: PathLike | None = None,
    target: str | None = None,
    bits: int | None = None,
) -> tuple[ImageFiles, dict[str, np.ndarray]]:
    """As `labelled_images`, but with no table and no folder named after a value, no labels."""
    if labels is not None:
        return labelled_images(rules, folder, prepare, labels, target, bits)
    images, main = ImageFiles(folder, prepare, bits), choose_target(rules, target)
    if isinstance(main, Concept) and images.has_folders_for(main):
        return images, images.folder_labels(main)
    return images, {}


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
