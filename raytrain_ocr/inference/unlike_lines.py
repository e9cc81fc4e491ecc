"""Tells when an image is nothing like what a model was trained on, so that its text is nonsense."""

import cv2
import numpy as np

from raytrain_ocr.config import ImageConfig
from raytrain_ocr.data.images import Pixels, should_rotate

MOST_SQUEEZED = 2.5  # A model still reads a line at half of its width.
TALLEST_UPRIGHT = 4.0  # As height over width. A lone 1 is less.
FEWEST_EDGES = 16
FEWEST_ROWS = 3  # A crop may cut into the lines above and below it, but they are not whole.
LOWEST_ROW, LOWEST_PAGE, SMALLEST_SIDEWAYS_PAGE = 6, 64, 256  # In pixels.


def describe_misfit(pixels: Pixels, image: ImageConfig, formulas: bool) -> str | None:
    """Completes "the image ...", or is None for an ordinary line."""
    height, width = pixels.shape[:2]
    size = f"is {width}×{height} pixels"
    turned = should_rotate(height, width, image.rotation_ratio)
    across, along = (width, height) if turned else (height, width)
    if image.fit == "keep":
        shrinking = min(max(across / h, along * image.widen / w) for h, w in image.sizes)
        if shrinking * image.scale > MOST_SQUEEZED:
            return f"{size}, far larger than any that the model was trained on. Crop or shrink it"
    elif along * image.widen / across > MOST_SQUEEZED * max(w / h for h, w in image.sizes):
        return f"{size}, far wider than any that the model was trained on. Cut it into pieces"
    if formulas:
        return None
    if across > TALLEST_UPRIGHT * along:
        return f"{size}, and the model was not trained on vertical lines"
    rows = _rows_of_text(pixels)
    if rows < FEWEST_ROWS and min(height, width) >= SMALLEST_SIDEWAYS_PAGE:
        rows = _rows_of_text(pixels.swapaxes(0, 1))
    if rows >= FEWEST_ROWS:
        return f"seems to hold {rows} lines of text, and the model reads one. Crop each line"
    return None


def _rows_of_text(pixels: Pixels) -> int:
    """Bands of many edges, parted by nearly blank paper, that the image's border does not cut."""
    if len(pixels) < LOWEST_PAGE:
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
        # A line crosses more strokes than a bar of one large letter, or one character, does.
        top > 0
        and bottom < len(inked)
        and bottom - top >= LOWEST_ROW
        and edges[top:bottom].mean() >= FEWEST_EDGES
        for top, bottom in steps.tolist()
    )
