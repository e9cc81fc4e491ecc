"""`runs rm` and `runs clean` never delete what is still needed. MLflow is real."""

import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import mlflow.artifacts
import pytest
from support.storages import CHECKPOINT, begin, client_of, names_in, refuse, store_run, store_search
from support.tracking import STORED, contents

from raytrain_ocr import InputError, RunError, clean_storage, list_runs, remove_run
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking.store.database import connect
from raytrain_ocr.runs import run_ids
from raytrain_ocr.runs.checkpoint import WEIGHTS, Checkpoint

STEP = f"checkpoints/{CHECKPOINT.name}"
LABELS = "teacher-labels/shards.json"
PRUNED = [f"tuned/search/trial-00{number}" for number in (1, 2, 3)]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A storage with two runs and a search, and the MLflow run id of each run and pruned trial."""
    storage = tmp_path_factory.mktemp("template") / "runs"
    ids = {name: store_run(storage, name)[0] for name in ("demo", "other")}
    _, *pruned = store_search(storage, [("finished", 0.0), *[("pruned", 0.5)] * 3], "tuned")
    for name in ids:
        Location.of(storage / name / LABELS).write(b"labels")
    return storage, ids | dict(zip(PRUNED, pruned, strict=True))


@pytest.fixture
def storage(template, tmp_path, monkeypatch):
    """A storage of the test's own, whose database knows where it is."""
    monkeypatch.setattr(run_ids, "_THIS_MACHINE", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    storage = shutil.copytree(template[0], tmp_path / "runs")
    connect(None, Location.of(storage))
    return storage


def register(storage, source, run_id=None):
    client = client_of(storage)
    if not client.search_registered_models():
        client.create_registered_model("lines")
    return client.create_model_version("lines", str(source), run_id)


def logged_model(storage, run_id):
    models = client_of(storage).search_logged_models(["1", "2"])
    return next(model for model in models if model.source_run_id == run_id).artifact_location


def linked_copy(storage, link, make=os.symlink):
    copy = storage.with_name(f"{storage.name}-copy")
    shutil.copytree(storage, copy, symlinks=True)
    Location.of(copy / link).delete()
    make(storage / link, copy / link)
    return copy


def assert_refused(name, storage, match, error=InputError, **options):
    before = contents(storage.parent)
    with pytest.raises(error, match=match):
        remove_run(name, storage, **options)
    assert contents(storage.parent) == before


@pytest.mark.parametrize("by_path", [True, False])
@pytest.mark.slow
def test_a_backup_does_not_hide_that_a_run_is_registered(storage, template, by_path):
    run_id = template[1]["demo"]
    source = storage / "demo" / STEP if by_path else logged_model(storage, run_id)
    register(storage, source, run_id)
    shutil.copytree(storage / "demo", storage / "demo-backup")
    assert_refused("demo", storage, "lines version 1. " + ("Remove" if by_path else "Delete"))
    if by_path:
        assert_refused("demo", storage, "lines version 1", keep_mlflow=True)
    remove_run("demo-backup", storage)
    assert "demo" in names_in(client_of(storage))
    assert Checkpoint.find(storage / run_id).read(WEIGHTS)


@pytest.mark.parametrize("holder", ["runs", "team"])
def test_a_second_registry_hides_no_registered_model(storage, template, monkeypatch, holder):
    team, run_id = shutil.copytree(storage, storage.with_name("team")), template[1]["demo"]
    register(storage.with_name(holder), logged_model(storage, run_id), run_id)
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"sqlite:///{team}/mlflow.db")
    assert_refused("demo", storage, "model: lines version 1. Delete")


def test_mlflows_records_go_with_the_last_copy(storage):
    shutil.copytree(storage / "demo", storage / "demo-backup")
    remove_run("demo", storage)
    assert "demo" in names_in(client_of(storage))
    remove_run("demo-backup", storage)
    assert "demo" not in names_in(client_of(storage))


@pytest.mark.parametrize(
    ("link", "make"),
    [
        ("mlflow-artifacts", os.symlink),
        ("mlflow.db", os.symlink),
        ("mlflow.db", os.link),
        (".run-ids", os.symlink),
    ],
)
def test_no_link_leads_a_deletion_out_of_the_storage(storage, link, make):
    copy, before = linked_copy(storage, link, make), contents(storage)
    clean_storage(copy)
    remove_run("demo", copy)
    assert contents(storage) == before
    assert not (copy / "demo").exists() and not (copy / PRUNED[0] / STEP).exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"data.train": "runs/demo/teacher-labels"},
        {"data.val": [{"path": "/moved/demo/teacher-labels", "format": "list"}]},
        {"tune.space": {"data.train": {"choice": ["a.txt", "../runs/demo/teacher-labels"]}}},
    ],
)
def test_labels_that_another_run_trains_on_stay(storage, changes):
    shutil.copytree(STORED, begin(storage, "student", **changes)[1].local / "checkpoints")
    assert_refused("demo", storage, "student has it in data")


def test_a_run_that_is_named_after_the_data_of_another_can_go(storage):
    begin(storage, "student", **{"data.train": "data/demo", "data.root": "."})
    assert remove_run("demo", storage).done


def test_a_search_is_not_taken_for_a_run(storage):
    assert_refused("search", storage / "tuned", "Give the storage that holds it")
    shutil.copytree(storage / "tuned/search", storage / "spare")
    assert_refused("spare", storage, "Check --storage")


