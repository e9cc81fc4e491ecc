"""Lists the files in a folder.

Local folders are listed with `os`, because Arrow fails on a folder in which one name is not UTF-8.
"""

import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from raytrain_ocr.data.images import is_valid_text
from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location

_HIDDEN = re.compile(r"(^|/)(\.|__MACOSX)")
_SYSTEM_FILE = re.compile(
    r"(^|/)(\._|\.[^/]*/|__MACOSX|(\.DS_Store|\.git\w+|\.lock|Thumbs\.db|desktop\.ini)$)"
)


def files_below(folder: Location, hidden: bool = False) -> list[str]:
    """Returns the sorted relative paths of the files in a folder and its subfolders.

    With `hidden`, hidden files are included, except for system files such as `.DS_Store`. A link to
    a folder is followed. If that would repeat a folder, the link is listed as a file instead.
    """
    names = folder.walk() if folder.remote else _walk_with_links(folder.uri)
    unwanted = _SYSTEM_FILE if hidden else _HIDDEN
    return sorted(name for name in names if not unwanted.search(name))


def is_hidden(name: str) -> bool:
    return bool(_HIDDEN.search(name))


def names_in(folder: Location) -> list[str]:
    if folder.remote:
        return [child.name for child in folder.children()]
    return sorted(os.listdir(folder.uri)) if os.path.isdir(folder.uri) else []


def folders_in(folder: Location) -> list[Location]:
    if folder.remote:
        return folder.folders()
    names = sorted(entry.name for entry in os.scandir(folder.uri) if entry.is_dir())
    return [folder / name for name in names if is_valid_text(name)]


def _walk_with_links(root: str) -> Iterator[str]:
    pending, walked, above = deque([""]), set[Path](), set[Path]()
    while pending:
        prefix = pending.popleft()
        real = Path(root, prefix).resolve()
        if real in above or not walked.isdisjoint([real, *real.parents]):
            yield prefix.removesuffix("/")
            continue
        walked.add(real)
        above.update(real.parents)
        links: list[str] = []
        yield from _walk(os.path.join(root, prefix), prefix, links)
        pending.extend(sorted(links))


def _walk(folder: str, prefix: str, links: list[str]) -> Iterator[str]:
    """Yields the files below a folder, and adds its links to folders to `links`."""
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.is_dir():
                    yield prefix + entry.name
                elif entry.name.startswith("."):
                    continue
                elif entry.is_symlink():
                    links.append(f"{prefix}{entry.name}/")
                else:
                    yield from _walk(entry.path, f"{prefix}{entry.name}/", links)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
