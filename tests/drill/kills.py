"""Kills every command at random moments, runs it again, and compares with an unbroken one.

Run it with `make kills`. Arguments: [--seed N] [--rounds N] [COMMAND ...].
"""

import argparse
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import mlflow
import pandas
import torch
import yaml
from support import small_config, write_lines

from raytrain_ocr import Reader
from raytrain_ocr.interop.configs import import_config
from raytrain_ocr.runs.checkpoint import WEIGHTS, Checkpoint

PORT = 5077
COMMANDS = {
    "train": "train ../config.yaml --json",
    "tune": "tune ../config.yaml tune.trials=3 tune.concurrency=1 tune.prune_after=1 --json",
    "teach": "train ../config.yaml data.unlabelled=../more train.teacher=../runs/run --json",
    "ui": f"ui --port {PORT}",
    "init": "init",
    "check": "data check ../labels.txt --config ../config.yaml --json",
    "preview": "data preview ../labels.txt --config ../config.yaml",
    "pack": "data pack ../many.txt out",
    "synth": "data synth out --count 600 data.synthetic_style=plain",
    "eval": "eval ../runs/run ../labels.txt --report report.html --json",
    "predict": "predict ../runs/run ../images --csv",
    "label": "label ../runs/run ../many.txt out",
    "parquet": "predict ../runs/run ../more/images --out out",
    "cluster": "label ../runs/run ../more/images out --cluster local --pick 20",
    "export": "export ../runs/run out.onnx",
    "config": "import config ../peer.yml",
    "weights": "import weights ../peer.yml ../peer.pth out",
    "bench": "bench ../config.yaml --seconds 1 --trace trace.json --json",
    "doctor": "doctor ../config.yaml --json",
}
PEER = {
    "Global": {"character_dict_path": "dictionary.txt"},
    "Architecture": {
        "Encoder": {"name": "SVTRNet", "embed_dim": [8, 8, 8], "num_heads": [1, 1, 1]},
        "Decoder": {"name": "CTCDecoder"},
    },
}


def start(name, folder):
    command = [sys.executable, "-m", "raytrain_ocr", *COMMANDS[name].split()]
    with open(f"{folder}.out", "w") as out, open(f"{folder}.log", "a") as log:
        return subprocess.Popen(command, cwd=folder, stdout=out, stderr=log)


def files_in(folder):
    # A file that was never renamed into place is hidden, and no command reads it.
    found = (file for file in folder.rglob("*") if file.is_file() and ".partial-" not in file.name)
    return {str(file.relative_to(folder)): file for file in found}


def fresh(name, folder):
    folder.mkdir()
    if name == "ui":  # Without its database, it has the most to write.
        skipped = shutil.ignore_patterns("mlflow*")
        shutil.copytree(folder.parent / "runs", folder / "runs", ignore=skipped)
    return folder


def is_done(name, process):
    if name == "ui" and process.poll() is None:
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{PORT}/health").status == 200
    return process.poll() is not None


def finish(name, folder):
    """Runs it to its end. Returns its result, its seconds, and those until it first wrote."""
    before, began, wrote = set(os.listdir(folder)), time.monotonic(), None
    process = start(name, folder)
    while not is_done(name, process):
        if wrote is None and set(os.listdir(folder)) != before:
            wrote = time.monotonic() - began
        assert time.monotonic() - began < 900, f"{folder} hangs"
        time.sleep(0.02)
    seconds = time.monotonic() - began
    if name == "ui":
        assert process.poll() is None, f"See {folder}.log."
        process.terminate()
        process.wait()
    elif process.returncode:
        # One that was killed after its last write has left a whole result, which is not replaced.
        assert "exists already" in Path(f"{folder}.log").read_text(), f"See {folder}.log."
    return result_of(name, folder), seconds, wrote or 0


def kill(name, folder, rng, earliest, latest):
    """Says how it was killed, or returns None if it had ended by then."""
    number, moment = (
        rng.choice([signal.SIGKILL] * 3 + [signal.SIGINT]),
        rng.uniform(earliest, latest),
    )
    process = start(name, folder)
    with suppress(subprocess.TimeoutExpired):
        process.wait(moment)
        return None
    process.send_signal(number)
    process.wait(300)
    return f"{number.name} at {moment:.1f} s"


