"""What the parsers of pages share: the line that they describe, and how they read its values."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from lxml.etree import _Element as Element

from raytrain_ocr.data.sample import Outline, Region
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location

MAX_PAGE_FILE_BYTES = 32 * 2**20  # For a file that annotates one page.
MAX_EXPORT_BYTES = 512 * 2**20  # For a file that annotates many.
MAX_POINTS = 10_000

# What projects call the type or tag of a region that nobody could read.
ILLEGIBLE_TAG = re.compile(r"illegible|unreadable|unclear|illisible|unleserlich", re.IGNORECASE)


class PageLine(NamedTuple):
    id: str
    text: str
    region: Region
    number: int | None = None  # The line of the annotation file.
    illegible: bool = False
    fault: str | None = None  # See `Sample.fault`.
    labelled_by: str | None = None
    element: Element | None = None  # In ALTO and PAGE XML, the line itself.


def to_points(numbers: Sequence[Any]) -> Outline:
    """Returns `x, y, x, y, ...` as points. A ValueError says why that is not possible."""
    if len(numbers) > 2 * MAX_POINTS:
        raise ValueError(f"an outline is over the limit of {MAX_POINTS:,} points")
    try:
        values = [float(str(number)) for number in numbers]
        return tuple(zip(values[::2], values[1::2], strict=True))
    except ValueError:
        raise ValueError(f"expected pairs of numbers, but found {str(numbers)[:60]}") from None


def from_pairs(pairs: Any) -> Outline:
    """Returns JSON's `[[x, y], ...]` as points, or raises ValueError."""
    if not isinstance(pairs, list) or any(not isinstance(p, list) or len(p) != 2 for p in pairs):
        raise ValueError(f"expected a list of points, but found {str(pairs)[:60]}")
    return to_points([number for pair in pairs for number in pair])


def to_size(width: Any, height: Any) -> tuple[float, float] | None:
    """Returns a page's size. Some tools write 0 if they do not know it."""
    (size,) = to_points([width or 0, height or 0])
    return size if all(0 < side < math.inf for side in size) else None


def to_text(value: Any) -> str:
    if not isinstance(value or "", str):
        raise ValueError(f"expected text, but found {value!s:.60}")
    return value or ""


def require_size(file: Location, limit: int) -> None:
    with suppress(OSError, ValueError):  # Reading the file reports why it cannot be opened.
        if (file.info().size or 0) > limit:
            raise InputError(f"{file} is over the limit of {limit >> 20} MiB for annotations.")
