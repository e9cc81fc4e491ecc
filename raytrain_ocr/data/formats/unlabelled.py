"""Reads the sources that have no labels: an image, a folder of images, or a list of their paths."""

import re
from collections.abc import Iterator

from raytrain_ocr.data.formats.detect import holds_pages
from raytrain_ocr.data.formats.folder_files import is_hidden
from raytrain_ocr.data.formats.image_paths import count_nearby, locate_images
from raytrain_ocr.data.formats.pages.box_columns import box_names
from raytrain_ocr.data.formats.source import IMAGE_SUFFIX, TOP_ROWS, Source, is_image
from raytrain_ocr.data.formats.tables import (
    DELIMITERS,
    TableLayout,
    count_filled,
    find_table_layout,
    image_in,
    table_rows,
    top_rows,
)
from raytrain_ocr.data.formats.titles import log_title, sample_lines
from raytrain_ocr.data.images import is_valid_text
from raytrain_ocr.data.sample import Sample

IMAGES = "images"  # The format of such a source.
TEXT_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv")
CONTAINER_SUFFIXES = (".parquet", ".mdb", ".arrow")


def is_image_folder(source: Source, files: list[str]) -> bool:
    """Returns whether each image among its `files` is a line, and it is no other source."""
    files = [name for name in files if not is_hidden(name)]
    if files and all(map(is_image, files)):  # Detection would list a large folder again.
        return True
    if not any(map(is_image, files)) and any(name.endswith(CONTAINER_SUFFIXES) for name in files):
        return False
    # Beside other text files, a list of pages is not detected. `open_source` then asks for one.
    top = (name for name in files if "/" not in name and is_valid_text(name))
    lists = [name for name in top if name.lower().endswith((*TEXT_SUFFIXES, ".json"))]
    places = [source.place, *(source.place / name for name in lists[:TOP_ROWS])]
    return not any(holds_pages(source.at(place)) for place in places)


def is_list_of_paths(source: Source) -> bool:
    if not _is_text(source):
        return False
    top = list(map(_path_in, source.top_lines()))
    # A name such as `a.png copy.png` is one path, because it also ends in a suffix.
    has_labels = any(not is_image(t) and re.search(rf'{IMAGE_SUFFIX}"?[ ,;]', t) for t in top)
    if not any(map(is_image, top)) or has_labels or any("\t" in line for line in top):
        return False
    # `a,b.png` is a label and an image, unless a file has that name.
    return not find_table_layout(source, "\n".join(top)) or count_nearby(source, top) > 0


def find_path_column(source: Source) -> TableLayout | None:
    """Returns the layout of a table whose header names the image, but no label and no box.

    A table of two columns is left to `open_source`, which takes the other one for the label.
    """
    text = source.text() if _is_text(source) else ""
    for delimiter in DELIMITERS:
        for index, cells in enumerate(top_rows(text, delimiter, quoted=True)):
            if any(re.search(IMAGE_SUFFIX, cell) for cell in cells):
                break
            images = [n for n, cell in enumerate(cells) if source.is_image_column(cell)]
            if len(images) == 1 and (named := count_filled(cells)) > 2:
                if any(map(source.is_label_column, cells)) or box_names(cells):
                    return None
                return TableLayout(delimiter, index + 1, images[0], named - 1, named, len(cells))
    return None


def read_path_column(source: Source, layout: TableLayout) -> Iterator[Sample]:
    def on_title(source: Source, line: int, cells: list[str]) -> None:
        if not any(map(source.is_image_column, cells)):
            log_title(source, line, cells)

    rows = table_rows(source, source.text(), layout, on_title=on_title)
    samples = (Sample(image_in(source, layout, cells, line), "", line) for line, cells in rows)
    return locate_images(samples, source)


def read_paths(source: Source) -> Iterator[Sample]:
    lines = sample_lines(source, lambda line: (_path_in(line), ""))
    samples = (Sample(_path_in(line), "", number) for number, line in lines)
    return locate_images(samples, source)


def _is_text(source: Source) -> bool:
    return source.place.name.lower().endswith(TEXT_SUFFIXES) and source.place.exists()


def _path_in(line: str) -> str:
    """Removes the empty cells that a spreadsheet adds, and the quotes of it or of Windows."""
    return line.strip(" \t,;").removeprefix('"').removesuffix('"')
