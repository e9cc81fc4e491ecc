"""Turns the lines of one page into image files of their own, from one decode of the page."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from PIL import ExifTags, Image, ImageOps

from raytrain_ocr.data.images import (
    MAX_PAGE_BYTES,
    MAX_PAGE_PIXELS,
    UnreadableImage,
    encode,
    frames_of,
    load,
    opened,
    read_image_file,
    without_depth,
)
from raytrain_ocr.data.regions import cut, fits_page
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.files.location import Location

# Lines overlap a little. This limit keeps many copies of a huge box from filling the memory.
MAX_COVERAGE = 4
_SMALL_PAGE_PIXELS = 10_000_000


class CutPage(NamedTuple):
    lines: list[Sample]
    size: tuple[int, int] | None  # Width and height, after any EXIF rotation. None if unreadable.


def by_page(lines: Iterator[Sample]) -> Iterator[list[Sample]]:
    """Yields the lines of each page. Readers yield them one after another."""
    pages = groupby(lines, lambda line: (line.image, line.region and line.region.frame))
    return (list(page) for _, page in pages)


def cut_lines(lines: Sequence[Sample]) -> list[Sample]:
    """Returns the lines of one page, each with its `page` and an encoded `image` or a `fault`."""
    file, region = lines[0].image, lines[0].region
    assert isinstance(file, Location) and region
    return cut_page(file, region.page_size, lines).lines


def cut_page(
    file: Location, declared: tuple[float, float] | None, lines: Sequence[Sample]
) -> CutPage:
    """Works like `cut_lines`, also without lines. `declared` is the size in the annotations."""
    frame = next((line.region.frame for line in lines if line.region), 1)
    try:
        page, content = _decode_page(read_image_file(file, MAX_PAGE_BYTES), declared, frame)
    except UnreadableImage as error:
        return CutPage([replace(s, region=None, fault=s.fault or str(error)) for s in lines], None)
    page_hash = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) or 1
    pixels_left = MAX_COVERAGE * max(page.width * page.height, _SMALL_PAGE_PIXELS)

    def with_crop(line: Sample) -> Sample:
        nonlocal pixels_left
        assert line.region
        if pixels_left < 0:
            return replace(line, fault=f"follows lines that cover its page {MAX_COVERAGE} times")
        try:
            pixels, corners, orientation = cut(page, line.region)
        except UnreadableImage as error:
            return replace(line, fault=str(error))
        pixels_left -= pixels.shape[0] * pixels.shape[1]
        image = encode(pixels, lossy=page.format in ("JPEG", "MPO"))
        points = tuple((x, y) for x, y in corners.tolist())
        return replace(line, image=image, corners=points, orientation=orientation)

    crops = (line if line.fault else with_crop(line) for line in lines)
    return CutPage([replace(crop, region=None, page=page_hash) for crop in crops], page.size)


def _decode_page(
    data: bytes, declared: tuple[float, float] | None, frame: int | None
) -> tuple[Image.Image, bytes]:
    """Returns a page in the orientation that its annotations refer to, and bytes that identify it.

    Editors show a page after its EXIF rotation, but kraken and OCR-D ignore that rotation. The size
    that they declare gives them away.
    """
    with opened(data, MAX_PAGE_PIXELS) as page:
        if has_several := len(frames := frames_of(page)) > 1:
            if frame is None or not 1 <= frame <= len(frames):
                which = "do not say which they are for" if frame is None else f"name page {frame}"
                raise UnreadableImage(
                    f"has {len(frames):,} frames, and the annotations {which}. Save each frame as "
                    "a file of its own"
                )
            page.seek(frames[frame - 1])
        load(page, MAX_PAGE_PIXELS)
        if not declared or not fits_page(page.size, declared) or _keeps_proportions(page):
            ImageOps.exif_transpose(page, in_place=True)
        # White is chosen for the whole page, because a line may be blank.
        return without_depth(page), page.tobytes() if has_several else data


def _keeps_proportions(page: Image.Image) -> bool:
    """Returns whether the page has the same proportions after its EXIF rotation."""
    is_quarter_turn = page.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return not is_quarter_turn or page.width == page.height
