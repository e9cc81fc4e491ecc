"""Decodes image files to 8-bit pixels, in the same way for training and for prediction."""

import io
import re
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from raytrain_ocr.files.location import Location, is_outage

Pixels = NDArray[np.uint8]  # (height, width, channels), grey or RGB
Side = int | NDArray[Any]

MAX_PIXELS = 40_000_000
MAX_FILE_BYTES = 128 * 2**20
MAX_PAGE_PIXELS = 150_000_000
MAX_PAGE_BYTES = 512 * 2**20
MAX_FRAMES = 2000
MISSING, CANNOT_OPEN = "is missing", "cannot be opened"
BAD_NAME = "has a name that is not valid UTF-8. Rename the file"
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".pgm", ".ppm"),
    *(".jfif", ".jpe", ".jif", ".pjpeg", ".pjp", ".mpo", ".apng", ".dib", ".pbm", ".pnm"),
    *(".jp2", ".j2k", ".j2c", ".jpf", ".jpx"),
)
# Only these formats are allowed, because Pillow runs external programs for some others.
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "JPEG2000")
_JPEG, _METADATA_MARKERS = b"\xff\xd8\xff", (b"Exif", b"Orientation", b"Adobe")
_SUBFILE_TYPE, _THUMBNAIL_OR_MASK = 254, 0b101  # A TIFF tag, and its bits.
_FRAME_ERRORS = (TypeError, LookupError, struct.error)  # Pillow's, for a damaged later frame.
_MIN_CONTRAST = 1 / 8  # Of the range from black to white.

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


def decode(data: bytes, channels: int, first_of_several: bool = False) -> Pixels:
    """Decodes an image file to (height, width, channels), or raises UnreadableImage.

    `channels` is 1 for grey or 3 for RGB. A file of several frames needs `first_of_several`.
    """
    with opened(data, MAX_PIXELS) as image:
        if (count := len(frames_of(image))) > 1 and not first_of_several:
            raise UnreadableImage(f"has {count:,} frames. Save each as a file of its own")
        load(image, MAX_PIXELS)
        ImageOps.exif_transpose(image, in_place=True)
        return to_8_bits(image, channels)


@contextmanager
def opened(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    """Opens an image file. If that or decoding it in the block fails, raises UnreadableImage."""
    if not data:
        raise UnreadableImage("is an empty file")
    with naming_damage(max_pixels):
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        _require_size(image, max_pixels)
        yield image


def frames_of(image: Image.Image) -> Sequence[int]:
    """Returns the indices of the frames that are not previews, and goes to the first of them."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return [0]
    if not isinstance(image, TiffImageFile):
        return range(getattr(image, "n_frames", 1))
    listed = islice(ImageSequence.Iterator(image), MAX_FRAMES + 1)
    if len(kinds := [frame.getexif().get(_SUBFILE_TYPE, 0) for frame in listed]) > MAX_FRAMES:
        raise UnreadableImage(f"is over the limit of {MAX_FRAMES:,} frames")
    frames = [index for index, kind in enumerate(kinds) if not kind & _THUMBNAIL_OR_MASK] or [0]
    image.seek(frames[0])
    return frames


def load(image: Image.Image, max_pixels: int) -> None:
    """Decodes the current frame of an image, within `opened`."""
    _require_size(image, max_pixels)
    is_deep_colour = image.mode.startswith("RGB") and ";16" in str(getattr(image, "tile", ""))
    image.load()
    # Pillow keeps only the high byte of such a file, so the text cannot be recovered here.
    if is_deep_colour and np.asarray(image)[..., :3].max() < 255 * _MIN_CONTRAST:
        raise UnreadableImage("has 16 bits a colour, and is nearly black. Save it in 8 bits")


def _require_size(image: Image.Image, max_pixels: int) -> None:
    if image.width * image.height > max_pixels:
        raise Image.DecompressionBombError


@contextmanager
def naming_damage(max_pixels: int = MAX_PIXELS) -> Iterator[None]:
    """Turns Pillow's errors into UnreadableImage."""
    try:
        yield
    except Image.DecompressionBombError:
        raise UnreadableImage(f"is over the limit of {max_pixels:,} pixels") from None
    except UnidentifiedImageError:
        raise UnreadableImage(f"is not one of {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError, *_FRAME_ERRORS) as error:
        raise UnreadableImage(f"is damaged ({error})") from None


def decode_checked(data: bytes, channels: int) -> Pixels:
    """Returns the same pixels as `decode`, faster, for a file that `decode` has accepted before.

    OpenCV decodes a JPEG in a third of the time, and releases the GIL. But it accepts damaged
    files, and has its own rules for CMYK and EXIF rotation. Files that may need those rules go to
    Pillow.
    """
    if not data.startswith(_JPEG) or any(mark in data for mark in _METADATA_MARKERS):
        return decode(data, channels, first_of_several=True)  # Older packs hold such files.
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        return decode(data, channels)
    if pixels.ndim == 2:
        return np.asarray(np.dstack([pixels] * 3) if channels == 3 else pixels[..., None], np.uint8)
    colour = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), np.uint8)
    return colour if channels == 3 else np.asarray(Image.fromarray(colour).convert("L"))[..., None]


