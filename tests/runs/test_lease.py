"""One machine at a time writes a run in S3."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
from support import packed, small_config
from support.s3 import LEASE, RUN, take_over

from raytrain_ocr import InputError, RunError
from raytrain_ocr.orchestration.cluster.job import Job
from raytrain_ocr.orchestration.cluster.resources import Allocation
from raytrain_ocr.runs import lease as leases
from raytrain_ocr.runs import lock
from raytrain_ocr.runs.lock import locked


def test_a_lease_keeps_other_machines_out_until_it_lapses(s3):
    take_over(s3)
    assert lock.is_in_use(RUN)
    with pytest.raises(InputError, match="on other"), locked(RUN):
        pass
    s3.objects[LEASE] = json.dumps({"holder": "other", "until": time.time() - 1}).encode()
    assert not lock.is_in_use(RUN)
    with locked(RUN):
        assert json.loads(s3.objects[LEASE])["until"] > time.time()
    assert LEASE not in s3.objects


@pytest.mark.parametrize("slow_write", [1, 2])
@pytest.mark.parametrize(("slow", "fast"), ["ab", "ba"])
def test_a_slow_write_does_not_give_two_machines_the_lease(s3, slow_write, slow, fast):
    """One machine's write hangs while the other tries to take the lease."""
    hangs, goes_on, writes = threading.Event(), threading.Event(), []

    def hang(key):
        writes.append(key)
        if len(writes) == slow_write:
            hangs.set()
            goes_on.wait()
        elif len(writes) > slow_write + 2:  # The other machine keeps waiting for this one.
            goes_on.set()

    def takes(machine):
        with suppress(leases.RunInUse):
            leases.Lease(RUN, machine).take()
            return True
        return False

    s3.before_put = hang
    with ThreadPoolExecutor() as threads:
        first = threads.submit(takes, slow)
        hangs.wait()
        taken = {fast: takes(fast)}
        goes_on.set()
        taken[slow] = first.result()
    assert [machine for machine in taken if taken[machine]] == [
        json.loads(s3.objects[LEASE])["holder"]
    ]
    assert [file.name for file in RUN.children()] == ["lease.json"]


@pytest.mark.parametrize("finished", [False, True])
def test_a_holder_whose_lease_was_taken_over_writes_nothing_more(s3, finished):
    with suppress(RunError), locked(RUN):
        (RUN / "mine").write(b"")
        take_over(s3)
        if finished:
            del s3.objects[LEASE]
        before = dict(s3.objects)
        for change in (partial((RUN / "late").write, b""), (RUN / "mine").delete):
            with pytest.raises(RunError, match="taken over"):
                change()
    assert s3.objects == before


def test_a_lease_that_was_taken_over_is_not_renewed(s3, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.04)
    takeovers = []
    with pytest.raises(RunError, match="taken over"), locked(RUN):
        s3.after_put = lambda _: takeovers.append(take_over(s3))  # Right after each renewal.
        while len(takeovers) < 2 and not leases.lease_on(RUN).lost:
            time.sleep(0.01)
    assert takeovers == [s3.objects[LEASE]]


def test_a_worker_saves_nothing_once_the_lease_was_taken_over(s3, tmp_path, lines):
    config, lease = small_config(tmp_path, lines), leases.Lease(RUN, "this head")
    job = Job(config, packed(config), RUN, Allocation(1, 1, 0), lease=lease)
    theirs = take_over(s3)
    with pytest.raises(RunError, match="taken over"):
        list(job.fit_here(job.only_device))
    assert s3.objects == {LEASE: theirs}


def test_a_lease_that_is_renewed_during_a_read_is_not_lost(s3):
    class Renewed(dict):
        def __getitem__(self, key):  # Arrow asks for the size, and then for that many bytes.
            before = super().__getitem__(key)
            self[key] = before.replace(b"1.5}", b"1.25}")
            return before

    lease = leases.Lease(RUN, "this head")
    record = {"holder": lease.holder, "token": lease.token, "until": 1.5}
    s3.objects = Renewed({LEASE: json.dumps(record).encode()})
    lease.check()
