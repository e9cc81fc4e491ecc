"""Describes lines and their text in the coordinates of a document, for either format."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raytrain_ocr.data.images import UnreadableImage
from raytrain_ocr.data.regions import Points, in_pixels
from raytrain_ocr.data.sample import Outline, Region, Sample
from raytrain_ocr.inference.results import Box, ImageResult, Piece
from raytrain_ocr.inference.xml_output.tree import UniqueNames, as_id, xml_text
from raytrain_ocr.vocab import Vocabulary

Size = tuple[int, int]  # Width and height.
Polygon = list[tuple[int, int]]


class Shape(NamedTuple):
    """A line in the pixels of its page, as a new document has it."""

    id: str
    outline: Polygon
    baseline: Polygon
    illegible: bool


class Word(NamedTuple):
    text: str
    confidence: float
    box: Box
    glyphs: Sequence[Piece] = ()


class LineText(NamedTuple):
    text: str
    confidence: float
    box: Box
    words: list[Word]  # With a space between them, they are `text`. Only a CTC model has any.


def shapes_of(
    lines: Sequence[Sample], size: Size, corners: Mapping[int, Outline | None]
) -> dict[int, Shape]:
    """Returns the lines that have a place on the page, by their index.

    Args:
        lines: All lines of a page.
        size: That of the page's image.
        corners: Those of the crops, by the index of their line.
    """
    ids, shapes = UniqueNames(), {}
    for index, line in enumerate(lines):
        assert line.region
        outline, baseline = _outline_of(line.region, size, corners.get(index))
        if outline:
            name = ids.add(as_id(line.name.rpartition("#")[2]))
            shapes[index] = Shape(name, outline, baseline, line.left_out == "illegible")
    return shapes


def _outline_of(region: Region, size: Size, corners: Outline | None) -> tuple[Polygon, Polygon]:
    try:
        outline, baseline = in_pixels(region, size)
    except UnreadableImage:
        return [], []
    if region.ordered and corners:
        # Neither format gives a meaning to the order of corners. A baseline shows turned text.
        right, down = np.subtract(corners[1], corners[0])
        baseline = baseline if right > abs(down) else np.array([corners[3], corners[2]])
    polygon = _on_page(outline, size)
    if len(set(polygon)) < 3:
        return [], []
    return polygon, _on_page(baseline, size) if len(baseline) > 1 else []


def line_text(
    result: ImageResult, vocab: Vocabulary, glyphs: bool, outline: Polygon, scale: Points
) -> LineText:
    """Returns a result as a document holds it.

    Args:
        result: The result of a readable line.
        vocab: That of the model.
        glyphs: Whether the words get their characters.
        outline: The line's outline in pixels. A crop has a margin, but no word reaches into it.
        scale: The document's units in a pixel, along x and y.
    """
    text, limits = result.text or "", bounds(outline)

    def placed(box: Box | None) -> Box:
        corners = np.reshape(box or limits, (2, 2)).clip(limits[:2], limits[2:]) * scale
        left, top, right, bottom = corners.round().astype(int).ravel().tolist()
        return left, top, max(right, left + 1), max(bottom, top + 1)

    words = []
    characters = result.characters or []
    if text.strip() and vocab.tokenizer != "latex" and characters and characters[0].box:
        spelled = vocab.tokenizer == "characters"
        # ALTO has no way to write other spaces between words, so they stay within one.
        for number, word in enumerate(re.finditer(r"[^ ]+(?: +(?= ))?", text)):
            own = characters[slice(*word.span())] if spelled else [characters[number]]
            own = [Piece(piece.text, piece.confidence, placed(piece.box)) for piece in own]
            inked = [piece for piece in own if not piece.text.isspace()]
            box = union([piece.box for piece in inked or own if piece.box])
            confidence = math.prod(piece.confidence for piece in own)
            words.append(Word(word[0], confidence, box, inked if glyphs and spelled else ()))
    return LineText(xml_text(text), result.confidence or 0.0, placed(None), words)


def bounds(points: Sequence[tuple[int, int]]) -> Box:
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def union(boxes: Sequence[Box]) -> Box:
    return bounds([corner for box in boxes for corner in (box[:2], box[2:])])


def _on_page(points: Points, size: Size) -> Polygon:
    """PAGE XML allows only whole numbers from 0."""
    return list(map(tuple, points.clip(0, size).round().astype(int).tolist()))