def encode(pixels: Pixels, lossy: bool = False) -> bytes:
    """Returns a PNG or, if `lossy`, a JPEG, which is several times smaller."""
    is_grey = all(np.array_equal(pixels[..., 0], plane) for plane in np.moveaxis(pixels, 2, 0)[1:])
    image, file = Image.fromarray(pixels[..., 0] if is_grey else pixels), io.BytesIO()
    if lossy:
        image.save(file, "JPEG", quality=95)
    else:
        image.save(file, "PNG", compress_level=3)
    return file.getvalue()


def from_array(array: NDArray[Any]) -> Image.Image:
    """Returns the image in a user's array of grey, RGB or RGBA, or raises UnreadableImage."""
    is_shaped = array.ndim > 1 and array.size and array.shape[2:] in ((), (1,), (3,), (4,))
    if array.dtype != np.uint8 or not is_shaped:
        raise UnreadableImage("must be a uint8 array of (height, width[, channels])")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def from_npy(data: bytes) -> Image.Image:
    try:
        return from_array(np.lib.format.read_array(io.BytesIO(data), allow_pickle=False))
    except (ValueError, MemoryError):
        raise UnreadableImage("is not a whole NumPy array of numbers") from None


def to_pixels(image: Image.Image, channels: int) -> Pixels:
    """Converts a Pillow image of any mode to (height, width, channels), after its EXIF rotation."""
    return to_8_bits(ImageOps.exif_transpose(image), channels)


def to_8_bits(image: Image.Image, channels: int) -> Pixels:
    """Converts a Pillow image of any mode to (height, width, channels), as it is stored."""
    image = without_depth(image)
    if image.has_transparency_data:
        image = _remove_transparency(image.convert("RGBA"))
    pixels = np.asarray(image.convert("L" if channels == 1 else "RGB"))
    return pixels.reshape(image.height, image.width, channels)


def without_depth(image: Image.Image) -> Image.Image:
    """Scales grey values of 16 or 32 bits to 8, which Pillow would clip. Other modes stay.

    Such a file does not say which value is white. If the usual ones leave too little contrast, as
    for a camera of 12 bits, the image's own darkest and lightest values become black and white.
    """
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.array(image, np.float32)
    finite = np.isfinite(values)
    low, high = values.min(initial=np.inf, where=finite), values.max(initial=0, where=finite)
    white = next((white for white in (1, 256, 65536) if high <= white), np.inf)
    if low < high and (low < 0 or high - low < white * _MIN_CONTRAST):
        values -= low
        white = high - low
    values *= 256 / white
    np.nan_to_num(values, copy=False, nan=255)
    return Image.fromarray(values.clip(0, 255, out=values).astype(np.uint8))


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
