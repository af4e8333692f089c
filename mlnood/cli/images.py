"""What the commands that read images share."""

import argparse
import os
import runpy
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlnood.cli.common import say
from mlnood.display import counted, listing, printable, table, to_json
from mlnood.errors import FileError, SettingError, did_you_mean
from mlnood.files import PathLike, check_outputs

if TYPE_CHECKING:
    import torch

    from mlnood import Rules
    from mlnood.detector import Detector
    from mlnood.nn import ConceptNetwork, ImageFiles
    from mlnood.nn.learning import Lesson
    from mlnood.nn.measurements import Measure

_MAX_EXPLAINED = 5  # images; more get one line each


def add_image_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--measure", metavar="FILE.py:FUNCTION", help="your code, from a picture to the numbers")
    add("--bits", metavar="N", type=int, help="that the camera fills in 16-bit files, such as 12")
    add("--batch-size", metavar="N", type=int, default=32, help="(default: %(default)s)")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def add_labels(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--labels", metavar="TABLE", help="a column `file`, and one for each label or given fact")
    add("--target", metavar="CONCEPT", help="what sub-folders name (default: most values)")


def add_word_options(parser: argparse.ArgumentParser, other_backbones: str = "") -> None:
    add = parser.add_argument
    add("--prompts", metavar="FILE", help="a TOML file of concepts' words, regions and examples")
    add(
        "--backbone",
        metavar="NAME",
        help=f"a Hugging Face model or its folder (default: SigLIP's base model){other_backbones}",
    )
    add(
        "--precision",
        choices=["auto", "float32"],
        help="of a frozen backbone (default: auto, which is bfloat16 if the CPU has it)",
    )


def add_outliers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--outliers", metavar="FOLDER", help="auxiliary outliers, for a concept such as is_sign"
    )


def check_exist(paths: Iterable[str | None]) -> None:
    """At once, so that a mistyped name need not wait for a vision model to load."""
    for path in filter(None, paths):
        if not os.path.exists(path):  # noqa: PTH110 (pathlib raises for a very long name)
            raise FileError(f"there is no image or folder {path}")


def word_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `from_words` that the command line gives."""
    options = {
        "model": args.backbone,
        "precision": args.precision,
        "target": args.target,
        "measure": _measure(args.measure),
    }
    return {name: value for name, value in options.items() if value is not None}


def load_network(path: PathLike, args: argparse.Namespace) -> "ConceptNetwork":
    from mlnood.nn import ConceptNetwork

    device = chosen_device(args)
    return ConceptNetwork.load(path, _measure(args.measure)).to(device)


def _measure(option: str | None) -> "Measure | None":
    if option is None:
        return None
    file, _, name = option.rpartition(":")
    if not file or not name.isidentifier():
        raise SettingError(f"--measure takes FILE.py:FUNCTION, not {option}")
    if not Path(file).is_file():
        raise FileError(f"there is no file {file}")
    functions = {key: value for key, value in runpy.run_path(file).items() if callable(value)}
    if name not in functions:
        raise SettingError(f"{file} has no function '{name}'{did_you_mean(name, functions)}")
    return functions[name]


def chosen_device(args: argparse.Namespace) -> "torch.device":
    import torch

    name = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each of these
        raise SettingError(f"cannot use device '{name}': {str(error).splitlines()[0]}") from error


def lesson(args: argparse.Namespace, rules: "Rules", outputs: list[PathLike]) -> "Lesson":
    """The pictures of `args`, once the vision model has seen them."""
    from mlnood.nn.images import ImageFiles, images_and_any_labels
    from mlnood.nn.learning import Lesson
    from mlnood.nn.words import Words

    device = chosen_device(args)
    words = Words(rules, args.prompts, **word_options(args))
    words.viewer.to(device)
    prepare = words.blank_network().prepare
    images, labels = images_and_any_labels(
        rules, args.images, prepare, args.labels, args.target, args.bits
    )
    outliers = None if args.outliers is None else ImageFiles(args.outliers, prepare, args.bits)
    for files in filter(None, (images, outliers)):
        check_outputs(outputs, files.paths)
        say_how_read(files)
    say(_how_labelled(images, labels, args.labels, words.target.name))
    return Lesson(words, images, labels, outliers, args.batch_size)


def _how_labelled(
    images: "ImageFiles", labels: dict[str, Any], labels_file: str | None, target: str
) -> str:
    """So that a misnamed column or folder, which gives no labels or wrong ones, is noticed."""
    if labels_file is not None:
        return f"{labels_file} labels {listing(name.removesuffix('_labels') for name in labels)}."
    if not labels:
        return f"There are no labels (sub-folders by {target}), so concepts come from words alone."
    first = labels[f"{target}_labels"][0]
    return f"The sub-folders are labels of {target}, so that {images.paths[0]} is '{first}'."


def say_how_read(files: "ImageFiles") -> None:
    from mlnood.nn.decoding import FORMATS

    if files.skipped:
        skipped = f"{counted(len(files.skipped), 'file')}, such as {files.skipped[0]}"
        say(f"Skipped {skipped}. Images may be {', '.join(FORMATS)}.")
    if files.bits not in (None, 16):
        say(f"Reading 16-bit files as holding {files.bits} bits; --bits says otherwise.")


def file_names(files: "ImageFiles") -> list[str]:
    return [str(path).encode(errors="backslashreplace").decode() for path in files.paths]


def print_verdicts(
    args: argparse.Namespace, detector: "Detector", outputs: dict[str, Any], files: list[str]
) -> None:
    print(printable(_verdicts(args, detector, outputs, files)))


def _verdicts(
    args: argparse.Namespace, detector: "Detector", outputs: dict[str, Any], files: list[str]
) -> str:
    flags = detector.predict(outputs, args.alpha).tolist()
    rows = list(zip(files, flags, detector.explain(outputs), strict=True))
    if args.json:
        return to_json([{"file": f, "outlier": flag, **why.to_dict()} for f, flag, why in rows])
    if len(rows) <= _MAX_EXPLAINED:
        paragraphs = []
        for file, flag, why in rows:
            verdict = "OUTLIER" if flag else "not an outlier"
            explanation = str(why).removeprefix(f"Row {why.row}: ")  # the file names it
            paragraphs.append(f"{file}: {verdict} at alpha = {args.alpha:g}\n{explanation}")
        return "\n\n".join(paragraphs)
    lines = [
        {
            "file": file,
            "score": why.score,
            "p_value": why.p_value,
            "outlier": flag,
            "why": why.reason if flag else None,
        }
        for file, flag, why in rows
    ]
    return table(lines)
