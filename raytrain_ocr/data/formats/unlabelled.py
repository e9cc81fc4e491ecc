"""Reads images that need no labels: a folder, a list of paths, or any other source."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.formats import PAGE_FORMATS, holds_pages, open_source, read_samples
from raytrain_ocr.data.formats.labels import clean_samples
from raytrain_ocr.data.formats.listing import files_below, names_in
from raytrain_ocr.data.formats.locate import locate_images
from raytrain_ocr.data.formats.source import IMAGE_SUFFIX, Source, is_image, stem_of
from raytrain_ocr.data.formats.titles import TOP_ROWS, sample_lines
from raytrain_ocr.data.images import is_valid_text, printable
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

log = logging.getLogger(__name__)

IMAGES = "images"  # The format of a source that has only images or their paths.
TEXT_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv")


def open_unlabelled(given: SourceConfig, data: DataConfig) -> Source:
    """Works like `open_source`. `data.format` describes the labelled data, and does not apply."""
    data = data.model_copy(update={"format": None})
    source = Source.of(given, data)
    if source.format == IMAGES or (source.format is None and _has_only_images(source)):
        return replace(source, format=IMAGES)
    return open_source(given, data)


def read_unlabelled(source: Source) -> Iterator[Sample]:
    """Yields every line of the source with an empty label, also an untranscribed one."""
    if source.format == IMAGES:
        return locate_images(clean_samples(_read_images(source), source), source)
    samples = read_samples(source)
    is_one_page = source.format in ("alto", "page_xml", "boxes") and not source.place.is_folder()
    if source.format in PAGE_FORMATS and not is_one_page:
        samples = _warn_of_other_pages(source, samples)
    return (
        replace(
            s,
            label="",
            labelled_by=None,
            left_out=s.left_out if s.left_out == "illegible" else None,
        )
        for s in samples
    )


def is_image_folder(folder: Location, files: list[str]) -> bool:
    """Returns whether each image among its `files` is a line, and it is no other source."""
    if files and all(map(is_image, files)):  # Detection would list a large folder again.
        return True
    containers = [name for name in files if name.endswith((".parquet", ".mdb", ".arrow"))]
    if containers and not any(map(is_image, files)):
        return False
    # Beside other text files, a list of pages is not detected. `open_source` then asks for one.
    top = (name for name in files if "/" not in name and is_valid_text(name))
    lists = [name for name in top if name.lower().endswith((*TEXT_SUFFIXES, ".json"))]
    if any(map(holds_pages, [folder, *(folder / name for name in lists[:TOP_ROWS])])):
        return False
    if containers:
        log.warning(f"Reading the image files in {folder}, and not {containers[0]}.")
    return True


def _warn_of_other_pages(source: Source, samples: Iterator[Sample]) -> Iterator[Sample]:
    """Names the images that lie beside the annotated pages, and have no lines themselves."""
    stems: dict[Location, set[str]] = defaultdict(set)
    for sample in samples:
        assert isinstance(sample.image, Location)
        stems[sample.image.parent].add(stem_of(sample.image.name))
        yield sample
    if others := [
        printable(name)
        for folder, used in stems.items()
        for name in names_in(folder)
        if is_image(name) and stem_of(name) not in used
    ]:
        source.warn_once(
            f"Images beside the pages of {source.place} that have no outlined lines, and are not "
            f"read: {len(others):,}, such as {', '.join(others[:5])}."
        )


def _has_only_images(source: Source) -> bool:
    place = source.place
    if place.is_folder():
        return is_image_folder(place, files_below(place))
    if not place.exists() or not place.name.lower().endswith(TEXT_SUFFIXES):
        return is_image(place.name)
    top = [_path_in(line[:5000]) for _, line in islice(source.lines(), TOP_ROWS)]
    # A name such as `a.png copy.png` is one path, because it also ends in a suffix.
    has_labels = any(not is_image(t) and re.search(rf'{IMAGE_SUFFIX}"?[ ,;]', t) for t in top)
    return any(map(is_image, top)) and not has_labels and not any("\t" in line for line in top)


def _read_images(source: Source) -> Iterator[Sample]:
    place = source.place
    if not place.exists():
        raise InputError(f"{place} does not exist.")
    if place.is_folder():
        if not (names := list(filter(is_image, files_below(place)))):
            raise InputError(f"{place} holds no image.")
        yield from (Sample(name, "", image=place / name) for name in names)
    elif is_image(place.name):
        yield Sample(place.name, "", image=place)
    else:
        for number, line in sample_lines(source, lambda line: (_path_in(line), "")):
            yield Sample(_path_in(line), "", number)


def _path_in(line: str) -> str:
    """Removes the empty cells that a spreadsheet adds, and the quotes of it or of Windows."""
    return line.strip(" \t,;").removeprefix('"').removesuffix('"')
