"""Logs a checkpoint as an MLflow model. `orchestration.pyfunc` defines the model's files."""

import re
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from raytrain_ocr.orchestration.pyfunc import save_model
from raytrain_ocr.orchestration.tracking.mlflow_client import KEY_TAG, key_filter
from raytrain_ocr.orchestration.tracking.uploads import Uploader
from raytrain_ocr.runs.checkpoint import Checkpoint

if TYPE_CHECKING:
    from mlflow import MlflowClient


def find_model(client: "MlflowClient", experiment_id: str, key: str) -> str | None:
    """Returns the id of the complete model with our `key`, if any. Deletes incomplete ones."""
    for model in client.search_logged_models([experiment_id], key_filter(key)):
        if model.status != "READY":  # Its process was killed during the upload.
            client.delete_logged_model(model.model_id)
        elif client.list_logged_model_artifacts(model.model_id):
            return str(model.model_id)
    return None


def log_model(
    client: "MlflowClient",
    uploader: Uploader,
    checkpoint: Checkpoint,
    *,
    experiment_id: str,
    run_id: str,
    key: str,
    timestamp: int,
) -> str:
    """Uploads the checkpoint as a model of the run, with its scores, and returns the model's id.

    It does not call `mlflow.pyfunc.log_model`, which would need the global tracking URI to be set.
    """
    from mlflow.entities import LoggedModelOutput, Metric

    progress = checkpoint.progress
    name = re.sub(r"""[./:%"']""", "-", checkpoint.config.name)  # MLflow refuses these characters.
    params = client.get_run(run_id).data.params
    model = client.create_logged_model(experiment_id, name, run_id, {KEY_TAG: key}, params)
    ids = {"model_id": model.model_id, "artifact_path": model.artifact_location, "run_id": run_id}
    try:
        with tempfile.TemporaryDirectory() as scratch:
            saved = save_model(checkpoint, Path(scratch), **ids)
            uploader.upload_folder(saved, partial(client.log_model_artifact, model.model_id))
    except Exception:
        client.delete_logged_model(model.model_id)
        raise
    scores = [
        Metric(f"best/{score}", value, timestamp, progress.step, model.model_id)
        for score, value in progress.best_metrics.items()
    ]
    client.log_batch(run_id, scores)
    client.log_outputs(run_id, [LoggedModelOutput(model.model_id, progress.step)])
    client.finalize_logged_model(model.model_id, "READY")
    return str(model.model_id)
