"""Reads a page in PAGE XML, versions 2010 to 2019: https://github.com/PRImA-Research-Lab/PAGE-XML."""

import re

from lxml.etree import _Element as Element

from raytrain_ocr.data.formats.pages.elements import (
    only_page,
    points_of,
    size_of,
    split_numbers,
    text_in,
)
from raytrain_ocr.data.formats.pages.files import Page
from raytrain_ocr.data.formats.pages.lines import ILLEGIBLE_TAG, Line
from raytrain_ocr.data.formats.pages.model_note import checksum, models_by_checksum
from raytrain_ocr.data.sample import Outline, Region
from raytrain_ocr.location import Location

_WITH_TEXT = ("{*}TextLine", "{*}TextRegion", "{*}TableCell")
_GAP_TAG = re.compile(r"\bgap\s*\{")  # Transkribus marks letters that could not be read with it.


def parse_page(file: Location, root: Element) -> Page:
    page = only_page(file, root)
    size = size_of(file, page, "imageWidth", "imageHeight")
    notes = (item.get("value") or item.text or "" for item in root.iterfind("{*}Metadata/*"))
    models, lines = models_by_checksum(notes), list[Line]()
    for element in filter(_is_line, page.iter(*_WITH_TEXT)):
        region = Region(_points(file, element, "Coords"), _points(file, element, "Baseline"), size)
        name, text = element.get("id") or str(len(lines) + 1), text_of(element)
        line = Line(name, text, region, element.sourceline, _is_illegible(element), element=element)
        lines.append(line._replace(labelled_by=models.get(checksum(name, text))))
    return Page(file, lines, page.get("imageFilename", ""), root)


def _is_line(element: Element) -> bool:
    """A region repeats the text of its lines, so it counts only if it has text but no lines."""
    if element.tag.endswith("TextLine"):
        return True
    return next(element.iterdescendants(*_WITH_TEXT), None) is None and bool(
        text_of(element).strip()
    )


def _points(file: Location, parent: Element, tag: str) -> Outline:
    if (element := parent.find(f"{{*}}{tag}")) is None:
        return ()
    as_children = [point.get(axis) for point in element.iterfind("{*}Point") for axis in "xy"]
    return points_of(file, element, as_children or split_numbers(element.get("points")))


def text_of(element: Element) -> str:
    """Returns the element's own text, or else that of its words or glyphs."""
    if versions := element.findall("{*}TextEquiv"):
        main = min(versions, key=_index)  # The schema gives the main text the lowest index.
        text = text_in(main, "{*}Unicode") or text_in(main, "{*}PlainText")
        if text.strip():
            return text
    words = " ".join(filter(None, map(text_of, element.iterfind("{*}Word"))))
    return words or "".join(map(text_of, element.iterfind("{*}Glyph")))


def _index(version: Element) -> float:
    index = version.get("index", "").strip()
    return float(index) if index.isdecimal() else float("inf")


def _is_illegible(line: Element) -> bool:
    elements = (*line.iterancestors(), line, *line.iterfind("{*}Word"))
    marks = " ".join(element.get(key, "") for element in elements for key in ("custom", "type"))
    # Only the names of tags and their types count. Other properties hold free text.
    marks = re.sub(r"(?<=[{;]) *(?!type:)\w+:[^;}]*", "", marks)
    return bool(ILLEGIBLE_TAG.search(marks) or _GAP_TAG.search(marks))
