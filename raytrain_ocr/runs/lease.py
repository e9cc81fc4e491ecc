"""A lease on a run in S3, which keeps other machines from writing it. S3 has no locks."""

import hashlib
import json
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from raytrain_ocr.errors import InputError, RunError
from raytrain_ocr.files.location import PARTIAL, Location, guard_writes

LEASE = "lease.json"
HOLDER = ".holder"  # This file, in the local mirror of a run, names this machine.
LEASE_SECONDS = 60
_CLAIM = f"{PARTIAL}lease_"  # The start of the name of a file that announces a write of the lease.


class RunInUse(InputError):
    """Another process holds the run's lock or its lease."""

    def __init__(self, run: Location, machine: str | None = None) -> None:
        where = f", on {machine}," if machine else ""
        expiry = f" If that machine is lost, try again in {LEASE_SECONDS} s." if machine else ""
        super().__init__(
            f"Another process{where} is writing {run}. Wait for it, or give this one another "
            f"name=.{expiry}"
        )


@dataclass
class Lease:
    """The right to write a run in S3. It expires unless it is renewed within `LEASE_SECONDS`."""

    run: Location
    holder: str  # Names the machine, which need not wait for the lease of its own dead process.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    lost: bool = False

    def take(self) -> None:
        """Writes the lease, unless another machine holds it. Then it raises RunInUse.

        Arrow has no conditional write. So each machine first writes a claim under a name of its
        own, and continues only when it lists no other. Of two machines, the later one to write
        sees both claims, however slow the writes are. The one with the higher name gives way.
        """
        claim = self.run / f"{_CLAIM}{hashlib.sha256(self.holder.encode()).hexdigest()[:16]}"
        self._refuse_if_held()
        try:
            self._write(claim)
            while rivals := self._rivals():
                if min(rivals) < self.holder:
                    raise RunInUse(self.run, min(rivals))
                time.sleep(0.2)
                self._write(claim)  # It must not expire while that of a lost machine does.
            self._refuse_if_held()
            self.renew()
        finally:
            claim.delete()

    def _rivals(self) -> set[str]:
        claims = (file for file in self.run.children() if file.name.startswith(_CLAIM))
        return set(filter(None, map(_current_holder, claims))) - {self.holder}

    def _refuse_if_held(self) -> None:
        if (other := _current_holder(self.run / LEASE)) not in (None, self.holder):
            raise RunInUse(self.run, other)

    def renew(self) -> None:
        self._write(self.run / LEASE)

    def _write(self, file: Location) -> None:
        record = {"holder": self.holder, "token": self.token, "until": time.time() + LEASE_SECONDS}
        file.write(json.dumps(record).encode())

    def check(self) -> None:
        """Reads the lease from S3, and raises RunError if it is no longer ours.

        A missing lease is lost too: another process took it over and has finished since.
        """
        stored = _read_lease(self.run / LEASE)
        if (stored.get("holder"), stored.get("token")) != (self.holder, self.token):
            self.lost = True
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        """Raises RunError if an earlier `check` found the lease lost. It does not ask S3."""
        if self.lost:
            raise RunError(
                f"Another process has taken over {self.run}, so this one has stopped. That "
                f"happens if this one is paused or cannot reach S3 for {LEASE_SECONDS} s."
            )

    def enforced(self) -> AbstractContextManager[None]:
        """Returns a context in which this process calls `check` before each write to the run."""
        return guard_writes(self.run, self.check)


# A lease belongs to the whole process, as a file lock does. The journal, the workers' job and the
# search controller all need it, so they look it up here instead of passing it through every layer.
# Only `hold_lease` changes this dict, and it removes its entry when it exits.
_leases: dict[Location, Lease] = {}


def lease_on(run: Location) -> Lease | None:
    """Returns the lease that this process holds on the run. A run on a disk has none."""
    return _leases.get(run)


def is_leased(run: Location) -> bool:
    """Returns whether any process holds a lease on the run that has not expired."""
    return run.remote and _current_holder(run / LEASE) is not None


def is_leased_elsewhere(run: Location) -> bool:
    """Returns whether another machine holds the lease. On this one, the file lock tells more."""
    if not run.remote or (holder := _current_holder(run / LEASE)) is None:
        return False
    return not (run.local / HOLDER).exists() or (run.local / HOLDER).read_text() != holder


@contextmanager
def hold_lease(run: Location) -> Iterator[None]:
    """Takes the lease on a run in S3, and renews it in a thread until the block ends.

    Raises:
        RunInUse: Another machine holds the lease.
    """
    holder_file = run.mirror / HOLDER
    if not holder_file.exists():
        holder_file.write(f"{socket.gethostname()} ({uuid.uuid4().hex[:8]})".encode())
    lease = Lease(run, holder_file.read().decode())

    def keep_renewing() -> None:
        with suppress(RunError):
            while not released.wait(LEASE_SECONDS / 4):
                with suppress(OSError):
                    lease.renew()

    lease.take()
    released = threading.Event()
    renewer = threading.Thread(target=keep_renewing, daemon=True)
    with lease.enforced():  # This guards the lease's own file too, so a lost lease is not renewed.
        _leases[run] = lease
        renewer.start()
        try:
            yield
        finally:
            del _leases[run]
            released.set()
            renewer.join(5)
            if not renewer.is_alive():  # Otherwise S3 is down, and the lease expires by itself.
                lease.check()
                (run / LEASE).delete()


def _read_lease(file: Location) -> dict[str, Any]:
    # A read asks for the size first, so a renewal in between can cut the text short.
    for _ in range(3):
        try:
            return dict(json.loads(file.read()))
        except FileNotFoundError:
            break
        except ValueError:
            continue
    return {}


def _current_holder(file: Location) -> str | None:
    stored = _read_lease(file)
    return str(stored["holder"]) if time.time() < stored.get("until", 0) else None
