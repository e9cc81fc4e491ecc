"""The Python files of experiments/, made small by key=value."""

import json
import runpy
import sys

import pytest
from support import ROOT
from support.command_line import restoring_the_process

from raytrain_ocr import load_config
from raytrain_ocr.orchestration.search.space import Space
from raytrain_ocr.runs.checkpoint import Checkpoint

EXPERIMENTS = ROOT / "experiments"
# What each trains on a CPU.
MODELS = {"svtr_tune.py": "svtrv2-nano", "vit_tune.py": "vit-hybrid"}
every_script = pytest.mark.parametrize("script", sorted(f.name for f in EXPERIMENTS.glob("*.py")))


@every_script
def test_a_script_runs_its_search(cluster, tmp_path, monkeypatch, capsys, script):
    small = ["tune.trials=1", "train.steps=2", "train.batch_size=4", "data.synthetic_samples=24"]
    arguments = [f"storage={tmp_path}", "cluster.device=cpu", *small, "--json"]
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    with restoring_the_process(), pytest.raises(SystemExit) as ended:
        runpy.run_path(str(EXPERIMENTS / script), run_name="__main__")
    printed = capsys.readouterr()
    assert ended.value.code == 0, printed.err
    (trial,) = json.loads(printed.out)["trials"]
    assert (trial["status"], trial["step"]) == ("finished", 2)
    assert set(trial["params"]) == {"optim.lr", "optim.momentum"}
    assert Checkpoint.find(trial["best_checkpoint"]).config.model.name == MODELS[script]


@every_script
def test_a_scripts_search_for_a_gpu_is_valid(monkeypatch, script):
    given = {}
    monkeypatch.setattr("raytrain_ocr.cli.run_search", given.update)
    runpy.run_path(str(EXPERIMENTS / script), run_name="__main__")
    params = Space(load_config(given["on_gpu"])).own
    assert set(params) == {"optim.lr", "optim.momentum"}
