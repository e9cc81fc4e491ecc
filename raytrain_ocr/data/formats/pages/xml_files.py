"""Finds and parses ALTO and PAGE XML files. No entity is expanded, and no other file is opened."""

import re
from collections.abc import Iterator, Sequence

from lxml import etree

from raytrain_ocr.data.formats.pages import alto, page_xml
from raytrain_ocr.data.formats.pages.files import (
    Page,
    annotation_files,
    by_folder,
    head_of,
    samples_of,
)
from raytrain_ocr.data.formats.pages.lines import MAX_PAGE_FILE_BYTES, require_size
from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

FORMAT_BY_ROOT = {"PcGts": "page_xml", "alto": "alto"}
_PARSERS = {"PcGts": page_xml.parse_page, "alto": alto.parse_page}
_ROOT = re.compile(rb"<(?:[\w.-]+:)?(PcGts|alto)[\s>]")
_METADATA = re.compile(r"(.*mets|doc|metadata)\.xml", re.IGNORECASE)


def read_xml(source: Source) -> Iterator[Sample]:
    """Reads ALTO and PAGE XML. For a page that has both, the source's format decides."""
    return samples_of(source, parse_pages(source))


def detect_xml_format(files: Sequence[Location]) -> str | None:
    """Returns "page_xml", "alto" or None, judged by a few files of each folder."""
    found = {_format_of(file) for folder in by_folder(files) for file in folder[:10]}
    # PAGE comes first, because Transkribus derives its ALTO from it and drops some tags.
    return next((name for name in FORMAT_BY_ROOT.values() if name in found), None)


def _format_of(file: Location) -> str | None:
    found = _ROOT.search(head_of(file).replace(b"\0", b""))  # UTF-16 has these between letters.
    return FORMAT_BY_ROOT[found[1].decode()] if found else None


def parse_pages(source: Source) -> Iterator[Page]:
    """Yields the pages in the source's own format, and then those in the other one."""
    files, others = annotation_files(source, (".xml",)), []
    formats = {file: _format_of(file) for file in files}
    for file in sorted(files, key=lambda file: formats[file] != source.format):
        if not formats[file] and _METADATA.fullmatch(file.name):
            continue
        root = _parse(file)
        if parse_page := _PARSERS.get(etree.QName(root).localname):
            yield parse_page(file, root)._replace(is_fallback=formats[file] != source.format)
        else:
            others.append(file.name)
    if others:
        source.warn_once(
            f"Leaving out the XML files of {source.place} that are neither ALTO nor PAGE: "
            f"{len(others):,}, such as {', '.join(others[:5])}."
        )


def _parse(file: Location) -> etree._Element:
    require_size(file, MAX_PAGE_FILE_BYTES)
    parser = etree.XMLParser(resolve_entities=False, no_network=True)
    try:
        data = file.read()
        # Only a DOCTYPE can declare entities, and neither format has a use for one. The parser
        # sees one only if an unusual encoding hides it from this search.
        before, doctype, _ = data.replace(b"\0", b"").partition(b"<!DOCTYPE")
        root = None if doctype else etree.fromstring(data, parser)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror or error}.") from None
    except etree.XMLSyntaxError as error:
        raise InputError(f"{file}, line {error.lineno}: not valid XML: {error.msg}.") from None
    if root is None or root.getroottree().docinfo.doctype:
        line = before.count(b"\n") + 1 if doctype else 1
        raise InputError(
            f"{file}, line {line}: a DOCTYPE can declare entities, which are never expanded. "
            "Remove it."
        )
    return root
