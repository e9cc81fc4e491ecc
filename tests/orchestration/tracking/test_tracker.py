"""The journal and its writer, against real MLflow."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
from mlflow import MlflowClient
from support import STORED

from raytrain_ocr import load_config
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking import tracker as tracking
from raytrain_ocr.orchestration.tracking.journal import Journal
from raytrain_ocr.orchestration.tracking.tracker import Tracker
from raytrain_ocr.orchestration.tracking.ui import close_abandoned_runs
from raytrain_ocr.runs.identity import Resumption, claim


def begin(tmp_path, **values):
    config, run = load_config({"storage": str(tmp_path), **values}), Location.of(tmp_path / "run")
    claim(run, config, {}, Resumption(begun=False))
    tracker = Tracker(config, run)
    tracker.journal.start("key", "a name", None, config.public(), {})
    return tracker


def steps_logged(client, run_id):
    return sorted(point.step for point in client.get_metric_history(run_id, "loss"))


@pytest.mark.slow
def test_a_server_that_was_down_gets_every_record(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tracking, "FAILING_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    uri = f"http://127.0.0.1:{port}"
    settings = {"uri": uri.replace("//", "//me:secret@")}
    tracker = begin(tmp_path, tracking=settings)
    for step in range(1200):
        tracker.journal.log("key", step, {"loss": 1.0}, {})
    tracker.close()
    assert "has not had every record" in caplog.text
    assert "secret" not in caplog.text + tracker.journal.path.read_text()

    tracker = begin(tmp_path, tracking=settings)
    tracker.journal.end("key", "FINISHED", {}, None)
    command = [sys.executable, "-m", "mlflow", "server", "--port", str(port), "--workers", "1"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True)
    try:
        for _ in range(240):
            with contextlib.suppress(OSError), urllib.request.urlopen(f"{uri}/health"):
                break
            time.sleep(0.5)
        monkeypatch.undo()
        tracker.close()
        client = MlflowClient(uri)
        assert steps_logged(client, tracker.run_id("key")) == list(range(1200))
        assert client.get_run(tracker.run_id("key")).info.status == "FINISHED"
        assert [file.path for file in client.list_artifacts(tracker.run_id("key"))] == [
            "config.yaml"
        ]
    finally:
        os.killpg(server.pid, 9)
        server.wait()


@pytest.mark.slow
def test_a_killed_run_is_closed_and_a_deleted_experiment_gets_everything_again(tmp_path):
    tracker = begin(tmp_path)
    tracker.journal.log("key", 1, {"loss": 1.0}, {})
    tracker.close()
    with tracker.journal.path.open("a") as journal:
        journal.write('{"kind": "lo')
    client, first = MlflowClient(tracker.uri), tracker.run_id("key")
    assert client.get_run(first).info.status == "RUNNING"
    close_abandoned_runs(Location.of(tmp_path))
    assert client.get_run(first).info.status == "KILLED"

    client.delete_experiment(client.get_run(first).info.experiment_id)
    tracker = begin(tmp_path)
    tracker.journal.log("key", 2, {"loss": 1.0}, {})
    tracker.close()
    assert tracker.run_id("key") != first
    assert steps_logged(client, tracker.run_id("key")) == [1, 2]


def test_a_run_that_was_removed_for_good_holds_up_no_other(tmp_path):
    tracker = begin(tmp_path)
    tracker.journal.start("other", "other", None, {}, {})
    tracker.close()
    client = MlflowClient(tracker.uri)
    client._tracking_client.store._hard_delete_run(tracker.run_id("other"))  # As `mlflow gc` does.
    tracker = begin(tmp_path)
    tracker.journal.log("other", 1, {"loss": 1.0}, {})
    tracker.journal.log("key", 1, {"loss": 1.0}, {})
    tracker.close()
    assert steps_logged(client, tracker.run_id("key")) == [1]


def test_a_model_that_cannot_be_logged_costs_nothing_else(tmp_path, caplog):
    stored = STORED / "v1/runs/svtr/checkpoints/step-00000300"
    checkpoint = shutil.copytree(stored, tmp_path / "checkpoint")
    (checkpoint / "model.safetensors").write_bytes(b"cut")
    tracker = begin(tmp_path)
    tracker.journal.publish("key", str(checkpoint))
    tracker.journal.end("key", "FINISHED", {}, None)
    tracker.close()
    client = MlflowClient(tracker.uri)
    run = client.get_run(tracker.run_id("key"))
    assert (run.info.status, tracker.model_uri("key")) == ("FINISHED", None)
    assert not client.search_logged_models([run.info.experiment_id])
    assert "took no model" in caplog.text


def test_a_store_that_takes_no_files_still_gets_the_rest(tmp_path, caplog):
    (tmp_path / "mlflow-artifacts").write_text("A file, where the folder should be.")
    tracker = begin(tmp_path)
    tracker.journal.log("key", 1, {"loss": 1.0}, {})
    tracker.close()
    assert steps_logged(MlflowClient(tracker.uri), tracker.run_id("key")) == [1]
    assert "took no copy" in caplog.text


# One line of each kind, as every release has written it.
STORED_JOURNAL = b"""\
{"kind": "start", "run": "k", "time": 1000, "name": "n", "parent": null, "config": {}, "tags": {}}
{"kind": "log", "run": "k", "time": 1000, "step": 1, "metrics": {"loss": NaN}, "tags": {"a": "b"}}
{"kind": "end", "run": "k", "time": 1000, "status": "FINISHED", "tags": {}, "checkpoints": "/run"}
{"kind": "samples", "run": "k", "time": 1000, "checkpoint": "/c", "train": ["/t"], "val": []}
{"kind": "model", "run": "k", "time": 1000, "checkpoint": "/c"}
{"kind": "view", "run": "k", "time": 1000, "keys": ["optim.lr"], "metric": "cer"}
{"kind": "file", "run": "k", "time": 1000, "file": "/f"}
"""


def test_the_lines_of_a_journal_keep_their_format(tmp_path, monkeypatch):
    monkeypatch.setattr("raytrain_ocr.orchestration.tracking.journal._now", lambda: 1000)
    journal = Journal(tmp_path)
    journal.start("k", "n", None, {}, {})
    journal.log("k", 1, {"loss": float("nan")}, {"a": "b"})
    journal.end("k", "FINISHED", {}, "/run")
    journal.show_samples("k", "/c", ["/t"], [])
    journal.publish("k", "/c")
    journal.compare("k", ["optim.lr"], "cer")
    journal.attach("k", "/f")
    assert journal.path.read_bytes() == STORED_JOURNAL
    assert b"".join(entry.event.to_line() for entry in journal.read(0)) == STORED_JOURNAL


def test_events_with_fewer_or_more_fields_replay(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/journal.jsonl").write_text(
        '{"kind": "start", "run": "old", "time": 1, "name": "old"}\n'
        '{"kind": "log", "run": "old", "time": 2, "step": 5, "metrics": {"loss": 1}, "new": 0}\n'
        '{"kind": "new", "run": "old", "time": 3}\n'
        '{"kind": "end", "run": "old", "time": 4, "status": "FINISHED"}\n'
    )
    tracker = begin(tmp_path)
    tracker.close()
    client = MlflowClient(tracker.uri)
    assert steps_logged(client, tracker.run_id("old")) == [5]
    assert client.get_run(tracker.run_id("old")).info.status == "FINISHED"
