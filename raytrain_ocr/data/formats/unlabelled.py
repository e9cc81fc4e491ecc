"""Reads images that need no labels: a folder, a list of paths, or any other source."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.formats import holds_pages, open_source, read_samples
from raytrain_ocr.data.formats.labels import clean_samples
from raytrain_ocr.data.formats.listing import files_below
from raytrain_ocr.data.formats.locate import locate_images
from raytrain_ocr.data.formats.source import IMAGE_SUFFIX, Source, is_image
from raytrain_ocr.data.formats.titles import TOP_ROWS, sample_lines
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError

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
    return (
        replace(
            s,
            label="",
            labelled_by=None,
            left_out=s.left_out if s.left_out == "illegible" else None,
        )
        for s in read_samples(source)
    )


def _has_only_images(source: Source) -> bool:
    place = source.place
    if place.is_folder():
        return any(map(is_image, files_below(place))) and not holds_pages(place)
    if not place.exists() or not place.name.lower().endswith(TEXT_SUFFIXES):
        return is_image(place.name)
    top = [_path_in(line[:5000]) for _, line in islice(source.lines(), TOP_ROWS)]
    has_labels = any(re.search(rf'{IMAGE_SUFFIX}"?[\t ,;]', line) for line in top)
    return any(map(is_image, top)) and not has_labels and not any("\t" in line for line in top)


def _read_images(source: Source) -> Iterator[Sample]:
    place = source.place
    if not place.exists():
        raise InputError(f"{place} does not exist.")
    if place.is_folder():
        for name in filter(is_image, files_below(place)):
            yield Sample(name, "", image=place / name)
    elif is_image(place.name):
        yield Sample(place.name, "", image=place)
    else:
        for number, line in sample_lines(source, lambda line: (_path_in(line), "")):
            yield Sample(_path_in(line), "", number)


def _path_in(line: str) -> str:
    """Removes the empty cells that a spreadsheet adds, and the quotes of it or of Windows."""
    return line.strip(" \t,;").removeprefix('"').removesuffix('"')
