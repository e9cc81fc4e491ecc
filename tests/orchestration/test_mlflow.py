"""What is in MLflow follows from the runs' folders, whatever became of the database."""

import json
import shutil
import sqlite3
import sys
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import mlflow.artifacts
import mlflow.pyfunc
import pandas
import pytest
from mlflow import MlflowClient
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.db import utils as schema
from PIL import Image
from support import folder_of, small_config
from support.tracking import (  # noqa: F401
    STORED,
    _small_models,
    contents,
    logged_weights,
    without_ray,
)

from raytrain_ocr import InputError, Reader, load_config, train, tune
from raytrain_ocr.config import with_values
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking import tracker as tracking
from raytrain_ocr.orchestration.tracking.tracker import Tracker
from raytrain_ocr.orchestration.tracking.ui import close_abandoned_runs
from raytrain_ocr.runs import run_ids
from raytrain_ocr.runs.checkpoint import WEIGHTS, Checkpoint, saved_steps, step_folder
from raytrain_ocr.runs.identity import Resumption, claim


def record(storage, name="run", model=False, **settings):
    """A finished run, without the training."""
    config = load_config({"storage": str(storage), "name": name, "tracking": settings})
    run = Location.of(storage / name)
    claim(run, config, {}, Resumption(begun=False))
    tracker = Tracker(config, run)
    tracker.journal.start(name, name, None, {}, {"folder": str(run)})
    tracker.journal.log(name, 1, {"loss": 1.0}, {})
    tracker.journal.end(name, "FINISHED", {}, str(run))
    if model:
        shutil.copytree(STORED, run.local / "checkpoints", dirs_exist_ok=True)
        tracker.journal.publish(name, str(step_folder(run, 300)))
    tracker.close()
    return tracker


def runs_in(uri):
    client = MlflowClient(uri)
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return {run.info.run_name: run for run in client.search_runs(experiments)}


def execute(database, statements):
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript(statements)


@pytest.mark.usefixtures("without_ray")
def test_a_new_attempt_has_its_own_run_and_model(tmp_path, lines):
    config = small_config(tmp_path / "runs", lines, optim__lr=0.001, train__steps=2)
    first = train(config)
    old_weights = Path(first.best_checkpoint, WEIGHTS).read_bytes()
    (folder_of(config) / "checkpoints").delete()
    second = train(with_values(config, {"optim.lr": 0.002}))
    new_weights = Path(second.best_checkpoint, WEIGHTS).read_bytes()
    uri = f"sqlite:///{tmp_path}/runs/mlflow.db"
    assert logged_weights(second.model_uri, uri, tmp_path / "new") == new_weights != old_weights
    assert logged_weights(first.model_uri, uri, tmp_path / "old") == old_weights
    client = MlflowClient(uri)
    assert client.get_run(second.mlflow_run_id).data.params["optim.lr"] == "0.002"
    assert len(client.get_metric_history(second.mlflow_run_id, "train/loss")) == len(
        client.get_metric_history(first.mlflow_run_id, "train/loss")
    )
    assert str(Checkpoint.find(second.mlflow_run_id).folder) == second.best_checkpoint
    with pytest.raises(InputError, match="No folder"):
        Reader(first.mlflow_run_id)

    # Rebuilt, and without the packs, only the later attempt has the folder's files.
    for name in ("mlflow.db", "mlflow.db.backup", "mlflow-artifacts", ".packs"):
        Location.of(tmp_path / "runs" / name).delete()
    close_abandoned_runs(Location.of(tmp_path / "runs"))
    files = {
        run.data.params["optim.lr"]: {file.path for file in client.list_artifacts(run.info.run_id)}
        for run in client.search_runs(["1"])
    }
    assert files == {
        "0.001": {"config.yaml"},
        "0.002": {"config.yaml", "checkpoints", "predictions.png"},
    }
    assert len(client.search_logged_models(["1"])) == 1


