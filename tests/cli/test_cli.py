"""What the program prints, and its exit statuses."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from support import small_config
from support.command_line import run
from support.tracking import without_ray  # noqa: F401

from raytrain_ocr import InputError, Reader


@pytest.mark.slow
@pytest.mark.usefixtures("without_ray")
def test_train_eval_and_predict_agree(tmp_path, lines):
    config = small_config(tmp_path, lines, optim={"name": "muon", "lr": 0.02}, train__steps=240)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.public()))
    training = run("train", tmp_path / "config.yaml")
    scores = json.loads(run("eval", tmp_path / "run", lines, "--json", "--no-record").stdout)
    read = json.loads(run("predict", tmp_path / "run", lines.parent, "--json").stdout)
    truths = dict(row.split("\t") for row in lines.read_text().splitlines())
    right = [
        p["text"] == truths[os.path.relpath(p["image"], lines.parent)] for p in read["predictions"]
    ]
    assert (scores["samples"], scores["accuracy"]) == (40, np.mean(right))
    assert scores["accuracy"] > 0.8
    assert f"Best on the validation data: exact {scores['accuracy']:.1%}" in training.stdout
    assert f"predict {scores['checkpoint']} IMAGES" in training.stdout
    assert training.stderr.count("run  step 240/240") == 1


def test_quiet_leaves_the_results_and_the_errors(trained, lines):
    images = (lines.parent / "images/0.png", trained / "config.yaml")
    loud, quiet = (
        run(*flag, "predict", trained / "run", *images, status=2) for flag in ([], ["-q"])
    )
    assert quiet.stdout == loud.stdout != ""
    assert "Read 1 of 2" in loud.stderr
    assert quiet.stderr.startswith("Error") and loud.stderr.endswith(quiet.stderr)


def test_the_reader_takes_any_form_of_image_alone_or_beside_a_wide_one(trained, lines):
    file, reader = lines.parent / "images/3.png", Reader(trained / "run")
    image = Image.open(file)
    forms = [file, file.read_bytes(), image, np.asarray(image), np.asarray(image.convert("RGB"))]
    *read, _ = reader.read([*forms, image.resize((3000, 14))])
    assert {prediction.text for prediction in read} == {reader.read([file])[0].text}
    with pytest.raises(InputError, match="at index 1 must be a uint8 array"):
        reader.read([file, np.zeros((4, 4))])


@pytest.mark.slow
def test_scoring_imports_neither_ray_nor_mlflow(trained, lines):
    code = (
        "import sys, raytrain_ocr; raytrain_ocr.evaluate(*sys.argv[1:], record=False);"
        "print({'ray', 'mlflow'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, trained / "run", lines])
    assert printed == b"set()\n"


@pytest.mark.slow
def test_bench_measures(trained, tmp_path):
    options = ("--seconds=0.3", "--trace", tmp_path / "trace.json", "--json")
    measured = json.loads(run("bench", trained / "config.yaml", *options).stdout)
    *own_work, communication = measured["phase_seconds"].values()
    assert (len(own_work), min(own_work) > 0, communication) == (4, True, 0)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert "aten::convolution_backward" in {event["name"] for event in events}
    assert 0 <= measured["data_wait_share"] < 1
    assert (
        min(measured[k] for k in ("samples_per_second", "peak_memory_bytes", "first_step_seconds"))
        > 0
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "absent.yaml"], "absent.yaml"),
        (["train", "config.yaml", "optim.lrr=1"], "optim.lr`?"),
        (["train", "config.yaml", "name=new", "data.train=absent.txt"], "absent.txt"),
        (["train", "config.yaml", "name=new", "train.init_from=typo"], "no checkpoint at"),
        (["predict", "run", "config.yaml"], "config.yaml is not one of PNG"),
        (["eval", "0" * 32, "config.yaml"], "STORAGE/000"),
        (["predict", "run", "a.png", "--csv", "--json"], "not both"),
        (["predict", "run", "a.png", "--cluster", "auto"], "needs --out"),
        (["predict", "run", "model.beam=2"], "at least one image"),
        (["label", "run", "a.png", "out", "--pick", "0"], "from 1 to 5,000"),
        (["data", "preview", "a.txt", "--count", "501"], "from 1 to 500"),
        (["init", "config.yaml"], "is a file"),
        (["ui", "--storage", "nowhere"], "holds no runs"),
    ],
)
@pytest.mark.usefixtures("without_ray")
def test_a_mistake_gets_one_line_and_status_2(trained, monkeypatch, arguments, message):
    monkeypatch.chdir(trained)
    result = run(*arguments, status=2)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1), result.stderr
    assert message in result.stderr


@pytest.mark.slow
def test_references_may_be_freed_while_a_private_ray_stops():
    code = """
import ray, time
from raytrain_ocr.orchestration.cluster.connection import Connection
with Connection(for_ray_train=False) as connection:
    connection.wait()
    references = [ray.put(n) for n in range(3000)]
    connection.release()
    while references:
        references.pop()
        time.sleep(0.0003)
print(ray.is_initialized())
"""
    environment = os.environ | {"RAY_ADDRESS": "local"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"False\n"


@pytest.mark.slow
def test_a_search_whose_trials_all_diverge_says_so_and_exits_1(trained, tmp_path):
    long_temporary = tmp_path / ("t" * 90)
    long_temporary.mkdir()
    environment = {k: v for k, v in os.environ.items() if k != "RAY_TMPDIR"}
    environment |= {"TMPDIR": str(long_temporary), "RAY_ADDRESS": "local"}
    space = "tune.space={optim.lr: {grid: [1e6, 1e9]}}"
    command = [sys.executable, "-m", "raytrain_ocr", "tune", trained / "config.yaml", "--json"]
    command += ["storage=my runs", "train.log_every=8", "train.steps=240", "tune.trials=2", space]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    assert "All 2 trials diverged" in result.stderr
    printed = json.loads(result.stdout)
    assert printed["best"] is None
    assert "Every trial diverged" in Path(printed["summary"]).read_text()
    assert ".cc:" not in result.stderr  # Ray's own notes.
    assert [trial["status"] for trial in printed["trials"]] == ["diverged"] * 2
