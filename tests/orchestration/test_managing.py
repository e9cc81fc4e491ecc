"""`runs`, `runs rm` and `runs clean`, against real MLflow."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from mlflow import MlflowClient
from support import ROOT, folder_of, packed, small_config, write_lines
from support.command_line import run
from support.s3 import LEASE, RUN, STORAGE, take_over
from support.storages import (
    CHECKPOINT,
    begin,
    client_of,
    end,
    names_in,
    refuse,
    store_run,
    store_search,
)
from support.tracking import (  # noqa: F401
    STORED,
    _small_models,
    contents,
    logged_weights,
    without_ray,
)

from raytrain_ocr import (
    InputError,
    RunError,
    clean_storage,
    list_runs,
    load_config,
    remove_run,
    train,
    tune,
)
from raytrain_ocr.cli import runs_command
from raytrain_ocr.config import with_values
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.driver import open_run
from raytrain_ocr.orchestration.search.trials import Trial
from raytrain_ocr.orchestration.tracking import journal as journals
from raytrain_ocr.orchestration.tracking.events import LogEvent
from raytrain_ocr.orchestration.tracking.journal import Journal
from raytrain_ocr.orchestration.tracking.recording import Recording
from raytrain_ocr.orchestration.tracking.results import Outcome
from raytrain_ocr.orchestration.tracking.tracker import Tracker
from raytrain_ocr.orchestration.tracking.ui import close_abandoned_runs
from raytrain_ocr.runs import caches, run_ids
from raytrain_ocr.runs.checkpoint import WEIGHTS, Checkpoint, Progress
from raytrain_ocr.runs.identity import check_folder
from raytrain_ocr.runs.lock import locked


def statuses(storage):
    return {each.name: each.status for each in list_runs(str(storage)).runs}


def disk_usage(folder):
    """The bytes of the files, as `find` counts them. MLflow's database does not shrink."""
    command = ["find", folder, "-type", "f", "!", "-name", "mlflow.db*", "-printf", r"%i %s\n"]
    files = set(subprocess.check_output(command, text=True).splitlines())
    return sum(int(line.split()[1]) for line in files)


def test_runs_of_every_format_are_listed_without_heavy_imports_or_writes(tmp_path):
    for folder in (ROOT / "tests/stored").glob("v*/runs/svtr"):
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


@pytest.mark.usefixtures("without_ray")
def test_a_trained_run_leaves_nothing_and_its_name_can_be_used_again(tmp_path, lines):
    storage = tmp_path / "runs"
    config = small_config(storage, lines, train__steps=2)
    first = train(config)
    second = train(with_values(config, {"name": "next", "train.init_from": str(storage / "run")}))
    weights = Path(first.best_checkpoint, WEIGHTS).read_bytes()

    before = disk_usage(storage)
    removal = remove_run("run", storage)
    assert before - disk_usage(storage) == removal.bytes + len("run")  # That is the index's entry.
    assert removal.notes == ["next began from it, and has its own weights by now."]
    assert not [path for path in storage.rglob("*") if path.name in ("run", first.mlflow_run_id)]
    assert not Path(run_ids._THIS_MACHINE, run_ids.INDEX, first.mlflow_run_id).exists()
    client = client_of(storage)
    assert client.get_run(first.mlflow_run_id).info.lifecycle_stage == "deleted"
    assert not client.search_logged_models(["1"])
    assert len(list((storage / "mlflow-artifacts/models").iterdir())) == 1
    assert Checkpoint.find(storage / "next/checkpoints/step-00000000").read(WEIGHTS) == weights
    assert logged_weights(second.model_uri, client.tracking_uri, tmp_path / "model")

    (storage / "mlflow.db").unlink()
    assert names_in(close_abandoned_runs(Location.of(storage))) == ["next"]
    remove_run("next", storage)
    assert not disk_usage(storage / "mlflow-artifacts")
    assert train(with_values(config, {"seed": 1})).model_uri


def test_damage_to_one_copy_of_a_checkpoint_harms_no_other(tmp_path):
    store_run(tmp_path)
    first, *others = tmp_path.rglob(WEIGHTS)
    first.write_bytes(b"damage")
    assert [file.read_bytes() for file in others] == [(CHECKPOINT / WEIGHTS).read_bytes()] * 2


