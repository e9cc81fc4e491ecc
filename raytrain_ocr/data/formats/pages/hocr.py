"""Reads pages in hOCR: https://kba.github.io/hocr-spec/1.2/."""

import re
from collections.abc import Iterator

from lxml import etree
from lxml.etree import _Element as Element

from raytrain_ocr.data.formats.pages.elements import BadElement, points_of, split_numbers
from raytrain_ocr.data.formats.pages.files import Page
from raytrain_ocr.data.formats.pages.lines import MAX_EXPORT_BYTES, PageLine, require_size
from raytrain_ocr.data.formats.pages.words import Word, join_words, with_visible_hyphen
from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.sample import Outline, Region, rectangle
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location

# Tesseract gives a line the class of its block, if that is a heading, a caption or a float.
_LINES = {"ocr_line", "ocrx_line", "ocr_header", "ocr_footer", "ocr_caption", "ocr_textfloat"}
_WORDS = {"ocrx_word", "ocr_word"}
_PROPERTY = re.compile(r'(\w+)\s+((?:"[^"]*"|[^;])*)')
_END = re.compile(r"</(html|body|div)>\s*(<!--.*-->\s*)?$", re.IGNORECASE | re.DOTALL)
# The other readings that an engine has considered.
_ALTERNATIVES = etree.XPath("//del | //span[starts-with(@id, 'choice_')]")


def parse_pages(source: Source, file: Location) -> Iterator[Page]:
    root = _parse(source, file)
    engine = next(iter(root.xpath("//meta[@name='ocr-system']/@content")), "")[:200] or "an engine"
    pages = _with_class(root, {"ocr_page"}) or [root]
    for position, page in enumerate(pages, start=1):
        declared, box = _properties(page), _box(page)
        size = box[1] if box and box[0] == (0, 0) and min(box[1]) > 0 else None
        frame = position if len(pages) > 1 else None
        if re.fullmatch(r"\d{1,9}", declared.get("ppageno", "")):
            frame = int(declared["ppageno"]) + 1
        numbered = enumerate(_lines_in(page), start=1)
        lines = [_line(element, str(n), size, frame, engine) for n, element in numbered]
        yield Page(file, lines, declared.get("image", "").strip("\"'"))


def _parse(source: Source, file: Location) -> Element:
    """HTML has no entities of its own, so its DOCTYPE is harmless."""
    require_size(file, MAX_EXPORT_BYTES)
    text, parser = source.text(file), etree.HTMLParser(encoding="utf-8", remove_comments=True)
    # The parser accepts a file that is cut off, in the middle of a label too.
    if not _END.search(text.rstrip()[-1000:]):
        raise InputError(f"{file} is incomplete: it does not end with </html>.")
    root = etree.fromstring(text.encode(), parser)
    if root is None or parser.error_log.filter_from_fatals():
        raise InputError(f"{file} is not valid HTML: {parser.error_log.last_error}.")
    for element in _ALTERNATIVES(root):
        element.clear(keep_tail=True)
    return root


def _lines_in(page: Element) -> Iterator[Element]:
    """Yields the innermost lines, and the words that are in no line."""
    for element in _with_class(page, _LINES | _WORDS):
        is_word = _has_class(element, _WORDS)
        others = element.iterancestors() if is_word else element.iterdescendants("*")
        if not any(_has_class(other, _LINES) for other in others):
            yield element


def _line(
    line: Element, name: str, size: tuple[float, float] | None, frame: int | None, engine: str
) -> PageLine:
    outline = points_of(line, split_numbers(_properties(line).get("poly")))
    if not outline and (box := _box(line)):
        outline = rectangle(*box[0], *box[1])
    angles = (_first_number(e, "textangle") for e in (line, *line.iterancestors()))
    turn = next((angle for angle in angles if angle is not None), 0.0)
    slope = _first_number(line, "baseline")
    is_level = slope is not None and abs(slope) < 1
    region = Region(outline, (), size, turn=turn, is_level=is_level, frame=frame)
    text = with_visible_hyphen(_text(line))
    # An engine states its doubts. A person's text has no confidence, or a full one.
    is_reading = any(
        (confidence := _first_number(element, key)) is not None and confidence < 100
        for element in line.iter("*")
        for key in ("x_wconf", "x_confs")
    )
    labelled_by = engine if is_reading else None
    return PageLine(line.get("id") or name, text, region, line.sourceline, labelled_by=labelled_by)


def _text(line: Element) -> str:
    """The space between two elements is often only the indentation of the file."""
    words = [
        Word("".join(map(str.strip, word.itertext())), _box(word))
        for word in _with_class(line, _WORDS)
    ]
    whole = "".join(line.itertext())
    if words and "".join(whole.split()) == "".join("".join(w.text for w in words).split()):
        return join_words(words)
    return re.sub(r"[ \t\r\n]+", " ", whole)


def _box(element: Element) -> Outline:
    numbers = split_numbers(_properties(element).get("bbox"))
    if len(numbers) not in (0, 4):
        raise BadElement(element, "expected four numbers after bbox")
    return points_of(element, numbers)


def _first_number(element: Element, key: str) -> float | None:
    numbers = split_numbers(_properties(element).get(key))
    return points_of(element, [numbers[0], "0"])[0][0] if numbers else None


def _properties(element: Element) -> dict[str, str]:
    return {key: value.strip() for key, value in _PROPERTY.findall(element.get("title", ""))}


def _with_class(parent: Element, classes: set[str]) -> list[Element]:
    return [element for element in parent.iter("*") if _has_class(element, classes)]


def _has_class(element: Element, classes: set[str]) -> bool:
    return not classes.isdisjoint(element.get("class", "").split())
