"""Names the formats that are not read, so that a refusal says what a file is and what to do."""

import posixpath
import re
from collections import Counter
from typing import Any

from raytrain_ocr.data.formats.source import TOP_ROWS
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location

_CONVERT = "Convert it to one CSV file with the columns image,left,top,right,bottom,text."
# A format is known by these keys, which its outermost object has.
_BY_KEYS = {
    "COCO": {"images", "annotations"},
    "COCO-Text or TextOCR": {"imgs", "anns"},
    "HierText": {"info", "annotations"},
    "Datumaro": {"categories", "items"},
    "FUNSD": {"form"},
    "CORD": {"valid_line"},
    "Supervisely": {"size", "objects"},
    "VGG Image Annotator": {"_via_img_metadata"},
    "Amazon Textract": {"Blocks"},
    "Google Vision": {"textAnnotations"},
    "Azure Document Intelligence": {"analyzeResult"},
}
# These are known by a pattern that each of their first rows matches.
_BY_ROWS = {
    "YOLO": re.compile(r"\d+(?=.*\.)( +[01](\.\d+(e-\d+)?)?){4,} *"),
    "Tesseract's box files": re.compile(r"(WordStr|[^ ]{1,4}| )(?=.* \d\d)( \d+){4} 0( #.*)? *"),
    "Total-Text": re.compile(r"x: \[\[.*"),
}


class ForeignFormat(InputError):
    """A source is in a known format that is not read."""


def foreign_error(place: Location, name: str) -> ForeignFormat:
    return ForeignFormat(f"{place} is in the format of {name}, which is not read. {_CONVERT}")


def foreign_json(document: dict[str, Any]) -> str | None:
    """Returns the name of a known format that has these keys. A text under one is a label."""
    keys = {key for key, value in document.items() if isinstance(value, list | dict)}
    return next((name for name, own in _BY_KEYS.items() if own <= keys), None)


def foreign_text(head: str) -> str | None:
    """Returns the name of a known format that begins with this text."""
    if head.startswith("level\tpage_num\tblock_num"):
        return "Tesseract's TSV output"
    lines = head.splitlines()[:TOP_ROWS]
    known = (name for name, row in _BY_ROWS.items() if lines and all(map(row.fullmatch, lines)))
    return next(known, None)


def sidecar_error(folder: Location, files: list[str], images: list[str]) -> InputError | None:
    """Returns an error if most images have a file of the same name, which may annotate them."""
    stems = {posixpath.splitext(posixpath.basename(name))[0] for name in images}
    others = (posixpath.basename(name).rpartition(".") for name in set(files).difference(images))
    suffixes = Counter(suffix.lower() for stem, _, suffix in others if stem in stems)
    for suffix, count in suffixes.most_common(1):
        if suffix == "box":
            return foreign_error(folder, "Tesseract's box files")
        if count > len(images) / 2:
            return InputError(
                f"{folder} has a .{suffix} file for its images, in a format that is not read. "
                f"{_CONVERT}"
            )
    return None
