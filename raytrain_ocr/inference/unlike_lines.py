"""Detects images that are so unlike the training data that their prediction will be nonsense."""

import cv2
import numpy as np

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.images import Pixels, should_rotate

MAX_SQUEEZE = 2.5  # A model still recognises a line that is squeezed to half its width.
MAX_UPRIGHT_RATIO = 4.0  # Height divided by width. Even a single digit 1 is below this.
MIN_EDGES = 16  # The edges between ink and paper in a row of pixels that crosses text.
MIN_PAGE_LINES = 3  # A crop can cut into the lines above and below it, but they are not whole.
MIN_LINE_HEIGHT, MIN_PAGE_HEIGHT, MIN_SIDEWAYS_PAGE = 6, 64, 256  # In pixels.


def describe_misfit(
    pixels: Pixels, image: ImageConfig, formulas: bool, in_pieces: bool
) -> str | None:
    """Returns a warning that completes "The image ...", or None for an ordinary line.

    Args:
        pixels: (height, width, channels).
        image: The model's input sizes and preprocessing.
        formulas: Whether the model recognises formulas, which may be tall and have several lines.
        in_pieces: Whether this image is read in pieces if it is too wide.
    """
    height, width = pixels.shape[:2]
    size = f"is {width}×{height} pixels"
    rotated = should_rotate(height, width, image.rotation_ratio)
    across, along = (width, height) if rotated else (height, width)
    widest = max(w / h for h, w in image.sizes)
    if image.fit == "keep" and not in_pieces:
        shrinking = min(max(across / h, along * image.widen / w) for h, w in image.sizes)
        if shrinking * image.scale > MAX_SQUEEZE:
            return f"{size}, far larger than any that the model was trained on. Crop or shrink it"
    # A model with only a square size is trained on lines that are squeezed into it.
    elif not in_pieces and 1 < widest < along * image.widen / across / MAX_SQUEEZE:
        return f"{size}, far wider than any that the model was trained on. Cut it into pieces"
    if formulas:
        return None
    if across > MAX_UPRIGHT_RATIO * along:
        return f"{size}, and the model was not trained on vertical lines"
    lines = _count_text_lines(pixels)
    if lines < MIN_PAGE_LINES and min(height, width) >= MIN_SIDEWAYS_PAGE:
        lines = _count_text_lines(pixels.swapaxes(0, 1))
    if lines >= MIN_PAGE_LINES:
        return f"seems to hold {lines} lines of text, and the model expects one. Crop each line"
    return None


def _count_text_lines(pixels: Pixels) -> int:
    """Counts the horizontal bands that have many edges and nearly blank paper between them.

    A band that touches the top or the bottom of the image does not count.
    """
    if len(pixels) < MIN_PAGE_HEIGHT:
        return 1
    grey = np.ascontiguousarray(pixels[..., pixels.shape[2] // 2])
    # One threshold for the whole image would lose faint print beside a bold title.
    ink = cv2.adaptiveThreshold(grey, 1, cv2.ADAPTIVE_THRESH_MEAN_C, cv2.THRESH_BINARY, 51, 20)
    edges = np.count_nonzero(ink[:, 1:] != ink[:, :-1], axis=1)
    # A page's margins and the rules of a table add the same few edges to every row.
    paper, text = np.percentile(edges, [5, 90])
    inked = edges > paper + max((text - paper) / 6, 4)
    steps = np.flatnonzero(np.diff(inked, prepend=False, append=False)).reshape(-1, 2)
    return sum(
        # A line of text has more edges than a single character or a bar of a large letter.
        top > 0
        and bottom < len(inked)
        and bottom - top >= MIN_LINE_HEIGHT
        and edges[top:bottom].mean() >= MIN_EDGES
        for top, bottom in steps.tolist()
    )
