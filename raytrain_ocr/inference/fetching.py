"""Brings the lines that `predict` is given to the Reader: it cuts pages, and downloads from S3."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import TYPE_CHECKING, Literal

from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.cutting import by_page, cut_lines
from raytrain_ocr.data.formats.source import is_image
from raytrain_ocr.data.formats.unlabelled import IMAGES
from raytrain_ocr.data.images import MAX_PAGE_BYTES, UnreadableImage, read_image_file
from raytrain_ocr.data.parallel import in_threads
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.sources import PACKED_FIELDS, Labels, Samples, find_samples
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import S3_THREADS, Location

if TYPE_CHECKING:
    from raytrain_ocr.data.storage.dataset import Split

PAGE_THREADS = 2  # A decoded scan can take hundreds of megabytes.


@dataclass(frozen=True)
class Lines:
    """The legible lines of several places. Those of a page have a `region`, until `cut_pages`."""

    places: Sequence[Samples]

    @classmethod
    def of(cls, paths: Sequence[str], data: DataConfig, labels: Labels = "ignored") -> "Lines":
        lines = cls([find_samples(SourceConfig(path=path), data, labels) for path in paths])
        # Of the sources without labels, only images and their folders have a total.
        are_files = lines.total and all(place.source.format == IMAGES for place in lines.places)
        if labels == "ignored" and are_files and (data.root or data.columns):
            key = "data.root" if data.root else "data.columns"
            raise InputError(f"`predict` uses {key} only for a list or for pages. Leave it out.")
        return lines

    @property
    def total(self) -> int:
        """It is 0 if a place is read as a stream."""
        totals = [place.total or 0 for place in self.places]
        return sum(totals) if all(totals) else 0

    def __iter__(self) -> Iterator[Sample]:
        return chain.from_iterable(map(_legible, self.places))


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
        yield Sample(**{key: split.dataset.value(key, row) for key in PACKED_FIELDS})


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


def _legible(samples: Samples) -> Iterator[Sample]:
    source, kept, skipped = samples.source, 0, 0
    for sample in samples:
        if sample.left_out:
            skipped += 1
        else:
            kept += 1
            yield sample
    if skipped:
        source.log_once(f"Left out as illegible: {skipped:,} of the lines of {source.place}.")
    if not kept:
        raise InputError(f"{source.place} has no line to read.")