def test_other_weights_at_the_same_step_are_another_model(tmp_path):
    first = record(tmp_path, model=True)
    assert record(tmp_path, model=True).model_uri("run") == first.model_uri("run")
    other = STORED.parents[3] / "v1/runs/svtr/checkpoints/step-00000300"
    tracker = Tracker(load_config({"storage": str(tmp_path)}), Location.of(tmp_path / "run"))
    tracker.journal.publish("run", str(other))
    tracker.close()
    logged = logged_weights(tracker.model_uri("run"), tracker.uri, tmp_path / "model")
    assert logged == (other / WEIGHTS).read_bytes()


def test_a_winner_whose_checkpoints_were_deleted_trains_again(searched, tmp_path, monkeypatch):
    monkeypatch.setattr(run_ids, "_THIS_MACHINE", str(tmp_path))  # Or the ids lead to the copy.
    storage, before = searched
    copy = shutil.copytree(storage, tmp_path / "runs")
    shutil.rmtree(copy / "run/search" / before.best.name / "checkpoints")
    stored = json.loads((copy / "run/search/run.json").read_text())["config"]
    after = tune(load_config(stored, {"storage": str(copy)}))
    assert saved_steps(Location.of(copy / "run/search" / after.best.name))
    assert after.mlflow_run_id == before.mlflow_run_id
    assert after.best.mlflow_run_id != before.best.mlflow_run_id
    logged = logged_weights(after.best.model_uri, f"sqlite:///{copy}/mlflow.db", tmp_path / "model")
    assert logged == Path(after.best.best_checkpoint, WEIGHTS).read_bytes()


