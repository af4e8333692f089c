"""One picture file, as a viewer shows it."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from mlnood.checks import check_count
from mlnood.errors import FileError
from mlnood.files import PathLike

# Listed, since Pillow would hand some other formats to outside programs.
FORMATS = ("PNG", "JPEG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "AVIF")
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".ppm", ".pgm", ".pbm", ".pnm", ".bmp", ".gif"}
SUFFIXES |= {".tif", ".tiff", ".webp", ".avif"}

_SENSOR_BITS = (8, 10, 12, 14, 16)
_TO_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow's raw modes for 16-bit colour end in a byte order: big, little, or this machine's own.
_NOT_NATIVE = "16B" if sys.byteorder == "little" else "16L"
_OTHER_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": _NOT_NATIVE}


def read_image(path: PathLike, bits: int | None = None) -> Image.Image:
    """The picture upright, in 8-bit RGB, and on white if transparent.

    `bits` is how many of a 16-bit file's bits the camera fills: by default the fewest of 8, 10, 12,
    14 and 16 that hold this picture's values. `ImageFiles` finds one number for a whole data set.
    """
    check_bits(bits)
    with _named_errors(path):
        with _opened(path) as file:
            has_16_bits = _has_16_bits(file)
            image = _upright(file)
        if has_16_bits:
            image = _from_16_bits(path, image, bits)
        elif image.mode == "F":  # converting it would clip it at 255
            levels = _within(np.asarray(image), 1)
            image = Image.fromarray((levels * 255).round().astype(np.uint8))
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image.convert("RGB")


def check_bits(bits: int | None) -> None:
    if bits is not None:
        check_count("the number of bits", bits, at_least=8, at_most=16)


def is_16_bit_file(path: PathLike) -> bool:
    """From its header alone."""
    with _named_errors(path), _opened(path) as file:
        return _has_16_bits(file)


def bits_filled(path: PathLike) -> int:
    """Of a 16-bit file."""
    with _named_errors(path), _opened(path) as file:
        return _fewest_bits(_levels(path, _upright(file)))


@contextmanager
def _named_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise FileError(f"{path} is damaged, or not one of {', '.join(FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FileError(f"cannot read the image {path}: {cause}") from error


@contextmanager
def _opened(path: PathLike) -> Iterator[ImageFile.ImageFile]:
    # Given a path, Pillow maps a plain TIFF into memory, and mistakes the sides of a turned one.
    with Path(path).open("rb") as stream, Image.open(stream, formats=FORMATS) as file:
        yield file


def _upright(file: Image.Image) -> Image.Image:
    """Pillow's own `exif_transpose` writes the tags back, and fails on any that is mistyped."""
    file.load()  # this turns a TIFF, and takes its tag away
    turn = _TO_UPRIGHT.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    return file if turn is None else file.transpose(turn)


def _has_16_bits(file: ImageFile.ImageFile) -> bool:
    if file.mode.startswith("I"):
        return True
    is_colour = file.format in ("PNG", "TIFF") and file.mode in ("RGB", "RGBA")
    return is_colour and _raw_mode(file.tile[0]).startswith(("RGB;16", "RGBA;16", "RGBX;16"))


def _raw_mode(tile: Any) -> str:
    return str(tile.args if isinstance(tile.args, str) else tile.args[0])


def _from_16_bits(path: PathLike, image: Image.Image, bits: int | None) -> Image.Image:
    levels = _levels(path, image)
    white = 2 ** (bits or _fewest_bits(levels)) - 1
    if levels.max() > white:
        warnings.warn(f"{path} has values beyond {bits} bits, which show as white", stacklevel=3)
    scaled = Image.fromarray((levels.clip(max=white) * (255 / white)).round().astype(np.uint8))
    if image.mode == "RGBA":
        scaled.putalpha(image.getchannel("A"))
    return scaled


def _levels(path: PathLike, image: Image.Image) -> np.ndarray:
    """The whole values of a 16-bit file, of which `image` is what Pillow read."""
    if image.mode.startswith("I"):
        return _within(np.asarray(image), 65535)
    # Of colour it keeps each value's high byte. Told the other byte order, it keeps the low one.
    with _opened(path) as file:
        file.tile = [_with_other_byte_order(tile) for tile in file.tile]
        low = np.asarray(_upright(file))
    return (256 * np.asarray(image, np.uint16) + low)[..., :3]


def _with_other_byte_order(tile: Any) -> Any:
    channels, _, order = _raw_mode(tile).partition(";")
    mode = f"{channels};{_OTHER_BYTE_ORDER[order]}"
    return tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))


def _within(levels: np.ndarray, white: int) -> np.ndarray:
    if not 0 <= levels.min() <= levels.max() <= white:
        raise ValueError(f"its values are not all between 0 and {white}")
    return levels


def _fewest_bits(levels: np.ndarray) -> int:
    brightest = int(levels.max())
    return next(bits for bits in _SENSOR_BITS if brightest < 2**bits)
