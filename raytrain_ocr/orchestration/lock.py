"""Lets one process at a time write a run."""

import fcntl
import json
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from filelock import FileLock, Timeout

from raytrain_ocr.errors import InputError, RunError
from raytrain_ocr.location import Location, guarded

LOCK, LEASE = ".lock", "lease.json"
_REPLAY_LOCK = ".replay.lock"
LEASE_SECONDS = 60
WAIT_SECONDS = 1.0  # For the lock, which `is_in_use` holds for an instant.
SETTLE_SECONDS = 1.0  # Of two that take a lease at once, the later writer stays.


class RunInUse(InputError):
    def __init__(self, run: Location, where: str = "") -> None:
        super().__init__(
            f"Another process{where} is writing {run}. Wait for it, or give this one another name=."
        )


@dataclass
class Lease:
    """S3 has no locks. Against other machines, a lease is renewed for as long as the run lasts."""

    run: Location
    holder: str  # The machine, which need not wait for the lease of its own dead process.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    lost: bool = False

    def renew(self) -> None:
        record = {"holder": self.holder, "token": self.token, "until": time.time() + LEASE_SECONDS}
        (self.run / LEASE).write(json.dumps(record).encode())

    def check(self) -> None:
        """A lease that is gone is lost too: whoever took it over has finished since."""
        stored = _stored_lease(self.run)
        if (stored.get("holder"), stored.get("token")) != (self.holder, self.token):
            self.lost = True
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        if self.lost:
            raise RunError(
                f"Another process has taken over {self.run}, so this one has stopped. That "
                f"happens if this one is paused or cut off from S3 for {LEASE_SECONDS} s."
            )

    def enforced(self) -> AbstractContextManager[None]:
        """Meanwhile, this process checks the lease before it changes any file of the run."""
        return guarded(self.run, self.check)


_leases: dict[Location, Lease] = {}


def lease_on(run: Location) -> Lease | None:
    """The one that this process holds. A run on a disk has none."""
    return _leases.get(run)


@contextmanager
def locked(run: Location) -> Iterator[None]:
    """The system drops a file lock with its process, so a killed run leaves none behind."""
    run.local.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run.local / LOCK).acquire(timeout=WAIT_SECONDS)
    except Timeout:
        raise RunInUse(run) from None
    with lock:
        if (run.local / _REPLAY_LOCK).exists():
            with FileLock(run.local / _REPLAY_LOCK):
                pass  # A replay that began before has ended, and a later one will see our lock.
        with _leased(run) if run.remote else nullcontext():
            yield


@contextmanager
def locked_for_replay(run: Location) -> Iterator[bool]:
    """Whether this machine's journal of the run is free. A run that starts meanwhile waits."""
    run.local.mkdir(parents=True, exist_ok=True)
    with FileLock(run.local / _REPLAY_LOCK):
        yield not _is_locked_here(run)


def is_in_use(run: Location) -> bool:
    """Whether some process, this one included, holds the run's lock or a live lease on it."""
    return _is_locked_here(run) or is_leased(run)


def is_leased(run: Location) -> bool:
    return run.remote and _live_holder(run) is not None


def _is_locked_here(run: Location) -> bool:
    try:
        # FileLock would create the file. A shared lock keeps two askers from seeing each other.
        with suppress(FileNotFoundError, NotADirectoryError), (run.local / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _stored_lease(run: Location) -> dict[str, Any]:
    try:
        return dict(json.loads((run / LEASE).read()))
    except (FileNotFoundError, ValueError):
        return {}


def _live_holder(run: Location) -> str | None:
    stored = _stored_lease(run)
    return str(stored["holder"]) if time.time() < stored.get("until", 0) else None


@contextmanager
def _leased(run: Location) -> Iterator[None]:
    identity = Location.of(run.local / ".holder")
    if not identity.exists():
        identity.write(f"{socket.gethostname()} ({uuid.uuid4().hex[:8]})".encode())
    lease = Lease(run, identity.read().decode())

    def refuse_if_taken() -> None:
        if (other := _live_holder(run)) not in (None, lease.holder):
            raise RunInUse(run, f", on {other},")

    def keep_renewing() -> None:
        with suppress(RunError):
            while not released.wait(LEASE_SECONDS / 4):
                with suppress(OSError):
                    lease.renew()

    refuse_if_taken()
    lease.renew()
    time.sleep(SETTLE_SECONDS)
    refuse_if_taken()
    released = threading.Event()
    renewer = threading.Thread(target=keep_renewing, daemon=True)
    with lease.enforced():  # The lease's own file is among those that it guards.
        _leases[run] = lease
        renewer.start()
        try:
            yield
        finally:
            del _leases[run]
            released.set()
            renewer.join(5)
            if not renewer.is_alive():  # Otherwise S3 is down, and the lease runs out by itself.
                lease.check()
                (run / LEASE).delete()
