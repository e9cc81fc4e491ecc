"""Checks that a command's output appears complete, and never replaces a user's file.

`Location.write` writes each file under a temporary name and renames it. The checks in this module
run before any work begins.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import PARTIAL, Location

UNFINISHED = ".raytrain-ocr-unfinished"


@dataclass(frozen=True)
class FileKind:
    """A kind of output file, such as a report or an exported model."""

    name: str
    suffixes: tuple[str, ...]
    is_ours: Callable[[bytes], bool]  # Whether an earlier command wrote a file with this content.


def check_file(file: Location, kind: FileKind) -> None:
    """Raises InputError unless `file` has the right suffix and is new, empty or of this kind.

    This keeps a mistyped argument from overwriting a file such as the labels.
    """
    if not file.name.lower().endswith(kind.suffixes) or file.is_folder():
        endings = " or ".join(kind.suffixes)
        raise InputError(f"The {kind.name} {file} must be a file whose name ends in {endings}.")
    if file.exists() and (content := file.read()) and not kind.is_ours(content):
        raise InputError(
            f"{file} exists already, and is not an earlier {kind.name}. Give another name."
        )


@contextmanager
def new_folder(folder: Location, pattern: str = "(?!)") -> Iterator[None]:
    """Creates a folder for files whose relative paths match `pattern`, and cleans up on an error.

    Neither an S3 folder nor a mount point can be renamed into place, so a marker file shows that
    the folder is unfinished. Running the same command again clears what a killed one has left.
    Other files are never deleted, and a folder that keeps any after an error stays marked.
    """
    marker, existed = folder / UNFINISHED, folder.exists()
    own_files = re.compile(rf"{pattern}|(.*/)?{re.escape(PARTIAL)}\w+|{re.escape(UNFINISHED)}")

    def clear() -> None:
        folder.delete_files(filter(own_files.fullmatch, folder.files().keys() - {UNFINISHED}))
        for child in folder.folders():
            child.delete_empty_folders()

    if marker.exists() and all(map(own_files.fullmatch, folder.files())):
        clear()
    elif existed and not (folder.is_folder() and all(map(is_partial, folder.children()))):
        state = ", and is unfinished" * marker.exists()
        raise InputError(f"{folder} exists already{state}. Give a new folder.")
    marker.write(b"")
    try:
        yield
    except BaseException:
        clear()
        if folder.children() == [marker]:
            marker.delete()
        if not existed and not folder.children():
            folder.delete()
        raise
    marker.delete()


def is_partial(file: Location) -> bool:
    """Returns whether the file is left from a write that was interrupted before its rename."""
    return file.name.startswith(PARTIAL)
