"""Writes the page on which a person reviews labels."""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rapidfuzz.distance import Levenshtein

from raytrain_ocr.data.images import UnreadableImage, decode
from raytrain_ocr.outputs import FileKind
from raytrain_ocr.pages import read_script, render, thumbnail
from raytrain_ocr.unicode_text import Direction

# A limit on the area leaves a long line its width and a tall formula its height.
THUMBNAIL_PIXELS = 100_000
THUMBNAIL_SIDE = 4000
_FOOTER = b'<small class="faint">A review page of raytrain-ocr.</small>'  # From the template.
REVIEW_PAGE = FileKind("review page", (".html", ".htm"), lambda page: _FOOTER in page)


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


def render_review(
    title: str, subtitle: str, lines: Iterable[tuple[ReviewLine, bytes]], direction: Direction
) -> str:
    """Returns the HTML of the page, which needs no other file. docs/review.md is its manual.

    Args:
        title: The heading.
        subtitle: The sentence below the heading.
        lines: Each line with the content of its image file, in the order in which to show them.
        direction: The base direction of lines that mix scripts.
    """
    described = [_describe_text(line) | _describe_image(image) for line, image in lines]
    # The browser keeps edits under this key, so a page of the same records finds them again.
    records = json.dumps([line["record"] for line in described])
    key = hashlib.sha256(records.encode()).hexdigest()
    return render(
        "review.html",
        title=title,
        subtitle=subtitle,
        direction=direction,
        has_suggestions=any(line["suggestion"] is not None for line in described),
        models=sorted({line["record"].get("labelled_by") for line in described} - {None}),
        content={"key": key, "direction": direction, "lines": described},
        script=read_script("review.js"),
    )


def _describe_text(line: ReviewLine) -> dict[str, Any]:
    """Returns what the script needs of a line. Where a suggestion differs, both are marked."""
    suggestion = None if line.suggestion == line.text else line.suggestion
    edits = Levenshtein.editops(line.text, line.text if suggestion is None else suggestion)
    doubts = {*map(int, line.doubts), *(e.src_pos for e in edits if e.tag != "insert")}
    return {
        "record": line.record(),
        "origin": line.origin,
        "confidence": None if line.confidence is None else f"{line.confidence:.0%}",
        "doubts": sorted(doubts),
        "suggestion": suggestion,
        "differences": [e.dest_pos for e in edits if e.tag != "delete"],
    }


def _describe_image(image: bytes) -> dict[str, Any]:
    """Returns the crop and its size, or why it cannot be shown."""
    try:
        pixels = decode(image, channels=3)
    except UnreadableImage as error:
        return {"fault": f"The image {error}."}
    height, width, _ = pixels.shape
    scale = min(
        1, math.sqrt(THUMBNAIL_PIXELS / (width * height)), THUMBNAIL_SIDE / max(width, height)
    )
    size = math.ceil(width * scale), math.ceil(height * scale)
    quality = 90 if height < 40 else 70  # The page enlarges a small crop, and its artefacts too.
    return {"crop": thumbnail(pixels, size, quality), "size": size}
