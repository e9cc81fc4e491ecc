"""Storages with runs and searches that are made up."""

import subprocess
import tempfile
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.entities import ViewType

from raytrain_ocr import list_runs, load_config
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration import pyfunc
from raytrain_ocr.orchestration.search.trials import Trial
from raytrain_ocr.orchestration.tracking.recording import Recording
from raytrain_ocr.orchestration.tracking.results import Outcome
from raytrain_ocr.orchestration.tracking.tracker import Tracker
from raytrain_ocr.runs.checkpoint import WINNER, Progress
from raytrain_ocr.runs.identity import Resumption, claim
from support.tracking import STORED

CHECKPOINT = STORED / "step-00000300"


def begin(storage, name, search=False, **changes):
    config = load_config({"storage": str(storage), "name": name}, changes)
    folder = Location.of(str(storage)) / (f"{name}/search" if search else name)
    folder.local.mkdir(parents=True, exist_ok=True)
    return config, folder, claim(folder, config, {}, Resumption(begun=False))


def end(recording, status="finished", cer=0.0):
    """Ends a run or a trial with a stored checkpoint, in place of the training."""
    for file in CHECKPOINT.iterdir():
        (recording.run / f"checkpoints/{CHECKPOINT.name}/{file.name}").write(file.read_bytes())
    outcome = Outcome(status, None, 300, Progress(300, None, 300, {"cer": cer}))
    recording.end(outcome)
    return outcome


def store_run(storage, name="run", **changes):
    config, folder, key = begin(storage, name, **changes)
    tracker = Tracker(config, folder)
    recording = Recording(tracker.journal, key, folder)
    recording.start(name, config)
    # To copy this package into the logged model would be most of a test's time.
    with tempfile.TemporaryDirectory() as empty, pytest.MonkeyPatch.context() as patch:
        patch.setattr(pyfunc, "PACKAGE", Path(empty))
        recording.publish(end(recording))
        tracker.close()
    return tracker.run_id(key), tracker.model_uri(key)


def store_search(storage, trials, name="run"):
    """`trials` gives each one's status and score. Returns their MLflow run ids."""
    config, folder, key = begin(storage, name, search=True)
    tracker = Tracker(config, folder)
    parent = Recording(tracker.journal, key, folder)
    parent.start("search", config)
    tracker.journal.compare(key, ["optim.lr"], "cer")
    for number, (status, cer) in enumerate(trials):
        recording = Recording(tracker.journal, f"{key}-{number}", folder / f"trial-{number:03d}")
        recording.start(str(number), config, key)
        Trial(number, {}, end(recording, status, cer)).store(folder)
    (folder / WINNER).write(b"trial-000")
    parent.end(Outcome("finished"))
    tracker.close()
    return [tracker.run_id(f"{key}-{number}") for number in range(len(trials))]


def client_of(storage):
    uri = f"sqlite:///{Location.of(str(storage)).local}/mlflow.db"
    return MlflowClient(uri, uri)


def names_in(client):
    experiments = [each.experiment_id for each in client.search_experiments(ViewType.ALL)]
    return sorted(each.info.run_name for each in client.search_runs(experiments))


def refuse(_):
    return False


def statuses(storage):
    return {each.name: each.status for each in list_runs(str(storage)).runs}


def disk_usage(folder):
    """The bytes of the files, as `find` counts them. MLflow's database does not shrink."""
    command = ["find", folder, "-type", "f", "!", "-name", "mlflow.db*", "-printf", r"%i %s\n"]
    files = set(subprocess.check_output(command, text=True).splitlines())
    return sum(int(line.split()[1]) for line in files)
