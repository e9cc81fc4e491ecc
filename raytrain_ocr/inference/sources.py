"""Finds the images that `predict` is given. It opens only pages, and files on S3."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import TYPE_CHECKING, Literal, NamedTuple

from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.cutting import MAX_PAGE_BYTES, by_page, cut_lines
from raytrain_ocr.data.formats.listing import files_below
from raytrain_ocr.data.formats.plugin_formats import plugin_format_of
from raytrain_ocr.data.formats.source import Source, is_image
from raytrain_ocr.data.formats.unlabelled import (
    TEXT_SUFFIXES,
    is_image_folder,
    open_unlabelled,
    read_unlabelled,
)
from raytrain_ocr.data.images import SUFFIXES, UnreadableImage, read_image_file
from raytrain_ocr.data.parallel import in_threads
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.storage import shards
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

if TYPE_CHECKING:
    from raytrain_ocr.data.storage.dataset import Split

_LISTING_SUFFIXES = (*TEXT_SUFFIXES, ".xml", ".json", ".jsonl", ".parquet", ".mdb")
_PACKED_FIELDS = ("name", "line", "image", "fault", "page")
PAGE_THREADS = 2  # A decoded scan can take hundreds of megabytes.
S3_THREADS = 32  # Each image costs a few round trips.


class Images(NamedTuple):
    """Lines to read. Those of a page still have their `region`, until `cut_pages`."""

    samples: Iterable[Sample]  # They can be iterated more than once.
    total: int | None  # It is unknown for a source that is read as a stream.


@dataclass(frozen=True)
class _Repeatable:
    start: Callable[[], Iterator[Sample]]

    def __iter__(self) -> Iterator[Sample]:
        return self.start()


def find_images(paths: Sequence[str], data: DataConfig) -> Images:
    """Returns the lines of all paths, in order. A source that cannot be opened raises at once.

    Args:
        paths: Image files, folders of them, lists of images, or any other source.
        data: Says how to read the last two.
    """
    parts, totals = zip(*(_find(path, data) for path in paths), strict=True)
    return Images(_Repeatable(lambda: chain(*parts)), None if None in totals else sum(totals))


def cut_pages(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Gives each line of a page an image of its own, and downloads the files on S3 ahead."""
    for kind, group in groupby(samples, _kind):
        if kind == "page":
            yield from chain.from_iterable(in_threads(cut_lines, by_page(group), PAGE_THREADS))
        elif kind == "remote":
            yield from in_threads(_downloaded, group, S3_THREADS)
        else:
            yield from group


def openable(files: Iterable[Location]) -> list[Location]:
    """Returns the files that this process can read. An outage of S3 raises OSError."""

    def if_readable(file: Location) -> Location | None:
        try:
            read_image_file(file, MAX_PAGE_BYTES)
        except UnreadableImage:
            return None
        return file

    return list(filter(None, in_threads(if_readable, iter(files), PAGE_THREADS)))


def samples_of(split: "Split") -> Iterator[Sample]:
    for row in split.rows:
        values = {key: split.dataset.value(key, row) for key in _PACKED_FIELDS}
        yield Sample(label="", **values)


def _kind(sample: Sample) -> Literal["page", "remote", "ready"]:
    if sample.region is not None:
        return "page"
    file = sample.image
    is_remote = isinstance(file, Location) and file.remote and is_image(file.uri)
    return "remote" if is_remote and not sample.fault else "ready"


def _downloaded(sample: Sample) -> Sample:
    assert isinstance(sample.image, Location)
    try:
        return replace(sample, image=read_image_file(sample.image))
    except UnreadableImage as error:
        return replace(sample, fault=str(error))


def _find(path: str, data: DataConfig) -> Images:
    place = Location.of(path)
    if is_image(path) and not os.path.isdir(path):  # This spares S3 a request for each file.
        return Images([Sample(path, "", image=place)], 1)
    if place.is_folder():
        files = files_below(place, links=False)
        if shards.MANIFEST in files:
            return _open_pack(place)
        if not data.format and is_image_folder(place, files):
            if not (names := list(filter(is_image, files))):
                raise InputError(f"{path} holds no image ({', '.join(SUFFIXES)}).")
            joined = "\0".join(names)  # One string takes a fraction of the memory of a list.
            return Images(_Repeatable(lambda: _in_folder(path, place, joined)), len(names))
    elif not (data.format or path.lower().endswith(_LISTING_SUFFIXES) or plugin_format_of(place)):
        return Images([Sample(path, "", image=place)], 1)
    source = open_unlabelled(SourceConfig(path=path, format=data.format), data)
    return Images(_Repeatable(lambda: _legible(source)), None)


def _in_folder(path: str, folder: Location, joined: str) -> Iterator[Sample]:
    names = (match[0] for match in re.finditer("[^\0]+", joined))
    return (Sample(os.path.join(path, name), "", image=folder / name) for name in names)


def _open_pack(folder: Location) -> Images:
    # These imports are here because they would delay the first result of every other source.
    from raytrain_ocr.data.storage.dataset import Dataset
    from raytrain_ocr.data.storage.packing import Pack

    dataset = Dataset([Pack(str(folder), folder)])
    return Images(_Repeatable(lambda: samples_of(dataset.whole())), len(dataset))


def _legible(source: Source) -> Iterator[Sample]:
    kept = skipped = 0
    for sample in read_unlabelled(source):
        if sample.left_out:
            skipped += 1
        else:
            kept += 1
            yield sample
    if skipped:
        source.log_once(f"Left out as illegible: {skipped:,} of the lines of {source.place}.")
    if not kept:
        raise InputError(f"{source.place} has no line to read.")
