"""Reads one table for many pages, in which each row has an image, a box and a text."""

from collections import Counter
from collections.abc import Iterator, Sequence

from raytrain_ocr.data.formats.pages.box_columns import KNOWN_COLUMNS, box_names, find_box_columns
from raytrain_ocr.data.formats.pages.lines import PageLine
from raytrain_ocr.data.formats.predictions import is_located_prediction
from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.formats.tables import find_table_layout, image_in, require_layout, table_rows
from raytrain_ocr.errors import InputError


def parse_pages(source: Source) -> Iterator[tuple[str, list[PageLine]]]:
    """Reads rows such as `image,left,top,right,bottom,text`, below a header that names them."""
    text = source.text()
    layout = require_layout(source, text)
    if not (box := find_box_columns(layout.header)):
        raise InputError(f"{source.place} has no header with the columns {KNOWN_COLUMNS}.")
    source.log_once(
        f"Cutting out the boxes of {source.place}. If each image is one line already, set "
        "data.format=table."
    )
    counts: Counter[str] = Counter()
    for number, cells in table_rows(source, text, layout):
        counts[image := image_in(source, layout, cells, number).strip()] += 1
        yield image, [box.line(source, layout, str(counts[image]), number, cells)]


def has_box_columns(source: Source) -> bool:
    """Returns whether a table's header names a box. Raises InputError for a box of unknown form."""
    layout = find_table_layout(source, source.text())
    if layout is None or is_located_prediction(layout.header):
        return False
    if find_box_columns(layout.header):
        return True
    reject_boxes(source, layout.header, "table")
    return False


def reject_boxes(source: Source, names: Sequence[str], as_lines: str) -> None:
    """Raises InputError if these columns or keys place a box, which the format would ignore."""
    found = box_names(names)
    if found and source.find_columns(names) and not is_located_prediction(names):
        raise InputError(
            f"{source.place} has boxes in {', '.join(map(repr, found))}, which cannot be read in "
            f"this form. If each image is one line already, set data.format={as_lines}. Otherwise "
            f"save a CSV file with the columns image, text, and {KNOWN_COLUMNS}."
        )