def test_the_hard_links_of_an_earlier_release_are_not_written(tmp_path):
    store_run(tmp_path)
    own = tmp_path / "run/checkpoints" / CHECKPOINT.name / WEIGHTS
    os.link(own, outside := tmp_path / "kept")
    for copy in (tmp_path / "mlflow-artifacts").rglob(WEIGHTS):
        copy.unlink()
        os.link(own, copy)

    config, folder, key = begin(tmp_path, "run")
    Location.of(own).write(b"other weights")
    tracker = Tracker(config, folder)
    tracker.journal.end(key, "FINISHED", {}, folder.uri)  # This uploads over MLflow's link.
    tracker.close()
    remove_run("run", tmp_path)
    assert outside.read_bytes() == (CHECKPOINT / WEIGHTS).read_bytes()


def test_nothing_goes_until_the_user_agrees(tmp_path, monkeypatch):
    store_run(tmp_path)
    before = contents(tmp_path)
    refused = run("runs", "rm", "run", "--storage", tmp_path, status=2)
    assert "1 MLflow run(s) and 1 logged model(s)" in refused.stdout and "--yes" in refused.stderr
    monkeypatch.setattr(runs_command, "_ask", lambda: False)
    assert "Nothing was" in run("runs", "--storage", tmp_path, "rm", "run", status=1).stdout
    assert contents(tmp_path) == before

    def replace_the_run(_):
        return begin(tmp_path, "run", seed=1)

    with pytest.raises(InputError, match="has changed"):
        remove_run("run", tmp_path, confirm=replace_the_run)
    removed = run("runs", "--storage", tmp_path, "--json", "rm", "run", "--yes")
    assert json.loads(removed.stdout)["done"]
    assert (statuses(tmp_path), names_in(client_of(tmp_path))) == ({}, [])


def test_only_a_runs_own_files_can_be_removed(tmp_path):
    storage, outside = tmp_path / "runs", tmp_path / "outside"
    begin(tmp_path, "outside")
    shutil.copytree(STORED, outside / "checkpoints")
    folder = begin(storage, "run")[1].local
    (storage / "link").symlink_to(outside)
    (storage / ".packs").mkdir()
    (storage / "other").mkdir()
    (storage / "other/run.json").write_text('{"by": "another program"}')
    before = contents(tmp_path)
    for name in ("", ".", "..", "../outside", str(outside), ".packs", "run/..", "run/search", "r*"):
        with pytest.raises(InputError, match="no run or search named"):
            remove_run(name, storage)
    for name, message in (("link", "is a link"), ("other", "Nothing in")):
        with pytest.raises(InputError, match=message):
            remove_run(name, storage)
    assert contents(tmp_path) == before

    (folder / "checkpoints").symlink_to(outside / "checkpoints")
    (folder / "data").symlink_to(outside)
    (folder / "model.onnx").write_text("An export.")
    assert "data, model.onnx" in remove_run("run", storage).notes[0]
    assert sorted(path.name for path in folder.glob("[!.]*")) == ["data", "model.onnx"]
    assert contents(outside) == {f: data for f, data in before.items() if outside in f.parents}
    assert "run" not in statuses(storage)
    check_folder(Location.of(folder))


@pytest.mark.parametrize(("name", "left"), [("run", ["0", "search"]), ("run/search", ["run"])])
def test_a_run_and_a_search_in_one_folder_go_separately(tmp_path, name, left):
    store_run(tmp_path)
    store_search(tmp_path, [("finished", 0.25)])
    listed = {each.name: (each.trials, each.metrics["cer"]) for each in list_runs(tmp_path).runs}
    assert listed == {"run": (None, 0), "run/search": (1, 0.25)}
    assert list_runs(tmp_path).bytes == disk_usage(tmp_path / "run")
    remove_run(name, tmp_path)
    client, other = client_of(tmp_path), "run/search" if name == "run" else "run"
    assert (statuses(tmp_path), names_in(client)) == ({other: "finished"}, left)
    assert any("View" in tag for tag in client.get_experiment("1").tags) == (name == "run")
    remove_run(other, tmp_path)
    assert not (tmp_path / "run").exists()
    assert not disk_usage(tmp_path / "mlflow-artifacts")


