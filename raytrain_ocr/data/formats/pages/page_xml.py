"""Reads a page in PAGE XML, versions 2010 to 2019: https://github.com/PRImA-Research-Lab/PAGE-XML."""

import math
import re

from lxml.etree import _Element as Element

from raytrain_ocr.data.formats.pages import elements
from raytrain_ocr.data.formats.pages.elements import points_of, split_numbers, text_in
from raytrain_ocr.data.formats.pages.files import Page
from raytrain_ocr.data.formats.pages.lines import ILLEGIBLE_TAG, PageLine
from raytrain_ocr.data.formats.pages.model_note import checksum, models_by_checksum, noted_image
from raytrain_ocr.data.sample import Outline, Region
from raytrain_ocr.files.location import Location

_WITH_TEXT = ("{*}TextLine", "{*}TextRegion", "{*}TableCell")
_GAP_TAG = re.compile(r"\bgap\s*\{")  # Transkribus marks letters that could not be read with it.
# Both are the clockwise turn that makes the text level, and they add up.
_ANGLES = ("orientation", "readingOrientation")


def parse_page(file: Location, root: Element) -> Page:
    page = elements.only_page(root)
    size = elements.size_of(page, "imageWidth", "imageHeight")
    notes = [item.get("value") or item.text or "" for item in root.iterfind("{*}Metadata/*")]
    models, lines = models_by_checksum(notes), list[PageLine]()
    truth_is_0 = _counts_from_0(root)
    for element in filter(_is_line, page.iter(*_WITH_TEXT)):
        turn = sum(elements.inherited_angle(element, key) for key in _ANGLES)
        outline, baseline = _points(element, "Coords"), _points(element, "Baseline")
        name = element.get("id") or str(len(lines) + 1)
        text = "" if truth_is_0 and _is_engines_reading(element) else text_of(element)
        region = Region(outline, baseline, size, turn=turn)
        line = PageLine(
            name, text, region, element.sourceline, _is_illegible(element), element=element
        )
        lines.append(line._replace(labelled_by=models.get(checksum(name, text))))
    return Page(file, lines, page.get("imageFilename", ""), root, paths=(noted_image(notes),))


def _counts_from_0(root: Element) -> bool:
    """LAREX gives a person's text the index 0, and an engine's 1. OCR-D gives its best text 1."""
    versions = root.iterfind(".//{*}TextLine/{*}TextEquiv")
    creator = text_in(root, "{*}Metadata/{*}Creator")
    return bool(re.search("(?i)larex|ocr4all", creator)) or 0 in map(_index, versions)


def _is_engines_reading(line: Element) -> bool:
    """Returns whether a line has numbered versions, and no text with the index 0."""
    versions = [version for version in line.iterfind("{*}TextEquiv") if _index(version) < math.inf]
    return bool(versions) and not any(_index(v) == 0 and _own_text(v).strip() for v in versions)


def _is_line(element: Element) -> bool:
    """A region repeats the text of its lines, so it counts only if it has text but no lines."""
    if element.tag.endswith("TextLine"):
        return True
    return next(element.iterdescendants(*_WITH_TEXT), None) is None and bool(
        text_of(element).strip()
    )


def _points(parent: Element, tag: str) -> Outline:
    if (element := parent.find(f"{{*}}{tag}")) is None:
        return ()
    as_children = [point.get(axis) for point in element.iterfind("{*}Point") for axis in "xy"]
    return points_of(element, as_children or split_numbers(element.get("points")))


def text_of(element: Element) -> str:
    """Returns the element's own text, or else that of its words or glyphs."""
    if versions := element.findall("{*}TextEquiv"):
        main = min(versions, key=_index)  # The schema gives the main text the lowest index.
        if (text := _own_text(main)).strip():
            return text
    words = " ".join(filter(None, map(text_of, element.iterfind("{*}Word"))))
    return words or "".join(map(text_of, element.iterfind("{*}Glyph")))


def _own_text(version: Element) -> str:
    return text_in(version, "{*}Unicode") or text_in(version, "{*}PlainText")


def _index(version: Element) -> float:
    index = version.get("index", "").strip()
    return float(index) if index.isdecimal() else math.inf


def _is_illegible(line: Element) -> bool:
    tagged = (*line.iterancestors(), line, *line.iterfind("{*}Word"))
    marks = " ".join(element.get(key, "") for element in tagged for key in ("custom", "type"))
    # Only the names of tags and their types count. Other properties hold free text.
    marks = re.sub(r"(?<=[{;]) *(?!type:)\w+:[^;}]*", "", marks)
    return bool(ILLEGIBLE_TAG.search(marks) or _GAP_TAG.search(marks))
