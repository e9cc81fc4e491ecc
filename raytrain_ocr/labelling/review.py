"""Writes the page on which a person reviews labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ReviewLine:
    """One line of the page."""

    image: str  # The absolute path or URI of a file with this line's image.
    text: str  # What the text box starts with.
    fingerprint: int  # See `shards.SCHEMA`.
    page: int | None = None
    labelled_by: str | None = None  # The model that made `text`, if one did.
    origin: str = ""  # Where the user finds the line in their own files.
    doubts: Sequence[int] = ()  # The doubtful characters of `text`, by the index of the code point.
    suggestion: str | None = None  # What a model reads, if `text` is the user's label.
    confidence: float | None = None  # The model's, for its own reading.

    def record(self) -> dict[str, Any]:
        """Returns the line as a label file stores it. `formats/reviews.py` reads these keys."""
        optional = {"labelled_by": self.labelled_by, "page": self.page and f"{self.page:016x}"}
        return {
            "image": self.image,
            "text": self.text,
            "review": "unchecked",
            "fingerprint": f"{self.fingerprint:016x}",
        } | {key: value for key, value in optional.items() if value}
