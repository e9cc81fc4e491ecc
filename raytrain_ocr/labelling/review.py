"""Writes the page on which a person reviews labels."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from rapidfuzz.distance import Levenshtein

from raytrain_ocr.data.images import UnreadableImage, decode
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.files.outputs import FileKind
from raytrain_ocr.templates import read_script, render, thumbnail
from raytrain_ocr.text.unicode import Direction, is_visible

# A limit on the area leaves a long line its width and a tall formula its height.
THUMBNAIL_PIXELS = 100_000
THUMBNAIL_SIDE = 4000
MAX_LISTED_IMAGES = 200_000  # Their fingerprints add 3 MB to a page.
SCRIPTS = ("review_text", "review_storage", "review_decisions", "review_drawing", "review")
_CONTENT = b'<script type="application/json" id="content">'  # From the template.
_FOOTER = b'<small class="faint">A review page of raytrain-ocr.</small>'  # From the template.
REVIEW_PAGE = FileKind("review page", (".html", ".htm"), lambda page: _FOOTER in page)

Record = dict[str, Any]  # A row of a saved review.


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

    def record(self) -> Record:
        """Returns the line as a label file stores it. `formats/reviews.py` reads these keys."""
        optional = {"labelled_by": self.labelled_by, "page": self.page and f"{self.page:016x}"}
        return {
            "image": self.image,
            "text": self.text,
            "review": "unchecked",
            "fingerprint": f"{self.fingerprint:016x}",
        } | {key: value for key, value in optional.items() if value}

    def beside(self, label: str | None) -> "ReviewLine":
        """Returns a model's line with a person's label as its text, if there is one."""
        if not label or not is_visible(label):
            return self
        return replace(self, text=label, labelled_by=None, doubts=(), suggestion=self.text)


def decided_record(sample: Sample, image: str | None = None) -> Record:
    """Returns the record of a line that a saved review has decided. `image` is its file now."""
    assert sample.review
    line = ReviewLine(image or sample.name, sample.label, sample.review.fingerprint, sample.page)
    return line.record() | {"review": "illegible" if sample.left_out else "checked"}


class Rounds(NamedTuple):
    """What a page needs so that its file also holds the decisions of earlier pages."""

    source: str = ""  # The browser keeps unsaved decisions for later pages of this source.
    images: Iterable[int] = ()  # Its fingerprints. Decisions on other images stay behind.
    decisions: Sequence[Record] = ()  # Those that are saved already.
    # An earlier release kept a page's edits by its records. By default, they are this page's.
    old_records: Sequence[Record] = ()


def render_review(
    title: str,
    subtitle: str,
    lines: Iterable[tuple[ReviewLine, bytes]],
    direction: Direction,
    rounds: Rounds | None = None,
    by_line: bool = False,
) -> str:
    """Returns the HTML of the page, which needs no other file. docs/review.md is its manual.

    Args:
        title: The heading.
        subtitle: The sentence below the heading.
        lines: Each line with the content of its image file, in the order in which to show them.
            The copies of an image become one line.
        direction: The base direction of lines that mix scripts.
        by_line: See `Vocabulary.by_line`.
    """
    rounds, records = rounds or Rounds(), list[Record]()
    copies, images = defaultdict[int, list[ReviewLine]](list), dict[int, dict[str, Any]]()
    for line, image in lines:
        records.append(line.record())
        copies[line.fingerprint].append(line)
        if line.fingerprint not in images:
            images[line.fingerprint] = _describe_image(image)
    described = [_describe_text(same) | images[image] for image, same in copies.items()]
    old_records = rounds.old_records or records
    content = {
        "key": _key(records),
        "direction": direction,
        "byLine": by_line,
        "lines": described,
        "source": rounds.source,
        "images": "".join(f"{image:016x}" for image in islice(rounds.images, MAX_LISTED_IMAGES)),
        "decisions": rounds.decisions,
        "oldPage": {"key": _key(old_records), "records": old_records},
    }
    return render(
        "review.html",
        title=title,
        subtitle=subtitle,
        direction=direction,
        has_suggestions=any(line["suggestion"] is not None for line in described),
        models=sorted({line["record"].get("labelled_by") for line in described} - {None}),
        content=content,
        scripts=[read_script(f"{name}.js") for name in SCRIPTS],
    )


def old_records_of(page: bytes) -> list[Record]:
    """Returns `Rounds.old_records` for the page that replaces this one."""
    try:
        content = json.loads(page.partition(_CONTENT)[2].partition(b"</script>")[0])
    except ValueError:
        return []
    if "oldPage" in content:
        return list(content["oldPage"]["records"])
    return [line["record"] for line in content["lines"]]


def _key(records: Sequence[Record]) -> str:
    return hashlib.sha256(json.dumps(records).encode()).hexdigest()


def _describe_text(copies: list[ReviewLine]) -> dict[str, Any]:
    """Returns what the script needs of a line. Where a suggestion differs, both are marked."""
    line, *others = sorted(copies, key=lambda copy: bool(copy.labelled_by))  # A person's is first.
    suggestion = None if line.suggestion == line.text else line.suggestion
    edits = Levenshtein.editops(line.text, line.text if suggestion is None else suggestion)
    doubts = {*map(int, line.doubts), *(e.src_pos for e in edits if e.tag != "insert")}
    return {
        "record": line.record(),
        "copies": [copy.record() for copy in others],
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
