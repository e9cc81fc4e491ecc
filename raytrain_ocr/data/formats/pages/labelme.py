"""Reads the JSON files of LabelMe and of its forks, such as X-AnyLabeling: one for each page."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from raytrain_ocr.data.formats.json_records import parse_json
from raytrain_ocr.data.formats.pages.files import Page, annotation_files, by_folder
from raytrain_ocr.data.formats.pages.lines import (
    ILLEGIBLE_TAG,
    MAX_EXPORT_BYTES,
    PageLine,
    from_pairs,
    require_size,
    to_size,
    to_text,
)
from raytrain_ocr.data.formats.source import Source, head_of
from raytrain_ocr.data.sample import Region, rectangle
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location

_SIGN = re.compile(rb'"(shape_type|imageData)"\s*:|"shapes"\s*:\s*\[\s*(\]|\{[^\]]*"points")')
_TEXT_KEYS = ("description", "text", "transcription")  # Where the text is, if `label` is a class.
_SAMPLED_FILES = 20

Record = dict[str, Any]


def looks_like_labelme(files: Sequence[Location]) -> bool:
    some = (file for folder in by_folder(files) for file in folder[:_SAMPLED_FILES])
    return any(_SIGN.search(head_of(file).replace(b"\0", b"")) for file in some)


def parse_pages(source: Source) -> Iterator[Page]:
    """Reads each rectangle and polygon as a line."""
    files, others = annotation_files(source, (".json",)), []
    first = (_load(source, file) for file in files[:_SAMPLED_FILES])
    key = _text_key(source, [shape for page in first if page for shape in page["shapes"]])
    for file in files:
        if (page := _load(source, file)) is None:
            others.append(file.name)
            continue
        if key == "label" and not source.columns and (other := _other_key(page["shapes"])):
            raise InputError(
                f"{file}: its shapes have both 'label' and {other!r}. Choose the text, as in "
                f"'data.columns=[imagePath, {other}]'."
            )
        try:
            lines = [_line(page, n, shape, key) for n, shape in enumerate(page["shapes"], start=1)]
        except ValueError as error:
            raise InputError(f"{file}: {error}.") from None
        yield Page(file, lines, str(page.get("imagePath") or ""))
    source.warn_of(f"Leaving out the JSON files of {source.place} that are not LabelMe's", others)


def _load(source: Source, file: Location) -> Record | None:
    """Returns a page's annotations, or None if the file holds something else."""
    require_size(file, MAX_EXPORT_BYTES)  # It may hold a copy of the image.
    page = parse_json(source.at(file), source.text(file), 1)
    if not isinstance(page, dict) or "shapes" not in page:
        return None
    if not isinstance(page["shapes"], list) or not all(isinstance(s, dict) for s in page["shapes"]):
        raise InputError(f"{file}: expected a list of shapes, but found {page['shapes']!s:.60}.")
    return page


def _text_key(source: Source, shapes: list[Record]) -> str:
    """Returns the key of the text. A `label` is a class if the shapes share only a few."""
    if source.columns:
        return source.columns[1]
    labels = {str(shape.get("label")) for shape in shapes}
    if len(labels) > max(1, len(shapes) / 10) or len(shapes) < 2:
        return "label"
    if other := _other_key(shapes):
        return other
    source.warn_once(
        f"{source.place}: the labels {sorted(labels)!s:.60} look like classes, so the shapes count "
        "as untranscribed. If they are the text, set 'data.columns=[imagePath, label]'."
    )
    return _TEXT_KEYS[0]


def _other_key(shapes: list[Record]) -> str | None:
    return next((key for key in _TEXT_KEYS if any(shape.get(key) for shape in shapes)), None)


def _line(page: Record, index: int, shape: Record, key: str) -> PageLine:
    text, kind = to_text(shape.get(key)), shape.get("shape_type") or "polygon"
    outline = from_pairs(shape.get("points"))
    if kind == "rectangle" and len(outline) == 2:
        outline = rectangle(*outline[0], *outline[1])
    region = Region(outline, page_size=to_size(page.get("imageWidth"), page.get("imageHeight")))
    flags = shape.get("flags")
    tags = [flag for flag, is_set in flags.items() if is_set] if isinstance(flags, dict) else []
    tags += [shape.get("label")] * (key != "label")
    illegible = shape.get("difficult") is True or bool(ILLEGIBLE_TAG.search(str(tags)))
    is_outline = kind in ("rectangle", "polygon", "rotation", "quadrilateral")
    fault = None if is_outline else f"is marked by a {kind!s:.30}, and not by a box or a polygon"
    return PageLine(str(index), text, region, illegible=illegible, fault=fault)
