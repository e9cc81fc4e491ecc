"""A dictionary file: one token a line."""

from raytrain_ocr.config import DataConfig
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location, read_text


def read_dictionary(data: DataConfig) -> list[str] | None:
    """Entries are never stripped: a space and U+3000 are characters like any other."""
    if not data.dictionary:
        return None
    file = Location.of(data.dictionary)
    lines = read_text(file, data.dictionary_encoding, "data.dictionary_encoding").split("\n")
    entries = [entry for line in lines if (entry := line.removesuffix("\r"))]
    if not "".join(entries).strip():
        raise InputError(f"{file} holds no characters.")
    return entries
