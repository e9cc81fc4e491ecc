"""Decodes image files to 8-bit pixels, in the same way for training and for prediction."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from raytrain_ocr.location import Location, is_outage

Pixels = NDArray[np.uint8]  # (height, width, channels), grey or RGB
Side = int | NDArray[Any]

MAX_PIXELS = 40_000_000
MAX_FILE_BYTES = 128 * 2**20
MISSING, CANNOT_OPEN = "is missing", "cannot be opened"
BAD_NAME = "has a name that is not valid UTF-8. Rename the file"
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".pgm", ".ppm"),
    *(".jfif", ".jpe", ".jif", ".pjpeg", ".pjp", ".mpo", ".apng", ".dib", ".pbm", ".pnm"),
)
# Only these formats are allowed, because Pillow runs external programs for some others.
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
_JPEG, _METADATA_MARKERS = b"\xff\xd8\xff", (b"Exif", b"Orientation", b"Adobe")

# This warning adds nothing, because `opened` applies a limit of its own.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


class UnreadableImage(Exception):
    """An image cannot be opened or decoded. The message completes the sentence "the image ..."."""


def is_valid_text(text: str) -> bool:
    """Returns False for a lone surrogate, by which Python keeps non-UTF-8 bytes of a file name."""
    return not re.search(r"[\ud800-\udfff]", text)


def printable(name: str) -> str:
    """Returns `name` with escapes such as `\\xe9` for NUL and for bytes that are not UTF-8."""
    name = re.sub(r"[\0\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) & 0xFF:02x}", name)
    return name.encode(errors="backslashreplace").decode()


def read_image_file(file: Location, max_bytes: int = MAX_FILE_BYTES) -> bytes:
    """Returns the bytes of an image file, or raises UnreadableImage. An outage stays OSError."""
    if not is_valid_text(file.uri):
        raise UnreadableImage(BAD_NAME)
    try:
        info = file.info()
        if not info.is_file:
            raise UnreadableImage(f"{MISSING} (tried {file})")
        if info.size > max_bytes:
            raise UnreadableImage(f"is over the limit of {max_bytes >> 20} MiB")
        return file.read()
    except (OSError, ValueError) as error:
        if is_outage(error):
            raise
        raise UnreadableImage(f"{CANNOT_OPEN} ({str(error)[-200:]})") from None


def decode(data: bytes, channels: int) -> Pixels:
    """Decodes an image file to (height, width, channels), or raises UnreadableImage.

    `channels` is 1 for grey or 3 for RGB.
    """
    with opened(data, MAX_PIXELS) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return to_8_bits(image, channels)


@contextmanager
def opened(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    """Opens an image file. If that or decoding it in the block fails, raises UnreadableImage."""
    if not data:
        raise UnreadableImage("is an empty file")
    with naming_damage(max_pixels):
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        yield image


@contextmanager
def naming_damage(max_pixels: int = MAX_PIXELS) -> Iterator[None]:
    """Turns Pillow's errors into UnreadableImage."""
    try:
        yield
    except Image.DecompressionBombError:
        raise UnreadableImage(f"is over the limit of {max_pixels:,} pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImage(f"is not one of {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadableImage(f"is damaged ({error})") from None


def decode_checked(data: bytes, channels: int) -> Pixels:
    """Returns the same pixels as `decode`, faster, for a file that `decode` has accepted before.

    OpenCV decodes a JPEG in a third of the time, and releases the GIL. But it accepts damaged
    files, and has its own rules for CMYK and EXIF rotation. Files that may need those rules go to
    Pillow.
    """
    if not data.startswith(_JPEG) or any(mark in data for mark in _METADATA_MARKERS):
        return decode(data, channels)
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        return decode(data, channels)
    if pixels.ndim == 2:
        return np.asarray(np.dstack([pixels] * 3) if channels == 3 else pixels[..., None], np.uint8)
    colour = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), np.uint8)
    return colour if channels == 3 else np.asarray(Image.fromarray(colour).convert("L"))[..., None]


def to_pixels(image: Image.Image, channels: int) -> Pixels:
    """Converts a Pillow image of any mode to (height, width, channels), after its EXIF rotation."""
    return to_8_bits(ImageOps.exif_transpose(image), channels)


def to_8_bits(image: Image.Image, channels: int) -> Pixels:
    """Converts a Pillow image of any mode to (height, width, channels), as it is stored."""
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = _remove_transparency(image.convert("RGBA"))
    pixels = np.asarray(image.convert("L" if channels == 1 else "RGB"))
    return pixels.reshape(image.height, image.width, channels)


def should_rotate(height: Side, width: Side, ratio: float | None) -> Any:
    """Returns whether an image is tall enough to be rotated by 90 degrees for the model.

    `height` and `width` are numbers of pixels, or arrays of them with one shape. `ratio` is
    `ImageConfig.rotation_ratio`, and None rotates nothing.
    """
    return (height >= ratio * width) & (width > 0) if ratio else height < 0


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Puts the image on white, or on black if its text is too light to show on white."""
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(on_white.convert("L")).min() < 224:
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
