"""Drawing simple traffic signs, possible and impossible, as a poor camera would see them."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from mlnood.nn import jitter

_CANVAS = 256  # drawn large and then shrunk, for smooth edges


class Sign(NamedTuple):
    symbol: str
    color: str
    shape: str


PAINTS = {"red": "#cd1e28", "blue": "#1455c8", "yellow": "#f5c314"}
SHAPES = {  # corners, rotation, radius
    "circle": (64, 0, 98),
    "triangle": (3, 0, 128),
    "inverse_triangle": (3, 180, 128),
    "square": (4, 0, 128),
    "diamond": (4, 45, 116),
    "octagon": (8, 0, 116),
}
_OFFSETS = {"triangle": 22, "inverse_triangle": -22}  # downwards, so that they look centred
ORDINARY = [
    Sign("stop", "red", "octagon"),
    Sign("no_entry", "red", "circle"),
    Sign("speed_limit", "red", "circle"),
    Sign("danger", "red", "triangle"),
    Sign("give_way", "red", "inverse_triangle"),
    Sign("ahead_only", "blue", "circle"),
    Sign("parking", "blue", "square"),
    Sign("hospital", "blue", "square"),
    Sign("crossing", "yellow", "diamond"),
]
_LETTERS = {"stop": "STOP", "speed_limit": "50", "danger": "!", "parking": "P", "hospital": "H"}
_ARROW = [(0, -66), (44, -10), (15, -10), (15, 62), (-15, 62), (-15, -10), (-44, -10)]

OUTLIERS: dict[str, Sequence[Sign | None]] = {
    "wrong_color": [s._replace(color=c) for s in ORDINARY for c in PAINTS if c != s.color],
    "wrong_shape": [
        sign._replace(shape=shape)
        for sign in ORDINARY
        for shape in ("circle", "square", "diamond")
        # Give way has no symbol, so in another shape it is no longer that sign.
        if shape != sign.shape and sign.symbol != "give_way"
    ],
    "unknown_symbol": [s._replace(symbol=text) for s in ORDINARY for text in "?&%Z"],
    "no_sign": [None],
}


def photograph(signs: Sequence[Sign | None], count: int, size: int = 32) -> tuple[Tensor, Tensor]:
    """`count` images (n, 3, size, size) of uint8 that cycle through `signs`, and which each shows.

    `size` is a power of two, up to 128.
    """
    shown = torch.arange(count) % len(signs)
    drawings = torch.stack([_drawing(sign, size) for sign in signs])
    return torch.cat([_scene(drawings[rows]) for rows in shown.split(256)]), shown


def _scene(drawings: Tensor) -> Tensor:
    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(len(drawings), *shape).uniform_(low, high)

    paint = avg_pool2d(jitter(drawings, 0.12), 2)
    blotches = uniform(0.2, 0.7, 1, 5, 5) + uniform(-0.12, 0.12, 3, 5, 5)
    background = interpolate(blotches, paint.shape[-1], mode="bicubic")
    scene = paint[:, :3] + (1 - paint[:, 3:]) * background
    light = uniform(0.6, 1.05, 1, 1, 1) * uniform(0.9, 1.1, 3, 1, 1)
    noise = uniform(0, 0.05, 1, 1, 1) * torch.randn_like(scene)
    return (255 * (light * scene + noise)).clamp(0, 255).byte()


@cache
def _drawing(sign: Sign | None, size: int) -> Tensor:
    """Colour premultiplied by opacity, and opacity, at twice the photograph's size."""
    image, middle = Image.new("RGBA", (_CANVAS, _CANVAS)), _CANVAS // 2
    if sign is not None:
        pen = ImageDraw.Draw(image)
        corners, rotation, radius = SHAPES[sign.shape]
        centre = middle, middle + _OFFSETS.get(sign.shape, 0)
        ringed = sign.symbol in ("speed_limit", "danger", "give_way")
        layers = [(1, "white"), (0.92, PAINTS[sign.color])]
        if ringed:
            layers.append((0.62, "white"))
        for scale, fill in layers:
            pen.regular_polygon((*centre, scale * radius), corners, rotation, fill)
        _symbol(pen, sign, centre, "black" if ringed or sign.symbol == "crossing" else "white")
    pixels = np.array(image.convert("RGBa").reduce(_CANVAS // (2 * size)))
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255


def _symbol(pen: ImageDraw.ImageDraw, sign: Sign, centre: tuple[int, int], ink: str) -> None:
    x, y = centre
    if sign.symbol == "ahead_only":
        pen.polygon([(x + dx, y + dy) for dx, dy in _ARROW], ink)
    elif sign.symbol in ("no_entry", "crossing"):
        pen.rectangle((x - 62, y - 14, x + 62, y + 14), ink)
        if sign.symbol == "crossing":
            pen.rectangle((x - 14, y - 62, x + 14, y + 62), ink)
    elif sign.symbol != "give_way":
        text = _LETTERS.get(sign.symbol, sign.symbol)
        font = ImageFont.load_default(_font_size(sign, text))
        pen.text((x, y), text, ink, font, "mm", stroke_width=3)


def _font_size(sign: Sign, text: str) -> int:
    if text == "STOP":
        return 64
    is_cramped = len(text) > 1 or "triangle" in sign.shape or sign.symbol == "danger"
    return 80 if is_cramped else 150
