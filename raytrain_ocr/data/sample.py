"""The record that every label format yields."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from raytrain_ocr.files.location import Location

# This JPEG comment marks each synthetic image, so that it is recognised wherever it is copied.
RENDERED = b"Rendered by raytrain-ocr"

# Why a source itself says that a line is no sample. That is not a fault of the data.
LeftOut = Literal["illegible", "untranscribed"]

# What is known of a crop's direction. "level": a baseline shows that its text runs from side to
# side. "by_corners": it was turned only because its outline begins at another corner than usual.
Orientation = Literal["level", "by_corners"]

Outline = tuple[tuple[float, float], ...]  # Points, as x and y.


def rectangle(left: float, top: float, right: float, bottom: float) -> Outline:
    return (left, top), (right, top), (right, bottom), (left, bottom)


@dataclass(frozen=True, slots=True)
class Region:
    """Where a line is on its page, as its annotation says. `regions.cut` checks the numbers."""

    outline: Outline
    baseline: Outline = ()
    page_size: tuple[float, float] | None = None  # Width and height, in the unit of the points.
    ordered: bool = False  # Whether four corners run clockwise from the text's own top left.
    in_percent: bool = False  # Whether the points are percentages of the page's width and height.
    rotation: float = 0.0  # Degrees clockwise around the first point, applied in pixels.
    turn: float = 0.0  # Degrees anticlockwise by which the text is turned within its outline.
    is_level: bool = False  # Whether it has a baseline that is not given as points.
    frame: int | None = None  # The page's number from 1. It counts only in a file of several.


class Review(NamedTuple):
    """What a file from the review page adds to a sample, so that it can correct another source."""

    fingerprint: int  # See `shards.SCHEMA`.
    checked: bool  # Whether a person has decided on this line.


@dataclass(frozen=True, slots=True)
class Sample:
    """One image and its label."""

    name: str  # The image's path or name, as it is written in the source.
    label: str
    line: int | None = None  # The line of the label file, counted from 1.
    image: Location | bytes | None = None  # If None, `locate_images` finds the file by `name`.
    fault: str | None = None  # Why the image is unreadable, if its name alone shows that.
    left_out: LeftOut | None = None
    labelled_by: str | None = None  # The model that made the label, unless a person has checked it.
    page: int | None = None  # See `shards.SCHEMA`.
    review: Review | None = None
    region: Region | None = None  # If set, `image` is a page, and the line is this part of it.
    # Once a line is cut out: where its image's corners were on the page, from the top left on.
    corners: Outline | None = None
    orientation: Orientation | None = None
