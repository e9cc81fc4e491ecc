"""The files and models that a run gives to real MLflow."""

import json
import shutil
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import mlflow.artifacts
import mlflow.pyfunc
import pandas
import pytest
from mlflow import MlflowClient
from PIL import Image
from support.tracking import STORED, logged_weights, record

from raytrain_ocr import Reader, load_config
from raytrain_ocr.files.location import Location
from raytrain_ocr.orchestration.tracking import tracker as tracking
from raytrain_ocr.orchestration.tracking.store import artifacts
from raytrain_ocr.orchestration.tracking.tracker import Tracker
from raytrain_ocr.runs.checkpoint import WEIGHTS

pytestmark = pytest.mark.slow


def test_other_weights_at_the_same_step_are_another_model(tmp_path):
    first = record(tmp_path, model=True)
    assert record(tmp_path, model=True).model_uri("run") == first.model_uri("run")
    other = STORED.parents[3] / "v1/runs/svtr/checkpoints/step-00000300"
    tracker = Tracker(load_config({"storage": str(tmp_path)}), Location.of(tmp_path / "run"))
    tracker.journal.publish("run", str(other))
    tracker.close()
    logged = logged_weights(tracker.model_uri("run"), tracker.uri, tmp_path / "model")
    assert logged == (other / WEIGHTS).read_bytes()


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
    statuses = [503]
    file_server.answer = lambda path: statuses.pop() if statuses and WEIGHTS in path else 200
    assert record(tmp_path, model=True).model_uri("run")
    assert not statuses and WEIGHTS in file_server.taken


def test_a_store_that_keeps_failing_is_retried_for_only_one_upload(
    tmp_path, file_server, monkeypatch, caplog
):
    monkeypatch.setattr(artifacts, "RETRIES", 1)
    asked = []
    file_server.answer = lambda path: asked.append(Path(path).name) or 503
    tracker = record(tmp_path, model=True)
    assert asked[:2] == ["config.yaml"] * 2 and len(set(asked)) == len(asked) - 1 > 1
    assert tracker.run_id("run") and "took no model" in caplog.text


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
