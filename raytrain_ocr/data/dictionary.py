"""A dictionary file: one token a line."""

from raytrain_ocr.config import DataConfig
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location, read_text


def read_dictionary(data: DataConfig) -> list[str]:
    """Entries are never stripped: a space and U+3000 are characters like any other."""
    assert data.dictionary is not None
    file = Location.of(data.dictionary)
    lines: dict[str, int] = {}
    for number, line in enumerate(read_text(file, data.encoding, "data.encoding").split("\n"), 1):
        token = line.removesuffix("\r")
        if token in lines:
            raise InputError(
                f"{file}, line {number}: {token!r} is on line {lines[token]} too. Remove one."
            )
        if token:
            lines[token] = number
    if not "".join(lines).strip():
        raise InputError(f"{file} holds no characters.")
    return list(lines)
