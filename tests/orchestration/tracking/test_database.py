"""What is in MLflow follows from the runs' folders, whatever became of the database."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import alembic.command
import pytest
from mlflow import MlflowClient
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.db import utils as schema
from support.tracking import STORED, contents, logged_weights, mlflow_runs, record

from raytrain_ocr import InputError
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking import tracker as tracking
from raytrain_ocr.orchestration.tracking.destination import embedded_uri
from raytrain_ocr.orchestration.tracking.store import database
from raytrain_ocr.orchestration.tracking.ui import close_abandoned_runs
from raytrain_ocr.runs.checkpoint import WEIGHTS


def execute(database, statements):
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript(statements)


@pytest.mark.parametrize("name", ["mlflow.db", "own.db"])
def test_a_set_up_that_is_cut_off_leaves_no_database(tmp_path, monkeypatch, name):
    def cut_off(engine):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(tracking, "FAILING_SECONDS", 0.0)
    monkeypatch.setattr(schema, "_upgrade_db", cut_off)
    monkeypatch.setattr(database, "_empty_database", database._empty_database.__wrapped__)
    record(tmp_path, uri=f"sqlite:///{tmp_path / name}" if name == "own.db" else None)
    assert not (tmp_path / name).exists()


DAMAGE = {
    "half made": lambda file: execute(
        file,
        "DELETE FROM experiments; DROP TABLE logged_models;"
        "UPDATE alembic_version SET version_num = '451aebb31d03'",
    ),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:500_000]),
    "overwritten": lambda file: file.write_bytes(b"no database" * 100),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_database_is_set_aside_and_rebuilt_from_all_journals(
    tmp_path, monkeypatch, damage
):
    record(tmp_path / "before", "earlier")
    storage = (tmp_path / "before").rename(tmp_path / "runs")  # MLflow has never opened this one.
    monkeypatch.setattr(tracking, "FAILING_SECONDS", 0.0)
    DAMAGE[damage](storage / "mlflow.db")
    damaged = (storage / "mlflow.db").read_bytes()
    tracker = record(storage, "later")
    assert tracker.run_id("later")
    assert {run.info.run_name: run.data.metrics for run in mlflow_runs(storage)[1].values()} == {
        "earlier": {"loss": 1.0},
        "later": {"loss": 1.0},
    }
    assert [file.read_bytes() for file in storage.glob("mlflow.db.damaged-*")] == [damaged]


def overwrite_page_of(table, file):
    with closing(sqlite3.connect(file)) as connection:
        query = "SELECT rootpage - 1, page_size FROM sqlite_master, pragma_page_size WHERE name = ?"
        page, size = connection.execute(query, [table]).fetchone()
    with file.open("r+b") as opened:
        opened.seek(page * size)
        opened.write(b"x" * size)


@pytest.mark.parametrize(
    ("damage", "is_backed_up"),
    [
        (Path.unlink, True),
        (DAMAGE["overwritten"], True),
        (lambda file: overwrite_page_of("metrics", file), False),
        (lambda file: file.write_bytes(bytes(100) + file.read_bytes()[100:]), False),
    ],
    ids=["deleted", "overwritten", "one page", "header"],
)
@pytest.mark.slow
def test_a_rebuild_keeps_the_registry_and_the_notes(tmp_path, damage, is_backed_up):
    tracker = record(tmp_path, model=True)
    client, run_id = MlflowClient(tracker.uri, tracker.uri), tracker.run_id("run")
    client.set_tag(run_id, "mlflow.note.content", "My note")
    model = client.get_logged_model(tracker.model_uri("run").removeprefix("models:/"))
    client.create_registered_model("lines", description="For receipts")
    client.create_model_version("lines", model.artifact_location, run_id)
    client.set_registered_model_alias("lines", "champion", "1")
    if is_backed_up:
        close_abandoned_runs(Location.of(tmp_path))  # This renews the backup.
    damage(tmp_path / "mlflow.db")

    close_abandoned_runs(Location.of(tmp_path))
    version = client.get_model_version_by_alias("lines", "champion")
    assert (version.source, version.run_id) == (model.artifact_location, run_id)
    assert client.get_registered_model("lines").description == "For receipts"
    (run,) = client.search_runs(["1"])
    assert (run.info.run_id, run.data.tags["mlflow.note.content"]) == (run_id, "My note")
    assert [metric.value for metric in client.get_metric_history(run_id, "loss")] == [1.0]
    assert [each.model_id for each in client.search_logged_models(["1"])] == [model.model_id]


def test_the_database_of_an_older_mlflow_is_upgraded_and_that_of_a_newer_left_alone(tmp_path):
    storage, file = Location.of(tmp_path), tmp_path / "mlflow.db"
    config = schema._get_alembic_config(record(tmp_path).uri)
    MlflowClient(embedded_uri(storage)).create_experiment("mine")
    alembic.command.downgrade(config, "-1")
    older = file.read_bytes()
    assert close_abandoned_runs(storage).get_experiment_by_name("mine")
    assert [kept.read_bytes() for kept in tmp_path.glob("mlflow.db.old-*")] == [older]

    execute(file, "UPDATE alembic_version SET version_num = 'from-the-future'")
    newer = file.read_bytes()
    with pytest.raises(InputError, match="A newer MLflow"):
        close_abandoned_runs(storage)
    assert file.read_bytes() == newer


def test_a_linked_database_stays_with_its_own_storage(tmp_path):
    first, copy = tmp_path / "first", tmp_path / "copy"
    record(first)
    shutil.copytree(first, copy, ignore=shutil.ignore_patterns("mlflow.db"))
    (copy / "mlflow.db").symlink_to(first / "mlflow.db")
    before = contents(first)
    close_abandoned_runs(Location.of(copy))
    assert contents(first) == before
    first.rename(tmp_path / "unmounted")
    with pytest.raises(InputError, match="link to a file that is missing"):
        close_abandoned_runs(Location.of(copy))


@pytest.mark.parametrize("version", ["451aebb31d03", "from-the-future"])
def test_a_database_with_another_schema_is_refused_and_left_alone(tmp_path, monkeypatch, version):
    monkeypatch.setattr(tracking, "FAILING_SECONDS", 0.0)
    record(tmp_path / "runs")
    theirs = shutil.copy(tmp_path / "runs/mlflow.db", tmp_path / "theirs.db")
    execute(theirs, f"DROP TABLE logged_models; UPDATE alembic_version SET version_num='{version}'")
    before = theirs.read_bytes()
    with pytest.raises(InputError, match=f"its version is {version}"):
        record(tmp_path / "runs", uri=f"sqlite:///{theirs}")
    assert theirs.read_bytes() == before


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.slow
def test_a_copied_storage_keeps_what_users_added_and_leaves_the_old_one_alone(tmp_path, external):
    old, new = tmp_path / "old", tmp_path / "my%20ocr? #1"
    settings = {"uri": f"sqlite:///{tmp_path}/team.db"} if external else {}
    first = record(old, model=True, **settings)
    client = MlflowClient(first.uri, first.uri)
    client.set_tag(first.run_id("run"), "mlflow.note.content", "My note")
    client.create_registered_model("lines")
    model = client.get_logged_model(first.model_uri("run").removeprefix("models:/"))
    client.create_model_version("lines", model.artifact_location)
    shutil.copytree(old, new)
    before = contents(old)

    tracker = record(new, "other", model=True, experiment="run", **settings)
    assert contents(old) == before
    shutil.rmtree(old)
    assert {child.name for child in tmp_path.iterdir() if child.is_dir()} == {new.name}
    weights = next(STORED.rglob(WEIGHTS)).read_bytes()
    for uri in (first.model_uri("run"), tracker.model_uri("other")):
        assert logged_weights(uri, tracker.uri, tmp_path / uri[-8:]) == weights
    client = MlflowClient(tracker.uri, tracker.uri)
    registered = get_artifact_repository(client.get_model_version_download_uri("lines", "1"))
    assert "MLmodel" in [file.path for file in registered.list_artifacts()]
    tags = client.get_run(first.run_id("run")).data.tags
    assert (tags["mlflow.note.content"], tags["folder"]) == ("My note", str(new / "run"))


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.slow
def test_storages_that_share_a_database_keep_their_models(tmp_path, copied):
    one, other, uri = tmp_path / "one", tmp_path / "other", f"sqlite:///{tmp_path}/one/mlflow.db"
    models = [record(one, "a", model=True).model_uri("a")]
    if copied:
        shutil.copytree(one, other)
    models.append(record(other, "b", model=True, uri=uri).model_uri("b"))
    models.append(record(one, "c", model=True).model_uri("c"))
    record(other, "d", uri=uri)
    weights = next(STORED.rglob(WEIGHTS)).read_bytes()
    assert [logged_weights(m, uri, tmp_path / m[-8:]) for m in models] == [weights] * 3


@pytest.mark.slow
def test_a_replay_after_a_move_reads_the_new_place(tmp_path):
    record(tmp_path / "old", model=True)
    new = (tmp_path / "old").rename(tmp_path / "new")
    (new / "mlflow.db").unlink()
    close_abandoned_runs(Location.of(new))
    client = MlflowClient(f"sqlite:///{new}/mlflow.db")
    (model,) = client.search_logged_models(["1"])
    assert "checkpoints" in [file.path for file in client.list_artifacts(model.source_run_id)]
    assert not (tmp_path / "old").exists()
