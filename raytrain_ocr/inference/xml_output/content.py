"""Describes lines and their text in the coordinates of a document, for either format."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from raytrain_ocr.data.images import UnreadableImage
from raytrain_ocr.data.regions import Points, in_pixels
from raytrain_ocr.data.sample import Outline, Region, Sample, rectangle
from raytrain_ocr.inference.prediction import Box, ImageResult, Piece, union
from raytrain_ocr.inference.xml_output.tree import UniqueNames, as_id, xml_text
from raytrain_ocr.text.vocab import Vocabulary

Size = tuple[int, int]  # Width and height.
Polygon = list[tuple[int, int]]

_SQUARE = np.ones((3, 3), np.uint8)


class Shape(NamedTuple):
    """A line in the pixels of its page, as a new document has it."""

    id: str
    outline: Polygon
    baseline: Polygon
    illegible: bool


class Text(NamedTuple):
    """A line, a word or a glyph, in the units of its document."""

    text: str
    confidence: float
    outline: Polygon
    # A line's words, with a space between each two, or a word's glyphs. Only CTC can place them.
    parts: Sequence["Text"] = ()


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
    if (region.ordered or region.turn) and corners:
        # Neither format gives a meaning to the order of corners. A baseline shows turned text.
        right, down = np.subtract(corners[1], corners[0])
        baseline = baseline if right > abs(down) else np.array([corners[3], corners[2]])
    polygon = _whole(outline.clip(0, size))  # PAGE XML allows only whole numbers from 0.
    if len(set(polygon)) < 3:
        return [], []
    return polygon, _whole(baseline.clip(0, size)) if len(baseline) > 1 else []


def line_text(
    result: ImageResult, vocab: Vocabulary, glyphs: bool, outline: Polygon, scale: Points
) -> Text:
    """Returns a result as a document holds it.

    Args:
        result: The result of a readable line.
        vocab: That of the model.
        glyphs: Whether the words get their characters.
        outline: The line's outline in pixels. A crop has a margin, but no word reaches into it.
        scale: The document's units in a pixel, along x and y.
    """
    text, characters, words = result.text or "", result.characters or [], []

    def scaled(polygon: Polygon) -> Polygon:
        return _whole(polygon * scale)

    def part(text: str, pieces: Sequence[Piece], parent: Polygon, divided: bool = False) -> Text:
        own = _within(parent, union([piece.box for piece in pieces if piece.box]))
        parts = [part(piece.text, [piece], own) for piece in pieces] if divided else ()
        return Text(text, math.prod(piece.confidence for piece in pieces), scaled(own), parts)

    if text.strip() and vocab.tokenizer != "latex" and characters and characters[0].box:
        spelled = vocab.tokenizer == "characters"
        # ALTO has only one plain space between two words, so any other stays within a word.
        for number, word in enumerate(re.finditer(r"[^ ]+(?: +(?= ))?", text)):
            own = characters[slice(*word.span())] if spelled else [characters[number]]
            own = [piece for piece in own if not piece.text.isspace()] or own
            words.append(part(word[0], own, outline, glyphs and spelled))
    return Text(xml_text(text), result.confidence or 0.0, scaled(outline), words)


def _within(outline: Polygon, box: Box) -> Polygon:
    """Returns the part of a box that is inside an outline, or the box if that falls apart."""
    limits = bounds(outline)
    left, top, right, bottom = np.clip(box, limits[:2] * 2, limits[2:] * 2).tolist()
    right, bottom = max(right, left + 1), max(bottom, top + 1)
    mask = np.zeros((bottom - top + 1, right - left + 1), np.uint8)
    cv2.fillPoly(mask, [np.array(outline, np.int32)], 1, offset=(-left, -top))
    if not mask.all():
        # Where it is one pixel thin, the contour would touch itself.
        mask = cv2.dilate(cv2.erode(mask, _SQUARE), _SQUARE)
        contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        if len(contours) == 1 and len(points := cv2.approxPolyDP(contours[0], 0.9, True)) > 2:
            return _whole(points[::-1, 0] + (left, top))  # OpenCV goes anticlockwise.
    return _whole(np.array(rectangle(left, top, right, bottom)))


def bounds(points: Sequence[tuple[int, int]]) -> Box:
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def _whole(points: Points) -> Polygon:
    return list(map(tuple, points.round().astype(int).tolist()))
