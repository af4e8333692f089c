"""From boxes as detectors and labelling tools give them to `Scenes`."""

import glob
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import isnan, nan
from numbers import Real
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from torch import Tensor

from mlnood.data.boxes import CLASS, CORNERS, Classes
from mlnood.data.loading import as_table
from mlnood.data.scenes import Scenes
from mlnood.data.table import Table
from mlnood.errors import DataError, Error, FileError, SettingError
from mlnood.files import PathLike, read_text

Names = Sequence[str] | Mapping[int, str] | None
Box = tuple[Any, float, float, float, float, float]  # class, score and corners

_COCO_KEYS = {"images", "annotations"}
_PICTURES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".avif"}
_OF_BOXES = {".xml", ".txt", ".json", ".jsonl", ".csv", ".tsv", ".parquet"}
_NAMES_FILE = "classes.txt"  # where labelling tools list the classes of a YOLO folder


def detections(source: Any, *, names: Names = None, annotations: Any = None) -> Scenes:
    """Images with their boxes, for rules that declare `domain box: detections`.

    source: a table with a line for each box, in memory or in files; COCO JSON; a folder of YOLO
        text files or of Pascal VOC XML; or a dictionary of boxes, labels and scores for each image.
    names: the classes' names by their numbers, for the formats that give only numbers.
    annotations: for COCO results, the COCO file that lists the images and the classes.
    """
    if isinstance(source, Scenes):
        return source
    if source is None or isinstance(source, Real | Tensor | np.ndarray):
        raise DataError(
            "boxes must be a table with the columns image, x1, y1, x2 and y2, a path, or a "
            f"dictionary of boxes, labels and scores for each image, not {type(source).__name__}"
        )
    lines = _Lines(names)
    paths = source if isinstance(source, list | tuple) else [source]
    if paths and all(map(_is_path, paths)):
        source = _opened(paths, lines)
    if _is_coco(source) or (isinstance(source, list | tuple) and not source):
        _read_coco(source, annotations, lines)
    elif annotations is not None:
        raise SettingError("annotations= is only for COCO results")
    elif _is_list_with(source, "boxes"):
        _read_dictionaries(source, lines)
    elif _is_list_with(source, "image"):
        keys = dict.fromkeys(key for line in source for key in line)
        source = {key: [line.get(key) for line in source] for key in keys}
    if lines.lines:
        return lines.scenes()
    if names is not None:
        raise SettingError("names= is not for a table; put the names in its column")
    return Scenes.of(as_table(source))


class _Lines:
    """Gathers a format's boxes, image by image, as the lines of a table."""

    def __init__(self, names: Names) -> None:
        self.names: dict[int, str] | None = None
        if names is not None:
            with _reading("names=", "a list of names, or a mapping from numbers to names"):
                if isinstance(names, str):
                    raise TypeError("it is one text")
                pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
                self.names = {int(number): name for number, name in pairs}
        self.unnamed: Classes = "indices"
        self.lines: list[tuple[Any, ...]] = []
        self.sizes: dict[Any, tuple[float, float] | None] = {}
        self.paths: list[Path] = []

    def add(self, image: Any, boxes: list[Box], size: tuple[float, float] | None = None) -> None:
        if image in self.sizes:
            raise DataError(f"image {image!r} is listed twice")
        self.sizes[image] = size
        for kind, *numbers in boxes:
            if all(map(isnan, numbers[1:])):  # which a table would take for the lack of a box
                raise DataError(f"image {image!r}: a box has corners that are not finite")
            self.lines.append((image, self._named(image, kind), *numbers))
        if not boxes:
            self.lines.append((image, None, nan, nan, nan, nan, nan))

    def _named(self, image: Any, kind: Any) -> Any:
        if isinstance(kind, Real) and float(kind).is_integer():  # some detectors give floats
            kind = int(float(kind))
        if self.names is not None and kind in self.names:
            return self.names[kind]
        if self.names is not None and isinstance(kind, int):
            raise DataError(f"image {image!r}: the class {kind} has no name")
        return kind

    def scenes(self) -> Scenes:
        images, kinds, *numbers = zip(*self.lines, strict=True)
        columns: dict[str, Any] = {"image": np.array(images, object), CLASS: list(kinds)}
        columns |= dict(zip(("score", *CORNERS), map(np.array, numbers), strict=True))
        if any(self.sizes.values()):
            sizes = np.array([self.sizes[image] or (nan, nan) for image in images], float)
            columns["width"], columns["height"] = sizes.T
        are_numbers = any(isinstance(kind, int) for kind in kinds)
        scenes = Scenes.of(_Converted(columns), self.unnamed if are_numbers else "names")
        scenes.paths = self.paths
        return scenes


