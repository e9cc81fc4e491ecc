"""Reads ICDAR's and SROIE's box files: one file for each page, and one row for each line."""

import csv
import io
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
from raytrain_ocr.data.formats.source import IMAGE_SUFFIX, Source
from raytrain_ocr.data.formats.tables import count_filled
from raytrain_ocr.data.sample import Region, Sample, rectangle
from raytrain_ocr.location import Location

BOX_SUFFIXES = (".txt", ".csv")
_SAMPLED_FILES = 20

_NUMBER = r"(?i:[-+]?(?:\d++\.?\d*+(?:e[-+]?\d++)?|nan|inf))"
_COMMA = r" *+[,;\t] *+"
_CORNERS = re.compile(rf"\s*+((?:{_NUMBER}{_COMMA}){{7}}{_NUMBER}) *+(?:[,;\t](.*))?")
# ICDAR 2013 gives left, top, right and bottom. Spaces may separate them, before a quoted text.
_SIDES = re.compile(
    rf"\s*+(?!(?:{_NUMBER}{_COMMA}){{7}})((?:{_NUMBER}(?:{_COMMA}| ++)){{3}}{_NUMBER})"
    r'(?: *+[,;\t]| (?="))(.*)'
)
_POLYGON = re.compile(rf"\s*+(?:{_NUMBER}{_COMMA}){{12}}")
_QUOTED = re.compile(r'\s*+(?:([01]),)?"(.*)"\s*+')  # In RCTW-17, a 1 marks a difficult line.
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
            boxes = [
                found for row in rows if (found := _match_box(row.replace('","', ",").lstrip('"')))
            ]
            is_box_file = len(boxes) >= len(rows) / 2 and any(map(_is_plausible, boxes))
            counts.append(len(boxes) if is_box_file else 0)
    return max(counts) if counts and counts.count(0) <= len(counts) / 2 else 0


def _match_box(row: str) -> re.Match[str] | None:
    if re.search(rf"{IMAGE_SUFFIX}\b", row):  # A table of crops may say where each one came from.
        return None
    return _CORNERS.fullmatch(row) or _SIDES.fullmatch(row)


def _is_plausible(box: re.Match[str]) -> bool:
    """Returns whether the numbers outline a line, and are not a label such as `3,17,22,9,41`."""
    if box.re is _SIDES and not re.search(r'[^\W\d]|["#]', box[2]):
        return False
    a, b, c, d = (complex(*point) for point in _region(box[1]).outline)
    area, skew = abs(((c - a).conjugate() * (d - b)).imag) / 2, a + c - b - d  # 0 in a rectangle.
    return area >= max(16, (skew * skew.conjugate()).real)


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
    rows = _without_spreadsheet_marks(rows)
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
    return _without_markup(lines, has_corners)


def _without_spreadsheet_marks(rows: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Removes the quotes and the empty cells that a spreadsheet adds when it saves a box file."""
    texts = [row for _, row in rows]
    try:
        table = list(csv.reader(texts, strict=True))
    except csv.Error:
        return rows
    is_table = len(rows) > 1 and len(set(map(len, table))) == 1
    # One or two texts may well end in a comma.
    is_padded = is_table and sum(not cells[-1] for cells in table) > 2
    for quoting in (csv.QUOTE_ALL, csv.QUOTE_MINIMAL) if is_table else (csv.QUOTE_ALL,):
        saved = io.StringIO()
        csv.writer(saved, quoting=quoting).writerows(table)
        if saved.getvalue().split("\r\n")[:-1] == texts:
            filled = (cells[: count_filled(cells)] if is_padded else cells for cells in table)
            return [(row[0], ",".join(cells)) for row, cells in zip(rows, filled, strict=True)]
    return rows


def _without_markup(lines: list[Line], has_corners: bool) -> list[Line]:
    """Removes an extra column or quotes. In SROIE they are text, so every row must have them."""
    if all(_SCRIPT.match(line.text) for line in lines):
        return [line._replace(text=line.text.partition(",")[2]) for line in lines]
    quoted = [found for line in lines if (found := _QUOTED.fullmatch(line.text))]
    if len(quoted) < len(lines) or (has_corners and len(lines) == 1 and not quoted[0][1]):
        return lines
    return [
        line._replace(text=unescape_icdar(found[2]), illegible=found[1] == "1")
        for line, found in zip(lines, quoted, strict=True)
    ]


def _region(numbers: str) -> Region:
    points = to_points(re.findall(_NUMBER, numbers))
    if len(points) == 2:
        return Region(rectangle(*points[0], *points[1]))
    return Region(points, ordered=True)