def test_what_others_need_is_not_removed(tmp_path):
    run_id, model = store_run(tmp_path)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert "run has them too" in remove_run("copy", tmp_path).notes[0]
    assert Checkpoint.find(tmp_path / run_id)

    student = begin(tmp_path, "student", **{"train.init_from": str(tmp_path / "run")})[1]
    with pytest.raises(InputError, match=r"student has it in train\.init_from"):
        remove_run("run", tmp_path)
    shutil.copytree(STORED, student.local / "checkpoints")
    with locked(student), pytest.raises(InputError, match="student has it"):
        remove_run("run", tmp_path)
    client = client_of(tmp_path)
    client.create_registered_model("lines")
    client.create_model_version("lines", client.get_logged_model(model[8:]).artifact_location)
    with pytest.raises(InputError, match="lines version 1"):
        remove_run("run", tmp_path)
    assert "its own weights" in remove_run("run", tmp_path, keep_mlflow=True).notes[0]
    weights = logged_weights(model, client.tracking_uri, tmp_path / "model")
    assert weights == (CHECKPOINT / WEIGHTS).read_bytes()


def test_a_copy_of_a_storage_is_emptied_without_harm_to_the_first(tmp_path):
    first, copy = tmp_path / "first", tmp_path / "copy"
    run_id, _ = store_run(first)
    shutil.copytree(first, copy)
    before = contents(first)
    remove_run("run", copy)
    assert (contents(first), names_in(client_of(copy))) == (before, [])
    assert not list(copy.rglob(WEIGHTS))
    # `mlflow gc` deletes whatever is at the address of a deleted run.
    assert client_of(copy).get_run(run_id).info.artifact_uri.startswith(copy.as_uri())


def test_an_external_database_must_answer_before_anything_goes(tmp_path):
    storage, database = tmp_path / "runs", tmp_path / "team/mlflow.db"
    database.parent.mkdir()
    for name in ("run", "other"):
        store_run(storage, name, **{"tracking.uri": f"sqlite:///{database}"})
    away = database.rename(tmp_path / "away.db")
    with pytest.raises(RunError, match="nothing was deleted"):
        remove_run("run", storage)
    assert statuses(storage)["run"] == "finished"
    away.rename(database)
    remove_run("run", storage)
    assert names_in(client_of(database.parent)) == ["other"]
    assert not (storage / "mlflow.db").exists()


def test_a_copy_that_shares_a_database_leaves_it_to_the_original(tmp_path):
    first, copy = tmp_path / "first", tmp_path / "copy"
    _, model = store_run(first, **{"tracking.uri": f"sqlite:///{tmp_path}/mlflow.db"})
    shutil.copytree(first, copy)
    assert "first/run has them too" in remove_run("run", copy).notes[0]
    assert not (copy / "run").exists()
    assert logged_weights(model, client_of(tmp_path).tracking_uri, tmp_path / "model")


def test_a_server_is_asked_only_if_the_user_knows_it_and_keeps_its_password(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}"
        begin(tmp_path, "run", **{"tracking.uri": uri})
        with pytest.raises(RunError, match="was not asked"):
            remove_run("run", tmp_path)
        options = ("--storage", tmp_path, "--yes", "--tracking-uri", uri)
        message = run("runs", "rm", "run", *options, status=1).output
    assert "failed" in message and "secret" not in message
    run("runs", "rm", "run", *options, "--keep-mlflow")


def test_a_run_whose_records_are_damaged_still_leaves_mlflow(tmp_path):
    store_run(tmp_path)
    for name in ("run.json", "journal.jsonl"):
        (tmp_path / "run" / name).write_bytes(b"\xff\n")
    remove_run("run", tmp_path)
    assert (names_in(client_of(tmp_path)), list(tmp_path.rglob(WEIGHTS))) == ([], [])


@pytest.mark.parametrize("where", [(MlflowClient, "delete_run"), (Path, "unlink")])
def test_a_removal_that_is_cut_off_is_finished_by_the_next(tmp_path, where):
    store_search(tmp_path, [("finished", 0.0), ("pruned", 0.5)])
    original, calls = getattr(*where), []

    def cut_off(*arguments, **options):
        if where[0] is not Path or "trial-" in str(arguments[0]):
            calls.append(arguments)
            if len(calls) == 2:
                raise KeyboardInterrupt
        return original(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*where, cut_off)
        remove_run("run", tmp_path)
    assert "half removed" in list_runs(tmp_path).runs[0].reason
    with pytest.raises(InputError, match="half removed"):
        check_folder(Location.of(tmp_path / "run/search"))
    (tmp_path / "run/search/journal.sent").unlink(missing_ok=True)  # Nothing may be sent again.
    assert len(names_in(close_abandoned_runs(Location.of(tmp_path)))) < 3
    remove_run("run", tmp_path)
    assert (names_in(client_of(tmp_path)), (tmp_path / "run").exists()) == ([], False)


