"""Reads the values that several XML formats write in the same way."""

import math
import re
from collections.abc import Sequence

from lxml.etree import _Element as Element

from raytrain_ocr.data.formats.pages.lines import to_points
from raytrain_ocr.data.sample import Outline
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location


def only_page(file: Location, root: Element) -> Element:
    """Returns the file's `Page` element, or the root if there is none."""
    pages = list(root.iter("{*}Page"))
    if len(pages) > 1:
        raise InputError(
            f"{file}, line {pages[1].sourceline}: a second page begins, but the file can name only "
            "one image. Export one file for each page."
        )
    return pages[0] if pages else root


def text_in(parent: Element, path: str) -> str:
    """Works like `findtext`, but also returns the text that follows a comment."""
    element = parent.find(path)
    return "" if element is None else str(element.xpath("string()"))


def split_numbers(text: str | None) -> list[str]:
    """Splits `1,2 3,4`, `1 2 3 4` or `(1,2) (3,4)`."""
    return re.findall(r"[^\s,;()]+", text or "")


def points_of(file: Location, element: Element, numbers: Sequence[str | None]) -> Outline:
    try:
        return to_points(numbers)
    except ValueError as error:
        raise InputError(f"{file}, line {element.sourceline}: {error}.") from None


def number_in(file: Location, element: Element, key: str) -> float | None:
    """Returns the number in this attribute, or None if it is absent or empty."""
    if not (value := element.get(key, "").strip()):
        return None
    try:
        return float(value)
    except ValueError:
        problem = f"expected a number as {key}, but found {value[:60]!r}"
        raise InputError(f"{file}, line {element.sourceline}: {problem}.") from None


def inherited_angle(file: Location, line: Element, key: str) -> float:
    """Returns this attribute of the line, or else of the nearest element around it that has it."""
    angles = (number_in(file, element, key) for element in (line, *line.iterancestors()))
    return next((angle for angle in angles if angle is not None), 0.0)


def size_of(file: Location, page: Element, width: str, height: str) -> tuple[float, float] | None:
    """Returns the size in these two attributes. Some tools write 0 if they do not know it."""
    (size,) = points_of(file, page, [page.get(width) or "0", page.get(height) or "0"])
    return size if all(0 < side < math.inf for side in size) else None
