"""Reads ICDAR's and SROIE's box files: one file for each page, and one row for each line."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, dropwhile, takewhile
from typing import NamedTuple

from raytrain_ocr.data.formats.lists import unescape_icdar
from raytrain_ocr.data.formats.pages.box_columns import KNOWN_COLUMNS, BoxColumns, find_box_columns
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
from raytrain_ocr.data.formats.tables import (
    DELIMITERS,
    TableLayout,
    count_filled,
    quotes_pair_up,
    table_rows,
    top_rows,
)
from raytrain_ocr.data.formats.titles import TOP_ROWS
from raytrain_ocr.data.sample import Region, Sample, rectangle
from raytrain_ocr.location import Location

BOX_SUFFIXES = (".txt", ".csv", ".tsv")
_SAMPLED_FILES = 20
_EMPTY_CELLS = " ,;\t"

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
_ROW_NUMBER = re.compile(rf"\s*+\d++{_COMMA}")
_NUMERIC_CELL = re.compile(rf'(?:^|[,;\t])[ "]*+{_NUMBER}[ "]*+(?=[,;\t]|$)|(?<!\S)\d++ \d++ \d')
_FURTHER_CELL = re.compile(r"\t|[,;](?! )")
_ADD_HEADER = f"Add a header row that names each column: text, and {KNOWN_COLUMNS}."
# ICDAR's multilingual sets (MLT) put one of these between the corners and the text.
_SCRIPT = re.compile(
    r"(Arabic|Bangla|Chinese|Hindi|Japanese|Korean|Latin|Symbols|Mixed|None|null),"
)


class _Header(NamedTuple):
    delimiter: str
    row: int  # Its index among the rows of the file.
    cells: list[str]
    box: BoxColumns


def read_boxes(source: Source) -> Iterator[Sample]:
    """Reads rows of `x1,y1,x2,y2,x3,y3,x4,y4,text`, or of `left, top, right, bottom, "text"`.

    A header may give other columns, in any order.
    """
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
        text = text.lstrip("\ufeff\ufffd")
        rows = [row for row in text.splitlines() if row.strip(_EMPTY_CELLS)]
        if len(rows) > 1 or (rows and not _find_header(text)):  # An empty page tells nothing.
            counts.append(_count_rows(source, text, rows))
    return max(counts) if counts and counts.count(0) <= len(counts) / 2 else 0


def _count_rows(source: Source, text: str, rows: list[str]) -> int:
    if header := _find_header(text):
        # A table that names an image in each row is not the file of one page.
        is_table = any(map(source.is_image_column, header.cells)) or any(map(_names_image, rows))
        below = top_rows(text, header.delimiter, quoted=True)[header.row + 1 :]
        has_box = any(map(header.box.fits, below))
        return max(len(rows), 2) if has_box and not is_table else 0
    rows = [re.sub(r'"([,;\t])"', r"\1", row).lstrip('"') for row in dropwhile(_is_title, rows)]
    boxes = [found for row in rows if (found := _match_box(row))]
    shifted = (_match_box(_ROW_NUMBER.sub("", box[0], count=1)) for box in boxes)
    fits = any(_is_plausible(box) for box in chain(boxes, shifted) if box)
    return len(boxes) if fits and len(boxes) >= len(rows) / 2 else 0


def _match_box(row: str) -> re.Match[str] | None:
    return None if _names_image(row) else _CORNERS.fullmatch(row) or _SIDES.fullmatch(row)


def _names_image(row: str) -> bool:
    return bool(re.search(rf"{IMAGE_SUFFIX}\b", row))


def _is_title(row: str) -> bool:
    """Returns whether a row at the top has too few numbers to be a box, even a mistyped one."""
    found = _NUMERIC_CELL.findall(row)
    return len(found) < 2 and not any(" " in cell.strip(' ,;\t"') for cell in found)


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
    _reject_further_columns([replace(source, place=file) for file in pages[:_SAMPLED_FILES]])
    titles: list[str] = []
    for file in pages:
        yield Page(file, _lines(replace(source, place=file), titles))
    if titles:
        source.warn_once(
            f"Skipping rows as titles, not boxes: {len(titles):,}, such as {titles[0]}."
        )


def _lines(file: Source, titles: list[str]) -> list[Line]:
    """Returns the lines of one file, and adds a description of each of its titles to `titles`."""

    def add_title(file: Source, number: int, cells: list[str]) -> None:
        if not find_box_columns(cells):
            titles.append(f"{file.place}, line {number}: {' '.join(cells).strip()!r:.60}")

    require_size(file.place, MAX_PAGE_FILE_BYTES)
    if header := _find_header(text := file.text()):
        layout = _layout(file, header)
        quoted = quotes_pair_up(text, layout.delimiter)
        lines = [
            header.box.line(file, str(number), number, cells, layout.label)
            for number, cells in table_rows(file, text, layout, quoted, add_title)
        ]
        return lines if quoted else _without_markup(lines, has_corners=False)
    rows = _filled_rows(file)
    top = list(takewhile(lambda row: _is_title(row[1]), rows[: min(TOP_ROWS, len(rows) - 1)]))
    for number, row in top:
        if len(re.findall(r"[,;\t][^,;\t]", row)) > 3:
            raise file.error(number, f"cannot tell the columns {row[:60]!r}. {_ADD_HEADER}")
        add_title(file, number, [row.strip(_EMPTY_CELLS)])
    return _lines_without_header(file, _without_spreadsheet_marks(rows[len(top) :]))


def _find_header(text: str) -> _Header | None:
    if not re.search(r"(?i)(?<![a-z])(y|ymin|ytl|top)(?![a-z])", text[:8192]):
        return None  # This spares most files the parsing below.
    for delimiter in f"{DELIMITERS} ":
        for index, cells in enumerate(top_rows(text, delimiter, quoted=True)):
            if cells and not _is_title(delimiter.join(cells)):
                break
            if box := find_box_columns(cells):
                return _Header(delimiter, index, cells, box)
    return None


def _layout(file: Source, header: _Header) -> TableLayout:
    """Finds the column of the text. If the header names only the box, the text follows it."""
    names, named = header.cells, count_filled(header.cells)
    others = [index for index in range(named) if index not in header.box.indices]
    texts = [index for index in others if file.is_label_column(names[index])]
    if len(texts or others) > 1:
        listed = [names[index].strip() for index in texts or others]
        raise file.error(
            header.row + 1,
            f"cannot tell the text among {listed[:12]}. Name it, as in "
            f"'data.columns=[image, {listed[0]}]'.",
        )
    text = (texts or others or [named])[0]
    named = max(named, text + 1)
    return TableLayout(header.delimiter, header.row + 1, 0, text, named, max(named, len(names)))


def _filled_rows(file: Source) -> list[tuple[int, str]]:
    return [(number, row) for number, row in file.lines() if row.strip(_EMPTY_CELLS)]


def _reject_further_columns(files: list[Source]) -> None:
    """Raises InputError if all rows have more cells than a box and a text, but no header.

    Some texts have commas, but not all of them, and seldom without a space.
    """
    rows = []
    for file in files:
        require_size(file.place, MAX_PAGE_FILE_BYTES)
        if not _find_header(file.text()):
            rows += [(file, *row) for row in _filled_rows(file)[:TOP_ROWS] if not _is_title(row[1])]
    rests = [_after_box(row) for _, _, row in rows]
    filled = sum(bool(_FURTHER_CELL.search(rest.rstrip(_EMPTY_CELLS))) for rest in rests)
    if all(map(_FURTHER_CELL.search, rests)) and filled > len(rows) / 2:
        file, number, row = rows[0]
        raise file.error(
            number,
            f"each row has more cells than a box and a text, such as {row[:60]!r}. {_ADD_HEADER}",
        )


def _after_box(row: str) -> str:
    """Returns what follows a row's numbers, without quoted text and known columns."""
    row = re.sub(rf'"({_NUMBER})"', r"\1", row)
    if not (found := _CORNERS.fullmatch(row) or _SIDES.fullmatch(row)) or _POLYGON.match(row):
        return ""  # It gets an error of its own.
    rest = found[2] or ""
    if ", " in found[1]:  # A space follows each comma, so it tells nothing.
        rest = rest.replace(", ", ",")
    if re.fullmatch(r'\s*+[01],".*",*', rest):
        return ""
    rest = rest.partition(",")[2] if _SCRIPT.match(rest) else rest
    others = "".join(mark for mark in ",;\t" if mark not in found[1])
    return re.sub(rf'".*"|[{others}\0]', "_", rest)