@pytest.mark.parametrize("form", [str, Path.as_uri])
def test_a_trial_that_was_registered_by_its_path_survives_a_move(storage, form):
    register(storage, form(storage / PRUNED[0] / STEP))
    moved = storage.rename(storage.with_name("moved here"))
    clean_storage(moved)
    assert [(moved / trial / STEP).exists() for trial in PRUNED] == [True, False, False]
    address = connect(None, Location.of(moved)).get_model_version_download_uri("lines", "1")
    assert address == form(moved / PRUNED[0] / STEP)


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b"damage" * 999)])
def test_nothing_changes_while_the_registry_cannot_be_read(storage, damage):
    damage(storage / "mlflow.db")
    assert_refused("demo", storage, f"ui --storage {storage}` repairs", RunError, confirm=refuse)
    before = contents(storage)
    clean_storage(storage)
    assert contents(storage) == before


class World:
    """Changes a storage at random, and notes what must stay. It shares no logic with the product.

    Attributes:
        kept: For each run, the places in the storage that it needs.
        needed: The runs that something else needs, so that `rm` may refuse them.
    """

    def __init__(self, storage, ids, seed):
        self.storage, self.ids, self.random = storage, ids, random.Random(seed)
        self.kept = {name: [f"{name}/{STEP}", f"{name}/{LABELS}"] for name in ("demo", "other")}
        self.kept |= {"tuned": [f"tuned/search/trial-000/{STEP}"], "the registry": []}
        self.needed = set()

    def need_checkpoint(self, user):
        """Returns the path of a random checkpoint, in the folder of its run or in MLflow's."""
        source = self.random.choice(list(self.ids))
        folder = self.random.choice(
            [source, source, f"mlflow-artifacts/{self.ids[source]}/artifacts"]
        )
        self.needed.add(source.partition("/")[0])
        self.kept.setdefault(user, []).append(f"{folder}/{STEP}")
        return self.storage / folder / STEP

    def register_path(self, _):
        path = self.need_checkpoint("the registry")
        register(self.storage, self.random.choice([path, path.as_uri()]))

    def register_run(self, _):
        source = self.random.choice(list(self.ids))
        run_id = self.ids[source]
        model = f"runs:/{run_id}/{STEP}" if source in PRUNED else logged_model(self.storage, run_id)
        register(self.storage, model)
        self.needed.add(source.partition("/")[0])

    def begin_from(self, name):
        begin(self.storage, name, **{"train.init_from": str(self.need_checkpoint(name))})

    def train_on_labels(self, name):
        source = self.random.choice(["demo", "other"])
        labels = self.storage / source / "teacher-labels"
        written = self.random.choice([str(labels), os.path.relpath(labels)])
        begin(self.storage, name, **{"data.train": written})
        self.kept[name] = [f"{source}/{LABELS}"]
        self.needed.add(source)

    def link_checkpoint(self, name):
        link = begin(self.storage, name)[1].local / STEP
        link.parent.mkdir()
        link.symlink_to(os.path.relpath(self.need_checkpoint(name), link.parent))
        self.kept[name].append(f"{name}/{STEP}")

    def back_up(self, name):
        source = self.random.choice(["demo", "other", "tuned"])
        how = self.random.choice([shutil.copy2, os.link])
        shutil.copytree(self.storage / source, self.storage / name, copy_function=how)
        self.kept[name] = [place.replace(source, name, 1) for place in self.kept[source]]

    def relocate(self):
        storage, new = self.storage, self.storage.with_name("new place")
        match self.random.choice(["move", "move", "copy", "mlflow-artifacts", "mlflow.db", "link"]):
            case "move":
                self.storage = storage.rename(new)
            case "copy":
                self.storage = shutil.copytree(storage, new, symlinks=True)
            case "link":
                new.symlink_to(storage.rename(storage.with_name("disk")))
                self.storage = new
            case link:
                self.storage = linked_copy(storage, link)

    def assert_all_loads(self):
        for place in {self.storage / place for places in self.kept.values() for place in places}:
            assert place.read_bytes() if place.suffix else Checkpoint.find(place).read(WEIGHTS)

    def assert_registry_loads(self, scratch):
        client = connect(None, Location.of(self.storage))
        for version in client.search_model_versions():
            address = client.get_model_version_download_uri(version.name, version.version)
            if address.startswith("runs:/"):
                address = f"{client.get_run(address.split('/')[1]).info.artifact_uri}/{STEP}"
            place = str(scratch / str(version.version))
            folder = Path(mlflow.artifacts.download_artifacts(address, dst_path=place))
            assert Checkpoint.find(next(folder.rglob(WEIGHTS))).read(WEIGHTS)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_all_that_was_not_named_still_loads(storage, template, tmp_path, seed):
    world = World(storage, template[1], seed)
    changes = [world.register_path, world.register_run, world.begin_from, world.train_on_labels]
    changes += [world.link_checkpoint, world.back_up, world.back_up]
    for number, change in enumerate(world.random.sample(changes, 4)):
        change(f"added-{number}")
    world.relocate()
    outside = contents(template[0]), contents(storage)

    names = [None, *(run.name for run in list_runs(world.storage).runs)]
    for name in world.random.sample(names, len(names)):
        before = contents(world.storage)
        with suppress(InputError):
            remove_run(name, world.storage) if name else clean_storage(world.storage)
        if name and (world.storage / name).exists():
            assert name in world.needed
            assert contents(world.storage) == before
        else:
            world.kept.pop(name, None)
        world.assert_all_loads()
    assert (contents(template[0]), contents(storage)) == outside
    world.assert_registry_loads(tmp_path / "downloads")
