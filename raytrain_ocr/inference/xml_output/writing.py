"""Predicts the lines of pages as one stream, and writes each page when its last line is done."""

import logging
import os
import re
from collections.abc import Generator, Sequence
from functools import partial
from itertools import tee
from typing import Literal, NamedTuple

import numpy as np
from lxml import etree

from raytrain_ocr.data.cutting import CutPage, cut_page
from raytrain_ocr.data.formats.pages.model_note import model_note
from raytrain_ocr.data.formats.pages.xml_files import FORMAT_BY_ROOT
from raytrain_ocr.data.parallel import in_threads
from raytrain_ocr.data.storage.corrections import Corrections, read_corrections
from raytrain_ocr.data.storage.scan import scan_sample
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import new_folder
from raytrain_ocr.inference.engine import Engine
from raytrain_ocr.inference.fetching import PAGE_THREADS, Lines
from raytrain_ocr.inference.pipeline import Pipeline
from raytrain_ocr.inference.prediction import ImageResult, logging_warnings
from raytrain_ocr.inference.xml_output.alto import Alto
from raytrain_ocr.inference.xml_output.content import line_text, shapes_of
from raytrain_ocr.inference.xml_output.document import Document
from raytrain_ocr.inference.xml_output.page_xml import PageXml
from raytrain_ocr.inference.xml_output.targets import (
    SourcePage,
    image_reference,
    open_pages,
    pages_to_write,
)
from raytrain_ocr.inference.xml_output.tree import serialize
from raytrain_ocr.runtime.progress import track

log = logging.getLogger(__name__)

ILLEGIBLE = "[illegible]"  # The readers of pages leave out a line with this text.
XmlFormat = Literal["alto", "page_xml"]
_DOCUMENTS: dict[XmlFormat, type[Document]] = {"alto": Alto, "page_xml": PageXml}


def write_pages(
    engine: Engine,
    paths: Sequence[str],
    folder: str | os.PathLike[str],
    xml_format: XmlFormat,
    characters: bool,
) -> Generator[ImageResult]:
    """Yields the result of each line of annotated pages, and writes the pages with their new text.

    `Reader.predict` describes the arguments. A page in `xml_format` keeps its own document. If it
    stops early, the finished pages stay, in a folder that is marked as unfinished.
    """
    out, data = Location.of(folder), engine.config.data
    corrections, used = read_corrections(data), set[int]()
    places = [open_pages(path, data, out, xml_format) for path in paths]
    found = pages_to_write([place.source for place in places], out)
    pages, ahead = tee(in_threads(partial(_cut, corrections=corrections), found, PAGE_THREADS))
    pipeline = Pipeline(engine, with_characters=characters or engine.has_tokens, early=True)
    written = failed = 0
    # No page is ever deleted, because a person may have begun to correct it.
    with new_folder(out):
        # Counting opens no image, and finds any malformed file before the work.
        total = sum(1 for _ in Lines(places))
        stream = pipeline(line for page in ahead for line in page.cut.lines)
        stream = logging_warnings(track(stream, "Reading", total))
        try:
            for page in pages:
                results = {index: next(stream) for index in page.legible}
                for index, fingerprint in page.corrected.items():
                    results[index] = _as_checked(results[index], corrections[fingerprint])
                    used.add(fingerprint)
                read = {index: result for index, result in results.items() if not result.error}
                # With only its old text, a page would pass for a prediction.
                if page.cut.size and (read or not results):
                    page.source.output.write(_render(page, read, engine, xml_format, characters))
                    written += 1
                else:
                    failed += 1
                    if not results:  # Otherwise the errors of its lines name it.
                        log.warning(
                            f"A blank page gets no file: {page.source.image} is unreadable."
                        )
                yield from (r if characters else _plain(r) for r in results.values())
            yield from stream  # It has no line left, but it raises any error of the sources.
        except BaseException:
            stream.close()
            if written:
                log.warning(f"{out} is unfinished. It has only {written:,} of the pages.")
            raise
    if unused := len(corrections) - len(used):
        log.warning(
            f"{unused:,} of the {len(corrections):,} checked lines in data.corrections match no "
            "line of these pages."
        )
    log.info(f"Wrote {written:,} of {written + failed:,} pages to {out}.")


class _Page(NamedTuple):
    source: SourcePage
    legible: list[int]  # The indices of the lines that are read.
    cut: CutPage  # Of those lines.
    corrected: dict[int, int]  # The fingerprint of each line that a person has checked, by index.


def _cut(page: SourcePage, corrections: Corrections) -> _Page:
    legible = [n for n, line in enumerate(page.lines) if line.left_out != "illegible"]
    cut = cut_page(page.image, page.declared_size, [page.lines[index] for index in legible])
    crops = zip(legible, cut.lines, strict=True) if corrections else ()
    hashes = ((n, scan_sample(crop, keep_images=False)["fingerprint"]) for n, crop in crops)
    return _Page(page, legible, cut, {n: known for n, known in hashes if known in corrections})


def _as_checked(result: ImageResult, text: str | None) -> ImageResult:
    """Returns the result with a person's text. Its words keep their boxes if it is the model's."""
    if text != result.text:
        result = result._replace(text=ILLEGIBLE if text is None else text, characters=[], words=[])
    sure = [
        pieces and [piece._replace(confidence=1.0) for piece in pieces]
        for pieces in (result.characters, result.words)
    ]
    return result._replace(confidence=1.0, warning=None, characters=sure[0], words=sure[1])


def _plain(result: ImageResult) -> ImageResult:
    return result._replace(box=None, characters=None, words=None)


def _render(
    page: _Page,
    results: dict[int, ImageResult],
    engine: Engine,
    xml_format: XmlFormat,
    glyphs: bool,
) -> bytes:
    source, parsed, size = page.source, page.source.parsed, page.cut.size
    assert size
    corners = {n: crop.corners for n, crop in zip(page.legible, page.cut.lines, strict=True)}
    shapes = shapes_of(source.lines, size, corners)
    if parsed and FORMAT_BY_ROOT[etree.QName(parsed.document).localname] == xml_format:
        elements = dict(enumerate(line.element for line in parsed.lines))
        document = _DOCUMENTS[xml_format](parsed.document, elements)
        ids = dict(enumerate(line.id for line in parsed.lines))
        scale = np.divide(source.declared_size or size, size)
    else:
        document = _DOCUMENTS[xml_format].new(size, shapes, source.frame)
        ids, scale = {index: shape.id for index, shape in shapes.items()}, np.ones(2)
    texts = {
        index: line_text(results[index], engine.vocab, glyphs, shape.outline, scale)
        for index, shape in shapes.items()
        if index in results
    }
    document.replace_texts(texts)
    written = {index: (ids[index], line.text) for index, line in texts.items()}
    document.mark_as_checked([written.pop(n) for n in page.corrected if n in written])
    # These files are often published, so they do not say where the model is kept.
    model = re.sub(r".*?/([^/]+(/checkpoints/step-\d+)?)$", r"\1", engine.name)
    path = image_reference(source)
    # Editors match a page by the name that they gave its image, so the path is in the note.
    name = parsed.image_name if parsed and parsed.image_name else path
    document.finish(name, model_note(model, written.values(), path))
    return serialize(document.root)