def result_of(name, folder):
    printed = Path(f"{folder}.out").read_text()
    if name in ("train", "tune", "teach"):
        return trained(json.loads(printed), folder), recorded(folder)
    if name == "ui":
        return recorded(folder)
    if name == "bench":
        return bool(json.loads((folder / "trace.json").read_text())["traceEvents"])
    if name == "doctor":
        return json.loads(printed)["ok"]
    if name == "export":
        return Reader(folder / "out.onnx").evaluate(folder.parent / "labels.txt")
    if name in ("parquet", "cluster"):  # The lengths of the parts depend on the clock.
        assert not (folder / "out/_UNFINISHED").exists()
        parts, key = ("out", "image") if name == "parquet" else ("out/labels", "origin")
        table = pandas.read_parquet(folder / parts)
        return sorted(zip(table[key], table["text"], strict=True))
    written = {name: file.read_bytes() for name, file in files_in(folder).items()}
    return written, printed if name in ("check", "eval", "predict", "config") else ""


def trained(result, folder):
    """The weights and scores. The logged model must read as the best checkpoint does."""
    best = result.get("best", result)
    images = [file.read_bytes() for file in sorted((folder.parent / "images").iterdir())]
    mlflow.set_tracking_uri(f"sqlite:///{folder}/runs/mlflow.db")
    os.environ.pop("MLFLOW_TRACKING_URI")  # MLflow has just set it, and later runs would follow it.
    logged = mlflow.pyfunc.load_model(best["model_uri"]).predict(
        pandas.DataFrame({"image": images})
    )
    own = Reader(best["best_checkpoint"]).read(images)
    assert list(logged["confidence"]) == [found.confidence for found in own]
    return [
        (run["params"], run["metrics"], Checkpoint.find(run["last_checkpoint"]).read(WEIGHTS))
        for run in result.get("trials", [result])
    ]


def recorded(folder):
    client = mlflow.MlflowClient(f"sqlite:///{folder}/runs/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("run").experiment_id])

    def steps(run):
        history = client.get_metric_history(run.info.run_id, "train/loss")
        return sorted({point.step for point in history})

    return sorted(
        (run.info.run_name, run.info.status, run.data.metrics["best/cer"], steps(run))
        for run in runs
    )


def prepare(root):
    lines = write_lines(root, 40)
    (root / "many.txt").write_text(lines.read_text() * 200)
    write_lines(root / "more", 600)
    config = small_config(
        "runs", lines, train={"steps": 240, "log_every": 20, "validate_every": 40}, optim__lr=0.02,
        cluster__cpus_per_worker=1,
    )  # fmt: skip
    (root / "config.yaml").write_text(yaml.safe_dump(config.public()))
    (root / "dictionary.txt").write_text("a\nb\n")
    (root / "peer.yml").write_text(yaml.safe_dump(PEER))
    model = import_config(str(root / "peer.yml")).config.model
    weights = model.build(model.vocabulary("ab")).state_dict()
    torch.save(
        {re.sub(r"^classifier", "decoder.fc", k): v for k, v in weights.items()}, root / "peer.pth"
    )
    command = [sys.executable, "-m", "raytrain_ocr", "train", "config.yaml"]
    subprocess.run(command, cwd=root, check=True, capture_output=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", default=list(COMMANDS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    # A script in the background ignores SIGINT, and its commands would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    root = Path(tempfile.mkdtemp(prefix="kills-"))
    print(f"Logs are in {root}.", flush=True)
    prepare(root)
    for name in arguments.commands:
        rng = random.Random(f"{arguments.seed}/{name}")
        wanted, seconds, wrote = finish(name, fresh(name, root / name))
        for number in range(arguments.rounds):
            folder = root / f"{name}-{number}"
            # Imports are most of a short command, and little can go wrong in them.
            earliest, latest = rng.choice([0, wrote, wrote]), seconds
            while not (first := kill(name, fresh(name, folder), rng, earliest, latest)):
                shutil.rmtree(folder)  # It ended first, which shows nothing.
                earliest, latest = 0.8 * earliest, 0.8 * latest
            # The second kill meets what the first has left.
            kills = filter(None, [first, kill(name, folder, rng, earliest, latest)])
            assert finish(name, folder)[0] == wanted, f"{folder} differs from {root / name}."
            print(f"{name} ({seconds:.1f} s): right after {' and '.join(kills)}.", flush=True)


if __name__ == "__main__":
    main()
