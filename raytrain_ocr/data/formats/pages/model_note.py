"""The note by which an ALTO or PAGE file says which of its lines a model has written.

Editors keep a file's metadata when a person corrects a line. So the note has a checksum of each
line, and a line whose text has changed no longer counts as the model's.
"""

import re
import zlib
from collections.abc import Iterable
from urllib.parse import quote, unquote

from raytrain_ocr.text.unicode import normalize

_NOTE = re.compile(r"Predicted by raytrain-ocr with (.{1,4096}?)\. Checksums:((?:\s+[0-9a-f]{8})*)")
_IMAGE = re.compile(rf"{_NOTE.pattern}\s+Image:\s+(\S+)")


def model_note(model: str, lines: Iterable[tuple[str, str]], image: str = "") -> str:
    """Returns the note for these lines, each of which is an id and a text.

    `image` is the path of the page's image from the file's folder, or its URI.
    """
    checksums = "".join(f" {checksum(*line)}" for line in lines)
    note = f"Predicted by raytrain-ocr with {' '.join(model.splitlines())}. Checksums:{checksums}"
    return f"{note} Image: {quote(image, errors='surrogateescape')}" if image else note


def without_lines(text: str, lines: Iterable[tuple[str, str]]) -> str:
    """Removes these lines from all notes in a text, so that they count as a person's."""
    removed = {checksum(*line) for line in lines}

    def shortened(note: re.Match[str]) -> str:
        kept = "".join(f" {line}" for line in note[2].split() if line not in removed)
        return note[0].removesuffix(note[2]) + kept

    return _NOTE.sub(shortened, text)


def noted_image(metadata: Iterable[str]) -> str:
    """Returns the image of the last note that has one, or an empty string."""
    images = [note[3] for text in metadata for note in _IMAGE.finditer(text)]
    return unquote(images[-1], errors="surrogateescape") if images else ""


def models_by_checksum(metadata: Iterable[str]) -> dict[str, str]:
    """Reads all notes in these texts. Of two that have the same line, the later one counts."""
    notes = (note for text in metadata for note in _NOTE.finditer(text))
    return {line: note[1] for note in notes for line in note[2].split()}


def checksum(line_id: str, text: str) -> str:
    """Ignores spacing and the form of accents, which an editor may change without being asked."""
    return f"{zlib.crc32(' '.join([line_id, *normalize(text).split()]).encode()):08x}"