def _lines_without_header(file: Source, rows: list[tuple[int, str]]) -> list[Line]:
    if rows and all(_POLYGON.match(row) for _, row in rows):
        raise file.error(rows[0][0], f"it has more than four corners. {_ADD_HEADER}")
    # One layout holds for the whole file, or a row that lacks a number would get another meaning.
    has_corners = any(_CORNERS.fullmatch(row) for _, row in rows[:_SAMPLED_FILES])
    lines = []
    for number, row in rows:
        if not (found := (_CORNERS if has_corners else _SIDES).fullmatch(row)):
            expected = "eight" if has_corners else "four or eight"
            raise file.error(
                number, f"expected {expected} coordinates and a text, but found {row[:60]!r}."
            )
        region = _region(found[1])
        (left, top), _, (right, bottom), _ = region.outline
        if not has_corners and (right < left or bottom < top):
            raise file.error(
                number,
                f"{found[1]} cannot be left, top, right and bottom. Are the last two a width and "
                f"a height? {_ADD_HEADER}",
            )
        lines.append(Line(str(number), found[2] or "", region, number))
    return _without_markup(lines, has_corners)


def _without_spreadsheet_marks(rows: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Removes the quotes and the empty cells that a spreadsheet adds when it saves a box file."""
    texts = [row for _, row in rows]
    delimiter = found[0] if (found := re.search(r"[,;\t]", "".join(texts[:1]))) else ","
    try:
        table = list(csv.reader(texts, delimiter=delimiter, strict=True))
    except csv.Error:
        return rows
    is_table = len(rows) > 1 and len(set(map(len, table))) == 1
    # One or two texts may well end in a comma.
    is_padded = is_table and sum(not cells[-1] for cells in table) > 2
    for quoting in (csv.QUOTE_ALL, csv.QUOTE_MINIMAL) if is_table else (csv.QUOTE_ALL,):
        saved = io.StringIO()
        csv.writer(saved, delimiter=delimiter, quoting=quoting).writerows(table)
        if saved.getvalue().split("\r\n")[:-1] == texts:
            filled = (cells[: count_filled(cells)] if is_padded else cells for cells in table)
            return [(r[0], delimiter.join(cells)) for r, cells in zip(rows, filled, strict=True)]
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
