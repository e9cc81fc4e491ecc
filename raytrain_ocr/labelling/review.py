"""Writes the page on which a person reviews labels."""

import hashlib
import io
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from rapidfuzz.distance import Levenshtein

from raytrain_ocr.data.images import UnreadableImage, decode
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.data.sources import Samples
from raytrain_ocr.data.storage.corrections import last_decisions
from raytrain_ocr.data.storage.dataset import Fingerprints, Rows
from raytrain_ocr.files.location import Location
from raytrain_ocr.files.outputs import FileKind
from raytrain_ocr.templates import read_script, render, thumbnail
from raytrain_ocr.text.unicode import Direction, is_visible

MAX_REVIEWED = 5000  # The most lines on one page.
CROP_FILE = r"[0-9a-f]{16}\.\w+"
# A limit on the area leaves a long line its width and a tall formula its height.
THUMBNAIL_PIXELS = 100_000
THUMBNAIL_SIDE = 4000
MAX_LISTED_IMAGES = 200_000  # Their fingerprints add 3 MB to a page.
SCRIPTS = ("review_text", "review_storage", "review_decisions", "review_drawing", "review")
# A page of 0.3 has a shorter footer. It is never replaced, since only it finds its unsaved edits.
_FOOTER = b"A review page of raytrain-ocr. Your edits are kept in this browser."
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


class Rounds(NamedTuple):
    """What a page needs so that its file also holds the decisions of earlier pages."""

    source: str = ""  # The browser keeps unsaved decisions for later pages of this source.
    images: Iterable[int] = ()  # Its fingerprints. Decisions on other images stay behind.
    decisions: Sequence[Record] = ()  # Those that are saved already.

    @classmethod
    def of(
        cls,
        source: str,
        images: Fingerprints,
        decisions: Mapping[int, Sample],
        lines_at: Callable[[Rows], Iterable[ReviewLine]],
    ) -> "Rounds":
        """`lines_at` gives the lines of some `images`, so that a decision gets today's path."""
        rows = np.flatnonzero(np.isin(images, np.array(list(decisions), np.uint64)))
        files = {line.fingerprint: line.image for line in lines_at(rows)}
        records = [
            ReviewLine(files.get(image, saved.name), saved.label, image, saved.page).record()
            | {"review": "illegible" if saved.left_out else "checked"}
            for image, saved in decisions.items()
        ]
        return cls(source, map(int, images), records)


def decisions_in(samples: Samples | None) -> dict[int, Sample]:
    """Returns the decided lines of a source, by their fingerprints, if it is a saved review."""
    if not samples or samples.source.format not in ("json", "jsonl"):
        return {}
    return last_decisions((samples.source, sample) for sample in samples)


def describe_origin(name: str, line: int | None) -> str:
    return f"{name}, line {line}" if line else name


def write_crop(content: bytes, fingerprint: int, folder: Location) -> Location:
    """Gives a line a file, so that the saved review is a source.

    The name follows from the pixels, so no file is ever replaced by another image.
    """
    suffix = str(Image.open(io.BytesIO(content)).format).lower()
    file = folder / f"{fingerprint:016x}.{suffix}"
    file.write(content)
    return file


def render_review(
    title: str,
    subtitle: str,
    lines: Iterable[tuple[ReviewLine, bytes]],
    direction: Direction,
    rounds: Rounds | None = None,
    by_line: bool = False,
) -> str:
    """Returns the HTML of the page, which needs no other file. docs/labelling.md is its manual.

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
    content = {
        "key": hashlib.sha256(json.dumps(records).encode()).hexdigest(),
        "direction": direction,
        "byLine": by_line,
        "lines": described,
        "source": rounds.source,
        "images": "".join(f"{image:016x}" for image in islice(rounds.images, MAX_LISTED_IMAGES)),
        "decisions": rounds.decisions,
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
