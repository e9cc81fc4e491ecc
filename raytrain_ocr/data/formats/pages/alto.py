"""Reads a page in ALTO, versions 2 to 4: https://www.loc.gov/standards/alto/."""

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
from raytrain_ocr.data.sample import Outline, Region, rectangle
from raytrain_ocr.location import Location

_BOX = ("HPOS", "VPOS", "WIDTH", "HEIGHT")


def parse_page(file: Location, root: Element) -> Page:
    page = only_page(file, root)
    size = size_of(file, page, "WIDTH", "HEIGHT")
    # The page's size is in the same unit as the lines, so it converts any unit to pixels.
    unit = text_in(root, "{*}Description/{*}MeasurementUnit").strip().lower()
    has_no_scale = unit not in ("", "pixel") and not size
    fault = f"is measured in {unit[:20]} on a page without a size" if has_no_scale else None
    tags = root.iterfind("{*}Tags/*")
    illegible_tags = {tag.get("ID") for tag in tags if ILLEGIBLE_TAG.search(tag.get("LABEL", ""))}
    steps = root.iterfind("{*}Description//{*}processingStepDescription")
    models, lines = models_by_checksum(step.text or "" for step in steps), []
    for index, line in enumerate(page.iter("{*}TextLine"), start=1):
        # Before version 4.2, a baseline is a single height, which has no slant to level.
        numbers = split_numbers(line.get("BASELINE"))
        baseline = points_of(file, line, numbers) if len(numbers) > 1 else ()
        tagged = (*line.iterancestors(), line, *line.iterchildren("*"))
        illegible = any(illegible_tags.intersection(e.get("TAGREFS", "").split()) for e in tagged)
        region = Region(_outline(file, line), baseline, size)
        name, text = line.get("ID") or str(index), _text(line)
        model = models.get(checksum(name, text))
        lines.append(Line(name, text, region, line.sourceline, illegible, fault, model, line))
    return Page(file, lines, text_in(root, ".//{*}sourceImageInformation/{*}fileName"), root)


def _outline(file: Location, line: Element) -> Outline:
    polygon = line.find("{*}Shape/{*}Polygon")
    if polygon is not None and (numbers := split_numbers(polygon.get("POINTS"))):
        return points_of(file, polygon, numbers)
    corners = _corners(file, line) or [
        corner for word in line.iterfind("{*}String") for corner in _corners(file, word)
    ]
    if not corners:
        return ()
    xs, ys = zip(*corners, strict=True)
    return rectangle(min(xs), min(ys), max(xs), max(ys))


def _corners(file: Location, element: Element) -> Outline:
    if not all(map(element.get, _BOX)):
        return ()
    (x, y), (width, height) = points_of(file, element, [element.get(key) for key in _BOX])
    return (x, y), (x + max(width, 0), y + max(height, 0))


def _text(line: Element) -> str:
    """Joins the words. `SP` is optional, so a line without any has a space between all words."""
    gap = "" if line.find("{*}SP") is not None else " "
    text = ""
    for part in line.iterchildren("{*}String", "{*}SP", "{*}HYP"):
        before = " " if part.tag.endswith("SP") else "" if part.tag.endswith("HYP") else gap
        text += before + part.get("CONTENT", "")
    return text
