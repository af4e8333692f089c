"""What the commands that read images share."""

import argparse
from typing import TYPE_CHECKING

from mlnood.cli.common import say
from mlnood.errors import SettingError

if TYPE_CHECKING:
    import torch

    from mlnood.nn import ImageFiles


def add_image_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--labels", metavar="TABLE", help="a column `file`, and one for each labelled concept")
    add("--batch-size", metavar="N", type=int, default=32, help="(default: %(default)s)")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def chosen_device(args: argparse.Namespace) -> "torch.device":
    import torch

    name = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises each of these
        raise SettingError(f"cannot use device '{name}': {str(error).splitlines()[0]}") from error


def say_skipped(files: "ImageFiles") -> None:
    if files.skipped:
        say(f"Skipped files that are not images: {len(files.skipped):,}, as {files.skipped[0]}.")
