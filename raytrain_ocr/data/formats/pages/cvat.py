"""Reads an export in the format "CVAT for images 1.1", in which an attribute holds the text."""

import cmath
import math
from collections.abc import Iterator

from lxml.etree import _Element as Element

from raytrain_ocr.data.formats.pages.elements import number_in, points_of, size_of, split_numbers
from raytrain_ocr.data.formats.pages.files import Page
from raytrain_ocr.data.formats.pages.lines import ILLEGIBLE_TAG, PageLine
from raytrain_ocr.data.formats.source import Source, is_label_column
from raytrain_ocr.data.sample import Region, rectangle
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location

_BOX = ("xtl", "ytl", "xbr", "ybr")


def parse_pages(source: Source, file: Location, root: Element) -> Iterator[Page]:
    if root.find("track") is not None:
        raise InputError(f'{file} is "CVAT for video". Export it as "CVAT for images 1.1".')
    attribute = _text_attribute(source, file, root)
    for image in root.iterfind("image"):
        name, size = image.get("name", "").replace("\\", "/"), size_of(image, "width", "height")
        # A tag describes the whole image, so it is a line only if it has a text.
        shapes = [s for s in image.iterfind("*") if s.tag != "tag" or _values(s).get(attribute)]
        lines = [_line(s, str(n), attribute, size) for n, s in enumerate(shapes, start=1)]
        paths = (f"images/{image.get('subset', '.')}/{name}", f"images/{name}", name)
        yield Page(file, lines, name, paths=paths, is_one_of_many=True)


def _text_attribute(source: Source, file: Location, root: Element) -> str:
    """Returns the name of the attribute that holds the text, or "" if the shapes have no text."""
    declared = root.iterfind("meta//attributes/attribute")
    kinds = {entry.findtext("name"): entry.findtext("input_type") for entry in declared}
    used = {str(name) for name in root.xpath("image/*/attribute/@name")}
    if source.columns and source.columns[1] in used:
        return source.columns[1]
    # Without a declaration, any attribute may be free text.
    names = sorted(name for name in used if kinds.get(name, "text") == "text")
    likely = list(filter(is_label_column, names)) or [name for name in names if name in kinds]
    if names and (source.columns or len(likely) != 1):
        raise InputError(
            f"{file}: cannot tell which attribute holds the text, among {names[:12]}. Name it, as "
            f"in 'data.columns=[image, {(likely or names)[0]}]'."
        )
    return likely[0] if likely else ""


def _line(shape: Element, name: str, attribute: str, size: tuple[float, float] | None) -> PageLine:
    values = _values(shape)
    marks = [shape.get("label", ""), *(key for key, value in values.items() if value == "true")]
    has_outline = shape.tag in ("box", "polygon", "tag")
    text = values.get(attribute, "")
    return PageLine(
        name,
        text,
        _region(shape, size),
        shape.sourceline,
        illegible=any(map(ILLEGIBLE_TAG.search, marks)),
        fault=None if has_outline or not text else f"is a {shape.tag}, not a box or a polygon",
        # CVAT changes this to "semi-auto" when a person edits the shape.
        labelled_by="CVAT's automatic annotation" if shape.get("source") == "auto" else None,
    )


def _region(shape: Element, size: tuple[float, float] | None) -> Region:
    if shape.tag == "tag":
        return Region(rectangle(0, 0, 100, 100), in_percent=True)
    if shape.tag != "box":
        numbers = split_numbers(shape.get("points")) if shape.tag == "polygon" else []
        return Region(points_of(shape, numbers), (), size)
    start, end = points_of(shape, [shape.get(key) for key in _BOX])
    outline = rectangle(*start, *end)
    degrees = number_in(shape, "rotation") or 0.0  # Clockwise, around the centre.
    if degrees and math.isfinite(degrees):
        centre, turn = (complex(*start) + complex(*end)) / 2, cmath.rect(1, math.radians(degrees))
        turned = (centre + (complex(*corner) - centre) * turn for corner in outline)
        outline = tuple((corner.real, corner.imag) for corner in turned)
    return Region(outline, (), size, turn=-degrees)


def _values(shape: Element) -> dict[str, str]:
    return {entry.get("name", ""): entry.text or "" for entry in shape.iterfind("attribute")}
