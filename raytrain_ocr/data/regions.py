"""Cuts one line out of a page: rectifies a quadrilateral, or levels and masks a polygon.

Coordinates are those of pixel edges, so the box from (0, 0) to (2, 1) holds two pixels.
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from raytrain_ocr.data.images import MAX_PIXELS, Pixels, UnreadableImage, to_8_bits
from raytrain_ocr.data.sample import Region, rectangle

Points = NDArray[np.float64]  # (n, 2), as x and y

MAX_SIDE = 32_000  # OpenCV warps nothing much longer.
MARGIN = 0.1  # Around a polygon, as a share of its thickness. Outlines often touch the ink.
_MAX_COORDINATE = 1e7
_TOLERANCE = 0.03  # How much the proportions of a page may differ from the declared ones.


class Crop(NamedTuple):
    pixels: Pixels
    corners: Points  # (4, 2): where its corners are on the page, clockwise from its top left.


def fits_page(size: tuple[int, int], declared: tuple[float, float]) -> bool:
    """Returns whether an image of this size can be a scaled copy of the declared page."""
    return abs(size[0] * declared[1] / (size[1] * declared[0]) - 1) <= _TOLERANCE


def cut(page: Image.Image, region: Region) -> Crop:
    """Returns the line's image, or raises UnreadableImage."""
    outline, baseline = in_pixels(region, page.size)
    hull = cv2.convexHull(outline.astype(np.float32)) if len(outline) > 2 else None
    if hull is None or min(cv2.minAreaRect(hull)[1]) < 1:
        raise UnreadableImage("has an outline without an area")
    inside, _ = cv2.intersectConvexConvex(hull, _rectangle(0, 0, *page.size).astype(np.float32))
    if inside < cv2.contourArea(hull) / 2:
        raise UnreadableImage(f"lies outside its page of {page.width} x {page.height} pixels")
    has_baseline = len(baseline) > 1 and np.linalg.norm(baseline[-1] - baseline[0]) >= 1
    if len(outline) == len(hull) == 4 and not has_baseline:
        corners = _order_corners(outline, region.ordered)
        return Crop(_warp(page, corners), corners)
    along = _baseline_direction(baseline, outline) if has_baseline else _long_side(hull)
    return _cut_polygon(page, outline, along)


def in_pixels(region: Region, size: tuple[int, int]) -> tuple[Points, Points]:
    """Returns the outline and the baseline in the pixels of a page of this size."""
    scale = np.ones(2)
    if region.in_percent:
        scale = np.divide(size, 100)
    elif region.page_size:
        if not fits_page(size, region.page_size):
            raise UnreadableImage(
                f"is annotated for a page of {region.page_size[0]:g} x {region.page_size[1]:g}, "
                f"but its image has other proportions: {size[0]} x {size[1]} pixels"
            )
        scale = np.divide(size, region.page_size)
    points = np.reshape(region.outline + region.baseline, (-1, 2))
    if not (np.abs([*points.flat, region.rotation]) < _MAX_COORDINATE).all():
        raise UnreadableImage(f"has a coordinate that is no number below {_MAX_COORDINATE:,.0f}")
    outline, baseline = np.split(points * scale, [len(region.outline)])
    if region.rotation:
        angle = np.radians(region.rotation)
        outline = outline[0] + (outline - outline[0]) @ _axes(np.cos(angle), np.sin(angle))
    if len(outline) > 1 and (outline[0] == outline[-1]).all():  # Some tools close the ring.
        outline = outline[:-1]
    return outline, baseline


def _order_corners(corners: Points, ordered: bool) -> Points:
    """Returns the corners clockwise from the text's top left."""
    x, y = (corners - corners.mean(axis=0)).T
    order = np.argsort(np.arctan2(y, x))
    if ordered and (np.diff(order) % 4 == 1).all():
        return corners
    # Nothing says where the text begins, so the crop is turned as little as possible.
    corners = corners[order]
    edges = np.roll(corners, -1, axis=0) - corners
    across = edges - np.roll(edges, 2, axis=0)
    return np.roll(corners, -np.argmax(across[:, 0] / np.linalg.norm(across, axis=1)), axis=0)


