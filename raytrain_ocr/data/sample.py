"""The record that every label format yields."""

from dataclasses import dataclass

from raytrain_ocr.location import Location

# This JPEG comment marks each synthetic image, so that it is recognised wherever it is copied.
RENDERED = b"Rendered by raytrain-ocr"


@dataclass(frozen=True, slots=True)
class Sample:
    """One image and its label."""

    name: str  # The image's path or name, as it is written in the source.
    label: str
    line: int | None = None  # The line of the label file, counted from 1.
    image: Location | bytes | None = None  # If None, `locate_images` finds the file by `name`.
    fault: str | None = None  # Why the image is unreadable, if its name alone shows that.
