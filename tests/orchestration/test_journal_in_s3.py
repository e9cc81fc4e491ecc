"""A run in S3 keeps its history when its head is lost."""

import shutil

import pytest
from mlflow import MlflowClient
from support import STORED, small_config
from support.s3 import RUN, STORAGE

from raytrain_ocr.orchestration.tracking import journal_copy
from raytrain_ocr.orchestration.tracking.tracker import Tracker
from raytrain_ocr.orchestration.tracking.ui import close_abandoned_runs
from raytrain_ocr.runs.identity import Resumption, claim
from raytrain_ocr.runs.lock import locked


@pytest.mark.slow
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
