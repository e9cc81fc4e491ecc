"""The example notebook, in a real kernel that starts its own Ray."""

import os
import shutil

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT, fitting, small_config

NOTEBOOK = ROOT / "experiments/finetune.ipynb"

SETTINGS_OF_THE_PROCESS = """
import logging, signal, sys
from raytrain_ocr.runtime import progress

progress.DRAW_AFTER_SECONDS = 0

def settings():
    signals = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)]
    loggers = [logging.getLogger(name) for name in (None, "raytrain_ocr")]
    logs = [(each.level, each.propagate, list(each.handlers)) for each in loggers]
    return signals, logs, sys.stdout, sys.stderr

before = settings()
"""
INTERRUPTED_TRAINING = """
sent = []

def interrupt(name, report):
    if report.step and not sent:
        sent.append(signal.raise_signal(signal.SIGINT))

long = ocr.load_config("finetune.yaml", {"train.init_from": BASE, "train.steps": 10_000})
try:
    ocr.train(long, interrupt, train_data=train_rows, val_data=val_rows)
except KeyboardInterrupt:
    (stopped,) = ocr.list_runs().runs
assert stopped.status == "interrupted" and stopped.step > 0, stopped
steps = stopped.step + 20
config = ocr.load_config("finetune.yaml", {"train.init_from": BASE, "train.steps": steps})
"""
LAST = """
assert settings() == before, (settings(), before)
assert [run.status for run in ocr.list_runs().runs] == ["finished"]
"""


def test_the_notebook_is_stored_without_outputs():
    cells = nbformat.read(NOTEBOOK, as_version=4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.slow
def test_the_notebook_resumes_an_interrupted_run_and_exports_it(tmp_path, lines):
    list(fitting(small_config(tmp_path / "base", lines)))
    shutil.copy(NOTEBOOK.with_suffix(".yaml"), tmp_path)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    after = {
        "parameters": f"BASE, LINES = 'base/run', 40\n{SETTINGS_OF_THE_PROCESS}",
        "split": INTERRUPTED_TRAINING,
        "export": LAST,
    }
    for name, code in after.items():
        index = [cell.id for cell in notebook.cells].index(name)
        notebook.cells.insert(index + 1, nbformat.v4.new_code_cell(code))
    defaults = "train.log_every=5 data.synthetic_share=0 data.max_unreadable=1"
    environment = os.environ | {"RAY_ADDRESS": "local", "RAYTRAIN_OCR_DEFAULTS": defaults}
    NotebookClient(notebook).execute(cwd=tmp_path, env=environment)

    outputs = next(cell.outputs for cell in notebook.cells if cell.id == "train")
    notes = "".join(output.text for output in outputs if output.get("name") == "stdout")
    assert "Resuming" in notes and "finetune  step" in notes
    # A bar was drawn, and has been erased.
    assert {o.data["text/plain"] for o in outputs if o.output_type == "display_data"} == {""}
    assert outputs[-1].data["text/plain"].startswith("RunResult(status='finished'")
    assert (tmp_path / "model.onnx").exists()
