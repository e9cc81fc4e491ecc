"""Gives each character and word of a text its confidence, and its box in the user's image."""

import math
import statistics
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import cv2
import numpy as np
from rapidfuzz.distance import Levenshtein

from raytrain_ocr.data.loading.canvas import Size
from raytrain_ocr.data.sample import Outline, rectangle
from raytrain_ocr.decoding.decoded import Decoded, Token
from raytrain_ocr.inference.prediction import Box, Piece, union
from raytrain_ocr.text.unicode import has_right_to_left, visual_indices
from raytrain_ocr.text.vocab import Vocabulary

# No character reaches further from its middle than this share of the usual distance between two.
# That keeps a wide gap out of the boxes on either side of it.
MAX_REACH = 0.8
_LEAST_DOUBT, _LEAST_PROBABILITY = 1e-6, 1e-30


class Geometry(NamedTuple):
    """How an image was put on its canvas, and where it came from."""

    size: Size  # Of the image.
    rotated: bool  # Whether its lines ran from top to bottom, so that it was turned.
    filled: float  # The share of the canvas's width that it covers.
    corners: Outline | None  # For a line of a page, where the image's corners are on the page.

    def boxes(self, spans: np.ndarray) -> list[Box]:
        """Returns the box of each span, (spans, 2), whose ends are shares of the line's length."""
        height, width = self.size
        along, across = spans[:, [0, 1, 1, 0]], np.tile([0, 0, 1, 1], (len(spans), 1))
        points = np.stack((across, along) if self.rotated else (along, across), 2) * (width, height)
        if self.corners:
            own = np.array(rectangle(0, 0, width, height), np.float32)
            to_page = cv2.getPerspectiveTransform(own, np.array(self.corners, np.float32))
            points = cv2.perspectiveTransform(points.astype(float), to_page).clip(0)
        start, end = points.min(1).round(), points.max(1).round()
        # A box has at least one pixel, and stays inside the image.
        start = np.maximum(np.minimum(start, end - 1), 0)
        return list(map(tuple, np.hstack([start, np.maximum(end, 1)]).astype(int).tolist()))


def locate(
    decoded: Decoded, confidence: float, vocab: Vocabulary, geometry: Geometry
) -> tuple[list[Piece], list[Piece]]:
    """Returns the characters and the words of a line, in reading order.

    The characters spell the line's text, and their confidences multiply to its `confidence`.
    """
    spelled = vocab.tokenizer == "characters"
    units, tokens = vocab.split(decoded.text), decoded.tokens
    if not units:
        return [], []
    parts = [list(token.text or " ") if spelled else [token.text] for token in tokens]
    counts = np.array(list(map(len, parts)))
    owners = _match(units, [part for some in parts for part in some], vocab, decoded.text)

    probabilities = np.maximum([token.probability for token in tokens], _LEAST_PROBABILITY)
    doubts = np.repeat(-np.log(probabilities) / counts, counts)
    doubts = np.array([doubts[indices].sum() for indices in owners]) + _LEAST_DOUBT
    confidences = (confidence ** (doubts / doubts.sum())).tolist()

    boxes: Sequence[Box | None] = [None] * len(units)
    if tokens[0].position is not None:
        spans = _spans(tokens, counts, geometry)
        boxes = geometry.boxes(np.array([(spans[i[0], 0], spans[i[-1], 1]) for i in owners]))
    characters = list(map(Piece, units, confidences, boxes))
    if not spelled:
        return characters, characters
    runs = groupby(characters, lambda character: character.text.isspace())
    return characters, [_join(list(run)) for is_space, run in runs if not is_space]


def _match(units: list[str], parts: list[str], vocab: Vocabulary, text: str) -> list[list[int]]:
    """Returns the indices of the `parts`, in the image's order, that have become each unit.

    The two differ by the order of right-to-left text, by joined accents and by outer spaces.
    """
    order = list(range(len(units)))
    if has_right_to_left(text) or vocab.direction_of(text) == "rtl":
        order = visual_indices("".join(unit[0] for unit in units), vocab.direction_of(text))
    owners: list[list[int]] = [[] for _ in units]
    for edit in Levenshtein.opcodes([units[index] for index in order], parts):
        own, made_of = order[edit.src_start : edit.src_end], range(edit.dest_start, edit.dest_end)
        if edit.tag == "insert":
            before = order[max(edit.src_start - 1, 0)]
            owners[before] += [index for index in made_of if not parts[index].isspace()]
        for step, unit in enumerate(own):
            owners[unit].append(made_of[step] if made_of else max(edit.dest_start - 1, 0))
    return owners


def _spans(tokens: Sequence[Token], counts: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Returns where each part of each token starts and ends, as shares of the line: (parts, 2).

    CTC marks one point in each token. A token reaches half way to its neighbours.
    """
    middles = np.array([token.position for token in tokens], float) / geometry.filled
    middles = np.maximum.accumulate(middles)
    gaps = np.diff(middles)
    reach = MAX_REACH * statistics.median(gaps.tolist()) if len(gaps) else 1.0
    halves = np.minimum(np.concatenate([[np.inf], gaps / 2, [np.inf]]), reach)
    starts, ends = (middles - halves[:-1]).clip(0, 1), (middles + halves[1:]).clip(0, 1)
    # A token of several characters is divided evenly among them.
    token = np.repeat(np.arange(len(tokens)), counts)
    within = np.arange(len(token)) - (np.cumsum(counts) - counts)[token]
    widths = ((ends - starts) / counts)[token, None]
    return np.asarray(starts[token, None] + widths * (within[:, None] + [0, 1]))


def _join(characters: list[Piece]) -> Piece:
    texts, confidences, boxes = zip(*characters, strict=True)
    return Piece("".join(texts), math.prod(confidences), union(boxes) if boxes[0] else None)
