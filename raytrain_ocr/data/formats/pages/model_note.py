"""The note by which an ALTO or PAGE file says which of its lines a model has written.

Editors keep a file's metadata when a person corrects a line. So the note has a checksum of each
line, and a line whose text has changed no longer counts as the model's.
"""

import re
import zlib
from collections.abc import Iterable

from raytrain_ocr.unicode_text import normalize

_NOTE = re.compile(r"Predicted by raytrain-ocr with (.{1,4096}?)\. Checksums:((?:\s+[0-9a-f]{8})*)")


def model_note(model: str, lines: Iterable[tuple[str, str]]) -> str:
    """Returns the note for these lines, each of which is an id and a text."""
    checksums = "".join(f" {checksum(*line)}" for line in lines)
    return f"Predicted by raytrain-ocr with {' '.join(model.splitlines())}. Checksums:{checksums}"


def models_by_checksum(metadata: Iterable[str]) -> dict[str, str]:
    """Reads all notes in these texts. Of two that have the same line, the later one counts."""
    notes = (note for text in metadata for note in _NOTE.finditer(text))
    return {line: note[1] for note in notes for line in note[2].split()}


def checksum(line_id: str, text: str) -> str:
    """Ignores spacing and the form of accents, which an editor may change without being asked."""
    return f"{zlib.crc32(' '.join([line_id, *normalize(text).split()]).encode()):08x}"