def test_clean_frees_only_the_pruned_trials_that_nothing_needs(tmp_path):
    trials = [("finished", 0.3), ("pruned", 0.2), ("interrupted", 0.1), *[("pruned", 0.5)] * 3]
    ids, search = store_search(tmp_path, trials), tmp_path / "run/search"
    begin(tmp_path, "next", **{"train.init_from": str(search / "trial-003")})
    client = client_of(tmp_path)
    client.create_registered_model("lines")
    client.create_model_version("lines", f"runs:/{ids[4]}/checkpoints", ids[4])
    with locked(Location.of(search)):
        assert "running" in clean_storage(tmp_path).notes[0]
    assert len(list(search.rglob(WEIGHTS))) == 6

    before = disk_usage(tmp_path)
    assert clean_storage(tmp_path).bytes == before - disk_usage(tmp_path)
    kept = [True] * 5 + [False]
    assert [(trial / "checkpoints").exists() for trial in sorted(search.glob("trial-*"))] == kept
    assert [bool(client.list_artifacts(each, "checkpoints")) for each in ids] == kept
    assert client.list_artifacts(ids[5])


def test_a_real_search_resumes_after_clean_and_leaves_nothing_after_rm(searched, tmp_path):
    storage, before = searched
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run_ids, "_THIS_MACHINE", str(tmp_path))  # Or the ids lead to the copy.
        copy = shutil.copytree(storage, tmp_path / "runs")
        search = Location.of(copy / "run/search")
        shutil.copytree(search.local / before.best.name, search.local / "trial-002")
        worse = Progress(40, None, 40, before.best.metrics | {"cer": 9.0})
        Trial(2, before.best.params, Outcome("pruned", None, 40, worse)).store(search)
        packs = sorted((copy / ".packs").iterdir())
        clean_storage(copy)
        assert not (search / "trial-002/checkpoints").exists()
        assert sorted((copy / ".packs").iterdir()) == packs
        stored = json.loads((search / "run.json").read())["config"]
        after = tune(load_config(stored, {"storage": str(copy), "tune.trials": 3}))
        assert (after.best.name, after.best.model_uri) == (before.best.name, before.best.model_uri)
        (listed,) = list_runs(copy).runs
        assert (listed.name, listed.status, listed.trials) == ("run", "finished", 3)
        assert (listed.step, listed.metrics) == (before.best.step, before.best.metrics)
        assert not remove_run("run", copy).notes
        clean_storage(copy)
    files = {path.name for path in copy.rglob("*") if path.is_file()}
    assert files == {"mlflow.db", "mlflow.db.backup", ".mlflow.lock"}


def test_clean_keeps_the_packs_that_a_stored_or_starting_command_may_use(tmp_path, lines):
    storage = Location.of(tmp_path / "runs")
    config = small_config(storage, lines)
    other = small_config(storage, write_lines(tmp_path / "other", 3))
    used, unused = (packed(each).train[0].folder for each in (config, other))
    (storage / ".packs/mine/notes.txt").write(b"")
    folder = begin(storage, "run")[1]
    caches.record_use(folder, [used], complete=True)

    with locked(folder):
        caches.begin_use(folder, storage)
        assert not clean_storage(storage.uri).items
    with locked(storage / "new"):
        assert not clean_storage(storage.uri).items
    with caches.using_caches(storage):
        assert not clean_storage(storage.uri).items
    starting = locked(storage / "new")
    assert not clean_storage(storage.uri, confirm=lambda _: not starting.__enter__()).items
    starting.__exit__(None, None, None)

    with locked(folder):
        caches.record_use(folder, [used], complete=True)
        assert [item.place for item in clean_storage(storage.uri).items] == [unused.uri]
    assert (storage / ".packs").folders() == sorted([used, storage / ".packs/mine"], key=str)
    assert [top.name for top in storage.folders()] == [".packs", "new", "run"]


@pytest.mark.usefixtures("without_ray")
def test_a_run_that_starts_during_clean_waits_before_it_packs(tmp_path, lines, caplog):
    caplog.set_level("INFO")
    config, results = small_config(tmp_path, lines, train__steps=1), []
    with locked(Location.of(tmp_path / caches.CLEANING)):
        (thread := threading.Thread(target=lambda: results.append(train(config)))).start()
        while thread.is_alive() and "Waiting for" not in caplog.text:
            time.sleep(0.05)
        assert statuses(tmp_path) == {"run": "running"}
        assert not (tmp_path / ".packs").exists()
    thread.join()
    assert results[0].best_checkpoint.startswith(str(folder_of(config)))