class _Converted(Table):
    """Its lines are none of the user's, so a message names the image instead."""

    def place(self, row: int) -> str:
        return f"image {self.stored(['image'])[0][row]!r}"


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_list_with(source: Any, key: str) -> bool:
    if not isinstance(source, list | tuple) or not source:
        return False
    return isinstance(source[0], Mapping) and key in source[0]


def _is_coco(source: Any) -> bool:
    return _is_list_with(source, "bbox") or (type(source) is dict and source.keys() >= _COCO_KEYS)


@contextmanager
def _reading(what: str, form: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise FileError(f"cannot read {what}: {error.strerror}") from error
    except KeyError as error:
        raise DataError(f"{what} is not {form}: it lacks {error}") from error
    except (ValueError, TypeError, AttributeError, SyntaxError, RecursionError) as error:
        raise DataError(f"{what} is not {form}: {error}") from error


def _opened(paths: Sequence[PathLike], lines: _Lines) -> Any:
    """What a JSON file of boxes holds, or else the paths. VOC and YOLO files go into `lines`."""
    found = [_of_yolo_data_set(path) or _files_in(path) for path in paths]
    if not all(found):
        return paths  # the reader of tables then says what is missing
    files = [file for each in found for file in each]
    suffixes = {file.suffix.lower() for file in files}
    data_files = [file for file in files if file.suffix.lower() not in _PICTURES]
    if len(data_files) == 1 and ".json" in suffixes:
        content = _json(data_files[0])
        if content == [] or _is_coco(content) or _is_list_with(content, "boxes"):
            lines.paths += data_files
            return content
    elif ".xml" in suffixes:
        _check_one_format(paths, found, ".xml")
        lines.paths += [file for file in files if file.suffix.lower() == ".xml"]
        for file in lines.paths:
            _read_voc(file, lines)
    elif ".txt" in suffixes and not suffixes & {".csv", ".parquet", ".jsonl"}:
        _check_one_format(paths, found, ".txt")
        _read_yolo(files, lines)
    return paths


def _check_one_format(paths: Sequence[PathLike], found: list[list[Path]], suffix: str) -> None:
    """A path that holds boxes in another format would be passed over in silence."""
    for path, files in zip(paths, found, strict=True):
        suffixes = {file.suffix.lower() for file in files if file.name != _NAMES_FILE}
        if suffix not in suffixes and suffixes & _OF_BOXES:
            raise DataError(f"{path} cannot be read together with boxes in {suffix} files")


def _of_yolo_data_set(path: PathLike) -> list[Path]:
    """The files of a data set that keeps `labels` and `images` side by side; or else none.

    `path` is its root, its folder `labels`, or a split in that. Pictures with no box have no text
    file, and are known only from `images`.
    """
    labels = Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (as below)
    if os.path.isdir(labels / "labels"):  # noqa: PTH112
        labels /= "labels"
    if not os.path.isdir(labels) or "labels" not in labels.parts[-2:]:  # noqa: PTH112
        return []
    split = "" if labels.name == "labels" else labels.name
    root = labels.parents[1] if split else labels.parent
    files = _files_in(labels)
    if not any(file.suffix.lower() == ".txt" for file in files):
        return []
    pictures = _files_in(root / "images" / split if (root / "images").is_dir() else path)
    files += [file for file in pictures if file.suffix.lower() in _PICTURES]
    return files + _files_in(root / _NAMES_FILE)


def _files_in(pattern: PathLike) -> list[Path]:
    """What a path, a folder or a glob names, but for hidden files."""
    given = os.path.expanduser(pattern)  # noqa: PTH111 (pathlib raises for an unknown user)
    if os.path.isfile(given):  # noqa: PTH113 (pathlib raises for a name that is too long)
        return [Path(given)]
    if os.path.isdir(given):  # noqa: PTH112
        given = os.path.join(glob.escape(given), "*")  # noqa: PTH118
    return sorted(filter(Path.is_file, map(Path, glob.glob(given, recursive=True))))  # noqa: PTH207


def _json(path: Path) -> Any:
    with _reading(str(path), "JSON"):
        return json.loads(path.read_bytes())


def _read_coco(source: Any, annotations: Any, lines: _Lines) -> None:
    """Annotations list their images and classes. Results are a bare list of boxes."""
    lines.unnamed = "ids"
    listed: Any = source if type(source) is dict else annotations
    if _is_path(listed):
        listed = _json(Path(listed))
    with _reading(str(lines.paths[0]) if lines.paths else "the data", "COCO"):
        images = {image["id"]: image for image in listed["images"]} if listed else {}
        if listed and lines.names is None:
            lines.names = {each["id"]: each["name"] for each in listed["categories"]}
        boxes: dict[Any, list[Box]] = {image: [] for image in images}
        for found in source["annotations"] if type(source) is dict else source:
            image = found["image_id"]
            if listed and image not in images:
                raise DataError(f"image {image!r} has a box, but is not among the listed images")
            with _reading(f"a box of image {image!r}", "[x, y, width, height] with a class"):
                x, y, width, height = map(float, found["bbox"])
                box = found["category_id"], float(found.get("score", 1)), x, y
            boxes.setdefault(image, []).append((*box, x + width, y + height))
        if not boxes:
            raise DataError("the data lists no image; for COCO results, pass annotations=")
        for image, own in boxes.items():
            about = images.get(image, {})
            size = (float(about["width"]), float(about["height"])) if "width" in about else None
            lines.add(about.get("file_name", image), own, size)


def _read_dictionaries(source: Sequence[Mapping[str, Any]], lines: _Lines) -> None:
    """As torchvision's detectors and transformers' post-processing return them, in corners."""

    def as_list(values: Any) -> list[Any]:
        return values.tolist() if isinstance(values, Tensor | np.ndarray) else list(values)

    for image, found in enumerate(source):
        with _reading(f"image {image}", "a dictionary of boxes, labels and scores"):
            corners = [map(float, box) for box in as_list(found["boxes"])]
            scores = as_list(found.get("scores", [1.0] * len(corners)))
            kinds = as_list(found["labels"])
            if any(isinstance(kind, list) for kind in kinds):
                raise ValueError("each box must have one label")
            if not len(corners) == len(scores) == len(kinds):
                raise ValueError("they differ in length")
            boxes: list[Box] = [
                (kind, float(score), x1, y1, x2, y2)
                for kind, score, (x1, y1, x2, y2) in zip(kinds, scores, corners, strict=True)
            ]
        lines.add(image, boxes)


def _read_voc(file: Path, lines: _Lines) -> None:
    """The parts of a person, which VOC nests inside it, are boxes of their own."""

    def field(element: ElementTree.Element, path: str) -> str:
        text = element.findtext(path)
        if text is None:
            raise KeyError(path)
        return text.strip()

    with _reading(str(file), "Pascal VOC XML"):
        root = ElementTree.fromstring(file.read_bytes())
        if root.tag != "annotation":
            raise KeyError("annotation")
        boxes: list[Box] = []
        for each in root.iter():
            if each.tag in ("object", "part"):
                tags = ("xmin", "ymin", "xmax", "ymax")
                x1, y1, x2, y2 = (float(field(each, f"bndbox/{tag}")) for tag in tags)
                boxes.append((field(each, "name"), 1.0, x1, y1, x2, y2))
        size = None
        if root.find("size") is not None:
            size = float(field(root, "size/width")), float(field(root, "size/height"))
    lines.add(file.stem, boxes, size)


def _read_yolo(files: list[Path], lines: _Lines) -> None:
    """A line is a class, a centre and a size as shares of the image, and perhaps a score."""
    texts = {}
    for file in files:
        if file.suffix.lower() == ".txt":
            lines.paths.append(file)
            texts[file] = read_text(file).splitlines()
    for file in [file for file in texts if file.name == _NAMES_FILE]:
        listed = dict(enumerate(name.strip() for name in texts.pop(file)))
        lines.names = lines.names or listed
    labelled = {file.stem for file in texts}
    for file in files:
        if file.suffix.lower() in _PICTURES and file.stem not in labelled:
            texts[file] = []  # a picture with no box needs no text file
    for file, text in sorted(texts.items(), key=lambda each: each[0].name):
        boxes: list[Box] = []
        for number, line in enumerate(text, 1):
            if line.strip():
                with _reading(f"{file}, line {number}", "a YOLO box"):
                    boxes.append(_yolo_box(line.split()))
        lines.add(file.stem, boxes)


def _yolo_box(words: list[str]) -> Box:
    if len(words) not in (5, 6):
        raise ValueError("expected a class, x, y, width, height and perhaps a score")
    kind, x, y, width, height, score = map(float, [*words, "1"][:6])
    if max(x, y, width, height) > 2:
        raise ValueError("its numbers must be shares of the image, not pixels")
    if not kind.is_integer():
        raise ValueError("its class must be a whole number")
    return int(kind), score, x - width / 2, y - height / 2, x + width / 2, y + height / 2