@pytest.mark.parametrize("name", ["mlflow.db", "own.db"])
def test_a_set_up_that_is_cut_off_leaves_no_database(tmp_path, monkeypatch, name):
    def cut_off(engine):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(tracking, "FAILING_SECONDS", 0.0)
    monkeypatch.setattr(schema, "_upgrade_db", cut_off)
    if database := sys.modules.get("raytrain_ocr.orchestration.tracking.database"):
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
    assert {name: run.data.metrics for name, run in runs_in(tracker.uri).items()} == {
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
def test_a_rebuild_keeps_the_registry_and_the_notes(tmp_path, damage, is_backed_up):
    tracker = record(tmp_path, model=True)
    client, run_id = MlflowClient(tracker.uri, tracker.uri), tracker.run_id("run")
    client.set_tag(run_id, "mlflow.note.content", "My note")
    model = client.get_logged_model(tracker.model_uri("run").removeprefix("models:/"))
    client.create_registered_model("lines", description="For receipts")
    client.create_model_version("lines", model.artifact_location, run_id)
    client.set_registered_model_alias("lines", "champion", "1")
    if is_backed_up:
        close_abandoned_runs(Location.of(tmp_path))
    damage(tmp_path / "mlflow.db")

    close_abandoned_runs(Location.of(tmp_path))
    version = client.get_model_version_by_alias("lines", "champion")
    assert (version.source, version.run_id) == (model.artifact_location, run_id)
    assert client.get_registered_model("lines").description == "For receipts"
    (run,) = client.search_runs(["1"])
    assert (run.info.run_id, run.data.tags["mlflow.note.content"]) == (run_id, "My note")
    assert [metric.value for metric in client.get_metric_history(run_id, "loss")] == [1.0]
    assert [each.model_id for each in client.search_logged_models(["1"])] == [model.model_id]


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
    assert {child.name for child in tmp_path.iterdir() if child.is_dir()} == {"code", new.name}
    weights = next(STORED.rglob(WEIGHTS)).read_bytes()
    for uri in (first.model_uri("run"), tracker.model_uri("other")):
        assert logged_weights(uri, tracker.uri, tmp_path / uri[-8:]) == weights
    client = MlflowClient(tracker.uri, tracker.uri)
    registered = get_artifact_repository(client.get_model_version_download_uri("lines", "1"))
    assert "MLmodel" in [file.path for file in registered.list_artifacts()]
    tags = client.get_run(first.run_id("run")).data.tags
    assert (tags["mlflow.note.content"], tags["folder"]) == ("My note", str(new / "run"))


@pytest.mark.parametrize("copied", [False, True])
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


def test_a_run_cannot_take_the_name_of_the_database(tmp_path, lines, without_ray):  # noqa: F811
    with pytest.raises(InputError, match="MLflow needs the name"):
        train(small_config(tmp_path, lines, name="mlflow.db"))


def test_a_replay_after_a_move_reads_the_new_place(tmp_path):
    record(tmp_path / "old", model=True)
    new = (tmp_path / "old").rename(tmp_path / "new")
    (new / "mlflow.db").unlink()
    close_abandoned_runs(Location.of(new))
    client = MlflowClient(f"sqlite:///{new}/mlflow.db")
    (model,) = client.search_logged_models(["1"])
    assert "checkpoints" in [file.path for file in client.list_artifacts(model.source_run_id)]
    assert not (tmp_path / "old").exists()


@pytest.fixture
def file_server(tmp_path):
    """Takes the artifacts of the experiment `run`. Its `answer` gives each upload's status."""

    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status = server.answer(self.path)
            server.taken += [Path(self.path).name] * (status == 200)
            self.send_response(status)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.taken = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/mlflow-artifacts/artifacts"
        MlflowClient(record(tmp_path, "first").uri).create_experiment("run", address)
        yield server
        server.shutdown()


def test_an_upload_is_tried_again_after_a_bad_moment(tmp_path, file_server):
    statuses = [503, 429]
    file_server.answer = lambda path: statuses.pop() if statuses and WEIGHTS in path else 200
    assert record(tmp_path, model=True).model_uri("run")
    assert not statuses and WEIGHTS in file_server.taken


def test_a_slow_upload_is_waited_for(tmp_path, file_server, monkeypatch):
    def answer(path):
        if WEIGHTS in path:  # The wait is by now well past the patience with a silent store.
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(tracking, "SILENT_SECONDS", 0.0)
                time.sleep(0.3)
        return 200

    file_server.answer = answer
    assert record(tmp_path, model=True).model_uri("run")


def test_a_missing_package_for_artifacts_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "boto3", None)
    MlflowClient(record(tmp_path, "first").uri).create_experiment("run", "s3://bucket/artifacts")
    record(tmp_path)
    assert "pip install boto3" in caplog.text
    assert "failing" not in caplog.text


def test_mlflows_private_apis_still_work(tmp_path):
    from raytrain_ocr.orchestration.tracking import mlflow_internals as internals

    uri = record(tmp_path).uri  # This has called `create_tables` and `clear_caches`.
    engine = internals.create_engine(uri)
    internals.upgrade_schema(engine)
    assert internals.schema_version(engine) == internals.latest_schema_version()
    assert {internals.latest_schema_version(), "451aebb31d03"} <= internals.known_schema_versions()
    assert internals.has_all_tables(engine)
    execute(tmp_path / "mlflow.db", "DROP TABLE logged_models")
    assert not internals.has_all_tables(engine)
    engine.dispose()


def test_a_model_that_an_earlier_release_logged_loads(tmp_path):
    """Such a model names its loader, and Python uses the package that it has already imported."""
    shutil.copytree(STORED / "step-00000300", tmp_path / "model/data/checkpoint")
    flavor = {"loader_module": "raytrain_ocr.orchestration.pyfunc", "data": "data/checkpoint"}
    (tmp_path / "model/MLmodel").write_text(json.dumps({"flavors": {"python_function": flavor}}))
    Image.new("L", (64, 32), 255).save(tmp_path / "line.png")
    image = (tmp_path / "line.png").read_bytes()
    model = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    (expected,) = Reader(STORED / "step-00000300").read([image])
    predicted = model.predict(pandas.DataFrame({"image": [image]}))
    assert predicted.values.tolist() == [[expected.text, expected.confidence]]
