"""`runs clean`, against real MLflow."""

import json
import shutil
import threading
import time

import pytest
from support import draw, folder_of, packed, small_config, write_lines
from support.storages import (
    CHECKPOINT,
    begin,
    client_of,
    disk_usage,
    refuse,
    statuses,
    store_search,
)
from support.tracking import without_ray  # noqa: F401

from raytrain_ocr import (
    InputError,
    clean_storage,
    list_runs,
    load_config,
    remove_run,
    train,
    tune,
)
from raytrain_ocr.config import DataConfig
from raytrain_ocr.data.memory import as_place
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.driver import open_run
from raytrain_ocr.orchestration.search.trials import Trial
from raytrain_ocr.orchestration.tracking.results import Outcome
from raytrain_ocr.runs import caches, run_ids
from raytrain_ocr.runs.checkpoint import WEIGHTS, Progress
from raytrain_ocr.runs.lock import locked


@pytest.mark.slow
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


def test_rows_from_memory_stay_for_as_long_as_a_run_names_them(tmp_path):
    def kept(label):
        with as_place([(draw(label), label)], DataConfig(), "train_data", folder=packs) as path:
            return path

    packs = Location.of(tmp_path / caches.PACKS)
    named, unused = kept("a"), kept("b")
    begin(tmp_path, "run", **{"data.train": named})
    assert [item.place for item in clean_storage(tmp_path).items] == [unused]
    assert (packs.folders(), list(statuses(tmp_path))) == ([Location(named)], ["run"])
