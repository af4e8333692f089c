import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from mlnood import Rules, nn

GREYS = np.arange(0, 240, 10, np.uint8).reshape(4, 6)


def pixels(image):
    return torch.from_numpy(np.array(image))


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_comes_out_upright(tmp_path, suffix, orientation):
    image = Image.fromarray(GREYS)
    image.getexif()[0x0112] = orientation
    image.save(tmp_path / f"a.{suffix}", exif=image.getexif())
    expected = ImageOps.exif_transpose(image).convert("RGB")
    assert np.array_equal(nn.read_image(tmp_path / f"a.{suffix}"), expected)


def test_a_mistyped_tag_does_not_matter(tmp_path):
    orientation = struct.pack("<HHIHH", 274, 3, 1, 6, 0)
    resolution_as_text = struct.pack("<HHI4s", 282, 2, 3, b"72")
    header = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2)
    exif = header + orientation + resolution_as_text + bytes(4)
    Image.new("RGB", (12, 8)).save(tmp_path / "a.jpg", exif=exif)
    assert nn.read_image(tmp_path / "a.jpg").size == (8, 12)


def write_colour_png(path, levels):
    """Pillow cannot write 16-bit colour."""

    def chunk(name, body):
        return (
            struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        )

    header = struct.pack(">IIBBBBB", levels.shape[1], levels.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", rows), chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def write_colour_tiff(path, levels, compressed):
    strip = levels.astype("<u2").tobytes()
    strip = zlib.compress(strip) if compressed else strip
    tags = {256: levels.shape[1], 257: levels.shape[0], 258: 16, 259: 8 if compressed else 1}
    tags |= {262: 2, 273: 8 + 2 + 8 * 12 + 4, 277: 3, 279: len(strip)}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + strip)


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_fewer_bits_in_a_16_bit_file_keep_their_contrast(tmp_path, bits):
    colours = np.dstack([GREYS, GREYS[::-1], GREYS // 2])
    levels = (colours / 255 * (2**bits - 1)).round().astype(np.uint16)
    for name in ("grey.png", "grey.tif"):
        Image.fromarray(levels[..., 0]).save(tmp_path / name)
        assert np.array_equal(nn.read_image(tmp_path / name), np.dstack([GREYS] * 3))
    write_colour_png(tmp_path / "colour.png", levels)
    write_colour_tiff(tmp_path / "plain.tif", levels, compressed=False)
    write_colour_tiff(tmp_path / "compressed.tif", levels, compressed=True)
    for name in ("colour.png", "plain.tif", "compressed.tif"):
        assert np.array_equal(nn.read_image(tmp_path / name), colours), name


def test_one_scale_serves_a_data_set_and_stays_with_its_network(tmp_path):
    for name, level in {"bright": 4095, "dark": 819}.items():
        Image.fromarray(np.full((4, 4), level, np.uint16)).save(tmp_path / f"{name}.png")
    images = nn.ImageFiles(tmp_path, pixels)
    assert images.bits == 12 and images[[1]].unique().tolist() == [51]

    seen = []
    rules, backbone = Rules.parse("concept dark"), nn.ConvNet((2,), size=4)
    data = nn.ImageFiles(tmp_path, backbone.prepare), [False, True]
    nn.train(rules, backbone, data, frozen=True).save(tmp_path / "n")
    network = nn.ConceptNetwork.load(tmp_path / "n")
    network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].max().item()))
    nn.collect(network, nn.ImageFiles(tmp_path / "dark.png", network.prepare))
    with pytest.warns(UserWarning, match="bright.png has values beyond 10 bits"):
        nn.collect(network, nn.ImageFiles(tmp_path / "bright.png", network.prepare, bits=10))
    assert seen == [51, 255]
