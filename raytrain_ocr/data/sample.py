"""What every label format yields."""

from dataclasses import dataclass

from raytrain_ocr.location import Location


@dataclass(frozen=True, slots=True)
class Sample:
    image: Location | bytes
    label: str
    name: str  # The image, as the source calls it.
    line: int | None = None
