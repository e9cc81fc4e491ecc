"""Records which packs and converted bases a command uses, so that `runs clean` leaves them.

A command takes its own lock, and then waits for any `runs clean`. That command takes its lock, and
then looks at the other locks. So at least one of the two always sees the other.
"""

import json
import logging
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from raytrain_ocr.files.location import Location
from raytrain_ocr.runs.checkpoint import BASES
from raytrain_ocr.runs.lock import is_in_use, locked_briefly

log = logging.getLogger(__name__)

FILE = "caches.json"
# Names in the storage folder.
PACKS, CLEANING, SCRATCH = ".packs", ".cleaning", ".scratch-"


class CacheUse(NamedTuple):
    """The content of `caches.json`, in the folder of a run or a search."""

    entries: list[str]  # Such as `.packs/HASH`.
    complete: bool  # False if the command may still open others.


def read_use(run: Location) -> CacheUse:
    with suppress(OSError, ValueError, TypeError):
        return CacheUse(**json.loads((run / FILE).read()))
    return CacheUse([], complete=False)


def begin_use(run: Location, storage: Location) -> None:
    """Call it with the run's lock held, before any pack or base is opened."""
    if (earlier := read_use(run)).complete:
        _write(run, earlier._replace(complete=False))
    if is_in_use(storage / CLEANING):
        log.info("Waiting for `runs clean` to end.")
        while is_in_use(storage / CLEANING):
            time.sleep(0.5)


def record_use(run: Location, folders: Iterable[Location], complete: bool) -> None:
    """Records those of `folders` that are cached packs or converted bases."""
    entries = {f"{f.parent.name}/{f.name}" for f in folders if f.parent.name in (PACKS, BASES)}
    _write(run, CacheUse(sorted(entries), complete))


@contextmanager
def using_caches(storage: Location) -> Iterator[Location]:
    """Protects all caches for a command that has no run. Yields a temporary folder for it."""
    with locked_briefly(scratch := storage / f"{SCRATCH}{uuid.uuid4().hex}"):
        begin_use(scratch, storage)
        yield scratch


def _write(run: Location, use: CacheUse) -> None:
    (run / FILE).write(json.dumps(use._asdict(), indent=1).encode())
