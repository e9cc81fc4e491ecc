"""`runs rm`, against real MLflow."""

import json
import os
import shutil
import socket
from pathlib import Path

import pytest
from mlflow import MlflowClient
from support import packed, small_config
from support.command_line import run
from support.s3 import LEASE, RUN, STORAGE, take_over
from support.storages import (
    CHECKPOINT,
    begin,
    client_of,
    disk_usage,
    names_in,
    statuses,
    store_run,
    store_search,
)
from support.tracking import STORED, contents, logged_weights, without_ray  # noqa: F401

from raytrain_ocr import (
    InputError,
    RunError,
    clean_storage,
    list_runs,
    remove_run,
    train,
)
from raytrain_ocr.config import with_values
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking.events import LogEvent
from raytrain_ocr.orchestration.tracking.journal import Journal
from raytrain_ocr.orchestration.tracking.tracker import Tracker
from raytrain_ocr.orchestration.tracking.ui import close_abandoned_runs
from raytrain_ocr.runs import run_ids
from raytrain_ocr.runs.checkpoint import WEIGHTS, Checkpoint
from raytrain_ocr.runs.identity import check_folder
from raytrain_ocr.runs.lock import locked


@pytest.mark.slow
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
    monkeypatch.setattr("raytrain_ocr.cli.runs._ask", lambda: False)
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_a_base_stays_while_a_runs_first_checkpoint_is_half_uploaded(s3):
    begin(STORAGE, "base")
    student = begin(STORAGE, "student", **{"train.init_from": f"{STORAGE}/base"})[1]
    (STORAGE / "base/checkpoints/step-00000001" / WEIGHTS).write(b"")
    (student / "checkpoints/step-00000001" / WEIGHTS).write(b"")
    with pytest.raises(InputError, match="student has it"):
        remove_run("base", STORAGE.uri)
    (student / "checkpoints/step-00000001/checkpoint.json").write(b"")
    assert remove_run("base", STORAGE.uri).done
