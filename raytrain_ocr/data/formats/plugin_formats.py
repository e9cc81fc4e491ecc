"""Detects and reads the label formats of plugins."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from raytrain_ocr.data.formats.source import Source
from raytrain_ocr.data.sample import Sample
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.plugins.importing import blame
from raytrain_ocr.plugins.registry import FORMATS


class PluginFormat(NamedTuple):
    read: Callable[[Source], Iterable[Any]]
    suffix: str | None


def plugin_format_of(place: Location) -> str | None:
    """Returns the format that has registered this file's suffix, if any."""
    names = [
        name
        for name, entry in FORMATS.items()
        if entry.value.suffix and place.name.lower().endswith(entry.value.suffix.lower())
    ]
    if len(names) > 1:
        raise InputError(f"{place} may be {' or '.join(names)}. Choose one with data.format.")
    return names[0] if names else None


def read_with_plugin(source: Source) -> Iterator[Sample]:
    """Yields samples of plain types, so that the processes that pack them need no plugin."""
    module, _, (read, _) = FORMATS[str(source.format)]
    subject = f"The format {source.format!r} of the plugin {module}"
    try:
        has_bytes = None
        for number, row in enumerate(read(source), start=1):
            match row:
                case (bytes() | bytearray() as content, str() as label) if has_bytes is not False:
                    yield Sample(f"image {number}", "".join(label), image=bytes(content))
                    has_bytes = True
                case (str() | os.PathLike() | Location() as path, str() as label) if not has_bytes:
                    yield Sample("".join(str(path)), "".join(label))
                    has_bytes = False
                case _:
                    raise InputError(
                        f"{subject} must yield (image, label), with a path in every row or bytes "
                        f"in every row, and text. Row {number:,} of {source.place} is {row!r:.100}."
                    )
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{subject} cannot read {source.place}: {blame(module, error)}") from error
