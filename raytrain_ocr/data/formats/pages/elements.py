"""Reads the values that several XML formats write in the same way."""

import re
from collections.abc import Sequence

from lxml.etree import _Element as Element

from raytrain_ocr.data.formats.pages.lines import to_points, to_size
from raytrain_ocr.data.sample import Outline


class BadElement(Exception):
    """An element cannot be read. `xml_files.parse_pages` puts the file before the message."""

    def __init__(self, element: Element, problem: object) -> None:
        super().__init__(f"line {element.sourceline}: {problem}.")


def only_page(root: Element) -> Element:
    """Returns the file's `Page` element, or the root if there is none."""
    page, *others = [*root.iter("{*}Page")] or [root]
    if others:
        problem = "a second page begins, but the file can name only one image"
        raise BadElement(others[0], f"{problem}. Export one file for each page")
    return page


def text_in(parent: Element, path: str) -> str:
    """Works like `findtext`, but also returns the text that follows a comment."""
    element = parent.find(path)
    return "" if element is None else str(element.xpath("string()"))


def split_numbers(text: str | None) -> list[str]:
    """Splits `1,2 3,4`, `1 2 3 4` or `(1,2) (3,4)`."""
    return re.findall(r"[^\s,;()]+", text or "")


def points_of(element: Element, numbers: Sequence[str | None]) -> Outline:
    try:
        return to_points(numbers)
    except ValueError as error:
        raise BadElement(element, error) from None


def size_of(page: Element, width: str, height: str) -> tuple[float, float] | None:
    """Returns the size in these two attributes, if they give one."""
    return to_size(*points_of(page, [page.get(width) or "0", page.get(height) or "0"])[0])


def number_in(element: Element, key: str) -> float | None:
    """Returns the number in this attribute, or None if it is absent or empty."""
    value = element.get(key, "").strip()
    try:
        return float(value) if value else None
    except ValueError:
        raise BadElement(element, f"expected a number as {key}, but found {value[:60]!r}") from None


def inherited_angle(line: Element, key: str) -> float:
    """Returns this attribute of the line, or else of the nearest element around it that has it."""
    angles = (number_in(element, key) for element in (line, *line.iterancestors()))
    return next((angle for angle in angles if angle is not None), 0.0)
