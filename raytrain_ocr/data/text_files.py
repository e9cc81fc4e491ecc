"""The plain text that a config may name: a dictionary, a corpus and a lexicon."""

from raytrain_ocr.config import DataConfig
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location, read_text

MAX_TEXT_MIB = 16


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


def read_corpus(data: DataConfig) -> list[str]:
    lines = _read_whole(data.corpus, data).splitlines()
    return list(dict.fromkeys(line for text in lines if (line := " ".join(text.split()))))


def read_lexicon(data: DataConfig) -> list[str]:
    return sorted(set(_read_whole(data.lexicon, data).split()))


def _read_whole(place: str | None, data: DataConfig) -> str:
    if not place:
        return ""
    file = Location.of(place)
    if (file.info().size or 0) > MAX_TEXT_MIB * 2**20:
        raise InputError(f"{file} is over the limit of {MAX_TEXT_MIB} MiB. Give a part of it.")
    text = read_text(file, data.dictionary_encoding, "data.dictionary_encoding")
    if not text.strip():
        raise InputError(f"{file} holds no text.")
    return text
