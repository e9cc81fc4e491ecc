"""What every label format yields."""

from dataclasses import dataclass

from raytrain_ocr.location import Location

# In the header of each synthetic image, so that it is known as one wherever it is copied.
RENDERED = b"Rendered by raytrain-ocr"


@dataclass(frozen=True, slots=True)
class Sample:
    name: str  # The image, as the source calls it.
    label: str
    line: int | None = None
    image: Location | bytes | None = None  # None until `name` has been looked for.
    fault: str | None = None  # Why the image is unreadable, if its name alone shows that.
