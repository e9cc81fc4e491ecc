"""Reads any format of pages: runs its parser, finds each page's image, and makes the samples."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from raytrain_ocr.data.formats.image_paths import locate_images
from raytrain_ocr.data.formats.pages import (
    box_table,
    boxes,
    label_studio,
    labelme,
    ppocrlabel,
    xml_files,
)
from raytrain_ocr.data.formats.pages.files import Page, with_images
from raytrain_ocr.data.formats.pages.lines import (
    ILLEGIBLE_TAG,
    MAX_EXPORT_BYTES,
    PageLine,
    require_size,
)
from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.sample import LeftOut, Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.uris import redact

# In these formats, each page may have a file of its own. Their parsers yield `Page`s.
_FILE_PARSERS = {
    **dict.fromkeys(xml_files.FORMATS, xml_files.parse_pages),
    "boxes": boxes.parse_pages,
    "labelme": labelme.parse_pages,
}
# In these, one file lists the paths of many pages. Their parsers yield a path and its lines.
_LIST_PARSERS = {
    "box_table": box_table.parse_pages,
    "ppocrlabel": ppocrlabel.parse_pages,
    "label_studio": label_studio.parse_pages,
}
PAGE_FILE_FORMATS = tuple(_FILE_PARSERS)
PAGE_FORMATS = (*_FILE_PARSERS, *_LIST_PARSERS)
MAX_LINES = 20_000
_ILLEGIBLE_TEXT = re.compile(rf"###|\[({ILLEGIBLE_TAG.pattern})\]", re.IGNORECASE)


class FoundPage(NamedTuple):
    image: Location  # It may not exist.
    lines: list[Sample]  # Also the illegible ones.
    parsed: Page | None = None  # The page's own file, if that is ALTO or PAGE XML.


def read_pages(source: Source) -> Iterator[Sample]:
    return (line for page in find_pages(source) for line in page.lines)


def find_pages(source: Source, blank_documents: bool = False) -> Iterator[FoundPage]:
    """Yields the pages that have lines, and warns of the others.

    With `blank_documents`, the ALTO and PAGE files without lines follow, unless another file gives
    lines to the same image.
    """
    blank: list[str] = []
    if source.format in _LIST_PARSERS:
        require_size(source.place, MAX_EXPORT_BYTES)
        yield from _listed_pages(source, _LIST_PARSERS[source.format](source), blank)
    else:
        pages = _with_lines(_FILE_PARSERS[str(source.format)](source), blank_documents, blank)
        for name, image, page in with_images(source, pages):
            parsed = None if page.document is None else page
            yield FoundPage(image, list(_samples(name, image, page.lines)), parsed)
    source.warn_of(f"Pages of {source.place} that have no lines", list(map(redact, blank)))


def _listed_pages(
    source: Source, pages: Iterable[tuple[str, list[PageLine]]], blank: list[str]
) -> Iterator[FoundPage]:
    merged: dict[str, list[PageLine]] = defaultdict(list)
    for name, lines in pages:
        merged[name] += lines  # A page that is listed twice is still decoded once.
    blank += [name for name, lines in merged.items() if not lines]
    found = locate_images((Sample(name, "") for name in merged), source)
    for page, lines in zip(found, merged.values(), strict=True):
        assert isinstance(page.image, Location)
        if lines:
            yield FoundPage(page.image, list(_samples(page.name, page.image, lines)))


def _with_lines(pages: Iterable[Page], blank_documents: bool, blank: list[str]) -> Iterator[Page]:
    last = []
    for page in pages:
        if page.lines:
            yield page
        elif blank_documents and page.document is not None:
            last.append(page._replace(is_fallback=True))
        else:
            blank.append(page.image_name if page.is_one_of_many else page.file.name)
    yield from last


def _samples(name: str, image: Location, lines: list[PageLine]) -> Iterator[Sample]:
    """Yields the lines of one page as samples, with names such as `scan.jpg#line_3`."""
    seen: Counter[str] = Counter()
    for count, line in enumerate(lines, start=1):
        if count > MAX_LINES:
            raise InputError(f"{image} is over the limit of {MAX_LINES:,} lines on a page.")
        seen[line.id] += 1
        unique = line.id if seen[line.id] == 1 else f"{line.id}~{count}"
        text, fault = line.text.strip(), line.fault
        if re.search(r"[\r\n]", text):
            text, fault = " ".join(text.split()), "is a region with several lines of text"
        left_out: LeftOut | None = None
        if line.illegible or _ILLEGIBLE_TEXT.fullmatch(text):
            left_out = "illegible"
        elif not text and not fault:
            left_out = "untranscribed"
        fields = text, line.number, image, fault, left_out, line.labelled_by
        yield Sample(f"{name}#{unique}", *fields, region=line.region)
