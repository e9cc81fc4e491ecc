"""Finds the images that `predict` is given. It opens none of them, except to cut up a page."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import TYPE_CHECKING, NamedTuple

from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.cutting import by_page, cut_lines
from raytrain_ocr.data.formats.listing import files_below
from raytrain_ocr.data.formats.source import is_image
from raytrain_ocr.data.formats.unlabelled import (
    TEXT_SUFFIXES,
    is_image_folder,
    open_unlabelled,
    read_unlabelled,
)
from raytrain_ocr.data.images import SUFFIXES
from raytrain_ocr.data.parallel import in_threads
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.storage import shards
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

if TYPE_CHECKING:
    from raytrain_ocr.data.storage.dataset import Split

log = logging.getLogger(__name__)

_LISTING_SUFFIXES = (*TEXT_SUFFIXES, ".xml", ".json", ".jsonl", ".parquet", ".mdb")
PAGE_THREADS = 2  # A decoded scan can take hundreds of megabytes.


class Images(NamedTuple):
    """Lines to read. Those of a page still have their `region`, until `cut_pages`."""

    samples: Iterable[Sample]
    total: int | None  # It is unknown for a source that is read as a stream.


def find_images(paths: Sequence[str], data: DataConfig) -> Images:
    """Returns the lines of all paths, in order. A source that cannot be opened raises at once.

    Args:
        paths: Image files, folders of them, lists of images, or any other source.
        data: Says how to read the last two.
    """
    parts, totals = zip(*(_find(path, data) for path in paths), strict=True)
    return Images(chain(*parts), None if None in totals else sum(totals))


def cut_pages(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Gives each line of a page an image of its own. Other samples pass unchanged."""
    for on_pages, group in groupby(samples, lambda sample: sample.region is not None):
        if on_pages:
            yield from chain.from_iterable(in_threads(cut_lines, by_page(group), PAGE_THREADS))
        else:
            yield from group


def samples_of(split: "Split") -> Iterator[Sample]:
    for row in split.rows:
        name, image, fault = (split.dataset.value(key, row) for key in ("name", "image", "fault"))
        yield Sample(name, "", image=image, fault=fault)


def _find(path: str, data: DataConfig) -> Images:
    place = Location.of(path)
    if is_image(path) and not os.path.isdir(path):  # This spares S3 a request for each file.
        return Images([Sample(path, "", image=place)], 1)
    if place.is_folder():
        files = files_below(place)
        if shards.MANIFEST in files:
            return _open_pack(place)
        if is_image_folder(place, files):
            if not (names := list(filter(is_image, files))):
                raise InputError(f"{path} holds no image ({', '.join(SUFFIXES)}).")
            samples = (Sample(os.path.join(path, name), "", image=place / name) for name in names)
            return Images(samples, len(names))
    elif not path.lower().endswith(_LISTING_SUFFIXES):
        return Images([Sample(path, "", image=place)], 1)
    source = open_unlabelled(SourceConfig(path=path), data)
    return Images(_legible(read_unlabelled(source), place), None)


def _open_pack(folder: Location) -> Images:
    # These imports are here because they would delay the first result of every other source.
    from raytrain_ocr.data.storage.dataset import Dataset
    from raytrain_ocr.data.storage.packing import Pack

    dataset = Dataset([Pack(str(folder), folder)])
    return Images(samples_of(dataset.whole()), len(dataset))


def _legible(samples: Iterator[Sample], source: Location) -> Iterator[Sample]:
    kept = skipped = 0
    for sample in samples:
        if sample.left_out:
            skipped += 1
        else:
            kept += 1
            yield sample
    if skipped:
        log.info(f"Left out as illegible: {skipped:,} of the lines of {source}.")
    if not kept:
        raise InputError(f"{source} has no line to read.")
