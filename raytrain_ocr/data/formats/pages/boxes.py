"""Reads ICDAR's and SROIE's box files: one file for each page, and one row for each line."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from raytrain_ocr.data.formats.lists import unescape_icdar
from raytrain_ocr.data.formats.pages.files import (
    ImageFinder,
    Page,
    annotation_files,
    by_folder,
    head_of,
    samples_of,
)
from raytrain_ocr.data.formats.pages.lines import MAX_PAGE_FILE_BYTES, Line, require_size, to_points
from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.sample import Region, Sample, rectangle
from raytrain_ocr.location import Location

BOX_SUFFIXES = (".txt", ".csv")
_SAMPLED_FILES = 20

_NUMBER = r"(?i:[-+]?(?:\d++\.?\d*+(?:e[-+]?\d++)?|nan|inf))"
_COMMA = r" *+[,;\t] *+"
_CORNERS = re.compile(rf"\s*+((?:{_NUMBER}{_COMMA}){{7}}{_NUMBER}) *+(?:[,;\t](.*))?")
# ICDAR 2013 gives left, top, right and bottom. Spaces may separate them, before a quoted text.
_SIDES = re.compile(rf'\s*+((?:{_NUMBER}(?:{_COMMA}| ++)){{3}}{_NUMBER})(?: *+[,;\t]| (?="))(.*)')
_POLYGON = re.compile(rf"\s*+(?:{_NUMBER}{_COMMA}){{12}}")
_HEADER = re.compile(r"\W*(x_?[01]|x_?min|left)\W+(y_?[01]|y_?min|top)\b", re.IGNORECASE)
# ICDAR's multilingual sets (MLT) put one of these between the corners and the text.
_SCRIPT = re.compile(
    r"(Arabic|Bangla|Chinese|Hindi|Japanese|Korean|Latin|Symbols|Mixed|None|null),"
)


def read_boxes(source: Source) -> Iterator[Sample]:
    """Reads rows of `x1,y1,x2,y2,x3,y3,x4,y4,text`, or of `left, top, right, bottom, "text"`."""
    return samples_of(source, _pages(source))


def count_boxes(source: Source, files: Sequence[Location]) -> int:
    """Returns the most boxes that one of these files has, or 0 if they are not box files.

    Only the start of a few files in each folder is read.
    """
    return max((_count_in_folder(source, folder) for folder in by_folder(files)), default=0)


def _count_in_folder(source: Source, files: Sequence[Location]) -> int:
    counts = []
    for file in files[:_SAMPLED_FILES]:
        text = head_of(file).decode(source.encoding, "replace").replace("\0", "")
        if rows := [row for row in text.lstrip("\ufeff\ufffd").splitlines() if row.strip()]:
            boxes = sum(map(_is_plausible, rows))
            counts.append(boxes if boxes >= len(rows) / 2 else 0)
    return max(counts) if counts and counts.count(0) <= len(counts) / 2 else 0


def _is_plausible(row: str) -> bool:
    """Returns whether a row's numbers span an area. Those of a label like `1,2,3,4,5` do not."""
    found = _CORNERS.fullmatch(row) or _SIDES.fullmatch(row)
    if not found:
        return False
    points = _region(found[1]).outline
    edges = zip(points, points[1:] + points[:1], strict=True)
    return abs(sum(x0 * y1 - x1 * y0 for (x0, y0), (x1, y1) in edges)) / 2 >= 16


def _pages(source: Source) -> Iterator[Page]:
    files, finder = annotation_files(source, BOX_SUFFIXES), ImageFinder(source)
    # SROIE keeps other text files, with the same names, in a folder of their own.
    folders = [folder for folder in by_folder(files) if _count_in_folder(source, folder)]
    pages = [
        file
        for folder in folders or [files]
        for file in folder
        if len(files) == 1 or finder.find(file) or _count_in_folder(source, [file])
    ]
    if others := sorted(file.uri for file in set(files).difference(pages)):
        source.warn_once(
            f"Leaving out the text files of {source.place} that hold no boxes: {len(others):,}, "
            f"such as {others[0]}."
        )
    return (Page(file, _lines(replace(source, place=file))) for file in pages)


def _lines(file: Source) -> list[Line]:
    require_size(file.place, MAX_PAGE_FILE_BYTES)
    rows = [(number, row) for number, row in file.lines() if row.strip(" ,;\t")]
    rows = rows[1:] if rows and _HEADER.match(rows[0][1]) else rows
    if len(rows) > 1 and all(_POLYGON.match(row) for _, row in rows):
        raise file.error(rows[0][0], "it has more than four corners. Convert it to PAGE XML.")
    # One layout holds for the whole file, or a row that lacks a number would get another meaning.
    has_corners = any(_CORNERS.fullmatch(row) for _, row in rows[:_SAMPLED_FILES])
    lines = []
    for number, row in rows:
        if not (found := (_CORNERS if has_corners else _SIDES).fullmatch(row)):
            expected = "eight" if has_corners else "four or eight"
            raise file.error(
                number, f"expected {expected} coordinates and a text, but found {row[:60]!r}."
            )
        lines.append(Line(str(number), found[2] or "", _region(found[1]), number))
    if all(_SCRIPT.match(line.text) for line in lines):
        return [line._replace(text=line.text.partition(",")[2]) for line in lines]
    quoted = [re.fullmatch(r'\s*"(.*)"\s*', line.text) for line in lines]
    # SROIE quotes nothing, so there a pair of quotes is part of the text.
    if all(quoted) and (len(lines) > 1 or not has_corners):
        texts = (unescape_icdar(found[1]) for found in quoted if found)
        return [line._replace(text=text) for line, text in zip(lines, texts, strict=True)]
    return lines


def _region(numbers: str) -> Region:
    points = to_points(re.findall(_NUMBER, numbers))
    if len(points) == 2:
        return Region(rectangle(*points[0], *points[1]))
    return Region(points, ordered=True)
