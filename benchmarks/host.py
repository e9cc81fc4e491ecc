"""What the host costs, which no GPU shortens: starting, validating, searching and decoding."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
from harness import ROOT, Options, apart, breakdown, timed

from raytrain_ocr import Reader, load_config
from raytrain_ocr.data.splits import pack_splits
from raytrain_ocr.orchestration.driver import packs_folder
from raytrain_ocr.training.distributed import DistributedContext
from raytrain_ocr.training.hardware import prepare_process
from raytrain_ocr.training.plan import make_plan

ROUNDS = 3


def _quickstart(options: Options) -> Options:
    return replace(options, recipe=ROOT / "experiments/quickstart.yaml")


def short_run(options: Options) -> str:
    """The first command packs the data and makes MLflow's database."""
    bare = [sys.executable, "-c", "import torch, ray; ray.init()"]
    ours, theirs = [], []
    for turn in range(1 + (1 if options.tiny else ROUNDS)):
        ours.append(timed("train", _quickstart(options), f"host/short-{turn}", {"train.steps": 5}))
        began = time.perf_counter()
        subprocess.run(bare, capture_output=True, check=True)
        theirs.append(time.perf_counter() - began)
    own, floor = median(run.seconds for run in ours[1:]), median(theirs[1:])
    return f"{own / floor:.2f} times: {own:.1f} s against {floor:.1f} s"


def steps_share(options: Options) -> str:
    if not (options.scratch / "host").exists():
        timed("train", _quickstart(options), "host/packing", {"train.steps": 1})
    run = timed(
        "train", _quickstart(options), "host/long", {} if options.tiny else {"train.steps": 500}
    )
    return f"{breakdown(run)}; {run.result['metrics']['accuracy']:.1%} read exactly"


def search_share(options: Options) -> str:
    if not (run := options.scratch / "host/long").exists():
        steps_share(options)
    return apart(_search_share, run, options.lists("receipts"))


def _search_share(run: Path, lists: dict[str, str]) -> str:
    root = f"data.root={lists['data.root']}"
    readers = Reader(run, [root]), Reader(run, [root, "model.ngram=0"])

    def seconds(reader: Reader) -> float:
        began = time.perf_counter()
        reader.evaluate(lists["data.val"])
        return time.perf_counter() - began

    seconds(readers[1])
    first = seconds(readers[0])
    rounds = [[seconds(reader) for reader in readers] for _ in range(2 * ROUNDS + 1)]
    searched, plain = map(median, zip(*rounds, strict=True))
    return (
        f"{1 - plain / searched:.0%}: {searched:.2f} s against {plain:.2f} s without it; "
        f"{first:.2f} s the first time in a process"
    )


def loader(options: Options) -> str:
    return apart(_loader, options)


def _loader(options: Options) -> str:
    """The default model's colour canvases, with nothing cached, as beside a GPU."""
    changes = {"data.cache_gib": 0, "train.batch_size": 256}
    config, cpu = load_config(None, options.receipts("host/loader", changes)), torch.device("cpu")
    prepare_process(cpu)
    source = make_plan(config, pack_splits(config, packs_folder(config))).loader(
        256, DistributedContext(cpu)
    )
    rates = []
    for processes in sorted({1, len(os.sched_getaffinity(0))}):
        with closing(source.batches(range(16 if options.tiny else 400), processes)) as batches:
            for _ in range(4 * processes):  # The processes start.
                next(batches, None)
            began, own = time.perf_counter(), time.process_time()
            samples = sum(batch.samples for batch in batches)
            seconds, own = time.perf_counter() - began, time.process_time() - own
        rates.append(f"{samples / seconds:,.0f} samples/s with {processes}")
    return f"{', '.join(rates)}; the worker itself takes in {samples / own:,.0f} a CPU second"


def headline(options: Options) -> str:
    """As the README has it, but shorter. The head is ours alone, so no `ray stop` is needed."""
    ray = str(Path(sys.executable).with_name("ray"))
    changes = {"tune.trials": 2} if options.tiny else {"tune.trials": 4, "train.steps": 500}
    subprocess.run([ray, "get-auth-token", "--generate"], capture_output=True, check=True)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        environment = {"RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0"}
        command = [ray, "start", "--head", "--block", "--port=0"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=os.environ | environment, **quiet) as head:
            try:
                while not Path(folder, "ray/ray_current_cluster").exists():
                    if head.poll() is not None:
                        raise RuntimeError("`ray start --head` failed.")
                    time.sleep(0.2)
                script = replace(options, recipe=ROOT / "experiments/svtr_tune.py")
                run = timed("tune", script, "headline", changes, **environment)
            finally:
                head.terminate()
    return f"{breakdown(run)}; the best reads {run.result['best']['metrics']['accuracy']:.1%}"
