"""What surrounds the step: the loop on Ray, the change of trials, a search, and the start."""

import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import psutil
from harness import Options, apart, logged_in, timed
from peers import calls_per_second
from step import ON_GPU, bare_step

from raytrain_ocr import load_config, tune
from raytrain_ocr.data.loading.loader import Batch
from raytrain_ocr.orchestration.tracking.journal import FILE as JOURNAL
from raytrain_ocr.training.report import Report


def whole_run(options: Options) -> str:
    return apart(_whole_run, options)


def _whole_run(options: Options) -> str:
    """A machine's speed wanders by more than the difference, so the two sides take short turns.

    After each log, all of the run's processes are suspended while the bare step repeats its steps.
    """
    first, last = (2, 6) if options.tiny else (1500, 3000) if ON_GPU else (40, 440)
    every = 2 if options.tiny else 100 if ON_GPU else 20
    length = dict.fromkeys(["train.steps", "train.validate_every"], last + every)
    changes = length | {"train.log_every": every, "train.refine": 0, "train.compile": ON_GPU}
    update, batch_of = bare_step(load_config(options.recipe, options.receipts("whole", changes)))
    batches = [batch_of(step) for step in range(last)]

    def bare_seconds(some: list[Batch]) -> float:
        return 1 / calls_per_second(lambda: [update(batch) for batch in some], 0, warm_up=0)

    bare_seconds(batches[:first])
    bare, pauses, folder = 0.0, [], options.scratch / "whole"
    journal, children = folder / "run" / JOURNAL, []
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(timed, "train", options, "whole", changes)
        for step in range(first, last, every):
            # Looking must cost little, since its time is taken from the run.
            mark = f'"step": {step},'.encode()
            while not running.done() and not (journal.exists() and mark in journal.read_bytes()):
                time.sleep(0.25)
            children = children or psutil.Process().children(recursive=True)
            with _suspended(children):
                began = time.time()
                bare += bare_seconds(batches[step : step + every])
                pauses.append((began, time.time() - began))
        running.result()
    start, end = (
        next(e["time"] / 1000 for e in logged_in(folder) if e["step"] == n) for n in (first, last)
    )
    whole = end - start - sum(seconds for began, seconds in pauses if start <= began < end)
    return f"{bare / whole:.2f}: {last - first:,} steps in {whole:.1f} s against {bare:.1f} s"


@contextmanager
def _suspended(children: list[psutil.Process]) -> Iterator[None]:
    def send(number: int) -> None:
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.send_signal(number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


def trial_gap(options: Options) -> str:
    trace = options.scratch / "compiles"  # PyTorch notes there each function that it compiles.
    return apart(_watch_trials, options, trace, TORCH_TRACE=str(trace))


def _watch_trials(options: Options, trace: Path) -> str:
    """The gap is all but the steps, from one trial's end to the next: its checkpoint counts too."""
    few = options.head(options.data / "receipts/val.txt", 16)
    changes = {"data.val": str(few), "model.image.sizes": [[32, 256]], "train.compile": True}
    changes |= {"train.steps": 10, "train.validate_every": 10, "train.refine": 0}
    changes |= {"tune.trials": 4, "tune.concurrency": 1, "tune.prune_after": 1}
    trained: dict[str, float] = {}
    ended: dict[str, float] = {}
    compiles: list[int] = []

    def watch(trial: str, report: Report) -> None:
        trained[trial] = trained.get(trial, 0) + report.metrics.get("train/seconds", 0)
        if report.status == "finished":
            ended[trial] = time.perf_counter()
            compiles.append(sum(log.read_text().count('"dynamo_start"') for log in trace.glob("*")))

    tune(load_config(options.recipe, options.receipts("gap", changes)), watch)
    gap = max(ended[trial] - ended[before] - trained[trial] for before, trial in pairwise(ended))
    return (
        f"{gap:.1f} s, the longest of {len(ended) - 1}; the first trial compiled {compiles[0]} "
        f"graphs and the others {compiles[-1] - compiles[0]}"
    )


def search(options: Options) -> str:
    changes = {"tune.trials": 2 if options.tiny else 16, "cluster.gpus_per_worker": 0.25}
    found = timed("tune", options, "search", changes)
    alone = [
        timed("train", options, f"search/alone-{number}", trial["params"])
        for number, trial in enumerate(found.result["trials"])
    ]
    total = sum(run.seconds for run in alone)
    starts = sum(run.logs[0].seconds - run.logs[0].metrics["train/seconds"] for run in alone[1:])
    return (
        f"{total / found.seconds:.2f}x: {found.seconds:,.0f} s against {total:,.0f} s; "
        f"{(total - starts) / found.seconds:.2f}x if those runs had one start-up among them"
    )


def first_step(options: Options) -> str:
    """The first command packs the data and fills the compile cache."""
    changes = {"train.steps": 2, "train.log_every": 1, "train.validate_every": 2}
    cache = empty_cache(options, "start")
    cold, warm = (
        timed("train", options, f"start/{name}", changes, **cache).logs[0].seconds
        for name in ("cold", "warm")
    )
    return f"{warm:.1f} s; {cold:.1f} s the first time"


def empty_cache(options: Options, name: str) -> dict[str, str]:
    folder = str(options.scratch / f"{name}-cache")
    return dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR"], folder)
