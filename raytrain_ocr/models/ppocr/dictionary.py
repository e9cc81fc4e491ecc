"""Finds the dictionary of a PP-OCR model: inside its ONNX file, or in a file beside it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate

import yaml

from raytrain_ocr.config.yaml_text import MAX_DEPTH
from raytrain_ocr.errors import InputError, first_line
from raytrain_ocr.files.location import Location, read_text

MAX_BYTES = 2**20  # A larger text file is not a dictionary.


def find_tokens(model: Location, metadata: Mapping[str, str], classes: int) -> list[str]:
    """Returns the token of each class after the blank.

    PaddleOCR's dictionaries leave out the blank, and the space that most models have last.
    """
    misfits = []
    for origin, entries in _dictionaries(model, metadata):
        if classes - 2 <= len(entries) < classes:
            return [*entries, " "][: classes - 1]
        misfits.append(f" {origin} has {len(entries):,}.")
    # A text file of another name counts only if no other one could be meant.
    fitting = {tuple(e) for e in _text_files(model.parent) if classes - 2 <= len(e) < classes}
    if len(fitting) == 1 and not misfits:
        return [*fitting.pop(), " "][: classes - 1]
    raise InputError(
        f"{model} needs a dictionary of {classes - 2:,} characters.{''.join(misfits)} Put its "
        f"inference.yml beside it, or its dictionary as {_stem(model)}.txt."
    )


def _dictionaries(model: Location, metadata: Mapping[str, str]) -> Iterator[tuple[str, list[str]]]:
    """Yields the dictionaries that are meant for this model, with their origins."""
    if "character" in metadata:  # RapidOCR's files have it.
        yield "Its metadata", _lines(metadata["character"])
    stem = _stem(model).lower()
    files = {file.name.lower(): file for file in model.parent.children()}
    if file := files.get(f"{stem}.txt"):
        yield str(file), _lines(read_text(file))
    for name in dict.fromkeys([f"{stem}.yml", "inference.yml"]):
        if file := files.get(name):
            yield str(file), _character_dict(file)


def _character_dict(file: Location) -> list[str]:
    if file.info().size > MAX_BYTES:
        raise InputError(f"{file} is over the limit of {MAX_BYTES >> 20} MiB.")
    try:
        # Loading recurses in C, where deep nesting would crash the process. Parsing does not.
        text, opens, closes = read_text(file), yaml.CollectionStartEvent, yaml.CollectionEndEvent
        events = yaml.parse(text, yaml.CBaseLoader)
        depths = accumulate(isinstance(e, opens) - isinstance(e, closes) for e in events)
        if any(depth > MAX_DEPTH for depth in depths):
            raise InputError(f"{file} is nested deeper than the limit of {MAX_DEPTH} levels.")
        # This loader leaves every value as text, so that an entry such as `1` or `~` stays one.
        settings = yaml.load(text, yaml.CBaseLoader)
        return [e for e in settings["PostProcess"]["character_dict"] if isinstance(e, str)]
    except yaml.YAMLError as error:
        raise InputError(f"{file} is not valid YAML: {first_line(error)}.") from None
    except (KeyError, TypeError):
        return []


def _text_files(folder: Location) -> Iterator[list[str]]:
    for file in folder.children():
        if file.name.lower().endswith(".txt") and (file.info().size or 0) < MAX_BYTES:
            with suppress(InputError):
                entries = _lines(read_text(file))
                if sum(len(entry) > 2 for entry in entries) < len(entries) / 2:
                    yield entries


def _lines(text: str) -> list[str]:
    """Spaces around an entry are an editor's. A line of only spaces is the entry for the space."""
    return [entry.strip(" \t") or " " for entry in re.split(r"[\r\n]", text) if entry]


def _stem(model: Location) -> str:
    return model.name.rpartition(".")[0]
