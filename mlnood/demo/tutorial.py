"""The folder of pictures that docs/tutorial.md starts from."""

from pathlib import Path

import torch
from torch import Tensor

from mlnood.demo.folder import claim, save_image
from mlnood.demo.signs import Sign, photograph
from mlnood.display import printable
from mlnood.files import PathLike
from mlnood.nn.batches import seeded

GOOD = [
    Sign("stop", "red", "octagon"),
    Sign("no_entry", "red", "circle"),
    Sign("ahead_only", "blue", "circle"),
    Sign("parking", "blue", "square"),
]
NEW = {
    "1-stop": Sign("stop", "red", "octagon"),
    "2-parking": Sign("parking", "blue", "square"),
    "3-blue-stop": Sign("stop", "blue", "octagon"),
    "4-red-arrow": Sign("ahead_only", "red", "circle"),
    "5-crossing": Sign("crossing", "yellow", "diamond"),
    "6-no-sign": None,
}
_GOOD_PICTURES, _PIXELS = 100, 128


def draw_pictures(output: PathLike, seed: int = 0) -> None:
    """Write good/ and new/ into the folder `output`, and a sample of both as overview.jpg."""
    folder = claim(Path(output), ["good", "new"])
    with seeded(seed):
        good, _ = photograph(GOOD, _GOOD_PICTURES, _PIXELS)
        new, _ = photograph(list(NEW.values()), len(NEW), _PIXELS)
    for number, image in enumerate(good):
        save_image(image, folder / f"good/{number:03}.png")
    for name, image in zip(NEW, new, strict=True):
        save_image(image, folder / f"new/{name}.png")
    rows = [_side_by_side(good[: len(new)]), _side_by_side(new)]
    save_image(torch.cat(rows, dim=1), folder / "overview.jpg")
    print(printable(f"Drew {len(good)} good pictures and {len(new)} new ones in {folder}."))


def _side_by_side(images: Tensor) -> Tensor:
    framed = torch.nn.functional.pad(images, (3, 3, 3, 3), value=255)
    return torch.cat(list(framed), dim=2)