def _baseline_direction(baseline: Points, outline: Points) -> Points:
    """Returns the unit vector (2,) that becomes the crop's x axis."""
    along = np.linalg.svd(baseline - baseline.mean(axis=0), full_matrices=False)[2][0]
    along *= np.copysign(1, along @ (baseline[-1] - baseline[0]))
    down = (outline - baseline.mean(axis=0)) @ _axes(*along)[1]
    # A baseline that runs leftwards may only have been drawn that way, as is usual for Arabic. The
    # text is upside down only if it also stands on the baseline when seen from that side.
    is_reversed = along[0] < -abs(along[1]) and down.max() >= -down.min()
    return -along if is_reversed else along


def _long_side(hull: NDArray) -> Points:
    """Returns the crop's x axis for a polygon without a baseline. A vertical line stays tall."""
    _, sides, degrees = cv2.minAreaRect(hull)
    # The tightest rectangle around a short word follows its letters, not its direction.
    angle = np.radians((degrees + 45) % 90 - 45) if max(sides) > 3 * min(sides) else 0.0
    return np.array([np.cos(angle), np.sin(angle)])


def _cut_polygon(page: Image.Image, outline: Points, along: Points) -> Crop:
    axes = _axes(*along)
    levelled = outline @ axes.T
    margin = round(MARGIN * np.ptp(levelled, axis=0).min())
    start, end = np.floor(levelled.min(axis=0)) - margin, np.ceil(levelled.max(axis=0)) + margin
    corners = _rectangle(*start, *end) @ axes
    pixels = _warp(page, corners)
    mask = np.zeros(pixels.shape[:2], np.uint8)
    polygon = [np.round(levelled - start).astype(np.int32)]
    cv2.polylines(mask, polygon, True, 1, thickness=max(1, margin))
    # An outline runs over paper. Filling with its colour leaves no edge to pass for a stroke.
    paper = np.median(pixels.reshape(mask.size, -1)[np.flatnonzero(mask)[::3]], axis=0)
    cv2.fillPoly(mask, polygon, 1)
    blank = np.tile(paper.astype(np.uint8), (*mask.shape, 1))
    masked = np.asarray(cv2.copyTo(pixels, mask, blank), np.uint8)
    return Crop(masked.reshape(pixels.shape), corners)


def _warp(page: Image.Image, corners: Points) -> Pixels:
    """Maps the corners, clockwise from the top left, to those of a rectangle."""
    top, right, bottom, left = np.linalg.norm(np.roll(corners, -1, axis=0) - corners, axis=1)
    width, height = round(max(top, bottom, 1)), round(max(left, right, 1))
    # Only this window is converted, because a large scan's pixels would take hundreds of MB.
    x0, y0 = np.maximum(corners.min(axis=0) - 2, 0).astype(int).tolist()
    x1, y1 = np.minimum(corners.max(axis=0) + 3, page.size).astype(int).tolist()
    if width * height > MAX_PIXELS or max(width, height, x1 - x0, y1 - y0) > MAX_SIDE:
        raise UnreadableImage(f"is over the limit of {MAX_PIXELS:,} pixels, or {MAX_SIDE:,} a side")
    window = to_8_bits(page.crop((x0, y0, x1, y1)), 1 if Image.getmodebase(page.mode) == "L" else 3)
    # OpenCV's coordinates are those of pixel centres.
    matrix = cv2.getPerspectiveTransform(
        (corners - (x0, y0) - 0.5).astype(np.float32),
        (_rectangle(0, 0, width, height) - 0.5).astype(np.float32),
    )
    pixels = cv2.warpPerspective(
        window, matrix, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
    )
    return np.asarray(pixels, np.uint8).reshape(height, width, -1)


def _rectangle(left: float, top: float, right: float, bottom: float) -> Points:
    return np.array(rectangle(left, top, right, bottom), float)


def _axes(x: float, y: float) -> Points:
    """Returns the unit vectors along and below a line of text that runs in this direction."""
    return np.array([(x, y), (-y, x)])
