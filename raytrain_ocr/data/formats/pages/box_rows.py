"""Reads the rows of a box file that has no header. A row that fits no known layout is refused."""

import csv
import io
import re
from collections.abc import Callable
from itertools import chain, dropwhile, takewhile

from raytrain_ocr.data.formats.lists import unescape_icdar
from raytrain_ocr.data.formats.pages.box_columns import KNOWN_COLUMNS, reject_thousands
from raytrain_ocr.data.formats.pages.lines import PageLine, to_points
from raytrain_ocr.data.formats.source import TOP_ROWS, Source, names_image
from raytrain_ocr.data.formats.tables import count_filled
from raytrain_ocr.data.sample import Region, rectangle

EMPTY_CELLS = " ,;\t"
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


def lines_without_header(
    file: Source, on_title: Callable[[Source, int, list[str]], None]
) -> list[PageLine]:
    rows = _filled_rows(file)
    top = list(takewhile(lambda row: is_title(row[1]), rows[: min(TOP_ROWS, len(rows) - 1)]))
    for number, row in top:
        if len(re.findall(r"[,;\t][^,;\t]", row)) > 3:
            raise file.error(number, f"cannot tell the columns {row[:60]!r}. {_ADD_HEADER}")
        on_title(file, number, [row.strip(EMPTY_CELLS)])
    return _to_lines(file, _without_spreadsheet_marks(rows[len(top) :]))


def count_box_rows(rows: list[str]) -> int:
    """Returns how many rows are boxes, also after an index, or 0 unless most of them are."""
    rows = [re.sub(r'"([,;\t])"', r"\1", row).lstrip('"') for row in dropwhile(is_title, rows)]
    boxes = [found for row in rows if (found := _match_box(row))]
    shifted = (_match_box(_ROW_NUMBER.sub("", box[0], count=1)) for box in boxes)
    fits = any(_is_plausible(box) for box in chain(boxes, shifted) if box)
    return len(boxes) if fits and len(boxes) >= len(rows) / 2 else 0


def reject_further_columns(files: list[Source]) -> None:
    """Raises InputError if all rows have more cells than a box and a text, but no header.

    Some texts have commas, but not all of them, and seldom without a space.
    """
    top = ((file, *row) for file in files for row in _filled_rows(file)[:TOP_ROWS])
    rows = [row for row in top if not is_title(row[2])]
    rests = [_after_box(row) for _, _, row in rows]
    filled = sum(bool(_FURTHER_CELL.search(rest.rstrip(EMPTY_CELLS))) for rest in rests)
    if all(map(_FURTHER_CELL.search, rests)) and filled > len(rows) / 2:
        file, number, row = rows[0]
        raise file.error(
            number,
            f"each row has more cells than a box and a text, such as {row[:60]!r}. {_ADD_HEADER}",
        )


def is_title(row: str) -> bool:
    """Returns whether a row at the top has too few numbers to be a box, even a mistyped one."""
    found = _NUMERIC_CELL.findall(row)
    return len(found) < 2 and not any(" " in cell.strip(' ,;\t"') for cell in found)


def without_markup(lines: list[PageLine], has_corners: bool) -> list[PageLine]:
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


def _filled_rows(file: Source) -> list[tuple[int, str]]:
    return [(number, row) for number, row in file.lines() if row.strip(EMPTY_CELLS)]


def _match_box(row: str) -> re.Match[str] | None:
    return None if names_image(row) else _CORNERS.fullmatch(row) or _SIDES.fullmatch(row)


def _is_plausible(box: re.Match[str]) -> bool:
    """Returns whether the numbers outline a line, and are not a label such as `3,17,22,9,41`."""
    if box.re is _SIDES and not re.search(r'[^\W\d]|["#]', box[2]):
        return False
    a, b, c, d = (complex(*point) for point in _region(box[1]).outline)
    area, skew = abs(((c - a).conjugate() * (d - b)).imag) / 2, a + c - b - d  # 0 in a rectangle.
    return area >= max(16, (skew * skew.conjugate()).real)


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


def _to_lines(file: Source, rows: list[tuple[int, str]]) -> list[PageLine]:
    if rows and all(_POLYGON.match(row) for _, row in rows):
        raise file.error(rows[0][0], f"it has more than four corners. {_ADD_HEADER}")
    # One layout holds for the whole file, or a row that lacks a number would get another meaning.
    has_corners = any(_CORNERS.fullmatch(row) for _, row in rows[:TOP_ROWS])
    lines = []
    for number, row in rows:
        if not (found := (_CORNERS if has_corners else _SIDES).fullmatch(row)):
            expected = "eight" if has_corners else "four or eight"
            raise file.error(
                number, f"expected {expected} coordinates and a text, but found {row[:60]!r}."
            )
        if len(set(re.findall(r"[,;\t]", found[1]))) > 1:
            raise file.error(number, f"its commas may be parts of numbers. {_ADD_HEADER}")
        if ";" in found[1]:
            reject_thousands(file, number, found[1].split(";"))
        region = _region(found[1])
        (left, top), _, (right, bottom), _ = region.outline
        if not has_corners and (right < left or bottom < top):
            raise file.error(
                number,
                f"{found[1]} cannot be left, top, right and bottom. Are the last two a width and "
                f"a height? {_ADD_HEADER}",
            )
        lines.append(PageLine(str(number), found[2] or "", region, number))
    return without_markup(lines, has_corners)


def _without_spreadsheet_marks(rows: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Removes the quotes and the empty cells that a spreadsheet adds when it saves a box file."""
    texts = [row for _, row in rows]
    delimiter = found[0] if (found := re.search(r"[,;\t]", "".join(texts[:1]))) else ","
    try:
        table = list(csv.reader(texts, delimiter=delimiter, strict=True))
    except csv.Error:
        return rows
    if any(delimiter in cell for cells in table for cell in cells[: 8 if len(cells) > 8 else 4]):
        return rows  # Without its quotes, "1,301" would become two numbers.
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


def _region(numbers: str) -> Region:
    points = to_points(re.findall(_NUMBER, numbers))
    if len(points) == 2:
        return Region(rectangle(*points[0], *points[1]))
    return Region(points, ordered=True)
