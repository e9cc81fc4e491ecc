"""Reads ICDAR's and SROIE's box files: one file for each page, and one row for each line."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raytrain_ocr.data.formats import tables
from raytrain_ocr.data.formats.pages import box_rows
from raytrain_ocr.data.formats.pages.box_columns import (
    KNOWN_COLUMNS,
    BoxColumns,
    box_names,
    find_box_columns,
)
from raytrain_ocr.data.formats.pages.files import ImageFinder, Page, annotation_files, by_folder
from raytrain_ocr.data.formats.pages.lines import MAX_PAGE_FILE_BYTES, PageLine, require_size
from raytrain_ocr.data.formats.source import Source, names_image
from raytrain_ocr.data.formats.tables import DELIMITERS, TableLayout, top_rows
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location

BOX_SUFFIXES = (".txt", ".csv", ".tsv")
_SAMPLED_FILES = 20


class _Header(NamedTuple):
    delimiter: str
    row: int  # Its index among the rows of the file.
    cells: list[str]
    box: BoxColumns


def parse_pages(source: Source) -> Iterator[Page]:
    """Reads rows of `x1,y1,x2,y2,x3,y3,x4,y4,text`, or of `left, top, right, bottom, "text"`.

    A header may give other columns, in any order.
    """
    files, finder = annotation_files(source, BOX_SUFFIXES), ImageFinder(source)
    # SROIE keeps other text files, with the same names, in a folder of their own.
    folders = [folder for folder in by_folder(files) if _count_in_folder(source, folder)]
    pages = [
        file
        for folder in folders or [files]
        for file in folder
        if len(files) == 1 or finder.find(file) or _count_in_folder(source, [file])
    ]
    others = sorted(file.uri for file in set(files).difference(pages))
    source.warn_of(f"Leaving out the text files of {source.place} that hold no boxes", others)
    first = [source.at(file) for file in pages[:_SAMPLED_FILES]]
    for page in first:
        reject_unknown_header(page)
    box_rows.reject_further_columns([file for file in first if not _find_header(_text(file))])
    titles: list[str] = []
    for file in pages:
        yield Page(file, _lines(source.at(file), titles))
    source.warn_of("Skipping rows as titles, not boxes", titles)


def count_boxes(source: Source, files: Sequence[Location]) -> int:
    """Returns the most boxes that one of these files has, or 0 if they are not box files.

    Only the start of a few files in each folder is read.
    """
    return max((_count_in_folder(source, folder) for folder in by_folder(files)), default=0)


def reject_unknown_header(file: Source) -> None:
    """Raises InputError if the file of one page has a header with a box that cannot be read."""
    text = file.head()
    if _find_header(text) or names_image(text):
        return
    for cells in (row for mark in DELIMITERS for row in top_rows(text, mark, quoted=True)[:1]):
        is_page = any(map(file.is_label_column, cells)) and not file.find_columns(cells)
        if is_page and (found := box_names(cells)):
            raise InputError(
                f"{file.place} has boxes in {', '.join(map(repr, found))}, which cannot be read in "
                f"this form. Save it with the columns text, and {KNOWN_COLUMNS}, without an angle."
            )


def _count_in_folder(source: Source, files: Sequence[Location]) -> int:
    counts = []
    for file in files[:_SAMPLED_FILES]:
        text = source.at(file).head().replace("\0", "").lstrip("\ufeff\ufffd")
        rows = [row for row in text.splitlines() if row.strip(box_rows.EMPTY_CELLS)]
        if len(rows) > 1 or (rows and not _find_header(text)):  # An empty page tells nothing.
            counts.append(_count_rows(source, text, rows))
    return max(counts) if counts and counts.count(0) <= len(counts) / 2 else 0


def _count_rows(source: Source, text: str, rows: list[str]) -> int:
    if header := _find_header(text):
        # A table that names an image in each row is not the file of one page.
        is_table = any(map(source.is_image_column, header.cells)) or any(map(names_image, rows))
        below = top_rows(text, header.delimiter, quoted=True)[header.row + 1 :]
        has_box = any(map(header.box.fits, below))
        return max(len(rows), 2) if has_box and not is_table else 0
    return box_rows.count_box_rows(rows)


def _text(file: Source) -> str:
    require_size(file.place, MAX_PAGE_FILE_BYTES)
    return file.text()


def _lines(file: Source, titles: list[str]) -> list[PageLine]:
    """Returns the lines of one file, and adds a description of each of its titles to `titles`."""

    def add_title(file: Source, number: int, cells: list[str]) -> None:
        if not find_box_columns(cells):
            titles.append(f"{file.place}, line {number}: {' '.join(cells).strip()!r:.60}")

    if header := _find_header(text := _text(file)):
        layout = _layout(file, header)
        quoted = tables.quotes_pair_up(text, layout.delimiter)
        lines = [
            header.box.line(file, layout, str(number), number, cells)
            for number, cells in tables.table_rows(file, text, layout, quoted, add_title)
        ]
        return lines if quoted else box_rows.without_markup(lines, has_corners=False)
    return box_rows.lines_without_header(file, add_title)


def _find_header(text: str) -> _Header | None:
    if not re.search(r"(?i)(?<![a-z])(y|ymin|ytl|top)(?![a-z])", text[:8192]):
        return None  # This spares most files the parsing below.
    for delimiter in f"{DELIMITERS} ":
        for index, cells in enumerate(top_rows(text, delimiter, quoted=True)):
            if cells and not box_rows.is_title(delimiter.join(cells)):
                break
            if box := find_box_columns(cells):
                return _Header(delimiter, index, cells, box)
    return None


def _layout(file: Source, header: _Header) -> TableLayout:
    """Finds the column of the text. If the header names only the box, the text follows it."""
    names, named = header.cells, tables.count_filled(header.cells)
    others = [index for index in range(named) if index not in header.box.indices]
    texts = [index for index in others if file.is_label_column(names[index])]
    if others and len(texts) != 1:
        listed = [names[index].strip() for index in texts or others]
        raise file.error(
            header.row + 1,
            f"cannot tell the text among {listed[:12]}. Name it, as in "
            f"'data.columns=[image, {listed[-1]}]'.",
        )
    text = (texts or [named])[0]
    named = max(named, text + 1)
    return TableLayout(header.delimiter, header.row + 1, 0, text, named, max(named, len(names)))
