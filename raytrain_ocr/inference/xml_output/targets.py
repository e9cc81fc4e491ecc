"""Finds the pages to write, and gives each a file of its own in the output folder."""

import posixpath
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raytrain_ocr.config.schema import DataConfig, SourceConfig
from raytrain_ocr.data.formats import PAGE_FORMATS, Source
from raytrain_ocr.data.formats.pages import reading
from raytrain_ocr.data.formats.pages.files import Page
from raytrain_ocr.data.formats.pages.xml_files import FORMAT_BY_ROOT
from raytrain_ocr.data.images import printable
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.sources import Samples, find_samples
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import S3, Location
from raytrain_ocr.inference.xml_output.tree import UniqueNames


class SourcePage(NamedTuple):
    output: Location
    image: Location
    lines: list[Sample]  # Also the illegible ones.
    parsed: Page | None  # The page's own file, if that is ALTO or PAGE XML.

    @property
    def declared_size(self) -> tuple[float, float] | None:
        return next((line.region.page_size for line in self.lines if line.region), None)

    @property
    def frame(self) -> int:
        """Its number in an image that has several pages, from 1."""
        return next((line.region.frame for line in self.lines if line.region), None) or 1


def open_pages(path: str, data: DataConfig, folder: Location, xml_format: str) -> Samples:
    """Opens a source, and raises InputError unless it has pages and `folder` is outside it."""
    found = find_samples(SourceConfig(path=path), data, "ignored")
    source = found.source
    if source.format not in PAGE_FORMATS:
        raise InputError(
            f"{source.place} has no annotated pages, so there is no XML to write. docs/formats.md "
            "lists the formats of pages."
        )
    if folder.is_within(source.place):
        raise InputError(
            f"{folder} is inside {source.place}, where its files would be mixed up with the "
            "originals. Give a folder outside it."
        )
    if data.format or source.format not in {*FORMAT_BY_ROOT.values()} - {xml_format}:
        return found
    # Of a page that has both formats, the document that can be kept is read.
    return find_samples(SourceConfig(path=path, format=xml_format), data, "ignored")


def pages_to_write(sources: Sequence[Source], folder: Location) -> Iterator[SourcePage]:
    """Yields all pages. Their files are laid out as they are below the sources' common folder."""
    bases = [s.place if s.place.is_folder() else s.place.parent for s in sources]
    common, names = posixpath.commonpath(list(map(_path, bases))), UniqueNames()
    for source, base in zip(sources, bases, strict=True):
        for image, lines, parsed in reading.find_pages(source, blank_documents=True):
            own = _path(parsed.file if parsed else image)
            if not own.startswith(posixpath.join(_path(base), "")):
                own = posixpath.join(_path(base), posixpath.basename(own))
            stem, _ = posixpath.splitext(printable(posixpath.relpath(own, common)))
            yield SourcePage(folder / f"{names.add(stem)}.xml", image, lines, parsed)


def image_reference(page: SourcePage) -> str:
    """Returns the path of the image from the output's folder, or its full name if there is none."""
    if _store(page.image) != _store(page.output):
        return page.image.uri
    image = posixpath.join(_path(page.image.parent.real), page.image.name)
    return posixpath.relpath(image, _path(page.output.parent.real))


def _store(place: Location) -> str | None:
    """Returns the bucket, or None for the disk."""
    return place.uri.removeprefix(S3).split("/")[0] if place.remote else None


def _path(place: Location) -> str:
    """Returns a plain absolute path, in which a bucket is the first folder."""
    return posixpath.normpath(posixpath.join("/", place.uri.removeprefix(S3)))
