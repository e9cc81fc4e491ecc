"""Cuts one line out of a page: rectifies a quadrilateral, or levels and masks a polygon.

Coordinates are those of pixel edges, so the box from (0, 0) to (2, 1) holds two pixels.
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from raytrain_ocr.data.images import MAX_PIXELS, Pixels, UnreadableImage, to_8_bits
from raytrain_ocr.data.sample import Orientation, Region, rectangle

Points = NDArray[np.float64]  # (n, 2), as x and y

MAX_SIDE = 32_000  # OpenCV warps nothing much longer.
MARGIN = 0.1  # Around a polygon, as a share of its thickness. Outlines often touch the ink.
_MAX_COORDINATE = 1e7
_TOLERANCE = 0.03  # How much the proportions of a page may differ from the declared ones.
_SLIGHT_SKEW = np.cos(np.radians(5))  # Models read such a line as it is.


class Crop(NamedTuple):
    pixels: Pixels
    corners: Points  # (4, 2): where its corners are on the page, clockwise from its top left.
    orientation: Orientation | None = None


def fits_page(size: tuple[int, int], declared: tuple[float, float]) -> bool:
    """Returns whether an image of this size can be a scaled copy of the declared page."""
    return abs(size[0] * declared[1] / (size[1] * declared[0]) - 1) <= _TOLERANCE


def cut(page: Image.Image, region: Region) -> Crop:
    """Returns the line's image, or raises UnreadableImage."""
    outline, baseline = in_pixels(region, page.size)
    hull = cv2.convexHull(outline.astype(np.float32)) if len(outline) > 2 else None
    if hull is None or min(cv2.minAreaRect(hull)[1]) < 1:
        if len(baseline) > 1:
            raise UnreadableImage(
                "has a baseline but no outline around its text. Let your editor compute the "
                "outlines (the lines' polygons or masks), and export again"
            )
        if len(outline) and 0 < outline.max() <= 1:
            raise UnreadableImage("has an outline in fractions of the page. Give it in pixels")
        raise UnreadableImage("has an outline without an area")
    inside, _ = cv2.intersectConvexConvex(hull, _rectangle(0, 0, *page.size).astype(np.float32))
    if inside < cv2.contourArea(hull) / 2:
        raise UnreadableImage(f"lies outside its page of {page.width} x {page.height} pixels")
    declared = np.array([np.cos(angle := np.radians(region.turn)), -np.sin(angle)])
    if len(baseline) > 1 and np.linalg.norm(baseline[-1] - baseline[0]) >= 1:
        along = _baseline_direction(baseline, outline, declared)
        return _cut_polygon(page, outline, along)._replace(orientation="level")
    orientation: Orientation | None = "level" if region.is_level else None
    if (strip := _slanted_strip(outline, declared)) is not None:
        return _cut_polygon(page, strip, declared)._replace(orientation=orientation)
    if not len(outline) == len(hull) == 4:
        along = _long_side(hull, declared)
        return _cut_polygon(page, outline, along)._replace(orientation=orientation)
    corners = _order_corners(outline, declared)
    if region.ordered and (np.diff(_clockwise(outline)) % 4 == 1).all():
        if not region.rotation and (corners[0] != outline[0]).any():
            orientation = "by_corners"
        corners = outline
    return Crop(_warp(page, corners), corners, orientation)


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
    if not (np.abs([*points.flat, region.rotation, region.turn]) < _MAX_COORDINATE).all():
        raise UnreadableImage(f"has a coordinate that is no number below {_MAX_COORDINATE:,.0f}")
    outline, baseline = np.split(points * scale, [len(region.outline)])
    if region.rotation:
        angle = np.radians(region.rotation)
        outline = outline[0] + (outline - outline[0]) @ _axes(np.cos(angle), np.sin(angle))
    if len(outline) > 1 and (outline[0] == outline[-1]).all():  # Some tools close the ring.
        outline = outline[:-1]
    return outline, baseline


def _clockwise(corners: Points) -> NDArray[np.intp]:
    """Returns the indices that sort the corners clockwise."""
    x, y = (corners - corners.mean(axis=0)).T
    return np.argsort(np.arctan2(y, x))


def _order_corners(corners: Points, declared: Points) -> Points:
    """Returns the corners clockwise, so that the first edge is nearest to this direction (2,)."""
    corners = corners[_clockwise(corners)]
    edges = np.roll(corners, -1, axis=0) - corners
    across = edges - np.roll(edges, 2, axis=0)
    return np.roll(corners, -np.argmax(across @ declared / np.linalg.norm(across, axis=1)), axis=0)


def _baseline_direction(baseline: Points, outline: Points, declared: Points) -> Points:
    """Returns the unit vector (2,) that becomes the crop's x axis."""
    along = np.linalg.svd(baseline - baseline.mean(axis=0), full_matrices=False)[2][0]
    along *= np.copysign(1, along @ (baseline[-1] - baseline[0]))
    # A declared turn says at which end of the baseline the text begins.
    if abs(along @ declared) > np.sqrt(0.5) > declared[0]:
        return np.asarray(along * np.sign(along @ declared))
    down = (outline - baseline.mean(axis=0)) @ _axes(*along)[1]
    # A baseline that runs leftwards may only have been drawn that way, as is usual for Arabic. The
    # text is upside down only if it also stands on the baseline when seen from that side.
    is_reversed = along[0] < -abs(along[1]) and down.max() >= -down.min()
    return -along if is_reversed else along


def _slanted_strip(outline: Points, declared: Points) -> Points | None:
    """Returns the part of an upright box that holds a line with the declared slant, if any."""
    x, y = np.abs(declared)
    if max(x, y) > _SLIGHT_SKEW or any(len(set(axis)) != 2 for axis in outline.T):
        return None
    if abs(x - y) < 0.05:  # On the diagonal, the box does not show how thick the line is.
        return outline
    # This rectangle touches all four sides of the box.
    sides = np.linalg.solve([[x, y], [y, x]], np.ptp(outline, axis=0))
    if sides.min() < 1:
        return None
    # The letters at the ends of the line, which the box touches, may not be its tallest.
    half = (sides + sides.min() / 2) / 2
    return np.asarray(outline.mean(axis=0) + _rectangle(*-half, *half) @ _axes(*declared))


def _long_side(hull: NDArray, declared: Points) -> Points:
    """Returns the crop's x axis for a polygon without a baseline. A vertical line stays tall."""
    _, sides, degrees = cv2.minAreaRect(hull)
    # The tightest rectangle around a short word follows its letters, not its direction.
    is_long = max(sides) > 3 * min(sides)
    if not is_long and np.abs(declared).max() < _SLIGHT_SKEW:
        return declared
    angle = np.radians((degrees + 45) % 90 - 45) if is_long else 0.0
    axes = _axes(np.cos(angle), np.sin(angle))
    return np.asarray(max([*axes, *-axes], key=declared.dot))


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
