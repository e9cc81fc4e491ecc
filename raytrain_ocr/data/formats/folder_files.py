"""Lists the files of a source, and the images and folders near it."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from raytrain_ocr.data.images import SUFFIXES, is_valid_text
from raytrain_ocr.files.location import Location, is_outage

Entry = TypeVar("Entry")

_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX)")
_SYSTEM_FILE = re.compile(
    r"(^|/)(\._|__MACOSX|(\.DS_Store|\.git\w+|\.lock|Thumbs\.db|desktop\.ini)$)"
)


def files_below(folder: Location, hidden: bool = False) -> list[str]:
    """Returns the sorted relative paths of the files in a folder and its subfolders.

    With `hidden`, hidden files are included, except for system files such as `.DS_Store`.
    """
    unwanted = _SYSTEM_FILE if hidden else _HIDDEN
    return [name for name in folder.walk() if not unwanted.search(name)]


def is_hidden(name: str) -> bool:
    return bool(_HIDDEN.search(name))


def names_in(folder: Location) -> list[str]:
    return _listed(folder, Location.names)


def folders_in(folder: Location) -> list[Location]:
    return [found for found in _listed(folder, Location.folders) if is_valid_text(found.name)]


def images_by_name(names: Iterable[str]) -> dict[str, str]:
    """Maps the name and the stem of each image to its name. SUFFIXES decides between stems."""
    ranked = sorted(
        (SUFFIXES.index(suffix.lower()), stem, stem + suffix)
        for stem, suffix in map(posixpath.splitext, names)
        if suffix.lower() in SUFFIXES
    )
    return {stem: name for _, stem, name in reversed(ranked)} | {name: name for *_, name in ranked}


def _listed(folder: Location, listing: Callable[[Location], list[Entry]]) -> list[Entry]:
    """A folder that cannot be listed counts as empty, because images are only looked for there."""
    try:
        # The parent of a bucket is neither on S3 nor on the disk.
        return listing(folder) if folder.remote or os.path.isabs(folder.uri) else []
    except (OSError, ValueError) as error:
        if is_outage(error):
            raise
        return []
