"""Reads a page in ALTO, versions 2 to 4: https://www.loc.gov/standards/alto/."""

import re

from lxml.etree import _Element as Element

from raytrain_ocr.data.formats.pages import elements
from raytrain_ocr.data.formats.pages.elements import points_of, split_numbers, text_in
from raytrain_ocr.data.formats.pages.files import Page
from raytrain_ocr.data.formats.pages.lines import ILLEGIBLE_TAG, PageLine
from raytrain_ocr.data.formats.pages.model_note import checksum, models_by_checksum, noted_image
from raytrain_ocr.data.formats.pages.words import Word, join_words, with_visible_hyphen
from raytrain_ocr.data.sample import Outline, Region, rectangle
from raytrain_ocr.files.location import Location

_BOX = ("HPOS", "VPOS", "WIDTH", "HEIGHT")
_HYPHENS = tuple("-\u00ad\u2010\u2011\u2e17\u2e40¬=")


def parse_page(file: Location, root: Element) -> Page:
    page = elements.only_page(root)
    size = elements.size_of(page, "WIDTH", "HEIGHT")
    # The page's size is in the same unit as the lines, so it converts any unit to pixels.
    unit = text_in(root, "{*}Description/{*}MeasurementUnit").strip().lower()
    has_no_scale = unit not in ("", "pixel") and not size
    fault = f"is measured in {unit[:20]} on a page without a size" if has_no_scale else None
    tags = root.iterfind("{*}Tags/*")
    illegible_tags = {tag.get("ID") for tag in tags if ILLEGIBLE_TAG.search(tag.get("LABEL", ""))}
    steps = root.iterfind("{*}Description//{*}processingStepDescription")
    notes = [step.text or "" for step in steps]
    software = {name.text or "" for name in root.iterfind(".//{*}softwareName")}
    tesseract = next((name[:200] for name in software if "tesseract" in name.lower()), None)
    # Editors keep `WC` on corrected words, so it counts only if no other program had the file.
    engine = tesseract if len(software) == 1 else None
    models, frame, lines = models_by_checksum(notes), _frame(page, from_0=bool(tesseract)), []
    for index, line in enumerate(page.iter("{*}TextLine"), start=1):
        # Before version 4.2, a baseline is a single height, which has no slant to level.
        numbers = split_numbers(line.get("BASELINE"))
        baseline = points_of(line, numbers) if len(numbers) > 1 else ()
        tagged = (*line.iterancestors(), line, *line.iterchildren("*"))
        illegible = any(illegible_tags.intersection(e.get("TAGREFS", "").split()) for e in tagged)
        turn, is_level = elements.inherited_angle(line, "ROTATION"), len(numbers) == 1
        outline = _outline(line)
        region = Region(outline, baseline, size, turn=turn, is_level=is_level, frame=frame)
        name, text = line.get("ID") or str(index), _text(line)
        model, text = models.get(checksum(name, text)), with_visible_hyphen(text)
        if engine and any(re.match(r"0?\.|0$", w.get("WC", "")) for w in line.iter("{*}String")):
            model = model or engine
        lines.append(PageLine(name, text, region, line.sourceline, illegible, fault, model, line))
    image_name = text_in(root, ".//{*}sourceImageInformation/{*}fileName")
    return Page(file, lines, image_name, root, paths=(noted_image(notes),))


def _frame(page: Element, from_0: bool) -> int | None:
    """Returns the page's number from 1. Tesseract counts from 0, and some tools always write 0."""
    number = page.get("PHYSICAL_IMG_NR", "").strip()
    if not re.fullmatch(r"\d{1,9}(\.0*)?", number):
        return None
    return max(int(float(number)) + from_0, 1)


def _outline(line: Element) -> Outline:
    polygon = line.find("{*}Shape/{*}Polygon")
    if polygon is not None and (numbers := split_numbers(polygon.get("POINTS"))):
        return points_of(polygon, numbers)
    corners = _corners(line) or [
        corner for word in line.iterfind("{*}String") for corner in _corners(word)
    ]
    if not corners:
        return ()
    xs, ys = zip(*corners, strict=True)
    return rectangle(min(xs), min(ys), max(xs), max(ys))


def _corners(element: Element) -> Outline:
    if not all(map(element.get, _BOX)):
        return ()
    (x, y), (width, height) = points_of(element, [element.get(key) for key in _BOX])
    return (x, y), (x + max(width, 0), y + max(height, 0))


def _text(line: Element) -> str:
    """Joins the words, and ends the text with one hyphen if its last word is divided."""
    words = line.findall("{*}String")
    if line.find("{*}SP") is None:  # It is optional.
        text = join_words([Word(w.get("CONTENT", ""), _corners(w)) for w in words])
    else:
        parts = line.iterchildren("{*}String", "{*}SP")
        text = "".join(" " if p.tag.endswith("SP") else p.get("CONTENT", "") for p in parts)
    hyphen = line.find("{*}HYP")
    is_divided = hyphen is not None or (words and words[-1].get("SUBS_TYPE") == "HypPart1")
    if not is_divided or not text.strip() or text.rstrip().endswith(_HYPHENS):
        return text
    sign = "" if hyphen is None else hyphen.get("CONTENT", "").strip()
    # Some tools write 173, the code of the soft hyphen.
    return text.rstrip() + (sign if sign and not sign.isdecimal() else "-")
