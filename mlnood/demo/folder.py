"""The folder that the demo writes into."""

from collections.abc import Iterable
from pathlib import Path

from PIL import Image
from torch import Tensor

from mlnood.errors import FileError
from mlnood.files import atomic

_MARK = ".mlnood-demo"  # the file by which the demo knows its own folder


def claim(folder: Path, sub_folders: Iterable[str] = ()) -> Path:
    """Make the folder, which must be new, empty or the demo's own: train.npz is a common name."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / _MARK).exists() and any(folder.iterdir()):
            raise FileError(f"{folder} already holds other files; choose a new folder with -o")
        (folder / _MARK).touch()
        for name in sub_folders:
            (folder / name).mkdir(exist_ok=True)
    except OSError as error:
        raise FileError(f"cannot write in {folder}: {error.strerror}") from error
    return folder


def save_image(image: Tensor, path: Path) -> None:
    with atomic(path) as scratch:
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(scratch)
