"""Lets only one process at a time write a run: a file lock, and for a run in S3 also a lease."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from filelock import FileLock, Timeout

from raytrain_ocr.errors import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.runs.lease import HOLDER, LEASE, RunInUse, hold_lease, is_leased_elsewhere

LOCK = ".lock"
REPLAY_LOCK = ".replay.lock"
WAIT_SECONDS = 1.0  # `is_in_use` holds the lock for an instant, so `locked` must wait a little.


@contextmanager
def locked(run: Location) -> Iterator[None]:
    """Makes this process the only writer of the run until the block ends.

    The operating system releases a file lock when its process ends, so a killed run leaves none.

    Raises:
        RunInUse: Another process is writing the run.
    """
    run.local.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run.local / LOCK).acquire(timeout=WAIT_SECONDS)
    except Timeout:
        raise RunInUse(run) from None
    with lock:
        if (run.local / REPLAY_LOCK).exists():
            with FileLock(run.local / REPLAY_LOCK):
                pass  # This waits for a replay in progress. A later replay will see our lock.
        with hold_lease(run) if run.remote else nullcontext():
            yield


@contextmanager
def locked_briefly(folder: Location) -> Iterator[None]:
    """Works like `locked`, for a folder that is deleted when the block ends."""
    try:
        with locked(folder):
            try:
                yield
            finally:
                folder.delete_files(folder.files().keys() - {LOCK, LEASE})
                delete_lock(folder)
    finally:
        for each in {folder, folder.mirror}:
            each.delete_empty_folders()


def delete_lock(run: Location) -> None:
    """Deletes the lock's files. Only its holder may, or two processes could each hold a file."""
    run.mirror.delete_files([HOLDER, LOCK])


@contextmanager
def locked_for_replay(run: Location) -> Iterator[bool]:
    """Yields whether the journal may be replayed, because no process on this machine writes it.

    A run that starts in the meantime waits until the block ends.
    """
    run.local.mkdir(parents=True, exist_ok=True)
    with FileLock(run.local / REPLAY_LOCK):
        yield not _is_locked_locally(run)


def is_in_use(run: Location) -> bool:
    """Returns whether any process, this one included, holds the run's lock or its lease.

    The lease of a process that was killed on another machine counts until it expires.
    """
    return _is_locked_locally(run) or is_leased_elsewhere(run)


def _is_locked_locally(run: Location) -> bool:
    if sys.platform == "win32":
        raise InputError("Runs need Linux or macOS. On Windows, use WSL.")
    import fcntl  # filelock has no shared lock, and on NFS its own needs write access.

    try:
        # FileLock would create the file. The lock is shared, so that two processes that ask at the
        # same time do not take each other for a writer.
        with suppress(FileNotFoundError, NotADirectoryError), (run.local / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
