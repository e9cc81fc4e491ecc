"""Lists the files in a folder.

Local folders are listed with `os`, because Arrow fails on a folder in which one name is not UTF-8.
"""

import os
import re
from collections.abc import Iterator

from raytrain_ocr.data.images import is_valid_text
from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX)")
_SYSTEM_FILE = re.compile(
    r"(^|/)(\._|\.[^/]*/|__MACOSX|(\.DS_Store|\.git\w+|Thumbs\.db|desktop\.ini)$)"
)


def files_below(folder: Location, hidden: bool = False, links: bool = True) -> list[str]:
    """Returns the sorted relative paths of the files in a folder and its subfolders.

    With `hidden`, hidden files are included, except for system files such as `.DS_Store`. Without
    `links`, a symbolic link to a folder is not followed.
    """
    names = folder.walk() if folder.remote else _walk(folder.uri, links)
    unwanted = _SYSTEM_FILE if hidden else _HIDDEN
    return sorted(name for name in names if not unwanted.search(name))


def names_in(folder: Location) -> list[str]:
    if folder.remote:
        return [child.name for child in folder.children()]
    return sorted(os.listdir(folder.uri)) if os.path.isdir(folder.uri) else []


def folders_in(folder: Location) -> list[Location]:
    if folder.remote:
        return folder.folders()
    names = sorted(entry.name for entry in os.scandir(folder.uri) if entry.is_dir())
    return [folder / name for name in names if is_valid_text(name)]


def _walk(folder: str, links: bool, prefix: str = "") -> Iterator[str]:
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.is_dir():
                    yield prefix + entry.name
                elif not entry.name.startswith(".") and (links or not entry.is_symlink()):
                    yield from _walk(entry.path, links, f"{prefix}{entry.name}/")
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
