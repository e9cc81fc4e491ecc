"""Finds, tells apart and parses files in XML and hOCR. No entity is expanded or file fetched."""

import re
from collections.abc import Iterator, Sequence

from lxml import etree

from raytrain_ocr.data.formats.pages import alto, cvat, hocr, page_xml
from raytrain_ocr.data.formats.pages.elements import BadElement
from raytrain_ocr.data.formats.pages.files import Page, annotation_files, by_folder
from raytrain_ocr.data.formats.pages.lines import (
    MAX_EXPORT_BYTES,
    MAX_PAGE_FILE_BYTES,
    require_size,
)
from raytrain_ocr.data.formats.source import Source, head_of
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location

# A folder is read in the first of these that it has. PAGE comes before ALTO, because Transkribus
# derives its ALTO from it and drops some tags.
FORMATS = ("page_xml", "alto", "hocr", "cvat")
SUFFIXES = (".xml", ".hocr", ".html", ".htm", ".xhtml")
FORMAT_BY_ROOT = {"PcGts": "page_xml", "alto": "alto"}
_PARSERS = {"PcGts": page_xml.parse_page, "alto": alto.parse_page}
_METADATA = re.compile(r"(.*mets|doc|metadata)\.xml", re.IGNORECASE)
_FIRST_TAG = re.compile(r"<!--.*?(?:-->|$)|<(?:[\w.-]+:)?([\w.-]+)[\s/>]", re.DOTALL)
_HOCR = re.compile(
    r"""class\s*=\s*["']?[^<>"']{0,99}\bocrx?_(page|line)|ocr-(system|capabilities)"""
)
_CVAT = re.compile(r"<(version|image|meta|track)\b")

_CONVERT = "Convert it to ALTO or PAGE XML, or write a box file for each page"
# For each root element: a pattern in the file's head, the format's name, and what to do.
_FOREIGN = {
    "document": (
        "(?i)abbyy|finereader",
        "ABBYY FineReader XML",
        "Export ALTO from FineReader, or convert it to ALTO with ocr-fileformat",
    ),
    "annotation": ("<(object|filename)>", "Pascal VOC", _CONVERT),
    "TEI": ("", "TEI", "Export ALTO or PAGE XML from the editor that made it"),
    "form": (
        "<(machine-printed|handwritten)-part",
        "IAM's XML",
        "Give IAM's lines.txt or words.txt",
    ),
    "mets": ("", "a METS list of files", "Give the folder of the ALTO or PAGE files"),
}


def detect_xml_format(files: Sequence[Location]) -> str | None:
    """Returns one of `FORMATS` or None, judged by a few files of each folder."""
    found = {_format_of(file) for folder in by_folder(files) for file in folder[:10]}
    return next((name for name in FORMATS if name in found), None)


def foreign_markup(files: Sequence[Location]) -> str | None:
    """Names the first XML file that is in none of `FORMATS`, if any, and says what to do."""
    xml = [file for file in files if file.name.lower().endswith(".xml")]
    for file in sorted(xml, key=lambda file: bool(_METADATA.fullmatch(file.name)))[:10]:
        if not _format_of(file):
            head, root = _beginning(file)
            if not head.strip():
                return f"{file} is empty, or cannot be opened."
            pattern, name, advice = _FOREIGN.get(root, ("", "", ""))
            if not name or not re.search(pattern, head):
                return f"{file} is not ALTO, PAGE XML, hOCR or CVAT. {_CONVERT}."
            return f"{file} is {name}, and cannot be read. {advice}."
    return None


def _beginning(file: Location) -> tuple[str, str]:
    """Returns the file's first characters, and the name of its root element."""
    head = head_of(file).replace(b"\0", b"").decode("latin-1")  # UTF-16 has these between letters.
    return head, next(filter(None, _FIRST_TAG.findall(head)), "")


def _format_of(file: Location) -> str | None:
    head, root = _beginning(file)
    if root in FORMAT_BY_ROOT:
        return FORMAT_BY_ROOT[root]
    if file.name.lower().endswith(".hocr") or _HOCR.search(head):
        return "hocr"
    return "cvat" if root == "annotations" and _CVAT.search(head) else None


def parse_pages(source: Source) -> Iterator[Page]:
    """Yields the pages in the source's format. ALTO is followed by PAGE, and PAGE by ALTO."""
    files = annotation_files(source, SUFFIXES if source.format == "hocr" else (".xml", ".hocr"))
    formats = {file: _format_of(file) for file in files}
    has_both = set(formats.values()).issuperset(FORMAT_BY_ROOT.values())
    others = []
    for file in sorted(files, key=lambda file: formats[file] != source.format):
        found = formats[file]
        if not found and _METADATA.fullmatch(file.name):
            continue
        try:
            if source.format == "hocr" and (found == "hocr" or file == source.place):
                yield from hocr.parse_pages(source, file)
            elif source.format == found == "cvat":
                yield from cvat.parse_pages(source, file, _parse(file, MAX_EXPORT_BYTES))
            elif source.format in FORMAT_BY_ROOT.values() and (page := _alto_or_page(file, found)):
                yield page._replace(is_fallback=found != source.format, may_be_copy=has_both)
            else:
                others.append(file)
        except BadElement as error:
            raise InputError(f"{file}, {error}") from None
    if len(others) == len(files) and (problem := foreign_markup(others)):
        raise InputError(problem)
    what = f"Leaving out the files of {source.place} that are not in the format {source.format}"
    source.warn_of(what, [file.name for file in others])


def _alto_or_page(file: Location, found: str | None) -> Page | None:
    """A file of no known format is parsed too, because it may be a damaged page."""
    if found in ("hocr", "cvat"):
        return None
    root = _parse(file, MAX_PAGE_FILE_BYTES)
    parse_page = _PARSERS.get(etree.QName(root).localname)
    return parse_page(file, root) if parse_page else None


def _parse(file: Location, max_bytes: int) -> etree._Element:
    require_size(file, max_bytes)
    parser = etree.XMLParser(resolve_entities=False, no_network=True)
    try:
        data = file.read()
        # Only a DOCTYPE can declare entities, and no format here has a use for one. The parser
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
