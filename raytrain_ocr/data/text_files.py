"""Reads the text files that a config may name: a dictionary, a corpus and a lexicon."""

import logging
import re

from raytrain_ocr.config import DataConfig
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location, read_text
from raytrain_ocr.text.unicode import is_visible

log = logging.getLogger(__name__)

MAX_TEXT_MIB = 16


def read_dictionary(data: DataConfig) -> list[str] | None:
    """Returns the entries of `data.dictionary`, or None if it is not set.

    Entries are never stripped, because a space and U+3000 are characters like any other.
    """
    if not data.dictionary:
        return None
    file = Location.of(data.dictionary)
    text = read_text(file, data.dictionary_encoding, "data.dictionary_encoding")
    entries = [entry for entry in re.split(r"[\r\n]", text) if entry]
    if not "".join(entries).strip():
        raise InputError(f"{file} holds no characters.")
    return entries


def read_corpus(data: DataConfig) -> list[str]:
    """Returns the distinct visible lines of `data.corpus`, with runs of spaces collapsed."""
    lines = [" ".join(text.split()) for text in _read_text_file(data.corpus, data).splitlines()]
    if blank := [n for n, line in enumerate(lines, start=1) if line and not is_visible(line)]:
        log.warning(
            f"{data.corpus}, line {blank[0]}: {lines[blank[0] - 1][:20]!a} leaves no ink. "
            f"Such lines are left out, {len(blank):,} in all."
        )
    return list(dict.fromkeys(filter(is_visible, lines)))


def read_lexicon(data: DataConfig) -> list[str]:
    """Returns the distinct words of `data.lexicon`, sorted."""
    return sorted(set(_read_text_file(data.lexicon, data).split()))


def _read_text_file(place: str | None, data: DataConfig) -> str:
    if not place:
        return ""
    file = Location.of(place)
    if (file.info().size or 0) > MAX_TEXT_MIB * 2**20:
        raise InputError(f"{file} is over the limit of {MAX_TEXT_MIB} MiB. Give a part of it.")
    text = read_text(file, data.dictionary_encoding, "data.dictionary_encoding")
    if not is_visible(text):
        raise InputError(f"{file} holds no text.")
    return text