def test_a_storage_in_s3_is_listed_cleaned_and_emptied(s3, tmp_path, lines, monkeypatch):
    store_run(STORAGE)
    store_search(STORAGE, [("finished", 0.0), ("pruned", 0.5)], "tuned")
    packed(small_config(STORAGE, lines))
    before = dict(s3.objects)
    listing = list_runs(STORAGE.uri)
    assert [(each.status, each.step) for each in listing.runs] == [("finished", 300)] * 2
    assert listing.bytes == sum(len(v) for k, v in before.items() if "/runs/." not in k)
    assert s3.objects == before

    take_over(s3)
    assert statuses(STORAGE)["run"] == "running"
    with pytest.raises(InputError, match="is running"):
        remove_run("run", STORAGE.uri)
    del s3.objects[LEASE]
    with locked(RUN):
        left_by_a_kill = s3.objects[LEASE]
    s3.objects[LEASE] = left_by_a_kill
    assert statuses(STORAGE)["run"] == "finished"
    late = LogEvent(next(iter(Journal(RUN).starts)), 2**42, 301, {"train/loss": 1.0})
    (RUN / "journal.jsonl.tail").write(late.to_line())
    assert statuses(STORAGE)["run"] == "interrupted"

    clean_storage(STORAGE.uri)
    assert [key for key in s3.objects if "trial-001/" in key and "checkpoints" in key] == []
    assert not list(tmp_path.rglob("*.arrow"))
    other_head = shutil.copytree(tmp_path / "head", tmp_path / "other")
    for name in ("run", "tuned"):
        remove_run(name, STORAGE.uri)
    assert [key for key in s3.objects if not key.endswith("/") or "/runs/run/" in key] == []
    assert (names_in(client_of(STORAGE)), RUN.local.exists()) == ([], False)

    # Another head still has the old journal, which must not become a part of the new run.
    monkeypatch.setenv("HOME", str(other_head))
    store_run(STORAGE)
    assert len(Journal(RUN).starts) == 1


def test_no_base_goes_while_a_run_is_starting(tmp_path, lines):
    store_search(tmp_path, [("finished", 0.0), ("pruned", 0.5)], "search")
    base = tmp_path / "search/search/trial-001/checkpoints" / CHECKPOINT.name
    config = small_config(tmp_path, lines, train__init_from=str(base))
    with open_run(config, folder_of(config), None):
        clean_storage(tmp_path)
        with pytest.raises(InputError, match="run is starting"):
            remove_run("search", tmp_path)
    assert (base / WEIGHTS).exists()


def test_trials_stay_if_their_registry_cannot_be_asked(tmp_path, monkeypatch):
    (tmp_path / "db").mkdir()
    monkeypatch.setenv("RAYTRAIN_OCR_DEFAULTS", f"tracking.uri=sqlite:///{tmp_path}/db/team.db")
    store_search(tmp_path / "runs", [("finished", 0.0), ("pruned", 0.5)])
    assert clean_storage(tmp_path / "runs", confirm=refuse).items
    (tmp_path / "db").rename(tmp_path / "away")
    clean_storage(tmp_path / "runs")
    assert (tmp_path / "runs/run/search/trial-001/checkpoints" / CHECKPOINT.name / WEIGHTS).exists()


def test_packs_that_another_storage_shares_stay(tmp_path, lines):
    (pack,) = packed(small_config(tmp_path / "a", lines)).train
    (tmp_path / "b").mkdir()
    (tmp_path / "b/.packs").symlink_to(tmp_path / "a/.packs")
    clean_storage(tmp_path / "b")
    assert pack.folder.files()


def test_a_backup_goes_without_the_originals_records_after_a_rebuild(tmp_path):
    store_run(tmp_path)
    shutil.copytree(tmp_path / "run", tmp_path / "run-backup")
    for file in tmp_path.glob("mlflow.db*"):
        file.unlink()
    close_abandoned_runs(Location.of(tmp_path))
    remove_run("run-backup", tmp_path)
    assert names_in(client_of(tmp_path)) == ["run"]


def test_repeating_rm_does_not_take_the_search_of_that_name(tmp_path):
    store_run(tmp_path)
    store_search(tmp_path, [("finished", 0.0)])
    remove_run("run", tmp_path)
    with pytest.raises(InputError, match="no run or search named"):
        remove_run("run", tmp_path)
    remove_run("run/search", tmp_path)
    assert not (tmp_path / "run").exists()
