"""Lets one process at a time write a run."""

import fcntl
import json
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from filelock import FileLock, Timeout

from raytrain_ocr.errors import InputError
from raytrain_ocr.location import Location

LOCK, LEASE = ".lock", "lease.json"
LEASE_SECONDS = 60
WAIT_SECONDS = 1.0  # For the lock, which `is_in_use` holds for an instant.


class RunInUse(InputError):
    def __init__(self, run: Location, where: str = "") -> None:
        super().__init__(
            f"Another process{where} is writing {run}. Wait for it, or give this one another name=."
        )


@contextmanager
def locked(run: Location) -> Iterator[None]:
    """The system drops a file lock with its process, so a killed run leaves none behind."""
    run.local.mkdir(parents=True, exist_ok=True)
    try:
        with (
            FileLock(run.local / LOCK, timeout=WAIT_SECONDS),
            _leased(run) if run.remote else nullcontext(),
        ):
            yield
    except Timeout:
        raise RunInUse(run) from None


def is_in_use(run: Location) -> bool:
    """Whether some process, this one included, holds the run's lock or a live lease on it."""
    try:
        # FileLock would create the file. A shared lock keeps two askers from seeing each other.
        with suppress(FileNotFoundError, NotADirectoryError), (run.local / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return run.remote and _live_holder(run) is not None


def _live_holder(run: Location) -> str | None:
    try:
        lease = json.loads((run / LEASE).read())
    except FileNotFoundError:
        return None
    return str(lease["holder"]) if time.time() < lease["until"] else None


@contextmanager
def _leased(run: Location) -> Iterator[None]:
    """S3 has no locks. Against other machines, a lease is renewed for as long as the run lasts."""
    lease, identity = run / LEASE, run.local / ".holder"
    if not identity.exists():
        identity.write_text(f"{socket.gethostname()} ({uuid.uuid4().hex[:8]})")
    holder = identity.read_text()

    def refuse_if_taken() -> None:
        if (other := _live_holder(run)) not in (None, holder):
            raise RunInUse(run, f", on {other},")

    def renew() -> None:
        lease.write(json.dumps({"holder": holder, "until": time.time() + LEASE_SECONDS}).encode())

    def keep_renewing() -> None:
        while not released.wait(LEASE_SECONDS / 4):
            with suppress(OSError):
                renew()

    refuse_if_taken()
    renew()
    time.sleep(1)  # Of two that start at once, the later writer stays.
    refuse_if_taken()
    released = threading.Event()
    renewer = threading.Thread(target=keep_renewing, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join(5)
        if not renewer.is_alive():  # Otherwise S3 is down, and the lease will run out by itself.
            lease.delete()
