"""Decoding image files."""

import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps
from support import draw, encoded

from raytrain_ocr.data.images import UnreadableImage, decode, decode_checked

PLAIN = draw("abc12")


def on_transparency(ink):
    return Image.merge("LA", [Image.new("L", PLAIN.size, ink), ImageOps.invert(PLAIN)])


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK", "YCbCr"])
def test_the_fast_decoder_gives_the_same_pixels(mode, channels):
    rng, turned = np.random.default_rng(0), Image.Exif()
    turned[0x0112] = 6
    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    variants = [{"subsampling": n} for n in range(3)] + [{"progressive": True, "quality": 20}]
    for options in [*variants, {"exif": turned}, {"xmp": xmp}]:
        for shape in [(1, 1), (17, 93), (32, 256)]:
            image = Image.fromarray(rng.integers(0, 256, (*shape, 3), np.uint8)).convert(mode)
            file = encoded(image, "JPEG", **options)
            assert np.array_equal(decode_checked(file, channels), decode(file, channels))


def rotated_by_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(PLAIN.rotate(90, expand=True), exif=exif)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "file",
    [
        encoded(PLAIN.convert("RGB")),
        encoded(PLAIN.convert("P")),
        encoded(PLAIN.convert("CMYK"), "TIFF"),
        encoded(Image.fromarray(np.asarray(PLAIN).astype(np.uint16) * 257)),
        encoded(on_transparency(0)),
        encoded(on_transparency(0).convert("RGBA")),
        rotated_by_exif(),
        encoded(PLAIN, "JPEG2000"),
    ],
    ids=["rgb", "palette", "cmyk", "16-bit", "grey-alpha", "rgba", "exif", "jpeg-2000"],
)
def test_every_kind_of_file_gives_the_plain_pixels(file, channels):
    assert np.array_equal(decode(file, channels), decode(encoded(PLAIN), channels))


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *((np.uint16, *ends) for ends in [(0, 255), (0, 1023), (0, 4095), (30_000, 30_900)]),
        *((np.int32, *ends) for ends in [(0, 255), (0, 2**30), (-9000, 9000)]),
        *((np.float32, *ends) for ends in [(0, 1), (0, 255), (-1, 1), (0, 1.02), (0, 65_535)]),
    ],
)
def test_deep_grey_keeps_its_text_whatever_value_is_white(dtype, black, white):
    values = (np.asarray(PLAIN) / 255 * (white - black) + black).astype(dtype)
    pixels = decode(encoded(Image.fromarray(values), "TIFF"), 1)[..., 0]
    assert np.abs(pixels.astype(int) - PLAIN).max() < 8


def test_a_usual_16_bit_image_keeps_its_high_byte():
    values = np.random.default_rng(0).integers(9000, 40_000, (9, 9), np.uint16)
    assert np.array_equal(decode(encoded(Image.fromarray(values)), 1)[..., 0], values >> 8)


@pytest.mark.parametrize("kind", [".png", ".tif"])
def test_dark_16_bit_colour_is_named(kind):
    values = np.asarray(PLAIN.convert("RGB"), np.uint16)
    assert np.array_equal(decode(cv2.imencode(kind, values * 257)[1].tobytes(), 3), values)
    with pytest.raises(UnreadableImage, match="nearly black"):
        decode(cv2.imencode(kind, values)[1].tobytes(), 3)


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP"])
def test_a_file_of_several_frames_is_not_read_as_its_first(kind):
    file = encoded(PLAIN, kind, save_all=True, append_images=[ImageOps.invert(PLAIN)])
    with pytest.raises(UnreadableImage, match="has 2 frames"):
        decode(file, 1)
    assert decode_checked(file, 1).mean() > 128  # An older pack may hold it.


def test_a_preview_is_no_frame():
    preview = PLAIN.reduce(2)
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    for kind in ("TIFF", "MPO"):
        file = encoded(PLAIN, kind, save_all=True, append_images=[preview])
        assert decode(file, 1).shape == (PLAIN.height, PLAIN.width, 1)


def test_a_tiff_may_begin_with_its_preview():
    page = PLAIN.copy()
    page.encoderinfo = {"tiffinfo": {254: 0}}
    file = encoded(PLAIN.reduce(2), "TIFF", tiffinfo={254: 1}, save_all=True, append_images=[page])
    for read in (decode, decode_checked):
        assert np.array_equal(read(file, 1)[..., 0], PLAIN)


def test_white_ink_on_transparency_does_not_vanish():
    assert np.array_equal(decode(encoded(on_transparency(255)), 1)[..., 0], ImageOps.invert(PLAIN))


def gigapixel():
    header = b"IHDR" + struct.pack(">IIBBBBB", 40_000, 40_000, 8, 0, 0, 0, 0)
    file = encoded(PLAIN)
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "fault"),
    [
        (b"", "empty"),
        (b"words", "not one of"),
        (encoded(PLAIN, "JPEG")[:-80], "damaged"),
        (encoded(PLAIN, "GIF")[:-1] + b",\0", "damaged"),
        (gigapixel(), "limit of 40,000,000 pixels"),
    ],
    ids=["empty", "text", "truncated", "second-frame", "gigapixel"],
)
def test_a_broken_file_is_named(file, fault):
    with pytest.raises(UnreadableImage, match=fault):
        decode(file, 1)
