"""`runs` lists a storage."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
from support import STORED, write_lines
from support.command_line import run
from support.storages import (
    begin,
    disk_usage,
    end,
    statuses,
)
from support.tracking import contents

from raytrain_ocr import (
    list_runs,
)
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking import journal as journals
from raytrain_ocr.orchestration.tracking.journal import Journal
from raytrain_ocr.orchestration.tracking.recording import Recording
from raytrain_ocr.orchestration.tracking.results import Outcome
from raytrain_ocr.runs.checkpoint import WEIGHTS


def test_runs_of_every_format_are_listed_without_heavy_imports_or_writes(tmp_path):
    for folder in STORED.glob("v*/runs/svtr"):
        shutil.copytree(folder, tmp_path / folder.parts[-3], ignore=lambda *_: ["search"])
    for name in ("record", "weights", "newer"):
        shutil.copytree(tmp_path / "v2", tmp_path / name)
    (tmp_path / "record/run.json").write_text("[")
    next((tmp_path / "weights").rglob(WEIGHTS)).unlink()
    (tmp_path / "newer/run.json").write_text('{"format_version": 99}')
    write_lines(tmp_path / "data", 1)
    before = contents(tmp_path)
    code = (
        "import atexit, sys; from raytrain_ocr.cli import main;"
        "atexit.register(lambda: print([*{'ray', 'mlflow', 'torch'} & set(sys.modules)])); main()"
    )
    command = [sys.executable, "-c", code, "runs", "--storage", tmp_path, "--json"]
    listing, imported = subprocess.check_output(command, text=True).splitlines()
    runs = {each["name"]: each for each in json.loads(listing)["runs"]}
    assert (imported, contents(tmp_path)) == ("[]", before)
    for name in ("v1", "v2", "v3"):
        found = runs.pop(name)
        assert (found["status"], found["step"], found["metrics"]["cer"]) == ("finished", 300, 0)
        assert found["bytes"] == disk_usage(tmp_path / name)
    assert {name: each["status"] for name, each in runs.items()} == dict.fromkeys(
        ("record", "weights", "newer"), "damaged"
    )
    assert "newer release" in runs["newer"]["reason"]


def test_the_status_is_that_of_the_latest_training(tmp_path):
    for status in ("finished", "diverged", "failed", "interrupted", "killed"):
        config, folder, key = begin(tmp_path, status)
        recording = Recording(Journal(folder), key, folder)
        recording.start(status, config)
        end(recording)
        recording.start(status, config)
        recording.journal.log(key, 320, {"train/loss": 1.0}, {})
        if status != "killed":
            recording.end(Outcome(status, "Because\x1b[2J"))
        for _ in range(300):  # What follows the end may be longer than the first read.
            recording.journal.log(key, 0, {"test/cer": 1.0}, {})
    with recording.journal.path.open("a") as file:
        file.write('{"kind": "en')
    code = "import sys; from filelock import FileLock\nwith FileLock(sys.argv[1]): input('?')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, folder.local / ".lock"], **pipes) as holder:
        holder.stdout.read(1)
        assert statuses(tmp_path)["killed"] == "running"
        assert "is running" in run("runs", "rm", "killed", "--storage", tmp_path, status=2).output
        holder.send_signal(signal.SIGKILL)
    listed = list_runs(tmp_path).runs
    assert [each.status for each in listed] == [*(e.name for e in listed[:4]), "interrupted"]
    assert {each.step for each in listed} == {320}
    table = run("runs", "--storage", tmp_path).stdout
    assert "diverged run diverged 320 cer 0.0000" in " ".join(table.split())
    assert r"Because\x1b[2J" in table


@pytest.mark.parametrize("first_bytes", [1, 7, 10_000])
def test_a_journal_reads_the_same_backwards(tmp_path, monkeypatch, first_bytes):
    monkeypatch.setattr(journals, "_FIRST_BYTES_FROM_THE_END", first_bytes)
    journal = Journal(tmp_path)
    for step in range(20):
        journal.log("key", step, {}, {"note": "x" * step})
    *events, last = (entry.event for entry in journal.read(0))
    file, size = Location.of(journal.path), journal.path.stat().st_size
    assert list(journals.read_backwards(file, size)) == [last, *events[::-1]]
    assert list(journals.read_backwards(file, size - 1)) == events[::-1]
