"""Reads the sources that have no labels: an image, a folder of images, or a list of their paths."""

import re
from collections.abc import Iterator
from itertools import islice

from raytrain_ocr.data.formats import holds_pages
from raytrain_ocr.data.formats.labels import clean_samples
from raytrain_ocr.data.formats.locate import locate_images
from raytrain_ocr.data.formats.source import IMAGE_SUFFIX, Source, is_image
from raytrain_ocr.data.formats.titles import TOP_ROWS, sample_lines
from raytrain_ocr.data.images import is_valid_text
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.location import Location

IMAGES = "images"  # The format of such a source.
TEXT_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv")
CONTAINER_SUFFIXES = (".parquet", ".mdb", ".arrow")


def is_image_folder(folder: Location, files: list[str]) -> bool:
    """Returns whether each image among its `files` is a line, and it is no other source."""
    if files and all(map(is_image, files)):  # Detection would list a large folder again.
        return True
    if not any(map(is_image, files)) and any(name.endswith(CONTAINER_SUFFIXES) for name in files):
        return False
    # Beside other text files, a list of pages is not detected. `open_source` then asks for one.
    top = (name for name in files if "/" not in name and is_valid_text(name))
    lists = [name for name in top if name.lower().endswith((*TEXT_SUFFIXES, ".json"))]
    return not any(map(holds_pages, [folder, *(folder / name for name in lists[:TOP_ROWS])]))


def is_list_of_paths(source: Source) -> bool:
    if not source.place.exists() or not source.place.name.lower().endswith(TEXT_SUFFIXES):
        return False
    top = [_path_in(line[:5000]) for _, line in islice(source.lines(), TOP_ROWS)]
    # A name such as `a.png copy.png` is one path, because it also ends in a suffix.
    has_labels = any(not is_image(t) and re.search(rf'{IMAGE_SUFFIX}"?[ ,;]', t) for t in top)
    return any(map(is_image, top)) and not has_labels and not any("\t" in line for line in top)


def read_paths(source: Source) -> Iterator[Sample]:
    lines = sample_lines(source, lambda line: (_path_in(line), ""))
    samples = (Sample(_path_in(line), "", number) for number, line in lines)
    return locate_images(clean_samples(samples, source), source)


def _path_in(line: str) -> str:
    """Removes the empty cells that a spreadsheet adds, and the quotes of it or of Windows."""
    return line.strip(" \t,;").removeprefix('"').removesuffix('"')
