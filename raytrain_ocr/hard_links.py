"""Lets the copies of a checkpoint on one disk share their tensor files, as hard links.

Nothing in this package changes a file in place, so replacing or deleting one copy leaves the others
whole. Each copy has a manifest of its own, whose checksums show damage to a shared file.
"""

import filecmp
import os
import uuid
from contextlib import suppress
from pathlib import Path

from raytrain_ocr.location import PARTIAL

TENSORS = "*.safetensors"


def link(original: Path, copy: Path) -> bool:
    """Makes `copy` another name of `original`, atomically.

    Returns:
        False if that cannot be done, for example because they are on different disks.
    """
    partial = copy.with_name(f"{PARTIAL}{uuid.uuid4().hex}")
    try:
        os.link(original.resolve(), partial)
        partial.replace(copy)
    except OSError:
        return False
    finally:
        with suppress(OSError):  # A rename between two names of one file does nothing.
            partial.unlink()
    return True


def is_duplicate(original: Path, copy: Path) -> bool:
    """Returns whether two separate files on one disk have the same bytes."""
    try:
        first, second = original.stat(), copy.stat()
        is_separate = first.st_dev == second.st_dev and first.st_ino != second.st_ino
        return is_separate and filecmp.cmp(original, copy, shallow=False)
    except OSError:
        return False


def share_tensors(original: Path, copy: Path) -> None:
    """Replaces the tensor files in the folder `copy` with links to their equals in `original`."""
    for file in sorted(copy.glob(TENSORS)):
        if is_duplicate(original / file.name, file):
            link(original / file.name, file)
