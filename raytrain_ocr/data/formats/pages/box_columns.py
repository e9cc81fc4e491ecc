"""Reads a line's box from the columns that a header names."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from raytrain_ocr.data.formats.pages.lines import PageLine, to_points
from raytrain_ocr.data.formats.predictions import labelled_by
from raytrain_ocr.data.formats.source import Source, normalize_column
from raytrain_ocr.data.formats.tables import TableLayout
from raytrain_ocr.data.sample import Region, rectangle

KNOWN_COLUMNS = "left,top,right,bottom or left,top,width,height or x1,y1,...,x4,y4"
_STARTS = (
    ("xmin", "ymin"),
    ("left", "top"),
    ("xtl", "ytl"),
    ("x0", "y0"),
    ("x1", "y1"),
    ("x", "y"),
    ("hpos", "vpos"),
)
_ENDS = (("xmax", "ymax"), ("right", "bottom"), ("xbr", "ybr"), ("x1", "y1"), ("x2", "y2"))
_SIZES = (("width", "height"), ("w", "h"))
_WHOLE_BOX = re.compile(r"(b|bounding)?box(es)?|polygons?|points|coord(inate)?s|quad")
_X = re.compile(r"(^|[\W_])(c?x(c|min|cent(er|re))?|left)\d*($|[\W_])", re.IGNORECASE)
_Y = re.compile(r"(^|[\W_])(c?y(c|min|cent(er|re))?|top)\d*($|[\W_])", re.IGNORECASE)
# `30,5` has a decimal comma. In `1,305` the comma may as well set off thousands.
_DECIMAL_COMMA = re.compile(r",(?!\d{3}$)")


class BoxColumns(NamedTuple):
    header: Sequence[str]
    indices: list[int]  # Of the x and the y of each point.
    ends_with_size: bool = False  # Whether the last two are a width and a height.

    def fits(self, cells: list[str]) -> bool:
        """Returns whether a row has a number in each column of the box."""
        return all(re.match(r"\s*[-+]?\d", "".join(cells[n : n + 1])) for n in self.indices)

    def line(
        self, file: Source, layout: TableLayout, name: str, number: int, cells: list[str]
    ) -> PageLine:
        """Returns the row that is in line `number` of the file."""
        written, text = [cells[index].strip() for index in self.indices], layout.label
        if layout.delimiter == ";":
            reject_thousands(file, number, written)
        numbers = [_DECIMAL_COMMA.sub(".", value) for value in written]
        try:
            points = to_points(numbers if any(numbers) else [])
        except ValueError as error:
            raise file.error(number, f"{error}.") from None
        region = Region(points, ordered=len(points) == 4)
        if len(points) == 2:
            (left, top), (x, y) = points
            right, bottom = (left + x, top + y) if self.ends_with_size else (x, y)
            region = Region(rectangle(left, top, right, bottom))
        row = dict(zip(map(normalize_column, self.header), cells, strict=False))
        illegible = row.get("difficult", "").strip().lower() in ("1", "true")
        model = labelled_by(row, "".join(self.header[text : text + 1]))
        return PageLine(name, cells[text], region, number, illegible, labelled_by=model)


def reject_thousands(file: Source, number: int, coordinates: Sequence[str]) -> None:
    """Raises InputError if a file with semicolons has `1.301`, and no other decimal point.

    Spreadsheets save semicolons in the countries that write a thousand as `1.000`.
    """
    dotted = [value for value in coordinates if "." in value]
    if dotted and all(re.fullmatch(r"\s*[1-9]\.\d{3}(,\d+)?\s*", value) for value in dotted):
        raise file.error(
            number,
            f"the point in {dotted[0].strip()} may set off thousands. Save the numbers without "
            "that mark or, if it is a decimal point, with commas between the cells.",
        )


def find_box_columns(header: Sequence[str]) -> BoxColumns | None:
    """Returns the columns of a polygon or an upright box, or None unless they are all known."""
    names = [re.sub(r"^(b|bounding)?box", "", normalize_column(name)) for name in header]

    def pairs(candidates: Sequence[tuple[str, str]]) -> list[list[int]]:
        known = (pair for pair in candidates if all(names.count(name) == 1 for name in pair))
        return [list(map(names.index, pair)) for pair in known]

    if len(corners := pairs([(f"x{n}", f"y{n}") for n in range(len(names))])) > 2:
        return BoxColumns(header, [index for corner in corners for index in corner])
    if {"angle", "rotation"}.isdisjoint(names):  # Tools turn a box around different points.
        for start in pairs(_STARTS)[:1]:
            # Beside a right and a bottom, a width and a height may be those of the image.
            for end in (*pairs(_ENDS), *pairs(_SIZES)):
                if end != start:
                    return BoxColumns(header, start + end, ends_with_size=end in pairs(_SIZES))
    return None


def box_names(names: Sequence[str]) -> list[str]:
    """Returns the columns or keys that seem to place a box, also in a way that is not known."""
    if known := find_box_columns(names):
        return [names[index] for index in known.indices]
    xs, ys = (list(filter(axis.search, names)) for axis in (_X, _Y))
    whole = [name for name in names if _WHOLE_BOX.fullmatch(normalize_column(name))]
    lower = {name.lower(): name for name in names}
    twins = [(x, x.replace("x", "y")) for x in lower if "x" in x]  # Such as `startX` and `startY`.
    twins = [(lower[x], lower[y]) for x, y in twins if y in lower]
    return whole + (xs + ys if xs and ys else [name for pair in twins for name in pair])
