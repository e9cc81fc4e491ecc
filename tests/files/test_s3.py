"""Arrow's real S3 client, against a server on loopback."""

import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
from mlflow import MlflowClient
from pyarrow import fs
from support import STORED, packed, small_config
from support.s3 import LEASE, RUN, STORAGE, take_over

from raytrain_ocr import InputError, RunError
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.cluster.job import Job
from raytrain_ocr.orchestration.cluster.resources import Allocation
from raytrain_ocr.orchestration.tracking import journal_copy
from raytrain_ocr.orchestration.tracking.tracker import Tracker
from raytrain_ocr.orchestration.tracking.ui import close_abandoned_runs
from raytrain_ocr.runs import lease as leases
from raytrain_ocr.runs import lock
from raytrain_ocr.runs.identity import Resumption, claim
from raytrain_ocr.runs.lock import locked


@pytest.mark.parametrize("body", [b"", b"<Error><Code>NoSuchKey</Code></Error>"])
def test_a_file_that_is_deleted_during_its_read_is_missing(s3, body):
    (RUN / "claim").write(b"mine")
    s3.after_head, s3.missing = lambda key: s3.objects.pop(key, None), body
    with pytest.raises(FileNotFoundError):
        (RUN / "claim").read()


def test_an_outage_is_waited_out_and_a_refusal_is_not(s3):
    (RUN / "file").write(b"")
    s3.statuses += [500, 502, 503, 504, 429, 408]
    assert (RUN / "file").exists()
    s3.statuses.append(403)
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        (RUN / "file").exists()


def test_a_policy_for_one_prefix_is_enough(s3):
    s3.only_prefix = "team/runs/"
    with locked(RUN):
        (RUN / "folder/file").write(b"text")
        assert (STORAGE.folders(), (RUN / "folder/file").read()) == ([RUN], b"text")
        (RUN / "folder").delete()
    with pytest.raises(InputError, match="does not exist"):
        Location.of("s3://other/file").exists()


def test_ray_can_keep_its_files_under_a_policy_for_one_prefix(s3):
    from raytrain_ocr.orchestration.cluster.ray_files import ray_storage

    s3.only_prefix = "team/runs/"
    filesystem, path = ray_storage(RUN)
    filesystem.create_dir(path)
    filesystem.open_output_stream(f"{path}/marker").close()
    assert (RUN / "ray/marker").exists()


def test_the_region_that_a_server_names_beats_the_environment(s3):
    s3.region = "eu-north-1"
    (RUN / "file").write(b"text")
    assert s3.objects == {"team/runs/run/file": b"text"}


def test_the_region_of_a_bucket_on_aws_beats_the_environment(s3, monkeypatch):
    s3.region, connect = "eu-north-1", fs.S3FileSystem
    here, regions = f"http://127.0.0.1:{s3.server_port}", []

    def to_the_mock(region, **_):
        regions.append(region)
        return connect(region=region, endpoint_override=here)

    monkeypatch.delenv("AWS_ENDPOINT_URL_S3")
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
    monkeypatch.setattr(fs, "resolve_s3_region", lambda bucket: s3.region)
    monkeypatch.setattr(fs, "S3FileSystem", to_the_mock)
    (RUN / "file").write(b"text")
    assert regions == [s3.region]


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


def test_a_small_file_is_written_without_a_multipart_upload(s3):
    (RUN / "file").write(b"text")
    assert (s3.objects, s3.parts) == ({"team/runs/run/file": b"text"}, {})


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


def test_the_history_outlives_the_head(s3, tmp_path, lines, monkeypatch):
    config = small_config(STORAGE, lines)

    def record_on(head, step):
        monkeypatch.setenv("HOME", str(tmp_path / head))
        with locked(RUN):
            claim(RUN, config, {}, Resumption(begun=False))
            tracker = Tracker(config, RUN)
            tracker.journal.start("key", "run", None, {}, {"folder": str(RUN)})
            tracker.journal.log("key", step, {"loss": 1.0}, {})
            tracker.journal.publish("key", str(RUN / "checkpoints/step-00000300"))
            tracker.journal.end("key", "FINISHED", {}, None)
            tracker.close()
        return tracker

    def steps_on(head):
        client = MlflowClient(
            f"sqlite:///{tmp_path / head}/.raytrain_ocr/s3/{STORAGE._key}/mlflow.db"
        )
        (run,) = client.search_runs(["1"])
        assert run.info.status == "FINISHED"
        return sorted(point.step for point in client.get_metric_history(run.info.run_id, "loss"))

    # This head is lost before it has copied its last record.
    record_on("first", 1).journal.log("key", 2, {"loss": 1.0}, {})
    record_on("second", 3)
    assert steps_on("second") == [1, 3]
    record_on("first", 4)
    assert steps_on("first") == [1, 2, 3, 4]

    for file in (STORED / "v2/runs/svtr/checkpoints").glob("*/*"):
        (RUN / f"checkpoints/{file.parent.name}/{file.name}").write(file.read_bytes())
    shutil.rmtree(tmp_path / "first")
    monkeypatch.setenv("HOME", str(tmp_path / "laptop"))
    client = close_abandoned_runs(STORAGE)
    assert steps_on("laptop") == [1, 2, 3, 4]
    assert len(client.search_logged_models(["1"])) == 1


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


def test_a_head_that_is_lost_has_copied_every_checkpoint_and_end(s3, lines, monkeypatch):
    monkeypatch.setattr(journal_copy, "COPY_SECONDS", 3600)  # So only the first copy is whole.
    RUN.local.mkdir(parents=True)
    tracker = Tracker(small_config(STORAGE, lines), RUN)
    journal = tracker.journal

    def on_a_new_head():
        return journal_copy.read_copy(RUN / "journal.jsonl")

    journal.start("key", "run", None, {}, {})
    whole = s3.objects["team/runs/run/journal.jsonl"]
    journal.log("key", 1, {"loss": 1.0}, {})
    journal.log("key", 2, {"loss": 1.0}, {"last_checkpoint": "step-2"})
    assert on_a_new_head() == journal.path.read_bytes()
    journal.end("key", "FINISHED", {}, None)
    assert on_a_new_head() == journal.path.read_bytes()
    assert s3.objects["team/runs/run/journal.jsonl"] == whole

    tracker.close()
    copies = {key: text for key, text in s3.objects.items() if "journal" in key}
    assert copies == {"team/runs/run/journal.jsonl": journal.path.read_bytes()}
