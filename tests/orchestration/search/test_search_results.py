"""From one real search to a model in use: MLflow's UI, the summary, the model and run ids."""

import base64
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import mlflow
import pandas
import pytest
import yaml
from PIL import Image
from playwright.sync_api import expect

from raytrain_ocr import InputError, Reader, load_config
from raytrain_ocr.runs import run_ids
from raytrain_ocr.runs.checkpoint import Checkpoint


@pytest.fixture
def page(page):
    """MLflow's pages are wide, and slow on a busy machine."""
    expect.set_options(timeout=180_000)
    page.set_default_timeout(180_000)
    page.set_viewport_size({"width": 1900, "height": 1000})
    return page


@contextmanager
def serving(*arguments, wait=True):
    """Yields the address and the process, by default once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    command = [sys.executable, "-m", *map(str, arguments), "--port", str(port)]
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=os.environ | {"PATH": path}, **options) as server:
        try:
            address = f"http://127.0.0.1:{port}"
            for _ in range(600 if wait else 0):
                assert server.poll() is None
                with suppress(OSError), urllib.request.urlopen(f"{address}/health"):
                    break
                time.sleep(0.3)
            yield address, server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, 9)


def test_the_link_that_ui_prints_compares_the_trials(searched, page):
    storage, result = searched
    sane, wild = result.trials
    with serving("raytrain_ocr", "ui", "--storage", storage, wait=False) as (address, server):
        links = (line.split()[-1] for line in server.stderr if address in line)
        urllib.request.urlopen(f"{next(links)}/health").close()
        trials, all_runs = next(links), next(links)
        page.goto(trials)
        page.get_by_role("button", name="Close").first.click()  # MLflow's assistant.

        def column(name):
            return page.locator(f'[role=gridcell][col-id="{name}"]')

        expect(column("tags.`status`")).to_have_text(["finished", "diverged"])
        expect(column("tags.`reason`").last).to_have_text(wild.reason)
        expect(column("params.`optim.lr`")).to_have_text(["0.002", "10000.0"])
        shown = column("metrics.`best/cer`").first.text_content()
        assert float(shown) == pytest.approx(sane.metrics["cer"])

        page.get_by_role("button", name="Override saved view").click()
        page.locator("label:has(input[value=CHART])").click()
        expect(page.get_by_text("Parallel Coordinates")).to_be_visible()
        for name in ("001 lr=0.002", "000 lr=1e+04"):
            legend = re.compile(rf"{re.escape(name)} momentum=0\.\d+ \(train/loss\)")
            expect(page.get_by_text(legend).first).to_be_attached()

        page.locator("label:has(input[value=TABLE])").click()
        page.get_by_role("checkbox", name="Select all runs").check()
        page.get_by_role("button", name="Compare").click()
        expect(page.get_by_text("Comparing 2 Runs")).to_be_visible()
        expect(page.get_by_role("row", name="optim.lr 0.002 10000.0")).to_be_attached()
        page.go_back()
        expect(column("tags.`status`")).to_have_text(["finished", "diverged"])
        page.goto(all_runs)
        expect(page.get_by_role("link", name="run search")).to_be_visible()

        server.kill()
        server.communicate(timeout=60)  # Standard error closes once no process of it is left.
        with pytest.raises(OSError, match="refused"):
            urllib.request.urlopen(f"{address}/health")


def test_the_summary_is_one_file_that_names_the_winner(searched, page):
    _, result = searched
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(Path(result.summary).as_uri())
    assert [url for url in asked if not url.startswith("data:")] == [page.url]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
    expect(page.locator("tr.best")).to_contain_text(result.best.name)
    expect(page.locator("tr.diverged")).to_contain_text(result.trials[1].reason)
    assert load_config(yaml.safe_load(page.text_content("#config"))).optim.lr == 0.002


def shows(sheet, image):
    """Whether one grey image is a part of another, pixel for pixel."""
    pixels, (width, height) = image.tobytes(), image.size
    top_rows = re.finditer(b"(?=%s)" % re.escape(pixels[:width]), sheet.tobytes())
    corners = (divmod(found.start(), sheet.width) for found in top_rows)
    return any(sheet.crop((x, y, x + width, y + height)).tobytes() == pixels for y, x in corners)


def test_the_runs_hold_their_pictures(searched, lines, tmp_path):
    storage, result = searched
    client = mlflow.MlflowClient(f"sqlite:///{storage}/mlflow.db")
    sheet = client.download_artifacts(result.best.mlflow_run_id, "predictions.png", tmp_path)
    sheet, images = Image.open(sheet).convert("L"), (lines.parent / "images").iterdir()
    assert sum(shows(sheet, Image.open(image)) for image in images) == 16
    summary = client.download_artifacts(result.mlflow_run_id, "summary.html", tmp_path)
    assert Path(summary).read_bytes() == Path(result.summary).read_bytes()


def test_the_winner_loads_registers_and_serves(searched, lines, monkeypatch, request):
    storage, result = searched
    uri = f"sqlite:///{storage}/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # MLflow adds the model's code to it.
    files = [lines.parent / f"images/{number}.png" for number in range(3)]
    expected = [
        {"text": found.text, "confidence": pytest.approx(found.confidence, rel=1e-3, abs=0)}
        for found in Reader(result.best.best_checkpoint).read(files)
    ]
    assert result.trials[1].model_uri is None
    model = mlflow.pyfunc.load_model(result.best.model_uri)
    table = pandas.DataFrame({"image": [file.read_bytes() for file in files]})
    assert model.predict(table).to_dict("records") == expected
    with pytest.raises(InputError, match="must be the bytes"):
        model.predict(pandas.DataFrame({"image": [str(files[0])]}, dtype=object))

    assert int(mlflow.register_model(result.best.model_uri, "lines").version) == 1
    # Other tests remove this search, which a registered model would prevent.
    request.addfinalizer(lambda: mlflow.MlflowClient(uri, uri).delete_registered_model("lines"))
    serve = ("mlflow", "models", "serve", "-m", "models:/lines/1", "--env-manager", "local")
    with serving(*serve) as (address, _):
        rows = [{"image": base64.b64encode(file.read_bytes()).decode()} for file in files]
        body, kind = json.dumps({"dataframe_records": rows}), {"Content-Type": "application/json"}
        post = urllib.request.Request(f"{address}/invocations", body.encode(), kind)
        with urllib.request.urlopen(post) as answer:
            assert json.load(answer)["predictions"] == expected


def test_a_run_id_stands_for_its_best_checkpoint(searched, tmp_path, monkeypatch):
    storage, result = searched
    for run_id in (result.mlflow_run_id, result.best.mlflow_run_id):
        assert str(Checkpoint.find(run_id).folder) == result.best.best_checkpoint

    # As on another machine, to which the storage was copied.
    moved = shutil.copytree(storage, tmp_path / "runs")
    monkeypatch.setattr(run_ids, "_THIS_MACHINE", str(tmp_path))
    there = result.best.best_checkpoint.replace(str(storage), str(moved))
    assert str(Checkpoint.find(moved / run_id).folder) == there
    code = (
        "import sys, raytrain_ocr.runs.checkpoint as c;"
        "print(c.Checkpoint.find(sys.argv[1]).folder);"
        "assert not {'ray', 'mlflow'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, run_id], cwd=tmp_path, text=True)
    assert printed.strip() == there

    # As if the folder had been deleted, and another run trained under its name.
    shutil.rmtree(moved / "run/search" / result.best.name / run_ids.INDEX)
    with pytest.raises(InputError, match="best_checkpoint tag"):
        Checkpoint.find(moved / run_id)
